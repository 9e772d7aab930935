"""Dropping a corpus's noise, in training and with `nmt-jax clean`."""

import collections
import csv
import json
import random

import hypothesis
import numpy as np
import pytest
from helpers import PAIRS, corpus, must_run, refusal, run, train
from hypothesis import strategies as st

from benchmarks.noise import with_noise
from nmt_jax.data.lexicon import misaligned_below
from nmt_jax.formats.columns import Sought
from nmt_jax.formats.corpora import read_corpus
from nmt_jax.text.lines import read_lines

CLEAN = PAIRS[:1500]


def clean(folder, pairs, *flags):
    """The kept pairs, the rejected rows, and the log."""
    source, target = corpus(folder, pairs).values()
    outputs = f"--output={folder}/kept.tsv.gz", f"--rejected={folder}/rejected.csv"
    result = must_run("clean", f"--source={source}", f"--target={target}", *outputs, *flags)
    rejected = list(csv.DictReader(read_lines(folder / "rejected.csv")))
    return list(read_corpus(folder / "kept.tsv.gz", Sought())), rejected, result.err


def test_training_and_clean_drop_the_same_noise(tmp_path):
    noisy = with_noise(CLEAN)
    kept, rejected, log = clean(tmp_path, noisy)
    assert len(set(CLEAN) - set(kept)) < 15 and len(set(kept) - set(CLEAN)) < 15
    reasons = collections.Counter(row["reason"] for row in rejected)
    assert reasons["untranslated"] == reasons["in the wrong direction"] == 150
    assert all(noisy[int(x["row"]) - 1] == (x["source"], x["target"]) for x in rejected)
    files = corpus(tmp_path, noisy) | corpus(tmp_path, PAIRS[1500:1504], "valid")
    assert log in train(tmp_path / "run", files | {"data.vocab_size": 2000}).err


def test_a_clean_corpus_loses_nothing_and_its_duplicates_are_counted(tmp_path):
    pairs = [*dict.fromkeys(CLEAN), *CLEAN[:7], ("Berlin", "Berlin")]
    kept, rejected, log = clean(tmp_path, pairs)
    assert (kept, rejected) == (pairs, []) and "7 of them duplicates" in log


def test_a_task_with_like_sides_keeps_its_copies(tmp_path):
    draw = random.Random(0)
    pairs = [(x.replace("e", "", 1) if draw.random() < 0.5 else x, x) for x, _ in CLEAN]
    assert clean(tmp_path, pairs)[0] == pairs


def test_a_corpus_with_its_own_language_tags_keeps_its_smaller_direction(tmp_path):
    pairs = [(f"<2de> {en}", de) for en, de in CLEAN] + [
        (f"<2en> {de}", en) for en, de in CLEAN[:300]
    ]
    assert len(clean(tmp_path, pairs)[0]) > 0.99 * len(pairs)


def test_real_text_in_a_third_language_is_dropped(shared, tmp_path):
    def pairs(*names):
        return list(zip(*(read_lines(shared / "data" / x) for x in names), strict=True))

    german = pairs("multi30k/raw/train.en.gz", "multi30k/raw/train.de.gz")[:3000]
    kept, rejected, _ = clean(
        tmp_path, german + pairs("tico/train.en.gz", "tico/train.fr.gz")[:200]
    )
    assert kept[:3000] == german
    assert sum(row["reason"] == "in the wrong language" for row in rejected) > 150


def test_a_model_can_judge_the_alignment(trained, tmp_path):
    _, rejected, _ = clean(tmp_path, with_noise(CLEAN[:600]), f"--model={trained}")
    misaligned = [x for x in rejected if x["reason"] == "misaligned"]
    assert len(misaligned) > 50 and sum((x["source"], x["target"]) in CLEAN for x in misaligned) < 5
    kept = list(csv.DictReader(read_lines(tmp_path / "kept.tsv.gz"), delimiter="\t"))
    assert max(float(x["score"]) for x in misaligned) <= min(float(x["score"]) for x in kept)


def test_clean_writes_json_lines_and_never_over_its_input(tmp_path):
    (path := tmp_path / "in.tsv").write_text("de\ten\nEin Hund.\tA dog.\nJa.\t\nNein.\tNo.\n")
    flags = (
        f"--input={path}",
        f"--rejected={tmp_path}/no.jsonl",
        "--source_language=en",
        "--target_language=de",
    )
    assert "also an input" in refusal(run("clean", *flags, f"--output={path}"))
    must_run("clean", *flags, f"--output={tmp_path}/yes.csv")
    assert (tmp_path / "yes.csv").read_text() == "en,de\nA dog.,Ein Hund.\nNo.,Nein.\n"
    expected = {"row": 2, "reason": "blank on a side", "en": "", "de": "Ja."}
    assert json.loads((tmp_path / "no.jsonl").read_text()) == expected


@hypothesis.given(st.floats(0, 8), st.integers(0, 100))
def test_scores_that_merely_overlap_the_shuffled_ones_drop_next_to_nothing(distance, seed):
    scores, shuffled = np.random.default_rng(seed).normal(size=(2, 20_000))
    assert np.mean(scores + distance < misaligned_below(scores + distance, shuffled)) < 0.005


@pytest.mark.parametrize("share", [0.04, 0.1, 0.3])
def test_the_limit_parts_a_mixture(share):
    scores, shuffled = np.random.default_rng(0).normal(size=(2, 20_000))
    is_true = np.arange(20_000) >= share * 20_000
    is_kept = scores + 5 * is_true >= misaligned_below(scores + 5 * is_true, shuffled)
    assert is_kept[is_true].mean() > 0.99 and is_kept[~is_true].mean() < 0.15
