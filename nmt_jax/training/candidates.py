"""A sampled softmax: the output layer cut down to the pieces that a batch writes, and others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nmt_jax.arrays.hashing import fold_in
from nmt_jax.models.output import OutputLayer


class Candidates(NamedTuple):
    ids: jax.Array  # [candidates]
    weights: jax.Array  # [candidates]: how many pieces of the vocabulary each stands for.
    places: jax.Array  # [vocabulary]: each piece's place among them, or -1.

    @classmethod
    def draw(
        cls, ids: jax.Array, real: jax.Array, count: int, vocab_size: int, seed: jax.Array
    ) -> "Candidates":
        """The written pieces come first. Others, at random, fill what room they leave."""
        is_written = jnp.zeros(vocab_size, jnp.int32).at[ids].max(real.astype(jnp.int32))
        luck = (fold_in(fold_in(seed, "candidates"), jnp.arange(vocab_size)) >> 2).astype(jnp.int32)
        chosen = jax.lax.top_k(luck | is_written << 30, count)[1]
        written = is_written.sum()
        others_for_each = (vocab_size - written) / jnp.maximum(count - written, 1)
        places = jnp.full(vocab_size, -1).at[chosen].set(jnp.arange(count))
        return cls(chosen, jnp.where(is_written[chosen], 1, others_for_each), places)

    def part_of(self, layer: OutputLayer) -> OutputLayer:
        """Its exponentiated logits add up, on average, to those of the whole layer."""
        return OutputLayer(layer.table[self.ids], layer.bias[self.ids] + jnp.log(self.weights))
