"""The corpora and validation sets that a config names, each in one direction."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from nmt_jax.config.data import DataConfig
from nmt_jax.errors import UserError

Files = tuple[str, ...]  # One with both languages, or a source and its translations.


@dataclasses.dataclass(frozen=True)
class Part:
    files: Files
    languages: tuple[str, str] = ("", "")
    columns: tuple[str, ...] = ()
    weight: float = 0.0  # 0 for its size.
    is_back_translated: bool = False
    is_reversed: bool = False  # Its files have the target first.
    taught: str = ""  # A file of translations, in place of its own.

    @property
    def name(self) -> str:
        direction = " ({} to {})".format(*self.languages) * (
            self.is_reversed or (len(self.files) == 1 and all(self.languages))
        )
        return " and ".join(self.files[:2]) + direction

    def reversed(self) -> "Part":
        source, target = self.languages
        return dataclasses.replace(
            self, languages=(target, source), is_reversed=not self.is_reversed
        )


def training_parts(config: DataConfig, default: Files = ()) -> list[Part]:
    files = [*zip(config.train_source, config.train_target, strict=True), *zip(config.train)]
    parts = _parts(files or [default], config.languages, "data.", config)
    for name in ("weights", "back_translated"):
        if (count := len(getattr(config, name))) not in (0, len(parts)):
            raise UserError(f"data.{name} has {count} values for {len(parts)} corpora.")
    weights, marks = (
        config.weights or [0] * len(parts),
        config.back_translated or [False] * len(parts),
    )
    parts = [
        dataclasses.replace(part, weight=weight, is_back_translated=mark)
        for part, weight, mark in zip(parts, weights, marks, strict=True)
    ]
    if not config.both_directions:
        return parts
    if any("" in part.languages or len(set(part.languages)) == 1 for part in parts):
        raise UserError(
            "data.both_directions needs a data.source_language, and another data.target_language."
        )
    # What a model wrote is not worth learning to write.
    return parts + [part.reversed() for part in parts if not part.is_back_translated]


def validation_parts(config: DataConfig, default: Files = ()) -> list[Part]:
    sources, targets = config.valid_source, config.valid_target
    files = (
        [(*sources, *targets)] if len(sources) == 1 else list(zip(sources, targets, strict=True))
    )
    if not (files := [*files, *zip(config.valid)] or [default] * bool(default)):
        return []
    typed = config.valid_source_language, config.valid_target_language
    return _parts(files, typed, "data.valid_", config)


def _parts(files: list[Files], typed: Sequence[str], group: str, config: DataConfig) -> list[Part]:
    """One language is for all the files, and one file with many languages is for all of them."""
    sides = [[code.strip() for code in codes.split(",")] for codes in typed]
    count = max(map(len, sides)) if len(files) == len(files[0]) == 1 else len(files)
    for side, codes in zip(("source", "target"), sides, strict=True):
        if len(set(codes)) > 1 and (len(codes) != count or "" in codes):
            raise UserError(
                f"{group}{side}_language has {len(codes)} codes, and there are {count} to name. "
                "Give one for all, or one for each."
            )
    sources, targets = (codes if len(codes) == count else codes[:1] * count for codes in sides)
    rows = zip(files * (count // len(files)), sources, targets, strict=True)
    return [Part(own, (source, target), config.columns) for own, source, target in rows]


def shares(config: DataConfig, sizes: Sequence[int]) -> np.ndarray:
    """Of the pairs that are trained on, for each of `training_parts`."""
    parts, totals = training_parts(config), collections.defaultdict[object, float](float)
    weights = np.array([part.weight or size for part, size in zip(parts, sizes, strict=True)])
    for part, weight in zip(parts, weights, strict=True):
        totals[part.languages] += weight
    power = 1 / config.language_temperature - 1
    weights = weights * [totals[part.languages] ** power for part in parts]
    return weights / weights.sum()
