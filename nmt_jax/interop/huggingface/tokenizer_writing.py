"""Writing the tokenizer of T5, M2M100, NLLB or mBART-50, with any tokens that were added."""

import base64
import json
from typing import Any

from etils import epath

from nmt_jax import storage
from nmt_jax.interop.huggingface.family import Options
from nmt_jax.interop.huggingface.marian_tokenizer import SETTINGS
from nmt_jax.interop.huggingface.tokenizer_reading import (
    FAST_FILE,
    M2M100,
    MODEL_FILES,
    NLLB,
    T5,
    m2m100_tags,
)
from nmt_jax.text.extending import parsed
from nmt_jax.text.languages import Languages
from nmt_jax.text.published import PublishedPieces
from nmt_jax.text.subwords import SPACE_MARK

_UNUSED = "<unused_row_"


def write(
    tokenizer: PublishedPieces, languages: Languages, tags: list[str], directory: epath.Path
) -> None:
    """`tags` are those of the source and target language that it starts out with."""
    pieces, origin = list(tokenizer.pieces), tokenizer.origin
    while pieces[-1].startswith(_UNUSED):
        pieces.pop()
    roles = {"unk_token": tokenizer.unk, "eos_token": tokenizer.eos, "pad_token": tokenizer.pad}
    settings: Options = {role: pieces[id] for role, id in roles.items()}
    storage.write_bytes(directory / MODEL_FILES[origin], tokenizer.model)
    if origin == M2M100 and pieces[-len(own := m2m100_tags({})) :] == own:
        ids = {piece: id for id, piece in enumerate(pieces[: -len(own)])}
        storage.write_json(directory / "vocab.json", ids)
        settings["additional_special_tokens"], tags = own, [tag.strip("_") for tag in tags]
    else:
        # M2M100's class numbers its tags by a rule, which added tokens break. NLLB's reads them.
        origin = NLLB if origin == M2M100 else origin
        special = [piece for piece in pieces if piece in tokenizer.reserved_ids]
        fast = _fast_file(tokenizer, pieces, special)
        storage.write_bytes(directory / FAST_FILE, json.dumps(fast, ensure_ascii=False).encode())
        settings["additional_special_tokens"] = [x for x in special if x not in settings.values()]
    if origin == T5:
        settings["extra_ids"] = sum(piece.startswith("<extra_id_") for piece in pieces)
    else:
        settings |= dict(zip(("src_lang", "tgt_lang"), tags, strict=False))
    if origin == NLLB:
        mask = "<mask>" if "<mask>" in pieces else None
        settings |= {"legacy_behaviour": bool(languages.after), "mask_token": mask}
    storage.write_json(directory / SETTINGS, {"tokenizer_class": origin} | settings)


def _fast_file(tokenizer: PublishedPieces, pieces: list[str], special: list[str]) -> Options:
    model, ids = parsed(tokenizer.model), {piece: id for id, piece in enumerate(pieces)}
    scores = {x.piece: x.score for x in model.pieces if x.piece in ids}
    cutting: Options = {"type": "Unigram", "unk_id": tokenizer.unk}
    cutting["vocab"] = [(piece, scores.get(piece, 0.0)) for piece in pieces]
    if model.trainer_spec.model_type == model.trainer_spec.BPE:
        cutting = {"type": "BPE", "unk_token": pieces[tokenizer.unk], "fuse_unk": True}
        cutting |= {"vocab": ids, "merges": _merges(scores)}
    steps: list[Any] = [{"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}]
    if rules := model.normalizer_spec.precompiled_charsmap:
        steps.insert(
            0, {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(rules).decode()}
        )
    spaces = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": "always"}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    eos = pieces[tokenizer.eos]
    ended = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": eos, "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[x], "content": x, "special": True} | flags for x in special],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": spaces,
        "model": cutting,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": ended,
            "pair": [*ended, {"Sequence": {"id": "B", "type_id": 0}}, ended[1]],
            "special_tokens": {eos: {"id": eos, "ids": [tokenizer.eos], "tokens": [eos]}},
        },
        "decoder": spaces,
    }


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a piece, the highest score first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
