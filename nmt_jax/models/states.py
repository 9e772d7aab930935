"""The arrays that pass between a model's parts."""

from typing import Any

import jax
from flax import struct

CellState = tuple[jax.Array, ...]  # (h,) for a GRU, (c, h) for an LSTM.


class Encoded(struct.PyTreeNode):
    memory: jax.Array  # [rows, source, size]
    segments: jax.Array  # [rows, source]
    final_states: tuple[CellState, ...] = ()  # The top layer's, forward before backward.


class Cache(struct.PyTreeNode):
    """What a decoder carries from step to step."""

    memory: Any  # [sentences, ...]: made once from the source, and shared by all beams
    decoding_states: Any  # [sentences, beams, ...]: reordered to follow the beams
    history: Any = None  # Only written over. A new sentence finds nothing of its own in it.
