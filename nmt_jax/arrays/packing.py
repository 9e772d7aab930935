"""Putting sentence pairs into rows of a fixed shape."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nmt_jax.arrays.sentences import Sentences, ranges
from nmt_jax.arrays.tokens import Tokens

PACKED_WIDTH = 64  # Attention's cost grows with the row, and narrower rows pack badly.
_POOL = 512  # Pairs that are packed together. More fill the rows better and take longer.
_POOLS_AT_ONCE = 512


class Rows(NamedTuple):
    """Row `r` holds the pairs `pairs[starts[r]:starts[r + 1]]`."""

    pairs: np.ndarray
    starts: np.ndarray

    @classmethod
    def of_sizes(cls, pairs: np.ndarray, sizes: np.ndarray) -> "Rows":
        return cls(pairs, np.concatenate([[0], np.cumsum(sizes)]))

    @classmethod
    def one_each(cls, pairs: np.ndarray) -> "Rows":
        return cls(pairs, np.arange(len(pairs) + 1))

    @classmethod
    def concatenate(cls, parts: Sequence["Rows"]) -> "Rows":
        sizes = np.concatenate([np.diff(rows.starts) for rows in parts])
        return cls.of_sizes(np.concatenate([rows.pairs for rows in parts]), sizes)

    @property
    def total(self) -> int:
        return len(self.starts) - 1

    def take(self, rows: np.ndarray) -> "Rows":
        sizes = self.starts[rows + 1] - self.starts[rows]
        return Rows.of_sizes(self.pairs[ranges(self.starts[rows], sizes)], sizes)

    def padded(self, total: int) -> "Rows":
        """With empty rows at the end."""
        return Rows(self.pairs, np.pad(self.starts, (0, total - self.total), mode="edge"))

    def tokens(self, sentences: Sentences, rows: int, width: int) -> Tokens:
        """One side of these rows, padded to [rows, width]."""
        chosen, sizes = sentences.take(self.pairs), np.diff(self.starts)
        row = np.repeat(np.arange(self.total), sizes)
        first_in_row = self.starts[row]
        places = ranges(row * width + chosen.starts - chosen.starts[first_in_row], chosen.lengths)
        ids, positions, segments = arrays = np.zeros((3, rows * width), np.int32)
        ids[places] = chosen.ids
        positions[places] = ranges(np.zeros_like(chosen.lengths), chosen.lengths)
        segments[places] = np.repeat(np.arange(len(row)) - first_in_row + 1, chosen.lengths)
        return Tokens(*arrays.reshape(3, rows, width))


def pack(pairs: np.ndarray, lengths: np.ndarray, widths: tuple[int, int]) -> Rows:
    """Fills rows so that neither side overflows. `lengths` is [2, all pairs]."""
    block = _POOL * _POOLS_AT_ONCE
    parts = [
        _pack_pools(pairs[start : start + block], lengths, widths)
        for start in range(0, len(pairs), block)
    ]
    if not parts:
        return Rows.one_each(pairs)
    return Rows.of_sizes(*map(np.concatenate, zip(*parts, strict=True)))


def _pack_pools(
    pairs: np.ndarray, lengths: np.ndarray, widths: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """First-fit packing, longest pair first, in many independent pools at once."""
    pools = -(-len(pairs) // _POOL)
    # Dealing the sorted pairs out in turn gives each pool a like mix, already in order.
    pairs = pairs[np.argsort(-lengths[:, pairs].sum(0, dtype=np.int16), kind="stable")]
    needs = np.zeros((2, -(-len(pairs) // pools) * pools), np.int16)
    needs[:, : len(pairs)] = lengths[:, pairs]
    source_room, target_room = (np.full((pools, _POOL), width, np.int16) for width in widths)
    pool, rows, open_rows = np.arange(pools), [], 1
    for source, target in zip(*needs.reshape(2, -1, pools), strict=True):
        fits = source_room[:, :open_rows] >= source[:, None]
        fits &= target_room[:, :open_rows] >= target[:, None]
        row = fits.argmax(1)
        source_room[pool, row] -= source
        target_room[pool, row] -= target
        open_rows = max(open_rows, row.max() + 2)
        rows.append(pool * _POOL + row)
    row_of_pair = np.concatenate(rows)[: len(pairs)]
    sizes = np.bincount(row_of_pair)
    return pairs[np.argsort(row_of_pair, kind="stable")], sizes[sizes > 0]
