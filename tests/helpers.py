"""Running the real commands, and making small corpora and models."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from nmt_jax.arrays.packing import Rows
from nmt_jax.arrays.sentences import Sentences
from nmt_jax.cli import main
from nmt_jax.config import ModelConfig, build
from nmt_jax.data import synthetic
from nmt_jax.models.seq2seq import Seq2Seq, initial_weights
from nmt_jax.store.loading import load_model

ROOT = Path(__file__).parents[1]
SMALL = {"model.width": 32, "model.layers": 1, "model.heads": 2, "model.feed_forward": 64}
RNN = {"model.encoder.kind": "stacked_bidirectional", "model.decoder.kind": "conditional"}
# For runs whose quality does not matter. Most tests share these shapes, and so their compilation.
BRIEF = SMALL | {
    "data.vocab_size": 330,
    "train.batch_tokens": 256,
    "train.r_drop": 0,
    "train.max_steps": 4,
    "train.validate_every": 1000,
    "decode.beam_size": 1,
    "decode.max_length": 8,
}
STARTED = []  # The processes of the current test.
PAIRS = synthetic.corpus()["train"]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.split("\n")[:-1]]


def run(*arguments, stdin=b""):
    """Runs `nmt-jax` in this process."""
    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    stdin = io.TextIOWrapper(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin))
    with (
        mock.patch.object(sys, "stdin", stdin),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        status = main.run([str(argument) for argument in arguments])
    return Result(status, out.buffer.getvalue().decode(), err.getvalue())


def must_run(*arguments, stdin=b""):
    result = run(*arguments, stdin=stdin)
    assert result.status == 0, result.err
    return result


def refusal(result):
    """The one-line message of a command that failed cleanly."""
    message = result.err.splitlines()[-1] if result.err else ""
    assert result.status == 1 and message.startswith("Error: "), result.err
    return message


def start(*arguments, devices=2, env=None, **options):
    """Starts `nmt-jax` as a process of its own."""
    xla_flags = os.environ["XLA_FLAGS"].replace("device_count=2", f"device_count={devices}")
    process = subprocess.Popen(
        [sys.executable, "-c", "from nmt_jax.cli.main import main; main()", *map(str, arguments)],
        env=os.environ | {"XLA_FLAGS": xla_flags, "PYTHONPATH": str(ROOT)} | (env or {}),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
    )
    STARTED.append(process)
    return process


def finish(process, stdin=None):
    try:
        out, err = process.communicate(stdin, timeout=300)
    finally:
        process.kill()
    return Result(process.returncode, (out or b"").decode(), (err or b"").decode())


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, finish(process).err
        assert time.monotonic() < deadline
        time.sleep(0.002)


def flags(settings):
    return [f"--config.{name}={value}" for name, value in settings.items()]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(line + "\n" for line in lines).encode())
    return path


def corpus(folder, pairs=PAIRS[:200], part="train"):
    """Writes pairs, and returns the settings that name them."""
    return {
        f"data.{part}_{side}": write_lines(folder / f"{part}.{side}", lines)
        for side, lines in zip(("source", "target"), zip(*pairs, strict=True), strict=True)
    }


def train_command(workdir, settings):
    return ["train", f"--workdir={workdir}", *flags(BRIEF | settings)]


def train(workdir, settings):
    return run(*train_command(workdir, settings))


def metrics(workdir):
    path = workdir / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def checkpoint_steps(workdir):
    return sorted(int(x.name) for x in workdir.glob("checkpoints/*") if x.name.isdecimal())


def last_weights(workdir):
    return load_model(workdir, checkpoint_steps(workdir)[-1]).weights


def assert_close(actual, expected, tolerance=0.0):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, x), y in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance, err_msg=str(path), equal_nan=False)


def random_model(settings=None, vocab_size=13, seed=0):
    """A module with every weight, biases included, away from its first value."""
    config = build(ModelConfig, {"width": 8, "layers": 2, "heads": 2} | (settings or {}))
    model = Seq2Seq(config, vocab_size, vocab_size, bos=vocab_size - 2)
    rng = np.random.default_rng(seed)
    return model, jax.tree.map(
        lambda x: x + rng.normal(0, 0.2, x.shape).astype(np.float32), initial_weights(model, seed)
    )


def tokens(rows, width):
    """Tokens from rows, each a list of sentences."""
    sentences = [sentence for row in rows for sentence in row]
    layout = Rows.of_sizes(np.arange(len(sentences)), np.array([len(row) for row in rows]))
    return layout.tokens(Sentences.from_lists(sentences), len(rows), width)
