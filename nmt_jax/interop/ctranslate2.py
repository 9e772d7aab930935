"""Exporting a Transformer to CTranslate2, through its own model specification."""

import dataclasses
import os
from typing import Any

import jax
import numpy as np
from etils import epath

from nmt_jax.config.decode import MAX_TOKENS
from nmt_jax.config.model import AttentionConfig, ModelConfig, SideConfig
from nmt_jax.errors import import_optional
from nmt_jax.interop.huggingface.exporting import write_tokenizer
from nmt_jax.interop.limits import check_standard_transformer, norm_place, require
from nmt_jax.models.positions import sinusoids
from nmt_jax.models.weights import Params
from nmt_jax.store.model_directory import StoredModel
from nmt_jax.text.published import PublishedPieces

_NAME = "CTranslate2"
_ACTIVATIONS = {"gelu_tanh": "GELUTanh"}  # The others have our names, in capitals.


def export_ctranslate2(model: StoredModel, directory: epath.Path, quantization: str) -> None:
    _check(model)
    config, (source, target) = model.config, model.tokenizers
    params = jax.tree.map(lambda x: np.ascontiguousarray(x, np.float32), model.params)
    specs = import_optional("ctranslate2.specs", "ctranslate2")
    encoder, decoder = (
        kind(
            side.layers,
            side.self_attention.heads,
            pre_norm=norm_place(side) == "pre",
            activation=specs.Activation[_ACTIVATIONS.get(side.activation, side.activation.upper())],
            layernorm_embedding=side.embedding_norm,
            relative_attention_bias=side.positions == "relative",
            ffn_glu=side.gated,
            rms_norm=config.norm_kind == "rms",
        )
        for kind, side in (
            (specs.TransformerEncoderSpec, config.encoder),
            (specs.TransformerDecoderSpec, config.decoder),
        )
    )
    _fill_embedding(encoder, params.get("source_embedding", {}), config.encoder)
    _fill_embedding(decoder, params.get("target_embedding", {}), config.decoder)
    _fill_layers(encoder, params["encoder"], config.encoder, config)
    _fill_layers(decoder, params["decoder"], config.decoder, config)
    encoder.embeddings[0].weight = params.get("source_table", params["target_table"])
    decoder.embeddings.weight = params["target_table"]
    decoder.projection.weight = params.get("output_table", params["target_table"])
    if config.output_bias:
        decoder.projection.bias = params["output_bias"]
    if config.scale_output:
        decoder.scale_outputs = config.decoder.width**-0.5

    spec = specs.TransformerSpec(encoder, decoder)
    spec.register_source_vocabulary(source.pieces)
    spec.register_target_vocabulary(target.pieces)
    unk, bos, eos = (target.pieces[id] for id in dataclasses.astuple(target.special))
    spec.config.unk_token, spec.config.bos_token, spec.config.eos_token = unk, bos, eos
    # CTranslate2's own guides cut these families' text with `transformers`, which adds the end.
    is_published = isinstance(source, PublishedPieces)
    spec.config.decoder_start_token, spec.config.add_source_eos = bos, not is_published
    spec.config.layer_norm_epsilon = config.norm_epsilon
    spec.validate()
    spec.optimize(quantization=quantization)
    directory.mkdir(parents=True, exist_ok=True)
    spec.save(os.fspath(directory))
    if is_published:
        write_tokenizer(model, directory / "tokenizer")
    else:
        model.tokenizers.save(directory)


def _check(model: StoredModel) -> None:
    check_standard_transformer(model, _NAME)
    encoder, decoder = model.config.encoder, model.config.decoder
    attentions = encoder.self_attention, decoder.self_attention, decoder.attention
    require(len({x.heads for x in attentions}) == 1, _NAME, "one number of heads throughout")
    sizes = {size for x in attentions for size in (x.size, x.value_size)}
    require(len(sizes) == 1, _NAME, "one size of attention keys and values throughout")
    for tokenizer in model.tokenizers:
        spellings = list(filter(None, tokenizer.pieces))
        require(len(set(spellings)) == len(spellings), _NAME, "a distinct spelling for each token")


def _fill_embedding(spec: Any, params: Params, side: SideConfig) -> None:
    spec.scale_embeddings = side.scale_embeddings
    if side.embedding_norm:
        _fill_norm(spec.layernorm_embedding, params)
    if side.positions == "relative":
        return
    positions = np.zeros((MAX_TOKENS, side.width))
    if side.positions == "learned":
        scale = side.width**0.5 if side.scale_embeddings and side.scale_positions else 1.0
        positions = params["position_table"][side.position_offset :] * scale
    elif side.positions != "none":
        positions = np.asarray(sinusoids(np.arange(MAX_TOKENS), side))
    spec.position_encodings.encodings = positions.astype(np.float32)


def _fill_layers(spec: Any, params: Params, side: SideConfig, model: ModelConfig) -> None:
    if "last" in params:
        _fill_norm(spec.layer_norm, params["last"])
    for index, layer in enumerate(spec.layer):
        _fill_attention(
            layer.self_attention, params[f"self_attention_{index}"], side.self_attention
        )
        if side.positions == "relative":
            layer.self_attention.relative_attention_bias = params["relative_bias"]["table"]
            layer.self_attention.relative_attention_max_distance = np.int32(side.relative_distance)
        if cross := params.get(f"cross_attention_{index}"):
            _fill_attention(layer.attention, cross, model.decoder.attention)
        block = params[f"feed_forward_{index}"]
        _fill_norm(layer.ffn.layer_norm, block.get("before") or block["after"])
        _fill_linear(layer.ffn.linear_0, block["inner"])
        if side.gated:
            _fill_linear(layer.ffn.linear_0_noact, block["gated"])
        _fill_linear(layer.ffn.linear_1, block["output"])


def _fill_attention(spec: Any, block: Params, config: AttentionConfig) -> None:
    query, memory = block["attention"]["query"], block["memory"]
    spec.queries_scale = (config.size // config.heads) ** -0.5 if config.scale_queries else 1.0
    _fill_norm(spec.layer_norm, block.get("before") or block["after"])
    if len(spec.linear) == 2:
        _fill_linear(spec.linear[0], query, memory["key"], memory["value"])
    else:
        _fill_linear(spec.linear[0], query)
        _fill_linear(spec.linear[1], memory["key"], memory["value"])
    _fill_linear(spec.linear[-1], block["attention"]["output"])


def _fill_norm(spec: Any, owner: Params) -> None:
    spec.gamma = owner["norm"]["scale"]
    if "bias" in owner["norm"]:
        spec.beta = owner["norm"]["bias"]


def _fill_linear(spec: Any, *layers: Params) -> None:
    spec.weight = np.ascontiguousarray(np.concatenate([layer["kernel"].T for layer in layers]))
    if any("bias" in layer for layer in layers):
        spec.bias = np.concatenate([x.get("bias", np.zeros_like(x["kernel"][0])) for x in layers])
