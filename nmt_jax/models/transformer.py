"""The Transformer's encoder and decoder."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from nmt_jax.arrays.tokens import same_sentence
from nmt_jax.config.model import AttentionConfig, ModelConfig, SideConfig
from nmt_jax.models.attention import ATTENTION_MAPS, Attention, AttentionMemory, KeysAndValues
from nmt_jax.models.dropout import Seeds, dropout
from nmt_jax.models.layers import Dense, LayerNorm
from nmt_jax.models.states import Cache, Encoded

MOST_BEAMS_SHARING_A_HISTORY = 32  # About where the two ways below take the same time on a CPU.
ACTIVATIONS: dict[str, Any] = {
    "relu": jax.nn.relu,
    "swish": jax.nn.swish,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
}


class Wiring(nn.Module):
    """The norm, dropout and residual steps on one side of a block."""

    steps: tuple[str, ...]
    dropout: float
    norm_epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array, seeds: Seeds, residual: Any = None) -> jax.Array:
        norm = LayerNorm(self.norm_epsilon, name="norm")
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
    norm_epsilon: float

    def setup(self) -> None:
        self.before = Wiring(self.side.before_block, self.side.dropout, self.norm_epsilon)
        self.after = Wiring(self.side.after_block, self.side.dropout, self.norm_epsilon)


class FeedForward(Block):
    @nn.compact
    def __call__(self, x: jax.Array, seeds: Seeds) -> jax.Array:
        side = self.side
        hidden = Dense(side.feed_forward, name="inner")(self.before(x, seeds))
        hidden = ACTIVATIONS[side.activation](hidden)
        hidden = dropout(self, "hidden", hidden, side.activation_dropout, seeds)
        return self.after(Dense(side.width, name="output")(hidden), seeds, x)


class AttentionBlock(Block):
    config: AttentionConfig

    def setup(self) -> None:
        super().setup()
        self.memory = AttentionMemory(self.config)
        self.attention = Attention(self.config)

    def __call__(
        self, x: jax.Array, memory: KeysAndValues | None, mask: jax.Array, seeds: Seeds
    ) -> jax.Array:
        """Attends to `memory`, or without one to `x` itself."""
        y = self.before(x, seeds)
        y, weights = self.attention(y, memory or self.memory(y, seeds), mask, seeds)
        self.sow(ATTENTION_MAPS, "weights", weights)
        return self.after(y, seeds, x)

    def extend(
        self, x: jax.Array, history: KeysAndValues, mask: jax.Array, slot: jax.Array
    ) -> tuple[jax.Array, KeysAndValues]:
        """Self-attention for one step, whose keys and values enter the history at `slot`."""
        y = self.before(x, None)
        write, (keys, values) = jax.lax.dynamic_update_slice_in_dim, self.memory(y, None)
        history = write(history[0], keys, slot, axis=3), write(history[1], values, slot, axis=2)
        return self.after(self.attention(y, history, mask, None)[0], None, x), history


class TransformerEncoder(nn.Module):
    model: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array, segments: jax.Array, seeds: Seeds) -> Encoded:
        side, epsilon = self.model.encoder, self.model.norm_epsilon
        mask = same_sentence(segments, segments)
        x = dropout(self, "input", x, side.dropout, seeds)
        for layer in range(side.layers):
            attend = AttentionBlock(
                side, epsilon, side.self_attention, name=f"self_attention_{layer}"
            )
            x = attend(x, None, mask, seeds)
            x = FeedForward(side, epsilon, name=f"feed_forward_{layer}")(x, seeds)
        last = Wiring(side.before_block, side.dropout, epsilon, name="last")
        return Encoded(last(x, seeds), segments)


class TransformerDecoder(nn.Module):
    model: ModelConfig

    def setup(self) -> None:
        side, epsilon = self.model.decoder, self.model.norm_epsilon
        layers = range(side.layers)
        self.self_attention = [AttentionBlock(side, epsilon, side.self_attention) for _ in layers]
        self.cross_attention = [AttentionBlock(side, epsilon, side.attention) for _ in layers]
        self.feed_forward = [FeedForward(side, epsilon) for _ in layers]
        self.last = Wiring(side.before_block, side.dropout, epsilon)

    def __call__(
        self, x: jax.Array, segments: jax.Array, encoded: Encoded, seeds: Seeds
    ) -> jax.Array:
        causal_mask = jnp.tril(same_sentence(segments, segments))
        source_mask = same_sentence(segments, encoded.segments)
        x = dropout(self, "input", x, self.model.decoder.dropout, seeds)
        for layer, cross in enumerate(self.cross_attention):
            x = self.self_attention[layer](x, None, causal_mask, seeds)
            x = cross(x, cross.memory(encoded.memory, seeds), source_mask, seeds)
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
        memory = memories, encoded.segments[:, None] > 0

        def empty_history(rows: tuple[int, ...], slots: int) -> list[KeysAndValues]:
            keys = jnp.zeros((*rows, heads, config.size // heads, slots), dtype)
            values = jnp.zeros((*rows, heads, slots, config.value_size // heads), dtype)
            return [(keys, values) for _ in memories]

        if beams > MOST_BEAMS_SHARING_A_HISTORY:
            return Cache(memory, decoding_states=empty_history((sentences, beams), steps))
        ancestors = jnp.zeros((sentences, beams, steps * beams), bool)
        return Cache(memory, ancestors, empty_history((sentences,), steps * beams))

    def step(self, x: jax.Array, time: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        rows = x.shape[:2]
        if cache.history is None:
            history = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), cache.decoding_states)
            so_far = jnp.arange(history[0][0].shape[-1])[None, None] <= time
            x, history = self._step_layers(x, history, so_far, time, cache.memory)
            states = jax.tree.map(lambda x: x.reshape(*rows, *x.shape[1:]), history)
            return x, Cache(cache.memory, states)
        beams, slots = cache.decoding_states.shape[1:]
        own_slot = jnp.arange(slots) == time * beams + jnp.arange(beams)[:, None]
        ancestors = cache.decoding_states | own_slot
        x, history = self._step_layers(x, cache.history, ancestors, time * beams, cache.memory)
        return x, Cache(cache.memory, ancestors, history)

    @nn.nowrap
    def _step_layers(
        self, x: jax.Array, history: Any, mask: jax.Array, slot: jax.Array, memory: Any
    ) -> tuple[jax.Array, list[KeysAndValues]]:
        (memories, source_mask), history = memory, list(history)
        by_sentence, by_history = x.shape, (len(history[0][0]), -1, x.shape[-1])
        for layer, block in enumerate(self.self_attention):
            x, history[layer] = block.extend(x.reshape(by_history), history[layer], mask, slot)
            x = x.reshape(by_sentence)
            x = self.cross_attention[layer](x, memories[layer], source_mask, None)
            x = self.feed_forward[layer](x, None)
        return self.last(x, None), history
