"""From a Hugging Face folder to a model of ours."""

import dataclasses
from typing import Any

import numpy as np
from etils import epath

from nmt_jax.config import DecodeConfig, ModelConfig, Settings, build
from nmt_jax.errors import UserError
from nmt_jax.interop.huggingface import bart, folder, marian_tokenizer, t5, tokenizer_reading
from nmt_jax.interop.huggingface.family import Family, Options
from nmt_jax.models.seq2seq import NEVER
from nmt_jax.models.weights import Arrays
from nmt_jax.store.model_directory import StoredModel
from nmt_jax.text.languages import Languages
from nmt_jax.text.pair import Tokenizers

FAMILIES: list[Family] = [
    *(bart.Marian(), bart.Pegasus(), bart.M2M100(), bart.MBart()),
    *(t5.T5(), t5.MT5()),
]
_MARIAN_TOKENIZER = bart.Marian.tokenizer_class


def identify(directory: epath.Path) -> tuple[Family, str, Options]:
    """The model's family, its tokenizer's class, and all their options together."""
    own = folder.optional_json(directory / folder.CONFIG)
    family = next((x for x in FAMILIES if x.model_type == own.get("model_type")), None)
    if family is None:
        raise UserError(
            f"{directory} holds a {own.get('model_type')} model. nmt-jax imports Marian, T5, mT5, "
            "MADLAD-400, M2M100, NLLB and mBART-50."
        )
    options: Options = {}
    for name in ("special_tokens_map.json", marian_tokenizer.SETTINGS, "generation_config.json"):
        options |= {
            k: x for k, x in folder.optional_json(directory / name).items() if x is not None
        }
    options = {k: x for k, x in own.items() if x is not None} | options
    origin = options.get("tokenizer_class", family.tokenizer_class).removesuffix("Fast")
    origin = {"MT5Tokenizer": tokenizer_reading.T5}.get(origin, origin)
    if origin not in (known := [_MARIAN_TOKENIZER, *tokenizer_reading.MODEL_FILES]):
        raise UserError(f"{directory} has a {origin}. nmt-jax reads {', '.join(known)}.")
    return family, origin, options


def import_huggingface(directory: epath.Path) -> StoredModel:
    try:
        return _import(directory, *identify(directory))
    except (KeyError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise UserError(f"{directory} has a damaged config or tokenizer: {error!r}") from None


def _import(directory: epath.Path, family: Family, origin: str, options: Options) -> StoredModel:
    settings, tensors = family.settings(options), folder.Tensors(directory)
    weights = _distinct_tables(tensors, *family.table_names(tensors, options))
    settings["tie_embeddings"] = "source_table" not in weights
    settings["tie_softmax"] = "output_table" not in weights
    config, rows = build(ModelConfig, settings), len(weights["target_table"])
    if config.decoder.width % 2 and config.decoder.positions == "sinusoidal":
        raise UserError(f"{directory} has an odd d_model, whose sinusoids nmt-jax lacks.")
    source_rows = len(weights.get("source_table", weights["target_table"]))
    if origin == _MARIAN_TOKENIZER:
        tokenizers = marian_tokenizer.read(directory, options, (source_rows, rows))
        languages = marian_tokenizer.languages(tokenizers, options)
    else:
        joint = tokenizer_reading.read(directory, origin, options, rows)
        tokenizers = Tokenizers(joint, joint)
        languages = tokenizer_reading.languages(joint, options)

    for ours, theirs in family.names(config):
        if ours == "output_bias":
            weights[ours] = tensors[theirs].ravel() if theirs in tensors else np.zeros(rows)
        elif not ours.endswith("key/bias"):  # A key bias has no effect.
            weights[ours] = tensors[theirs].T if ours.endswith("kernel") else tensors[theirs]
    target: Any = tokenizers.target
    if target.is_opus_mt and config.output_bias:
        # Marian has no padding token. The converter adds one, with a logit that was never trained.
        weights["output_bias"] = np.where(
            np.arange(rows) == target.bos, NEVER, weights["output_bias"]
        )
    decode = build(DecodeConfig, _decoding(options, tokenizers, languages))
    model = StoredModel(config, decode, tokenizers, {}, languages=languages)
    model = dataclasses.replace(model, licence=folder.licence(directory))
    return model.with_weights(weights, str(directory))


def _distinct_tables(tensors: folder.Tensors, source: str, target: str, output: str) -> Arrays:
    tables = {"target_table": tensors[target]}
    for ours, theirs in (("source_table", source), ("output_table", output)):
        if theirs != target:
            tables[ours] = tensors[theirs]
            if np.array_equal(tables[ours], tables["target_table"]):
                del tables[ours]
    return tables


def _decoding(options: Options, tokenizers: Tokenizers, languages: Languages) -> Settings:
    # transformers divides a score by its length, as a negative penalty does here.
    settings = {
        "beam_size": options.get("num_beams", 4),
        "length_penalty": -1,
        "max_length_ratio": 3,
    }
    if languages.start and "forced_bos_token_id" in options:  # As in mBART-50 into English.
        tag = tokenizers.target.pieces[options["forced_bos_token_id"]]
        codes = dict(zip(languages.tags("target"), languages.target, strict=True))
        settings["target_language"] = codes.get(tag, "")
    return settings
