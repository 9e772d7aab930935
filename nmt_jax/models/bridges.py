"""Bridges: the first state of a recurrent decoder."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from nmt_jax.config.model import ModelConfig
from nmt_jax.models.cells import state_parts
from nmt_jax.models.layers import Dense
from nmt_jax.models.states import CellState, Encoded
from nmt_jax.models.weights import Role, weight, zeros


class Bridge(nn.Module):
    model: ModelConfig

    @nn.compact
    def __call__(self, encoded: Encoded) -> list[CellState]:
        """A state for each decoder layer, from the bottom up."""
        model, config, decoder = self.model, self.model.bridge, self.model.decoder
        if config.kind == "pass_through":
            return [
                encoded.final_states[0 if config.direction == "forward" else -1]
            ] * decoder.layers
        parts = state_parts(decoder.cell)
        size = decoder.layers * parts * decoder.cell.size
        flat = jnp.zeros((len(encoded.memory), size), encoded.memory.dtype)
        if config.kind == "learned":
            flat = (flat + weight(self, "state", (size,), Role.VECTOR, zeros)).astype(flat.dtype)
        elif config.kind == "initial_state":
            project = Dense(size, model.dense_norm_epsilon, name="projection")
            flat = getattr(jax.nn, config.activation)(project(self._summary(encoded)))
        return [tuple(jnp.split(state, parts, -1)) for state in jnp.split(flat, decoder.layers, -1)]

    def _summary(self, encoded: Encoded) -> jax.Array:
        if self.model.bridge.input == "final_states":
            return jnp.concatenate(jax.tree.leaves(encoded.final_states), axis=-1)
        real = encoded.segments[..., None] > 0
        total = jnp.where(real, encoded.memory, 0).sum(1, dtype=jnp.float32)
        return (total / jnp.maximum(real.sum(1), 1)).astype(encoded.memory.dtype)
