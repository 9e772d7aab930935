"""Random bits from a counter hash: far cheaper to run and to compile than JAX's generator."""

import zlib

import jax
import numpy as np

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def _scramble(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: each input bit flips about half of the output bits."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def fold_in(seeds: jax.Array, value: jax.Array | str) -> jax.Array:
    """Seeds that are independent for each name or counter."""
    if isinstance(value, str):
        return _scramble(seeds + np.uint32(zlib.crc32(value.encode())))
    return _scramble(seeds + value.astype(np.uint32) * _GOLDEN_RATIO)
