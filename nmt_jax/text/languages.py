"""A model's languages, and the tags or the prompt that tell it which to translate between."""

import dataclasses
import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

from nmt_jax.errors import UserError
from nmt_jax.text import language_codes
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.spelling import Spelling
from nmt_jax.text.tokenizer import Tokenizer

SIDES = ("source", "target")
TARGET_TAG = ">>{target}<<"


@dataclasses.dataclass(frozen=True)
class Languages:
    """In a template, `{source}` and `{target}` stand for how the languages are spelt."""

    # From codes to spellings. A side with none takes any language, and ignores it.
    source: dict[str, str] = dataclasses.field(default_factory=dict)
    target: dict[str, str] = dataclasses.field(default_factory=dict)
    before: str = ""  # The template of what precedes a source,
    after: str = ""  # of what follows its end,
    start: str = ""  # and of what a translation begins with.
    optional: bool = False  # Whether a line may go without.

    @classmethod
    def tagged_in(cls, tokenizer: Tokenizer, template: str) -> "Languages":
        """Of a model that takes a tag of its vocabulary, such as `>>deu<<`, before each source."""
        pattern = re.compile(template.replace("{target}", r"([a-z]{2,3}(?:[_-]\w+)*)"))
        codes = [tag[1] for tag in map(pattern.fullmatch, tokenizer.pieces) if tag]
        return cls(target={x: x for x in codes}, before=template) if codes else cls()

    @property
    def is_prompt(self) -> bool:
        """Whether the model is told in words. Otherwise a template makes one token."""
        return " " in self.before

    def templates_of(self, side: str) -> list[str]:
        return [x for x in (self.before, self.after, self.start) if f"{{{side}}}" in x]

    def code(self, side: str, typed: str, option_group: str = "") -> str:
        """The model's own code. It is empty if none was typed and there are several."""
        known, option = getattr(self, side), f"{option_group}{side}_language"
        if not typed or not known:
            return next(iter(known)) if len(known) == 1 else typed
        found = language_codes.matches(typed, known)
        if len(found) == 1:
            return found[0]
        listed = language_codes.nearest(typed, found or known)
        fault = "is ambiguous: choose from" if found else "is not one of this model's. Nearest are"
        raise UserError(f"{option}={typed} {fault} {listed}.")

    def learning(self, directions: Collection[tuple[str, str]]) -> "Languages":
        """For a model that is about to learn those. Several targets need a tag each."""
        sources, targets = (
            [x for x in dict.fromkeys(side) if x] for side in zip(*directions, strict=True)
        )
        languages = self._including("source", sources)
        if len(targets) > 1 and not self.templates_of("target"):
            languages = dataclasses.replace(languages, before=TARGET_TAG)
        return languages._including("target", targets)

    def _including(self, side: str, typed: Sequence[str]) -> "Languages":
        known = dict(getattr(self, side))
        if self.before and not (known or self.templates_of(side)):  # It reads any language.
            return self
        found = {code: language_codes.matches(code, known) for code in typed}
        if not (self.before or self.start or all(found.values())):  # It forgets the others.
            known = {code: known[code] for codes in found.values() for code in codes}
        for code in (code for code in typed if not found[code]):
            if not re.fullmatch(r"[A-Za-z]\w*(-\w+)*", code, re.ASCII):
                raise UserError(
                    f"data.{side}_language must be a code like de or zh-Hant, not {code}."
                )
            spelling = language_codes.english_name(code) if self.is_prompt else code
            known[code] = code if spelling in known.values() else spelling
        changed: Any = {side: known}
        return dataclasses.replace(self, **changed)

    def tags(self, side: str) -> list[str]:
        templates = [] if self.is_prompt else self.templates_of(side)
        spellings = getattr(self, side).values()
        return [template.replace(f"{{{side}}}", x) for template in templates for x in spellings]

    @functools.cached_property
    def _header(self) -> re.Pattern[str] | None:
        if self.start or not self.before:
            return None
        pattern = re.escape(self.before)
        for side in SIDES:
            known = "|".join(map(re.escape, getattr(self, side).values()))
            pattern = pattern.replace(rf"\{{{side}\}}", r"\w+" if self.is_prompt else f"({known})")
        return re.compile(rf"\s*{pattern}\s*")

    def header(self, line: str) -> str:
        """The tag or prompt that the user put before this line, if that is all the model needs."""
        found = self._header and self._header.match(line)
        return found[0] if found else ""


