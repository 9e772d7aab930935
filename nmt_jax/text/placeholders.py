"""Finding addresses, placeholders and emoji."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from nmt_jax.text.marks import Kind, Mark

_IN_URL = r"""[^\s<>"“”„«»()\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uffef]"""
_PRINTF = r"[-+#0']*(?:\d+|\*(?:\d+\$)?)?(?:\.(?:\d+|\*(?:\d+\$)?)?)?"
_CONVERSION = r"(?:(?:hh|ll|[hlLqzjt])?[diouxXeEfFgGaAcsp]|q[+#]?[A-Z]|<PRI\w+>|[A-Za-z@])"
_CHOICE = r"\{\s*\w+\s*,\s*(?:plural|select|selectordinal)\s*,[^{}]*+\{"
_PATTERN = rf"""
    (?P<url> (?<![A-Za-z0-9])(?:[A-Za-z][A-Za-z0-9+]{{1,15}}://|www\.|mailto:)
        (?:{_IN_URL}|\({_IN_URL}*+\))+(?<![.,;:!?'’\]]) )
    | (?P<address> (?<![A-Za-z0-9._+-])[A-Za-z0-9._+-]++@[A-Za-z0-9-]++(?:\.[A-Za-z0-9-]++)+ )
    | (?P<statement> \{{%[^{{}}]{{0,500}}?%\}} | \{{\#[^{{}}]{{0,500}}?\#\}} | \{{\\[^{{}}]*+\}} )
    | (?P<choice> {_CHOICE} )
    | (?P<braces> [$%\#]?\{{(?:[^{{}}]|\{{(?:[^{{}}]|\{{[^{{}}]*+\}})*+\}})*+\}} )
    | (?P<percent> %% )
    | (?P<variable> %[A-Z_]{{2}}[A-Z0-9_]*+% | \$[A-Za-z_][A-Za-z0-9_]*+ | \$\([\w.-]++\) )
    | (?P<named> %(?:\([^()]*+\)|\d+\$){_PRINTF}{_CONVERSION} )
    | (?P<printf> (?!(?<=\d)%[A-Za-z]{{2}})%{_PRINTF}{_CONVERSION} )
    | (?P<numbered> (?<!\d)%\d++ )
    | (?P<emoji> (?=[^\0-\xff\u2122])(?=\p{{Extended_Pictographic}}|\p{{Regional_Indicator}})\X
        | [\d\#*]\ufe0f?\u20e3 )
"""
# Inside an ICU choice: the next branch, the end, or the number that is chosen by.
_IN_CHOICE = r"| (?P<branch> \}\s*[\w=]+\s*\{ ) | (?P<last> \}\s*\} ) | (?P<count> \# )"
_FIELD = re.compile(r"[$%#]?\{(?:\{.*\}|\s*[\w.\[\]-]*\s*(?:[!:,%#/].*)?)\}", re.DOTALL)
_NEXT_FIELD = re.compile(r"\{(?:[!:].*)?\}")
_NUMERIC = re.compile(r"%.*[diufgGeE]|\{.*(?::[^{]*[dfn%]|,\s*number.*)\}")
# The signs of a placeholder. If the model wrote one, a program would read it as syntax.
SYNTAX = "%{}$"


@functools.cache
def _pattern(in_choice: bool) -> Any:
    import regex  # It knows Unicode's emoji, but is slow to import, and plain text never needs it.

    return regex.compile(_PATTERN + _IN_CHOICE * in_choice, regex.VERBOSE)


def find_placeholders(line: str, spans: Iterable[tuple[int, int]]) -> Iterator[Mark]:
    """Those in these spans of the line, in order. An ICU choice's branches are left as text."""
    open_choices = 0
    for start, end in spans:
        while match := _pattern(open_choices > 0).search(line, start, end):
            start, name, text = match.end(), match.lastgroup, match[0]
            open_choices += (name == "choice") - (name == "last")
            if name == "braces" and not _FIELD.fullmatch(text):  # Prose, or JSON.
                start = match.start() + 1
            elif name in ("choice", "branch", "last"):
                yield Mark(match.start(), match.end(), Kind.BREAK)
            elif name in ("statement", "emoji", "percent"):
                yield Mark(match.start(), match.end(), Kind.POINT)
            else:
                kind = Kind.NUMBER if name == "count" or _NUMERIC.fullmatch(text) else Kind.WORD
                is_ordered = name == "printf" or bool(_NEXT_FIELD.fullmatch(text))
                yield Mark(match.start(), match.end(), kind, is_ordered)
