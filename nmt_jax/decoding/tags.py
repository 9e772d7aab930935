"""Putting a line's tags back into its translation, well nested."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nmt_jax.decoding.links import Links
from nmt_jax.text.edits import Edit
from nmt_jax.text.marks import Kind
from nmt_jax.text.masking import Masked, MaskedLine
from nmt_jax.text.sentences import Span


class Stretch(NamedTuple):
    """A piece of the line and its translation. White space lies between them."""

    source: Span
    target: Span
    links: Links | None  # By offsets in the piece. One with no tag inside needs none.


@dataclasses.dataclass
class _Element:
    opening: Masked
    closing: Masked | None = None  # A point has none.
    children: list["_Element"] = dataclasses.field(default_factory=list)
    place: Span = (0, 0)  # In the translation.


def place_tags(line: MaskedLine, translation: str, stretches: Sequence[Stretch]) -> list[Edit]:
    """`stretches` begin and end with an empty one, for the line's edges."""
    placer, edits = _Placer(line, translation, stretches), []
    pending: list[_Element | Edit] = [
        *placer.arrange(_tree(line.masked), (0, len(translation)))[::-1]
    ]
    while pending:  # Tags can nest deeper than Python can recurse.
        if isinstance(element := pending.pop(), Edit):
            edits.append(element)
            continue
        start, end = element.place
        edits.append(placer.opening(element))
        if element.closing:
            pending.append(Edit(end, end, element.closing.original))
            pending += placer.arrange(element.children, (start, end))[::-1]
    return edits


def _tree(marks: Sequence[Masked]) -> list[_Element]:
    top, unclosed = list[_Element](), list[_Element]()
    for mark in marks:
        if mark.kind == Kind.CLOSE:
            unclosed.pop().closing = mark
        elif mark.start == mark.end:
            (unclosed[-1].children if unclosed else top).append(element := _Element(mark))
            unclosed += [element] * (mark.kind == Kind.OPEN)
    return top


@dataclasses.dataclass
class _Placer:
    line: MaskedLine
    translation: str
    stretches: Sequence[Stretch]

    def _index(self, place: int) -> int:
        """Of the last stretch that begins at or before that place in the source."""
        return (
            bisect.bisect(
                self.stretches, place, key=lambda x: x.source[0], hi=len(self.stretches) - 1
            )
            - 1
        )

    def _around(self, place: int) -> Stretch | None:
        stretch = self.stretches[self._index(place)]
        return stretch if stretch.source[0] < place < stretch.source[1] else None

    def _gap(self, place: int, leans_right: bool) -> int:
        """Where a place in the source is in the translation."""
        index = self._index(place)
        stretch, following = self.stretches[index : index + 2]
        (start, end), links = stretch.source, stretch.links
        if links and start < place < end:
            before = links.words_before(place - start)
            edges = [0, *links.target.ravel().tolist(), stretch.target[1] - stretch.target[0]]
            return stretch.target[0] + edges[2 * before + leans_right]
        if place == start < end:
            earlier = self.stretches[index - 1]
            return (
                stretch.target[0] if leans_right or earlier.source[1] < place else earlier.target[1]
            )
        return min(stretch.target[1] + place - end, following.target[0])

    def _holder(self, element: _Element) -> Stretch | None:
        """The sentence of which it encloses some words, but not all. It may then move."""
        start, end = element.opening.start, (element.closing or element.opening).start
        stretch = self._around(start) or self._around(end)
        if not (stretch and self.line.text[start:end].strip()):
            return None
        outside = (
            self.line.text[start : stretch.source[0]] + self.line.text[stretch.source[1] : end]
        )
        has_break = any(child.opening.kind == Kind.BREAK for child in element.children)
        return None if outside.strip() or has_break else stretch

    def arrange(self, elements: list[_Element], room: Span) -> list[_Element]:
        """Gives siblings places that do not overlap, and returns them in the order of those."""
        holders, taken, done = list(map(self._holder, elements)), list[Span](), room[0]
        for element, holder in zip(elements, holders, strict=True):
            if not holder:
                start, end = element.opening.start, (element.closing or element.opening).start
                leans_right = start < end or not self.line.text[start : start + 1].isspace()
                first = min(max(done, self._gap(start, leans_right)), room[1])
                done = min(max(first, self._gap(end, False) if start < end else first), room[1])
                element.place = first, done
                taken.append(element.place)
        for element, holder in zip(elements, holders, strict=True):
            if holder:
                element.place = self._best_span(element, holder, room, taken)
                bisect.insort(taken, element.place)
        return sorted(elements, key=lambda element: element.place)

    def _best_span(self, element: _Element, holder: Stretch, room: Span, taken: list[Span]) -> Span:
        """The run of free words that gains most. If none is free, the element is left empty."""
        assert holder.links and element.closing
        enclosed = (
            element.opening.start - holder.source[0],
            element.closing.start - holder.source[0],
        )
        spans = (holder.links.target + holder.target[0]).tolist()
        best, most, total, first, last_slot = None, -np.inf, 0.0, 0, -1
        for (start, end), gain in zip(spans, holder.links.gains(*enclosed).tolist(), strict=True):
            slot = bisect.bisect_left(taken, (end, 0))
            if start < room[0] or end > room[1] or (slot and taken[slot - 1][1] > start):
                continue
            if total <= 0 or slot != last_slot:
                total, first = 0.0, start
            total, last_slot = total + gain, slot
            if total > most:
                best, most = (first, end), total
        if best:
            return best
        place = min(max(holder.target[1], room[0]), room[1])
        slot = bisect.bisect_left(taken, (place, 0))
        return (max(place, taken[slot - 1][1]) if slot else place,) * 2

    def opening(self, element: _Element) -> Edit:
        """A point inside a sentence is spaced as it was in the source."""
        mark, place, source = element.opening, element.place[0], self.line.text
        if element.closing or not self._around(mark.start):
            return Edit(place, place, mark.original)
        if source[mark.start - 1 : mark.start + 1] == "  ":
            is_spaced = self.translation[place - 1 : place].isspace()
            return Edit(place, place, mark.original + " " if is_spaced else " " + mark.original)
        # The space that parted two words for the model goes again, if the first is unchanged.
        origin = self.line.origin(mark.start, mark.start + 1)
        same_word = (
            self.translation[max(0, place - 2) : place]
            == source[max(0, mark.start - 2) : mark.start]
        )
        is_added = origin[0] == origin[1] and self.translation[place : place + 1] == " "
        return Edit(place, place + (is_added and same_word), mark.original)
