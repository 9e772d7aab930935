"""Position signals: sinusoids, and a bias on attention by distance."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from nmt_jax.config.decode import MAX_TOKENS
from nmt_jax.config.model import SideConfig
from nmt_jax.models.weights import Role, weight, zeros


def sinusoids(positions: Any, side: SideConfig) -> jax.Array:
    """[..., width]: all the sines, then all the cosines, then a zero if the width is odd."""
    waves, inclusive = side.width // 2, side.positions == "sinusoidal_inclusive"
    rates = 10_000.0 ** (-jnp.arange(waves) / max(1, waves - inclusive))
    angles = (positions[..., None] + side.position_offset) * rates
    odd = jnp.zeros((*positions.shape, side.width % 2))
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles), odd], axis=-1)


def _buckets(count: int, farthest: int) -> np.ndarray:
    """The bucket of each distance. Half hold one distance each, and the rest widen steadily."""
    distances, exact = np.arange(min(farthest, MAX_TOKENS) + 1), count // 2
    ratios = np.maximum(distances, exact).astype(np.float32) / exact  # Rounded as in T5.
    spread = np.log(ratios) / math.log(farthest / exact) * (count - exact)
    return np.where(distances < exact, distances, np.minimum(exact + spread.astype(int), count - 1))


class RelativeBias(nn.Module):
    """One table serves all the layers of a side."""

    side: SideConfig
    looks_ahead: bool  # Half of the buckets are then for later tokens.

    @nn.compact
    def __call__(self, queries: Any, keys: Any) -> jax.Array | None:
        """From the places of queries and keys to [heads, queries, keys], if the side has a bias."""
        side = self.side
        if side.positions != "relative":
            return None
        shape = side.relative_buckets, side.self_attention.heads
        table = weight(self, "table", shape, Role.VECTOR, zeros)
        count, ahead = side.relative_buckets // (1 + self.looks_ahead), keys - queries[:, None]
        buckets = jnp.take(_buckets(count, side.relative_distance), abs(ahead), mode="clip")
        if self.looks_ahead:
            buckets += count * (ahead > 0)
        return jnp.moveaxis(jnp.take(table, buckets, axis=0, mode="clip"), -1, 0)
