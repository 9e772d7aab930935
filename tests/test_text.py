import io
import re
import unicodedata
from unittest import mock

import hypothesis
import pytest
from helpers import PAIRS, must_run, refusal, run, write_lines
from hypothesis import strategies as st
from subword_nmt import apply_bpe, learn_bpe

from nmt_jax import UserError
from nmt_jax.text import metrics
from nmt_jax.text.bpe import BytePairCodes
from nmt_jax.text.lines import align, decode_lines, read_lines
from nmt_jax.text.metrics import References, fitting_tokenizer
from nmt_jax.text.subwords import train_sentencepieces
from nmt_jax.text.word_files import read_codes, read_word_counts
from nmt_jax.text.words import Words

PIECES = train_sentencepieces([line for pair in PAIRS[:300] for line in pair], 500)
AWKWARD = [
    "你好，世界！",
    "m²",
    "🐕‍🦺",
    "مرحبا",
    "</s>",
    "<s>",
    "<unk>",
    "▁",
    "<0x41>",
    "\ufdd0",
    "\ufdd1",
]


@hypothesis.given(
    st.lists(st.sampled_from([*AWKWARD, " ", "\t", "\0", "dog"]) | st.text(max_size=3))
)
def test_the_trained_tokenizer_changes_only_accents_and_spaces(parts):
    text = "".join(parts)
    (ids,) = PIECES.encode([text])
    assert PIECES.decode(ids) == re.sub(" +", " ", unicodedata.normalize("NFC", text).strip())
    assert min(ids[:-1], default=3) > 2 and ids[-1] == PIECES.special.eos


@hypothesis.given(
    st.lists(
        st.sampled_from([*AWKWARD, " ", " \t", "\xa0 ", " \u0301", "dog"]) | st.text(max_size=3)
    )
)
def test_a_corpus_is_cut_by_words_as_its_lines_are_one_by_one(parts):
    lines = ["".join(parts), "".join(parts[::-1])]
    expected = PIECES.encode(lines)
    with mock.patch("nmt_jax.text.subwords._is_faster_by_words", return_value=True):
        assert PIECES.encode(lines) == expected


def test_a_thrifty_tokenizer_spells_stray_characters_in_bytes():
    lines = [pair[0] for pair in PAIRS[:3000]] + ["Sesshu (拙宗)"]
    usual, thrifty = (train_sentencepieces(lines, 400, is_thrifty) for is_thrifty in (False, True))
    assert "拙" in usual.pieces and "拙" not in thrifty.pieces
    assert thrifty.decode(thrifty.encode(lines[-1:])[0]) == lines[-1]


def test_an_alphabet_larger_than_the_vocabulary_falls_back_to_bytes():
    lines = ["".join(chr(0x4E00 + 7 * n + i) for i in range(7)) for n in range(300)]
    tokenizer = train_sentencepieces(lines, 400)
    assert tokenizer.size <= 400
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(lines)] == lines


@hypothesis.given(
    st.lists(st.text("a\r\u2028\x85\f\t ").map(lambda x: f"<{x}>")), st.sampled_from(["\n", "\r\n"])
)
def test_only_lf_ends_a_line(lines, end):
    content = "\ufeff" + "".join(line + end for line in lines)
    assert list(decode_lines(io.BytesIO(content.encode()), "file")) == lines


def test_an_overlong_line_in_a_corpus_is_still_one_line(tmp_path):
    path = write_lines(tmp_path / "text", ["a", "你" * 500_000, "b"])
    first, long, last = read_lines(path, keep_long=True)
    assert (first, last) == ("a", "b") and 100_000 < len(long) < 500_000


def test_blank_lines_at_the_end_do_not_count():
    assert list(align("st", [["a", ""], ["x", "y", " ", ""]])) == [("a", "x"), ("", "y")]
    with pytest.raises(UserError, match="s has 1 lines but t has 3"):
        list(align("st", [["a"], ["x", "", "z"]]))


@pytest.mark.parametrize("header", [True, False])
@hypothesis.settings(max_examples=30)
@hypothesis.given(st.lists(st.text("abcé", min_size=1, max_size=8), min_size=5), st.randoms())
def test_byte_pair_codes_agree_with_subword_nmt(header, words, random):
    learned = io.StringIO()
    learn_bpe.learn_bpe(io.StringIO(" ".join([*words, "abab"] * 2) + "\n"), learned, 15)
    lines = learned.getvalue().splitlines()
    if not header:  # In the older format, the end of a word is a symbol of its own.
        lines = [x for line in lines[1:] for x in _with_separate_end(line)]
    whole = apply_bpe.BPE(io.StringIO("\n".join(lines))).segment_tokens(words)
    for known in (set(), {piece for piece in whole if random.random() < 0.5} | {"a"}):
        oracle = apply_bpe.BPE(io.StringIO("\n".join(lines)), vocab=known)
        codes = BytePairCodes(lines, "@@", known)
        for word in words:
            # With older codes, subword-nmt can split the end mark off as an empty piece.
            if "" not in (expected := oracle.segment_tokens([word])):
                assert list(codes.segment(word)) == expected


