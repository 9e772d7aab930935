"""Files of weights: NumPy's `.npz`, with a stamp as the archive's comment."""

import json
import math
import zipfile
from collections.abc import Collection
from typing import IO, Any

import ml_dtypes
import numpy as np
from etils import epath
from numpy.lib import format as npy

from nmt_jax import storage
from nmt_jax.arrays import aligned
from nmt_jax.config import Settings
from nmt_jax.errors import UserError
from nmt_jax.models.weights import Arrays

_CHUNK_BYTES = 1 << 20
_TILE = 128  # Of a transposition that stays in the cache.


def write_arrays(
    path: epath.Path, arrays: Arrays, stamp: Settings, by_columns: Collection[str] = ()
) -> None:
    """The matrices named in `by_columns` are stored in Fortran's order."""
    with storage.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = json.dumps(stamp).encode()
        for name, array in arrays.items():
            array, transposed = np.asarray(array), name in by_columns
            header = {"descr": array.dtype.str, "fortran_order": transposed, "shape": array.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                rows = np.atleast_2d(array.T if transposed else array)
                for start in range(0, len(rows), _TILE):
                    member.write(_contiguous(rows[start : start + _TILE]).view(np.uint8).data)


def _contiguous(rows: np.ndarray) -> np.ndarray:
    if rows.flags.c_contiguous:
        return rows
    copy = np.empty(rows.shape, rows.dtype)
    for start in range(0, rows.shape[1], _TILE):
        copy[:, start : start + _TILE] = rows[:, start : start + _TILE]
    return copy


def read_arrays(path: epath.Path) -> tuple[Arrays, Settings | None]:
    """The arrays, and the stamp if there is one."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            arrays = {}
            for entry in archive.infolist():
                with archive.open(entry) as member:
                    arrays[entry.filename.removesuffix(".npy")] = _read(member, entry.file_size)
            return arrays, json.loads(archive.comment or "null")
    except (zipfile.BadZipFile, ValueError, EOFError, TypeError):
        raise UserError(f"{path} is damaged: it is not a whole file of NumPy arrays.") from None


def _read(member: IO[bytes], member_size: int) -> np.ndarray:
    is_first_version = npy.read_magic(member) == (1, 0)
    read_header: Any = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(member)
    dtype = np.dtype(ml_dtypes.bfloat16) if dtype == "V2" else dtype  # NumPy has no name for it.
    if (size := math.prod(shape) * dtype.itemsize) != member_size - member.tell():
        raise EOFError
    content = aligned.empty((size,), np.uint8)
    for start in range(0, size, _CHUNK_BYTES):
        content[start : start + _CHUNK_BYTES] = np.frombuffer(member.read(_CHUNK_BYTES), np.uint8)
    return content.view(dtype).reshape(shape, order="F" if is_fortran else "C")
