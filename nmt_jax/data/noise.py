"""Copies, and pairs in the wrong language or direction, told by what a corpus's sample is like."""

import collections
import difflib
import functools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from nmt_jax.arrays.sentences import Sentences
from nmt_jax.data.corpus import Row
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.scripts import WORD
from nmt_jax.text.subwords import SPACE_MARK

COPY, SWAPPED = "untranslated", "in the wrong direction"
FOREIGN = "in the wrong language"
FEWEST_PAIRS = 500  # Fewer say too little about their languages, so only copies are dropped.

_SHORTEST_COPY = 3  # In words. A name or a label is often the same in both languages.
_ALIKE_SPELLING, _ALIKE_TOKENS, _SMOOTHING = 0.8, 0.7, 100
_MOST_LOG_ODDS, _SURE_LOG_ODDS, _SURE_FOR_EACH_TOKEN = 4.0, 6.0, 1.0
_COMMON_TOKENS, _LINES_IDENTIFIED, _FEWEST_TOKENS = 60, 2000, 3
_FEWEST_FOREIGN, _MOST_FOREIGN = 0.01, 0.15  # Of a side. With more, it has several on purpose.

Sides = Sequence[Sentences]
Faults = dict[str, np.ndarray]  # Which pairs have each.


class Noise:
    def __init__(
        self,
        rows: Sequence[Row],
        sides: Sides,
        tokenizers: Tokenizers,
        has_one_language: bool = False,
    ) -> None:
        self._tokenizers, self._is_joint = (
            tokenizers,
            tokenizers.source.pieces == tokenizers.target.pieces,
        )
        self._leanings: np.ndarray | None = None
        self._foreign: list[_ForeignLines] = []
        in_one, differ = self._in_one_vocabulary(rows, sides), [x[0] != x[1] for x in rows]
        self._are_alike = has_one_language or _are_spelt_alike(rows)
        # A corpus whose sources name their language has several on purpose.
        is_tagged = sum(bool(tokenizers.source.split_header(x[0])[0]) for x in rows[:200]) > 100
        if len(rows) < FEWEST_PAIRS or is_tagged:
            return
        frequencies = self._frequencies(in_one, np.flatnonzero(differ))
        self._are_alike |= bool(np.sqrt(frequencies.prod(0)).sum() > _ALIKE_TOKENS)
        for _ in range(0 if self._are_alike else 3):  # Each round leaves out what the last found.
            self._leanings = _leanings(frequencies, in_one[0])
            frequencies = self._frequencies(in_one, np.flatnonzero(~self._misplaced(in_one).any(0)))
        kept = np.flatnonzero(~np.any([np.zeros(len(rows)), *self(rows, sides).values()], 0))
        self._foreign = [
            _ForeignLines(
                [rows[i][n] for i in kept.tolist()], side.take(kept), tokenizers[n].pieces
            )
            for n, side in enumerate(sides)
        ]

    def __call__(self, rows: Sequence[Row], sides: Sides) -> Faults:
        faults = {}
        if not self._are_alike:
            faults[COPY] = np.array([x[0] == x[1] and _is_sentence(x[0]) for x in rows], bool)
        if self._leanings is not None:
            misplaced = self._misplaced(self._in_one_vocabulary(rows, sides))
            faults |= {SWAPPED: misplaced.all(0), FOREIGN: misplaced.any(0)}
        for n, foreign in enumerate(self._foreign):
            faults[FOREIGN] = faults.get(FOREIGN, False) | foreign([x[n] for x in rows], sides[n])
        return faults

    def _in_one_vocabulary(self, rows: Sequence[Row], sides: Sides) -> Sides:
        if self._is_joint:
            return sides
        return sides[0], Sentences.from_lists(self._tokenizers.source.encode([x[1] for x in rows]))

    def _frequencies(self, sides: Sides, pairs: np.ndarray) -> np.ndarray:
        """[2, vocabulary]"""
        size = self._tokenizers.source.size
        counts = np.stack([np.bincount(x.take(pairs).ids, minlength=size) for x in sides])
        return (counts + _SMOOTHING / size) / (counts.sum(1, keepdims=True) + _SMOOTHING)

    def _misplaced(self, sides: Sides) -> np.ndarray:
        """[2, pairs]: which sentences are surely in the other side's language."""
        assert self._leanings is not None
        odds = np.stack([-sides[0].sums(self._leanings), sides[1].sums(self._leanings)])
        return odds > np.maximum(_SURE_LOG_ODDS, [_SURE_FOR_EACH_TOKEN * x.lengths for x in sides])


