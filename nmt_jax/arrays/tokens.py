"""Rows of token ids, as a model reads them."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct


class Tokens(struct.PyTreeNode):
    """Rows of sentences. A Transformer's rows can hold several; an RNN's hold one."""

    ids: Any  # [rows, width]
    positions: Any  # [rows, width], counted from 0 in each sentence
    segments: Any  # [rows, width], the sentence's number in its row from 1; 0 is padding

    @property
    def real(self) -> jax.Array:
        return self.segments > 0

    def shifted(self, bos: int) -> jax.Array:
        """The token before each one: what a decoder reads."""
        return jnp.where(self.positions == 0, bos, jnp.roll(self.ids, 1, axis=-1))


def same_sentence(query_segments: jax.Array, key_segments: jax.Array) -> jax.Array:
    """[rows, queries, keys]"""
    return query_segments[:, :, None] == key_segments[:, None, :]
