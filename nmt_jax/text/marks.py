"""Marks: the parts of a line that are kept as they are, and not translated."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    WORD = "it stands for a word, so the model reads a stand-in for it"
    NUMBER = "likewise, for a number"
    UNSPELT = "likewise, for a word that the model cannot spell"
    OPEN = "a tag that has a matching CLOSE. Like all below, the model does not see it"
    CLOSE = "the end of what an OPEN encloses"
    POINT = "it has only a place in the sentence"
    BREAK = "a point that ends a sentence"


class Mark(NamedTuple):
    start: int
    end: int
    kind: Kind
    is_ordered: bool = False  # Such as `%s`, which takes whichever argument comes next.

    @property
    def has_stand_in(self) -> bool:
        return self.kind in (Kind.WORD, Kind.NUMBER, Kind.UNSPELT)
