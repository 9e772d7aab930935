"""Running sentences through a model in batches of a few shapes, for search and scoring alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nmt_jax import hardware, runtime
from nmt_jax.arrays.packing import PACKED_WIDTH, Rows, pack
from nmt_jax.arrays.sentences import Sentences
from nmt_jax.arrays.tokens import Tokens
from nmt_jax.threads import map_ahead

NARROWEST = 16


class Batch(NamedTuple):
    rows: Rows
    size: int  # Rows, with those of padding.
    width: int

    def tokens(self, sentences: Sentences) -> Tokens:
        return self.rows.tokens(sentences, self.size, self.width)


def power_of_two(at_least: float) -> int:
    return 1 << max(0, int(np.ceil(np.log2(max(at_least, 1)))))


def make_batches(
    lengths: np.ndarray,
    size_for: Callable[[int], int],
    packed: bool = False,
    allowed: Sequence[int] = (),
) -> list[Batch]:
    """For lengths [sides, sentences], longest first.

    `size_for` gives the rows of a batch, from its width: a power of two, or one of `allowed`.
    """
    longer_side = lengths.max(0, initial=0)
    order = np.argsort(-longer_side, kind="stable")
    narrowest = PACKED_WIDTH if packed else NARROWEST
    widths = 1 << np.ceil(np.log2(np.maximum(longer_side[order], narrowest))).astype(int)
    if allowed:
        widths = np.take(allowed, np.searchsorted(allowed, longer_side[order]))
    rows = Rows.one_each(order)
    if packed and len(order):
        kinds = np.unique(widths)[::-1].tolist()
        parts = [pack(order[widths == width], lengths, (width, width)) for width in kinds]
        rows, widths = Rows.concatenate(parts), np.repeat(kinds, [part.total for part in parts])
    batches, start = [], 0
    while start < rows.total:
        width = int(widths[start])
        size = size_for(width)
        batches.append(
            Batch(rows.take(np.arange(start, min(start + size, rows.total))), size, width)
        )
        start += size
    return batches


def rehearsal(batches: list[Batch]) -> list[Batch]:
    """Padding alone in each of their shapes, which compiles everything and computes little."""
    nothing = Rows.one_each(np.zeros(0, int))
    return [Batch(nothing, *shape) for shape in {(batch.size, batch.width) for batch in batches}]


def run_batches[B, T](
    run: Callable[[B], T], batches: list[B], memory_advice: str
) -> Iterator[tuple[B, T]]:
    with runtime.on_out_of_memory(memory_advice):
        if len(batches) <= 1:
            yield from ((batch, run(batch)) for batch in batches)
        else:
            results = map_ahead(run, batches, hardware.current().batches_at_once)
            yield from zip(batches, results, strict=True)
