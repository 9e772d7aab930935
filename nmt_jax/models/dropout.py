"""Dropout from the counter hash.

Each row of a batch brings its own seed. A mask depends on that seed and on where in the model it is
drawn, so it is the same however the batch is split over devices.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from nmt_jax.arrays.hashing import fold_in

Seeds = jax.Array | None  # uint32 [rows]. None turns dropout off.


def dropout(module: nn.Module, site: str, x: jax.Array, rate: float, seeds: Seeds) -> jax.Array:
    """Drops elements of `x`, whose first axis is the rows. `site` is unique within `module`."""
    if seeds is None or rate == 0:
        return x
    seeds = fold_in(seeds, "/".join((*module.path, site))).reshape(-1, *[1] * (x.ndim - 1))
    counters = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32).reshape(x.shape[1:])
    keep = fold_in(seeds, counters) >= np.uint32(rate * 2**32)
    return jnp.where(keep, x * (1 / (1 - rate)), 0)
