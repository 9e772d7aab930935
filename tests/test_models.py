"""Equivalences that hold for every combination of parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, random_model, tokens

from nmt_jax import UserError
from nmt_jax.config import ModelConfig, build
from nmt_jax.config.model import ATTENTIONS, BRIDGES, CELLS, DECODERS, ENCODERS
from nmt_jax.interop.huggingface.family import on_both_sides
from nmt_jax.models import layers
from nmt_jax.models.seq2seq import Seq2Seq, initial_weights

SOURCES, TARGETS = [[3, 1, 4, 1, 12], [5, 9, 12]], [[2, 6, 12], [5, 3, 5, 8, 12]]
CGRU = {"encoder.kind": "stacked_bidirectional", "decoder.kind": "conditional"}
LIKE_T5 = {"norm_kind": "rms", "biases": False, "scale_queries": False, "scale_output": True}
LIKE_T5 |= on_both_sides(positions="relative", relative_buckets=4, relative_distance=4, gated=True)
LIKE_MBART = on_both_sides(positions="learned", position_offset=2, embedding_norm=True)


def one_each(sentences, width):
    return tokens([[sentence] for sentence in sentences], width)


def forced_logits(model, params, source, target, seeds=None):
    features, output_layer = model.run(params, source, target, seeds)
    return jnp.where(target.real[..., None], output_layer(features), 0)


def stepped_logits(model, params, source, target):
    steps = target.ids.shape[1]
    cache = model.run(params, source, 2, steps, method=Seq2Seq.prepare)

    def step(cache, scanned):
        time, ids = scanned
        beams = jnp.stack([jnp.zeros_like(ids), ids], axis=1)  # The first beam is a distraction.
        logits, cache = model.run(params, beams, time.repeat(len(ids)), cache, method=Seq2Seq.step)
        return cache, logits[:, 1]

    _, logits = jax.lax.scan(step, cache, (jnp.arange(steps), target.shifted(model.bos).T))
    return jnp.where(target.real[..., None], logits.swapaxes(0, 1), 0)


def gradients(model, params, source, target, seeds=None):
    def loss(params):
        log_probs = jax.nn.log_softmax(forced_logits(model, params, source, target, seeds))
        return jnp.take_along_axis(log_probs, target.ids[..., None], -1).sum()

    return jax.grad(loss)(params)


def check_equivalences(settings):
    model, params = random_model(settings)
    source, target = one_each(SOURCES, 5), one_each(TARGETS, 5)
    # The second copy of each sentence has other ids in its padding, and the short source stands
    # alone, with none.
    both = jax.tree.map(lambda x: np.concatenate([x, x]), (source, target))
    for side in both:
        side.ids[2:][~side.real[2:]] = 7

    @jax.jit
    def compute(params):
        alone = forced_logits(model, params, one_each(SOURCES[1:], 3), one_each(TARGETS[1:], 5))
        stepped = stepped_logits(model, params, source, target)
        return forced_logits(model, params, *both), alone, stepped, gradients(model, params, *both)

    forced, alone, stepped, gradient = jax.device_get(compute(params))
    assert_close(stepped, forced[:2], 1e-4)
    assert_close(forced[2:], forced[:2], 1e-4)
    assert_close(alone[0], forced[1], 1e-4)
    for path, x in jax.tree.leaves_with_path(gradient):
        assert np.isfinite(x).all() and abs(x).max() > 1e-5, path


@pytest.mark.parametrize(
    "settings",
    [{}, {"norm": "post"}, CGRU, LIKE_T5, LIKE_MBART],
    ids=["pre", "post", "cgru", "t5", "mbart"],
)
def test_the_main_models(settings):
    check_equivalences(settings)


PARTS = {
    "bridge.kind": BRIDGES,
    "bridge.input": ("outputs", "final_states"),
    "bridge.direction": ("forward", "backward"),
    "encoder.cell.kind": CELLS,
    "decoder.cell.kind": CELLS,
    "decoder.attention.kind": ATTENTIONS,
    "encoder.layers": (1, 2),
    "decoder.layers": (1, 2),
    "encoder.positions": ("none", "learned", "sinusoidal"),
    "decoder.positions": ("none", "learned", "sinusoidal_inclusive"),
    "decoder.attention.value_size": (6, 8),
    "dense_norm": (False, True),
    "tie_embeddings": (False, True),
    "tie_softmax": (False, True),
    "norm": ("pre", "post"),
}


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("encoder", ENCODERS)
def test_every_encoder_joins_every_decoder_with_random_other_parts(encoder, decoder):
    rng = np.random.default_rng([ENCODERS.index(encoder), DECODERS.index(decoder)])
    for _ in range(100):
        settings = {name: choices[rng.integers(len(choices))] for name, choices in PARTS.items()}
        settings |= {"encoder.kind": encoder, "decoder.kind": decoder}
        try:
            build(ModelConfig, {"width": 8, "heads": 2} | settings).check_trainable()
        except UserError as error:
            assert str(error).startswith(("model.bridge.kind=", "model.decoder.attention.kind"))
        else:
            return check_equivalences(settings)
    pytest.fail("Every combination was refused.")


def test_init_gives_the_first_weights():
    model, _ = random_model(CGRU)
    assert_close(model.init(jax.random.key(3))["params"], initial_weights(model, seed=3))


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (layers.softmax, jax.nn.softmax),
        (
            lambda x: layers.standardise(x, 0.1, True)[0],
            lambda x: jax.nn.standardize(x, epsilon=0.1),
        ),
        (
            lambda x: layers.standardise(x, 0.1, False)[0],
            lambda x: jax.nn.standardize(x, mean=0, epsilon=0.1),
        ),
    ],
    ids=["softmax", "layer norm", "rms norm"],
)
def test_closed_form_derivatives_equal_autodiff(ours, plain):
    x = np.random.default_rng(0).normal(1, 2, (3, 5)).astype(np.float32)
    both = jax.jit(lambda f: (f(x), jax.jacrev(f)(x)), static_argnums=0)
    assert_close(both(ours), both(plain), 1e-5)


def test_rematerialising_changes_no_gradient():
    model, params = random_model(LIKE_T5 | {"layers": 1})
    batch = one_each(SOURCES, 5), one_each(TARGETS, 5), np.uint32([1, 2])
    plain, again = (
        jax.jit(gradients, static_argnums=0).trace(model.clone(rematerialize=x), params, *batch)
        for x in (False, True)
    )
    assert "remat" in str(again.jaxpr) and "remat" not in str(plain.jaxpr)
    assert_close(*(x.lower().compile()(params, *batch) for x in (plain, again)), 1e-5)


@pytest.mark.parametrize("settings", [{}, LIKE_T5], ids=["sinusoids", "relative"])
def test_packed_rows_equal_one_sentence_a_row(settings):
    model, params = random_model(settings)
    packed = tokens([SOURCES], 9), tokens([TARGETS], 10)
    unpacked = one_each(SOURCES, 5), one_each(TARGETS, 5)
    compute = jax.jit(lambda *x: (forced_logits(model, params, *x), gradients(model, params, *x)))
    (logits, gradient), (expected_logits, expected_gradient) = compute(*packed), compute(*unpacked)
    assert_close(logits[packed[1].real], expected_logits[unpacked[1].real], 1e-5)
    assert_close(gradient, expected_gradient, 1e-4)


@pytest.mark.parametrize(
    "settings", [CGRU, CGRU | {"decoder.kind": "attention", "cell": "layer_norm_lstm"}]
)
def test_gradients_taken_after_the_loop_equal_plain_autodiff(settings, monkeypatch):
    model, params = random_model(settings | {"dropout": 0.2})
    batch = one_each(SOURCES, 5), one_each(TARGETS, 5), np.uint32([1, 2])
    deferred = jax.jit(lambda params: gradients(model, params, *batch))(params)
    monkeypatch.setattr(layers, "tapped_product", lambda x, kernel, tap: x @ kernel)
    monkeypatch.setattr(jax.lax, "stop_gradient", lambda x: x)
    assert_close(deferred, jax.jit(lambda params: gradients(model, params, *batch))(params), 1e-4)


@pytest.mark.parametrize("settings", [{}, CGRU], ids=["transformer", "cgru"])
def test_bfloat16_is_close_to_float32_with_float32_gradients(settings):
    model, params = random_model(settings | {"layers": 1})
    batch = one_each(SOURCES, 5), one_each(TARGETS, 5)
    exact, rough = (
        jax.jit(gradients, static_argnums=0)(model.clone(dtype=dtype), params, *batch)
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    assert {x.dtype for x in jax.tree.leaves(rough)} == {np.dtype("float32")}
    exact, rough = (np.concatenate([x.ravel() for x in jax.tree.leaves(g)]) for g in (exact, rough))
    assert 0 < np.linalg.norm(rough - exact) < 0.15 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("name", "deviation", "largest"),
    [
        ("uniform", 64**-0.5 / 3**0.5, 64**-0.5),
        ("glorot_uniform", 96**-0.5, (3 / 96) ** 0.5),
        ("glorot_normal", 96**-0.5, 2 * (1.3 / 96) ** 0.5),
    ],
)
def test_initializers(name, deviation, largest):
    model, _ = random_model(CGRU | {"width": 64, "hidden_size": 64, "initializer": name})
    gates = initial_weights(model, seed=1)["decoder"]["input"]["gates"]
    assert gates["kernel"].std() == pytest.approx(deviation, rel=0.03)
    assert abs(gates["kernel"]).max() == pytest.approx(largest, rel=0.01)
    assert (gates["bias"] == 1).all()
