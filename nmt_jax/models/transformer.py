"""The Transformer's encoder and decoder."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from nmt_jax import hardware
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
from nmt_jax.models.listed_attention import Listing, Table
from nmt_jax.models.positions import RelativeBias
from nmt_jax.models.states import ByToken, Cache, Encoded

Past = tuple[jax.Array, View | Listing, int]  # Ancestors, what they let a step see, and its room.
ACTIVATIONS: dict[str, Any] = {
    "relu": jax.nn.relu,
    "swish": jax.nn.swish,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}


class History(NamedTuple):
    """A ring of places, which all sentences write in turn, whatever their own times."""

    place: jax.Array  # []: the next to be written
    layers: list[KeysAndValues]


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

    def consult(self, x: jax.Array, memory: KeysAndValues, view: View | Listing) -> jax.Array:
        """Attention to the source for one step."""
        return self.after(self.attention(self.before(x, None), memory, view, None)[0], None, x)

    def extend(
        self, x: jax.Array, history: KeysAndValues, view: View | Listing, slot: jax.Array
    ) -> tuple[jax.Array, KeysAndValues]:
        """Self-attention for one step, whose keys and values enter the history at `slot`."""
        y, (keys, values) = self._project(self.before(x, None))
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=slot)
        if isinstance(history, Table):
            keys, values = Table.of(keys, values)
            history = Table(write(history[0], keys, axis=1), write(history[1], values, axis=1))
        else:
            history = write(history[0], keys, axis=3), write(history[1], values, axis=2)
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
        """The beams share a history that is never reordered, with a slot for each at each step.

        A beam's state only says which slots its ancestors wrote: as a mask, or as a list by age.
        """
        lengths = encoded.lengths
        config, sentences = self.model.decoder.self_attention, len(lengths)
        heads, dtype, device = config.heads, encoded.memory.dtype, hardware.current()
        memories: Any = [cross.memory(encoded.memory, None) for cross in self.cross_attention]
        if beams <= device.beams_listing_source:
            memories = ByToken([Table.of(*memory) for memory in memories])
        keys = jnp.zeros((sentences, heads, config.size // heads, steps * beams), dtype)
        values = jnp.zeros((sentences, heads, steps * beams, config.value_size // heads), dtype)
        if beams <= device.beams_masking_history:
            ancestors, empty = jnp.zeros((sentences, beams, steps * beams), bool), (keys, values)
        else:
            ancestors, empty = jnp.zeros((sentences, beams, steps), int), Table.of(keys, values)
        history = History(jnp.int32(0), [empty] * self.model.decoder.layers)
        return Cache((memories, lengths), ancestors, history)

    def step(self, x: jax.Array, time: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        (memories, lengths), (place, layers), beams = cache.memory, cache.history, x.shape[1]
        follow = self._listed_past if isinstance(layers[0], Table) else self._masked_past
        ancestors, past, steps = follow(cache.decoding_states, place, time)
        source: View | Listing
        if isinstance(memories, ByToken):
            memories = memories.values
            places = jnp.arange(memories[0].values.shape[1])
            source = Listing.of(jnp.tile(places, (beams, 1)), lengths)
        else:
            source = View(jnp.arange(memories[0][1].shape[2]) < lengths[:, None, None])
        layers = list(layers)
        for layer, block in enumerate(self.self_attention):
            x, layers[layer] = block.extend(x, layers[layer], past, place * beams)
            x = self.cross_attention[layer].consult(x, memories[layer], source)
            x = self.feed_forward[layer](x, None)
        history = History((place + 1) % steps, layers)
        return self.last(x, None), Cache(cache.memory, ancestors, history)

    @nn.nowrap
    def _masked_past(self, ancestors: jax.Array, place: jax.Array, _: jax.Array) -> Past:
        beams, slots = ancestors.shape[1], np.arange(ancestors.shape[2])
        steps = len(slots) // beams
        ancestors |= slots == place * beams + np.arange(beams)[:, None]
        ages = (place - slots // beams) % steps
        return ancestors, View(ancestors, self.relative_bias(np.zeros(1, int), -ages)), steps

    @nn.nowrap
    def _listed_past(self, ancestors: jax.Array, place: jax.Array, time: jax.Array) -> Past:
        sentences, beams, steps = ancestors.shape
        newest = jnp.broadcast_to(place * beams + jnp.arange(beams), (sentences, beams))
        ancestors = jnp.concatenate([newest[..., None], ancestors[..., :-1]], -1)
        bias = self.relative_bias(np.zeros(1, int), -np.arange(steps))
        return ancestors, Listing.of(ancestors, jnp.minimum(time + 1, steps), bias), steps
