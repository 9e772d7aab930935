"""Training on files as people really save them."""

import gzip
import json
import re
import unicodedata

import numpy as np
import pytest
import sentencepiece
from helpers import (
    PAIRS,
    assert_close,
    corpus,
    finish,
    last_weights,
    must_run,
    refusal,
    start,
    train,
    train_command,
    write_lines,
)

from nmt_jax import storage
from nmt_jax.data.pairing import find_shift
from nmt_jax.data.token_cache import TokenCache
from nmt_jax.store.loading import load_model
from nmt_jax.text.lines import read_lines


def cached_pairs(workdir):
    (directory,) = (workdir / "cache").iterdir()
    cache, tokenizers = TokenCache.open(storage.as_path(directory)), load_model(workdir).tokenizers
    sides = (
        [
            tokenizer.decode(x.ids[i : i + n].tolist())
            for i, n in zip(x.starts, x.lengths, strict=True)
        ]
        for x, tokenizer in zip((cache.source, cache.target), tokenizers, strict=True)
    )
    return list(zip(*sides, strict=True)), list(map(list, cache.validation[0].rows))


def test_an_untidy_corpus_trains_the_same_model_as_a_clean_one(tmp_path):
    clean = corpus(tmp_path)
    assert train(tmp_path / "clean", clean).status == 0
    source, target = (path.read_text("utf-8") for path in clean.values())
    folder = tmp_path / "my 语料, new"
    folder.mkdir()
    spaced = "\n".join(f" {line.replace(' ', '  ')} " for line in source.splitlines())
    (folder / "a.txt").write_bytes(("\ufeff" + spaced.replace("\n", "\r\n")).encode())
    (folder / "b.gz").write_bytes(
        gzip.compress(unicodedata.normalize("NFD", target + "\n\n").encode())
    )
    untidy = {"data.train_source": folder / "a.txt", "data.train_target": folder / "b.gz"}
    result = finish(start(*train_command(folder / "run", untidy), env={"LC_ALL": "C"}))
    assert result.status == 0, result.err
    assert_close(last_weights(folder / "run"), last_weights(tmp_path / "clean"))


def test_awkward_text_survives_and_bad_pairs_are_dropped_whole(tmp_path):
    inside = [(f"a{c}dog", f"ein{c}Hund") for c in "\r\u2028\x85\f\0\t"]
    symbols = [(text, text) for text in ("你好，世界！", "m² 🐕", "مرحبا", "a </s> <unk> ▁ b")]
    bad = [("", "Leer."), ("Blank.", " "), ("dog " * 300, "Hund " * 300), ("x" * 200_000, "y")]
    bad.append(("A dog.", "Ein Hund und " * 20))
    good = [*PAIRS[:100], *inside, *symbols, *PAIRS[100:200]]
    files = corpus(tmp_path, good[:50] + bad + good[50:]) | corpus(
        tmp_path, PAIRS[197:207], "valid"
    )
    result = train(tmp_path / "run", files | {"data.clean": False})
    assert cached_pairs(tmp_path / "run")[0] == [(re.sub(r"[\s\0]", " ", s), t) for s, t in good]
    assert "kept 210 pairs; dropped 2 blank on a side, 2 too long, 1 too uneven" in result.err
    assert "3 validation sentences are also in the training set" in result.err


def test_if_most_pairs_would_be_dropped_that_is_an_error(tmp_path):
    message = refusal(train(tmp_path / "run", corpus(tmp_path) | {"data.max_length": 12}))
    assert "too long" in message and "data.max_length" in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"one\rtwo\rthree\r", "line 1: lines end in CR alone"),
        ("one\ntwo\n".encode("utf-16"), "line 1: byte 0xff is not valid UTF-8"),
        ("one\ntwo\n".encode("utf-16-le"), "line 1: it is full of NUL bytes"),
        ("one\nzwölf\n".encode("latin-1"), "line 2: byte 0xf6 is not valid UTF-8"),
        ("one\ntwo\n你好\n".encode("gbk"), "line 3: byte 0xc4 is not valid UTF-8"),
    ],
)
def test_text_that_is_not_utf8_lines_names_file_line_and_cause(tmp_path, content, cause):
    files = corpus(tmp_path)
    files["data.train_target"].write_bytes(content)
    assert f"train.target, {cause}" in refusal(train(tmp_path / "run", files))


