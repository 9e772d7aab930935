"""From what the model wrote for a sentence to its final text."""

import re
from collections.abc import Iterator

import numpy as np

from nmt_jax.decoding.links import Links
from nmt_jax.decoding.requests import Piece
from nmt_jax.decoding.wanted import Wanted, locate, occurrences
from nmt_jax.text.edits import Edit, Edited
from nmt_jax.text.markup import ENTITY
from nmt_jax.text.masking import MaskedLine
from nmt_jax.text.scripts import WORD, is_spaced_letter
from nmt_jax.text.sentences import Span

_UNIT = re.compile(f"{ENTITY.pattern}|{WORD.pattern}")


def finish(
    piece: Piece, line: MaskedLine, written: str, links: Links | None
) -> tuple[str, Links | None]:
    """Stand-ins give way to what they stand for, capitals return, and nothing else is syntax."""
    located = locate(written, piece.wanted)
    spans = [
        span or _place_for(x, written, links, located)
        for x, span in zip(piece.wanted, located, strict=True)
    ]
    ordered = iter(
        sorted(span for span, x in zip(spans, piece.wanted, strict=True) if x.is_ordered)
    )
    spans = [
        next(ordered) if x.is_ordered else span for span, x in zip(spans, piece.wanted, strict=True)
    ]
    own = [
        (Edit(*span, _final_text(x, written, span, piece, line)), x)
        for span, x in zip(spans, piece.wanted, strict=True)
    ]
    changes: list[tuple[Edit, Wanted | None]] = [*own]
    changes += [(edit, None) for edit in _other_edits(piece, line, written, spans)]
    changes.sort(key=lambda change: change[0][:2])
    edited = Edited(written, [edit for edit, _ in changes])
    return edited.text, links and _moved(links, edited, [x for _, x in changes])


def _place_for(wanted: Wanted, written: str, links: Links | None, taken: list[Span | None]) -> Span:
    """For what even a steered search did not write, as when `max_length` leaves no room."""
    place = len(written)
    if links and links.weights.size:
        place = int(links.target[links.gains(wanted.start, wanted.end).argmax(), 0])
    return (min([place, *(x[0] for x in taken if x and x[0] < place < x[1])]),) * 2


def _final_text(wanted: Wanted, written: str, span: Span, piece: Piece, line: MaskedLine) -> str:
    text, (start, end) = wanted.final, span
    if wanted.is_term:
        is_name = text.casefold() == piece.text[wanted.start : wanted.end].casefold()
        begins_sentence = not wanted.is_stand_in and not WORD.search(
            written[:start].strip("\"“„«'")
        )
        if piece.in_capitals and not is_name:
            text = text.upper()
        elif begins_sentence and written[start:end][:1].isupper() and text.islower():
            text = text[0].upper() + text[1:]
        text = line.escaped(text)
    before, after = written[start - 1 : start], written[end : end + 1]
    if start == end:
        return " " * bool(before.strip()) + text + " " * bool(after.strip())
    # A letter after an address or a variable would become part of it.
    return text + " " * (is_spaced_letter(after) and not wanted.is_term and text[-1] not in "}>)")


def _other_edits(piece: Piece, line: MaskedLine, written: str, spans: list[Span]) -> Iterator[Edit]:
    taken = bytearray(len(written))
    for start, end in spans:
        taken[start:end] = b"\1" * (end - start)
    for wanted in piece.wanted:
        for start, end in occurrences(written, wanted) if wanted.is_stand_in else ():
            if not any(taken[start:end]):  # The model wrote it twice.
                taken[start:end] = b"\1" * (end - start)
                yield Edit(start - (written[start - 1 : start] == " "), end, "")
    for free in re.finditer(b"\0+", taken):
        for unit in _UNIT.finditer(written, *free.span()):
            text = unit[0].upper() if piece.in_capitals and unit[0][0] != "&" else unit[0]
            if (text := line.as_text(text, piece.text)) != unit[0]:
                yield Edit(*unit.span(), text)


def _moved(links: Links, edited: Edited, wanted: list[Wanted | None]) -> Links:
    """What was wanted is one word, and its source is known."""
    known = {
        span: links.source_words(x.start, x.end) / max(1, links.source_words(x.start, x.end).sum())
        for span, x in zip(edited.spans[1:], wanted, strict=True)
        if x
    }
    moved = (edited.moved(*span) for span in links.target.tolist())
    rows, done = {}, 0
    for (start, end), row in sorted(
        [*known.items(), *zip(moved, links.weights, strict=True)],
        key=lambda x: (x[0][0], x[0] not in known),
    ):
        text = edited.text[start:end]
        if start >= done and text.strip():
            done = start + len(text.rstrip())
            rows[end - len(text.lstrip()), done] = row
    weights = np.array(list(rows.values())).reshape(len(rows), len(links.source))
    return Links(links.source, np.array(list(rows), int).reshape(-1, 2), weights)
