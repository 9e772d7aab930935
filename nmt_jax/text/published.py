"""The tokenizers of T5, M2M100, NLLB and mBART: SentencePiece, with reserved tokens beside it."""

import dataclasses
import functools
import json
import re
from collections.abc import Sequence

from nmt_jax.text.renumbered import RenumberedPieces
from nmt_jax.threads import usable_cores

_MADLAD_TAG = re.compile(r"<2[\w-]+>")


@dataclasses.dataclass(frozen=True)
class PublishedPieces(RenumberedPieces):
    kind = "published_sentencepiece"
    # A JSON list of the pieces that no text spells: special tokens, tags and unused rows.
    reserved: bytes = dataclasses.field(default=b"[]", repr=False)
    pad: int = 0
    origin: str = ""  # Its class in `transformers`.

    @functools.cached_property
    def reserved_ids(self) -> dict[str, int]:
        reserved = set(json.loads(self.reserved))
        return {piece: id for id, piece in enumerate(self.pieces) if piece in reserved}

    @property
    def is_opus_mt(self) -> bool:
        return False

    def tag_ids(self, tag: str) -> list[int]:
        return [self.reserved_ids[tag]] if tag in self.reserved_ids else super().tag_ids(tag)

    def _cut(self, lines: Sequence[str]) -> list[list[int]]:
        table = self._renumbering.__getitem__
        cut = self.processor.encode(list(lines), num_threads=usable_cores())
        return [list(map(table, ids)) for ids in cut]

    @functools.cached_property
    def _renumbering(self) -> list[int]:
        pieces = self.processor.id_to_piece(list(range(len(self.processor))))
        return [self._ids.get(piece, self.unk) for piece in pieces]

    def _join(self, ids: list[int]) -> str:
        return super()._join([id for id in ids if id not in self._control_ids])

    @functools.cached_property
    def _control_ids(self) -> set[int]:
        tags = {id for id, piece in enumerate(self.pieces) if _MADLAD_TAG.fullmatch(piece)}
        return {self.bos} | tags | (set(self.reserved_ids.values()) - {self.unk})