def test_missing_empty_and_truncated_files(tmp_path):
    files = corpus(tmp_path)
    cut = tmp_path / "cut.gz"
    cut.write_bytes(gzip.compress(files["data.train_source"].read_bytes())[:-200])
    empty = write_lines(tmp_path / "empty", [])
    for changes, cause in [
        ({"data.train_source": tmp_path / "nowhere"}, "nowhere does not exist"),
        ({"data.train_source": tmp_path}, "must be a file"),
        ({"data.train_source": cut}, "cut.gz could not be unpacked"),
        (dict.fromkeys(files, empty), "fewer than two pairs"),
    ]:
        assert cause in refusal(train(tmp_path / "run", files | changes))


@pytest.mark.parametrize("part", ["train", "valid"])
def test_files_of_different_lengths_are_refused_before_any_long_work(tmp_path, part):
    files = corpus(tmp_path) | corpus(tmp_path, PAIRS[:200], "valid")
    write_lines(files[f"data.{part}_target"], [target for _, target in PAIRS[:199]])
    message = refusal(train(tmp_path / "run", files))
    assert f"{part}.source has 200 lines but {tmp_path}/{part}.target has 199 lines" in message
    assert not (tmp_path / "run/model").exists()


def test_fifty_pairs_train_with_no_options_but_the_size(tmp_path):
    settings = corpus(tmp_path, PAIRS[:50]) | {"data.vocab_size": 32000}
    assert train(tmp_path / "run", settings).status == 0
    assert load_model(tmp_path / "run").tokenizers.target.size < 2000


def test_the_sources_of_a_split_off_validation_set_stay_out_of_training(tmp_path):
    twice = PAIRS[:100] + [(source, target.upper()) for source, target in PAIRS[:100]]
    assert train(tmp_path / "run", corpus(tmp_path, twice)).status == 0
    pairs, validation = cached_pairs(tmp_path / "run")
    held_out = {source for source, _ in validation}
    assert len(validation) == 10
    assert pairs == [pair for pair in twice if pair[0] not in held_out]


def test_several_corpora_and_several_references(tmp_path):
    first, second = corpus(tmp_path / "a"), corpus(tmp_path / "b", PAIRS[200:250])
    valid = corpus(tmp_path, PAIRS[300:310], "valid")
    valid["data.valid_target"] = ",".join([str(valid["data.valid_target"])] * 2)
    both = {name: f"{first[name]},{second[name]}" for name in first}
    assert train(tmp_path / "run", both | valid | {"data.weights": "1,1"}).status == 0
    pairs, validation = cached_pairs(tmp_path / "run")
    assert pairs == PAIRS[:250] and len(validation[0]) == 3


def test_word_lists_train_unless_they_miss_most_tokens_or_repeat(tmp_path):
    files = corpus(tmp_path)
    for side in ("source", "target"):
        words = files[f"data.{side}.vocabulary"] = tmp_path / f"{side}.words"
        must_run("vocab", f"--input={files[f'data.train_{side}']}", f"--output={words}")
    swapped = files | {"data.source.vocabulary": words}
    assert "not in the source vocabulary" in refusal(train(tmp_path / "run", swapped))
    repeated = files | {"data.source.vocabulary": write_lines(tmp_path / "twice", ["a", "b", "a"])}
    assert "twice, line 3: 'a' is in the list twice" in refusal(train(tmp_path / "run", repeated))
    assert train(tmp_path / "run", files | {"data.target.right_to_left": True}).status == 0
    assert set(cached_pairs(tmp_path / "run")[0]) < set(PAIRS)


def test_a_sentencepiece_model_of_ones_own_keeps_its_rules(tmp_path):
    files = corpus(tmp_path, [*PAIRS[:200], ("ｄｏｇ", "ｄｏｇ")])
    sentencepiece.SentencePieceTrainer.train(
        input=files["data.train_source"],
        model_prefix=tmp_path / "own",
        vocab_size=60,
        minloglevel=2,
    )
    assert (
        train(
            tmp_path / "run", files | {"data.source.sentencepiece": tmp_path / "own.model"}
        ).status
        == 0
    )
    assert cached_pairs(tmp_path / "run")[0][-1] == ("dog", "ｄｏｇ")
    wrong = files | {"data.sentencepiece": tmp_path / "own.vocab"}
    assert "is not a SentencePiece model" in refusal(train(tmp_path / "other", wrong))


def test_a_corpus_edited_since_it_was_cached_is_encoded_again(tmp_path):
    files = corpus(tmp_path) | corpus(tmp_path, PAIRS[300:310], "valid")
    assert train(tmp_path / "run", files | {"optimizer.learning_rate": 1e30}).status == 1
    assert list((tmp_path / "run/cache").iterdir())
    edited = [(source.replace("dog", "fox"), target) for source, target in PAIRS[:200]]
    assert train(tmp_path / "run", files | corpus(tmp_path, edited)).status == 0
    assert cached_pairs(tmp_path / "run")[0] == edited


