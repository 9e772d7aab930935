"""The train command: what it writes, and how it fails."""

import json
import logging
import math

import jax
import numpy as np
import pytest
from helpers import (
    BRIEF,
    PAIRS,
    RNN,
    SMALL,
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
)
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto import event_pb2

from nmt_jax import storage
from nmt_jax.config import Config
from nmt_jax.config.options import parse_settings
from nmt_jax.store.loading import load_model
from nmt_jax.training import loop, step
from nmt_jax.training.plan import make_plan


def test_a_run_learns_and_records_it(trained, trained_rnn):
    for workdir in (trained, trained_rnn):
        records = metrics(workdir)
        assert [record["step"] for record in records] == list(range(50, 301, 50))
        assert all(record["target_tokens_per_second"] > 0 for record in records)
        assert records[-1]["loss"] < records[0]["loss"] / 4 and records[-1]["valid_bleu"] > 70
    (path,) = (trained / "tensorboard").iterdir()
    events = [event_pb2.Event.FromString(x) for x in RawEventFileLoader(str(path)).Load()]
    values = {value.tag: value for event in events for value in event.summary.value}
    assert values["valid_bleu"].simple_value == pytest.approx(metrics(trained)[-1]["valid_bleu"])
    assert values["translations"].tensor.string_val[0].startswith(b"    Source: ")


@pytest.mark.parametrize(
    "model", [{}, pytest.param(RNN, marks=pytest.mark.slow)], ids=["transformer", "cgru"]
)
def test_two_devices_equal_one_and_accumulating_equals_one_large_batch(tmp_path, model):
    settings = corpus(tmp_path) | model
    assert train(tmp_path / "two", settings).status == 0
    assert finish(start(*train_command(tmp_path / "one", settings), devices=1)).status == 0
    assert_close(last_weights(tmp_path / "one"), last_weights(tmp_path / "two"), 1e-5)
    halves = {"train.batch_tokens": 128, "train.update_cycle": 2}
    assert train(tmp_path / "halves", settings | halves).status == 0
    assert_close(last_weights(tmp_path / "halves"), last_weights(tmp_path / "two"), 1e-5)


def test_nothing_compiles_once_training_has_begun(tmp_path, monkeypatch, caplog):
    rehearse = loop.Trainer._rehearse

    def rehearse_and_clear(trainer):
        rehearse(trainer)
        assert "Compiling" in caplog.text
        caplog.clear()

    monkeypatch.setattr(loop.Trainer, "_rehearse", rehearse_and_clear)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        settings = corpus(tmp_path) | {"train.max_steps": 40, "train.validate_every": 10}
        assert train(tmp_path / "run", settings).status == 0
    assert "Compiling" not in caplog.text


def test_early_stopping_keeps_the_latest_and_the_best(tmp_path, scripted):
    settings = corpus(tmp_path) | scripted(1, 5, 2, 6, 3, 3, 3, 9)
    settings |= {"schedule.kind": "constant", "train.keep_best": 2, "train.keep_latest": 2}
    assert "No gain in 3 validations" in train(tmp_path / "run", settings).err
    assert checkpoint_steps(tmp_path / "run") == [2, 4, 6, 7]
    assert_close(load_model(tmp_path / "run").params, load_model(tmp_path / "run", 4).params)
    assert "raise train.patience" in train(tmp_path / "run", settings).err


def test_early_stopping_does_not_cut_off_a_fall_to_zero(tmp_path, scripted):
    assert train(tmp_path / "run", corpus(tmp_path) | scripted(5, 1, 1, 1, 1, 1)).status == 0
    assert checkpoint_steps(tmp_path / "run")[-1] == 6


