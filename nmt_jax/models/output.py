"""The output layer: whole for training and scoring, and in parts for a search."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from nmt_jax import hardware
from nmt_jax.models.products import weights_first


class OutputLayer(struct.PyTreeNode):
    table: jax.Array  # [vocabulary, size]
    bias: jax.Array  # [vocabulary]
    frozen_rows: int = struct.field(default=0, pytree_node=False)  # These need no gradient.

    def __call__(self, features: jax.Array, stored_as: Any = jnp.float32) -> jax.Array:
        """Float32 logits. If stored in a narrower type, they are widened only as they are read."""
        rows, table = features.reshape(-1, features.shape[-1]), self.table.astype(features.dtype)
        logits = jnp.einsum("rd,vd->rv", rows, table, preferred_element_type=stored_as)
        return (logits.astype(jnp.float32) + self.bias).reshape(*features.shape[:-1], -1)


class OutputColumns(struct.PyTreeNode):
    """In a search: from features [sentences, beams, size] to logits [sentences * beams, tokens]."""

    table: jax.Array  # [tokens, size]
    bias: jax.Array  # [tokens]

    def __call__(self, features: jax.Array) -> jax.Array:
        rows = features.reshape(-1, features.shape[-1])
        return weights_first(rows, self.table, jnp.float32) + self.bias

    def listed(self, features: jax.Array, ids: jax.Array) -> jax.Array:
        """For each sentence's own ids [sentences, tokens]. A -1 pads them, and has no chance."""
        stretch = math.gcd(ids.shape[1], hardware.current().own_tokens_at_once)

        def add_stretch(number: jax.Array, logits: jax.Array) -> jax.Array:
            own = jax.lax.dynamic_slice_in_dim(ids, number * stretch, stretch, axis=1)
            table, bias = (jnp.take(x, own, axis=0, mode="clip") for x in (self.table, self.bias))
            part = (features[:, :, None].astype(jnp.float32) * table[:, None]).sum(-1)
            part += jnp.where(own < 0, -jnp.inf, bias)[:, None]
            return jax.lax.dynamic_update_slice_in_dim(logits, part, number * stretch, axis=2)

        stretches = 1 if stretch == ids.shape[1] else (ids[:, ::stretch] >= 0).any(0).sum()
        nothing = jnp.full((*features.shape[:2], ids.shape[1]), -jnp.inf)
        return jax.lax.fori_loop(0, stretches, add_stretch, nothing).reshape(-1, ids.shape[1])
