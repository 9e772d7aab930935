"""The Transformer's encoder and decoder."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from nmt_jax.arrays.tokens import same_sentence
from nmt_jax.config.model import AttentionConfig, ModelConfig, SideConfig
from nmt_jax.models.attention import (
    ATTENTION_MAPS,
    Attention,
    AttentionMemory,
    KeysAndValues,
    View,
    in_heads,
)
from nmt_jax.models.dropout import Seeds, dropout
from nmt_jax.models.layers import Dense, transformer_norm
from nmt_jax.models.positions import RelativeBias
from nmt_jax.models.states import Cache, Encoded

MOST_BEAMS_SHARING_A_HISTORY = 32  # About where the two ways below take the same time on a CPU.
ACTIVATIONS: dict[str, Any] = {
    "relu": jax.nn.relu,
    "swish": jax.nn.swish,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}


class History(NamedTuple):
    """A ring of places, which all sentences write in turn, whatever their own times."""

    place: jax.Array  # []: the next to be written
    layers: list[KeysAndValues]  # There are none if each beam has its own.


class Wiring(nn.Module):
    """The norm, dropout and residual steps on one side of a block."""

    steps: tuple[str, ...]
    dropout: float
    model: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array, seeds: Seeds, residual: Any = None) -> jax.Array:
        norm = transformer_norm(self.model)
        for index, step in enumerate(self.steps):
            if step == "norm":
                x = norm(x)
            elif step == "add":
                x += residual
            else:
                x = dropout(self, str(index), x, self.dropout, seeds)
        return x


class Block(nn.Module):
    side: SideConfig
    model: ModelConfig

    def setup(self) -> None:
        self.before = Wiring(self.side.before_block, self.side.dropout, self.model)
        self.after = Wiring(self.side.after_block, self.side.dropout, self.model)


class FeedForward(Block):
    @nn.compact
    def __call__(self, x: jax.Array, seeds: Seeds) -> jax.Array:
        side, dense = self.side, functools.partial(Dense, offset=self.model.biases)
        y = self.before(x, seeds)
        hidden = ACTIVATIONS[side.activation](dense(side.feed_forward, name="inner")(y))
        if side.gated:
            hidden *= dense(side.feed_forward, name="gated")(y)
        hidden = dropout(self, "hidden", hidden, side.activation_dropout, seeds)
        return self.after(dense(side.width, name="output")(hidden), seeds, x)


class AttentionBlock(Block):
    config: AttentionConfig

    def setup(self) -> None:
        super().setup()
        self.memory = AttentionMemory(self.config, biases=self.model.biases)
        self.attention = Attention(self.config, biases=self.model.biases)
        self.joined = Dense(2 * self.config.size + self.config.value_size, offset=self.model.biases)

    def __call__(
        self, x: jax.Array, source: jax.Array | None, view: View, seeds: Seeds
    ) -> jax.Array:
        """Attends to `source`, or without one to `x` itself."""
        y = self.before(x, seeds)
        y, memory = self._project(y) if source is None else (y, self.memory(source, seeds))
        y, weights = self.attention(y, memory, view, seeds, self._is_joined)
        self.sow(ATTENTION_MAPS, "weights", weights)
        return self.after(y, seeds, x)

    def consult(self, x: jax.Array, memory: KeysAndValues, view: View) -> jax.Array:
        """Attention to the source for one step."""
        return self.after(self.attention(self.before(x, None), memory, view, None)[0], None, x)

    def extend(
        self, x: jax.Array, history: KeysAndValues, view: View, slot: jax.Array
    ) -> tuple[jax.Array, KeysAndValues]:
        """Self-attention for one step, whose keys and values enter the history at `slot`."""
        y, (keys, values) = self._project(self.before(x, None))
        write = jax.lax.dynamic_update_slice_in_dim
        history = write(history[0], keys, slot, axis=3), write(history[1], values, slot, axis=2)
        y, _ = self.attention(y, history, view, None, self._is_joined)
        return self.after(y, None, x), history

    @property
    def _is_joined(self) -> bool:
        return self.has_variable("params", "joined")

    @nn.nowrap
    def _project(self, x: jax.Array) -> tuple[jax.Array, KeysAndValues]:
        """The keys and values of self-attention. Joined weights turn `x` into queries as well."""
        if not self._is_joined:
            return x, self.memory(x, None)
        size = self.config.size
        queries, keys, values = jnp.split(self.joined(x), [size, 2 * size], axis=-1)
        return queries, in_heads(keys, values, self.config)


class Stack(nn.Module):
    model: ModelConfig
    rematerialize: bool = False  # The backward pass then computes each block again from its input.

    @nn.nowrap
    def blocks(self, kind: Any, side: SideConfig, *options: Any) -> list[Any]:
        kind = nn.remat(kind) if self.rematerialize else kind
        return [kind(side, self.model, *options) for _ in range(side.layers)]


class TransformerEncoder(Stack):
    def setup(self) -> None:
        side = self.model.encoder
        self.relative_bias = RelativeBias(side, looks_ahead=True)
        self.self_attention = self.blocks(AttentionBlock, side, side.self_attention)
        self.feed_forward = self.blocks(FeedForward, side)
        self.last = Wiring(side.before_block, side.dropout, self.model)

    def __call__(self, x: jax.Array, segments: jax.Array, seeds: Seeds) -> Encoded:
        places = np.arange(x.shape[1])
        view = View(same_sentence(segments, segments), self.relative_bias(places, places))
        x = dropout(self, "input", x, self.model.encoder.dropout, seeds)
        for attend, feed_forward in zip(self.self_attention, self.feed_forward, strict=True):
            x = feed_forward(attend(x, None, view, seeds), seeds)
        return Encoded(self.last(x, seeds), segments)


class TransformerDecoder(Stack):
    def setup(self) -> None:
        side = self.model.decoder
        self.relative_bias = RelativeBias(side, looks_ahead=False)
        self.self_attention = self.blocks(AttentionBlock, side, side.self_attention)
        self.cross_attention = self.blocks(AttentionBlock, side, side.attention)
        self.feed_forward = self.blocks(FeedForward, side)
        self.last = Wiring(side.before_block, side.dropout, self.model)

    def __call__(
        self, x: jax.Array, segments: jax.Array, encoded: Encoded, seeds: Seeds
    ) -> jax.Array:
        places = np.arange(x.shape[1])
        past = View(jnp.tril(same_sentence(segments, segments)), self.relative_bias(places, places))
        source = View(same_sentence(segments, encoded.segments))
        x = dropout(self, "input", x, self.model.decoder.dropout, seeds)
        for layer, cross in enumerate(self.cross_attention):
            x = self.self_attention[layer](x, None, past, seeds)
            x = cross(x, encoded.memory, source, seeds)
            x = self.feed_forward[layer](x, seeds)
        return self.last(x, seeds)

    def prepare(self, encoded: Encoded, beams: int, steps: int) -> Cache:
        """A few beams share a history that is never reordered, with a slot for each at each step.

        A beam's state is then only the mask of the slots that its ancestors wrote. That costs the
        square of the beams, so in a wide search each beam's state is a history of its own.
        """
        config, sentences = self.model.decoder.self_attention, len(encoded.memory)
        heads, dtype = config.heads, encoded.memory.dtype
        memories = [cross.memory(encoded.memory, None) for cross in self.cross_attention]
        memory = memories, View(encoded.segments[:, None] > 0)

        def empty_history(rows: tuple[int, ...], slots: int) -> list[KeysAndValues]:
            keys = jnp.zeros((*rows, heads, config.size // heads, slots), dtype)
            values = jnp.zeros((*rows, heads, slots, config.value_size // heads), dtype)
            return [(keys, values) for _ in memories]

        if beams > MOST_BEAMS_SHARING_A_HISTORY:
            own = empty_history((sentences, beams), steps)
            return Cache(memory, own, History(jnp.int32(0), []))
        ancestors = jnp.zeros((sentences, beams, steps * beams), bool)
        shared = History(jnp.int32(0), empty_history((sentences,), steps * beams))
        return Cache(memory, ancestors, shared)

    def step(self, x: jax.Array, time: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        (sentences, beams, _), (place, layers), states = (
            x.shape,
            cache.history,
            cache.decoding_states,
        )
        if layers:
            steps, slots = states.shape[-1] // beams, np.arange(states.shape[-1])
            ages = (place - slots // beams) % steps
            states |= slots == place * beams + np.arange(beams)[:, None]
            so_far = View(states, self.relative_bias(np.zeros(1, int), -ages))
            x, layers = self._step_layers(x, layers, so_far, place * beams, cache.memory)
        else:
            own = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), states)
            steps = own[0][0].shape[-1]
            ages = (place - np.arange(steps)) % steps
            is_own = ages <= time.repeat(beams)[:, None, None]
            so_far = View(is_own, self.relative_bias(np.zeros(1, int), -ages))
            x, own = self._step_layers(x, own, so_far, place, cache.memory)
            states = jax.tree.map(lambda x: x.reshape(sentences, beams, *x.shape[1:]), own)
        return x, Cache(cache.memory, states, History((place + 1) % steps, layers))

    @nn.nowrap
    def _step_layers(
        self, x: jax.Array, history: Any, so_far: View, slot: jax.Array, memory: Any
    ) -> tuple[jax.Array, list[KeysAndValues]]:
        (memories, source), history = memory, list(history)
        by_sentence, by_history = x.shape, (len(history[0][0]), -1, x.shape[-1])
        for layer, block in enumerate(self.self_attention):
            x, history[layer] = block.extend(x.reshape(by_history), history[layer], so_far, slot)
            x = x.reshape(by_sentence)
            x = self.cross_attention[layer].consult(x, memories[layer], source)
            x = self.feed_forward[layer](x, None)
        return self.last(x, None), history
