"""The options of a model. Each part follows the model-wide value unless it is given its own."""

from dataclasses import dataclass

from nmt_jax.config.options import Like, option, rate
from nmt_jax.errors import UserError

CELLS = ("gru", "lstm", "layer_norm_lstm")
ENCODERS = (
    "transformer",
    "bidirectional",
    "stacked_bidirectional",
    "bidirectional_bottom",
    "unidirectional",
)
DECODERS = ("transformer", "conditional", "attention", "simple")
BRIDGES = ("zero", "pass_through", "initial_state", "learned")
ATTENTIONS = ("multi_head", "additive", "multiplicative")
ACTIVATIONS = ("relu", "swish", "gelu", "gelu_tanh")
INITIALIZERS = ("glorot_uniform", "glorot_normal", "uniform")


def _by_kind(transformer: str, recurrent: str) -> Like:
    return Like(
        "kind",
        lambda kind: transformer if kind == "transformer" else recurrent,
        f"`{transformer}` in a Transformer, else `{recurrent}`",
    )


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    kind: str = option(_by_kind("multi_head", "additive"), "How keys are scored.", *ATTENTIONS)
    heads: int = option(Like("heads"), "Heads of multi-head attention.", low=1)
    size: int = option(Like("width"), "Size of queries and keys, over all heads.", low=1)
    value_size: int = option(Like("size"), "Size of multi-head values, over all heads.", low=1)
    output_size: int = option(Like("width"), "Size of multi-head attention's result.", low=1)
    scale_queries: bool = option(Like("scale_queries"), "By one over the root of a head's size.")
    dropout: float = rate(Like("attention_dropout"), "Dropout on the attention weights.")


@dataclass(frozen=True, kw_only=True)
class CellConfig:
    kind: str = option(Like("cell"), "The recurrent cell.", *CELLS)
    size: int = option(Like("hidden_size"), "Size of its state.", low=1)
    input_dropout: float = rate(Like("dropout"), "Dropout on its input.")
    state_dropout: float = rate(0.0, "Dropout on the state that it carries forward.")
    candidate_dropout: float = rate(0.0, "Dropout on an LSTM's candidate memory.")
    forget_bias: float = option(1.0, "Added to an LSTM's forget gate.")


@dataclass(frozen=True, kw_only=True)
class SideConfig:
    """What an encoder and a decoder have in common."""

    kind: str
    width: int = option(Like("width"), "Size of embeddings and Transformer layers.", low=1)
    layers: int = option(Like("layers"), "Depth.", low=1, high=1000)
    dropout: float = rate(Like("dropout"), "Dropout on a Transformer's input and residuals.")
    positions: str = option(
        _by_kind("sinusoidal", "none"),
        "Position signal. The slowest wave of `sinusoidal_inclusive` has exactly rate 1/10,000. "
        "`relative` is a learned bias on self-attention, as in T5.",
        *("sinusoidal", "sinusoidal_inclusive", "learned", "relative", "none"),
    )
    max_positions: int = option(300, "Learned positions.", low=2)
    position_offset: int = option(0, "The first token's position.", low=0)
    relative_buckets: int = option(32, "Distances that `relative` tells apart.", low=4, high=1024)
    relative_distance: int = option(128, "All those from here on count as one.", low=2)
    scale_embeddings: bool = option(True, "Multiply embeddings by the root of their size.")
    scale_positions: bool = option(True, "That factor applies to learned positions too.")
    embedding_norm: bool = option(False, "A norm after the embeddings and positions.")
    embedding_initializer: str = option("normal", "For embeddings.", "normal", *INITIALIZERS)
    feed_forward: int = option(Like("feed_forward"), "Inner size of feed-forward blocks.", low=1)
    activation: str = option("relu", "Inside feed-forward blocks.", *ACTIVATIONS)
    gated: bool = option(False, "The activation is multiplied by a second projection.")
    activation_dropout: float = rate(0.0, "Dropout inside feed-forward blocks.")
    before_block: tuple[str, ...] = option(
        Like("norm", lambda norm: ("norm",) if norm == "pre" else (), "by `norm`"),
        "Steps before each Transformer block, and once more after the last.",
        *("norm", "dropout"),
    )
    after_block: tuple[str, ...] = option(
        Like("norm", lambda norm: ("dropout", "add") + ("norm",) * (norm == "post"), "by `norm`"),
        "Steps after each Transformer block.",
        *("dropout", "add", "norm"),
    )
    self_attention: AttentionConfig
    cell: CellConfig

    @property
    def recurrent(self) -> bool:
        return self.kind != "transformer"

    @property
    def longest(self) -> float:
        """The most tokens that this side can read."""
        return self.max_positions if self.positions == "learned" else float("inf")


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(SideConfig):
    kind: str = option("transformer", "The encoder.", *ENCODERS)


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(SideConfig):
    kind: str = option("transformer", "The decoder.", *DECODERS)
    attention: AttentionConfig
    readout_size: int = option(Like("width"), "Size of an RNN decoder's output.", low=1)
    key_dropout: float = rate(0.0, "RNN decoders: dropout on the memory that keys are made from.")
    hidden_dropout: float = rate(Like("dropout"), "RNN readout: dropout on state and context.")
    embedding_dropout: float = rate(Like("dropout"), "RNN readout: dropout on the last token.")

    @property
    def output_size(self) -> int:
        return self.readout_size if self.recurrent else self.width


