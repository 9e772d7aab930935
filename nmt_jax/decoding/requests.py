"""Preparing lines for the model: each becomes pieces to translate, and text to keep around them."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from nmt_jax.config import DecodeConfig
from nmt_jax.config.decode import MAX_TOKENS
from nmt_jax.decoding.scorer import Pair
from nmt_jax.decoding.searcher import Query
from nmt_jax.errors import UserError
from nmt_jax.text.characters import LINE_BREAK, has_letters, visible
from nmt_jax.text.languages import Direction
from nmt_jax.text.lines import MAX_LINE_CHARACTERS, is_blank
from nmt_jax.text.sentences import Span, halves, sentence_spans


class Request(NamedTuple):
    text: str
    prefix: str = ""  # What its translation must start with.
    number: int = 1  # For messages, and for the draws of sampling.


class Piece(NamedTuple):
    gap: str  # The white space before it.
    text: str
    query: Query | None  # With none, the text is copied.


@dataclasses.dataclass
class Prepared:
    pieces: list[Piece] = dataclasses.field(default_factory=list)
    ending: str = ""  # What follows the last piece.
    is_split: bool = False  # Whether some of it was too long to translate whole.
    error: str = ""

    @property
    def queries(self) -> list[Query]:
        return [piece.query for piece in self.pieces if piece.query]


class _Line(NamedTuple):
    header: str  # Such as a language tag. Every piece gets it, and the output does not.
    text: str
    spans: list[Span]


def _check_text(text: Any) -> None:
    if not isinstance(text, str):
        raise UserError(f"it must be a str, not {type(text).__name__}.")
    if len(text) > MAX_LINE_CHARACTERS:
        raise UserError(f"a line can have at most {MAX_LINE_CHARACTERS:,} characters.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"character {error.start + 1} is a lone surrogate, not text.") from None


def prepare(
    requests: Sequence[Request], direction: Direction, config: DecodeConfig
) -> list[Prepared]:
    """A bad request gets an error, and does not affect the others."""
    lines, errors = dict[int, _Line](), dict[int, str]()
    for index, request in enumerate(requests):
        try:
            lines[index] = _cut(request, direction, config)
        except UserError as error:
            errors[index] = str(error)
    # One call for all the lines is many times faster than one each.
    texts = [_for_model(x, span, direction, config) for x in lines.values() for span in x.spans]
    encoded, prepared = iter(direction.sources(texts)), []
    for index, request in enumerate(requests):
        if index in errors:
            prepared.append(Prepared(error=errors[index]))
        else:
            parts = [(span, next(encoded)) for span in lines[index].spans]
            prepared.append(_assemble(request, lines[index], parts, direction, config))
    return prepared


def encode_pairs(
    rows: Sequence[tuple[str, str, int]],
    direction: Direction,
    limits: Sequence[float],
    as_is: bool,
) -> list[Pair]:
    """For scoring, which takes each source and target whole. A row ends with its line number."""
    for source, target, number in rows:
        try:
            _check_text(source)
            _check_text(target)
            direction.check(source)
        except UserError as error:
            raise UserError(f"Line {number}: {error}") from None
    tidy = str if as_is else direction.tokenizers.source.tidy
    sides = direction.pairs([(tidy(source), target) for source, target, _ in rows])
    for side, longest in zip(sides, limits, strict=True):
        for (_, _, number), ids in zip(rows, side, strict=True):
            if len(ids) > (limit := min(longest, MAX_TOKENS)):
                raise UserError(f"Line {number} has {len(ids)} tokens; scoring takes {limit}.")
    return list(zip(*sides, strict=True))


def _cut(request: Request, direction: Direction, config: DecodeConfig) -> _Line:
    tokenizers = direction.tokenizers
    _check_text(request.text)
    _check_text(request.prefix)
    if tokenizers.target.right_to_left and not is_blank(request.prefix):
        raise UserError("this model writes right to left, so it cannot be given a prefix.")
    text = request.text if config.as_is else visible(request.text)
    header, body = tokenizers.source.split_header(text.lstrip())
    if not header and (header := direction.languages.header(body)):
        body = body.removeprefix(header)
    if not (is_blank(body) and is_blank(request.prefix)):
        direction.check(header)
    if config.as_is:
        whole = body if header else text
        return _Line(header, whole, [] if is_blank(body) else [(0, len(whole))])
    if header:
        text = text[: len(text) - len(text.lstrip())] + body.lstrip(" ")
    if not has_letters(text) and is_blank(request.prefix):
        return _Line(header, text if header else request.text, [])
    spans = _grouped(
        text, sentence_spans(text, direction.source_language), config.sentences_at_once
    )
    for start, end in spans[1:]:  # An unknown tag must fail here, and not among other lines.
        tokenizers.source.split_header(text[start:end])
    return _Line(header, text, spans)


def _grouped(text: str, sentences: list[Span], most: int) -> list[Span]:
    """For a model that was trained on several sentences a line."""
    if most == 1:
        return sentences
    groups: list[list[Span]] = []
    for span in sentences:
        if groups and len(groups[-1]) < most and "\n" not in text[groups[-1][-1][1] : span[0]]:
            groups[-1].append(span)
        else:
            groups.append([span])
    return [(group[0][0], group[-1][1]) for group in groups]


def _for_model(line: _Line, span: Span, direction: Direction, config: DecodeConfig) -> str:
    text = line.header + line.text[span[0] : span[1]]
    return text if config.as_is else direction.tokenizers.source.tidy(text)


def _within_limit(
    line: _Line, span: Span, ids: list[int], direction: Direction, config: DecodeConfig
) -> list[tuple[Span, list[int]]]:
    """Cuts what is too long into its sentences, and those at commas or spaces."""
    start, end = span
    if len(ids) <= config.max_source_length or len(line.text[start:end].strip()) <= 1:
        return [(span, ids)]
    spans = [(start + a, start + b) for a, b in sentence_spans(line.text[start:end])]
    spans = halves(line.text, span) if spans == [span] else spans
    encoded = direction.sources([_for_model(line, part, direction, config) for part in spans])
    parts = zip(spans, encoded, strict=True)
    return [fitting for part in parts for fitting in _within_limit(line, *part, direction, config)]


def _assemble(
    request: Request,
    line: _Line,
    parts: list[tuple[Span, list[int]]],
    direction: Direction,
    config: DecodeConfig,
) -> Prepared:
    fitting = [x for part in parts for x in _within_limit(line, *part, direction, config)]
    whole_prefix = config.as_is or config.sentences_at_once > 1
    forced = _forced(request.prefix, 1 if whole_prefix else len(fitting), direction)
    pieces, done = [], 0
    for index, ((start, end), ids) in enumerate(fitting):
        gap, text, done = line.text[done:start], line.text[start:end], end
        if index and "\n" not in gap:  # Other line breaks would end a line for many readers.
            gap = LINE_BREAK.sub(" ", gap)
        prefix = forced[index] if index < len(forced) else []
        seed = 0 if config.method == "beam" else _seed(config.seed, request.number, index)
        is_copied = not (config.as_is or prefix or has_letters(text))
        query = Query(ids, direction.start + prefix, seed, len(direction.start))
        pieces.append(Piece(gap, text, None if is_copied else query))
    return Prepared(pieces, line.text[done:], is_split=len(fitting) > len(parts))


def _forced(prefix: str, pieces: int, direction: Direction) -> list[list[int]]:
    """A sentence of the prefix for each piece. All but the last are whole, and so must end."""
    if is_blank(prefix) or not pieces:
        return []
    starts = [0, *(start for start, _ in sentence_spans(prefix)[1:pieces])]
    texts = [
        prefix[start:end].strip() for start, end in zip(starts, [*starts[1:], None], strict=True)
    ]
    *whole, begun = direction.tokenizers.target.encode(texts)
    return [*whole, begun[:-1]]


def _seed(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2s(repr(numbers).encode(), digest_size=4).digest())
