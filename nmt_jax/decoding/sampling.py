"""Drawing tokens at random, with a temperature, top-k and top-p."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nmt_jax.arrays.hashing import fold_in
from nmt_jax.decoding.top_k import top_k


class Sampling(NamedTuple):
    temperature: Any
    top_k: Any
    top_p: Any
    vocab_size: Any  # The whole of it. A shortlist's padding must not change the draws.


def draw(logits: jax.Array, seeds: jax.Array, sampling: Sampling) -> jax.Array:
    """One token [sentences, beams, 1] from logits [sentences, beams, vocabulary].

    The best token under Gumbel noise is a sample. If it lies outside the top-k or the top-p, so
    does every token that is no likelier, and the best of the rest is tried. That needs no sort.
    """
    logits /= sampling.temperature
    _, beams, places = logits.shape
    counters = jnp.arange(beams)[:, None] * sampling.vocab_size + jnp.arange(places)
    uniform = ((fold_in(seeds[:, None, None], counters) >> 9) + 0.5) * 2.0**-23
    noisy, probs = logits - jnp.log(-jnp.log(uniform)), jax.nn.softmax(logits)

    def try_best(state: Any) -> Any:
        floor, _, _ = state
        token = top_k(jnp.where(logits > floor, noisy, -jnp.inf), 1)[1]
        own = jnp.take_along_axis(logits, token, -1, mode="clip")
        count = (logits > own).sum(-1, keepdims=True)
        mass = jnp.where(logits > own, probs, 0).sum(-1, keepdims=True)
        outside = (own > floor) & ((count >= sampling.top_k) | (mass >= sampling.top_p))
        return jnp.where(outside, own, floor), token, outside.any()

    floor = jnp.full_like(logits[..., :1], -jnp.inf)
    start = floor, jnp.zeros(floor.shape, jnp.int32), jnp.bool_(True)
    return jax.lax.while_loop(lambda state: state[2], try_best, start)[1]
