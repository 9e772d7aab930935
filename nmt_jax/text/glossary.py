"""A glossary, and finding its terms in a sentence."""

import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from nmt_jax.errors import UserError
from nmt_jax.text.casing import lowered
from nmt_jax.text.characters import tidy_source
from nmt_jax.text.scripts import WORD

MOST_TERM_CHARACTERS = 200


class Term(NamedTuple):
    start: int
    end: int
    translation: str


def clean_term(term: Any) -> str:
    if not isinstance(term, str) or not (text := " ".join(tidy_source(term).split())):
        raise UserError(f"a glossary's terms must be text, not {term!r}.")
    if len(text) > MOST_TERM_CHARACTERS:
        raise UserError(f"a term can have at most {MOST_TERM_CHARACTERS} characters.")
    return unicodedata.normalize("NFC", text)


def _key(words: list[str]) -> str:
    """White space between words, and the shape of an apostrophe, make no difference."""
    return unicodedata.normalize("NFC", " ".join(words).replace("’", "'"))


class Glossary:
    def __init__(self, terms: Mapping[str, str]) -> None:
        """The terms have been through `clean_term`."""
        self._exact = {_key(WORD.findall(source)): target for source, target in terms.items()}
        self._any_case = {lowered(key): target for key, target in reversed(self._exact.items())}
        self._most_words: dict[str, int] = {}  # Of the terms that begin with each word.
        for key in self._any_case:
            first = key.partition(" ")[0]
            self._most_words[first] = max(key.count(" ") + 1, self._most_words.get(first, 0))

    def find(self, text: str, ignore_case: bool, hidden: Mapping[int, str]) -> list[Term]:
        """In order. Of two that overlap, the longer counts.

        A term in lower case matches any case. One with capitals does only if `ignore_case`.
        `hidden` has what the stand-in at each of its offsets is to be matched as.
        """
        matches = list(WORD.finditer(text))
        words, found = [hidden.get(match.start(), match[0]) for match in matches], []
        for first, word in enumerate(words):
            head = lowered(_key([word])).partition(" ")[0]
            most = min(self._most_words.get(head, 0), len(words) - first)
            for last in range(first, first + most):
                if translation := self._translation(words[first : last + 1], ignore_case):
                    found.append(Term(matches[first].start(), matches[last].end(), translation))
        taken, kept = bytearray(len(text)), []
        for term in sorted(found, key=lambda term: term.start - term.end):
            if not any(taken[term.start : term.end]):
                taken[term.start : term.end] = b"\1" * (term.end - term.start)
                kept.append(term)
        return sorted(kept)

    def _translation(self, words: list[str], ignore_case: bool) -> str | None:
        key = _key(words)
        loosely = self._any_case if ignore_case else self._exact
        return self._exact.get(key) or loosely.get(lowered(key))
