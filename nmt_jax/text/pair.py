"""A model's two tokenizers: making them from a config, storing them and loading them."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath

from nmt_jax import storage
from nmt_jax.config.data import DataConfig, TokenizerConfig
from nmt_jax.errors import UserError
from nmt_jax.text.characters import tidy_source
from nmt_jax.text.published import PublishedPieces
from nmt_jax.text.renumbered import RenumberedPieces
from nmt_jax.text.subwords import SentencePieces, read_sentencepieces, train_sentencepieces
from nmt_jax.text.tokenizer import Tokenizer
from nmt_jax.text.word_files import read_words
from nmt_jax.text.words import Words

_KINDS: dict[str, Any] = {
    kind.kind: kind for kind in (SentencePieces, RenumberedPieces, PublishedPieces, Words)
}
INDEX = "tokenizers.json"


class Tokenizers(NamedTuple):
    source: Tokenizer
    target: Tokenizer

    def save(self, directory: epath.Path) -> None:
        """Writes each field of bytes as a file, such as `source.model`, and the rest as JSON."""
        index = {}
        for side, tokenizer in self._asdict().items():
            fields = tokenizer.fields()
            files = [name for name, value in fields.items() if isinstance(value, bytes)]
            for name in files:
                storage.write_bytes(directory / f"{side}.{name}", fields.pop(name))
            index[side] = {"kind": tokenizer.kind, "files": files, "options": fields}
        storage.write_json(directory / INDEX, index)

    @classmethod
    def load(cls, directory: epath.Path) -> "Tokenizers":
        tokenizers = {}
        for side, entry in storage.read_json(directory / INDEX).items():
            files = {name: (directory / f"{side}.{name}").read_bytes() for name in entry["files"]}
            tokenizers[side] = _KINDS[entry["kind"]](**files, **entry["options"])
        source, target = cls(**tokenizers)
        return cls(source, source if source == target else target)  # A large one is slow to set up.

    def digests(self) -> dict[str, str]:
        """Of each side's files."""
        return {
            side: hashlib.sha256(
                b"".join(x for x in tokenizer.fields().values() if isinstance(x, bytes))
            ).hexdigest()[:24]
            for side, tokenizer in self._asdict().items()
        }

    def check_same_vocabularies(self, other: "Tokenizers", names: str) -> None:
        for side, ours, theirs in zip(self._fields, self, other, strict=True):
            if ours.fingerprint != theirs.fingerprint:
                raise UserError(f"{names} have different {side} vocabularies.")
        if self.target.right_to_left != other.target.right_to_left:
            raise UserError(f"{names} write in different directions.")


def read_tokenizer(config: TokenizerConfig) -> Tokenizer | None:
    """The tokenizer that the user brought for one side, if any."""
    if config.vocabulary:
        return read_words(config)
    if not config.sentencepiece:
        return None
    model = storage.as_path(config.sentencepiece).read_bytes()
    tokenizer = read_sentencepieces(model, config.sentencepiece)
    return dataclasses.replace(tokenizer, right_to_left=config.right_to_left)


def make_tokenizers(config: DataConfig, sample: Sequence[tuple[str, ...]]) -> Tokenizers:
    """Reads the user's tokenizers, and trains on the sample for the sides that have none."""
    sides, are_apart = (config.source, config.target), bool(config.target_vocab_size)
    tokenizers: list[Any] = [read_tokenizer(side) for side in sides]
    missing = [index for index, tokenizer in enumerate(tokenizers) if tokenizer is None]
    tidy: Any = (tidy_source if config.tidy_sources else str), str
    sizes = config.vocab_size, config.target_vocab_size or config.vocab_size
    groups = [[index] for index in missing] if are_apart else [missing]
    for group in filter(None, groups):
        lines = [tidy[index](pair[index]) for pair in sample for index in group]
        trained = train_sentencepieces(lines, sizes[group[0]], is_thrifty=are_apart)
        for index in group:
            reverse = sides[index].right_to_left
            tokenizers[index] = dataclasses.replace(trained, right_to_left=reverse)
    return Tokenizers(*tokenizers)
