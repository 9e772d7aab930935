"""Runs that are stopped, killed, damaged or started twice."""

import json
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import fsspec
import pytest
from helpers import (
    PAIRS,
    RNN,
    assert_close,
    checkpoint_steps,
    corpus,
    finish,
    last_weights,
    metrics,
    must_run,
    refusal,
    start,
    train,
    train_command,
    wait_until,
    write_lines,
)

from nmt_jax import storage
from nmt_jax.store.loading import load_model
from nmt_jax.training import workdir as workdirs

OFTEN = {"train.log_every": 3, "train.checkpoint_every": 5, "train.validate_every": 20}


def assert_same_run(workdir, expected):
    assert checkpoint_steps(workdir) == checkpoint_steps(expected)
    assert_close(last_weights(workdir), last_weights(expected))
    assert_close(load_model(workdir).weights, load_model(expected).weights)
    ours, theirs = (
        [{k: v for k, v in record.items() if "second" not in k} for record in metrics(x)]
        for x in (workdir, expected)
    )
    assert ours == theirs


def steps_logged(workdir):
    return max((record["step"] for record in metrics(workdir)), default=0)


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_kills_change_nothing(tmp_path, kills):
    settings, workdir = (
        corpus(tmp_path) | OFTEN | {"train.max_steps": 20 * kills},
        tmp_path / "killed",
    )
    assert train(tmp_path / "whole", settings).status == 0
    rng, kills_during_saves = random.Random(0), 0

    for kill in range(kills):
        saved = max(checkpoint_steps(workdir), default=0)
        process = start(*train_command(workdir, settings))
        if kill == 0:  # While the token cache is built.
            wait_until(lambda: (workdir / "cache").exists(), process)
        elif kill < kills / 6:
            time.sleep(rng.uniform(0.5, 2.5))
        else:
            wait_until(lambda n=saved: max(checkpoint_steps(workdir), default=0) > n, process)
            if kill % 2:
                wait_until(lambda: list(workdir.glob("checkpoints/*tmp*")), process)
            time.sleep(rng.uniform(0, 0.02 if kill % 2 else 0.1))
        process.kill()
        assert finish(process).status == -signal.SIGKILL
        kills_during_saves += bool(list(workdir.glob("checkpoints/*tmp*")))
    assert "Resuming from step" in train(workdir, settings).err
    assert_same_run(workdir, tmp_path / "whole")
    assert kills_during_saves >= kills / 6


