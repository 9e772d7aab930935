"""Hugging Face's Marian models, such as OPUS-MT, to ours and back."""

import dataclasses
import json
import os
import pickle
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from nmt_jax import storage
from nmt_jax.config import DecodeConfig, ModelConfig, build, flatten
from nmt_jax.errors import UserError, import_optional
from nmt_jax.interop.limits import check_standard_transformer, require
from nmt_jax.models.seq2seq import NEVER
from nmt_jax.store.model_directory import StoredModel
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.renumbered import RenumberedPieces, is_opus_mt
from nmt_jax.text.subwords import SentencePieces, read_sentencepieces

_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"
_ACTIVATIONS = {"relu": "relu", "swish": "swish", "silu": "swish", "gelu": "gelu"}
_NORM_EPSILON = 1e-5
# Our name, theirs, and their default.
_OPTIONS: tuple[tuple[str, str, Any], ...] = (
    ("width", "d_model", 1024),
    ("dropout", "dropout", 0.1),
    ("attention_dropout", "attention_dropout", 0.0),
    ("encoder.layers", "encoder_layers", 12),
    ("decoder.layers", "decoder_layers", 12),
    ("encoder.feed_forward", "encoder_ffn_dim", 4096),
    ("decoder.feed_forward", "decoder_ffn_dim", 4096),
    ("encoder.self_attention.heads", "encoder_attention_heads", 16),
    ("decoder.self_attention.heads", "decoder_attention_heads", 16),
    ("decoder.attention.heads", "decoder_attention_heads", 16),
    *((f"{side}.scale_embeddings", "scale_embedding", False) for side in ("encoder", "decoder")),
    *((f"{side}.activation", "activation_function", "gelu") for side in ("encoder", "decoder")),
    *((f"{side}.activation_dropout", "activation_dropout", 0.0) for side in ("encoder", "decoder")),
)
_SHARED = "model.shared.weight"
_TABLES = {
    "source_table": "model.encoder.embed_tokens.weight",
    "target_table": "model.decoder.embed_tokens.weight",
    "output_table": "lm_head.weight",
}


def _layer_weights(config: ModelConfig) -> Iterator[tuple[str, str]]:
    """Our path and their name. Their matrices are the transposes of ours."""
    for name, side in (("encoder", config.encoder), ("decoder", config.decoder)):
        for layer in range(side.layers):
            modules = {
                f"feed_forward_{layer}/inner": "fc1",
                f"feed_forward_{layer}/output": "fc2",
                f"feed_forward_{layer}/after/norm": "final_layer_norm",
            }
            attentions = {"self": "self_attn", "cross": "encoder_attn"}
            for kind, theirs in list(attentions.items())[: 1 if name == "encoder" else 2]:
                block = f"{kind}_attention_{layer}"
                modules[f"{block}/attention/query"] = f"{theirs}.q_proj"
                modules[f"{block}/memory/key"] = f"{theirs}.k_proj"
                modules[f"{block}/memory/value"] = f"{theirs}.v_proj"
                modules[f"{block}/attention/output"] = f"{theirs}.out_proj"
                modules[f"{block}/after/norm"] = f"{theirs}_layer_norm"
            for ours, theirs in modules.items():
                ours, theirs = f"{name}/{ours}", f"model.{name}.layers.{layer}.{theirs}"
                yield f"{ours}/{'scale' if ours.endswith('norm') else 'kernel'}", f"{theirs}.weight"
                yield f"{ours}/bias", f"{theirs}.bias"


def download(name: str) -> epath.Path:
    hub = import_optional("huggingface_hub", "huggingface")
    try:
        for weights in (_SAFETENSORS, _PICKLE):
            patterns = ["*.json", "*.spm", weights]
            directory = epath.Path(hub.snapshot_download(name, allow_patterns=patterns))
            if (directory / weights).exists():
                break
    except Exception as error:  # The hub's client raises many kinds.
        reason = str(error).strip().split("\n")[0]
        raise UserError(f"{name} is not a folder, and could not be downloaded: {reason}") from None
    return directory