def test_a_small_corpus_keeps_a_model_from_before_it_overfits(tmp_path, scripted):
    scripted(*range(1000, 0, -1))  # Its settings are left out, to keep the default interval.
    settings = corpus(tmp_path, PAIRS[:40]) | corpus(tmp_path, PAIRS[300:340], "valid")
    settings |= {"train.max_steps": 0, "train.max_epochs": 70, "train.validate_every": 0}
    assert train(tmp_path / "run", settings).status == 0
    validated = [record for record in metrics(tmp_path / "run") if "valid_bleu" in record]
    assert len(validated) == 7
    first = load_model(tmp_path / "run", validated[0]["step"])
    assert_close(load_model(tmp_path / "run").params, first.params)


@pytest.mark.parametrize("steps", [5, 6, 53])
def test_a_short_run_has_five_validations_spread_out(tmp_path, scripted, steps):
    scripted(*range(steps))
    settings = corpus(tmp_path) | {"train.max_steps": steps, "train.validate_every": 0}
    assert train(tmp_path / "run", settings).status == 0
    gaps = np.diff([0, *(x["step"] for x in metrics(tmp_path / "run") if "valid_bleu" in x)])
    assert len(gaps) == 5 and np.ptp(gaps) <= 1


def test_a_lengthened_run_keeps_its_recipe_and_says_so(tmp_path):
    settings = corpus(tmp_path) | {k: v for k, v in BRIEF.items() if k != "train.r_drop"}
    command = "train", f"--workdir={tmp_path}/run", *flags(settings)
    assert "keeps the recipe" not in must_run(*command, "--config.train.max_epochs=8").err
    result = must_run(*command, "--config.train.max_epochs=25", "--config.train.max_steps=5")
    assert "model.dropout=0.3 in place of 0.1, train.r_drop=1.0 in place of 0.0" in result.err
    config = json.loads((tmp_path / "run/config.json").read_text())
    assert (config["model"]["decoder"]["dropout"], config["train"]["r_drop"]) == (0.1, 0)


def test_the_length_limit_is_raised_for_long_translations_unless_it_is_set(trained, tmp_path):
    files = corpus(tmp_path, [(source, " ".join([target] * 3)) for source, target in PAIRS[:200]])
    plans = [
        make_plan(parse_settings(Config, BRIEF | files | chosen), storage.as_path(tmp_path / "run"))
        for chosen in ({}, {"decode.max_length_ratio": 1.5})
    ]
    raised, chosen = (plan.config.decode.max_length_ratio for plan in plans)
    assert raised >= 3 and chosen == 1.5 and load_model(trained).decode.max_length_ratio == 2
    assert not (tmp_path / "run").exists()


def test_a_run_without_an_average_stores_none_and_can_gain_one(tmp_path):
    workdir, settings = tmp_path / "run", corpus(tmp_path)
    assert train(workdir, settings | {"train.average_rate": 0}).status == 0
    assert not (workdir / "checkpoints/4/average").exists()
    assert_close(load_model(workdir).weights, last_weights(workdir))
    assert train(workdir, settings | {"train.max_steps": 5}).status == 0
    assert (workdir / "checkpoints/5/average").exists()


def test_bfloat16_learns_the_built_in_corpus(tmp_path):
    settings = SMALL | {
        "train.max_steps": 300,
        "train.validate_every": 300,
        "train.dtype": "bfloat16",
    }
    must_run("train", f"--workdir={tmp_path}", *flags(settings))
    assert metrics(tmp_path)[-1]["valid_bleu"] > 70


def poison(monkeypatch, steps):
    """Makes the loss NaN at these steps, through a token that is not in the vocabulary."""
    differentiate, assemble = step.loss_and_gradients, loop.Batches.__getitem__

    def poisoned_loss(model, params, batch, **others):
        factor = jax.numpy.where((batch.source.ids < 0).any(), np.nan, 1)
        return jax.tree.map(lambda x: x * factor, differentiate(model, params, batch, **others))

    def poisoned_batch(batches, index):
        batch = assemble(batches, index)
        batch.source.ids.flat[0] = -1 if index + 1 in steps else batch.source.ids.flat[0]
        return batch

    monkeypatch.setattr(step, "loss_and_gradients", poisoned_loss)
    monkeypatch.setattr(loop.Batches, "__getitem__", poisoned_batch)


