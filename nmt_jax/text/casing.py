"""ALL CAPS and Title Case, put in the case that the model knows."""

import re

from nmt_jax.text.spelling import Spelling

_LETTERS = re.compile(r"[^\W\d_]+")
_MAJOR_WORD_IN_LOWER_CASE = re.compile(r" [a-zß-ÿа-я]\S{3}")  # Titles may leave `and` so.
_LEAST_TITLE_WORDS = 3


def is_capitals(text: str) -> bool:
    """An acronym among Chinese characters is not enough."""
    return text.isupper() and 1 < sum(map(str.isupper, text)) == sum(map(str.isalpha, text))


def is_title(text: str) -> bool:
    if _MAJOR_WORD_IN_LOWER_CASE.search(text):
        return False
    words = [word for word in text.split() if word[0].isalpha()]
    capitalised = sum(word[0].isupper() for word in words)
    return capitalised >= max(_LEAST_TITLE_WORDS, 0.6 * len(words))


def lowered(text: str) -> str:
    """Of the same length, so that offsets hold."""
    return text.replace("İ", "i").lower()


def ordinary_case(text: str, in_capitals: bool, spelling: Spelling) -> str:
    """Each word in the form that the vocabulary has it in, so that names keep their capital."""
    is_first = True

    def recased(match: re.Match[str]) -> str:
        nonlocal is_first
        word, starts, is_first = match[0], is_first, False
        if not (in_capitals or word.istitle()):
            return word
        lower = lowered(word)
        if not starts and text[match.start() - 1] in "'’":
            return lower
        forms = [word[0] + lower[1:], *[word] * in_capitals]
        return spelling.usual_form(*forms) if starts else spelling.usual_form(lower, *forms)

    return _LETTERS.sub(recased, text)