def import_marian(directory: epath.Path) -> StoredModel:
    options = storage.read_json(directory / "config.json")
    if options.get("model_type") != "marian":
        raise UserError(f"{directory} holds a {options.get('model_type')} model, not a Marian one.")
    if (activation := options.get("activation_function", "gelu")) not in _ACTIVATIONS:
        raise UserError(f"{directory} uses the activation {activation}, which nmt-jax lacks.")
    if options.get("d_model", 0) % 2:
        raise UserError(f"{directory} has an odd d_model, whose sinusoids nmt-jax lacks.")
    options["activation_function"] = _ACTIVATIONS[activation]
    tensors = _read_tensors(directory)
    weights = _distinct_tables(tensors, options)
    config = build(
        ModelConfig,
        {ours: options.get(theirs, default) for ours, theirs, default in _OPTIONS}
        | {"norm": "post", "norm_epsilon": _NORM_EPSILON}
        | {"tie_embeddings": "source_table" not in weights}
        | {"tie_softmax": "output_table" not in weights},
    )
    vocab_size = len(weights["target_table"])
    weights["output_bias"] = tensors.get("final_logits_bias", np.zeros(vocab_size)).ravel()
    for ours, theirs in _layer_weights(config):
        if theirs in tensors and not ours.endswith("key/bias"):  # A key bias has no effect.
            weights[ours] = tensors[theirs].T
    generation = options | _optional_json(directory / "generation_config.json")
    # transformers divides a score by its length, as a negative penalty does here.
    search = {"beam_size": generation.get("num_beams") or 4, "length_penalty": -1}
    decode = build(DecodeConfig, search | {"max_length_ratio": 3})
    sizes = len(weights.get("source_table", weights["target_table"])), vocab_size
    tokenizers = _read_tokenizers(directory, generation, sizes)
    if is_opus_mt(target := tokenizers.target):
        # Marian has no padding token. The converter adds one, with a logit that was never trained.
        is_padding = np.arange(vocab_size) == target.special.bos
        weights["output_bias"] = np.where(is_padding, NEVER, weights["output_bias"])
    return StoredModel(config, decode, tokenizers, {}).with_weights(weights, str(directory))


def _optional_json(path: epath.Path) -> dict[str, Any]:
    return storage.read_json(path) if path.exists() else {}


