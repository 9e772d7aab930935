"""Finding the sentences of a text, as ranges of its characters."""

import itertools
import re
from collections.abc import Iterable, Iterator

import sentencex

from nmt_jax.text.characters import plain_spaces
from nmt_jax.text.scripts import is_unspaced

Span = tuple[int, int]

# The library's time grows with the square of a text, so it is shown a block at a time.
_BLOCK, _LOOKAHEAD = 2000, 100
# Most lines have no mark that could end a sentence before their own end.
_INNER_STOP = re.compile(r"[^\w\s,'-].*\w")
# What would keep it from cutting, and what it is shown instead. A sentence that is not cut off is
# one that the model drops.
_DISGUISES = [
    # It keeps whole a quotation, and a bracket that is long or is a sentence itself.
    (re.compile(r"""["“”„«»‹›‘「」『』]|(?<!\w)['’]|['’](?!\w)"""), " "),
    (re.compile(r"[(（](?![^)）]{0,60}[)）])|(?:^|(?<=[.!?] )|(?<=。))[(（]"), " "),
    # It takes these words for abbreviations, and a digit for the sign of one.
    (re.compile(r"\b(?:me|art|ill|no|fed|OK|May)(?= ?\.\s+\D)"), "w"),
    (re.compile(r"(?<=[。！？])\d"), "W"),
    # In tokenised text it cuts only at a full stop.
    (re.compile(r"(?<= )[!?](?= )"), "."),
]
_CLOSERS = re.compile(r"""(?:["”“»«’'」』》)）\]]|\s(?:[»)]|&quot;|")(?=\s|$))*""")
_DIGIT_AFTER_STOP = re.compile(r"(?<=\. )\d")  # Some languages' rules never cut before one.
_LONGEST_ABBREVIATION = 4
# Abbreviations and ordinals differ by language, which a few common words give away.
_COMMON_WORDS = {
    "en": "the and is of to was that with for",
    "de": "der die das und ist nicht ein eine im am den dem mit von zu",
    "es": "el los las y del una por con para es",
    "fr": "le les des et est une du dans pour au",
    "it": "il di che è della gli per non una",
    "pt": "os do da não uma em com é ao",
    "nl": "het een van en niet op voor zijn",
    "ru": "и в не на что с по",
}
# Captions and headings often lack their full stop. In English, an article or a numeral with a
# capital then shows where the next sentence begins, unless it is a label, as in `vitamin A`.
_RUN_ON = re.compile(
    r" (?=(?:An?|The|Two|Three|Four|Five|Several) (?!(?:and|or|to|is|in) )[a-z]{2})"
)
_NO_LAST_WORD = re.compile(
    "the|a|an|of|from|to|as|is|are|was|and|or|but|called|named|"
    "vitamin|hepatitis|influenza|type|plan|class|grade|group|option|letter|point|section"
)
_WEAK_BREAKS = [re.compile(r"[,;:،]\s+|[，；：、]"), re.compile(r"\s+")]


def sentence_spans(text: str, language: str = "") -> list[Span]:
    """The sentences in order, without the white space around them. LF always ends one."""
    cuts = [0]
    for line in text.split("\n"):
        start = cuts[-1]
        cuts += [start + cut for cut in _cuts(plain_spaces(line), language)]
        cuts.append(start + len(line) + 1)
    return _trimmed(text, itertools.pairwise(cuts))


def halves(text: str, kept_whole: Iterable[Span] = ()) -> list[Span]:
    """Parts a sentence that is too long, at the best break near its middle."""
    end, quarter = len(text), len(text) // 4
    middle = cut = end // 2
    for pattern in _WEAK_BREAKS:
        if ends := [x.end() for x in pattern.finditer(text, quarter, end - quarter - 1)]:
            cut = min(ends, key=lambda place: abs(place - middle))
            break
    cut = next((first or last for first, last in kept_whole if first < cut < last), cut)
    return _trimmed(text, [(0, cut), (cut, end)])


