"""Which of a file's columns are the source and the target."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from nmt_jax.errors import UserError
from nmt_jax.text import language_codes

_TITLES = (
    {"source", "src", "input", "term", "original", "msgid", "原文", "源语言", "术语"},
    {"target", "tgt", "trg", "output", "translation", "msgstr", "译文", "目标语言", "翻译"},
)
_FILLERS = re.compile(r"(?i)(?<![a-z])(?:text|sentences?|segments?|strings?|(?<=.)terms?)(?![a-z])")
_MOST_LISTED = 12


class Sought(NamedTuple):
    languages: Sequence[str] = ("", "")
    columns: Sequence[str] = ()  # Names, or numbers from 1. They come before the languages.


@functools.lru_cache(4096)
def _meanings(title: str) -> list[str]:
    """`Source text (en-US)` has `Source` and `en-US`. A sentence has none."""
    if len(title) > 60:
        return []
    whole = _FILLERS.sub("", title).strip(" _-.:")
    parts = [x.strip() for x in re.split(r"[()（）\[\]:_ ]", whole) if x.strip()]
    is_title = [x.lower() in _TITLES[0] | _TITLES[1] or language_codes.is_known(x) for x in parts]
    if language_codes.is_known(whole):
        return [whole]
    return parts if len(parts) == 2 and all(is_title) and _role(parts) is not None else [whole]


def _role(meanings: Sequence[str]) -> int | None:
    return next(
        (n for n, titles in enumerate(_TITLES) for x in meanings if x.lower() in titles), None
    )


def _language(title: str) -> str:
    return next(filter(language_codes.is_known, _meanings(title)), "")


def is_header(cells: Sequence[str], sought: Sought) -> bool:
    if named := [x.casefold() for x in sought.columns if not x.isdecimal()]:
        return {cell.casefold() for cell in cells}.issuperset(named)
    typed = {code.casefold() for code in sought.languages if code}
    titles = [
        x for x in cells if x.casefold() in typed or _language(x) or _role(_meanings(x)) is not None
    ]
    # `Chinese` beside `中文` is a translation.
    return len({language_codes.plain(x) if x.isalpha() and _language(x) else x for x in titles}) > 1


def choose(titles: Sequence[str], sought: Sought) -> tuple[int, int] | None:
    """None if the titles leave it open, or name other languages."""
    if sought.columns:
        sides = [_named(titles, name) for name in sought.columns]
    else:
        sides = [_of_side(titles, side, code) for side, code in enumerate(sought.languages)]
        # What is left is the other side, unless it is in a language that was not asked for.
        with_language = [n for n, title in enumerate(titles) if _language(title)]
        rest = with_language if len(with_language) == 2 else [n for n, x in enumerate(titles) if x]
        for side, code in enumerate(sought.languages):
            if not sides[side] and len(rest) == 2:
                free = [n for n in rest if n not in sides[1 - side]]
                fitting = [n for n in free if not (code and n in with_language)]
                sides[side] = fitting[:1] if len(free) == 1 or fitting == free else []
    source, target = sides
    return (source[0], target[0]) if len(source) == len(target) == 1 and source != target else None


def _named(titles: Sequence[str], name: str) -> list[int]:
    found = [n for n, title in enumerate(titles) if title.casefold() == name.strip().casefold()]
    return found or [n for n in range(len(titles)) if str(n + 1) == name.strip()]


def _of_side(titles: Sequence[str], side: int, code: str) -> list[int]:
    if code:
        # `eng` is a code when it is asked for, though `dog` is none.
        codes = [
            _language(x) or (x if re.fullmatch("[A-Za-z]{2,3}", x) or x == code else "")
            for x in titles
        ]
        found = language_codes.matches(code, list(filter(None, codes)))
        if columns := [n for n, own in enumerate(codes) if own in found]:
            return columns
    return [
        n
        for n, title in enumerate(titles)
        if _role(_meanings(title)) == side and not (code and _language(title))
    ]


def no_choice(path: object, titles: Sequence[str], sought: Sought) -> UserError:
    titles = [title[:40] for title in titles if title]
    listed = ", ".join(titles[:_MOST_LISTED]) + ", ..." * (len(titles) > _MOST_LISTED)
    names = " and ".join(sought.columns or filter(None, sought.languages))
    fault = f", which do not tell where to find {names}" if names else ""
    return UserError(
        f"{path} has the columns {listed}{fault}. Keep two, or title two of them `source` and "
        "`target`. For a corpus, you can also give its languages, or its `columns`."
    )
