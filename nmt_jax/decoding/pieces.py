"""A piece is what the model gets of a line at one time. It is usually a sentence."""

from collections.abc import Sequence
from typing import NamedTuple

from nmt_jax.decoding.queries import Phrase, Query
from nmt_jax.decoding.wanted import Wanted, with_wanted
from nmt_jax.text import casing
from nmt_jax.text.characters import has_letters
from nmt_jax.text.edits import Edit, Edited
from nmt_jax.text.glossary import Glossary
from nmt_jax.text.languages import Direction
from nmt_jax.text.marks import Kind
from nmt_jax.text.masking import CODES, Masked, MaskedLine, spare
from nmt_jax.text.sentences import Span
from nmt_jax.text.spelling import Spelling


class Piece(NamedTuple):
    start: int  # In the line's plain text.
    text: str
    recased: str  # In the case that the model knows.
    wanted: Sequence[Wanted] = ()
    in_capitals: bool = False
    has_words: bool = True  # If not, it is copied.
    has_tag_inside: bool = False
    query: Query | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    def shown(self, all_wanted: bool = False) -> Edited:
        """What the model reads."""
        return with_wanted(self.recased, [x for x in self.wanted if x.is_shown or all_wanted])


def make_piece(
    line: MaskedLine, span: Span, direction: Direction, glossary: Glossary | None, recase: bool
) -> Piece:
    start, text = span[0], line.text[span[0] : span[1]]
    marks = line.masked_in(span) if line.masked else []
    stand_ins = [mark for mark in marks if mark.end > mark.start]
    words = Edited(text, (Edit(x.start, x.end, " ") for x in stand_ins)).text if stand_ins else text
    in_capitals = recase and casing.is_capitals(words)
    is_recased = in_capitals or (recase and casing.is_title(words))
    recased, (source, target) = text, direction.spellings
    if recase and source.is_lower_case:
        recased = casing.lowered(text)
    elif is_recased:
        recased = casing.ordinary_case(text, in_capitals, source)

    wanted = _terms(text, stand_ins, glossary, is_recased, target) if glossary else []
    for mark in stand_ins:
        if not any(term.start <= mark.start < term.end for term in wanted):
            sought = _in_case_of(target, text[mark.start : mark.end])
            own = mark.start, mark.end, sought, mark.original
            wanted.append(Wanted(*own, is_ordered=mark.is_ordered))
    has_tag_inside = any(0 < mark.start == mark.end for mark in marks)
    return Piece(
        start, text, recased, sorted(wanted), in_capitals, has_letters(words), has_tag_inside
    )


def _in_case_of(spelling: Spelling, text: str) -> str:
    return casing.lowered(text) if spelling.is_lower_case else text


def _terms(
    text: str, stand_ins: list[Masked], glossary: Glossary, ignore_case: bool, target: Spelling
) -> list[Wanted]:
    hidden = {x.start: x.original if x.kind == Kind.UNSPELT else "\0" for x in stand_ins}
    wanted, codes = [], spare(CODES[::-1], text)
    for index, (start, end, final) in enumerate(glossary.find(text, ignore_case, hidden)):
        sought = _in_case_of(target, final)
        if is_stand_in := not target.keeps(sought):
            sought = _in_case_of(target, codes[index % len(codes)])
        is_shown = is_stand_in or any(start <= place < end for place in hidden)
        wanted.append(Wanted(start, end, sought, final, True, is_stand_in, is_shown=is_shown))
    return wanted


def steered(piece: Piece, source: list[int], length: int, direction: Direction) -> Query:
    """For a second try. `length` is that of the first, which lacked something."""
    assert piece.query
    target, phrases = direction.spellings[1], []
    for wanted in piece.wanted:
        if target.can_spell(wanted.sought):
            due = round(length * wanted.start / len(piece.text))
            phrases.append(Phrase(target.ids_in_a_sentence(wanted.sought), due, wanted.is_ordered))
    if target.tokenizer.right_to_left:
        phrases = [phrase._replace(due=length - phrase.due) for phrase in phrases[::-1]]
    return piece.query._replace(source=source, phrases=phrases, any_token=True)
