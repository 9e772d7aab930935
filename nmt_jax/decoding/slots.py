"""The search's loop. A few sentences are searched at once, and a queue refills their slots."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nmt_jax.arrays.tokens import Tokens
from nmt_jax.decoding.ensemble import Sources, Stepper
from nmt_jax.decoding.search import Demands, Rules, SearchState, advance, start
from nmt_jax.models.states import ByToken

_NOWHERE = -1


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """Rows of sources are encoded and let in by groups. Slots idle until a group's are free."""

    slots: int
    group_rows: int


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
    stepper: Stepper, rules: Rules, layout: Layout, sources: Sources, demands: Demands
) -> tuple[Beams, jax.Array]:
    """For a queue with its padding at the end. Also returns how often the decoder ran."""
    (length, steps), slots = demands.prefixes.shape, layout.slots
    per_row = length // len(sources.tokens[0].ids)  # Places for sentences; some are empty.
    size = layout.group_rows * per_row
    sizes = (demands.max_lengths > 0).reshape(-1, size).sum(1)
    groups = (sizes > 0).sum()

    def of_group(group: jax.Array, whole: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(len(sizes), -1, *x.shape[1:])[group], whole)

    @jax.jit  # It is then traced only once.
    def first_state(group: jax.Array) -> SearchState:
        cache = stepper.prepare(of_group(group, sources), rules.beams, steps, per_row)
        return start(cache, rules, of_group(group, demands))

    def let_in(group: jax.Array, loop: _Loop) -> _Loop:
        source, is_sentence = of_group(group, (sources.tokens[0], demands.max_lengths > 0))
        given = _given_slots(loop, is_sentence)
        state = _placed(loop.state, given, first_state(group), source)
        room = jnp.where(group + 1 < groups, sizes[group + 1], slots)
        state, steps = jax.lax.while_loop(
            lambda carried: _is_free(carried[0]).sum() < room,
            lambda carried: (advance(stepper.step, rules, carried[0]), carried[1] + 1),
            (state, loop.steps),
        )
        held = _put(loop.held, given, group * size + jnp.arange(size))
        # All are written, as that costs little. A sentence's last writing has its result.
        return _Loop(state, held, _put(loop.beams, held, _beams(state)), steps)

    like = jax.eval_shape(first_state, jnp.int32(0))
    empty = _zeros(like, slots).replace(finished=jnp.ones((slots, rules.beams), bool))
    loop = _Loop(empty, jnp.full(slots, _NOWHERE), _zeros(_beams(like), length), jnp.zeros(1, int))
    loop = jax.lax.fori_loop(jnp.int32(0), groups, let_in, loop)
    return loop.beams, loop.steps


def _given_slots(loop: _Loop, is_sentence: jax.Array) -> jax.Array:
    """The oldest that are free, as attention would go on reading their longer sources."""
    ages = jnp.where(_is_free(loop.state), -loop.held, -jnp.inf)
    free = jax.lax.top_k(ages, len(is_sentence))[1]
    return jnp.where(is_sentence, free[is_sentence.cumsum() - 1], _NOWHERE)


def _is_free(state: SearchState) -> jax.Array:
    return state.finished.all(1)


def _beams(state: SearchState) -> Beams:
    return Beams(state.predicted_ids, state.lengths, state.log_probs, state.time)


def _zeros(like: Any, rows: int) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:])[: x.ndim], x.dtype), like)


def _put(whole: Any, places: Any, part: Any) -> Any:
    """What goes nowhere is dropped."""
    options: Any = {"mode": "drop", "wrap_negative_indices": False}
    return jax.tree.map(lambda old, new: old.at[places].set(new, **options), whole, part)


def _placed(state: SearchState, slots: jax.Array, new: SearchState, source: Tokens) -> SearchState:
    slots_by_row = slots.reshape(len(source.ids), -1)
    own_slots = jnp.take_along_axis(slots_by_row, source.segments - 1, axis=1, mode="clip")
    token_places = jnp.where(source.real, own_slots, _NOWHERE), source.positions

    def with_history(history: Any, state: SearchState) -> SearchState:
        return state.replace(cache=state.cache.replace(history=history))

    def is_by_token(part: Any) -> bool:
        return isinstance(part, ByToken)

    def put(old: Any, new: Any) -> Any:
        return _put(old, token_places if is_by_token(old) else slots, new)

    without = functools.partial(with_history, None)
    placed = jax.tree.map(put, without(state), without(new), is_leaf=is_by_token)
    return with_history(state.cache.history, placed)
