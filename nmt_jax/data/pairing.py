"""Noticing files that are not translations of each other, line for line."""

import collections
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nmt_jax.errors import UserError

log = logging.getLogger(__name__)

_BLOCK, _FEWEST_LINES, _MOST_BLOCKS, _LONGEST_SHIFT = 100, 30, 20_000, 20
_SHARE_REFUSED = 0.2  # Less than this is the noise that large corpora have.
_ANYWAY = "If the files are right, set data.check_pairing=false."


class Shift(NamedTuple):
    line: int  # About where it begins.
    lines: int  # A source's translation is this many lines further down.
    share: float  # Of the corpus, that is shifted.


def check_lines_match(both: str, lengths: np.ndarray, same: int) -> None:
    """`lengths` is [2, lines]. `same` counts the lines whose two sides are equal."""
    if same == lengths.shape[1] > 1:
        raise UserError(f"{both} have the same text, so one language is missing. {_ANYWAY}")
    shift = find_shift(lengths)
    # Among thousands of blocks, one can look shifted by chance.
    if shift and shift.share > min(0.02, 1.5 * _BLOCK / lengths.shape[1]):
        way = "later" if shift.lines > 0 else "earlier"
        message = (
            f"{both} are out of step from about line {shift.line:,}: in {shift.share:.1%} of the "
            f"lines, the translation seems to come {abs(shift.lines)} line(s) {way}. Look for a "
            "missing or extra line there."
        )
        if shift.share >= _SHARE_REFUSED:
            raise UserError(f"{message} {_ANYWAY}")
        log.warning(message)
    elif lengths.shape[1] >= 2 * _BLOCK and lengths.std(1).min() > 0:
        sample = np.log1p(lengths[:, :: 1 + lengths.shape[1] // 100_000], dtype=np.float32)
        if _correlations(*sample) < 0.2:
            log.warning("The lengths of the lines in %s are unrelated. Do they match?", both)


def find_shift(lengths: np.ndarray) -> Shift | None:
    """A sentence's length follows its translation's, and not that of the next one."""
    total = lengths.shape[1]
    if total < _FEWEST_LINES:
        return None
    size = min(_BLOCK, total)
    starts = np.linspace(0, total - size, min(-(-total // size), _MOST_BLOCKS)).astype(int)
    blocks = starts[:, None] + np.arange(size)

    def side(index: int, lines: np.ndarray) -> np.ndarray:
        return np.log1p(lengths[index].take(lines, mode="clip"), dtype=np.float32)

    suspects = blocks[_correlations(side(0, blocks), side(1, blocks)) < 0.35]
    offsets, sources = np.arange(-_LONGEST_SHIFT, _LONGEST_SHIFT + 1), side(0, suspects)
    fits = np.stack([_correlations(sources, side(1, suspects + offset)) for offset in offsets])
    beyond_chance = max(0.55, 4.5 / math.sqrt(size))
    shifted = np.flatnonzero(fits.max(0, initial=0) > beyond_chance)
    if not len(shifted):
        return None
    # Once a shift is certain, a weaker sign of the same one is enough.
    found = np.unique(fits[:, shifted].argmax(0))
    shifted = np.flatnonzero(fits[found].max(0) > min(beyond_chance, 3.5 / math.sqrt(size)))
    offset, first = offsets[found[fits[found, shifted[0]].argmax()]], suspects[shifted[0], 0]
    near = np.arange(max(0, first - 2 * size), first + size)
    as_given, moved = (side(0, near) - side(1, near + x) for x in (0, offset))
    usual = np.median(moved[-size:])
    begins = near[np.cumsum(abs(as_given - usual) - abs(moved - usual)).argmin()]
    return Shift(int(begins) + 1, int(offset), len(shifted) / len(blocks))


def _correlations(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    x, y = x - x.mean(-1, keepdims=True), y - y.mean(-1, keepdims=True)
    return (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1) + 1e-6)


def check_same_direction(
    train: Sequence[Sequence[str]], valid: Sequence[Sequence[str]], names: Sequence[str]
) -> None:
    """Each side of the validation pairs must not look more like the other side of the corpus."""
    ours, theirs = (
        [_spelling([x[i] for x in rows[:1000]]) for i in (0, 1)] for rows in (valid, train)
    )
    if all(_likeness(ours[i], theirs[1 - i]) > _likeness(ours[i], theirs[i]) + 0.1 for i in (0, 1)):
        if len(names) == 1:
            raise UserError(
                f"{names[0]} has its two languages the other way round from the corpus. Title the "
                f"columns, and give data.source_language or data.columns. {_ANYWAY}"
            )
        raise UserError(
            f"{names[0]} looks like the target language, and {names[1]} like the source. Swap "
            f"data.valid_source and data.valid_target. {_ANYWAY}"
        )


def _spelling(lines: Sequence[str]) -> collections.Counter[str]:
    text = " ".join(line[:200] for line in lines).lower()
    return collections.Counter(text[i : i + 2] for i in range(len(text) - 1))


def _likeness(one: collections.Counter[str], other: collections.Counter[str]) -> float:
    """The overlap of two distributions, from 0 to 1."""
    shared = sum(math.sqrt(count * other[pair]) for pair, count in one.items())
    return shared / math.sqrt(max(1, one.total() * other.total()))
