"""Which pairs are trained on, and why the others are not."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nmt_jax.arrays.sentences import Sentences
from nmt_jax.config import Config
from nmt_jax.data.corpus import Row
from nmt_jax.data.lexicon import PairScores, misaligned_below
from nmt_jax.data.noise import COPY, FEWEST_PAIRS, FOREIGN, SWAPPED, Faults, Noise, Sides
from nmt_jax.text.languages import Direction
from nmt_jax.text.lines import MAX_LINE_CHARACTERS, is_blank
from nmt_jax.text.tokenizer import Tokenizer

BLANK, LONG, UNEVEN = "blank on a side", "too long", "too uneven in length"
MISALIGNED, HELD_OUT = "misaligned", "held out for validation"
NOISE = COPY, SWAPPED, FOREIGN, MISALIGNED
CHUNK_PAIRS = 4096
_MOST_PAIRS_LEARNT_FROM = 30_000


class Sifted(NamedTuple):
    sides: list[Sentences]
    reasons: np.ndarray  # For each pair, why it is dropped. It is empty for one that is kept.
    scores: np.ndarray  # NaN for a pair that was not scored.
    hashes: np.ndarray  # Equal for duplicates, within one process.


def tidied(rows: Sequence[Row], source: Tokenizer, config: Config) -> Sequence[Row]:
    """With their sources as translating would give them to the model."""
    return [(source.tidy(row[0]), *row[1:]) for row in rows] if config.data.tidy_sources else rows


def length_faults(sides: Sides, config: Config) -> Faults:
    source, target, limits = sides[0].lengths, sides[1].lengths, config.longest_pair
    most = config.data.max_length_ratio or np.inf
    return {
        LONG: (source > limits[0]) | (target > limits[1]),
        UNEVEN: np.maximum(source, target) > most * np.minimum(source, target),
    }


class Sieve:
    """For one corpus in one direction. Given a sample of it, it also drops its noise.

    `score` says how well each pair's sides match. By default a lexicon is learnt for that.
    """

    def __init__(
        self,
        direction: Direction,
        config: Config,
        sample: Sequence[Row] = (),
        score: Callable[[Sides], np.ndarray] | None = None,
    ) -> None:
        self._direction, self._config = direction, config
        self._noise: Noise | None = None
        self._score, self._least_score = score, -np.inf
        if not sample:
            return
        rows, sides = self._passing(sample[:_MOST_PAIRS_LEARNT_FROM])
        has_one_language = direction.codes[0] == direction.codes[1] != ""
        self._noise = Noise(rows, sides, direction.tokenizers, has_one_language)
        if len(rows) >= FEWEST_PAIRS:
            self._learn_limit(*self._passing(rows)[1])

    def _passing(self, rows: Sequence[Row]) -> tuple[list[Row], Sides]:
        sides, reasons = self._by_rules(rows)
        kept = np.flatnonzero(reasons == "")
        return [rows[index] for index in kept.tolist()], [side.take(kept) for side in sides]

    def _learn_limit(self, source: Sentences, target: Sentences) -> None:
        if len(source.lengths) < FEWEST_PAIRS / 2:
            return
        sizes = [tokenizer.size for tokenizer in self._direction.tokenizers]
        score = self._score or PairScores([source, target], sizes)
        others = target.take(np.roll(np.arange(len(target.lengths)), 1))
        self._least_score = misaligned_below(score([source, target]), score([source, others]))
        if np.isfinite(self._least_score):  # A clean corpus is spared the time.
            self._score = score

    def __call__(self, rows: Sequence[Row]) -> Sifted:
        sides, reasons = self._by_rules(rows)
        scores, kept = np.full(len(rows), np.nan), np.flatnonzero(reasons == "")
        if self._score and len(kept):
            scores[kept] = self._score([side.take(kept) for side in sides])
            reasons[scores < self._least_score] = MISALIGNED
        return Sifted(sides, reasons, scores, np.fromiter(map(hash, rows), np.int64, len(rows)))

    def _by_rules(self, rows: Sequence[Row]) -> tuple[list[Sentences], np.ndarray]:
        rows = tidied(rows, self._direction.tokenizers.source, self._config)
        is_empty = np.array([is_blank(x[0]) or is_blank(x[1]) for x in rows], bool)
        is_huge = np.array([len(x[0]) + len(x[1]) > MAX_LINE_CHARACTERS for x in rows], bool)
        is_read = ~(is_empty | is_huge)
        read = list(itertools.compress(rows, is_read))
        sides = list(map(Sentences.from_lists, self._direction.pairs(read)))
        faults = length_faults(sides, self._config)
        faults |= self._noise(read, sides) if self._noise and read else {}
        reasons = np.where(is_empty, BLANK, LONG).astype(object)
        reasons[is_read] = np.select(list(faults.values()), list(faults), "")
        lengths = np.zeros((2, len(rows)), np.int32)
        lengths[:, is_read] = [side.lengths for side in sides]
        return [Sentences(x.ids, own) for x, own in zip(sides, lengths, strict=True)], reasons


class Tally:
    """What became of a corpus's pairs."""

    def __init__(self) -> None:
        self.dropped, self.kept, self._hashes = collections.Counter[str](), 0, list[np.ndarray]()

    def add(self, sifted: Sifted) -> None:
        is_kept = sifted.reasons == ""
        self.kept += int(is_kept.sum())
        self.dropped.update(sifted.reasons[~is_kept].tolist())
        self._hashes.append(sifted.hashes[is_kept])

    def __str__(self) -> str:
        hashes = np.concatenate([np.zeros(0, np.int64), *self._hashes])
        hashes.sort()
        repeats = np.count_nonzero(hashes[1:] == hashes[:-1])
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.most_common())
        duplicates = f", {repeats:,} of them duplicates" if repeats else ""
        return f"kept {self.kept:,} pairs{duplicates}" + (reasons and f"; dropped {reasons}")