@dataclass(frozen=True, kw_only=True)
class BridgeConfig:
    kind: str = option("zero", "Gives an RNN decoder its first state.", *BRIDGES)
    input: str = option("outputs", "What `initial_state` reads.", "outputs", "final_states")
    direction: str = option("backward", "What `pass_through` copies.", "forward", "backward")
    activation: str = option("tanh", "Of `initial_state`.", "tanh", "relu", "sigmoid", "identity")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    width: int = option(512, "Size of embeddings and Transformer layers.", low=1)
    layers: int = option(6, "Depth of the encoder and of the decoder.", low=1, high=1000)
    heads: int = option(8, "Heads of multi-head attention.", low=1)
    feed_forward: int = option(
        Like("width", lambda width: 4 * width, "4 x `width`"), "Inner size of those blocks.", low=1
    )
    hidden_size: int = option(
        Like("width", lambda width: 2 * width, "2 x `width`"), "Size of recurrent states.", low=1
    )
    cell: str = option("gru", "The recurrent cell.", *CELLS)
    norm: str = option("pre", "Layer norm before or after Transformer blocks.", "pre", "post")
    norm_kind: str = option("layer", "Of a Transformer. `rms` only scales.", "layer", "rms")
    norm_epsilon: float = option(1e-5, "Added to the variance in layer norm.", low=1e-30)
    biases: bool = option(True, "In a Transformer's projections.")
    output_bias: bool = option(Like("biases"), "In the output layer.")
    scale_queries: bool = option(True, "Multi-head attention divides by the root of a head's size.")
    scale_output: bool = option(False, "Divide the output layer's input by the root of its size.")
    dense_norm: bool = option(False, "Layer norm on an RNN's bridge, attention and readout.")
    dropout: float = rate(0.1, "The main dropout rate.")
    attention_dropout: float = rate(0.0, "Dropout on attention weights.")
    logit_dropout: float = rate(0.0, "Dropout before the output layer.")
    tie_embeddings: bool = option(True, "One embedding table for source and target.")
    tie_softmax: bool = option(True, "The output layer uses the target embeddings.")
    initializer: str = option("glorot_uniform", "For weight matrices.", *INITIALIZERS)
    encoder: EncoderConfig
    bridge: BridgeConfig
    decoder: DecoderConfig

    @property
    def is_transformer(self) -> bool:
        """On both sides. Several sentences can then share a row of a batch."""
        return not (self.encoder.recurrent or self.decoder.recurrent)

    @property
    def dense_norm_epsilon(self) -> float | None:
        return self.norm_epsilon if self.dense_norm else None

    def __post_init__(self) -> None:
        encoder, decoder = self.encoder, self.decoder
        if self.tie_embeddings and encoder.width != decoder.width:
            raise UserError(
                f"model.encoder.width is {encoder.width} and model.decoder.width {decoder.width}. "
                "Make them equal, or set model.tie_embeddings=false."
            )
        if self.tie_softmax and decoder.output_size != decoder.width:
            raise UserError(
                f"model.decoder.readout_size is {decoder.readout_size} and model.decoder.width "
                f"{decoder.width}. Make them equal, or set model.tie_softmax=false."
            )
        for name, side in (("encoder", encoder), ("decoder", decoder)):
            if not side.recurrent:
                _check_attention(f"model.{name}.self_attention", side.self_attention, side)
            if side.positions == "relative":
                _check_relative(f"model.{name}", side)
        if decoder.kind != "simple":
            _check_attention("model.decoder.attention", decoder.attention, decoder)
        if decoder.recurrent:
            self._check_bridge()

    def check_trainable(self) -> None:
        """Refuses a model with parts that its output does not depend on. One can still be run."""
        encoder, bridge = self.encoder, self.bridge.kind
        if self.decoder.kind != "simple" or bridge == "initial_state":
            return
        one_way = encoder.kind == "unidirectional" or (
            encoder.kind == "bidirectional_bottom" and encoder.layers > 1
        )
        if bridge != "pass_through" or not one_way:
            unread = "one direction of the encoder" if bridge == "pass_through" else "the source"
            raise UserError(
                f"model.bridge.kind={bridge} leaves {unread} unread, since the simple decoder has "
                "no attention. Use initial_state."
            )

    def _check_bridge(self) -> None:
        bridge, ours, theirs = self.bridge, self.decoder.cell, self.encoder.cell
        copies = bridge.kind == "pass_through"
        projects = bridge.kind == "initial_state" and bridge.input == "final_states"
        if (copies or projects) and not self.encoder.recurrent:
            raise UserError(
                f"model.bridge.kind={bridge.kind} here reads final states, which a Transformer "
                "encoder lacks. Use initial_state with model.bridge.input=outputs."
            )
        if copies and (ours.size, ours.kind == "gru") != (theirs.size, theirs.kind == "gru"):
            raise UserError(
                f"model.bridge.kind=pass_through cannot copy the state of a {theirs.kind} of "
                f"{theirs.size} into a {ours.kind} of {ours.size}. Use initial_state."
            )


def _check_relative(name: str, side: SideConfig) -> None:
    if side.recurrent:
        raise UserError(f"{name}.positions=relative needs a Transformer's self-attention.")
    if side.relative_distance <= side.relative_buckets // 2:
        raise UserError(f"{name}.relative_distance must be over half of relative_buckets.")


def _check_attention(name: str, attention: AttentionConfig, side: SideConfig) -> None:
    if not side.recurrent and attention.kind != "multi_head":
        raise UserError(f"{name}.kind must be multi_head in a Transformer, not {attention.kind}.")
    if not side.recurrent and attention.output_size != side.width:
        raise UserError(f"{name}.output_size must equal the Transformer's width, {side.width}.")
    for size in (attention.size, attention.value_size):
        if attention.kind == "multi_head" and size % attention.heads:
            raise UserError(f"{name}: {attention.heads} heads do not divide a size of {size}.")