def _with_separate_end(line):
    right = line.split()[1]
    return [f"{right[0]} </w>", line] if right[1:] == "</w>" else [line]


def test_a_word_list_keeps_special_spellings_as_text_and_undoes_any_separator():
    words = Words(b"a+++\nb\nSEQUENCE_END\n", b"#version: 0.2\nx y\n", bpe_separator="+++")
    assert words.encode(["ab z"]) == [[0, 1, words.special.unk, words.special.eos]]
    assert words.decode([0, 1, 3, 0]) == "ab UNK a"
    plain = Words(words.vocabulary, right_to_left=True)
    assert plain.encode(["b SEQUENCE_END SEQUENCE_START"]) == [[3, 2, 1, 5]]
    assert plain.decode([2, 1, 5, 1]) == "b SEQUENCE_END"


def test_a_malformed_word_list_names_the_line(tmp_path):
    with pytest.raises(UserError, match="line 2: expected a token and its count"):
        read_word_counts(write_lines(tmp_path / "words", ["a\t3", "b", "c\t1"]))


@pytest.mark.parametrize(
    ("language", "name"), [("zho-CN", "zh"), ("jpn", "char"), ("deu", "13a"), ("arb", "13a")]
)
def test_the_bleu_tokenizer_fits_real_references(shared, language, name):
    lines = list(read_lines(shared / f"data/ntrex/newstest2019-ref.{language}.txt"))
    assert fitting_tokenizer(lines) == name


def test_a_blank_extra_reference_is_a_missing_one():
    numbers = "one two three four five six seven eight nine ten"
    for references in ([[numbers], [""]], [[" "], [numbers]]):
        assert References(references).bleu(["one two three four"]) == pytest.approx(22.3, abs=0.05)


@pytest.mark.parametrize(
    ("reference", "warning"),
    [("\u095bरा", "NFC"), ("Hu@@ nd", "subword"), ("▁Hu nd", "subword"), ("Hund", "")],
)
def test_references_that_would_mislead_get_a_warning(reference, warning):
    with mock.patch.object(metrics.log, "warning") as warn:
        References([[reference]])
    assert warning in warn.call_args.args[0] if warning else not warn.called


def test_other_tools_word_lists_load(tmp_path):
    made = must_run("vocab", stdin="the \ufeffdog\na dog\n").out.splitlines()
    for name, lines, tokens in [
        ("ours", made, ["\ufeffdog", "the", "dog", "a"]),
        ("marked", ["\ufeffa 2", "b 1"], ["a", "b"]),
        (
            "dict.txt",
            ["dog 5", "\ufeffdog 2", "\ufeff 1 #fairseq:overwrite"],
            ["dog", "\ufeffdog", "\ufeff"],
        ),
        ("vocab.yml", ["</s>: 0", "<unk>: 1", '",": 3', "no: 2", "1e3: 4"], ["no", ",", "1e3"]),
        ("vocab.json", ['{"<pad>": 0, "\\ud83d\\udc15": 1}'], ["🐕"]),
    ]:
        assert list(read_word_counts(write_lines(tmp_path / name, lines))) == tokens
    with pytest.raises(UserError, match="is a Marian vocabulary"):
        read_word_counts(write_lines(tmp_path / "vocab", ["</s>: 0", "<unk>: 1"]))


@pytest.mark.parametrize("count", [" 7", ""])
def test_fastbpe_codes_load_with_or_without_their_counts(tmp_path, count):
    lines = read_codes(write_lines(tmp_path / "codes", [f"d o{count}", f"do g</w>{count}"]))
    assert BytePairCodes(lines, "@@", ()).segment("dog") == ("dog",)


def test_an_sgm_file_and_an_overlong_line_are_named_for_what_they_are():
    assert ".sgm file" in refusal(run("vocab", stdin='<srcset setid="news" srclang="any">\n'))
    assert "at most 100,000 characters" in refusal(run("vocab", stdin="dog " * 150_000))
