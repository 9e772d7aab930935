"""Sentences of token ids, held as one flat array."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `range(start, start + length)` for each start and length."""
    ends = np.cumsum(lengths, dtype=np.int64)
    return np.repeat(starts - (ends - lengths), lengths) + np.arange(lengths.sum(dtype=np.int64))


class Sentences:
    def __init__(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        self.ids, self.lengths = ids, lengths

    @classmethod
    def from_lists(cls, sentences: Sequence[Sequence[int]]) -> "Sentences":
        lengths = np.fromiter(map(len, sentences), np.int32, len(sentences))
        ids = np.fromiter(itertools.chain.from_iterable(sentences), np.int32, lengths.sum())
        return cls(ids, lengths)

    def to_lists(self) -> list[list[int]]:
        return [ids.tolist() for ids in np.split(self.ids, self.starts[1:])]

    @functools.cached_property
    def starts(self) -> np.ndarray:
        starts = np.cumsum(self.lengths, dtype=np.int64)
        starts -= self.lengths
        return starts

    def sums(self, values: np.ndarray) -> np.ndarray:
        """For each sentence, the sum of its tokens' values. None may be empty."""
        return np.add.reduceat(values[self.ids], self.starts)

    def counts(self, vocab_size: int) -> Any:
        """[sentences, vocabulary], sparse: how often each has each token."""
        from scipy import sparse

        starts, ones = np.append(self.starts, len(self.ids)), np.ones(len(self.ids), np.float32)
        counts = sparse.csr_array((ones, self.ids.copy(), starts), (len(self.lengths), vocab_size))
        counts.sum_duplicates()
        return counts

    def take(self, indices: np.ndarray) -> "Sentences":
        lengths = self.lengths[indices].astype(np.int32)
        return Sentences(self.ids[ranges(self.starts[indices], lengths)], lengths)
