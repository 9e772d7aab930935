"""What every tokenizer does, whatever its way of cutting text."""

import abc
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, ClassVar

from nmt_jax.storage import digest
from nmt_jax.text.characters import tidy_source

# Such as `>>deu<<` and `<2de>`, which people put before the sources of multilingual corpora.
_LANGUAGE_TAGS = re.compile(r"(?:(?:>>[a-z]{2,3}(?:[_-]\w+)*<<|<2[a-z]{2,3}(?:[_-]\w+)*>)\s*)+")


@dataclasses.dataclass(frozen=True)
class Tokenizer(abc.ABC):
    """Text to ids in the model's order, and back. Its fields are all that is stored of it."""

    kind: ClassVar[str]
    right_to_left: bool = dataclasses.field(default=False, kw_only=True)

    @property
    @abc.abstractmethod
    def pieces(self) -> list[str]:
        """The spelling of every id."""

    @property
    @abc.abstractmethod
    def special(self) -> "SpecialIds": ...

    @abc.abstractmethod
    def _cut(self, lines: Sequence[str]) -> list[list[int]]: ...

    @abc.abstractmethod
    def _join(self, ids: list[int]) -> str: ...

    def banned_ids(self) -> list[int]:
        """Tokens that a translation must not contain."""
        return []

    def blank_ids(self) -> list[int]:
        """Tokens that spell only white space."""
        return []

    @functools.cached_property
    def joining_ids(self) -> list[int]:
        """Tokens that go on with the word before them."""
        return []

    def spellings(self, ids: Sequence[int]) -> list[str]:
        """The characters of each token, without white space."""
        return [self.join_pieces(self.pieces[id]) for id in ids]

    def split_header(self, line: str) -> tuple[str, str]:
        """Parts a line into what instructs the model, such as a language tag, and its text."""
        tags = _LANGUAGE_TAGS.match(line)
        return (tags[0], line[tags.end() :]) if tags else ("", line)

    def tidy(self, source: str) -> str:
        """The source as the model's training text would have had it."""
        return tidy_source(source)

    def join_pieces(self, text: str) -> str:
        """Undoes the cutting of text that came already cut, as `decode` does."""
        return text

    def spells_whole_characters(self, ids: Sequence[int]) -> bool:
        """If not, `decode` leaves out the stray bytes or unknown tokens."""
        return True

    @property
    def size(self) -> int:
        return len(self.pieces)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same."""
        return digest([self.pieces, dataclasses.astuple(self.special)])

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """The ids of each line, ending in the end of sentence."""
        sentences, eos = self._cut(lines), self.special.eos
        for ids in sentences:
            if self.right_to_left:
                ids.reverse()
            ids.append(eos)
        return sentences

    def tag_ids(self, tag: str) -> list[int]:
        """The ids of a language tag or a prompt."""
        return self._cut([tag])[0]

    def decode(self, ids: Sequence[int]) -> str:
        ids = list(ids)
        if self.special.eos in ids:
            ids = ids[: ids.index(self.special.eos)]
        return self._join(ids[::-1] if self.right_to_left else ids)

    def fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@dataclasses.dataclass(frozen=True)
class SpecialIds:
    unk: int
    bos: int
    eos: int
