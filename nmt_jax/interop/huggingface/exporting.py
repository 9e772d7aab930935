"""From a model of ours to a Hugging Face folder, in whichever family can express it."""

import contextlib
import itertools
from typing import Any

import numpy as np
import yaml
from etils import epath

from nmt_jax import storage
from nmt_jax.config import ModelConfig, Settings, build
from nmt_jax.errors import UserError
from nmt_jax.interop.huggingface import bart, folder, marian_tokenizer, tokenizer_writing
from nmt_jax.interop.huggingface.family import STACKS, Family, Options
from nmt_jax.interop.huggingface.importing import FAMILIES
from nmt_jax.interop.huggingface.tokenizer_reading import PROMPT
from nmt_jax.interop.limits import check_standard_transformer, norm_place, require
from nmt_jax.store.model_directory import StoredModel
from nmt_jax.text.languages import Direction
from nmt_jax.text.published import PublishedPieces
from nmt_jax.text.subwords import SentencePieces

_NAME = "Hugging Face"


def export_huggingface(model: StoredModel, directory: epath.Path) -> None:
    check_standard_transformer(model, _NAME)
    (source, target), config = model.tokenizers, model.config
    pieces = all(isinstance(tokenizer, SentencePieces) for tokenizer in model.tokenizers)
    require(pieces, _NAME, "SentencePiece tokenizers")
    token_ids = {
        "decoder_start_token_id": target.special.bos,
        "pad_token_id": getattr(target, "pad", min(source.special.bos, target.special.bos)),
        "eos_token_id": target.special.eos,
    }
    family = _fitting_family(config, token_ids)
    options = family.options(config) | token_ids | {"vocab_size": source.size}
    if isinstance(family, bart.Marian):
        options["decoder_vocab_size"] = target.size
    else:
        require(source.size == target.size, _NAME, "one vocabulary size, or model.norm=post")
    if isinstance(family, bart.M2M100):  # It gives its padding token no position.
        require(isinstance(target, PublishedPieces), _NAME, "M2M100's or NLLB's own tokenizer")

    weights = model.weights
    tensors = family.tables(weights, config)
    for ours, theirs in family.names(config):
        if ours.endswith("key/bias"):
            tensors[theirs] = np.zeros_like(weights[ours.replace("bias", "kernel")][0])
        elif ours == "output_bias":
            tensors[theirs] = weights[ours][None]
        else:
            tensors[theirs] = weights[ours].T if ours.endswith("kernel") else weights[ours]
    folder.write_tensors(tensors, directory)
    write_tokenizer(model, directory)
    names = {"model_type": family.model_type, "architectures": [family.architecture]}
    storage.write_json(directory / folder.CONFIG, names | options | _prompts(model))
    storage.write_json(directory / "generation_config.json", token_ids | _generation(model))
    if model.licence:
        card = f"---\n{yaml.safe_dump({'license': model.licence})}---\n"
        storage.write_bytes(directory / folder.CARD, card.encode())


def write_tokenizer(model: StoredModel, directory: epath.Path) -> None:
    tokenizer, languages = model.tokenizers.target, model.languages
    if not isinstance(tokenizer, PublishedPieces):
        return marian_tokenizer.write(model.tokenizers, directory)
    tags, typed = [], (model.decode.source_language or "en", model.decode.target_language)
    for side, language in zip(("source", "target"), typed, strict=True) if languages.start else ():
        by_code = dict(zip(getattr(languages, side), languages.tags(side), strict=True))
        tags.append(next(iter(by_code.values())))
        with contextlib.suppress(UserError, KeyError):
            tags[-1] = by_code[languages.code(side, language)]
    tokenizer_writing.write(tokenizer, languages, tags, directory)


def _fitting_family(config: ModelConfig, token_ids: Options) -> Family:
    ours, untied = _computation(config), {"tie_embeddings": False, "tie_softmax": False}

    needs: dict[Family, list[str]] = {}
    for family in FAMILIES:
        with contextlib.suppress(UserError):  # Only T5 takes heads that do not divide the width.
            settings = family.settings(family.options(config) | token_ids)
            theirs = _computation(build(ModelConfig, settings | untied)).items()
            needs[family] = [f"model.{k}={str(x).lower()}" for k, x in theirs if ours.get(k) != x]
    family = min(needs, key=lambda family: len(needs[family]))
    require(
        not needs[family], f"{_NAME}'s nearest, {family.architecture},", ", ".join(needs[family])
    )
    is_odd = config.decoder.width % 2 and config.decoder.positions == "sinusoidal"
    require(not is_odd, _NAME, "an even width")
    return family


def _computation(config: ModelConfig) -> Settings:
    """The options that decide what a Transformer computes from its weights."""

    def picked(group: Any, prefix: str, names: str) -> Settings:
        return {prefix + name: getattr(group, name) for name in names.split()}

    settings = picked(config, "", "norm_kind norm_epsilon biases output_bias scale_output")
    for name in STACKS:
        side = getattr(config, name)
        of_positions = {
            "learned": "max_positions position_offset scale_positions",
            "relative": "relative_buckets relative_distance",
        }.get(side.positions, "position_offset")
        names = "width layers feed_forward activation gated scale_embeddings embedding_norm"
        settings |= picked(side, f"{name}.", f"{names} positions {of_positions}")
        settings["norm" if name == "decoder" else "encoder.norm"] = norm_place(side)
        for kind in ("self_attention", "attention")[: 1 + (name == "decoder")]:
            attention = getattr(side, kind)
            settings |= picked(attention, f"{name}.{kind}.", "heads size value_size scale_queries")
    return settings


def _prompts(model: StoredModel) -> Options:
    if not (languages := model.languages).is_prompt:
        return {}
    pairs = itertools.product(languages.source.items(), languages.target.items())
    tasks = {
        f"translation_{a}_to_{b}": {"prefix": PROMPT.format(source=source, target=target) + " "}
        for (a, source), (b, target) in pairs
    }
    return {"task_specific_params": tasks}


def _generation(model: StoredModel) -> Options:
    target, decode = model.tokenizers.target, model.decode
    options: Options = {"num_beams": decode.beam_size, "max_length": 512}
    if not isinstance(target, PublishedPieces):
        banned = [[id] for id in target.banned_ids()]
        return options | {"forced_eos_token_id": target.special.eos, "bad_words_ids": banned}
    if model.languages.start and decode.target_language:
        typed = decode.source_language or next(iter(model.languages.source)), decode.target_language
        direction = Direction(model.tokenizers, model.languages, typed)
        options["forced_bos_token_id"] = direction.start[0]
    return options