def test_a_loss_that_is_not_finite_is_skipped_and_many_stop_the_run(tmp_path, monkeypatch):
    poison(monkeypatch, {2, *range(5, 100)})
    settings = corpus(tmp_path) | {"train.max_steps": 50, "train.checkpoint_every": 1}
    result = train(tmp_path / "run", settings)
    assert "Step 2 was skipped" in result.err
    assert "not finite 10 times in a row, up to step 14" in refusal(result)
    assert checkpoint_steps(tmp_path / "run") == [1, 3, 4]
    assert all(np.isfinite(x).all() for x in last_weights(tmp_path / "run").values())


def test_a_batch_too_large_for_memory_fails_before_the_first_step(tmp_path):
    long_pairs = [(f"{n} " + "a b c d " * 220, "w x y z " * 220) for n in range(300)]
    settings = corpus(tmp_path, PAIRS[:2000] + long_pairs) | corpus(tmp_path, PAIRS[:5], "valid")
    settings |= {"data.max_length": 2048, "train.batch_tokens": 10**6}
    settings |= {"model.width": 1024, "model.heads": 1024}
    assert "train.batch_tokens" in refusal(
        finish(start(*train_command(tmp_path / "run", settings)))
    )
    assert not metrics(tmp_path / "run")


def test_fine_tuning_validates_first_and_never_ends_worse(trained, tmp_path):
    scrambled = [(source, " ".join(target.split()[::-1])) for source, target in PAIRS[:200]]
    settings = corpus(tmp_path, scrambled) | corpus(tmp_path, PAIRS[300:320], "valid")
    settings |= {"init_from": trained, "optimizer.learning_rate": 0.3}
    result = must_run("train", f"--workdir={tmp_path}/run", *flags(settings))
    assert "Fine-tuning gained nothing" in result.err and "Done" not in result.err
    first, *_, last = metrics(tmp_path / "run")
    assert first["step"] == 0 and first["valid_bleu"] > last["valid_bleu"]
    assert math.isclose(last["epoch"], 5)
    assert_close(load_model(tmp_path / "run").params, load_model(trained).params)
    for change, message in (("model.width", "do not fit"), ("data.vocab_size", "has no effect")):
        other = flags(settings | {change: 512})
        assert message in refusal(run("train", f"--workdir={tmp_path}/other", *other))
    config = json.loads((tmp_path / "run/config.json").read_text())
    assert config["model"]["width"] == 32 and config["optimizer"]["name"] == "adam"


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        ("unidirectional", "pass_through", "simple", "additive", "lstm"),
        ("bidirectional", "learned", "attention", "multiplicative", "gru"),
        ("bidirectional_bottom", "zero", "conditional", "multi_head", "layer_norm_lstm"),
    ],
    ids="-".join,
)
def test_the_other_parts_learn_the_built_in_corpus(tmp_path, parts):
    """The fixtures cover the Transformer, stacked_bidirectional, initial_state and additive."""
    names = "encoder.kind", "bridge.kind", "decoder.kind", "decoder.attention.kind", "cell"
    settings = {f"model.{name}": part for name, part in zip(names, parts, strict=True)}
    settings |= {"model.width": 48, "model.encoder.layers": 2, "train.max_epochs": 5}
    if parts[2] == "simple":  # With no attention, it needs every help to remember the source.
        settings |= {"model.encoder.layers": 1, "data.source.right_to_left": True}
        settings |= {"model.hidden_size": 128, "train.max_epochs": 12}
    command = "train", f"--workdir={tmp_path}", *flags(settings | {"train.validate_every": 10_000})
    assert finish(start(*command, env={"XLA_FLAGS": ""})).status == 0  # Optimised, as it runs long.
    print(parts, metrics(tmp_path)[-1]["valid_bleu"])
    assert metrics(tmp_path)[-1]["valid_bleu"] > 80
