"""Word lists, with or without byte-pair codes, for text that is already tokenised."""

import dataclasses
import functools
from collections.abc import Sequence

from nmt_jax.text.bpe import BytePairCodes
from nmt_jax.text.tokenizer import SpecialIds, Tokenizer


def _unpack(content: bytes) -> list[str]:
    return content.decode().split("\n")[:-1]


@dataclasses.dataclass(frozen=True)
class Words(Tokenizer):
    """A word's id is its place in the list. The three special tokens come after it."""

    kind = "words"
    vocabulary: bytes = dataclasses.field(repr=False)
    bpe_codes: bytes = dataclasses.field(default=b"", repr=False)
    bpe_vocabulary: bytes = dataclasses.field(default=b"", repr=False)
    bpe_separator: str = ""

    @functools.cached_property
    def pieces(self) -> list[str]:
        return [*_unpack(self.vocabulary), "UNK", "SEQUENCE_START", "SEQUENCE_END"]

    @functools.cached_property
    def special(self) -> SpecialIds:
        return SpecialIds(*range(self.size - 3, self.size))

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {word: id for id, word in enumerate(self.pieces[:-3])}

    @functools.cached_property
    def codes(self) -> BytePairCodes | None:
        known = set(_unpack(self.bpe_vocabulary))
        lines = _unpack(self.bpe_codes)
        return BytePairCodes(lines, self.bpe_separator, known) if lines else None

    def _cut(self, lines: Sequence[str]) -> list[list[int]]:
        lookup, unk = self._ids.get, self.special.unk
        return [[lookup(token, unk) for token in tokens_of(line, self.codes)] for line in lines]

    def _join(self, ids: list[int]) -> str:
        return self.join_pieces(" ".join(self.pieces[id] for id in ids))

    def join_pieces(self, text: str) -> str:
        separator = self.bpe_separator
        return (text + " ").replace(separator + " ", "").strip() if separator else text


def tokens_of(line: str, codes: BytePairCodes | None) -> list[str]:
    words = line.split()
    return [piece for word in words for piece in codes.segment(word)] if codes else words
