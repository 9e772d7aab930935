"""NJUNMT's variables as our weights."""

import numpy as np

from nmt_jax.config.model import AttentionConfig, CellConfig, ModelConfig, SideConfig
from nmt_jax.errors import UserError
from nmt_jax.interop.njunmt.model import ATTENTIONS, DECODERS, ENCODERS
from nmt_jax.models.weights import Arrays

_LSTM_NORMS = {
    "input": "input",
    "transform": "candidate",
    "forget": "forget",
    "output": "output",
    "state": "state",
}


def _class_name(kind: str, classes: dict[str, str]) -> str:
    return next(name for name, ours in classes.items() if ours == kind)


class _Converter:
    """Each method takes the original's scope first, and ours second."""

    def __init__(self, variables: Arrays, config: ModelConfig) -> None:
        self.left, self.weights, self._config = dict(variables), Arrays(), config

    def take(self, name: str) -> np.ndarray:
        if name not in self.left:
            raise UserError(f"The configuration calls for a variable {name}, which is missing.")
        return self.left.pop(name)

    def norm(self, theirs: str, ours: str, offset: bool = True) -> None:
        self.weights[f"{ours}/scale"], bias = (
            self.take(f"{theirs}/gamma"),
            self.take(f"{theirs}/beta"),
        )
        if offset:
            self.weights[f"{ours}/bias"] = bias

    def feed_forward(self, theirs: str, ours: str, offset: bool = True) -> None:
        self.weights[f"{ours}/kernel"], bias = self.take(f"{theirs}/W"), self.take(f"{theirs}/b")
        if offset or self._config.dense_norm:
            self.weights[f"{ours}/bias"] = bias
        if self._config.dense_norm:
            self.norm(f"{theirs}/ln", f"{ours}/norm", offset)

    def linear(self, theirs: str, *ours: str, key_size: int = 0) -> None:
        """Splits a fused layer: each part but the last is `key_size` wide."""
        cuts = key_size * np.arange(1, len(ours))
        kernels = np.split(self.take(f"{theirs}/kernel")[0, 0], cuts, axis=1)
        biases = np.split(self.take(f"{theirs}/bias"), cuts)
        for name, kernel, bias in zip(ours, kernels, biases, strict=True):
            self.weights[f"{name}/kernel"] = kernel
            if not name.endswith("/key"):  # A key bias has no effect, so we have none.
                self.weights[f"{name}/bias"] = bias

    def cell(
        self, theirs: str, ours: str, cell: CellConfig, input: str, fed_back: str | None = None
    ) -> None:
        """Splits each kernel's rows between the input, any fed-back context and the cell."""
        if cell.kind == "gru":
            parts = {name: f"{theirs}/gru_cell/{name}" for name in ("gates", "candidate")}
        else:
            scopes = ("lstm_cell", "basic_lstm_cell", "layer_norm_basic_lstm_cell")
            found = [name for name in scopes if f"{theirs}/{name}/kernel" in self.left]
            parts = {"lstm": f"{theirs}/{(found or scopes)[0]}"}
        for name, scope in parts.items():
            rows, self.weights[f"{ours}/{name}/kernel"] = np.split(
                self.take(f"{scope}/kernel"), [-cell.size]
            )
            if fed_back:
                rows, context_rows = np.split(rows, [self._config.decoder.width])
                self.weights[f"{fed_back}/{name}/kernel"] = context_rows
            self.weights[f"{input}/{name}/kernel"] = rows
            if cell.kind == "layer_norm_lstm":
                for their_norm, our_norm in _LSTM_NORMS.items():
                    self.norm(f"{scope}/{their_norm}", f"{ours}/{our_norm}_norm")
            else:
                self.weights[f"{input}/{name}/bias"] = self.take(f"{scope}/bias")

    def embeddings(self) -> None:
        config = self._config
        sides = (("input", "source", config.encoder), ("target", "target", config.decoder))
        for theirs, ours, side in sides:
            scope = f"{theirs}_symbol_modality/shared"
            if f"{scope}/weights" not in self.left:
                scope = f"{theirs}_symbol_modality/{theirs}_emb"
            self.weights[f"{ours}_table"] = self.take(f"{scope}/weights")
            if side.positions == "learned":
                self.weights[f"{ours}_embedding/position_table"] = self.take(
                    f"{scope}/position_emb"
                )
        scope = "target_symbol_modality/" + ("shared" if config.tie_softmax else "softmax")
        self.weights["output_bias"] = self.take(f"{scope}/b")
        if not config.tie_softmax:
            self.weights["output_table"] = self.take(f"{scope}/W").T

    def rnn_encoder(self, theirs: str) -> None:
        encoder = self._config.encoder
        two_way = {"unidirectional": 0, "bidirectional_bottom": 1}.get(encoder.kind, encoder.layers)
        for layer in range(encoder.layers):
            scopes = {"forward": f"{theirs}/stacked_rnn_cell/cell_{layer - two_way}"}
            if layer < two_way:
                both = f"{theirs}/cell_0/bidirectional_rnn"
                scopes = {
                    direction: f"{both}/{short}/stacked_rnn_cell/cell_{layer}"
                    for direction, short in (("forward", "fw"), ("backward", "bw"))
                }
            ours = f"encoder/layer_{layer}"
            for direction, scope in scopes.items():
                self.cell(scope, f"{ours}/cells/{direction}", encoder.cell, f"{ours}/{direction}")

    def rnn_decoder(self, theirs: str) -> None:
        decoder, bridge, step = self._config.decoder, self._config.bridge, "decoder/recurrence"
        stack, first_input = f"{theirs}/stacked_rnn_cell", "decoder/input"
        if decoder.kind == "conditional":
            self.cell(theirs, f"{step}/query_cell", decoder.cell, first_input)
            stack, first_input = f"{theirs}/stacked_r_rnn_cell", f"{step}/context_input"
        for layer in range(decoder.layers):
            input = f"{step}/input_{layer}" if layer else first_input
            fed_back = (
                f"{step}/context_input" if decoder.kind == "attention" and not layer else None
            )
            self.cell(
                f"{stack}/cell_{layer}", f"{step}/cell_{layer}", decoder.cell, input, fed_back
            )
        self.feed_forward(f"{theirs}/ff_logit_lstm", "decoder/readout/hidden")
        if decoder.kind != "attention":
            self.feed_forward(f"{theirs}/ff_logit_prev", "decoder/readout/embedding")
        if decoder.kind != "simple":
            self.feed_forward(f"{theirs}/ff_logit_ctx", "decoder/readout/context")
            self.rnn_attention(theirs, f"{step}/attention", decoder.attention)
        if bridge.kind == "learned":
            state = self.take(f"{theirs}/VariableBridge/init_state/init_states")
            self.weights["decoder/bridge/state"] = state
        elif bridge.kind == "initial_state":
            self.feed_forward(
                f"{theirs}/InitialStateBridge/init_state_trans", "decoder/bridge/projection"
            )

    def rnn_attention(self, decoder: str, ours: str, attention: AttentionConfig) -> None:
        theirs = f"{decoder}/{_class_name(attention.kind, ATTENTIONS)}"
        self.feed_forward(
            f"{theirs}/ff_att_keys", "decoder/memory/key", attention.kind == "additive"
        )
        if attention.kind == "additive":
            self.feed_forward(f"{theirs}/ff_att_query", f"{ours}/query")
            self.weights[f"{ours}/score_vector"] = self.take(f"{theirs}/v_att")
        else:
            self.linear(f"{theirs}/q_transform", f"{ours}/query")
            self.linear(f"{theirs}/v_transform", "decoder/memory/value")
            self.linear(f"{theirs}/output_transform", f"{ours}/output")

    def transformer(self, theirs: str, ours: str, side: SideConfig) -> None:
        for layer in range(side.layers):
            scope = f"{theirs}/layer_{layer}"
            blocks = {"self_attention": "self_attention", "ffn": "feed_forward"}
            blocks |= {"encdec_attention": "cross_attention"} if ours == "decoder" else {}
            for their_block, our_block in blocks.items():
                self.block(f"{scope}/{their_block}", f"{ours}/{our_block}_{layer}", side)
        if "norm" in side.before_block:
            self.norm(f"{theirs}/layer_prepostprocess/ln", f"{ours}/last/norm")

    def block(self, theirs: str, ours: str, side: SideConfig) -> None:
        shared_norm = {k: v for k, v in self.left.items() if k.startswith(f"{theirs}/layer_pre")}
        for place, steps in (("before", side.before_block), ("after", side.after_block)):
            if "norm" in steps:  # With a norm in both places, the original trains one for both.
                self.left |= shared_norm
                self.norm(f"{theirs}/layer_prepostprocess/ln", f"{ours}/{place}/norm")
        if theirs.endswith("ffn"):
            self.linear(f"{theirs}/conv_hidden_relu/conv1", f"{ours}/inner")
            self.linear(f"{theirs}/conv_hidden_relu/conv2", f"{ours}/output")
            return
        scope = f"{theirs}/MultiHeadAttention"
        query, *memory = f"{ours}/attention/query", f"{ours}/memory/key", f"{ours}/memory/value"
        if theirs.endswith("self_attention"):
            self.linear(f"{scope}/qkv_transform", query, *memory, key_size=side.self_attention.size)
        else:
            self.linear(f"{scope}/q_transform", query)
            self.linear(
                f"{scope}/kv_transform", *memory, key_size=self._config.decoder.attention.size
            )
        self.linear(f"{scope}/output_transform", f"{ours}/attention/output")


def convert_weights(variables: Arrays, config: ModelConfig) -> Arrays:
    """`variables` are named without the problem's name in front."""
    converter = _Converter(variables, config)
    converter.embeddings()
    encoder = _class_name(config.encoder.kind, ENCODERS)
    decoder = _class_name(config.decoder.kind, DECODERS)
    if config.encoder.recurrent:
        converter.rnn_encoder(encoder)
    else:
        converter.transformer(encoder, "encoder", config.encoder)
    if config.decoder.recurrent:
        converter.rnn_decoder(decoder)
    else:
        converter.transformer(decoder, "decoder", config.decoder)
    # A Transformer decoder ignores the bridge, whatever variables that has.
    if unused := [
        name for name in converter.left if config.decoder.recurrent or "Bridge/" not in name
    ]:
        raise UserError(f"The configuration has no use for the variable {min(unused)}.")
    return converter.weights
