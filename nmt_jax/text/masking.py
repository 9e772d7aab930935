"""A line as plain text: without its tags, and with a stand-in for each placeholder."""

import bisect
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nmt_jax.errors import UserError
from nmt_jax.text import markup
from nmt_jax.text.characters import has_letters, plain_spaces
from nmt_jax.text.marks import Kind, Mark
from nmt_jax.text.placeholders import SYNTAX, find_placeholders
from nmt_jax.text.scripts import is_spaced_letter
from nmt_jax.text.spelling import Spelling

MOST_MARKS = 2000  # In one line.
# Codes that mean nothing, so that models copy them, and numbers that take a plural.
CODES = [first + last for last in "KQZJW" for first in "XZQVY" if first != last]
_NUMBERS = [str(tens + unit) for unit in (7, 6, 8, 9) for tens in range(30, 100, 10)]
_MAY_HAVE_MARKS = re.compile(
    r"[%{$@<&\u2000-\u2bff\u3030\u303d\u3297\u3299\U0001f000-\U0001ffff]|://|www\."
)
_SUFFIX = re.compile(r"[A-Za-z]{1,2}\b")  # As in `%dth` and `%sB`.


class Masked(NamedTuple):
    """A mark, by its place in the plain text. Only one with a stand-in takes up room there."""

    start: int
    end: int
    kind: Kind
    original: str
    is_ordered: bool


@dataclasses.dataclass(frozen=True)
class MaskedLine:
    text: str
    masked: Sequence[Masked] = ()
    # For each character, the span of the line that it comes from. None if they are the same.
    origins: Sequence[tuple[int, int]] | None = None
    original: str = ""  # The line, if there are origins.
    is_markup: bool = False
    has_bare_ampersand: bool = False
    has_placeholders: bool = False

    @property
    def breaks(self) -> list[int]:
        return [mark.start for mark in self.masked if mark.kind == Kind.BREAK]

    def masked_in(self, span: tuple[int, int]) -> list[Masked]:
        """By their places in that span."""
        first, last = (bisect.bisect_left(self.masked, x, key=lambda x: x.start) for x in span)
        shift = span[0]
        return [
            x._replace(start=x.start - shift, end=x.end - shift) for x in self.masked[first:last]
        ]

    def masked_alike(self, text: str) -> str:
        """For the start of a translation, which may have some of this line's marks."""
        for mark in self.masked if text else ():
            text = text.replace(mark.original, self.text[mark.start : mark.end], 1)
        return text

    def origin(self, start: int, end: int) -> tuple[int, int]:
        return (self.origins[start][0], self.origins[end - 1][1]) if self.origins else (start, end)

    def as_text(self, written: str, source: str) -> str:
        """What the model wrote for `source`, such that no program takes it for syntax."""
        if self.has_placeholders:
            written = written.translate({ord(x): None for x in SYNTAX if x not in source})
        # XML has no way to write a control character.
        return self.escaped(plain_spaces(written)) if self.is_markup else written

    def escaped(self, text: str) -> str:
        return markup.escaped(text, self.has_bare_ampersand) if self.is_markup else text


def mask(line: str, spelling: Spelling) -> MaskedLine:
    if not (_MAY_HAVE_MARKS.search(line) or spelling.may_lack(line)):
        return MaskedLine(line)
    tags = list(itertools.islice(markup.find_tags(line), MOST_MARKS + 1))
    has_tags = any(not x.has_stand_in or "</" in line[x.start : x.end] for x in tags)
    has_entities = bool(markup.ENTITY.search(line)) and not spelling.has_entities
    placeholders = list(find_placeholders(line, _between(tags, len(line))))
    marks = sorted(tags + placeholders)
    characters = _decoded(line, marks, spelling) if has_tags or has_entities else {}
    marks = sorted(marks + [Mark(*span, Kind.POINT) for span, x in characters.items() if not x])
    entities = [Mark(*span, Kind.POINT) for span, x in characters.items() if x]
    for start, end in _between(sorted(marks + entities), len(line)):
        for a, b in spelling.unspelt_spans(line, start, end):
            marks.append(Mark(a, b, Kind.UNSPELT if has_letters(line[a:b]) else Kind.POINT))
    if len(marks) > MOST_MARKS:
        raise UserError(f"a line can have at most {MOST_MARKS:,} tags and placeholders.")
    bare = any("&" in markup.ENTITY.sub("", line[a:b]) for a, b in _between(tags, len(line)))
    return dataclasses.replace(
        _plain(line, _joined(line, sorted(marks), set(placeholders)), characters),
        is_markup=has_tags or has_entities,
        has_bare_ampersand=bare,
        has_placeholders=bool(placeholders),
    )