def _trimmed(text: str, spans: Iterable[Span]) -> list[Span]:
    trimmed = []
    for start, end in spans:
        part = text[start:end]
        if length := len(part.strip()):
            start += len(part) - len(part.lstrip())
            trimmed.append((start, start + length))
    return trimmed


def _cuts(line: str, language: str) -> Iterator[int]:
    start = 0
    while start + _BLOCK < len(line):
        found = _cuts_in_block(line[start : start + _BLOCK], language)
        cuts = [cut for cut in found if cut < _BLOCK - _LOOKAHEAD]
        yield from (start + cut for cut in cuts)
        start += cuts[-1] if cuts else _BLOCK - 2 * _LOOKAHEAD
    yield from (start + cut for cut in _cuts_in_block(line[start:], language))


def _cuts_in_block(text: str, language: str) -> list[int]:
    return sorted([*_cuts_at_stops(text, language), *_run_on_cuts(text)])


def _run_on_cuts(text: str) -> Iterator[int]:
    for match in _RUN_ON.finditer(text):
        word = _word_before(text, match.start())
        if word.isalpha() and word.islower() and not _NO_LAST_WORD.fullmatch(word):
            yield match.start()


def _word_before(text: str, end: int) -> str:
    return text[max(0, end - _LOOKAHEAD) : end].rpartition(" ")[2]


def _cuts_at_stops(text: str, language: str) -> list[int]:
    if not _INNER_STOP.search(text):
        return []
    shown = text
    for pattern, disguise in _DISGUISES:
        shown = _masked(shown, pattern, disguise)
    stops = _stops("en", shown)
    # Other languages' rules wait for a capital.
    if stops and not text.islower() and (language := language or _likely_language(text)) != "en":
        agreed = set(_stops(language, _masked(shown, _DIGIT_AFTER_STOP, "W")))
        stops = [x for x in stops if not _ends_abbreviation(text, x, language, x in agreed)]
    cuts = ((stop, _after_closers(text, stop)) for stop in stops)
    return [cut for stop, cut in cuts if _is_boundary(text, stop, cut)]


def _masked(text: str, pattern: re.Pattern[str], character: str) -> str:
    return pattern.sub(lambda match: character * len(match[0]), text)


def _stops(language: str, text: str) -> list[int]:
    """Where each sentence but the last ends, before its white space."""
    stops, start = [], 0
    for sentence in sentencex.segment(language, text)[:-1]:
        if sentence.strip():
            stops.append(start + len(sentence.rstrip()))
        start += len(sentence)
    return stops


def _ends_abbreviation(text: str, stop: int, language: str, library_cuts: bool) -> bool:
    word = _word_before(text, stop - 1)
    is_ordinal = language == "de" and word.isdecimal() and len(word) < 4
    could_be = text[stop - 1] == "." and len(word) <= _LONGEST_ABBREVIATION
    return could_be and (is_ordinal or not library_cuts)


def _after_closers(text: str, stop: int) -> int:
    closers = _CLOSERS.match(text, stop)
    cut = closers.end() if closers else stop
    # Where no space follows, as in Chinese, the last of them may open the next sentence.
    opens = text[cut - 1] in "“«" or (text[cut - 1] == '"' and text.count('"', 0, cut) % 2)
    return cut - 1 if opens and text[cut : cut + 1].strip() else cut


def _is_boundary(text: str, stop: int, cut: int) -> bool:
    """Rules out names such as `System.Console`, ordinals, and a quotation inside a sentence."""
    before, mark = text[max(0, stop - 2)], text[stop - 1]
    following = text[cut : cut + _LOOKAHEAD].lstrip()[:1]
    if not following or following in ",;:，；：、" or (cut > stop and following in "とっ"):
        return False
    if text[cut] != " " and mark.isascii():
        return is_unspaced(following) or is_unspaced(before)
    if not following.islower() or text.islower():
        return True
    return mark == "." and cut == stop and not before.isdigit()


def _likely_language(text: str) -> str:
    words = set(text.lower().split())
    return max(_COMMON_WORDS, key=lambda name: len(words.intersection(_COMMON_WORDS[name].split())))
