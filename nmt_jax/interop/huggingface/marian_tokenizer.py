"""The files of `MarianTokenizer`: a SentencePiece model for each side, and tables of ids."""

import dataclasses
import json
import re
from typing import Any

from etils import epath

from nmt_jax import storage
from nmt_jax.errors import UserError
from nmt_jax.interop.huggingface.family import Options
from nmt_jax.text.languages import TARGET_TAG, Languages
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.renumbered import RenumberedPieces
from nmt_jax.text.subwords import read_sentencepieces

SETTINGS = "tokenizer_config.json"


def token_text(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def special_tokens(options: Options) -> list[str]:
    """The unknown, end and padding token."""
    usual = {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "<pad>"}
    return [token_text(options.get(role) or token) for role, token in usual.items()]


def read(directory: epath.Path, options: Options, sizes: tuple[int, int]) -> Tokenizers:
    """`options` are the model's and the tokenizer's together, and `sizes` the tables' rows."""
    files = {"source": "vocab.json", "target": "vocab.json"}
    if options.get("separate_vocabs"):
        files["target"] = "target_vocab.json"
    tokenizers = []
    for (side, file), size in zip(files.items(), sizes, strict=True):
        ids, path = storage.read_json(directory / file), directory / f"{side}.spm"
        by_id = {id: piece for piece, id in ids.items()}
        table = json.dumps([by_id.get(id, "") for id in range(max(size, max(by_id) + 1))]).encode()
        unk, eos, pad = map(ids.get, special_tokens(options))
        # The decoder starts from the padding token.
        start = options.get("decoder_start_token_id") if side == "target" else None
        bos = pad if start is None else start
        if None in (unk, eos, bos):
            raise UserError(f"{directory / file} lacks an unknown, end or padding token.")
        model = read_sentencepieces(path.read_bytes(), str(path)).model
        tokenizers.append(RenumberedPieces(model, table=table, unk=unk, bos=bos, eos=eos))
    return Tokenizers(*tokenizers)


def languages(tokenizers: Tokenizers, options: Options) -> Languages:
    tagged = Languages.tagged_in(tokenizers.source, TARGET_TAG)
    # OPUS-MT's longer codes can stand for whole groups of languages.
    codes = (str(options.get(f"{side}_lang")) for side in ("source", "target"))
    source, target = ({x: x} if re.fullmatch("[a-z]{2}", x) else {} for x in codes)
    return dataclasses.replace(tagged, source=source, target=tagged.target or target)


def write(tokenizers: Any, directory: epath.Path) -> None:
    source, target = tokenizers
    separate = source.pieces != target.pieces
    files = {"source": "vocab.json", "target": "target_vocab.json" if separate else "vocab.json"}
    for side, tokenizer in tokenizers._asdict().items():
        storage.write_bytes(directory / f"{side}.spm", tokenizer.model)
        ids = {piece: id for id, piece in enumerate(tokenizer.pieces) if piece}
        storage.write_json(directory / files[side], ids)
    unk, bos, eos = (source.pieces[id] for id in dataclasses.astuple(source.special))
    tokens = {"unk_token": unk, "pad_token": bos, "eos_token": eos}
    settings = {"tokenizer_class": "MarianTokenizer", "separate_vocabs": separate}
    storage.write_json(directory / SETTINGS, settings | tokens)
