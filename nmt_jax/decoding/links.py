"""Which words of a translation come from which of its source."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nmt_jax.text.casing import lowered
from nmt_jax.text.scripts import WORD
from nmt_jax.text.sentences import Span

_LEAST_SHARE = 0.6  # Of a target word's weight, for it to count as part of a span.
_MOST_SKIPPED = 4  # Characters of a text that its tokens can leave out.
_SAME_WORD_BONUS = 1.0


class Links(NamedTuple):
    source: np.ndarray  # [words, 2]: their spans
    target: np.ndarray  # [words, 2]
    weights: np.ndarray  # [target words, source words]; each row adds up to 1

    @classmethod
    def in_order(cls, source: str, target: str) -> "Links":
        """For text that was copied, and for a model with no attention."""
        sources, targets = word_spans(source), word_spans(target)
        places = [(np.arange(len(x)) + 0.5) / max(1, len(x)) for x in (sources, targets)]
        distances = abs(places[1][:, None] - places[0]) * len(sources)
        return cls(sources, targets, _normalised(np.exp(-4 * distances)))

    def source_words(self, start: int, end: int) -> np.ndarray:
        return (self.source[:, 0] < end) & (self.source[:, 1] > start)

    def gains(self, start: int, end: int) -> np.ndarray:
        """For each target word: above 0 if it translates that span of the source."""
        return self.weights[:, self.source_words(start, end)].sum(1) - _LEAST_SHARE

    def words_before(self, place: int) -> int:
        """How many target words come before that place in the source. One is on each side."""
        earlier = self.weights[:, self.source[:, 0] < place].sum(1) - 0.5
        return 1 + int(earlier.cumsum()[:-1].argmax()) if len(earlier) > 1 else len(earlier)

    def pairs(self) -> list[tuple[Span, Span]]:
        """Each target word, with its likeliest source."""
        if not self.weights.size:
            return []
        sources = self.source[self.weights.argmax(1)].tolist()
        return [
            ((a, b), (c, d)) for (a, b), (c, d) in zip(sources, self.target.tolist(), strict=True)
        ]


def word_spans(text: str) -> np.ndarray:
    return np.array([word.span() for word in WORD.finditer(text)], int).reshape(-1, 2)


def _normalised(weights: np.ndarray, axis: int = 1) -> np.ndarray:
    return (weights + 1e-9) / (weights + 1e-9).sum(axis, keepdims=True)


def link_words(
    texts: tuple[str, str], tokens: tuple[Sequence[str], Sequence[str]], attention: np.ndarray
) -> Links:
    """From each side's text and the spelling of its tokens, and attention [target, source]."""
    spans = [word_spans(text) for text in texts]
    source, target = (_shares(*side) for side in zip(texts, tokens, spans, strict=True))
    weights = _normalised(target.T) @ attention @ source
    words = [
        np.array([lowered(x[a:b]) for a, b in own]) for x, own in zip(texts, spans, strict=True)
    ]
    if not weights.size:
        return Links(spans[0], spans[1], weights)
    weights = _normalised(weights) * (1 + _SAME_WORD_BONUS * (words[1][:, None] == words[0]))
    return Links(spans[0], spans[1], _normalised(weights))


def _shares(text: str, tokens: Sequence[str], words: np.ndarray) -> np.ndarray:
    """[tokens, words]: how much of each token lies in each word."""
    spans = np.array(_token_spans(text, tokens), int).reshape(-1, 1, 2)
    overlaps = np.minimum(spans[..., 1], words[:, 1]) - np.maximum(spans[..., 0], words[:, 0])
    return overlaps.clip(0) / overlaps.clip(0).sum(1, keepdims=True).clip(1)


def _token_spans(text: str, tokens: Sequence[str]) -> list[Span]:
    """A token that is spelt another way, or not at all, gets the next character."""
    text, spans, done = lowered(text), [], 0
    for token in map(lowered, tokens):
        while text[done : done + 1].isspace():
            done += 1
        place = text.find(token, done, done + len(token) + _MOST_SKIPPED) if token else -1
        spans.append((place, place + len(token)) if place >= 0 else (done, done + 1))
        if place >= 0:
            done = place + len(token)
        elif token:  # Such as an unknown word, or a ligature that was taken apart.
            rest = re.compile(r"\S*" if token == "unk" else ".?").match(text, done)
            done = rest.end() if rest else done
    return spans
