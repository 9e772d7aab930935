"""No file is lost, and no record is false."""

import errno
import json
import re
import shutil
import signal
import subprocess
from unittest import mock

import numpy as np
import pytest
from helpers import (
    PAIRS,
    assert_close,
    checkpoint_steps,
    corpus,
    finish,
    flags,
    last_weights,
    metrics,
    must_run,
    refusal,
    run,
    start,
    train,
    train_command,
    wait_until,
    write_lines,
)

from nmt_jax.store import checkpoints
from nmt_jax.store.loading import load_model
from nmt_jax.store.progress import Validation
from nmt_jax.text.subwords import train_sentencepieces
from nmt_jax.training import loop, validation
from nmt_jax.training.signals import ending_signals


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored(workdir, name):
    return json.loads((workdir / name).read_bytes())


def changes(workdir):
    """Less the corpus's move, which a copied run has."""
    return [
        x for x in stored(workdir, "run.json")["changes"] if not x["option"].startswith("data.")
    ]


def fail_to_start(workdir, settings):
    """As when a batch does not fit in memory: after the work directory has been written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop.Trainer, "_rehearse", mock.Mock(side_effect=OSError))
        assert run("train", f"--workdir={workdir}", *flags(settings)).status == 1


def test_a_failed_start_claims_nothing_and_users_files_outlive_a_run(tmp_path):
    workdir = tmp_path / "run"
    assert "does not exist" in refusal(
        train(workdir, corpus(tmp_path) | {"data.train_source": "x"})
    )
    assert [path.name for path in workdir.iterdir()] == [".lock"]
    (workdir / "run.json").write_text('{"format_version": 1}')  # As an earlier release left it.
    settings = corpus(workdir / "cache") | {"train.checkpoint_every": 1, "train.keep_latest": 1}
    write_lines(workdir / "cache" / ("a" * 24) / "notes", ["mine"])
    mine = contents(workdir / "cache")
    assert train(workdir, settings | {"train.keep_best": 1}).status == 0
    for name in ("4/notes", "3/notes", "4-keep/weights/copy", "../model/notes"):
        mine[write_lines(workdir / "checkpoints" / name, ["mine"]).resolve()] = b"mine\n"
    next(workdir.glob("cache/*/index.json")).unlink()
    assert train(workdir, settings | {"train.keep_best": 1, "train.max_steps": 40}).status == 0
    assert mine.items() <= contents(workdir).items()
    assert not (workdir / "checkpoints/4/weights").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format_version": 3, "job": 7}', "another program's"),
        ("run.json", "[]", "another program's"),
        ("run.json", "job 7", "another program's"),
        ("metrics.jsonl", "{}", "but no run.json of ours"),
        ("checkpoints/100/theirs", "", "but no run.json of ours"),
        ("built-in/train.en", "My own.", "is not the built-in corpus"),
    ],
)
def test_what_is_in_the_way_is_named_and_left(tmp_path, name, content, message):
    theirs = write_lines(tmp_path / name, [content])
    assert message in refusal(train(tmp_path, {}))
    assert contents(tmp_path) == {theirs: f"{content}\n".encode(), tmp_path / ".lock": b""}


def test_an_input_where_the_run_writes_is_refused(tmp_path):
    fail_to_start(tmp_path, corpus(tmp_path) | {"data.vocab_size": 330})
    assert "is where the run writes" in refusal(train(tmp_path, corpus(tmp_path / "model")))


def test_no_command_writes_over_a_model_or_a_run(trained, tmp_path):
    workdir = shutil.copytree(trained, tmp_path / "run")
    (tmp_path / "link").symlink_to(workdir / "model/weights.npz")
    before, model = contents(workdir), f"--model={workdir}"
    text = write_lines(tmp_path / "text", ["A dog."])
    names = (
        "model/weights.npz",
        "model/source.model",
        "run.json",
        "checkpoints/300/orbax.checkpoint",
    )
    for output in (*(workdir / name for name in names), tmp_path / "link"):
        for command in (
            ("decode", model),
            ("score", model, f"--source={text}", f"--target={text}"),
            ("vocab",),
        ):
            assert "part of a model or a run" in refusal(run(*command, f"--output={output}"))
    assert contents(workdir) == before
    must_run("decode", model, f"--input={text}", f"--output={workdir}/model/source.txt")


def test_training_outlives_the_reader_of_its_log(tmp_path):
    command = train_command(tmp_path / "run", corpus(tmp_path))
    process = start(*command, stderr=subprocess.STDOUT)
    assert process.stdout.readline().startswith(b"Recipe")
    process.stdout.close()
    assert process.wait(300) == 0 and load_model(tmp_path / "run").weights


def test_a_hang_up_saves_and_a_run_cut_to_that_length_validates_and_ends(tmp_path):
    workdir, settings = tmp_path / "run", corpus(tmp_path) | {"train.log_every": 1}
    process = start(*train_command(workdir, settings | {"train.max_steps": 900}))
    wait_until(lambda: len(metrics(workdir)) > 2, process)
    process.send_signal(signal.SIGHUP)
    assert finish(process).status == 128 + signal.SIGHUP
    (step,), weights = checkpoint_steps(workdir), last_weights(workdir)
    assert "Done." in train(workdir, settings | {"train.max_steps": step - 1}).err
    assert "finished at step" in train(workdir, settings | {"train.max_steps": step}).err
    assert [record["step"] for record in metrics(workdir)] == list(range(1, step + 1))
    assert {"loss", "valid_bleu"} < metrics(workdir)[-1].keys()
    assert_close(load_model(workdir).weights, weights)


def test_nohup_is_heeded():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert ending_signals() == [signal.SIGTERM]
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_records_tell_what_happened(finished):
    workdir, settings = finished
    slower, before = settings | {"optimizer.learning_rate": 1e-3}, stored(workdir, "config.json")
    assert re.search("no effect: .*learning_rate from 0.01 to 0.001", train(workdir, slower).err)
    assert stored(workdir, "config.json") == before and not stored(workdir, "run.json")["changes"]
    result = train(workdir, slower | {"train.max_steps": 6})
    assert re.search("Changed at step 4: .*optimizer.learning_rate from 0.01 to 0.001;", result.err)
    assert changes(workdir) == [
        {"step": 4, "option": "optimizer.learning_rate", "before": 0.01, "after": 0.001},
        {"step": 4, "option": "train.max_steps", "before": 4, "after": 6},
    ]
    shutil.rmtree(workdir / "checkpoints/6")  # What was trained at that rate is lost.
    assert train(workdir, settings | {"train.max_steps": 6}).status == 0
    assert [x["option"] for x in changes(workdir)] == ["train.max_steps"]


def test_scores_that_do_not_compare_are_not_ranked_together(finished, monkeypatch):
    workdir, settings = finished
    best, by_characters = load_model(workdir).weights, {4: 90.0, 6: 80.0}
    monkeypatch.setattr(
        validation.Validator,
        "__call__",
        lambda _, step, x: validation.Scores(Validation(step, by_characters[step], 1), {}, []),
    )
    result = train(workdir, settings | {"train.max_steps": 6, "train.bleu_tokenizer": "char"})
    assert "measured another way" in result.err and "BLEU 90.00 at step 4" in result.err
    assert_close(load_model(workdir).weights, best)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EIO, "Input/output error"),
        ValueError("NOT_FOUND: Error reading [os_error_code='116']"),
        ValueError("UNAVAILABLE: the bucket did not answer"),
    ],
)
def test_a_passing_read_error_is_not_damage(finished, monkeypatch, error):
    workdir, settings = finished
    before = contents(workdir)
    monkeypatch.setattr(checkpoints.ocp, "load_checkpointables", mock.Mock(side_effect=error))
    assert "Nothing was changed" in refusal(train(workdir, settings | {"train.max_steps": 6}))
    assert contents(workdir) == before


def test_an_unexplained_read_error_is_tried_again(finished, monkeypatch):
    load = mock.Mock(wraps=checkpoints.ocp.load_checkpointables)
    load.side_effect = [RuntimeError("?"), mock.DEFAULT, mock.DEFAULT]
    monkeypatch.setattr(checkpoints.ocp, "load_checkpointables", load)
    assert "finished at step 4" in train(*finished).err and load.call_count > 1


def test_a_failed_fine_tuning_leaves_no_tokenizer_behind(trained, tmp_path):
    files, workdir = corpus(tmp_path), tmp_path / "run"
    fail_to_start(workdir, files | {"init_from": trained})
    assert train(workdir, files).status == 0
    assert load_model(workdir).tokenizers.source.size == 330


def test_fine_tuning_resumes_wherever_its_first_model_is(trained, trained_rnn, tmp_path):
    base = shutil.copytree(trained / "model", tmp_path / "base")
    settings = corpus(tmp_path) | {"train.batch_tokens": 256, "train.max_steps": 1}

    def resume(more):
        return run("train", f"--workdir={tmp_path}/run", *flags(settings | more))

    assert resume({"init_from": base}).status == 0
    assert "finished at step 1" in resume({"init_from": f"{base}/"}).err
    moved = base.rename(tmp_path / "moved")
    assert "finished at step 1" in resume({"init_from": base}).err
    assert "Resuming from step 1" in resume({"init_from": moved, "train.max_steps": 2}).err
    assert "is another model" in refusal(resume({"init_from": trained_rnn}))
    assert "init_from" in refusal(resume({}))


def test_a_damaged_token_cache_is_made_again(finished):
    workdir, settings = finished
    before = {k: x for k, x in contents(workdir / "cache").items() if k.suffix != ".npz"}
    for path in workdir.glob("cache/*/*"):
        for damaged in (bytes(path.stat().st_size), path.read_bytes()[:-9]):
            path.write_bytes(damaged)
            assert train(workdir, settings).status == 0
            assert before.items() <= contents(workdir / "cache").items()
            assert path.read_bytes() != damaged


@pytest.mark.parametrize("gone", ["model/weights.npz", "model/source.model", "model"])
def test_a_deleted_best_model_is_recovered(tmp_path, scripted, gone):
    workdir, settings = tmp_path / "run", corpus(tmp_path) | scripted(1, 5, 2)
    assert train(workdir, settings).status == 0
    best = load_model(workdir).weights
    shutil.rmtree(workdir / gone) if gone == "model" else (workdir / gone).unlink()
    assert "step 2 is used: it is the best" in must_run("decode", f"--model={workdir}").err
    assert_close(load_model(workdir).weights, best)
    assert train(workdir, settings).status == 0
    assert_close(load_model(workdir / "model").weights, best)
    shutil.rmtree(workdir / "model")
    shutil.rmtree(workdir / "checkpoints/2")
    assert "step 3 is used: the best one is gone" in must_run("decode", f"--model={workdir}").err
    shutil.rmtree(workdir / "checkpoints/description")
    assert "model lacks model.json" in refusal(run("decode", f"--model={workdir}"))


def test_a_run_goes_on_when_its_best_model_is_gone_for_good(tmp_path, scripted):
    workdir, settings = tmp_path / "run", corpus(tmp_path) | scripted(9, 9, 9, 1)
    settings |= {"train.validate_every": 2, "train.checkpoint_every": 1}
    assert train(workdir, settings).status == 0
    for name in ("model", "checkpoints/2", "checkpoints/4"):
        shutil.rmtree(workdir / name)
    result = train(workdir, settings)
    assert "its checkpoint are gone" in result.err and "BLEU 1.00 at step 4" in result.err
    assert_close(load_model(workdir / "model").weights, last_weights(workdir))


def test_a_work_directory_renamed_during_a_run_stays_whole(tmp_path, monkeypatch):
    settings = corpus(tmp_path) | {"train.checkpoint_every": 2}
    pause = loop.Trainer._pause

    def rename_and_pause(trainer, due):
        if trainer.progress.step == 4:
            trainer.saver.wait()
            (tmp_path / "run").rename(tmp_path / "renamed")
        pause(trainer, due)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "_pause", rename_and_pause)
        assert "was moved or deleted" in refusal(train(tmp_path / "run", settings))
    assert not (tmp_path / "run").exists()
    assert "Resuming from step 2" in train(tmp_path / "renamed", settings).err


@pytest.mark.parametrize("stamped", [True, False], ids=["stamped", "version-1"])
def test_weights_config_and_tokenizers_are_checked_against_each_other(trained, tmp_path, stamped):
    model = shutil.copytree(trained / "model", tmp_path / "model")
    if not stamped:
        np.savez(model / "weights.npz", **load_model(model).weights)
    description = (model / "model.json").read_text()
    edits = [("layers", 2), ("layers", 999), ("layers", 10**6), ("feed_forward", 8)]
    for name, value in edits + [("activation", "gelu")] * stamped:
        changed = json.loads(description)
        changed["model"]["decoder"][name] = value
        (model / "model.json").write_text(json.dumps(changed))
        message = refusal(run("decode", f"--model={model}"))
        assert "do not fit" in message or "layers must be at most" in message
    (model / "model.json").write_text(description)
    size = load_model(model).tokenizers.source.size
    other = train_sentencepieces([f"{n * 7919} {n}x{n} {PAIRS[n][0]}" for n in range(3000)], size)
    (model / "source.model").write_bytes(other.model)
    assert other.size == size and "tokenizer" in refusal(run("decode", f"--model={model}"))
