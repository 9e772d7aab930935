"""Running a module over time with `lax.scan`, with each kernel's gradient taken after the loop.

Plain autodiff adds a thin product to every kernel's gradient at every step. Here the backward pass
only records each product's input and output gradient, as the cotangents of a "tap" that is scanned
over. One large product per kernel then gives the same sum, faster, and in float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util

from nmt_jax.arrays.hashing import fold_in
from nmt_jax.models.dropout import Seeds
from nmt_jax.models.products import TRANSPOSED

TAPS = "taps"
Tap = tuple[jax.Array, jax.Array]  # [..., rows, inputs] and [..., rows, outputs]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _tap(kernel: jax.Array, shape: tuple[int, int], dtype: Any) -> Tap:
    inputs, outputs = kernel.shape
    return jnp.zeros((*shape, inputs), dtype), jnp.zeros((*shape, outputs), dtype)


def _kernel_gradient(shape: Any, dtype: Any, _: None, recorded: Tap) -> tuple[jax.Array]:
    return (jnp.einsum("tri,tro->io", *recorded, preferred_element_type=jnp.float32),)


_tap.defvjp(lambda *arguments: (_tap(*arguments), None), _kernel_gradient)


@jax.custom_vjp
def tapped_product(x: jax.Array, kernel: jax.Array, tap: Tap) -> jax.Array:
    return x @ kernel


def _record(saved: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[Any, None, Tap]:
    x, kernel = saved
    return gradient @ kernel.T, None, (x, gradient)


tapped_product.defvjp(lambda x, kernel, tap: (x @ kernel, (x, kernel)), _record)


def unroll(step: nn.Module, state: Any, inputs: Any, constants: Any, seeds: Seeds) -> Any:
    """Scans `step(state, input, constants, seeds) -> (state, output)` over [rows, time, ...].

    Every matrix in `step` must be a Dense layer's, and be used exactly once a step.
    """
    first = jax.tree.leaves(inputs)[0]
    (rows, steps), dtype = first.shape[:2], first.dtype
    if step.is_initializing():
        step(state, jax.tree.map(lambda x: x[:, 0], inputs), constants, None)
    weights = traverse_util.flatten_dict(step.variables["params"])
    taps = {}
    for path in [path for path, x in weights.items() if x.ndim == 2]:
        if not path[-1].endswith(TRANSPOSED):  # Those never train.
            taps[path] = _tap(weights[path], (steps, rows), dtype)
        weights[path] = jax.lax.stop_gradient(weights[path]).astype(dtype)
    pure_step, params = step.clone(parent=None), traverse_util.unflatten_dict(weights)
    seeds = None if seeds is None else fold_in(seeds, "/".join(step.path))

    def body(state: Any, scanned: Any) -> Any:
        time, input, taps = scanned
        variables = {"params": params, TAPS: traverse_util.unflatten_dict(taps)}
        step_seeds = None if seeds is None else fold_in(seeds, time)
        return pure_step.apply(variables, state, input, constants, step_seeds)

    swap = functools.partial(jax.tree.map, lambda x: x.swapaxes(0, 1))
    state, outputs = jax.lax.scan(body, state, (jnp.arange(steps), swap(inputs), taps))
    return state, swap(outputs)
