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

_UNIT = re.compile(rf"{ENTITY.pattern}|{WORD.pattern}|[^\S ]")


def finish(
    piece: Piece, line: MaskedLine, written: str, links: Links | None
) -> tuple[str, Links | None]:
    """Stand-ins give way to what they stand for, capitals return, and nothing else is syntax."""
    spans = _spans_of_wanted(piece, written, links)
    changes: list[tuple[Edit, Wanted | None]] = [
        (Edit(span[0], span[1], _final_text(wanted, written, span, piece, line)), wanted)
        for span, wanted in zip(spans, piece.wanted, strict=True)
    ]
    changes += [(edit, None) for edit in _other_edits(piece, line, written, spans)]
    changes.sort(key=lambda change: change[0][:2])
    edited = Edited(written, [edit for edit, _ in changes])
    return edited.text, links and _moved(links, edited, [x for _, x in changes])


def _spans_of_wanted(piece: Piece, written: str, links: Links | None) -> list[Span]:
    located = locate(written, piece.wanted)
    found = list(zip(piece.wanted, located, strict=True))
    spans = [span or _place_for(wanted, written, links, located) for wanted, span in found]
    # If even a steered search left them out of order, a program's arguments must still fit.
    ordered = [index for index, wanted in enumerate(piece.wanted) if wanted.is_ordered]
    for index, span in zip(ordered, sorted(spans[index] for index in ordered), strict=True):
        spans[index] = span
    return spans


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
    candidates = []
    for span, own in zip(edited.spans[1:], wanted, strict=True):
        if own:
            source = links.source_words(own.start, own.end)
            candidates.append((span, source / max(1, source.sum())))
    moved = (edited.moved(*span) for span in links.target.tolist())
    candidates += zip(moved, links.weights, strict=True)
    rows, done = {}, 0
    for (start, end), row in sorted(candidates, key=lambda candidate: candidate[0][0]):
        text = edited.text[start:end]
        if start >= done and text.strip():
            done = start + len(text.rstrip())
            rows[end - len(text.lstrip()), done] = row
    weights = np.array(list(rows.values())).reshape(len(rows), len(links.source))
    return Links(links.source, np.array(list(rows), int).reshape(-1, 2), weights)
