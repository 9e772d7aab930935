"""Preparing lines for the model: each becomes pieces to translate, and text to keep around them."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from nmt_jax.config import DecodeConfig
from nmt_jax.config.decode import MAX_TOKENS
from nmt_jax.decoding.batcher import NARROWEST
from nmt_jax.decoding.pieces import Piece, make_piece
from nmt_jax.decoding.queries import Query
from nmt_jax.decoding.scorer import Pair
from nmt_jax.errors import UserError
from nmt_jax.text.characters import has_letters, visible
from nmt_jax.text.glossary import Glossary
from nmt_jax.text.languages import Direction
from nmt_jax.text.lines import MAX_LINE_CHARACTERS, is_blank
from nmt_jax.text.masking import MaskedLine, mask
from nmt_jax.text.sentences import Span, halves, sentence_spans


class Request(NamedTuple):
    text: str
    prefix: str = ""  # What its translation must start with.
    number: int = 1  # For messages, and for the draws of sampling.
    glossary: Glossary | None = None


@dataclasses.dataclass
class Prepared:
    request: Request
    line: MaskedLine = dataclasses.field(default_factory=lambda: MaskedLine(""))
    header: str = ""  # Such as a language tag. Every piece gets it, and the output does not.
    pieces: list[Piece] = dataclasses.field(default_factory=list)  # White space lies between them.
    is_split: bool = False  # Whether some of it was too long to translate whole.
    error: str = ""

    @property
    def queries(self) -> list[Query]:
        return [piece.query for piece in self.pieces if piece.query]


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
    lines = []
    for request in requests:
        try:
            lines.append(_cut(request, direction, config))
        except UserError as error:
            lines.append(Prepared(request, error=str(error)))
    # One call for all the lines is many times faster than one each.
    encoded = iter(_encode([(x, piece) for x in lines for piece in x.pieces], direction, config))
    for line in lines:
        _add_queries(line, list(itertools.islice(encoded, len(line.pieces))), direction, config)
    return lines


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


def _cut(request: Request, direction: Direction, config: DecodeConfig) -> Prepared:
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
        line = MaskedLine(body if header else text)
        spans = [] if is_blank(body) else [(0, len(line.text))]
    else:
        text = text[: len(text) - len(text.lstrip())] + body.lstrip(" ") if header else text
        if not has_letters(text) and is_blank(request.prefix):
            return Prepared(request, MaskedLine(text if header else request.text))
        line = mask(text, direction.spellings[0])
        spans = _sentences(line, direction, config)
    prepared = Prepared(request, line, header)
    prepared.pieces = [_piece(prepared, span, direction, config) for span in spans]
    return prepared


def _sentences(line: MaskedLine, direction: Direction, config: DecodeConfig) -> list[Span]:
    spans = []
    for start, end in itertools.pairwise([0, *line.breaks, len(line.text)]):
        block = line.text[start:end]
        own = sentence_spans(block, direction.source_language)
        spans += [(start + a, start + b) for a, b in _grouped(block, own, config.sentences_at_once)]
    for start, end in spans[1:]:  # An unknown tag must fail here, and not among other lines.
        direction.tokenizers.source.split_header(line.text[start:end])
    return spans


def _piece(prepared: Prepared, span: Span, direction: Direction, config: DecodeConfig) -> Piece:
    request = prepared.request
    recase = not config.as_is and is_blank(request.prefix)
    return make_piece(prepared.line, span, direction, request.glossary, recase)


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


def _encode(
    pieces: list[tuple[Prepared, Piece]], direction: Direction, config: DecodeConfig
) -> list[list[int]]:
    texts = [line.header + (x.shown().text if x.wanted else x.recased) for line, x in pieces]
    return direction.sources(texts) if config.as_is else direction.tidy_sources(texts)


def _within_limit(
    prepared: Prepared, piece: Piece, ids: list[int], direction: Direction, config: DecodeConfig
) -> list[tuple[Piece, list[int]]]:
    """Cuts what is too long into its sentences, and those at commas or spaces."""
    is_one_character = len(piece.text.strip()) <= 1 and len(ids) <= NARROWEST
    if len(ids) <= config.max_source_length or is_one_character:
        return [(piece, ids)]
    whole, kept = (0, len(piece.text)), [(x.start, x.end) for x in piece.wanted]
    spans = sentence_spans(piece.text)
    spans = halves(piece.text, kept) if spans == [whole] else spans
    if spans == [whole]:
        return [(piece, [*ids[: config.max_source_length - 1], ids[-1]])]
    parts = [
        _piece(prepared, (piece.start + a, piece.start + b), direction, config) for a, b in spans
    ]
    encoded = zip(parts, _encode([(prepared, x) for x in parts], direction, config), strict=True)
    return [x for part in encoded for x in _within_limit(prepared, *part, direction, config)]


def _add_queries(
    prepared: Prepared, encoded: list[list[int]], direction: Direction, config: DecodeConfig
) -> None:
    parts, request = zip(prepared.pieces, encoded, strict=True), prepared.request
    fitting = [x for part in parts for x in _within_limit(prepared, *part, direction, config)]
    whole_prefix = config.as_is or config.sentences_at_once > 1
    masked_prefix = prepared.line.masked_alike(request.prefix)
    forced = _forced(masked_prefix, 1 if whole_prefix else len(fitting), direction)
    prepared.pieces, prepared.is_split = [], len(fitting) > len(encoded)
    for index, (piece, ids) in enumerate(fitting):
        prefix = forced[index] if index < len(forced) else []
        seed = 0 if config.method == "beam" else _seed(config.seed, request.number, index)
        # A line's own tag may name another language than the shortlist's.
        any_token = bool(prefix or (prepared.header and direction.codes[1]))
        query = Query(ids, direction.start + prefix, seed, len(direction.start), (), any_token)
        is_translated = config.as_is or prefix or piece.has_words
        prepared.pieces.append(piece._replace(query=query) if is_translated else piece)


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
