"""NumPy arrays that JAX on a CPU uses where they lie, with no copy."""

import math
from typing import Any

import numpy as np

_ALIGNMENT = 64


def empty(shape: tuple[int, ...], dtype: Any, by_columns: bool = False) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    space = np.empty(size + _ALIGNMENT, np.uint8)
    content = space[-space.ctypes.data % _ALIGNMENT :][:size]
    return content.view(dtype).reshape(shape, order="F" if by_columns else "C")


def with_rows(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A longer table, in the same type and order."""
    longer = empty((len(table) + len(rows), *table.shape[1:]), table.dtype, is_by_columns(table))
    longer[: len(table)], longer[len(table) :] = table, rows
    return longer


def is_by_columns(matrix: np.ndarray) -> bool:
    return matrix.ndim == 2 and matrix.strides[0] < matrix.strides[1]
