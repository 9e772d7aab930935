"""Applying subword-nmt's byte-pair codes."""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

from nmt_jax.errors import UserError

END_OF_WORD = "</w>"


class BytePairCodes:
    def __init__(self, lines: Sequence[str], separator: str, known: Collection[str]) -> None:
        """Pieces outside `known` are split again, unless it is empty."""
        has_header = bool(lines) and lines[0].startswith("#version:")
        self._end_is_attached = has_header and lines[0].split(":")[1].strip() == "0.2"
        self._ranks: dict[tuple[str, ...], int] = {}
        for index, line in enumerate(lines[has_header:]):
            pair = tuple(line.strip(" ").split(" "))
            if len(pair) == 2:
                self._ranks.setdefault(pair, index)
            elif line.strip():
                number = index + 1 + has_header
                raise UserError(f"line {number}: a BPE code is two symbols, not {line!r}.")
        self._halves = {"".join(pair): pair for pair in reversed(self._ranks)}
        self._separator, self._known = separator, known
        self.segment = functools.lru_cache(maxsize=1 << 18)(self._segment)

    def _segment(self, word: str) -> tuple[str, ...]:
        *inner, last = self._merge(word)
        pieces = [part for piece in inner for part in self._known_parts(piece, last=False)]
        return (*pieces, *self._known_parts(last, last=True))

    def _merge(self, word: str) -> list[str]:
        symbols = (
            [*word[:-1], word[-1] + END_OF_WORD] if self._end_is_attached else [*word, END_OF_WORD]
        )
        while listed := self._ranks.keys() & itertools.pairwise(symbols):
            left, right = min(listed, key=self._ranks.__getitem__)
            merged: list[str] = []
            for symbol in symbols:
                if symbol == right and merged and merged[-1] == left:
                    merged[-1] += symbol
                else:
                    merged.append(symbol)
            symbols = merged
        symbols[-1] = symbols[-1].removesuffix(END_OF_WORD)
        return list(filter(None, symbols))

    def _known_parts(self, piece: str, last: bool) -> Iterator[str]:
        spelling = piece if last else piece + self._separator
        halves = self._halves.get(piece + END_OF_WORD if last else piece)
        if last and halves and halves[1] == END_OF_WORD:
            halves = self._halves.get(piece)
        if not self._known or spelling in self._known or not halves:
            yield spelling
        else:
            yield from self._known_parts(halves[0], last=False)
            yield from self._known_parts(
                halves[1].removesuffix(END_OF_WORD) if last else halves[1], last
            )
