"""Exporting a Transformer to CTranslate2, through its own model specification."""

import dataclasses
import os
from typing import Any

import numpy as np
from etils import epath

from nmt_jax.config.decode import MAX_TOKENS
from nmt_jax.config.model import SideConfig
from nmt_jax.errors import import_optional
from nmt_jax.interop.limits import check_standard_transformer, norm_place, require
from nmt_jax.models.embeddings import sinusoids
from nmt_jax.models.seq2seq import Params
from nmt_jax.store.model_directory import StoredModel

_NAME = "CTranslate2"


def export_ctranslate2(model: StoredModel, directory: epath.Path, quantization: str) -> None:
    config, params, (source, target) = model.config, model.params, model.tokenizers
    check_standard_transformer(model, _NAME, norms=("pre", "post"))
    heads = config.decoder.attention.heads
    require(config.encoder.self_attention.heads == heads, _NAME, "one number of heads throughout")
    for tokenizer in model.tokenizers:
        spellings = list(filter(None, tokenizer.pieces))
        require(len(set(spellings)) == len(spellings), _NAME, "a distinct spelling for each token")
    specs = import_optional("ctranslate2.specs", "ctranslate2")
    encoder, decoder = (
        kind(
            side.layers,
            heads,
            pre_norm=norm_place(side) == "pre",
            activation=specs.Activation[side.activation.upper()],
        )
        for kind, side in (
            (specs.TransformerEncoderSpec, config.encoder),
            (specs.TransformerDecoderSpec, config.decoder),
        )
    )
    _fill_stack(encoder, params["encoder"], config.encoder, params.get("source_embedding"))
    _fill_stack(decoder, params["decoder"], config.decoder, params.get("target_embedding"))
    encoder.embeddings[0].weight = params.get("source_table", params["target_table"])
    decoder.embeddings.weight = params["target_table"]
    decoder.projection.weight = params.get("output_table", params["target_table"])
    decoder.projection.bias = params["output_bias"]

    spec = specs.TransformerSpec(encoder, decoder)
    spec.register_source_vocabulary(source.pieces)
    spec.register_target_vocabulary(target.pieces)
    unk, bos, eos = (target.pieces[id] for id in dataclasses.astuple(target.special))
    spec.config.unk_token, spec.config.bos_token, spec.config.eos_token = unk, bos, eos
    spec.config.decoder_start_token, spec.config.add_source_eos = bos, True
    spec.config.layer_norm_epsilon = config.norm_epsilon
    spec.validate()
    spec.optimize(quantization=quantization)
    directory.mkdir(parents=True, exist_ok=True)
    spec.save(os.fspath(directory))
    model.tokenizers.save(directory)


def _fill_stack(spec: Any, params: Params, side: SideConfig, embedding: Params | None) -> None:
    scale = side.width**0.5 if side.scale_embeddings else 1.0
    positions = np.zeros((MAX_TOKENS, side.width))
    if embedding:
        positions = embedding["position_table"] * scale
    elif side.positions != "none":
        inclusive = side.positions == "sinusoidal_inclusive"
        positions = np.asarray(sinusoids(np.arange(MAX_TOKENS), side.width, inclusive))
    spec.scale_embeddings = side.scale_embeddings
    spec.position_encodings.encodings = positions.astype(np.float32)
    if "last" in params:
        _fill_norm(spec.layer_norm, params["last"])
    for index, layer in enumerate(spec.layer):
        _fill_attention(layer.self_attention, params[f"self_attention_{index}"])
        if cross := params.get(f"cross_attention_{index}"):
            _fill_attention(layer.attention, cross)
        block = params[f"feed_forward_{index}"]
        _fill_norm(layer.ffn.layer_norm, block.get("before") or block["after"])
        _fill_linear(layer.ffn.linear_0, block["inner"])
        _fill_linear(layer.ffn.linear_1, block["output"])


def _fill_attention(spec: Any, block: Params) -> None:
    query, memory = block["attention"]["query"], block["memory"]
    _fill_norm(spec.layer_norm, block.get("before") or block["after"])
    if len(spec.linear) == 2:
        _fill_linear(spec.linear[0], query, memory["key"], memory["value"])
    else:
        _fill_linear(spec.linear[0], query)
        _fill_linear(spec.linear[1], memory["key"], memory["value"])
    _fill_linear(spec.linear[-1], block["attention"]["output"])


def _fill_norm(spec: Any, wiring: Params) -> None:
    spec.gamma, spec.beta = wiring["norm"]["scale"], wiring["norm"]["bias"]


def _fill_linear(spec: Any, *layers: Params) -> None:
    spec.weight = np.ascontiguousarray(np.concatenate([layer["kernel"].T for layer in layers]))
    spec.bias = np.concatenate([x.get("bias", np.zeros_like(x["kernel"][0])) for x in layers])
