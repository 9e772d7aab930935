"""Token tables, and embeddings with their position signal."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct

from nmt_jax.config.model import ModelConfig, SideConfig
from nmt_jax.models.layers import transformer_norm
from nmt_jax.models.positions import sinusoids
from nmt_jax.models.weights import Role, embeddings_of, weight


class Table(struct.PyTreeNode):
    """A vector for each token."""

    stored: jax.Array  # [vocabulary, size]
    last_rows: jax.Array | None  # They replace the stored ones, and train while those are frozen.

    @property
    def frozen_rows(self) -> int:
        return 0 if self.last_rows is None else len(self.stored) - len(self.last_rows)

    def whole(self) -> jax.Array:
        if self.last_rows is None:
            return self.stored
        return jnp.concatenate(
            [self.stored[: self.frozen_rows].astype(jnp.float32), self.last_rows]
        )

    def look_up(self, ids: jax.Array) -> jax.Array:
        x = jnp.take(self.stored, ids, axis=0, mode="clip")
        if self.last_rows is None:
            return x.astype(jnp.float32)
        own = jnp.take(self.last_rows, ids - self.frozen_rows, axis=0, mode="clip")
        return jnp.where(ids[..., None] < self.frozen_rows, x.astype(jnp.float32), own)


class Embedding(nn.Module):
    """Takes its token table as an argument, so that the model can share one."""

    model: ModelConfig
    side: SideConfig
    dtype: Any

    @nn.compact
    def __call__(self, table: Table, ids: jax.Array, positions: jax.Array) -> jax.Array:
        """`positions` has the shape of `ids`, or one number for each of its rows."""
        side, is_step = self.side, positions.ndim < ids.ndim
        positions = positions[:, None] if is_step else positions
        scale = math.sqrt(side.width) if side.scale_embeddings else 1
        x = table.look_up(ids) * scale
        if side.positions == "learned":
            shape = side.position_offset + side.max_positions, side.width
            learned = weight(self, "position_table", shape, Role.TABLE, embeddings_of(side))
            own = jnp.take(learned, positions + side.position_offset, axis=0, mode="clip")
            x += own.astype(x.dtype) * (scale if side.scale_positions else 1)
        elif side.positions.startswith("sinusoidal"):
            if is_step:
                x += sinusoids(positions, side)
            else:  # Looking up one row's worth is cheaper than a sine for each token.
                x += sinusoids(jnp.arange(ids.shape[-1]), side)[positions]
        if side.embedding_norm:
            x = transformer_norm(self.model)(x)
        return x.astype(self.dtype)
