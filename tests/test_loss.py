import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, random_model, tokens

from nmt_jax import hardware
from nmt_jax.arrays.hashing import fold_in
from nmt_jax.config import Config, build
from nmt_jax.config.run import OptimizerConfig, TrainConfig
from nmt_jax.data.batches import Batch
from nmt_jax.models.seq2seq import NEVER
from nmt_jax.models.weights import Role
from nmt_jax.store.progress import Validation
from nmt_jax.training import loss
from nmt_jax.training.candidates import Candidates
from nmt_jax.training.optimizer import make_optimizer
from nmt_jax.training.schedule import learning_rate


def plain_loss(params, model, batch, smoothing, r_drop):
    def log_probs(seeds):
        features, layer = model.run(params, batch.source, batch.target, seeds)
        return jax.nn.log_softmax(layer(features))

    passes = [log_probs(batch.seeds)]
    size = passes[0].shape[-1]
    wanted = jnp.where(
        jax.nn.one_hot(batch.target.ids, size), 1 - smoothing, smoothing / (size - 1)
    )
    if r_drop:
        passes.append(log_probs(fold_in(batch.seeds, "second pass")))
    losses = sum(optax.kl_divergence(x, wanted) for x in passes) / len(passes)
    for one, other in zip(passes, passes[::-1], strict=True):
        losses += r_drop / 2 * optax.kl_divergence(one, jnp.exp(other))
    return (losses * batch.target.real).sum()


@pytest.mark.parametrize(("smoothing", "r_drop"), [(0, 0), (0.1, 0), (0.1, 1.5)])
def test_the_blocked_loss_equals_the_plain_one(smoothing, r_drop, monkeypatch):
    monkeypatch.setattr(hardware, "CPU", dataclasses.replace(hardware.CPU, loss_block_logits=0))
    monkeypatch.setattr(loss, "_LEAST_BLOCK_TOKENS", 5)  # Several blocks, the last part empty.
    model, params = random_model({"layers": 1, "dropout": 0.3})
    source, target = tokens([[[1, 2], [3]], [[4]]], 4), tokens([[[5, 6, 7], [8, 0]], [[9, 1]]], 7)
    batch = Batch(source, target, np.uint32([5, 6]))
    config = build(TrainConfig, {"label_smoothing": smoothing, "r_drop": r_drop})
    actual = jax.jit(lambda p: loss.loss_and_gradients(model, p, batch, config))(params)
    plain = jax.value_and_grad(lambda p: plain_loss(p, model, batch, smoothing, r_drop))
    assert_close(actual, jax.jit(plain)(params), 2e-4)


@pytest.mark.parametrize("r_drop", [0, 1.5])
def test_the_sampled_loss_equals_the_plain_one_of_its_candidates(r_drop):
    model, params = random_model({"layers": 1, "dropout": 0.3})
    batch = Batch(tokens([[[1, 2], [3]]], 4), tokens([[[5, 6, 7], [8, 5]]], 7), np.uint32([5]))
    ids, real = batch.target.ids.ravel(), batch.target.real.ravel()
    drawn = Candidates.draw(ids, real, 7, model.target_vocab_size, batch.seeds)
    offsets = np.full(model.target_vocab_size, -50.0)
    offsets[drawn.ids] = np.log(drawn.weights)

    def plain(params):
        shifted = params | {"output_bias": params["output_bias"] + offsets}
        return plain_loss(shifted, model, batch, 0, r_drop)

    config = build(TrainConfig, {"label_smoothing": 0, "r_drop": r_drop, "sampled_vocab": 7})
    actual = jax.jit(lambda p: loss.loss_and_gradients(model, p, batch, config))(params)
    assert_close(actual, jax.jit(jax.value_and_grad(plain))(params), 2e-4)


def test_a_batch_that_could_write_most_of_the_vocabulary_gets_the_whole_softmax():
    model, params = random_model({"layers": 1})
    target = tokens([[[5, 6, 7]]], 2 * model.target_vocab_size)
    batch = Batch(tokens([[[1, 2]]], 4), target, np.uint32([5]))
    whole, sampled = (
        jax.jit(loss.loss_and_gradients, static_argnums=(0, 3))(model, params, batch, config)[0]
        for config in (build(TrainConfig, {"sampled_vocab": count}) for count in (0, 2))
    )
    assert whole == sampled


def test_candidates_are_the_written_pieces_and_on_average_stand_for_each_other_once():
    ids, real = np.array([3, 9, 3, 17, 4]), np.array([True, True, True, True, False])
    seeds = np.arange(4000, dtype=np.uint32)
    drawn = jax.jit(jax.vmap(lambda seed: Candidates.draw(ids, real, 10, 24, seed)))(seeds)
    assert (np.take_along_axis(drawn.ids, drawn.places[:, ids[real]], 1) == ids[real]).all()
    means = np.bincount(np.ravel(drawn.ids), np.ravel(drawn.weights)) / len(seeds)
    assert (means[ids[real]] == 1).all() and means == pytest.approx(np.ones(24), abs=0.1)


