"""Signs that a translation is wrong, from its text and that of its source."""

import itertools
import re
from collections.abc import Iterator

from nmt_jax.text.scripts import HAN, KANA, WORD

_DIGIT = re.compile(r"\d")
_NUMBER = re.compile(r"\d+(?:[.,'’ \xa0\u202f]\d{3}(?!\d))*(?:[.,]\d+(?![.,]?\d))?")
_DATE = re.compile(r"(?<!\d)(\d{1,4})\.(\d\d?)\.(?=\d)")
_DECIMALS = re.compile(r"[.,](\d{1,2}|\d{4,})$")
_LARGEST_SPELT_OUT = 12
_DENSE = re.compile(f"[{HAN}{KANA}\uac00-\ud7af]")
_LETTERS_IN_A_DENSE_CHARACTER = 2.5
_SHORTEST_JUDGED, _LEAST_SHARE = 30, 0.45
_LONGEST_PHRASE, _LONGEST_MEAN_WORD = 12, 12


def _numbers(text: str) -> set[str]:
    """Without what differs between languages: digits' script, grouping and the decimal sign."""
    numbers = set()
    for number in _NUMBER.findall(_DATE.sub(r"\1/\2/", text)):
        whole, decimals, *_ = [*_DECIMALS.split(number), ""]
        digits = ("".join(str(int(x)) for x in part if x.isdecimal()) for part in (whole, decimals))
        numbers.add(f"{next(digits).lstrip('0')}.{next(digits).rstrip('0')}")
    return numbers


def changes_a_number(source: str, translation: str) -> bool:
    """A small whole number may be spelt out, if no other takes its place."""
    if not _DIGIT.search(source):
        return False
    ours, theirs = _numbers(source), _numbers(translation)
    small = {f"{n or ''}." for n in range(_LARGEST_SPELT_OUT + 1)}
    return bool(ours - theirs - (set() if theirs - ours else small))


def _repeats(text: str) -> bool:
    """Whether a word comes three times in a row, or a phrase of three words or more twice."""
    # Where there are spaces, cutting at them is several times faster.
    words = text.split() if text.count(" ") * _LONGEST_MEAN_WORD > len(text) else WORD.findall(text)
    words = [word.strip(".,;:!?") for word in words]
    if len(set(itertools.pairwise(words))) >= len(words) - 1:
        return False
    for size in range(1, _LONGEST_PHRASE + 1):
        run, needed = 0, size * (1 if size >= 3 else 2)
        for word, later in zip(words, words[size:], strict=False):
            run = run + 1 if word == later else 0
            if run >= needed and word.isalpha():
                return True
    return False


def _length(text: str) -> float:
    dense = 0 if text.isascii() else len(_DENSE.findall(text))
    return len(text) + dense * (_LETTERS_IN_A_DENSE_CHARACTER - 1)


def faults(source: str, translation: str) -> Iterator[str]:
    if changes_a_number(source, translation):
        yield "number"
    if _repeats(translation) and not _repeats(source):
        yield "repetition"
    if (length := _length(source)) >= _SHORTEST_JUDGED and _length(
        translation
    ) < _LEAST_SHARE * length:
        yield "short"
