"""What a sentence's translation must have in it: stand-ins and a glossary's terms."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nmt_jax.text.casing import lowered
from nmt_jax.text.edits import Edit, Edited
from nmt_jax.text.scripts import is_spaced_letter
from nmt_jax.text.sentences import Span


class Wanted(NamedTuple):
    start: int  # In the source.
    end: int
    sought: str  # What the model is to write,
    final: str  # and what then takes its place.
    is_term: bool = False
    is_stand_in: bool = True  # Whether `sought` is a meaningless code.
    is_ordered: bool = False
    is_shown: bool = True  # Whether the model reads `sought` from the first try.


def with_wanted(source: str, wanted: Sequence[Wanted]) -> Edited:
    """Models copy a word of the target language from their source, and so find its place."""
    return Edited(source, (Edit(x.start, x.end, x.sought) for x in wanted))


def occurrences(text: str, wanted: Wanted) -> Iterator[Span]:
    """Whole words, in any case. A stand-in may also have an ending."""
    sought = lowered(wanted.sought)
    for match in re.finditer(r"\s*".join(map(re.escape, sought.split())), lowered(text)):
        before, after = text[match.start() - 1 : match.start()], text[match.end() :][:1]
        if wanted.is_stand_in:
            is_part = str.isdigit if sought.isdigit() else is_spaced_letter
            joins = is_part(before) or (sought.isdigit() and after.isdigit())
        else:
            edges = (before, sought[0]), (after, sought[-1])
            joins = any(all(map(is_spaced_letter, edge)) for edge in edges)
        if not joins:
            yield match.span()


def locate(text: str, wanted: Sequence[Wanted]) -> list[Span | None]:
    """Each has a span of its own, if there is one. The longest choose first."""
    spans: list[Span | None] = [None] * len(wanted)
    taken = bytearray(len(text))
    for index in sorted(range(len(wanted)), key=lambda index: -len(wanted[index].sought)):
        for start, end in occurrences(text, wanted[index]):
            if not any(taken[start:end]):
                spans[index], taken[start:end] = (start, end), b"\1" * (end - start)
                break
    return spans


def is_fulfilled(text: str, wanted: Sequence[Wanted]) -> bool:
    spans = locate(text, wanted)
    ordered = [span for span, x in zip(spans, wanted, strict=True) if span and x.is_ordered]
    return all(spans) and ordered == sorted(ordered)
