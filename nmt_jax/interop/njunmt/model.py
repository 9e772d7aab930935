"""NJUNMT's `model_params` as our model settings."""

from nmt_jax.config import Settings, flatten
from nmt_jax.errors import UserError
from nmt_jax.interop.njunmt.yaml_files import Section, merge

ENCODERS = {
    "UnidirectionalRNNEncoder": "unidirectional",
    "StackBidirectionalRNNEncoder": "stacked_bidirectional",
    "BiUnidirectionalRNNEncoder": "bidirectional_bottom",
    "TransformerEncoder": "transformer",
}
DECODERS = {
    "SimpleDecoder": "simple",
    "AttentionDecoder": "attention",
    "CondAttentionDecoder": "conditional",
    "TransformerDecoder": "transformer",
}
ATTENTIONS = {"BahdanauAttention": "additive", "MultiHeadAttention": "multi_head"}
_BRIDGES = {
    "ZeroBridge": "zero",
    "PassThroughBridge": "pass_through",
    "InitialStateBridge": "initial_state",
    "VariableBridge": "learned",
}
_CELLS = {
    "GRUCell": "gru",
    "LSTMCell": "lstm",
    "BasicLSTMCell": "lstm",
    "LayerNormBasicLSTMCell": "layer_norm_lstm",
}
_INITIALIZERS = {
    "random_uniform": "uniform",
    "uniform_unit_scaling": "glorot_uniform",
    "normal_unit_scaling": "glorot_normal",
}
_POSITIONS = {None: "none", "emb": "learned", "sinusoids": "sinusoidal_inclusive"}
_STEPS = {"n": "norm", "d": "dropout", "a": "add"}


def model_settings(top: Section, params: Section, trained: bool) -> Settings:
    """The original lets source options leak to the target, which a `trained` model depends on."""
    models = {"SequenceToSequence": False, "AttentionSeq2Seq": False, "Transformer": True}
    encoder, decoder, initializer = (
        ("TransformerEncoder", "TransformerDecoder", "uniform_unit_scaling")
        if top.choice("model", "SequenceToSequence", models)
        else ("StackBidirectionalRNNEncoder", "CondAttentionDecoder", "random_uniform")
    )
    initializer = params.choice("initializer", initializer, _INITIALIZERS)
    common, for_source, for_target = (
        Section(params.raw(key), params.path(key)).values
        for key in ("modality.params", "modality.source.params", "modality.target.params")
    )
    for_source = merge(common, for_source)
    source = params.child(for_source, "modality.params")
    target = params.child(merge(for_source if trained else common, for_target), "modality.params")
    model = {
        "initializer": initializer,
        "norm_epsilon": 1e-6,
        "dense_norm": params.get("fflayers.layer_norm", False),
        "tie_embeddings": False,
        "tie_softmax": target.get("share_embedding_and_softmax_weights", False),
        "logit_dropout": target.dropout("dropout_logit_keep_prob"),
        "encoder": _embedding(source, params.get("embedding.dim.source", 512), initializer),
        "decoder": _embedding(target, params.get("embedding.dim.target", 512), initializer),
        "bridge": _bridge(params),
    }
    target.ignore("the loss is always cross-entropy", "loss")
    for output_option in ("share_embedding_and_softmax_weights", "dropout_logit_keep_prob", "loss"):
        source.raw(output_option)
    for name, default, kinds in (("encoder", encoder, ENCODERS), ("decoder", decoder, DECODERS)):
        side, options = model[name], params.section(f"{name}.params")
        side["kind"] = params.choice(f"{name}.class", default, kinds)
        if side["kind"] == "transformer":
            side |= _transformer(options, side["width"], is_decoder=name == "decoder")
        else:
            side |= _cells(
                options.section("rnn_cell"), 1 + (side["kind"] == "bidirectional_bottom")
            )
            side |= _rnn_decoder(options, side["kind"]) if name == "decoder" else {}
    return flatten(model, "model.")


def _embedding(modality: Section, width: int, initializer: str) -> Settings:
    scalings = {None: False, "sqrt_depth": True}
    initializers = {None: initializer, "random_uniform": "uniform", "random_normal": "normal"}
    return {
        "width": width,
        "positions": modality.choice("timing", None, _POSITIONS),
        "scale_embeddings": modality.choice("multiply_embedding_mode", None, scalings),
        "embedding_initializer": modality.choice("initializer", None, initializers),
    }


