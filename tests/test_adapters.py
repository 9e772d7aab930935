"""Fine-tuning with LoRA."""

import shutil

import jax
import numpy as np
import pytest
from helpers import (
    PAIRS,
    assert_close,
    checkpoint_steps,
    corpus,
    flags,
    last_weights,
    metrics,
    must_run,
    random_model,
    refusal,
    run,
    tokens,
)

from nmt_jax import Translator, storage
from nmt_jax.config import build
from nmt_jax.config.run import TrainConfig
from nmt_jax.data.batches import Batch
from nmt_jax.models import adapters, products
from nmt_jax.models.weights import by_path, nested
from nmt_jax.store.checkpoints import Checkpoints
from nmt_jax.store.loading import load_model
from nmt_jax.training.loss import loss_and_gradients
from nmt_jax.training.step import placed_frozen

CGRU = {"encoder.kind": "bidirectional", "decoder.kind": "conditional"}


@pytest.mark.parametrize("settings", [{}, CGRU], ids=["transformer", "rnn"])
def test_adapters_give_the_loss_and_gradients_of_their_merged_model(settings, monkeypatch):
    monkeypatch.setattr(products, "_LEAST_INPUTS", 1)
    monkeypatch.setattr(products, "_LEAST_OUTPUTS", 14)  # So only some are held transposed.
    (model, params), rng = random_model(settings | {"layers": 1}), np.random.default_rng(0)
    frozen, config = by_path(params), build(TrainConfig, {})
    first = adapters.initial_adapters(frozen, {"target_table": 2}, rank=2, seed=1)
    assert_close(adapters.merged(frozen, first), frozen)
    own = {path: x + rng.normal(0, 0.1, x.shape).astype("f") for path, x in first.items()}
    batch = Batch(tokens([[[3, 11, 12]]], 4), tokens([[[11, 6, 12]]], 4), np.uint32([1]))
    differentiate = jax.jit(loss_and_gradients, static_argnums=(0, 3))
    loss, gradients = differentiate(
        model, nested(own), batch, config, placed_frozen(params, np.dtype("f"))
    )
    merged_loss, whole = differentiate(model, nested(adapters.merged(frozen, own)), batch, config)
    whole, expected = by_path(whole), {}
    for layer in (path.removesuffix("down") for path in own if path.endswith("down")):
        expected[layer + "down"] = whole[layer + "kernel"] @ own[layer + "up"].T
        expected[layer + "up"] = own[layer + "down"].T @ whole[layer + "kernel"]
    expected["target_table_last_rows"] = whole["target_table"][-2:]
    assert_close((loss, by_path(gradients)), (merged_loss, expected), 1e-4)


def test_a_run_learns_stores_only_adapters_resumes_and_stands_alone(trained, tmp_path):
    # Adapters leave the output table alone, so the sentence has words that the model can write.
    pairs = [(source, "Der König malt die Ente.") for source, _ in PAIRS[:400]]
    first = shutil.copytree(trained / "model", tmp_path / "first")
    settings = corpus(tmp_path, pairs[20:]) | corpus(tmp_path, pairs[:20], "valid")
    settings |= {
        "data.check_pairing": False,
        "init_from": first,
        "train.lora_rank": 4,
        "optimizer.learning_rate": 0.1,
    }
    settings |= {"train.max_steps": 60, "train.validate_every": 30, "decode.beam_size": 1}
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    must_run("train", f"--workdir={whole}", *flags(settings))
    assert metrics(whole)[-1]["valid_loss"] < metrics(whole)[0]["valid_loss"] / 2
    stored = Checkpoints(storage.as_path(whole)).read_newest().parts["weights"]
    assert {name.rpartition(".")[2] for name in stored} == {"down", "up"}

    before, after = load_model(first).weights, load_model(whole).weights
    changed = {path for path in after if not np.array_equal(after[path], before[path])}
    assert changed == {path for path in before if path.endswith("kernel")}

    shutil.rmtree(first)
    shutil.rmtree(shutil.copytree(whole, resumed) / "checkpoints/60")
    must_run("train", f"--workdir={resumed}", *flags(settings))
    assert checkpoint_steps(resumed)[-1] == 60
    assert_close(last_weights(resumed), last_weights(whole))
    alone = shutil.copytree(whole / "model", tmp_path / "alone")
    assert Translator.load(alone).translate([pairs[0][0]], beam_size=1) == [pairs[0][1]]
    longer = flags(settings | {"train.max_steps": 61})
    assert "train.lora_rank = 4" in refusal(
        run("train", f"--workdir={whole}", *longer, "--config.train.lora_rank=8")
    )
    (whole / "checkpoints/frozen.npz").unlink()
    assert "frozen.npz is missing" in refusal(run("train", f"--workdir={whole}", *longer))


def test_adapters_need_a_model_to_adapt(tmp_path):
    assert "init_from" in refusal(
        run("train", f"--workdir={tmp_path}", "--config.train.lora_rank=4")
    )
