"""Whether a pair's tokens translate each other, by IBM model 1 learnt from the corpus itself."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from nmt_jax.arrays.sentences import Sentences

_ROUNDS = 3
_LEAST_PROBABILITY = 0.02  # Of a translation that is kept. It bounds the time to score a token.
_PRIOR_COUNT = 2  # A token that was seen this often is believed by half.
_SHARE_EXPLAINED = 0.7  # Of a true translation's tokens. The rest could be in any sentence.
_FEWEST_MISALIGNED, _MOST_MISALIGNED, _LEAST_CAUGHT, _COST_OF_A_WRONG_DROP = 0.02, 0.5, 0.6, 2.5


class PairScores:
    """Each half of the pairs teaches the lexicons for the other, so none vouches for itself."""

    def __init__(self, sides: Sequence[Sentences], vocab_sizes: Sequence[int]) -> None:
        self._vocab_sizes, ratios = vocab_sizes, _length_ratios(sides)
        self._usual_ratio = np.median(ratios)
        self._spread = max(0.1, 1.5 * np.median(abs(ratios - self._usual_ratio)))
        self._lexicons = [(_Lexicon(x, y), _Lexicon(y, x)) for _, x, y in self._halves(sides)][::-1]

    def _halves(self, sides: Sequence[Sentences]) -> Iterator[tuple[np.ndarray, Any, Any]]:
        """Pairs with the same source are in the same half."""
        halves = sides[0].sums(np.arange(self._vocab_sizes[0])) % 2
        for pairs in (np.flatnonzero(halves == half) for half in (0, 1)):
            source, target = (
                x.take(pairs).counts(n) for x, n in zip(sides, self._vocab_sizes, strict=True)
            )
            yield pairs, source, target

    def __call__(self, sides: Sequence[Sentences]) -> np.ndarray:
        scores = -abs(_length_ratios(sides) - self._usual_ratio) / self._spread
        for (pairs, x, y), (forth, back) in zip(self._halves(sides), self._lexicons, strict=True):
            scores[pairs] += forth.evidence(x, y) + back.evidence(y, x)
        return scores / np.sqrt(sides[0].lengths + sides[1].lengths)


def _length_ratios(sides: Sequence[Sentences]) -> np.ndarray:
    return np.log(sides[0].lengths / sides[1].lengths)


def misaligned_below(scores: np.ndarray, shuffled: np.ndarray) -> float:
    """The score that best parts a corpus from its pairs that score like shuffled ones.

    It is minus infinity if there are few of those, or if they do not stand apart from the rest.
    """
    caught = np.arange(25, 100) / 100
    limits = np.quantile(shuffled, caught)
    dropped = np.searchsorted(np.sort(scores), limits) / len(scores)
    # Next to no true pair scores as low as the worst quarter of the shuffled ones.
    misaligned = dropped[0] / caught[0]
    wrongly = dropped - misaligned * caught
    best = np.argmax(dropped - _COST_OF_A_WRONG_DROP * wrongly)
    is_worth_it = (
        _FEWEST_MISALIGNED < misaligned < _MOST_MISALIGNED and caught[best] >= _LEAST_CAUGHT
    )
    return float(limits[best]) if is_worth_it else -np.inf


class _Lexicon:
    """Its arguments are sparse counts, [sentences, vocabulary]."""

    def __init__(self, given: Any, written: Any) -> None:
        seen, frequencies = given.sum(0), written.sum(0) + 1
        self._usual = (frequencies / frequencies.sum()).astype(np.float32)
        self._belief = seen / (seen + _PRIOR_COUNT)
        table = _probabilities(_overlaps(given.sign(), written.sign()))
        for _ in range(_ROUNDS):
            self._table, shares = table, _shares(given)
            credit = self._explained(shares, written)
            credit.data = 1 / (credit.data + self._unexplained(shares, credit))
            table = _probabilities(table.multiply(shares.T @ credit.multiply(written)))
        self._table = table

    def _explained(self, shares: Any, written: Any) -> Any:
        """The probability of each written token as a translation of those given."""
        return ((shares.multiply(self._belief).tocsr() @ self._table) * written.sign()).tocsr()

    def _floor(self, shares: Any) -> np.ndarray:
        """[sentences]: the weight of writing any usual token."""
        return 1 / _SHARE_EXPLAINED - shares @ self._belief

    def _unexplained(self, shares: Any, like: Any) -> np.ndarray:
        return np.repeat(self._floor(shares), np.diff(like.indptr)) * self._usual[like.indices]

    def evidence(self, given: Any, written: Any) -> np.ndarray:
        """The log of how much likelier each written sentence is with its given one than alone."""
        shares = _shares(given)
        gains = self._explained(shares, written)
        gains.data = np.log1p(gains.data / self._unexplained(shares, gains))
        return gains.sum(1) + written.sign().sum(1) * np.log(_SHARE_EXPLAINED * self._floor(shares))


def _shares(counts: Any) -> Any:
    return sparse.diags_array(1 / np.maximum(counts.sum(1), 1e-9)) @ counts


def _overlaps(given: Any, written: Any) -> Any:
    """A sharp first guess, from Dice's coefficient."""
    together = (given.T @ written).tocoo()
    dice = together.data / (given.sum(0)[together.row] + written.sum(0)[together.col])
    together.data = dice**2
    return together


def _probabilities(weights: Any) -> Any:
    table = _shares(weights.tocsr())
    table.data[table.data < _LEAST_PROBABILITY] = 0
    table.eliminate_zeros()
    return table
