"""One step of attention that reads only the keys listed for each query.

A product would read the whole cache, most of which is empty or belongs to other beams. The sums
here are spelt out term by term: XLA's CPU backend then fuses each with its look-ups into one
vector loop, where a reduction would first copy all that was looked up.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_TERMS = 8  # In each sum. Each further one takes time to compile.
_whole = jax.lax.optimization_barrier  # Fused further, it would be computed anew for each term.


class Table(NamedTuple):
    """Keys and values, as look-ups read them fastest."""

    keys: jax.Array  # [rows, length, parts, depth / parts * heads]
    values: jax.Array  # [rows, length, heads, depth]

    @classmethod
    def of(cls, keys: jax.Array, values: jax.Array) -> "Table":
        """From the layout that products read."""
        return cls(_in_parts(keys.transpose(0, 3, 1, 2)), values.swapaxes(1, 2))


class Listing(NamedTuple):
    """Each query's keys."""

    places: jax.Array  # [keys, rows, queries], in its own row of the table
    counts: jax.Array  # [rows]: how many of those it sees
    bias: jax.Array | None  # [keys, heads]

    @classmethod
    def of(cls, places: jax.Array, counts: jax.Array, bias: jax.Array | None = None) -> "Listing":
        """From places [rows, queries, keys] and a bias [heads, 1, keys]."""

        def keys_first(x: jax.Array) -> jax.Array:
            padding = [(0, -x.shape[-1] % _TERMS)] + [(0, 0)] * (x.ndim - 1)
            return jnp.pad(jnp.moveaxis(x, -1, 0), padding)

        # What is not seen is looked up all the same, so it had better be in the processor's cache.
        places = jnp.where(jnp.arange(places.shape[-1]) < counts[:, None, None], places, 0)
        return cls(keys_first(places), counts, None if bias is None else keys_first(bias[:, 0]))


def _in_parts(x: jax.Array) -> jax.Array:
    """From [..., heads, depth]. With heads innermost, their sums are taken side by side."""
    return x.swapaxes(-1, -2).reshape(*x.shape[:-2], math.gcd(x.shape[-1], _TERMS), -1)


def _look_up(table: jax.Array, *indices: Any) -> jax.Array:
    found = table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return found.astype(jnp.float32)


@jax.jit  # It is then traced once for all layers.
def attend(queries: jax.Array, table: Table, listing: Listing) -> jax.Array:
    """From queries [rows, heads, queries, depth] to their contexts [rows, queries, size].

    It takes a few keys at a time, with a running softmax, and stops after the longest list.
    """
    (keys, values), heads = table, queries.shape[1]
    parts = _in_parts(queries.swapaxes(1, 2)).astype(jnp.float32)
    rows = jnp.arange(len(queries))[:, None]

    def take_in(stretch: jax.Array, so_far: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (old_top, total, context), first = so_far, stretch * _TERMS
        places, bias = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, first, _TERMS, allow_negative_indices=False),
            (listing.places, listing.bias),
        )
        by_row = rows[..., None], places.swapaxes(0, 1)  # The table is then read in its own order.
        terms = (_look_up(keys, *by_row, i) * parts[:, None, :, i] for i in range(keys.shape[2]))
        partial_sums = jnp.split(_whole(sum(terms)).swapaxes(0, 1), keys.shape[-1] // heads, -1)
        scores = sum(partial_sums, 0 if bias is None else bias[:, None, None])
        is_seen = first + jnp.arange(_TERMS)[:, None] < listing.counts
        scores = _whole(jnp.where(is_seen[..., None, None], scores, -jnp.inf))
        top = functools.reduce(jnp.maximum, scores, old_top)
        weights, kept = _whole((jnp.exp(scores - top), jnp.exp(old_top - top)))
        terms = (_look_up(values, rows, places[i]) * weights[i, ..., None] for i in range(_TERMS))
        return top, sum(weights, kept * total), sum(terms, kept[..., None] * context)

    zeros = jnp.zeros((*parts.shape[:2], heads))
    nothing = zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros((*zeros.shape, values.shape[-1]))
    _, total, context = jax.lax.fori_loop(0, -(-listing.counts.max() // _TERMS), take_in, nothing)
    context /= jnp.maximum(total, 1)[..., None]  # An empty slot sees no key.
    return context.reshape(*zeros.shape[:2], -1).astype(queries.dtype)
