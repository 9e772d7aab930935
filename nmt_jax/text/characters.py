"""Characters that look like nothing, or like a space, and that a model has seldom seen."""

import re

LINE_BREAK = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
# Soft hyphens, marks of direction, zero-width spaces and byte-order marks. The joiners U+200C and
# U+200D are not among them: they change how Persian, Indic scripts and emoji are spelt.
_INVISIBLE = re.compile(
    "[\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff]"
)
_ODD_SPACE = re.compile(r"[^\S ]|[\0-\x1f\x7f]")  # With control characters.


def visible(text: str) -> str:
    return text if text.isprintable() else _INVISIBLE.sub("", text)


def plain_spaces(text: str) -> str:
    return text if text.isprintable() else _ODD_SPACE.sub(" ", text)


def tidy_source(text: str) -> str:
    return text if text.isprintable() else plain_spaces(visible(text))


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))
