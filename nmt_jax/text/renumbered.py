"""SentencePiece with its ids from a separate table, and language tags such as `>>deu<<`."""

import dataclasses
import functools
import json
from collections.abc import Sequence

from nmt_jax.text.subwords import SPACE_MARK, TAG, SentencePieces, split_tag
from nmt_jax.text.tokenizer import SpecialIds
from nmt_jax.threads import usable_cores

# OPUS-MT's training text had these in ASCII, so its models have not learned them.
_OPUS_MT_PUNCTUATION = str.maketrans(
    dict.fromkeys("“”《》「」", '"')
    | dict(zip("，、∶：；？！（）【】〈〉’～％━", ",,::;?!()[]<>'~%-", strict=True))
    | {"。": ". ", "．": ". ", "…": "..."}
)


@dataclasses.dataclass(frozen=True)
class RenumberedPieces(SentencePieces):
    kind = "renumbered_sentencepiece"
    table: bytes = dataclasses.field(default=b"[]", repr=False)  # The pieces, as a JSON list.
    unk: int = 0
    bos: int = 0
    eos: int = 0

    @functools.cached_property
    def pieces(self) -> list[str]:
        return json.loads(self.table)

    @functools.cached_property
    def special(self) -> SpecialIds:
        return SpecialIds(self.unk, self.bos, self.eos)

    @property
    def is_opus_mt(self) -> bool:
        """Its decoder starts from a padding token, which models trained here do not have."""
        return self.pieces[self.bos] == "<pad>" and self.bos != self.eos

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {piece: id for id, piece in enumerate(self.pieces) if id not in (self.bos, self.eos)}

    @functools.cached_property
    def _tags(self) -> dict[str, int]:
        return {piece: id for piece, id in self._ids.items() if TAG.fullmatch(piece)}

    def tidy(self, source: str) -> str:
        source = super().tidy(source)
        return source.translate(_OPUS_MT_PUNCTUATION).rstrip() if self.is_opus_mt else source

    def _cut(self, lines: Sequence[str]) -> list[list[int]]:
        parts = list(map(split_tag, lines))
        for tag in {tag for tag, _ in parts}:
            self.split_header(tag)  # Refuses one that the model lacks.
        cut = self.processor.encode([x for _, x in parts], out_type=str, num_threads=usable_cores())
        lookup = self._ids.get
        return [
            [lookup(piece, self.unk) for piece in ([tag] if tag else []) + pieces]
            for (tag, _), pieces in zip(parts, cut, strict=True)
        ]

    def _join(self, ids: list[int]) -> str:
        pieces = [self.pieces[id] for id in self._without_stray_bytes(ids) if id != self.unk]
        # A piece from the other side's model passes through with its space mark.
        return self.processor.decode(pieces).replace(SPACE_MARK, " ").strip()

    def spells_whole_characters(self, ids: Sequence[int]) -> bool:
        return self.unk not in ids and super().spells_whole_characters(ids)

    @functools.cached_property
    def _control_ids(self) -> set[int]:
        return {self.bos, *self._tags.values()}

    def blank_ids(self) -> list[int]:
        return [self.unk, *super().blank_ids()]