class Direction:
    """Text to ids for one pair of languages, with their tags."""

    def __init__(
        self,
        tokenizers: Tokenizers,
        languages: Languages,
        typed: tuple[str, str] = ("", ""),
        option_group: str = "",
    ) -> None:
        self.tokenizers, self.languages = tokenizers, languages
        codes = {s: languages.code(s, x, option_group) for s, x in zip(SIDES, typed, strict=True)}
        for side, other in (SIDES, SIDES[::-1]):  # Between two languages, one tells the other.
            rest = getattr(languages, side).keys() - {codes[other]}
            if codes[other] and not codes[side] and len(rest) == 1:
                codes[side] = rest.pop()
        self.spellings = Spelling(tokenizers.source), Spelling(tokenizers.target)
        self.codes = codes["source"], codes["target"]
        self.source_language = language_codes.language_of(codes["source"])
        lacking = [side for side in SIDES if languages.templates_of(side) and not codes[side]]
        self._complaint = "" if languages.optional else _complaint(languages, lacking, option_group)
        if self._complaint and languages.start:
            raise UserError(self._complaint)

        def ids(template: str, tokenizer: Tokenizer) -> list[int]:
            for side, code in codes.items():
                template = template.replace(f"{{{side}}}", getattr(languages, side).get(code, ""))
            return tokenizer.tag_ids(template) if template and not lacking else []

        self._before = ids(languages.before, tokenizers.source)
        self._after = ids(languages.after, tokenizers.source)
        self.start = ids(languages.start, tokenizers.target)

    def between(self, typed: tuple[str, str]) -> "Direction":
        """Another of the same model's, as a corpus names it."""
        return Direction(self.tokenizers, self.languages, typed, "data.")

    def check(self, line: str) -> None:
        if self._complaint and not self.languages.header(line):
            raise UserError(self._complaint)

    def sources(self, lines: Sequence[str]) -> list[list[int]]:
        encoded = self.tokenizers.source.encode(lines)
        if self.languages.before or self._after:
            for line, ids in zip(lines, encoded, strict=True):
                self.check(line)
                if not self.languages.header(line):
                    ids[:] = self._before + ids + self._after
        return encoded

    def tidy_sources(self, lines: Sequence[str]) -> list[list[int]]:
        return self.sources(list(map(self.tokenizers.source.tidy, lines)))

    def places_of_text(self, text: str, ids: Sequence[list[int]]) -> list[range]:
        """Where a source's and a target's tokens are in reading order, without tags and ends."""
        source, target = self.tokenizers
        end = len(ids[0]) - len(self._after) - 1
        start = max(0, end - len(source.encode([source.tidy(text)])[0]) + 1)
        written = range(len(self.start), len(ids[1]) - (ids[1][-1] == target.special.eos))
        sides = zip((range(start, end), written), self.tokenizers, strict=True)
        return [places[::-1] if tokenizer.right_to_left else places for places, tokenizer in sides]

    def targets(self, lines: Sequence[str]) -> list[list[int]]:
        encoded = self.tokenizers.target.encode(lines)
        return [self.start + ids for ids in encoded] if self.start else encoded

    def pairs(self, rows: Sequence[Sequence[str]]) -> tuple[list[list[int]], list[list[int]]]:
        """The ids of the sources, and those of the targets."""
        return self.sources([row[0] for row in rows]), self.targets([row[1] for row in rows])


def _complaint(languages: Languages, sides: list[str], option_group: str) -> str:
    if not sides:
        return ""
    options = " and ".join(f"{option_group}{side}_language" for side in sides)
    listed = language_codes.nearest("en", getattr(languages, sides[-1]))
    return f"This model has several languages, so give {options}. It has {listed}."
