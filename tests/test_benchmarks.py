"""The benchmarks still run. Nothing here is timed."""

import os
import re
import shutil
import sys

import pytest

from benchmarks import __main__ as command
from benchmarks import accelerator, bench, quality, scale
from nmt_jax.text.lines import read_lines


@pytest.fixture
def small(trained, tmp_path, sources):
    made = bench.Bench(tmp_path, tmp_path, bench.Path(sys.executable), "", trained)
    made.__dict__ |= {"captions": sources, "device": "cpu"}
    return made


def test_the_accelerator_suite_runs_at_toy_size_with_a_peer_missing(
    shared, tmp_path, monkeypatch, capsys
):
    pytest.importorskip("ctranslate2")
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace("count=2", "count=1"))
    monkeypatch.setattr(bench.Bench, "has_peer", lambda _, name: name == "ctranslate2")
    accelerator.run(bench.Bench(shared / "data", tmp_path, bench.Path(sys.executable), "", None))
    out, beside = capsys.readouterr().out, r"; ctranslate2 float32 [\d,.]+, ratio"
    for line in (
        r"SIGTERM gave status 143, and it resumed at [1-9]",
        r"Multi30k, raw, test: [\d.]+ BLEU",
        r"batches of 128: [\d,.]+ tokens/s",
        rf"each at its best: [\d,.]+ tokens/s{beside}",
        rf"second time: [\d.]+ s{beside}",
    ):
        assert re.search(line, out), out


def test_quality_scores_a_model(small, trained, built_in):
    task = quality.Task("{}.{}", ("train", "valid", "test"), ("en", "de"), "13a")
    for name in ("test.en", "test.de"):
        shutil.copy(built_in[name], small.data)
    assert quality._score(small, "toy", task, trained) > 70
    assert len(list(read_lines(small.scratch / "toy.out"))) == 200


def test_scale_moves_a_checkpoint(finished):
    scale._move_checkpoint(finished[0], 99)
    assert (finished[0] / "checkpoints/99").is_dir()


def test_the_command_runs_every_suite(shared, trained, monkeypatch, capsys):
    arguments = *command.SUITES, f"--model={trained}", "--only=a whole Multi30k run", "--peers=none"
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
    command.main()
    out = capsys.readouterr().out
    assert all(f"\n{name}\n" in out for name in command.SUITES) and "waiting for data" in out
