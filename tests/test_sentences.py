"""Lines are cut into sentences, translated, and put together again."""

import dataclasses
import itertools

import hypothesis
import pytest
from helpers import PAIRS, corpus, flags, metrics, must_run, run, train
from hypothesis import strategies as st

from nmt_jax import Translator
from nmt_jax.config import DecodeConfig, build
from nmt_jax.decoding.drafting import Draft
from nmt_jax.decoding.requests import Request, prepare
from nmt_jax.decoding.results import restore
from nmt_jax.store.loading import load_model
from nmt_jax.text.languages import Direction, Languages
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.scripts import fitting_gap
from nmt_jax.text.sentences import sentence_spans
from nmt_jax.text.subwords import train_sentencepieces

PIECES = train_sentencepieces([line for pair in PAIRS[:300] for line in pair], 500)
PARTS = [
    "The dog",
    "runs",
    ". ",
    ".",
    "? ",
    '"',
    "(",
    ")",
    "。",
    "你好",
    ", ",
    " ",
    "\n",
    "7",
    "x" * 30,
]
TEXTS = st.lists(st.sampled_from(PARTS)).map("".join)


def prepared(text, **options):
    config = build(DecodeConfig, options)
    return prepare([Request(text)], Direction(Tokenizers(PIECES, PIECES), Languages()), config)[
        0
    ], config


def shown_to_the_model(text, **options):
    return [PIECES.decode(query.source) for query in prepared(text, **options)[0].queries]


@pytest.mark.parametrize(
    "sentences",
    [
        "A dog runs. |A man sleeps.",
        "Dr. Li paid $3.50 in the U.S. today.",
        "Call me. |It is OK. |I am ill. |See No. 5.",
        '"Really?" he asked. |"A dog runs. |A man sleeps." |She left.',
        "Is it (really?) Tom. |(It is. |Yes.)",
        "Use System.Console or example.com/a?b=1 now.",
        "a dog runs . |two cats ! |a man in st. louis .",
        "A man on a truck |A dog in the snow",
        "It is full of vitamin A and goes from A to B on the A bus.",
        "Am 3. Oktober kam der 1. FC mit Obst usw. an. |46 Prozent sind nicht da.",
        "La Sra. García vino con el perro. |Es tarde.",
        "他说：“你好。|再见。”|“好。”|4个人走了！|我不知道.|你呢?",
        "「元気？」と聞いた。|はい。",
        "यह है। |वह है।",
        "Done\n|Next step\r\n\n|End",
    ],
)
def test_where_sentences_end(sentences):
    text = sentences.replace("|", "")
    assert [text[a:b] for a, b in sentence_spans(text)] == [x.strip() for x in sentences.split("|")]


def test_a_long_line_is_cut_as_its_parts_are():
    sentences = [source for source, _ in PAIRS[:1500]]
    text = " ".join(sentences)
    assert [text[start:end] for start, end in sentence_spans(text)] == sentences


@hypothesis.given(TEXTS, st.sampled_from([8, 256]), st.sampled_from([1, 3]))
def test_a_model_that_copies_gives_the_line_back_within_the_limit(text, limit, at_once):
    line, config = prepared(text, max_source_length=limit, sentences_at_once=at_once)
    assert all(len(query.source) <= limit for query in line.queries)
    found = [[Draft(x.shown().text, -1, -1, ([], []), [])] for x in line.pieces if x.query]
    (copy,) = restore(line, found, config).hypotheses
    assert copy.text.replace(" ", "") == text.replace(" ", "")
    assert copy.log_prob == -len(found) and ("split" in copy.warnings) <= (limit == 8)


@pytest.mark.parametrize(
    ("before", "gap", "expected"),
    [
        ("A dog.", "", " "),
        ("A dog.", "  ", "  "),
        ("你好。", " ", ""),
        ("你好?", " ", ""),
        ("你 好 。", " ", " "),
        ("你好。", "\t", "\t"),
        ("안녕.", "", " "),
    ],
)
def test_sentences_are_joined_as_the_targets_script_does_it(before, gap, expected):
    assert fitting_gap(before, gap, before) == expected


def test_a_paragraph_gives_what_its_sentences_give_apart(trained, translator, sources):
    expected = " ".join(translator.translate(sources[:40]))
    result = must_run("decode", f"--model={trained}", stdin=" ".join(sources[:40]))
    assert (result.out, result.err) == (expected + "\n", "")
    whole = must_run(
        "decode", f"--model={trained}", "--as_is", "--attention", stdin=" ".join(sources[:2])
    )
    assert len(whole.records[0]["attention"]) == 1
    long = must_run("decode", f"--model={trained}", "--as_is", stdin="\n" + " ".join(sources[:40]))
    assert long.out == f"\n{expected}\n" and "Line 2: it has more tokens" in long.err


def test_white_space_and_what_has_no_letters_are_kept(translator, sources):
    forms = [
        "    {} ",
        "{}\n{}\n",
        "\t{}  {}\r\n\n{}",
        "1. {} 2024",
        "2024",
        "---",
        "\u200b",
        " ",
        "",
    ]
    lines = [form.format(*sources) for form in forms]
    apart = translator.translate(sources[:3])
    assert translator.translate(lines) == [form.format(*apart) for form in forms]
    assert translator.translate([f"{sources[0]}\u2028{sources[1]}"]) == [" ".join(apart[:2])]
    number, blank = translator.translate(["2024", " "], as_is=True)
    assert number != "2024" and blank == ""


