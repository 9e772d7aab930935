"""Token embeddings with their position signal."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from nmt_jax.config.model import SideConfig
from nmt_jax.models.weights import Role, embeddings_of, weight


def sinusoids(positions: Any, size: int, inclusive: bool) -> jax.Array:
    """[..., size]: all the sines, then all the cosines, then a zero if `size` is odd."""
    waves = size // 2
    rates = 10_000.0 ** (-jnp.arange(waves) / max(1, waves - inclusive))
    angles = positions[..., None] * rates
    odd = jnp.zeros((*positions.shape, size % 2))
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles), odd], axis=-1)


class Embedding(nn.Module):
    """Takes its token table as an argument, so that the model can share one."""

    config: SideConfig
    dtype: Any

    @nn.compact
    def __call__(self, table: jax.Array, ids: jax.Array, positions: jax.Array) -> jax.Array:
        """`positions` has the shape of `ids`, or is one number for them all."""
        config = self.config
        x = jnp.take(table, ids, axis=0, mode="clip").astype(jnp.float32)
        if config.positions == "learned":
            shape = config.max_positions, config.width
            learned = weight(self, "position_table", shape, Role.TABLE, embeddings_of(config))
            x += jnp.take(learned, positions, axis=0, mode="clip")
        if config.scale_embeddings:
            x *= math.sqrt(config.width)
        if config.positions.startswith("sinusoidal"):
            inclusive = config.positions == "sinusoidal_inclusive"
            if positions.ndim:  # Looking up one row's worth is cheaper than a sine for each token.
                x += sinusoids(jnp.arange(ids.shape[-1]), config.width, inclusive)[positions]
            else:
                x += sinusoids(positions, config.width, inclusive)
        return x.astype(self.dtype)