def _read_tensors(directory: epath.Path) -> dict[str, np.ndarray]:
    if (directory / _SAFETENSORS).exists():
        safetensors = import_optional("safetensors", "huggingface")
        try:
            with safetensors.safe_open(os.fspath(directory / _SAFETENSORS), "numpy") as file:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise UserError(f"{directory / _SAFETENSORS} is damaged: {error}") from None
    if not (directory / _PICKLE).exists():
        raise UserError(f"{directory} has neither {_SAFETENSORS} nor {_PICKLE}.")
    torch = import_optional("torch", "huggingface")
    try:
        state = torch.load(os.fspath(directory / _PICKLE), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise UserError(f"{directory / _PICKLE} is damaged, or holds more than tensors.") from None
    return {name: tensor.detach().float().numpy() for name, tensor in state.items()}


def _distinct_tables(
    tensors: dict[str, np.ndarray], options: dict[str, Any]
) -> dict[str, np.ndarray]:
    """The config says what is tied. A file may hold a stale copy of a tied table under its name."""

    def first_stored(*names: str) -> np.ndarray:
        for name in names:
            if name in tensors:
                return tensors[name]
        raise UserError(f"The model's weights lack {names[0]}.")

    source, target, output = _TABLES.values()
    is_tied = options.get("tie_word_embeddings", True)
    if is_tied and options.get("share_encoder_decoder_embeddings", True):
        return {"target_table": first_stored(_SHARED, target, source, output)}
    tables = {"target_table": first_stored(target, output if is_tied else _SHARED)}
    others = {"source_table": first_stored(source, _SHARED)}
    if not is_tied:
        others["output_table"] = first_stored(output)
    return tables | {
        k: x for k, x in others.items() if not np.array_equal(x, tables["target_table"])
    }


def _read_tokenizers(
    directory: epath.Path, options: dict[str, Any], sizes: tuple[int, int]
) -> Tokenizers:
    settings = _optional_json(directory / "tokenizer_config.json")
    files = {"source": "vocab.json", "target": "vocab.json"}
    if settings.get("separate_vocabs"):
        files["target"] = "target_vocab.json"
    tokenizers = []
    for (side, file), size in zip(files.items(), sizes, strict=True):
        ids, path = storage.read_json(directory / file), directory / f"{side}.spm"
        by_id = {id: piece for piece, id in ids.items()}
        table = json.dumps([by_id.get(id, "") for id in range(max(size, max(by_id) + 1))]).encode()
        special = {}
        for role, default in (("unk", "<unk>"), ("eos", "</s>"), ("pad", "<pad>")):
            token = settings.get(f"{role}_token") or default
            special[role] = ids.get(token["content"] if isinstance(token, dict) else token)
        # The decoder starts from the padding token.
        start = options.get("decoder_start_token_id") if side == "target" else None
        bos = special["pad"] if start is None else start
        if None in (special["unk"], special["eos"], bos):
            raise UserError(f"{directory / file} lacks an unknown, end or padding token.")
        model = read_sentencepieces(path.read_bytes(), str(path)).model
        tokenizers.append(
            RenumberedPieces(model, table=table, unk=special["unk"], bos=bos, eos=special["eos"])
        )
    return Tokenizers(*tokenizers)


def export_marian(model: StoredModel, directory: epath.Path) -> None:
    config, (source, target) = model.config, model.tokenizers
    options = _marian_options(model)
    weights = model.weights
    tensors = {theirs: weights[ours] for ours, theirs in _TABLES.items() if ours in weights}
    if config.tie_embeddings and config.tie_softmax:
        tensors = {_SHARED: weights["target_table"]}
    else:
        tensors.setdefault(_TABLES["source_table"], weights["target_table"])
    tensors["final_logits_bias"] = weights["output_bias"][None]
    for ours, theirs in _layer_weights(config):
        tensors[theirs] = weights.get(ours, np.zeros(config.decoder.width, np.float32)).T
    save = import_optional("safetensors.numpy", "huggingface").save
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    storage.write_bytes(directory / _SAFETENSORS, save(tensors, metadata={"format": "pt"}))

    separate = source.pieces != target.pieces
    files = {"source": "vocab.json", "target": "target_vocab.json" if separate else "vocab.json"}
    for side, tokenizer in model.tokenizers._asdict().items():
        storage.write_bytes(directory / f"{side}.spm", tokenizer.model)
        ids = {piece: id for id, piece in enumerate(tokenizer.pieces) if piece}
        storage.write_json(directory / files[side], ids)
    unk, bos, eos = (source.pieces[id] for id in dataclasses.astuple(source.special))
    tokens = {"unk_token": unk, "pad_token": bos, "eos_token": eos}
    storage.write_json(
        directory / "tokenizer_config.json",
        {"tokenizer_class": "MarianTokenizer", "separate_vocabs": separate} | tokens,
    )
    token_ids = {
        "decoder_start_token_id": target.special.bos,
        "pad_token_id": min(source.special.bos, target.special.bos),
        "eos_token_id": target.special.eos,
        "forced_eos_token_id": target.special.eos,
    }
    banned = [[id] for id in target.banned_ids()]
    search = {"num_beams": model.decode.beam_size, "max_length": 512, "bad_words_ids": banned}
    storage.write_json(directory / "generation_config.json", token_ids | search)
    storage.write_json(directory / "config.json", options | token_ids)


def _marian_options(model: StoredModel) -> dict[str, Any]:
    config, name = model.config, "Hugging Face's Marian"
    check_standard_transformer(model, name, norms=("post",))
    require(config.norm_epsilon == _NORM_EPSILON, name, f"model.norm_epsilon={_NORM_EPSILON}")
    positions = {config.encoder.positions, config.decoder.positions}
    even = config.decoder.width % 2 == 0
    require(positions == {"sinusoidal"} and even, name, "sinusoidal positions of an even width")
    pieces = all(isinstance(tokenizer, SentencePieces) for tokenizer in model.tokenizers)
    require(pieces, name, "SentencePiece tokenizers")
    settings, options = flatten(config) | {"width": config.decoder.width}, dict[str, Any]()
    for ours, theirs, _ in _OPTIONS:
        same = options.setdefault(theirs, settings[ours]) == settings[ours]
        require(same or "dropout" in ours, name, f"one {re.sub('.*[.]', '', ours)} for both sides")
    return options | {
        "model_type": "marian",
        "architectures": ["MarianMTModel"],
        "vocab_size": model.tokenizers.source.size,
        "decoder_vocab_size": model.tokenizers.target.size,
        "share_encoder_decoder_embeddings": config.tie_embeddings and config.tie_softmax,
        "tie_word_embeddings": config.tie_softmax,
        "max_position_embeddings": 1024,
    }