def test_what_cannot_be_seen_makes_no_difference(translator, sources):
    plain = sources[0]
    odd = [plain.replace(" ", x) for x in "\xa0\u202f\u3000\t"]
    odd += [plain[:2] + x + plain[2:] for x in "\xad\u200b\u2060\u200e"] + ["\ufeff" + plain]
    assert set(translator.translate(odd)) == set(translator.translate([plain]))
    assert len({str(x.ids) for x in translator.score([plain, *odd], ["Ja."] * 10)}) == 1
    assert shown_to_the_model("a\u200cb\u200dc") == ["a\u200cb\u200dc"]
    assert shown_to_the_model("a\xa0b\xad", as_is=True) == ["a\xa0b\xad"]


@pytest.mark.parametrize("tag", [">>de<< ", "<2zh_Hant> ", ">>deu<<"])
def test_every_piece_gets_the_language_tag(tag):
    assert shown_to_the_model(f" {tag}A dog. A cat.") == [f"{tag}A dog.", f"{tag}A cat."]
    assert all(
        x.startswith(tag) for x in shown_to_the_model(tag + "dog " * 40, max_source_length=24)
    )
    assert prepared(f"{tag}2024")[0].line.text == "2024"


def test_n_best_lists_of_a_paragraph_are_its_best_combinations(translator, sources):
    apart = translator.hypotheses(sources[:3], n_best=4)
    totals = {
        " ".join(x.text for x in parts): sum(x.score for x in parts)
        for parts in itertools.product(*apart)
    }
    (found,) = translator.hypotheses([" ".join(sources[:3])], n_best=4)
    assert [x.text for x in found] == sorted(totals, key=totals.get, reverse=True)[:4]
    assert [x.score for x in found] == pytest.approx([totals[x.text] for x in found], abs=1e-4)
    assert [len(maps) for maps in translator.attention([found, found[1]])] == [3, 3]


def test_prefixes_and_sampling_work_on_a_paragraph(translator, sources):
    line, (_, _, last) = " ".join(sources[:3]), translator.translate(sources[:3])
    prefixes = ["Vielleicht hat", "Ein Hund. Manchmal"]
    for text, prefix in zip(translator.translate([line] * 2, prefixes), prefixes, strict=True):
        assert text.startswith(prefix) and text.endswith(last) and text.count(".") == 3
    (samples,) = translator.hypotheses([line], method="sample", n_best=6, temperature=2)
    assert len({x.text for x in samples}) == 6 and {len(x.pieces) for x in samples} == {3}
    ((best,),) = translator.hypotheses([line], method="mbr", samples=6, temperature=0.1)
    assert best.text.endswith(last) and 50 < best.score <= 100


def test_a_cut_translation_has_a_warning(trained, sources):
    lines = "\n".join(["7", *sources[:12]])
    result = run("decode", f"--model={trained}", "--max_length=3", "--format=jsonl", stdin=lines)
    assert [record["warnings"] for record in result.records] == [[]] + [["cut"]] * 12
    assert "Line 2: the translation reached the length limit" in result.err
    assert result.err.count("\n") == 11 and "by kind: cut 12." in result.err


@hypothesis.given(st.lists(st.sampled_from([*"你é🐕\ufffd".encode(), ord("a")])), st.booleans())
def test_stray_bytes_are_left_out(content, right_to_left):
    tokenizer = dataclasses.replace(PIECES, right_to_left=right_to_left)
    ids = [PIECES.pieces.index(f"<0x{byte:02X}>") for byte in content][
        :: -1 if right_to_left else 1
    ]
    text = bytes(content).decode(errors="ignore")
    assert tokenizer.decode(ids) == text
    assert tokenizer.spells_whole_characters(ids) == (text.encode() == bytes(content))


def test_a_model_that_spells_half_a_character_says_so(trained):
    model = load_model(trained)
    model.params["output_bias"][model.tokenizers.target.pieces.index("<0xE4>")] += 50
    ((found,),) = Translator([model]).hypotheses(["A dog."])
    assert found.text == "A dog." and "broken_character" in found.warnings


def test_a_bad_request_fails_alone(translator, sources):
    requests = [Request(sources[0]), Request(None), Request("a", "b " * 9), Request(sources[1])]
    results = translator.answer(requests, translator.config(max_length=8))
    assert [bool(result.error) for result in results] == [False, True, True, False]
    texts = [results[i].hypotheses[0].text for i in (0, 3)]
    assert texts == translator.translate(sources[:2], max_length=8)


def test_a_model_trained_on_paragraphs_gets_them_whole(trained, tmp_path):
    joined = [tuple(map(" ".join, zip(*PAIRS[n : n + 3], strict=True))) for n in range(0, 300, 3)]
    assert train(tmp_path / "run", corpus(tmp_path, joined) | {"train.max_steps": 1}).status == 0
    assert [load_model(x).decode.sentences_at_once for x in (tmp_path / "run", trained)] == [3, 1]
    text = "A dog. A cat. A cow. A pig.\nA duck."
    assert shown_to_the_model(text, sentences_at_once=3) == [
        "A dog. A cat. A cow.",
        "A pig.",
        "A duck.",
    ]


def test_validation_translates_sentence_by_sentence(trained, tmp_path):
    joined = [tuple(map(" ".join, zip(*PAIRS[n : n + 4], strict=True))) for n in range(400, 440, 4)]
    files = corpus(tmp_path) | corpus(tmp_path, joined, "valid")
    settings = files | {"init_from": trained, "train.max_steps": 1, "train.batch_tokens": 256}
    must_run("train", f"--workdir={tmp_path}/run", *flags(settings))
    assert metrics(tmp_path / "run")[0]["valid_bleu"] > 70
