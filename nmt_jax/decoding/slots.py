"""The search's loop. A few sentences are searched at once, and a queue refills their slots."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nmt_jax.decoding.ensemble import Sources, Stepper
from nmt_jax.decoding.search import Demands, Rules, SearchState, advance, start

# Sentences are encoded and let in by groups. A slot idles until a whole group's are free.
_GROUPS = 8


class Beams(NamedTuple):
    """The final hypotheses of a queue, in the order of the search."""

    predicted_ids: Any  # [sentences, beams, steps]
    lengths: Any  # [sentences, beams]
    log_probs: Any  # [sentences, beams]
    time: Any  # [sentences]: the steps that each took


class _Loop(NamedTuple):
    state: SearchState  # It has a row for each slot.
    held: jax.Array  # [slots]: the place in the queue of each one's sentence
    beams: Beams
    steps: jax.Array  # [1]: of the decoder, so far


def search(
    stepper: Stepper, rules: Rules, slots: int, sources: Sources, demands: Demands
) -> tuple[Beams, jax.Array]:
    """For a queue with its padding at the end. Also returns how often the decoder ran."""
    (length, steps), size = demands.prefixes.shape, max(1, slots // _GROUPS)
    groups = -(-(demands.max_lengths > 0).sum() // size)

    @jax.jit  # It is then traced only once.
    def first_state(group: jax.Array) -> SearchState:
        own_sources, own_demands = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, group * size, size), (sources, demands)
        )
        return start(stepper.prepare(own_sources, rules.beams, steps), rules, own_demands)

    def let_in(group: jax.Array, loop: _Loop) -> _Loop:
        free = jax.lax.top_k(_is_free(loop.state).astype(jnp.float32), size)[1]
        state = _placed(loop.state, free, first_state(group))
        room = jnp.where(group + 1 < groups, size, slots)
        state, steps = jax.lax.while_loop(
            lambda carried: _is_free(carried[0]).sum() < room,
            lambda carried: (advance(stepper.step, rules, carried[0]), carried[1] + 1),
            (state, loop.steps),
        )
        held = loop.held.at[free].set(group * size + jnp.arange(size))
        # All are written, as that costs little. A sentence's last writing has its result.
        return _Loop(state, held, _put(loop.beams, held, _beams(state)), steps)

    like = jax.eval_shape(first_state, jnp.int32(0))
    empty = _zeros(like, slots).replace(finished=jnp.ones((slots, rules.beams), bool))
    loop = _Loop(empty, jnp.full(slots, length), _zeros(_beams(like), length), jnp.zeros(1, int))
    loop = jax.lax.fori_loop(jnp.int32(0), groups, let_in, loop)
    return loop.beams, loop.steps


def _is_free(state: SearchState) -> jax.Array:
    return state.finished.all(1)


def _beams(state: SearchState) -> Beams:
    return Beams(state.predicted_ids, state.lengths, state.log_probs, state.time)


def _zeros(like: Any, rows: int) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:])[: x.ndim], x.dtype), like)


def _put(whole: Any, rows: jax.Array, part: Any) -> Any:
    return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), whole, part)


def _placed(state: SearchState, slots: jax.Array, new: SearchState) -> SearchState:
    def with_history(history: Any, state: SearchState) -> SearchState:
        return state.replace(cache=state.cache.replace(history=history))

    without = functools.partial(with_history, None)
    return with_history(state.cache.history, _put(without(state), slots, without(new)))
