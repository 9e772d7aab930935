"""Adding characters and language tags to a model's tokenizers. Other ids keep their meaning."""

import dataclasses
import json
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from nmt_jax.errors import UserError
from nmt_jax.text.lines import chunks
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.published import PublishedPieces
from nmt_jax.text.renumbered import RenumberedPieces
from nmt_jax.text.subwords import SentencePieces
from nmt_jax.text.tokenizer import Tokenizer

# SentencePiece's usual rules turn these into ASCII, which is wrong in Chinese and Japanese.
_FULL_WIDTH_PUNCTUATION = frozenset("，：；！？（）")


def parsed(model: bytes) -> Any:
    return sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]


def with_characters(tokenizers: Tokenizers, rows: Iterable[Sequence[str]]) -> Tokenizers:
    """Tokenizers that spell every character of the rows. A word list is left as it is."""
    sides: dict[int, Any] = {i: x for i, x in enumerate(tokenizers) if _can_lack_characters(x)}
    found, punctuation = [set[str](), set[str]()], set[str]()
    for chunk in chunks(rows, 4096) if sides else ():
        for index, side in sides.items():
            found[index].update(*side.processor.normalize([row[index] for row in chunk]))
        punctuation |= _FULL_WIDTH_PUNCTUATION.intersection("".join(row[1] for row in chunk))
    found[1] |= punctuation
    lacking = [_lacking(found[i], sides[i]) if i in sides else [] for i in range(2)]
    source, target = tokenizers
    if source == target:
        both = _with_pieces(target, sorted({*lacking[0], *lacking[1]}), punctuation)
        return Tokenizers(both, both)
    is_joint = source.pieces == target.pieces
    pieces = [sorted({*lacking[0], *lacking[1]})] * 2 if is_joint else lacking
    return Tokenizers(_with_pieces(source, pieces[0]), _with_pieces(target, pieces[1], punctuation))


def _can_lack_characters(tokenizer: Any) -> bool:
    return isinstance(tokenizer, SentencePieces) and not tokenizer.byte_values


def _lacking(characters: Collection[str], tokenizer: Any) -> list[str]:
    own, processor = set(tokenizer.pieces), tokenizer.processor
    usable = (x for x in characters if unicodedata.category(x) != "Cc")
    return sorted(x for x in usable if x not in own or processor.is_unknown(processor[x]))


def _with_pieces(tokenizer: Any, pieces: list[str], kept: Collection[str] = ()) -> Tokenizer:
    """`kept` are characters that the tokenizer must stop normalising."""
    if not _can_lack_characters(tokenizer):
        return tokenizer
    kept = {x for x in kept if x not in tokenizer.processor.normalize(x)}
    if not (pieces or kept):
        return tokenizer
    model = _open_for_pieces(tokenizer)
    own, lowest = {x.piece for x in model.pieces}, min(x.score for x in model.pieces)
    for piece in pieces:
        if piece not in own:
            model.pieces.add(piece=piece, score=lowest)
    if kept:
        rules = sentencepiece.SentencePieceNormalizer(model_proto=tokenizer.model).decompile()
        narrower = sentencepiece.SentencePieceNormalizer(
            norm_map=[rule for rule in rules if rule[0] not in kept]
        )
        rebuilt = parsed(narrower.serialized_model_proto()).normalizer_spec
        model.normalizer_spec.precompiled_charsmap = rebuilt.precompiled_charsmap
    return _in_table(dataclasses.replace(tokenizer, model=model.SerializeToString()), pieces)


def _open_for_pieces(tokenizer: Any) -> Any:
    model = parsed(tokenizer.model)
    if tokenizer.processor.eos_id() < 0 and not isinstance(tokenizer, RenumberedPieces):
        # The id that we gave it must not pass to a new piece.
        model.pieces.add(piece=model.trainer_spec.eos_piece, type=model.SentencePiece.CONTROL)
    return model


def _in_table(tokenizer: Any, pieces: Sequence[str]) -> Any:
    if not isinstance(tokenizer, RenumberedPieces):
        return tokenizer
    own = set(tokenizer.pieces)
    table = [*tokenizer.pieces, *(piece for piece in pieces if piece not in own)]
    return dataclasses.replace(tokenizer, table=json.dumps(table).encode())


def with_tags(tokenizers: Tokenizers, tags: Sequence[str]) -> Tokenizers:
    """A tag that is only ever read still enters a joint vocabulary on both sides."""

    def extended(tokenizer: Tokenizer) -> Tokenizer:
        if isinstance(tokenizer, PublishedPieces):
            reserved = json.dumps([*tokenizer.reserved_ids, *tags]).encode()
            tokenizer = dataclasses.replace(tokenizer, reserved=reserved)
        if isinstance(tokenizer, RenumberedPieces):
            return _in_table(tokenizer, tags)
        if isinstance(tokenizer, SentencePieces):
            model = _open_for_pieces(tokenizer)
            for tag in (tag for tag in tags if tag not in tokenizer.pieces):
                model.pieces.add(piece=tag, type=model.SentencePiece.CONTROL)
            return dataclasses.replace(tokenizer, model=model.SerializeToString())
        if any(tokenizer.spellings(tokenizer.tag_ids(tag)) != [tag] for tag in tags):
            raise UserError(f"The source's word list must have {' '.join(tags)} as whole words.")
        return tokenizer

    source, target = tokenizers
    if not tags:
        return tokenizers
    return Tokenizers(
        extended(source), extended(target) if source.pieces == target.pieces else target
    )