def _bridge(params: Section) -> Settings:
    options = params.section("bridge.params")
    activations = {name: name for name in ("tanh", "relu", "sigmoid", "identity")}
    return {
        "kind": params.choice("bridge.class", "ZeroBridge", _BRIDGES),
        "input": options.get("bridge_input", "outputs"),
        "direction": options.get("direction", "backward"),
        "activation": options.choice("activation", "tanh", activations),
    }


def _cells(rnn: Section, default_layers: int) -> Settings:
    kind, options = rnn.choice("cell_class", "LSTMCell", _CELLS), rnn.section("cell_params")
    cell = {
        "kind": kind,
        "size": options.get("num_units", 0),
        "input_dropout": rnn.dropout("dropout_input_keep_prob"),
        "state_dropout": rnn.dropout("dropout_state_keep_prob"),
    }
    if not cell["size"]:
        raise UserError(f"{options.path('num_units')} is required.")
    if kind != "gru":
        cell["forget_bias"] = options.get("forget_bias", 1.0)
    if kind == "layer_norm_lstm":
        cell["candidate_dropout"] = options.dropout("dropout_keep_prob")
        cell["kind"] = kind if options.get("layer_norm", True) else "lstm"
        options.ignore("layer norm starts with gain 1 and shift 0", "norm_gain", "norm_shift")
    for key in ("use_peepholes", "num_proj", "cell_clip", "activation"):
        if options.raw(key) and (kind == "lstm" or key == "activation"):
            raise UserError(f"{options.path(key)} changes the cell in a way that nmt-jax lacks.")
    options.ignore_the_rest("this cell has no such setting")
    return {"layers": rnn.get("num_layers", default_layers), "cell": cell}


def _attention(options: Section, kind: str = "multi_head") -> Settings:
    size = options.get("num_units", 512)
    if kind == "additive":
        return {
            "kind": kind,
            "size": size,
            "dropout": options.dropout("dropout_attention_keep_prob"),
        }
    options.choice("attention_type", "dot_product", {"dot_product": None})
    return {
        "kind": kind,
        "heads": options.get("num_heads", 8),
        "size": options.get("attention_key_depth", size),
        "value_size": options.get("attention_value_depth", size),
        "output_size": options.get("output_depth", size),
        "dropout": options.dropout("dropout_attention_keep_prob", 0.9),
    }


def _rnn_decoder(options: Section, kind: str) -> Settings:
    settings: Settings = {
        "readout_size": options.get("logits_dimension", 512),
        "hidden_dropout": options.dropout("dropout_hidden_keep_prob"),
        "embedding_dropout": options.dropout("dropout_embedding_keep_prob"),
    }
    if kind != "simple":
        attention = options.choice("attention.class", "BahdanauAttention", ATTENTIONS)
        settings["attention"] = _attention(options.section("attention.params"), attention)
        settings["key_dropout"] = options.dropout("dropout_context_keep_prob")
    return settings


def _transformer(options: Section, width: int, is_decoder: bool) -> Settings:
    if options.get("num_hidden_units", 512) != width:
        raise UserError(
            f"{options.path('num_hidden_units')} must equal the embedding size, {width}."
        )
    return {
        "layers": options.get("num_layers", 6),
        "feed_forward": options.get("num_filter_units", 2048),
        "dropout": options.dropout("layer_prepostprocess_dropout_keep_prob", 0.9),
        "activation_dropout": options.dropout("dropout_relu_keep_prob", 0.9),
        "before_block": _steps(options, "layer_preprocess_sequence", "n", allowed="nd"),
        "after_block": _steps(options, "layer_postprocess_sequence", "da", allowed="nda"),
        "self_attention": _attention(options.section("selfattention.params")),
        "attention": _attention(options.section("attention.params")) if is_decoder else None,
    }


def _steps(options: Section, key: str, default: str, allowed: str) -> tuple[str, ...]:
    letters = options.get(key, default).replace("none", "")
    if not set(letters) <= set(allowed):
        raise UserError(f"{options.path(key)} can have the letters {allowed}, not {letters!r}.")
    return tuple(_STEPS[letter] for letter in letters)
