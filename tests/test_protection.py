"""Placeholders, tags, terms and capitals come through, whatever the model writes."""

import collections
import dataclasses
import re
from xml.etree import ElementTree

import hypothesis
import numpy as np
import pytest
from helpers import PAIRS, random_model, run
from hypothesis import strategies as st

from nmt_jax import Translator, UserError
from nmt_jax.config import DecodeConfig, build
from nmt_jax.decoding.drafting import Drafter
from nmt_jax.decoding.queries import Candidate
from nmt_jax.decoding.requests import Request, prepare
from nmt_jax.decoding.results import restore
from nmt_jax.decoding.wanted import is_fulfilled
from nmt_jax.formats.glossaries import as_glossary
from nmt_jax.store.loading import load_model
from nmt_jax.text import checks
from nmt_jax.text.languages import Direction, Languages
from nmt_jax.text.masking import MOST_MARKS, mask
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.subwords import train_sentencepieces

LINES = [line for pair in PAIRS[:300] for line in pair]
PIECES = train_sentencepieces(LINES + ["We saw NASA in Berlin."] * 50, 600)
DIRECTION = Direction(Tokenizers(PIECES, PIECES), Languages())
KEPT = ["%s", "%d", "%2$s", "%(n)d", "{name}", "{{ x }}", "$HOME", "https://a.org/b?c=1", "a@b.org"]
KEPT += ["😀", "👩‍💻", "北京", "<br/>", '<x id="1"/>', "<code>a b</code>", "&own;"]
TERMS = {"dog": "Vierbeiner", "old cat": "Katze & Co", "Rex": "Rex", "park": "公园"}
WORDS = ["the", "dog", "old cat", "Rex", "park", "sees", "runs.", "Now", "7", "&amp;", ",", "\n"]
TEXTS = st.recursive(
    st.lists(st.sampled_from(WORDS + KEPT), max_size=8).map(" ".join),
    lambda inner: (
        st.lists(inner, max_size=3).map(" ".join)
        | st.builds("<{0}>{1}</{0}>".format, st.sampled_from(["b", "i", "p"]), inner)
    ),
    max_leaves=6,
)
BABBLE = [
    "XK",
    "ZK",
    "37",
    "Hund",
    "<b>",
    "</i>",
    "&",
    "&lt;",
    "a\x1fb\x01",
    "%s",
    "{",
    ".",
    "Vierbeiner",
    "你好",
]


def check_nothing_is_lost(source, translation):
    for kept in [*KEPT, "<b>", "</b>", "<i>", "</i>", "<p>", "</p>"]:
        assert translation.count(kept) == source.count(kept) or kept not in source, kept
    assert re.findall("%[sd]", translation) == re.findall("%[sd]", source) or "%" not in source
    if "<" in source:
        ours, theirs = (
            ElementTree.fromstring(f"<r>{text.replace('&own;', '')}</r>")
            for text in (translation, source)
        )
        nesting = [
            collections.Counter(
                (x.tag, child.tag) for x in tree.iter() for child in x if child.tag != "code"
            )
            for tree in (ours, theirs)
        ]
        assert nesting[0] == nesting[1]
    for term, wanted in TERMS.items():
        assert translation.replace("&amp;", "&").count(wanted) >= source.count(term)


def translated(text, write, **options):
    """By a model that writes `write(source)`, and has random attention."""
    config, rng = build(DecodeConfig, options), np.random.default_rng(0)

    def search(queries, **_):
        texts = [write(PIECES.decode(query.source)) for query in queries]
        return [[Candidate(ids, -1, -1)] for ids in PIECES.encode(texts)]

    def attend(pairs):
        return [rng.random((len(target), len(source))) ** 9 for source, target in pairs]

    request = Request(text, glossary=as_glossary(TERMS, ("", "")))
    (line,) = prepare([request], DIRECTION, config)
    pieces = [(line.header, piece) for piece in line.pieces if piece.query]
    return restore(line, Drafter(search, attend, DIRECTION, config)(pieces, None), config)[0][0]


@hypothesis.settings(max_examples=400)
@hypothesis.given(TEXTS, st.data())
def test_nothing_is_lost_whatever_the_model_writes(text, data):
    babble = st.lists(st.sampled_from(BABBLE), max_size=8).map(" ".join)
    best = translated(text, lambda _: data.draw(babble), alignment=True)
    check_nothing_is_lost(text, best.text)
    for (a, b), (c, d) in best.alignment:
        assert text[a:b].strip() and best.text[c:d].strip()


