"""Matching a language as people type it, such as `de`, `de-DE` or `German`, to a model's code."""

import difflib
import functools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

_MOST_LISTED = 8
_NAMED_IN_THEIR_OWN = ("ar", "de", "es", "fr", "it", "ja", "ko", "nl", "pl", "pt", "ru", "tr")


class Plain(NamedTuple):
    language: str  # The shortest code, such as `zh` for `zho` and `cmn`.
    script: str  # Empty if the code does not say.


@functools.cache
def _tables() -> tuple[Any, Any, dict[str, str]]:
    """Unicode's aliases, likely scripts and English names. Most commands never need them."""
    from babel.core import Locale, get_global

    return (
        get_global("language_aliases"),
        get_global("likely_subtags"),
        dict(Locale("en").languages),
    )


@functools.cache
def _codes_by_name() -> dict[str, str]:
    """In English, in Chinese, and in some languages' own words."""
    from babel.core import Locale

    names = {name: code for code, name in Locale("zh").languages.items()}
    names |= {name.removesuffix("语") + "文": code for name, code in names.items()}
    names |= {name.lower(): code for code, name in _tables()[2].items()}
    return names | {Locale(code).languages[code].lower(): code for code in _NAMED_IN_THEIR_OWN}


@functools.lru_cache(4096)
def plain(code: str) -> Plain:
    aliases, likely, _ = _tables()
    language, *parts = re.split("[-_]", code.strip(" <>_").removeprefix("2").lower())
    if len(language) > 3 or not language.isascii():
        language = _codes_by_name().get(language, language)
    language = aliases.get(language, language).partition("_")[0]
    for part in parts:
        if len(part) == 4:
            return Plain(language, part.title())
        if len(part) == 2 and part != "xx":  # mBART's region of a language with none.
            usual = likely.get(f"{language}_{part.upper()}") or likely.get(language)
            return Plain(language, usual.split("_")[1] if usual else "")
    return Plain(language, "")


def language_of(code: str) -> str:
    return code if re.fullmatch("([a-z]{2})?", code) else plain(code).language


def is_known(code: str) -> bool:
    """Whether it is a language's code or name. Three letters are too often a word, as is `id`."""
    is_code = re.fullmatch(r"(?![A-Za-z]{3}$)[^\W\d_]{2,}|[A-Za-z]{2,3}(?:[-_]\w{2,4})+", code)
    return (
        bool(is_code) and code.lower() not in ("id", "no") and plain(code).language in _tables()[2]
    )


def english_name(code: str) -> str:
    return _tables()[2].get(plain(code).language, code)


def matches(typed: str, codes: Collection[str]) -> list[str]:
    """The codes that it could mean. More than one means that it is ambiguous."""
    spelling = typed.strip().lower().replace("-", "_")
    if same := [code for code in codes if code.lower().replace("-", "_") == spelling]:
        return same
    language, script = plain(typed)
    alike = [code for code in codes if plain(code).language == language]
    usual = _tables()[1].get(language, "_").split("_")[1]
    if script:
        alike = [code for code in alike if (plain(code).script or usual or script) == script]
    # MADLAD-400 has `de` beside `de_CH`, and means the standard language by it.
    return [code for code in alike if code.isalpha()] or alike


def nearest(typed: str, codes: Collection[str]) -> str:
    """A list for a message: all the codes if they are few, or else those most like `typed`."""

    def likeness(code: str) -> float:
        spellings = code, plain(code).language, english_name(code)
        ratios = (difflib.SequenceMatcher(a=typed.lower(), b=x.lower()).ratio() for x in spellings)
        return max(ratios) + (plain(code).language == plain(typed).language)

    listed = sorted(codes, key=likeness, reverse=True)[:_MOST_LISTED]
    rest = f" and {len(codes) - len(listed)} more" if len(codes) > len(listed) else ""
    return ", ".join(f"{code} ({english_name(code)})" for code in listed) + rest
