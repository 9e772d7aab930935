"""The arrays that pass between a model's parts."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

CellState = tuple[jax.Array, ...]  # (h,) for a GRU, (c, h) for an LSTM.


class Encoded(struct.PyTreeNode):
    memory: jax.Array  # [rows, source, size]
    segments: jax.Array  # [rows, source]
    final_states: tuple[CellState, ...] = ()  # The top layer's, forward before backward.
    per_row: int = struct.field(default=1, pytree_node=False)  # A search's places for sentences.

    @property
    def lengths(self) -> jax.Array:
        """[rows * per_row]"""
        return (self.segments[:, None] == jnp.arange(self.per_row)[:, None] + 1).sum(-1).ravel()


class ByToken(struct.PyTreeNode):
    """Arrays [rows, source, ...] of a cache's memory. The search gives each sentence a row.

    Past its sentence's end, a row holds what an earlier one left there.
    """

    values: Any


class Cache(struct.PyTreeNode):
    """What a decoder carries from step to step."""

    memory: Any  # [sentences, ...]: made once from the source, and shared by all beams
    decoding_states: Any  # [sentences, beams, ...]: reordered to follow the beams
    history: Any = None  # Only written over. A new sentence finds nothing of its own in it.
