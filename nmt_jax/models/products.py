"""Matrix products in the form that each kind of device runs fastest."""

from typing import Any

import jax
import jax.numpy as jnp

from nmt_jax import hardware

TRANSPOSED = "_transposed"  # It ends the name of a weight that is held so.
_LEAST_INPUTS, _LEAST_OUTPUTS = 256, 256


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


def side_by_side(*results: jax.Array) -> jax.Array:
    """Joins their last axes, and keeps the order in memory that `weights_first` leaves."""
    if not hardware.current().packs_second_operand:
        return jnp.concatenate(results, -1)
    return jax.lax.optimization_barrier(jnp.concatenate([x.T for x in results])).T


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
