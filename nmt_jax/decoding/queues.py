"""Sorting sentences into queues for the search, of a few shapes and with even shares of work."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nmt_jax import hardware
from nmt_jax.arrays.packing import Rows, pack
from nmt_jax.arrays.sentences import ranges
from nmt_jax.decoding.batcher import NARROWEST, Batch, power_of_two

_WIDTHS = [base << shift for shift in range(7) for base in (16, 20, 24)] + [2048]
_SENTENCES_A_SLOT = 16  # In a queue. More would make progress reports rare.
_COST_OF_WIDEST = 1.5  # For each token, as it alone has room for the longest translations.
_LONE_WIDTHS, _SHARED_WIDTHS, _STEERED_WIDTHS = (16, 32, 64, 128, 256), (20, 32, 64, 128), (64,)
_PACKED_WIDTHS = (64, 128)
_FEWEST_SHARING = 3
_GROUPS = 8
_SHORT_SENTENCE, _SHORTEST_SENTENCE = 16, 4
_FIXED_ROWS = 12  # Reading the weights costs a step as much as so many rows.
_FREE_WIDTH = 1000  # Attention over so wide a row would double a token's cost.
_WAVES = 1.25  # A slot gets at least this many times the longest sentence's work.


class Shape(NamedTuple):
    width: int
    slots: int  # On each device.
    lanes: int  # Queues that a device runs side by side.
    is_widest: bool
    is_packed: bool = False  # Whether sources share rows.

    @property
    def group_rows(self) -> int:
        """Those that are let in together: about an eighth of the slots' sentences."""
        in_a_row = self.width / _SHORT_SENTENCE if self.is_packed else 1
        return _at_most(self.slots, int(self.slots / _GROUPS / in_a_row))

    @property
    def per_row(self) -> int:
        """The most sentences in a row."""
        most = min(self.slots // self.group_rows // 2, self.width // _SHORTEST_SENTENCE)
        return max(1, most) if self.is_packed else 1


class Queue(NamedTuple):
    batch: Batch  # Each device has an equal stretch of its rows, with padding at the end.
    shape: Shape

    @property
    def size(self) -> int:
        """Its places for sentences."""
        return self.batch.size * self.shape.per_row

    @property
    def places(self) -> np.ndarray:
        """Where its sentences are."""
        sizes = np.diff(self.batch.rows.starts)
        return ranges(np.arange(len(sizes)) * self.shape.per_row, sizes)


def sort_into_shapes(
    lengths: np.ndarray,
    devices: int,
    weight_bytes: int,
    most_slots: Callable[[int], int],
    packed_beams: int = 0,
) -> dict[Shape, np.ndarray]:
    """The widest first. In each the longest lead, so that short ones fill the gaps at the end.

    Given a number of beams, sources are packed.
    """
    device, order = hardware.current(), np.argsort(-lengths, kind="stable")

    def shapes_of(widths: list[int]) -> dict[Shape, np.ndarray]:
        shapes = {}
        for width, narrower in itertools.pairwise([*widths, 0]):
            own = order[(narrower < lengths[order]) & (lengths[order] <= width)]
            if not len(own):
                continue
            worth = lengths[own].sum() / lengths[own[0]] / _WAVES / devices  # Slots that stay busy.
            fewest = device.search_slots[len(own) > devices]
            lanes = int(np.clip(len(own) // (fewest * devices), 1, device.search_lanes))
            slots = max([fewest, *(x for x in device.search_slots if x <= worth / lanes)])
            slots = _at_most(slots, most_slots(width))
            shapes[Shape(width, slots, lanes, width == widths[0], packed_beams > 0)] = own
        return shapes

    def cost(widths: list[int]) -> float:
        """In tokens."""
        shapes = shapes_of(widths).items()
        if not packed_beams:
            return sum(len(own) * x.width * _COST_OF_WIDEST**x.is_widest for x, own in shapes)
        return sum(
            lengths[own].sum() * (1 + _FIXED_ROWS / x.slots / packed_beams + x.width / _FREE_WIDTH)
            for x, own in shapes
        )

    # A larger model pays much more for padding, and a little more for a program.
    least_saving = device.program_tokens * devices * (1e8 / weight_bytes) ** 0.5
    return shapes_of(_widths(int(lengths.max()), cost, device.search_programs, least_saving))


def _at_most(slots: int, most: int) -> int:
    """It stays a power of two."""
    return min(slots, 1 << max(1, most).bit_length() - 1)


class Menu:
    """A few shapes that take any input, for a server, which must never stop to compile."""

    def __init__(self, longest: int, most_slots: Callable[[int], int], can_pack: bool) -> None:
        widest = power_of_two(max(longest, NARROWEST))

        def shapes(widths: Sequence[int], slots: int, has_room: bool) -> list[Shape]:
            usable = sorted({min(width, widest) for width in [*widths, *[widest] * has_room]})
            return [Shape(x, _at_most(slots, most_slots(x)), 1, has_room) for x in usable]

        slots = hardware.current().served_slots
        self.lone = shapes(_LONE_WIDTHS, 1, has_room=True)
        self.steered = shapes(_STEERED_WIDTHS, max(1, slots // 8), has_room=True)
        shared = shapes(_PACKED_WIDTHS if can_pack else _SHARED_WIDTHS, slots, has_room=False)
        self.shared = [shape._replace(is_packed=can_pack) for shape in shared]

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


def dealt(
    sentences: np.ndarray, lengths: np.ndarray, shape: Shape, devices: int
) -> Iterator[Queue]:
    """Like cards, so that each queue and each device gets the same mix of lengths.

    With no sentences there is one empty queue, which compiles the shape and computes little.
    """
    rows, length = Rows.one_each(sentences), shape.slots * _SENTENCES_A_SLOT
    if shape.per_row > 1:
        needs = np.stack([lengths, np.ones_like(lengths)])
        # The shortest fill no gaps in other rows: with them last, all slots end at about one time.
        parts = np.split(sentences, [-shape.slots * shape.lanes * devices])
        rows = Rows.concatenate([pack(x, needs, (shape.width, shape.per_row)) for x in parts])
        length //= 2
    order = np.argsort(-lengths[rows.pairs[rows.starts[:-1]]], kind="stable")
    count = max(1, -(-rows.total // (length * devices * shape.lanes)) * shape.lanes)
    for queue in range(count):
        hands = [rows.take(order[queue::count][device::devices]) for device in range(devices)]
        padded = Rows.concatenate([hand.padded(length) for hand in hands])
        yield Queue(Batch(padded, length * devices, shape.width), shape)


def _widths(
    longest: int, cost: Callable[[list[int]], float], most: int, least_saving: float
) -> list[int]:
    """Widest first. Each further one must save enough to pay for its program."""
    widths = [power_of_two(max(longest, NARROWEST))]
    if cost(widths) < least_saving:  # Small inputs, as in a pipe, share a few shapes.
        return widths
    narrower = [width for width in _WIDTHS if width < longest]
    widths = [_WIDTHS[len(narrower)]]
    while narrower and len(widths) < most:
        best = min((sorted({*widths, width}, reverse=True) for width in narrower), key=cost)
        if cost(widths) - cost(best) < least_saving:
            break
        widths = best
    return widths