@pytest.mark.parametrize(
    ("model", "number"),
    [
        ({}, signal.SIGINT),
        pytest.param(RNN, signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_and_a_second_run_is_refused_meanwhile(tmp_path, model, number):
    settings = corpus(tmp_path) | model | {"train.max_steps": 60, "train.log_every": 7}
    assert train(tmp_path / "whole", settings).status == 0
    workdir = tmp_path / "stopped"
    process = start(*train_command(workdir, settings))
    wait_until(lambda: metrics(workdir), process)
    process.send_signal(signal.SIGSTOP)
    second = train(workdir, settings)
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    result = finish(process)
    assert "Another run is using" in refusal(second)
    assert result.status == 128 + number and "The same command resumes" in result.err
    (stopped_at,) = checkpoint_steps(workdir)
    assert steps_logged(workdir) <= stopped_at < 60
    assert must_run("decode", f"--model={workdir}", stdin="A dog.").out.strip()
    assert train(workdir, settings).status == 0
    shutil.rmtree(workdir / "checkpoints" / str(stopped_at))
    assert_same_run(workdir, tmp_path / "whole")


@pytest.mark.parametrize("damage", ["flip", "truncate", "empty"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(finished, damage):
    workdir, settings = finished
    expected = last_weights(workdir)
    files = [x for x in (workdir / "checkpoints/4").rglob("*") if x.is_file()]
    largest = max(files, key=lambda x: x.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content if damage == "flip" else content[:100])
    for path in files * (damage == "empty"):
        path.unlink()
    result = train(workdir, settings)
    assert "checkpoints/4 is damaged" in result.err and "Resuming from step 2" in result.err
    assert_close(last_weights(workdir), expected)


def test_a_full_disk_gives_the_systems_error_and_spares_earlier_checkpoints(finished):
    workdir, settings = finished
    expected, longer = last_weights(workdir), settings | {"train.max_steps": 2000}
    process = start(
        *train_command(workdir, longer | {"train.checkpoint_every": 500, "train.log_every": 1})
    )
    wait_until(lambda: steps_logged(workdir) > 4, process)
    # A limit on file size fails writes as a full disk does. The logs are allowed to stay small.
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
    process.send_signal(signal.SIGTERM)
    result = finish(process)
    message = refusal(result)
    assert "Traceback" not in result.err
    assert "File too large" in message and "Could not save" in message
    assert checkpoint_steps(workdir) == [2, 4]
    assert_close(last_weights(workdir), expected)


def test_a_used_work_directory_names_what_differs(finished, tmp_path):
    workdir, settings = finished
    before = {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}
    for change, difference in [
        ({"model.width": 64}, "model.width = 32, not 64"),
        ({"data.vocab_size": 400}, "data.vocab_size = 330, not 400"),
        ({"train.batch_tokens": 512}, "train.batch_tokens x train.update_cycle = 256, not 512"),
        (corpus(tmp_path / "other", PAIRS[1:201]), "other contents in data.train_source"),
    ]:
        assert difference in refusal(train(workdir, settings | change))
    assert before == {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}


def test_a_finished_run_says_how_to_go_on_and_can_be_lengthened(finished, tmp_path):
    workdir, settings = finished
    assert (
        "finished at step 4. To train further, raise train.max_steps"
        in train(workdir, settings).err
    )
    shutil.rmtree(workdir / "cache")
    moved = corpus(tmp_path / "moved") | {"train.max_steps": 8, "train.log_every": 1}
    result = train(workdir, moved)
    assert "now 8 steps, and its schedule is stretched" in result.err
    assert [record["step"] for record in metrics(workdir)] == [4, 5, 6, 7, 8]
    assert json.loads((workdir / "config.json").read_text())["train"]["max_steps"] == 8


def test_files_that_are_not_a_runs_own_are_never_overwritten(finished, tmp_path):
    workdir, settings = finished
    theirs = write_lines(tmp_path / "project/config.json", ["{}"])
    assert "Use a new --workdir" in refusal(train(theirs.parent, settings))
    assert "has a model.json but no run.json" in refusal(train(workdir / "model", settings))
    shutil.rmtree(workdir / "checkpoints")
    assert "has a trained model but no checkpoints" in refusal(train(workdir, settings))


class BucketFile(fsspec.spec.AbstractBufferedFile):
    """The class that gcsfs and s3fs build their files on, over a local file."""

    def _fetch_range(self, start, end):
        return Path(self.path).read_bytes()[start:end]

    def _upload_chunk(self, final=False):
        if final:
            Path(self.path).write_bytes(self.buffer.getvalue())
        return final


def test_a_bucket_gets_everything_while_tokens_and_logs_stay_on_local_disk(tmp_path, monkeypatch):
    """A local folder stands in for the bucket: it does not count as local, and has its files."""
    bucket, disk = tmp_path / "bucket", tmp_path / "disk"
    settings = corpus(bucket) | OFTEN | {"schedule.kind": "constant", "train.max_steps": 40}
    assert train(tmp_path / "local", settings).status == 0
    monkeypatch.setattr(storage, "is_local", lambda path: not str(path).startswith(str(bucket)))
    path_class = type(storage.as_path(bucket))
    open_local = path_class.open

    def open_either(path, mode="r", **options):
        if storage.is_local(path) or "b" not in mode:
            return open_local(path, mode, **options)
        return BucketFile(fsspec.filesystem("file"), str(path), mode)

    monkeypatch.setattr(path_class, "open", open_either)
    monkeypatch.setattr(workdirs, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(disk))
    assert train(bucket / "run", settings | {"train.max_steps": 20}).status == 0
    assert list(disk.glob("nmt-jax/tokens/*/source.ids")) and list(bucket.glob("run/tensorboard/*"))
    with workdirs.locked(storage.as_path(bucket / "run")):
        assert "Another run is using" in refusal(train(bucket / "run", settings))
    shutil.rmtree(disk)  # The job comes back on a new machine, and finds the dead one's lease.
    (bucket / "run/.lock").write_text("stale")
    write_lines(bucket / "run/checkpoints/25/weights/unfinished", [])
    assert train(bucket / "run", settings).status == 0
    assert_close(last_weights(bucket / "run"), last_weights(tmp_path / "local"))
    assert [r["step"] for r in metrics(bucket / "run")] == [
        r["step"] for r in metrics(tmp_path / "local")
    ]
