"""Low-rank adapters (LoRA): small weights that train beside frozen ones, and then merge in.

Beside a frozen `kernel` lie `down` and `up`, whose product is added to it. Beside a frozen table
lie the rows of the tokens that are new to it.
"""

import zlib
from collections.abc import Mapping

import numpy as np

from nmt_jax.arrays import aligned
from nmt_jax.models.weights import Arrays, Params, Role, by_path, nested

DOWN, UP, LAST_ROWS = "down", "up", "_last_rows"


def initial_adapters(frozen: Arrays, new_rows: Mapping[str, int], rank: int, seed: int) -> Arrays:
    """They change nothing yet. `new_rows` has the number of new tokens in each table."""
    adapters = {
        name + LAST_ROWS: np.array(frozen[name][-count:], np.float32, order="C")
        for name, count in new_rows.items()
        if count
    }
    for path in [path for path in frozen if path.endswith("/kernel")]:
        kernel, layer = frozen[path].astype(np.float32, copy=False), path.removesuffix("kernel")
        random = np.random.default_rng([seed, zlib.crc32(path.encode())])
        # Of the kernel's own size, since that differs a hundredfold within and between families.
        down = random.normal(0, kernel.std(), (len(kernel), rank))
        adapters[layer + DOWN] = down.astype(np.float32)
        adapters[layer + UP] = np.zeros((rank, kernel.shape[1]), np.float32)
    return adapters


def role_of(path: str) -> Role:
    return {DOWN: Role.KERNEL, UP: Role.CORRECTION}.get(path.rpartition("/")[2], Role.TABLE)


def attached(frozen: Params, adapters: Params) -> Params:
    """The two as one tree, which a model runs with."""
    return nested(by_path(frozen) | by_path(adapters))


def merged(frozen: Arrays, adapters: Arrays) -> Arrays:
    """The weights of a plain model, each in the type that it had."""
    weights = dict(frozen)
    for path, adapter in adapters.items():
        if path.endswith(LAST_ROWS):
            name = path.removesuffix(LAST_ROWS)
            weights[name] = aligned.with_rows(frozen[name][: -len(adapter)], adapter)
        elif path.endswith(DOWN):
            layer = path.removesuffix(DOWN)
            kernel = frozen[layer + "kernel"]
            total = aligned.empty(kernel.shape, kernel.dtype, aligned.is_by_columns(kernel))
            change = np.matmul(adapter, adapters[layer + UP], out=np.empty_like(total, np.float32))
            total[:] = change + kernel
            weights[layer + "kernel"] = total
    return weights
