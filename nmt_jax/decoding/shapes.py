"""The few shapes of the search that are compiled, and which sentences each one gets."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nmt_jax import hardware
from nmt_jax.decoding.batcher import NARROWEST, power_of_two

_WIDTHS = [base << shift for shift in range(7) for base in (16, 20, 24)] + [2048]
_LONE_WIDTHS, _STEERED_WIDTHS = (16, 32, 64, 128, 256), (64,)
_SHARED_WIDTHS, _SHARED_PACKED_WIDTHS = (20, 32, 64, 128), (64, 128)
_FEWEST_SHARING = 3
_WAVES = 1.25  # A slot gets at least this many times the longest sentence's work.
_GROUPS = 8  # That fill the slots.
_SHORT_SENTENCE, _SHORTEST_SENTENCE = 16, 4  # The tokens of those that packed rows are planned for.
_COST_OF_WIDEST = 1.5  # For each token, as it alone has room for the longest translations.
_ROWS_FOR_WEIGHTS = 12  # Reading the weights costs a step as much as so many of its rows.
_DOUBLING_WIDTH = 1000  # Attention over so wide a packed row would double a token's cost.


class Shape(NamedTuple):
    width: int
    slots: int  # On each device.
    lanes: int  # Queues that a device runs side by side.
    is_widest: bool
    is_packed: bool = False  # Whether sources can share rows, and attention skips their padding.

    @property
    def group_rows(self) -> int:
        """The rows of sources that are encoded and let in together."""
        in_a_row = self.width / _SHORT_SENTENCE if self.is_packed else 1
        return _at_most(self.slots, int(self.slots / _GROUPS / in_a_row))

    @property
    def per_row(self) -> int:
        """The most sentences in a row. A group never waits for more than half of the slots."""
        most = min(self.slots // self.group_rows // 2, self.width // _SHORTEST_SENTENCE)
        return max(1, most) if self.is_packed else 1

    def cost(self, lengths: np.ndarray, beams: int) -> float:
        """Of searching such sentences, in tokens."""
        padded, tokens = len(lengths) * self.width / self.per_row, lengths.sum()
        if not self.is_packed:
            return padded * (_COST_OF_WIDEST if self.is_widest else 1)
        overhead = _ROWS_FOR_WEIGHTS / (self.slots * beams) + self.width / _DOUBLING_WIDTH
        encoders_share = 1 / (1 + 2 * beams)
        return tokens * (1 + overhead) + max(0, padded - tokens) * encoders_share


class Limits(NamedTuple):
    """What the models and the options allow a shape."""

    most_slots: Callable[[int], int]  # For a width.
    beams: int
    can_pack: bool


def sort_into_shapes(
    lengths: np.ndarray, devices: int, weight_bytes: int, limits: Limits
) -> dict[Shape, np.ndarray]:
    """The widest first. In each the longest lead, so that short ones fill the gaps at the end."""
    device, order = hardware.current(), np.argsort(-lengths, kind="stable")

    def shapes_of(widths: list[int]) -> dict[Shape, np.ndarray]:
        shapes = {}
        for width, narrower in itertools.pairwise([*widths, 0]):
            own = order[(narrower < lengths[order]) & (lengths[order] <= width)]
            if len(own):
                slots, lanes = _slots_and_lanes(lengths[own], devices, limits)
                slots = _at_most(slots, limits.most_slots(width))
                shapes[Shape(width, slots, lanes, width == widths[0], limits.can_pack)] = own
        return shapes

    def cost(widths: list[int]) -> float:
        return sum(x.cost(lengths[own], limits.beams) for x, own in shapes_of(widths).items())

    # A larger model pays much more for padding, and a little more for a program.
    least_saving = device.program_tokens * devices * (1e8 / weight_bytes) ** 0.5
    return shapes_of(_widths(int(lengths.max()), cost, device.search_programs, least_saving))


def _slots_and_lanes(lengths: np.ndarray, devices: int, limits: Limits) -> tuple[int, int]:
    """As many as stay busy."""
    device, worth = hardware.current(), lengths.sum() / lengths.max() / _WAVES / devices
    fewest = device.search_slots[len(lengths) > devices]
    lanes = min(max(len(lengths) // (fewest * devices), 1), device.search_lanes)
    most = worth / lanes
    if limits.can_pack:  # More would idle at the end for longer than their products save.
        in_a_lane = len(lengths) / devices / lanes
        most = min(most, (2 * in_a_lane * _ROWS_FOR_WEIGHTS / limits.beams) ** 0.5)
    return max([fewest, *(x for x in device.search_slots if x <= most)]), lanes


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


def _at_most(slots: int, most: int) -> int:
    """It stays a power of two."""
    return min(slots, 1 << max(1, most).bit_length() - 1)


class Menu:
    """A few shapes that take any input, for a server, which must never stop to compile."""

    def __init__(self, longest: int, limits: Limits) -> None:
        widest = power_of_two(max(longest, NARROWEST))

        def shapes(widths: Sequence[int], slots: int, has_room: bool) -> list[Shape]:
            usable = sorted({min(width, widest) for width in [*widths, *[widest] * has_room]})
            return [Shape(x, _at_most(slots, limits.most_slots(x)), 1, has_room) for x in usable]

        slots = hardware.current().served_slots
        self.lone = shapes(_LONE_WIDTHS, 1, has_room=True)
        self.steered = shapes(_STEERED_WIDTHS, max(1, slots // 8), has_room=True)
        widths = _SHARED_PACKED_WIDTHS if limits.can_pack else _SHARED_WIDTHS
        shared = shapes(widths, slots, has_room=False)
        self.shared = [shape._replace(is_packed=limits.can_pack) for shape in shared]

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
