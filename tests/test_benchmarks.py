"""The benchmarks still run. Nothing here is timed."""

import re
import shutil
import sys

import pytest

from benchmarks import __main__ as command
from benchmarks import bench, decoding, quality, scale
from nmt_jax.text.lines import read_lines


@pytest.fixture
def small(trained, tmp_path, sources):
    made = bench.Bench(tmp_path, tmp_path, bench.Path(sys.executable), "", trained)
    made.__dict__ |= {"captions": sources, "device": "cpu"}
    return made


def test_decoding_beside_ctranslate2_at_each_of_its_thread_settings(
    small, trained, sources, capsys
):
    pytest.importorskip("ctranslate2")
    decoding._compare(small, "toy", trained, sources, [(4, 4)])
    rates = r"[\d,.]+ tokens/s; ctranslate2 float32 [\d,]+, ratio [\d.]+; ctranslate2 int8"
    assert re.search(f"toy, batch 4: {rates}", capsys.readouterr().out)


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
