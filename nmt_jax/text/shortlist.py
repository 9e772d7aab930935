"""Shortlists: the few target tokens that a source's translation is likely to need."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nmt_jax.arrays.sentences import Sentences
from nmt_jax.text.languages import Direction

MOST_PAIRS = 50_000  # That one is made from.
OWN_PER_TOKEN = 2  # A sentence's own tokens, for each of its source's.
_LIKELY_PER_TOKEN = 8
_COMMON_SIZES = [base << shift for shift in range(9) for base in (256, 384)]
# Of the tokens in held-out translations. A model that learnt from other text knows more of them.
MOST_MISSED_IN_TRAINING, MOST_MISSED = 0.015, 0.01
_MOST_HELD_OUT = 1000

Ids = Sequence[list[int]]


@dataclasses.dataclass(frozen=True, eq=False)
class Shortlist:
    languages: tuple[str, str]
    common: np.ndarray  # The tokens that every translation may have, in order.
    # [source vocabulary, some]: others, then -1. First comes the source token's own spelling.
    likely: np.ndarray
    chances: np.ndarray  # That each of those is in a translation of a source with the token.

    def own_tokens(self, source: list[int]) -> list[int]:
        """Beyond the common ones. They follow from this source alone."""
        order = np.argsort(-self.chances[source].ravel(), kind="stable")
        tokens = dict.fromkeys(self.likely[source].ravel()[order].tolist())
        tokens.pop(-1, None)
        return list(itertools.islice(tokens, OWN_PER_TOKEN * len(source)))

    def missed(self, sources: Ids, targets: Ids) -> float:
        """The share of the targets' tokens that it would not allow."""
        common, missed = set(self.common.tolist()), 0
        for source, target in zip(sources, targets, strict=True):
            own = set(self.own_tokens(source))
            missed += sum(token not in common and token not in own for token in target)
        return missed / sum(map(len, targets))


def make_shortlist(
    sources: Ids, targets: Ids, direction: Direction, most_missed: float = MOST_MISSED
) -> Shortlist | None:
    """The shortest that covers held-out pairs. None if there are too few pairs for any to do so.

    The pairs must be in random order.
    """
    distinct = dict(zip(map(tuple, sources), targets, strict=True))
    sources, targets = list(map(list, distinct)), list(distinct.values())
    held_out = min(_MOST_HELD_OUT, len(sources) // 10)
    sizes = [size for size in _COMMON_SIZES if 1.5 * size <= direction.tokenizers.target.size]
    if not (held_out and sizes):
        return None
    counts = _Counts(sources[held_out:], targets[held_out:], direction)
    for size in sizes:
        shortlist = counts.shortlist(size)
        if shortlist.missed(sources[:held_out], targets[:held_out]) <= most_missed:
            return shortlist
    return None


class _Counts:
    """How many pairs have each token, and each source token together with each target token."""

    def __init__(self, sources: Ids, targets: Ids, direction: Direction) -> None:
        source, target = direction.tokenizers
        in_sources, in_targets = _incidence(sources, source.size), _incidence(targets, target.size)
        self._languages, self._sources = direction.codes, in_sources.sum(0)
        self._together = (in_sources.T @ in_targets).tocsr()
        # The search has rules about these, and knows them only among the common tokens.
        frequencies = in_targets.sum(0).astype(float)
        ruled = [target.special.eos, *target.banned_ids(), *target.blank_ids(), *direction.start]
        frequencies[ruled] = np.inf
        self._ranking, self._ruled = np.argsort(-frequencies, kind="stable"), len(set(ruled))
        ids = {piece: id for id, piece in enumerate(target.pieces)}
        self._copies = np.array([ids.get(piece, -1) for piece in source.pieces])

    def shortlist(self, size: int) -> Shortlist:
        size *= -(-self._ruled // size)
        common, rare = np.sort(self._ranking[:size]), self._ranking[size:]
        likely = np.full((len(self._copies), _LIKELY_PER_TOKEN), -1, np.int32)
        chances = np.zeros(likely.shape, np.float16)
        likely[:, 0], chances[:, 0] = np.where(np.isin(self._copies, common), -1, self._copies), 2
        together = self._together[:, rare]
        for token in np.flatnonzero(np.diff(together.indptr)):
            row = slice(*together.indptr[token : token + 2])
            best = np.argsort(-together.data[row], kind="stable")[: _LIKELY_PER_TOKEN - 1]
            likely[token, 1 : 1 + len(best)] = rare[together.indices[row][best]]
            chances[token, 1 : 1 + len(best)] = together.data[row][best] / (
                self._sources[token] + 1
            )
        return Shortlist(self._languages, common.astype(np.int32), likely, chances)


def _incidence(sentences: Ids, size: int) -> Any:
    """[sentences, tokens], sparse: 1 where a sentence has a token."""
    return Sentences.from_lists(sentences).counts(size).sign()