def _is_sentence(text: str) -> bool:
    return sum(map(str.isalpha, WORD.findall(text[:200]))) >= _SHORTEST_COPY


def _are_spelt_alike(rows: Sequence[Row]) -> bool:
    """As in correcting spelling or restoring capitals, where a copy is often the right answer."""
    differing = [[text[:200].casefold() for text in x] for x in rows[:2000] if x[0] != x[1]][:100]
    ratios = [difflib.SequenceMatcher(a=a, b=b, autojunk=False).ratio() for a, b in differing]
    return statistics.median(ratios or [1]) >= _ALIKE_SPELLING


def _leanings(frequencies: np.ndarray, sources: Sentences) -> np.ndarray:
    """The log-odds that each token is a source's. A tag or a prompt says nothing of the text."""
    leanings = np.clip(np.log(frequencies[0] / frequencies[1]), -_MOST_LOG_ODDS, _MOST_LOG_ODDS)
    leanings[sources.counts(len(leanings)).sign().mean(0) > 0.999] = 0
    return leanings.astype(np.float32)


@functools.cache
def _identifier() -> Any:
    from py3langid import langid

    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)


def _language(line: str) -> str:
    language, probability = _identifier().classify(line[:300])
    return language if probability > 0.9 else ""


class _ForeignLines:
    """Those in a third language. They lack their side's commonest tokens, which spares most lines
    the identifier, and keeps it from parting a language from its near relatives."""

    def __init__(self, lines: Sequence[str], sentences: Sentences, pieces: Sequence[str]) -> None:
        spread = sentences.counts(len(pieces)).sign().mean(0)
        # Punctuation, digits, single letters and a prompt come with any language.
        spelt = [piece.strip(SPACE_MARK) for piece in pieces]
        self._telling = (spread < 0.999) & [x.isalpha() and len(x.encode()) > 2 for x in spelt]
        self._common = np.zeros(len(pieces), np.int32)
        self._common[np.argsort(-spread * self._telling, kind="stable")[:_COMMON_TOKENS]] = 1
        self._least_share = (
            self._common[sentences.ids].sum() / max(1, self._telling[sentences.ids].sum()) / 2
        )
        self._languages: set[str] = set()
        lines, odd = lines[:_LINES_IDENTIFIED], self._odd(sentences)
        if len(odd := odd[odd < len(lines)]) >= (fewest := _FEWEST_FOREIGN * len(lines)):
            own = collections.Counter(filter(None, map(_language, lines[:200]))).most_common(1)
            found = collections.Counter(_language(lines[index]) for index in odd)
            # If the identifier does not know the side's own language, its guesses mean nothing.
            if own and own[0][1] > 200 / 3:
                others = {k for k, n in found.items() if n >= fewest} - {"", own[0][0]}
                is_intended = sum(found[x] for x in others) > _MOST_FOREIGN * len(lines)
                self._languages = set() if is_intended else others

    def _odd(self, sentences: Sentences) -> np.ndarray:
        telling = sentences.sums(self._telling.astype(np.int32))
        is_odd = sentences.sums(self._common) < self._least_share * telling
        return np.flatnonzero(is_odd & (telling >= _FEWEST_TOKENS))

    def __call__(self, lines: Sequence[str], sentences: Sentences) -> np.ndarray:
        is_foreign = np.zeros(len(lines), bool)
        for index in self._odd(sentences) if self._languages else ():
            is_foreign[index] = _language(lines[index]) in self._languages
        return is_foreign
