"""The first pass over a corpus: checking it, counting it, and drawing samples and validation."""

import array
import collections
import dataclasses
import functools
import heapq
import os
import random
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nmt_jax.data import pairing
from nmt_jax.data.corpus import Corpus, Row
from nmt_jax.data.parts import Part
from nmt_jax.errors import UserError
from nmt_jax.text.lines import is_blank
from nmt_jax.text.subwords import LONGEST_TRAINING_TEXT

SAMPLE_PAIRS, _LEAST_FOR_EACH_PART = 200_000, 5000
MOST_HELD_OUT_PAIRS = 1000


class ValidationSet(NamedTuple):
    name: str
    languages: tuple[str, str]
    rows: list[Row]
    chooses: bool  # The mean BLEU of those that do chooses the best model.

    def reversed(self) -> "ValidationSet":
        source, target = self.languages
        return self._replace(languages=(target, source), rows=[(x[1], x[0]) for x in self.rows])


class _Drawn(NamedTuple):
    pairs: int  # With text on both sides.
    usable: int  # Those that are short enough to be drawn.
    sample: list[tuple[float, Row]]  # In the order of their random keys.


@dataclasses.dataclass(frozen=True)
class Survey:
    """The pass is made when something is first asked for."""

    corpus: Corpus
    check_pairing: bool = False
    holds_out: bool = True  # If the corpus has no validation set.

    @property
    def pairs(self) -> int:
        return sum(drawn.pairs for drawn in self._drawn)

    @functools.cached_property
    def samples(self) -> list[list[Row]]:
        """For each part, in random order, and without what is held out."""
        held_out = {key for own in self._held_out.values() for key, _ in own}
        return [[row for key, row in x.sample if key not in held_out] for x in self._drawn]

    @property
    def sample(self) -> list[Row]:
        """Of all the files, in their own direction."""
        own = zip(self.corpus.train, self.samples, strict=True)
        return [row for part, rows in own if not part.is_reversed for row in rows]

    @functools.cached_property
    def validation(self) -> list[ValidationSet]:
        sets = [
            ValidationSet(
                os.path.basename(part.files[0]), part.languages, self._valid_rows(part), not n
            )
            for n, part in enumerate(self.corpus.valid)
        ] or [
            ValidationSet("held-out", languages, [row for _, row in own], not n)
            for n, (languages, own) in enumerate(self._held_out.items())
        ]
        reversed_parts = {part.languages for part in self.corpus.train if part.is_reversed}
        given = {x.languages for x in sets}
        sets += [x.reversed() for x in sets if x.languages[::-1] in reversed_parts - given]
        return _named_apart(sets)

    def _valid_rows(self, part: Part) -> list[Row]:
        rows = list(self._checked(part, self.corpus.rows(part, keep_long=False)))
        if all(is_blank(row[0]) or is_blank(row[1]) for row in rows):
            raise UserError(f"{part.name}: there is no pair with text.")
        own = zip(self.corpus.train, self._drawn, strict=True)
        alike = [x.sample for other, x in own if other.languages == part.languages]
        if self.check_pairing and alike:
            pairing.check_same_direction([row for _, row in alike[0][:1000]], rows, part.files)
        return rows

    @functools.cached_property
    def _drawn(self) -> list[_Drawn]:
        # The run's seed plays no part, so that runs with different seeds can form an ensemble.
        draw, parts, drawn = random.Random(0).random, self.corpus.train, dict[Part, _Drawn]()
        most = max(_LEAST_FOR_EACH_PART, SAMPLE_PAIRS // sum(not x.is_reversed for x in parts))
        results = []
        for part in parts:
            if part.is_reversed:
                own = drawn[part.reversed()]
                results.append(own._replace(sample=[(k, row[::-1]) for k, row in own.sample]))
            else:
                results.append(drawn.setdefault(part, self._draw(part, most, draw)))
        if sum(x.usable for x in drawn.values()) < 2:
            raise UserError(
                f"{parts[0].name}: there are fewer than two pairs with text on both sides and at "
                f"most {LONGEST_TRAINING_TEXT} characters. Put one sentence on each line."
            )
        return results

    def _draw(self, part: Part, most: int, draw: Callable[[], float]) -> _Drawn:
        pairs = usable = 0

        def keyed() -> Iterator[tuple[float, Row]]:
            nonlocal pairs, usable
            for row in self._checked(part, self.corpus.rows(part)):
                if not (is_blank(row[0]) or is_blank(row[1])):
                    pairs += 1
                    if len(row[0]) <= LONGEST_TRAINING_TEXT >= len(row[1]):
                        usable += 1
                        yield draw(), row

        sample = heapq.nsmallest(most, keyed())
        return _Drawn(pairs, usable, sample)

    @functools.cached_property
    def _held_out(self) -> dict[tuple[str, str], list[tuple[float, Row]]]:
        """For each direction that has pairs which people translated."""
        if self.corpus.valid or not self.holds_out:
            return {}
        groups, held_out = collections.defaultdict(list), {}
        for part, drawn in zip(self.corpus.train, self._drawn, strict=True):
            if not (part.is_reversed or part.is_back_translated):
                groups[part.languages].append((part, drawn))
        if not groups:
            raise UserError("Every corpus is back-translated, so give data.valid for validation.")
        for languages, group in groups.items():
            sample = list(heapq.merge(*(drawn.sample for _, drawn in group)))
            count = max(1, min(MOST_HELD_OUT_PAIRS, sum(x.usable for _, x in group) // 20))
            held_out[languages], few = sample[:count], {row[0] for _, row in sample[:count]}
            if all(row[0] in few for _, row in sample[count:]):
                raise UserError(
                    f"{group[0][0].name} repeat only {len(few)} different source(s), so nothing is "
                    "left once some are held out for validation. Add pairs, or give data.valid."
                )
        return held_out

    def _checked(self, part: Part, rows: Iterable[Row]) -> Iterator[Row]:
        """Passes the rows on, and at their end checks that they belong together."""
        lengths, same = array.array("I"), 0
        for row in rows:
            source, target = row[0], row[1]
            lengths.append(len(source))
            lengths.append(len(target))
            same += source == target
            yield row
        if self.check_pairing and lengths:
            both = part.name if len(part.files) > 1 else f"The two sides of {part.name}"
            pairing.check_lines_match(both, np.asarray(lengths).reshape(-1, 2).T, same)


def _named_apart(sets: list[ValidationSet]) -> list[ValidationSet]:
    if len({x.languages for x in sets}) > 1:
        sets = [x._replace(name=f"{x.name}.{'-'.join(x.languages)}") for x in sets]
    counts = collections.Counter(x.name for x in sets)
    return [
        x._replace(name=f"{x.name}.{n}") if counts[x.name] > 1 else x for n, x in enumerate(sets, 1)
    ]