def _between(marks: Sequence[Mark], length: int) -> Iterator[tuple[int, int]]:
    return zip([0, *(x.end for x in marks)], [*(x.start for x in marks), length], strict=True)


def _decoded(line: str, marks: list[Mark], spelling: Spelling) -> dict[tuple[int, int], str]:
    """What each entity stands for. It is empty for one that has to be kept as it is."""
    characters = {}
    for start, end in _between(marks, len(line)):
        for entity in markup.ENTITY.finditer(line, start, end):
            character = markup.character_of(entity[0])
            is_kept = spelling.lacking(character) or character == "\n"
            characters[entity.span()] = "" if is_kept else character
    return characters


def _joined(line: str, marks: list[Mark], placeholders: set[Mark]) -> Iterator[Mark]:
    """Placeholders that make one word, such as `%s/%s`, `%d%%` or `%dth`, become one mark."""
    word = None
    for mark, (_, room) in zip(
        marks, itertools.islice(_between(marks, len(line)), 1, None), strict=True
    ):
        is_part = mark in placeholders and (mark.has_stand_in or line[mark.start] == "%")
        if word and is_part and line[word.end : mark.start] in ("", *"/:.-_=x"):
            word = Mark(word.start, mark.end, word.kind, word.is_ordered or mark.is_ordered)
        else:
            yield from filter(None, [word])
            word = mark if is_part and mark.has_stand_in else None
            yield from [] if word else [mark]
        if word and (suffix := _SUFFIX.match(line, word.end, room)):
            word = word._replace(end=suffix.end())
    yield from filter(None, [word])


def spare(stand_ins: list[str], text: str) -> list[str]:
    upper = text.upper()
    return [x for x in stand_ins if x not in upper] or stand_ins


def _plain(line: str, marks: Iterator[Mark], characters: dict[tuple[int, int], str]) -> MaskedLine:
    codes, numbers = (itertools.cycle(spare(x, line)) for x in (CODES, _NUMBERS))
    text, origins, masked, done = list[str](), list[tuple[int, int]](), list[Masked](), 0
    entities = {start: (end, character) for (start, end), character in characters.items()}
    needs_space = False

    def add(shown: str, start: int, end: int, stands_apart: bool = False) -> None:
        nonlocal needs_space
        follows_break = masked and masked[-1].kind == Kind.BREAK and masked[-1].end == len(text)
        is_apart = (needs_space or stands_apart) and not follows_break
        if is_apart and text and _would_join(text[-1], shown[0], needs_space):
            text.append(" ")
            origins.append((start, start))
        text.extend(shown)
        origins.extend([(start, end)] * len(shown))
        needs_space = stands_apart

    def add_up_to(place: int) -> None:
        nonlocal done
        while done < place:
            end, character = entities.get(done, (done + 1, line[done]))
            add(character, done, end)
            done = end

    for mark in marks:
        add_up_to(mark.start)
        original, shown = line[mark.start : mark.end], ""
        if mark.has_stand_in:
            shown = next(numbers if mark.kind == Kind.NUMBER else codes)
            add(shown, mark.start, mark.end, stands_apart=True)
        needs_space |= mark.kind == Kind.POINT and original != "<wbr>"
        masked.append(
            Masked(len(text) - len(shown), len(text), mark.kind, original, mark.is_ordered)
        )
        done = mark.end
    add_up_to(len(line))
    return MaskedLine("".join(text), masked, origins, line)


def _would_join(before: str, after: str, follows_mark: bool) -> bool:
    """Whether the model would read the two as one word, or miss the end of a sentence."""
    ends_word = is_spaced_letter(before) or (follows_mark and before in ".,;:!?)")
    return ends_word and is_spaced_letter(after)
