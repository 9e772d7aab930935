"""Sorting sentences into queues for the search, of a few shapes and with even shares of work."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nmt_jax import hardware
from nmt_jax.arrays.packing import Rows
from nmt_jax.decoding.batcher import NARROWEST, Batch, power_of_two

_WIDTHS = [base << shift for shift in range(7) for base in (16, 20, 24)] + [2048]
_SENTENCES_A_SLOT = 16  # In a queue. More would make progress reports rare.
_COST_OF_WIDEST = 1.5  # For each token, as it alone has room for the longest translations.
_LONE_WIDTHS, _SHARED_WIDTHS, _STEERED_WIDTHS = (16, 32, 64, 128, 256), (20, 32, 64, 128), (64,)
_FEWEST_SHARING = 3
_WAVES = 1.25  # A slot gets at least this many times the longest sentence's work.


class Shape(NamedTuple):
    width: int
    slots: int  # On each device.
    lanes: int  # Queues that a device runs side by side.
    is_widest: bool


class Queue(NamedTuple):
    batch: Batch  # Each device has an equal stretch of its rows, with padding at the end.
    shape: Shape

    @property
    def rows(self) -> np.ndarray:
        """Where its sentences are."""
        return np.flatnonzero(np.diff(self.batch.rows.starts))


def sort_into_shapes(
    lengths: np.ndarray, devices: int, weight_bytes: int, most_slots: Callable[[int], int]
) -> dict[Shape, np.ndarray]:
    """The widest first. In each the longest lead, so that short ones fill the gaps at the end."""
    device, order = hardware.current(), np.argsort(-lengths, kind="stable")
    # A larger model pays much more for padding, and a little more for a program.
    least_saving = device.program_tokens * devices * (1e8 / weight_bytes) ** 0.5
    widths, shapes = _widths(lengths, device.search_programs, least_saving), {}
    for width, narrower in itertools.pairwise([*widths, 0]):
        own = order[(narrower < lengths[order]) & (lengths[order] <= width)]
        worth = lengths[own].sum() / lengths[own[0]] / _WAVES / devices  # Slots that stay busy.
        fewest = device.search_slots[len(own) > devices]
        lanes = int(np.clip(len(own) // (fewest * devices), 1, device.search_lanes))
        slots = max([fewest, *(x for x in device.search_slots if x <= worth / lanes)])
        slots = _at_most(slots, most_slots(width))
        shapes[Shape(width, slots, lanes, is_widest=width == widths[0])] = own
    return shapes


def _at_most(slots: int, most: int) -> int:
    """It stays a power of two."""
    return min(slots, 1 << max(1, most).bit_length() - 1)


class Menu:
    """A few shapes that take any input, for a server, which must never stop to compile."""

    def __init__(self, longest: int, most_slots: Callable[[int], int]) -> None:
        widest = power_of_two(max(longest, NARROWEST))

        def shapes(widths: Sequence[int], slots: int, has_room: bool) -> list[Shape]:
            usable = sorted({min(width, widest) for width in [*widths, *[widest] * has_room]})
            return [Shape(x, _at_most(slots, most_slots(x)), 1, has_room) for x in usable]

        slots = hardware.current().served_slots
        self.lone = shapes(_LONE_WIDTHS, 1, has_room=True)
        self.steered = shapes(_STEERED_WIDTHS, max(1, slots // 8), has_room=True)
        self.shared = shapes(_SHARED_WIDTHS, slots, has_room=False)

    def share(self, lengths: np.ndarray) -> tuple[dict[Shape, np.ndarray], np.ndarray]:
        """The sentences that fill a shape of many slots, and those that are better off alone."""
        left, shapes, alone = np.argsort(-lengths, kind="stable"), {}, []
        narrower_widths = [0, *(shape.width for shape in self.shared)]
        for shape, narrower in list(zip(self.shared, narrower_widths, strict=False))[::-1]:
            alone.append(left[lengths[left] > shape.width])
            left = left[len(alone[-1]) :]
            own = int((lengths[left] > narrower).sum())
            if own >= min(_FEWEST_SHARING, shape.slots):
                own = max(own, shape.slots * 2)  # Shorter ones fill the gaps.
                own = own if len(left) >= own + shape.slots else len(left)
                shapes[shape], left = left[:own], left[own:]
        return shapes, np.concatenate([*alone, left])

    def with_room(
        self, sentences: np.ndarray, lengths: np.ndarray, is_steered: bool
    ) -> dict[Shape, np.ndarray]:
        """In shapes that no translation outgrows."""
        shapes = self.steered if is_steered else self.lone
        places = np.searchsorted([shape.width for shape in shapes], lengths[sentences])
        return {shapes[place]: sentences[places == place] for place in np.unique(places)}


def dealt(sentences: np.ndarray, shape: Shape, devices: int) -> Iterator[Queue]:
    """Like cards, so that each queue and each device gets the same mix of lengths.

    With no sentences there is one empty queue, which compiles the shape and computes little.
    """
    length = shape.slots * _SENTENCES_A_SLOT
    count = max(1, -(-len(sentences) // (length * devices * shape.lanes)) * shape.lanes)
    for queue in range(count):
        hands = [sentences[queue::count][device::devices] for device in range(devices)]
        sizes = np.concatenate([np.arange(length) < len(hand) for hand in hands])
        rows = Rows.of_sizes(np.concatenate(hands), sizes)
        yield Queue(Batch(rows, length * devices, shape.width), shape)


def _widths(lengths: np.ndarray, most: int, least_saving: float) -> list[int]:
    """Widest first. Each further one must save enough padding to pay for its program."""

    def padded(widths: list[int]) -> float:
        costs = [*widths[:-1], _COST_OF_WIDEST * widths[-1]]
        return np.take(costs, np.searchsorted(widths, lengths)).sum()

    widths = [power_of_two(max(lengths.max(), NARROWEST))]
    if padded(widths) < least_saving:  # Small inputs, as in a pipe, share a few shapes.
        return widths
    narrower = [width for width in _WIDTHS if width < lengths.max()]
    widths = [_WIDTHS[len(narrower)]]
    while narrower and len(widths) < most:
        best = min((sorted({*widths, width}) for width in narrower), key=padded)
        if padded(widths) - padded(best) < least_saving:
            break
        widths = best
    return widths[::-1]
