"""The families that share BART's names: Marian, Pegasus, M2M100 with NLLB, and mBART."""

from collections.abc import Iterator
from typing import ClassVar

from nmt_jax.config import ModelConfig, Settings, flatten
from nmt_jax.interop.huggingface import family
from nmt_jax.interop.huggingface.family import STACKS, Options
from nmt_jax.interop.huggingface.folder import Tensors
from nmt_jax.models.weights import Arrays

# Our name, theirs, and their usual default.
_OPTIONS = (
    ("width", "d_model", 1024),
    ("dropout", "dropout", 0.1),
    ("attention_dropout", "attention_dropout", 0.0),
    *((f"{side}.layers", f"{side}_layers", 12) for side in STACKS),
    *((f"{side}.feed_forward", f"{side}_ffn_dim", 4096) for side in STACKS),
    *((f"{side}.self_attention.heads", f"{side}_attention_heads", 16) for side in STACKS),
    ("decoder.attention.heads", "decoder_attention_heads", 16),
    *((f"{side}.scale_embeddings", "scale_embedding", False) for side in STACKS),
    *((f"{side}.activation_dropout", "activation_dropout", 0.0) for side in STACKS),
)
_SHARED, _OUTPUT = "model.shared.weight", "lm_head.weight"
_SOURCE, _TARGET = (f"model.{side}.embed_tokens.weight" for side in STACKS)


class _LikeBart(family.Family):
    own_defaults: ClassVar[Options] = {}

    def settings(self, options: Options) -> Settings:
        options = self.own_defaults | options
        activation = family.our_activation(options.get("activation_function", "gelu"))
        settings = {ours: options.get(theirs, default) for ours, theirs, default in _OPTIONS}
        return settings | family.on_both_sides(activation=activation)

    def options(self, config: ModelConfig) -> Options:
        side = config.decoder
        settings = flatten(config) | {"width": side.width}
        return {theirs: settings[ours] for ours, theirs, _ in _OPTIONS} | {
            "activation_function": family.their_activation(side.activation),
            "max_position_embeddings": side.max_positions if side.positions == "learned" else 1024,
            "tie_word_embeddings": config.tie_embeddings and config.tie_softmax,
            "encoder_layerdrop": 0.0,
            "decoder_layerdrop": 0.0,
        }

    def names(self, config: ModelConfig) -> Iterator[tuple[str, str]]:
        for name, embedding in zip(STACKS, ("source_embedding", "target_embedding"), strict=True):
            side, modules = getattr(config, name), dict[str, str]()
            norm = "before/norm" if "norm" in side.before_block else "after/norm"
            attentions = [("self", "self_attn"), ("cross", "encoder_attn")]
            for layer in range(side.layers):
                theirs = f"model.{name}.layers.{layer}"
                for kind, module in attentions[: 1 + (name == "decoder")]:
                    ours = f"{name}/{kind}_attention_{layer}"
                    projections = "q_proj", "k_proj", "v_proj", "out_proj"
                    modules |= family.attention_names(ours, f"{theirs}.{module}", *projections)
                    modules[f"{ours}/{norm}"] = f"{theirs}.{module}_layer_norm"
                for own, other in (("inner", "fc1"), ("output", "fc2"), (norm, "final_layer_norm")):
                    modules[f"{name}/feed_forward_{layer}/{own}"] = f"{theirs}.{other}"
            if "norm" in side.before_block:
                modules[f"{name}/last/norm"] = f"model.{name}.layer_norm"
            if side.embedding_norm:
                modules[f"{embedding}/norm"] = f"model.{name}.layernorm_embedding"
            yield from family.weight_names(modules, biases=True)
            if side.positions == "learned":
                yield f"{embedding}/position_table", f"model.{name}.embed_positions.weight"
        if config.output_bias:
            yield "output_bias", "final_logits_bias"

    def table_names(self, tensors: Tensors, options: Options) -> tuple[str, str, str]:
        """The config decides. A file may hold a stale copy of a tied table under its name."""
        is_tied, first = options.get("tie_word_embeddings", True), tensors.first_name
        if is_tied and options.get("share_encoder_decoder_embeddings", True):
            return (first(_SHARED, _TARGET, _SOURCE, _OUTPUT),) * 3
        target = first(_TARGET, _OUTPUT if is_tied else _SHARED)
        return first(_SOURCE, _SHARED), target, target if is_tied else _OUTPUT

    def tables(self, weights: Arrays, config: ModelConfig) -> Arrays:
        target = weights["target_table"]
        if config.tie_embeddings and config.tie_softmax:
            return {_SHARED: target}
        source, output = (weights.get(name, target) for name in ("source_table", "output_table"))
        return {_SHARED: target, _SOURCE: source, _TARGET: target, _OUTPUT: output}


class Marian(_LikeBart):
    """OPUS-MT: post-norm, and the only one whose two sides can have their own vocabularies."""

    model_type, architecture, tokenizer_class = "marian", "MarianMTModel", "MarianTokenizer"

    def settings(self, options: Options) -> Settings:
        return super().settings(options) | {"norm": "post"}

    def options(self, config: ModelConfig) -> Options:
        return super().options(config) | {
            "share_encoder_decoder_embeddings": config.tie_embeddings and config.tie_softmax,
            "tie_word_embeddings": config.tie_softmax,
        }

    def tables(self, weights: Arrays, config: ModelConfig) -> Arrays:
        tables = super().tables(weights, config)
        spare = [_SHARED] * (len(tables) > 1) + [_OUTPUT] * config.tie_softmax
        return {name: table for name, table in tables.items() if name not in spare}


class Pegasus(_LikeBart):
    """Marian with its norms before the blocks, which is our default Transformer."""

    model_type, architecture = "pegasus", "PegasusForConditionalGeneration"
    tokenizer_class = "PegasusTokenizer"


class M2M100(_LikeBart):
    """NLLB too."""

    model_type, architecture = "m2m_100", "M2M100ForConditionalGeneration"
    tokenizer_class = "M2M100Tokenizer"
    own_defaults: ClassVar[Options] = {
        "activation_function": "relu",
        "attention_dropout": 0.1,
        "scale_embedding": True,
    }

    def settings(self, options: Options) -> Settings:
        offset = options.get("pad_token_id", 1) + 1
        positions = family.on_both_sides(positions="sinusoidal_inclusive", position_offset=offset)
        return super().settings(options) | positions | {"output_bias": False}


class MBart(_LikeBart):
    model_type, architecture = "mbart", "MBartForConditionalGeneration"
    tokenizer_class = "MBart50Tokenizer"

    def settings(self, options: Options) -> Settings:
        return super().settings(options) | family.on_both_sides(
            positions="learned",
            max_positions=options.get("max_position_embeddings", 1024),
            position_offset=2,
            scale_positions=False,
            embedding_norm=True,
        )
