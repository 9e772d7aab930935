"""Dense layers and norms. They compute in their input's type, whatever that of their weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from nmt_jax.config.model import ModelConfig
from nmt_jax.models.adapters import DOWN, UP
from nmt_jax.models.products import TRANSPOSED, product, weights_first
from nmt_jax.models.recurrence import TAPS, tapped_product
from nmt_jax.models.weights import Role, Start, by_initializer, ones, weight, zeros


# Layer norm and softmax work in float32. Their closed-form derivatives read only their results, so
# the backward pass keeps one array in the narrow type, where autodiff would keep several wide ones.
@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def standardise(x: jax.Array, epsilon: float, centre: bool) -> tuple[jax.Array, jax.Array]:
    """Also returns the reciprocal of the deviation, which has no derivative here."""
    centred = x - x.mean(-1, keepdims=True, dtype=jnp.float32) if centre else x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)
    return (centred * scale).astype(x.dtype), scale


@standardise.defjvp
def _standardise_derivative(epsilon: float, centre: bool, primals: Any, tangents: Any) -> Any:
    (y, scale), (change,) = standardise(*primals, epsilon, centre), tangents
    explained = y * (y * change).mean(-1, keepdims=True)
    if centre:
        explained = change.mean(-1, keepdims=True) + explained
    return (y, scale), (scale.astype(y.dtype) * (change - explained), jnp.zeros_like(scale))


@jax.custom_jvp
def softmax(x: jax.Array) -> jax.Array:
    return jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)


softmax.defjvps(lambda change, y, _: y * (change - (y * change).sum(-1, keepdims=True)))


def _scale_and_shift(x: jax.Array, scale: Any = None, bias: Any = None) -> jax.Array:
    """In float32, so that each weight's gradient is summed over the rows in float32."""
    y = x.astype(jnp.float32)
    y = y if scale is None else y * scale
    return (y if bias is None else y + bias).astype(x.dtype)


class LayerNorm(nn.Module):
    epsilon: float
    offset: bool = True
    centre: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = weight(self, "scale", x.shape[-1:], Role.VECTOR, ones)
        bias = weight(self, "bias", x.shape[-1:], Role.VECTOR, zeros) if self.offset else None
        return _scale_and_shift(standardise(x, self.epsilon, self.centre)[0], scale, bias)


def transformer_norm(model: ModelConfig) -> LayerNorm:
    is_full = model.norm_kind == "layer"
    return LayerNorm(model.norm_epsilon, offset=is_full, centre=is_full, name="norm")


class Dense(nn.Module):
    size: int
    norm_epsilon: float | None = None  # If given, layer norm follows the bias.
    offset: bool = True  # False leaves out the last constant added, where it would have no effect.
    first_bias: Start = zeros

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        rows, is_adapted = x.reshape(-1, x.shape[-1]), self.has_variable("params", DOWN)
        stored: jax.Array | None = self.get_variable("params", "kernel" + TRANSPOSED)
        if stored is not None:
            y = product(rows, stored.T) if is_adapted else weights_first(rows, stored, rows.dtype)
        else:
            weight(self, "kernel", (x.shape[-1], self.size), Role.KERNEL, by_initializer)
            y = self._product(rows, "kernel")
        if is_adapted:
            y += self._product(self._product(rows, DOWN), UP)
        if self.offset or self.norm_epsilon:
            bias = weight(self, "bias", (self.size,), Role.VECTOR, self.first_bias)
            y = _scale_and_shift(y, bias=bias)
        if self.norm_epsilon:
            y = LayerNorm(self.norm_epsilon, self.offset, name="norm")(y)
        return y.reshape(*x.shape[:-1], self.size)

    @nn.nowrap
    def _product(self, rows: jax.Array, name: str) -> jax.Array:
        matrix: jax.Array = self.get_variable("params", name)
        if self.has_variable(TAPS, name):
            return tapped_product(rows, matrix.astype(rows.dtype), self.get_variable(TAPS, name))
        return product(rows, matrix)