@pytest.mark.parametrize("kind", ["transformer", "rnn", "no attention", "ensemble"])
def test_nothing_is_lost_with_any_model_and_search(kind, trained, trained_rnn):
    models = [load_model(trained_rnn if kind == "rnn" else trained)]
    if kind == "ensemble":
        models.append(load_model(trained_rnn))
    elif kind == "no attention":
        settings = {"encoder.kind": "unidirectional", "decoder.kind": "simple", "layers": 1}
        module, params = random_model(settings, models[0].tokenizers.target.size)
        models = [dataclasses.replace(models[0], config=module.config, params=params)]
    rng = np.random.default_rng(len(kind))
    lines = [
        "{} <b>{} <i>{}</i></b> {} {}".format(*rng.choice(WORDS[:7] * 2 + KEPT, 5))
        for _ in range(16)
    ]
    options = {
        "transformer": {"n_best": 3},
        "rnn": {"method": "sample", "n_best": 2},
        "no attention": {"beam_size": 1, "max_length": 4},
        "ensemble": {"beam_size": 2},
    }[kind] | {"batch_size": 1}
    found = Translator(models).hypotheses(lines, glossary=TERMS, **options)
    for line, hypotheses in zip(lines, found, strict=True):
        for own in hypotheses:
            check_nothing_is_lost(line, own.text)


def test_the_search_itself_writes_terms_and_keeps_arguments_in_order(translator, sources):
    lines = [f"{line[:-1]} %s %d." for line in sources[:4]]
    terms = [{line.split()[2]: "Donaudampfschiff"} for line in lines]
    config = translator.config(batch_size=1)
    for line, own, (best,) in zip(
        lines, terms, translator.hypotheses(lines, glossary=terms, batch_size=1), strict=True
    ):
        request = Request(line, glossary=as_glossary(own, ("", "")))
        (piece,) = prepare([request], translator.direction(config), config)[0].pieces
        written = translator.tokenizers.target.decode(best.pieces[0][1])
        assert len(piece.wanted) == 3 and is_fulfilled(written, piece.wanted)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("I am 50% sure that it costs $5, or 5%off, if a < b.", []),
        (
            "See https://a.org/b_(c), (www.a.org) or a.b+c@d.org.",
            ["https://a.org/b_(c)", "www.a.org", "a.b+c@d.org"],
        ),
        (
            "Got %-5.2f of %lu, %1$s, %(n)d, %@ and %1",
            ["%-5.2f", "%lu", "%1$s", "%(n)d", "%@", "%1"],
        ),
        ("On %Y-%m-%d the %dth was %d%% in %s/%s", ["%Y-%m-%d", "%dth", "%d%%", "%s/%s"]),
        (
            "Hi {0}, {a.b!r:>{w}} {{ x | y }} ${A:-b} %PATH%",
            ["{0}", "{a.b!r:>{w}}", "{{ x | y }}", "${A:-b}", "%PATH%"],
        ),
        ("{% if a %}Yes{% endif %} {see the note}", ["{% if a %}", "{% endif %}"]),
        (
            "{n, plural, one {# cat} other {# cats}}",
            ["{n, plural, one {", "#", "} other {", "#", "}}"],
        ),
        (
            'Run <code>a <b>b</b></code> <q translate="no">c</q> <file>',
            ["<code>a <b>b</b></code>", '<q translate="no">c</q>', "<file>"],
        ),
        ('<a title="x>y">A</a> <!-- b -->', ['<a title="x>y">', "</a>", "<!-- b -->"]),
        ("Fly 🇩🇪 to Москва 1️⃣", ["🇩🇪", "Москва", "1️⃣"]),
    ],
)
def test_what_is_kept(line, expected):
    assert [mark.original for mark in mask(line, DIRECTION.spellings[0]).masked] == expected
    assert translated(line, str).text == line


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("WE SAW NASA IN BERLIN.", "We saw NASA in Berlin."),
        ("We Saw NASA in Berlin.", "We saw NASA in Berlin."),
        ("We saw NASA and the EU.", "We saw NASA and the EU."),
        ("We <b>saw</b> it &amp; %s.", "We saw it & XK."),
    ],
)
def test_what_the_model_reads(line, shown):
    seen = []
    assert (
        translated(line, lambda source: seen.append(source) or source).text.upper() == line.upper()
    )
    assert seen == [shown]


