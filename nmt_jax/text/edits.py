"""Changing a text, and keeping track of where its spans go."""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from nmt_jax.text.sentences import Span


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Edited:
    """The edits are in order. One that starts inside the last starts at its end instead."""

    def __init__(self, text: str, edits: Iterable[Edit]) -> None:
        parts, done, length = [], 0, 0
        # Each edit's span in the old text and in the new, after an empty one at the start.
        self._before, self.spans = [(0, 0)], [(0, 0)]
        for edit in edits:
            start = max(edit.start, done)
            parts += [text[done:start], edit.text]
            length, done = length + start - done + len(edit.text), max(edit.end, start)
            self._before.append((start, done))
            self.spans.append((length - len(edit.text), length))
        self.text = "".join(parts) + text[done:]

    def moved(self, start: int, end: int) -> Span:
        """A span that begins or ends inside an edit takes in all of it."""
        return _moved(start, end, self._before, self.spans)

    def moved_back(self, start: int, end: int) -> Span:
        return _moved(start, end, self.spans, self._before)


def _moved(start: int, end: int, old: list[Span], new: list[Span]) -> Span:
    first = bisect.bisect_left(old, (start + 1, 0)) - 1
    last = max(0, bisect.bisect_left(old, (end, 0)) - 1)
    return (
        new[first][0] if start < old[first][1] else new[first][1] + start - old[first][1],
        new[last][1] + max(0, end - old[last][1]),
    )
