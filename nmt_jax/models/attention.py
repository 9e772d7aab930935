"""Additive, multiplicative and multi-head attention. The first two have a single head."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from nmt_jax.config.model import AttentionConfig
from nmt_jax.models.dropout import Seeds, dropout
from nmt_jax.models.layers import Dense, softmax
from nmt_jax.models.listed_attention import Listing, attend
from nmt_jax.models.weights import Role, by_initializer, weight

# Keys are [rows, heads, depth, length] and values [rows, heads, length, depth], so that both
# products read them in the order stored. Additive attention's keys are laid out like values.
KeysAndValues = tuple[jax.Array, jax.Array]
ATTENTION_MAPS = "attention"  # The Flax collection that receives attention weights on request.
_MASKED = -1e9


class View(NamedTuple):
    """Which keys each query sees, and how it favours them by their distance."""

    mask: jax.Array  # [rows, queries or 1, keys]
    bias: jax.Array | None = None  # [heads, queries or 1, keys]


def _split_heads(x: jax.Array, config: AttentionConfig) -> jax.Array:
    heads = config.heads if config.kind == "multi_head" else 1
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def in_heads(keys: jax.Array, values: jax.Array, config: AttentionConfig) -> KeysAndValues:
    keys, values = _split_heads(keys, config), _split_heads(values, config)
    return keys if config.kind == "additive" else keys.swapaxes(2, 3), values


def _each_head(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x @ y` would reshape a single head's `y`, and an RNN would keep a copy at each step."""
    return jnp.einsum("rhij,rhjk->rhik", x, y)


@jax.checkpoint  # Storing the tanh of every query and key would take most of the memory.
def _additive_scores(queries: jax.Array, keys: jax.Array, vector: jax.Array) -> jax.Array:
    hidden = jnp.tanh(queries[..., :, None, :] + keys[..., None, :, :])
    return (hidden * vector).sum(-1).astype(hidden.dtype)


class AttentionMemory(nn.Module):
    """The half of attention that does not depend on the query."""

    config: AttentionConfig
    norm_epsilon: float | None = None
    key_dropout: float = 0.0
    biases: bool = True

    @nn.compact
    def __call__(self, memory: jax.Array, seeds: Seeds) -> KeysAndValues:
        config, values = self.config, memory
        # In a dot product, a bias on the keys shifts every score alike and the softmax undoes it.
        project = Dense(config.size, self.norm_epsilon, config.kind == "additive", name="key")
        keys = project(dropout(self, "keys", memory, self.key_dropout, seeds))
        if config.kind == "multi_head":
            values = Dense(config.value_size, offset=self.biases, name="value")(memory)
        return in_heads(keys, values, config)


class Attention(nn.Module):
    config: AttentionConfig
    norm_epsilon: float | None = None
    biases: bool = True

    @nn.compact
    def __call__(
        self, x: jax.Array, memory: Any, view: View | Listing, seeds: Seeds, is_query: bool = False
    ) -> tuple[jax.Array, jax.Array | None]:
        """For x [rows, queries, size], which is projected already if `is_query`.

        Returns the context [rows, queries, size] and the weights [rows, heads, queries, keys].
        With a listing, `memory` is a table, and there are no weights.
        """
        config, multi_head = self.config, self.config.kind == "multi_head"
        epsilon = None if multi_head else self.norm_epsilon
        queries = x if is_query else Dense(config.size, epsilon, self.biases, name="query")(x)
        if multi_head and config.scale_queries:
            queries *= (config.size // config.heads) ** -0.5
        queries = _split_heads(queries, config)
        if isinstance(view, Listing):
            context, weights = attend(queries, memory, view), None
        else:
            weights = self._weights(queries, memory[0], view)
            dropped = dropout(self, "weights", weights, config.dropout, seeds)
            context = _each_head(dropped, memory[1]).swapaxes(1, 2).reshape(*x.shape[:2], -1)
        if multi_head:
            context = Dense(config.output_size, offset=self.biases, name="output")(context)
        return context, weights

    @nn.nowrap
    def _weights(self, queries: jax.Array, keys: jax.Array, view: View) -> jax.Array:
        if self.config.kind == "additive":
            vector = weight(self, "score_vector", (self.config.size,), Role.VECTOR, by_initializer)
            scores = _additive_scores(queries, keys, vector)
        else:
            scores = _each_head(queries, keys)
        if view.bias is not None:
            scores += view.bias.astype(scores.dtype)
        return softmax(jnp.where(view.mask[:, None], scores, _MASKED))
