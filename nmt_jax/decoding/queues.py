"""Dealing a shape's sentences into queues for the search, with even shares of work."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nmt_jax.arrays.packing import Rows, pack
from nmt_jax.arrays.sentences import ranges
from nmt_jax.decoding.batcher import Batch
from nmt_jax.decoding.shapes import Shape

_ROWS_A_SLOT, _PACKED_ROWS_A_SLOT = 16, 8  # In a queue. More would make progress reports rare.


class Queue(NamedTuple):
    batch: Batch  # Each device has an equal stretch of its rows, with padding at the end.
    shape: Shape

    @property
    def size(self) -> int:
        """Its places for sentences."""
        return self.batch.size * self.shape.per_row

    @property
    def places(self) -> np.ndarray:
        """Where its sentences are."""
        sizes = np.diff(self.batch.rows.starts)
        return ranges(np.arange(len(sizes)) * self.shape.per_row, sizes)


def dealt(
    sentences: np.ndarray, lengths: np.ndarray, shape: Shape, devices: int
) -> Iterator[Queue]:
    """Like cards, so that each queue and each device gets the same mix of lengths.

    With no sentences there is one empty queue, which compiles the shape and computes little.
    """
    rows, length = Rows.one_each(sentences), shape.slots * _ROWS_A_SLOT
    if shape.per_row > 1:
        needs = np.stack([lengths, np.ones_like(lengths)])
        # The shortest fill no gaps in other rows: with them last, all slots end at about one time.
        parts = np.split(sentences, [-shape.slots * shape.lanes * devices])
        rows = Rows.concatenate([pack(x, needs, (shape.width, shape.per_row)) for x in parts])
        length = shape.slots * _PACKED_ROWS_A_SLOT
    order = np.argsort(-lengths[rows.pairs[rows.starts[:-1]]], kind="stable")
    count = max(1, -(-rows.total // (length * devices * shape.lanes)) * shape.lanes)
    for queue in range(count):
        hands = [rows.take(order[queue::count][device::devices]) for device in range(devices)]
        padded = Rows.concatenate([hand.padded(length) for hand in hands])
        yield Queue(Batch(padded, length * devices, shape.width), shape)
