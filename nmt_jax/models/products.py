"""Matrix products in the form that each kind of device runs fastest."""

from typing import Any

import jax
import jax.numpy as jnp

from nmt_jax import hardware

TRANSPOSED = "_transposed"  # It ends the name of a weight that is held so.
_LEAST_INPUTS, _LEAST_OUTPUTS = 256, 256
_LEAST_COLUMNS = 16  # They fill a vector register.
_STRETCH = 64


def product(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """In the type of `rows`, whatever that of `matrix`."""
    if rows.dtype == jnp.bfloat16 and hardware.current().sums_in_float32:
        return _summed_in_float32(rows, matrix)
    return rows @ _in_type_of(rows, matrix)


def is_large(inputs: int, outputs: int) -> bool:
    """Whether a search reads such a matrix faster with `weights_first`."""
    return inputs >= _LEAST_INPUTS and outputs >= _LEAST_OUTPUTS


def weights_first(rows: jax.Array, matrix: jax.Array, stored_as: Any) -> jax.Array:
    """`rows @ matrix.T`. With a few rows on a CPU, this way round is twice as fast."""
    matrix = _in_type_of(rows, matrix)
    if not hardware.current().packs_second_operand:
        return jnp.einsum("ri,oi->ro", rows, matrix, preferred_element_type=stored_as)
    columns = jnp.dot(matrix, transposed(rows), preferred_element_type=jnp.float32)
    return jax.lax.optimization_barrier(columns).T.astype(stored_as)


def lies_in_columns(x: jax.Array) -> bool:
    """Whether a result of `weights_first` is best read as it lies, with its last axis outermost."""
    return hardware.current().packs_second_operand and x.size >= _LEAST_COLUMNS * x.shape[-1]


def side_by_side(*results: jax.Array) -> jax.Array:
    """Joins their last axes, and writes them out in the order that `weights_first` leaves."""
    if not lies_in_columns(results[0]):
        return jnp.concatenate(results, -1)
    return jax.lax.optimization_barrier(jnp.concatenate([x.T for x in results])).T


def in_rows(x: jax.Array) -> jax.Array:
    """Writes out a long result by rows, a stretch at a time so as to stay in the CPU's cache."""
    if not lies_in_columns(x):
        return x
    columns, size = x.reshape(-1, x.shape[-1]).T, x.shape[-1]
    rows = columns.shape[1]
    stretches = jnp.pad(columns, ((0, -size % _STRETCH), (0, 0))).reshape(-1, _STRETCH, rows)
    turned = _written_out(_written_out(stretches).swapaxes(1, 2))
    return _written_out(turned.swapaxes(0, 1)).reshape(*x.shape[:-1], -1)[..., :size]


def _written_out(x: jax.Array) -> jax.Array:
    """In the order of its axes. XLA would be free to choose another for any but a flat array."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _in_type_of(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    if matrix.dtype.itemsize < rows.dtype.itemsize:
        # This changes nothing, but XLA must wait for `rows`. It would widen all weights at once.
        zero = (rows[0, 0] > 1) & (rows[0, 0] < 0)
        matrix = matrix.take(jnp.arange(len(matrix)) + zero, axis=0, mode="clip")
    return matrix.astype(rows.dtype)


def result_type(dtype: Any) -> Any:
    """What a product of that type should be stored as."""
    return jnp.float32 if hardware.current().sums_in_float32 else dtype


def transposed(x: jax.Array) -> jax.Array:
    """A real copy. Folded into a product's first operand, a transpose is far slower on a CPU."""
    return jax.lax.optimization_barrier(x.T)


def _dot(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    return jnp.dot(rows, matrix.astype(rows.dtype), preferred_element_type=jnp.float32)


@jax.custom_vjp
def _summed_in_float32(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    return _dot(rows, matrix).astype(rows.dtype)


def _gradients(saved: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[Any, Any]:
    rows, matrix = saved
    for_rows = _dot(gradient, matrix.astype(rows.dtype).T).astype(rows.dtype)
    return for_rows, _dot(transposed(rows), gradient).astype(matrix.dtype)


_summed_in_float32.defvjp(lambda *inputs: (_summed_in_float32(*inputs), inputs), _gradients)