def test_good_chinese_english_news_passes_the_length_filter(shared, tmp_path):
    folder = shared / "data/ntrex"
    files = {
        "data.train_source": folder / "newstest2019-ref.zho-CN.txt",
        "data.train_target": folder / "newstest2019-src.eng.txt",
    }
    result = train(tmp_path / "run", files | {"data.vocab_size": 4000, "train.max_steps": 1})
    assert result.status == 0 and "uneven" not in result.err
    chinese = {
        unicodedata.normalize("NFC", x).strip() for x in read_lines(files["data.train_source"])
    }
    sources = [source for source, _ in cached_pairs(tmp_path / "run")[0]]
    assert len(sources) > 1880 and sum(source in chinese for source in sources) > 0.99 * len(
        sources
    )
    assert json.loads((tmp_path / "run/config.json").read_text())["size"] == "tiny"


def test_files_that_do_not_belong_together_are_refused_with_the_cause(tmp_path):
    sources, targets = zip(*PAIRS[:1000], strict=True)
    shifted = list(zip(sources, [*targets[:400], *targets[401:], "Ende."], strict=True))
    message = refusal(train(tmp_path / "run", corpus(tmp_path, shifted)))
    line = int(re.search(r"out of step from about line (\d+)", message)[1])
    assert abs(line - 400) < 10 and "1 line(s) earlier" in message
    files = corpus(tmp_path)
    swapped = corpus(tmp_path, [pair[::-1] for pair in PAIRS[300:320]], "valid")
    assert "Swap data.valid_source" in refusal(train(tmp_path / "run", files | swapped))
    same = files | {"data.train_target": files["data.train_source"]}
    assert "have the same text" in refusal(train(tmp_path / "run", same))
    assert train(tmp_path / "run", same | {"data.check_pairing": False}).status == 0


@pytest.mark.parametrize(
    "names",
    [
        ("multi30k/raw/train.en.gz", "multi30k/raw/train.de.gz"),
        ("tatoeba/train.zh.gz", "tatoeba/train.en.gz"),
        ("kftt/valid.ja.xz", "kftt/valid.en.xz"),
    ],
)
def test_real_corpora_are_in_step_until_they_are_shifted(shared, names):
    lengths = np.array([list(map(len, read_lines(shared / "data" / name))) for name in names])
    assert find_shift(lengths) is None
    lengths[1, 503:] = lengths[1, 500:-3].copy()
    shift = find_shift(lengths)
    assert abs(shift.line - 500) < 30 and shift.lines == 3 and shift.share > 0.3


def test_characters_that_a_tokenizer_lacks_are_named_with_their_rate(tmp_path):
    files, own = corpus(tmp_path), tmp_path / "own"
    both = [str(path) for path in files.values()]
    options = {"vocab_size": 100, "character_coverage": 1.0, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=both, model_prefix=own, **options)
    pairs = [(s, t + " főnf" * (n % 2)) for n, (s, t) in enumerate(PAIRS[:200])]
    files = corpus(tmp_path, pairs) | corpus(tmp_path, PAIRS[300:310], "valid")
    result = train(tmp_path / "run", files | {"data.sentencepiece": f"{own}.model"})
    assert "The target vocabulary lacks 'ő', so 50.0% of lines" in result.err


def test_sources_are_tidied_and_targets_are_not(tmp_path):
    pairs = [*PAIRS[:200], ("A\xa0do\xadg.", "Ein\xa0Hund."), ("\u200b", "Nichts.")]
    files = corpus(tmp_path, pairs) | corpus(tmp_path, PAIRS[300:310], "valid")
    assert "1 blank on a side" in train(tmp_path / "run", files).err
    assert cached_pairs(tmp_path / "run")[0][-1] == ("A dog.", "Ein\xa0Hund.")


def test_text_that_came_cut_into_pieces_is_joined(tmp_path):
    files = corpus(tmp_path, [(s, t.replace("ein", "ei@@ n")) for s, t in PAIRS[:200]])
    for side in ("source", "target"):
        words = files[f"data.{side}.vocabulary"] = tmp_path / f"{side}.words"
        must_run("vocab", f"--input={files[f'data.train_{side}']}", f"--output={words}")
    result = train(tmp_path / "run", files)
    assert result.status == 0 and "subword pieces" not in result.err
    assert set(cached_pairs(tmp_path / "run")[0]) < set(PAIRS)
