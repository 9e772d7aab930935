"""T5 1.0 and 1.1, Flan-T5, mT5 and MADLAD-400."""

from collections.abc import Iterator

from nmt_jax.config import ModelConfig, Settings
from nmt_jax.interop.huggingface import family
from nmt_jax.interop.huggingface.family import STACKS, Options
from nmt_jax.interop.huggingface.folder import Tensors
from nmt_jax.models.weights import Arrays

_INPUT_TABLES = "shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
_OUTPUT_TABLE = "lm_head.weight"


class T5(family.Family):
    model_type, architecture, tokenizer_class = "t5", "T5ForConditionalGeneration", "T5Tokenizer"

    def settings(self, options: Options) -> Settings:
        get = options.get
        kind, heads = get("feed_forward_proj", "relu"), get("num_heads", 8)
        activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        attention = {"size": heads * get("d_kv", 64)}
        return {
            "width": get("d_model", 512),
            "layers": get("num_layers", 6),
            "decoder.layers": get("num_decoder_layers") or get("num_layers", 6),
            "heads": heads,
            "feed_forward": get("d_ff", 2048),
            "norm_kind": "rms",
            "norm_epsilon": get("layer_norm_epsilon", 1e-6),
            "biases": False,
            "scale_queries": False,
            # Version 5 of `transformers` calls every T5 tied, and saves this apart.
            "scale_output": get("scale_decoder_outputs", get("tie_word_embeddings") is not False),
            "dropout": get("dropout_rate", 0.1),
            "decoder.attention.size": attention["size"],
        } | family.on_both_sides(
            positions="relative",
            relative_buckets=get("relative_attention_num_buckets", 32),
            relative_distance=get("relative_attention_max_distance", 128),
            scale_embeddings=False,
            activation=family.our_activation(activation),
            gated=kind.startswith("gated-"),
            self_attention=attention,
        )

    def options(self, config: ModelConfig) -> Options:
        side, attention = config.decoder, config.decoder.attention
        kind = "gated-" * side.gated + family.their_activation(side.activation)
        return {
            "d_model": side.width,
            "num_layers": config.encoder.layers,
            "num_decoder_layers": side.layers,
            "num_heads": attention.heads,
            "d_kv": attention.size // attention.heads,
            "d_ff": side.feed_forward,
            "feed_forward_proj": kind.replace("gated-gelu_new", "gated-gelu"),
            "layer_norm_epsilon": config.norm_epsilon,
            "relative_attention_num_buckets": side.relative_buckets,
            "relative_attention_max_distance": side.relative_distance,
            "dropout_rate": side.dropout,
            "tie_word_embeddings": config.scale_output,
        }

    def names(self, config: ModelConfig) -> Iterator[tuple[str, str]]:
        for name in STACKS:
            side, modules = getattr(config, name), {f"{name}/last/norm": f"{name}.final_layer_norm"}
            attentions = [("self", "SelfAttention"), ("cross", "EncDecAttention")]
            attentions = attentions[: 1 + (name == "decoder")]
            for layer in range(side.layers):
                for index, (kind, module) in enumerate(attentions):
                    ours = f"{name}/{kind}_attention_{layer}"
                    theirs = f"{name}.block.{layer}.layer.{index}"
                    modules |= family.attention_names(ours, f"{theirs}.{module}", *"qkvo")
                    modules[f"{ours}/before/norm"] = f"{theirs}.layer_norm"
                ours = f"{name}/feed_forward_{layer}"
                theirs = f"{name}.block.{layer}.layer.{len(attentions)}"
                modules[f"{ours}/before/norm"] = f"{theirs}.layer_norm"
                inner = {"inner": "wi_0", "gated": "wi_1"} if side.gated else {"inner": "wi"}
                for own, other in (inner | {"output": "wo"}).items():
                    modules[f"{ours}/{own}"] = f"{theirs}.DenseReluDense.{other}"
            yield from family.weight_names(modules, biases=False)
            first_attention = f"{name}.block.0.layer.0.SelfAttention"
            yield f"{name}/relative_bias/table", f"{first_attention}.relative_attention_bias.weight"

    def table_names(self, tensors: Tensors, options: Options) -> tuple[str, str, str]:
        """The tensors decide. MADLAD-400 stores its input table under the decoder's name alone."""
        shared = tensors.first_name(*_INPUT_TABLES)
        source, target = (tensors.first_name(name, shared) for name in _INPUT_TABLES[1:])
        is_untied = _OUTPUT_TABLE in tensors or options.get("tie_word_embeddings") is False
        return source, target, _OUTPUT_TABLE if is_untied else target

    def tables(self, weights: Arrays, config: ModelConfig) -> Arrays:
        target = weights["target_table"]
        tables = {_INPUT_TABLES[0]: target}
        if not config.tie_embeddings:
            tables |= dict(zip(_INPUT_TABLES[1:], (weights["source_table"], target), strict=True))
        if not (config.tie_softmax and config.scale_output):
            tables[_OUTPUT_TABLE] = weights.get("output_table", target)
        return tables


class MT5(T5):
    model_type, architecture = "mt5", "MT5ForConditionalGeneration"

    def settings(self, options: Options) -> Settings:
        defaults = {
            "feed_forward_proj": "gated-gelu",
            "num_layers": 8,
            "num_heads": 6,
            "d_ff": 1024,
        }
        return super().settings(defaults | options) | {"scale_output": False}