def test_a_sentence_in_another_script_is_copied_with_a_warning():
    best = translated("Привет, мир.", str.lower)
    assert (best.text, best.warnings) == ("Привет, мир.", ["copied"])


def test_capitals_translate_as_ordinary_text_and_come_back(translator, sources):
    ordinary = translator.translate(sources)
    capitals = translator.translate([line.upper() for line in sources])
    assert np.mean(np.array(capitals) == [line.upper() for line in ordinary]) > 0.95
    assert translated("SEE %s AT www.a.org", str).text == "SEE %s AT www.a.org"


def test_a_model_of_lower_case_gets_lower_case_and_acronyms_are_kept():
    lower = train_sentencepieces([line.lower() for line in LINES], 500)
    direction = Direction(Tokenizers(lower, lower), Languages())
    (line,) = prepare([Request("The NASA dog. THE CAT.")], direction, build(DecodeConfig, {}))
    assert [lower.decode(query.source) for query in line.queries] == ["the xk dog.", "the cat."]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The Old cat, hotdogs, an old cat flap", ["B", "C"]),
        ("us, the US and a dog’s bowl", ["E", "F"]),
        ("这是新冠疫苗", ["H"]),
    ],
)
def test_the_longest_whole_term_matches(text, expected):
    terms = ["cat", "old cat", "old cat flap", "dogs", "US", "dog's bowl", "新冠", "冠疫苗"]
    glossary = as_glossary(dict(zip(terms, "ABCDEFGH", strict=True)), ("", ""))
    assert [term.translation for term in glossary.find(text, False, {})] == expected


def test_tags_and_alignment_follow_the_words(translator):
    pairs = [pair for pair in PAIRS[3000:3600] if " dog " in pair[0] and " Hund " in pair[1]][:16]
    lines = ["\ufeff" + source.replace(" dog ", " <b>dog</b> ", 1) for source, _ in pairs]
    found = [x[0] for x in translator.hypotheses(lines, alignment=True)]
    assert len(found) > 8 and np.mean(["<b>Hund</b>" in best.text for best in found]) > 0.7
    words = [
        {(line[a:b], best.text[c:d]) for (a, b), (c, d) in best.alignment}
        for line, best in zip(lines, found, strict=True)
    ]
    assert np.mean([("dog", "Hund") in own for own in words]) > 0.7


def test_a_line_with_too_many_tags_is_refused_and_one_at_the_limit_is_not(translator):
    deep = "<b>a " * (MOST_MARKS // 2) + "</b>" * (MOST_MARKS // 2)
    assert translated(deep, str).text.count("<b>") == MOST_MARKS // 2
    with pytest.raises(UserError, match="at most 2,000 tags"):
        translator.translate([deep + "<br>"])


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("It is 3.50 or 1,200.5 for 2.", "Es ist 3,50 oder 1.200,5 für zwei.", []),
        ("On 12.03.2020 at ３０", "Am 03/12/2020 um 30", []),
        ("It is 3.50.", "Es ist 350.", ["number"]),
        ("I have 2 dogs.", "Ich habe 3 Hunde.", ["number"]),
        ("A big dog.", "Ein großer großer großer Hund.", ["repetition"]),
        ("No no no.", "Nein nein nein nein.", ["repetition"]),
        ("Say no no no.", "Sag nein nein nein.", []),
        ("A long sentence that says a great many things.", "Ein Satz.", ["short"]),
        ("A long sentence that says a great many things.", "一个说了很多事情的长句。", []),
    ],
)
def test_faults_of_a_translation(source, translation, expected):
    assert list(checks.faults(source, translation)) == expected


def test_json_lines_have_confidence_and_alignment_and_the_log_ends_with_counts(trained, sources):
    text = f"{sources[0]}\nZyx 123456 qwv jjk.\n"
    result = run("decode", f"--model={trained}", "--alignment", stdin=text)
    known, strange = result.records
    assert 1 > known["confidence"] > strange["confidence"] > 0
    assert known["alignment"][0][1][0] == 0 and "number" in strange["warnings"]
    assert re.search("Lines to check, by kind: .*number 1", result.err.splitlines()[-1])