def test_stacked_muon_equals_optax_on_each_matrix_and_leaves_embeddings_to_adam():
    rng = np.random.default_rng(0)
    shapes = {"a": {"kernel": (8, 8)}, "b": {"kernel": (8, 8)}, "c": {"kernel": (4, 12)}}
    gradients = {k: {"kernel": rng.normal(size=v["kernel"]).astype("f")} for k, v in shapes.items()}
    theirs = optax.contrib.muon(-1, consistent_rms=0.2)
    expected = jax.jit(theirs.update)(gradients, theirs.init(gradients), gradients)[0]
    gradients["target_table"] = rng.normal(size=(9, 8)).astype("f")
    expected["target_table"] = np.sign(gradients["target_table"])
    roles = {name: {"kernel": Role.KERNEL} for name in shapes} | {"target_table": Role.TABLE}
    ours = make_optimizer(build(OptimizerConfig, {"clip_norm": 0}), roles)
    assert_close(
        jax.jit(ours.update)(gradients, ours.init(gradients), gradients)[0], expected, 1e-4
    )


@pytest.mark.parametrize(
    ("name", "first_update"),
    [
        ("sgd", 0.6),
        ("momentum", 0.6),
        ("adam", 1.0),
        ("adagrad", 0.6 / (0.1 + 0.36) ** 0.5),
        ("rmsprop", 0.6 / (0.98 + 0.02 * 0.36) ** 0.5),
        ("adadelta", 0.6 * (1e-8 / (0.02 * 0.36)) ** 0.5),
    ],
)
def test_the_first_update_of_each_optimizer_after_clipping(name, first_update):
    optimizer, gradients = (
        make_optimizer(build(OptimizerConfig, {"name": name}), {"w": Role.VECTOR}),
        {"w": np.float32([3, 4])},
    )
    update = optimizer.update(gradients, optimizer.init(gradients), gradients)[0]
    assert update["w"][0] == pytest.approx(first_update, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"kind": "linear"}, {0: 0.1, 9: 1, 60: 0.5, 109: 0.01}),
        ({"kind": "linear", "warmup_steps": 4000}, {54: 1, 109: 1 / 55}),
        ({"kind": "inverse_sqrt"}, {4: 0.5, 39: 0.5}),
        ({"kind": "constant"}, {100: 1}),
        ({"kind": "exponential", "decay_steps": 20}, {20: 0.5**0.5, 50: 0.25}),
        ({"kind": "exponential", "decay_steps": 20, "staircase": True}, {29: 1, 30: 0.5}),
        ({"kind": "exponential", "decay_steps": 1, "min_rate": 0.1}, {99: 0.1}),
        ({"kind": "inverse_time", "decay_steps": 10, "stop_step": 30}, {30: 0.5, 90: 0.5}),
        ({"kind": "inverse_sqrt", "start_step": 50, "start_rate": 3}, {49: 3, 50: 0.1}),
        ({"kind": "plateau", "patience": 2}, {39: 1, 40: 0.5, 69: 0.5, 70: 0.25}),
    ],
)
def test_schedules(settings, rates):
    settings = {f"schedule.{k}": v for k, v in ({"warmup_steps": 10} | settings).items()}
    config = build(Config, settings | {"optimizer.learning_rate": 1})
    losses = [Validation(10 * n, 0, x) for n, x in enumerate([5, 4, 4.5, 4.2, 4, 4.1, 4.1], 1)]
    assert {step: learning_rate(config, step, 110, losses) for step in rates} == pytest.approx(
        rates
    )


@pytest.mark.parametrize(
    "settings", [{}, {"encoder.kind": "bidirectional", "decoder.kind": "conditional"}]
)
def test_a_bfloat16_loss_and_its_gradients_are_close_to_float32(settings):
    model, params = random_model(
        settings
        | {"layers": 1, "width": 16, "encoder.activation": "gelu", "decoder.activation": "gelu"}
    )
    rng = np.random.default_rng(0)
    source, target = (tokens([[x] for x in rng.integers(11, size=(16, 6))], 8) for _ in range(2))
    batch, config = (
        Batch(source, target, np.arange(16, dtype=np.uint32)),
        build(TrainConfig, {"r_drop": 1}),
    )
    (exact_loss, exact), (rough_loss, rough) = (
        jax.jit(loss.loss_and_gradients, static_argnums=(0, 3))(x, params, batch, config)
        for x in (model, model.clone(dtype=jnp.bfloat16))
    )
    assert 0 < abs(rough_loss / exact_loss - 1) < 0.01
    for ours, theirs in zip(jax.tree.leaves(rough), jax.tree.leaves(exact), strict=True):
        assert ours.dtype == np.float32
        assert np.linalg.norm(ours - theirs) < 0.15 * np.linalg.norm(theirs) + 0.02


def test_a_token_that_is_out_of_the_distribution_stays_out():
    model, params = random_model({"layers": 1, "tie_softmax": False})
    params["output_bias"][12] = NEVER
    batch = Batch(tokens([[[1, 2]]], 4), tokens([[[5, 6, 7]]], 4), np.uint32([5]))
    value, gradients = jax.jit(loss.loss_and_gradients, static_argnums=(0, 3))(
        model, params, batch, build(TrainConfig, {})
    )
    assert (
        value < 20 and gradients["output_bias"][12] == 0 == abs(gradients["output_table"][12]).max()
    )
    assert gradients["output_bias"].sum() == pytest.approx(0, abs=1e-5)


def test_weight_decay_shrinks_matrices_and_embeddings_only():
    params = {role.name: np.full((2, 2), 3, "f") for role in Role}
    config = build(OptimizerConfig, {"name": "sgd", "weight_decay": 0.1})
    optimizer = make_optimizer(config, {role.name: role for role in Role})
    update = optimizer.update(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)[
        0
    ]
    decays = {name: x[0, 0] for name, x in update.items()}
    assert decays == pytest.approx({"KERNEL": 0.3, "TABLE": 0.3, "CORRECTION": 0.3, "VECTOR": 0})
