"""What a model's vocabulary says about its training text: its scripts, case and entities."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator

from nmt_jax.text.scripts import WORD, is_unspaced
from nmt_jax.text.subwords import SentencePieces
from nmt_jax.text.tokenizer import Tokenizer

_LEAST_PIECES_WITH_CAPITALS = 3  # A lower-cased corpus can have a stray one.
_CLAUSE = re.compile(r"[^.!?]+|.")


def _script(character: str) -> str:
    return unicodedata.name(character, "?").partition(" ")[0].partition("-")[0]


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._known, self._lacking = set[str](), set[str]()

    @functools.cached_property
    def _text_pieces(self) -> list[str]:
        special = self.tokenizer.special
        skipped = {special.unk, special.bos, special.eos}
        pieces = enumerate(self.tokenizer.pieces)
        return [x for id, x in pieces if id not in skipped and not x.startswith("<")]

    @functools.cached_property
    def is_lower_case(self) -> bool:
        """Whether it has learned words in a cased script, and none with a capital."""
        capitals = (x for x in self._text_pieces if x != x.lower())
        has_few = not any(itertools.islice(capitals, _LEAST_PIECES_WITH_CAPITALS - 1, None))
        return has_few and any(map(str.islower, self._text_pieces))

    @functools.cached_property
    def has_entities(self) -> bool:
        """As text has that Moses tokenised."""
        names = {x.strip("▁&;") for x in self._text_pieces if "apos" in x or "quot" in x}
        return not names.isdisjoint(["apos", "quot"]) and '"' not in self._characters

    @functools.cached_property
    def _characters(self) -> set[str]:
        return set("".join(self._text_pieces))

    @functools.cached_property
    def _scripts(self) -> set[str]:
        return {_script(x) for x in self._characters if x.isalpha()} | {"LATIN"}

    def can_spell(self, text: str) -> bool:
        return self.tokenizer.special.unk not in self.tokenizer.encode([text])[0]

    def keeps(self, text: str) -> bool:
        """Whether the model can write it, letter for letter."""
        (ids,) = self.tokenizer.encode([text])
        is_same = self.tokenizer.decode(ids) == text and not self.lacking(text)
        return is_same and self.tokenizer.special.unk not in ids

    def ids_in_a_sentence(self, word: str) -> list[int]:
        """A Chinese word has no space before it."""
        lead = "0" * (is_unspaced(word[0]) and not self.tokenizer.right_to_left)
        before, whole = (ids[:-1] for ids in self.tokenizer.encode([lead, lead + word]))
        if whole[: len(before)] == before and len(whole) > len(before):
            return whole[len(before) :]
        return self.tokenizer.encode([word])[0][:-1]

    def _lacks(self, character: str) -> bool:
        if character.isspace() or not character.isprintable():
            return False
        tokenizer = self.tokenizer
        if isinstance(tokenizer, SentencePieces) and not tokenizer.byte_values:
            shown = tokenizer.tidy(character)
            return not self.can_spell(shown.lower() if self.is_lower_case else shown)
        # Bytes or an unknown word can stand for anything, but not for what the model never saw.
        if character.isalpha():
            return _script(character) not in self._scripts and character not in self._characters
        return unicodedata.category(character) == "So" and character not in self._characters

    def lacking(self, text: str) -> set[str]:
        """The characters that the model can neither read nor write."""
        if self._known.issuperset(text):
            return set()
        characters = set(text)
        for character in characters - self._known - self._lacking:
            (self._lacking if self._lacks(character) else self._known).add(character)
        return characters & self._lacking

    def may_lack(self, text: str) -> bool:
        return bool(self.lacking(text)) or (self.is_lower_case and not text.islower())

    def _unspelt_words(self, text: str, start: int, end: int) -> Iterator[re.Match[str]]:
        if not self.may_lack(text[start:end]):
            return
        lacking = self.lacking(text[start:end])
        for clause in _CLAUSE.finditer(text, start, end):
            keeps_acronyms = self.is_lower_case and not clause[0].isupper()
            for word in WORD.finditer(text, *clause.span()):
                is_acronym = keeps_acronyms and word[0].isupper() and len(word[0]) > 1
                if is_acronym or not lacking.isdisjoint(word[0]):
                    yield word

    def unspelt_spans(self, text: str, start: int, end: int) -> list[tuple[int, int]]:
        """The runs of words in `text[start:end]` that the model would garble."""
        spans: list[tuple[int, int]] = []
        for word in self._unspelt_words(text, start, end):
            goes_on = spans and not text[spans[-1][1] : word.start()].strip(" ")
            spans.append((spans.pop()[0] if goes_on else word.start(), word.end()))
        return spans

    def usual_form(self, *forms: str) -> str:
        """The form in the fewest and commonest tokens, which have the lowest ids."""
        unk = self.tokenizer.special.unk
        costs = [(unk in ids, len(ids), sum(ids)) for ids in self.tokenizer.encode(forms)]
        return forms[costs.index(min(costs))]
