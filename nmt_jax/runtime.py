"""Process-wide settings that make JAX start and run faster, and running out of memory."""

import contextlib
import ctypes
import os
import pathlib
import platform
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nmt_jax import hardware, storage
from nmt_jax.errors import UserError
from nmt_jax.threads import usable_cores

MOST_COMPILED_BYTES = 1 << 30
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def keep_freed_memory() -> None:
    """Tells glibc to keep freed memory, unless there is an accelerator. Call it before JAX starts.

    XLA on CPU frees its scratch memory after every step, and faulting the pages in again is slow.
    The commands call this; importing the library does not, as it affects the whole process.
    """
    if platform.libc_ver()[0] == "glibc" and not hardware.may_use_accelerator():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def use_wide_vectors() -> None:
    """For the training step, as `pmap` takes no compiler options. The user's own flags win."""
    flags = (f"--{name}={value}" for name, value in hardware.CPU.compiler_options.items())
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))


def share_the_gpu() -> None:
    """Takes GPU memory as it is needed. JAX would reserve 75%, which a training run may hold."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def cache_compilations() -> None:
    """Turns on JAX's persistent compilation cache, unless the program has chosen its own."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    # Only the first host writes the cache. Next time it would leave the others waiting for it.
    if jax.distributed.is_initialized() and hardware.current().hosts_compile_together:
        return
    folder = storage.user_cache("compiled")
    if not folder.is_absolute():  # A user with no home folder goes without,
        return
    with contextlib.suppress(OSError):  # as does one who cannot write there.
        folder.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def trim_compilation_cache() -> None:
    """Drops the programs used longest ago. JAX's own limit fails for a user id with no name."""
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        programs = {
            x: x.stat() for x in pathlib.Path(storage.user_cache("compiled")).glob("*-cache")
        }
        total = 0
        for path in sorted(programs, key=lambda path: -programs[path].st_atime):
            total += programs[path].st_size
            if total > MOST_COMPILED_BYTES:
                path.unlink()


def compile_ahead(function: Any, calls: Sequence[tuple[Any, ...]]) -> None:
    """Compiles a jitted function for several shapes at once, as XLA does little in parallel."""
    import jax
    import psutil

    with ThreadPoolExecutor(usable_cores()) as pool:
        pending = [pool.submit(function.lower(*arguments).compile) for arguments in calls]
    room = psutil.virtual_memory().total / jax.local_device_count()
    for needs in (program.result().memory_analysis() for program in pending):
        if hardware.current().is_host_memory and needs and needs.temp_size_in_bytes > room:
            raise MemoryError


@contextlib.contextmanager
def on_out_of_memory(advice: str) -> Iterator[None]:
    """Turns an allocation failure into an error that says which option to change."""
    import jax

    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        signs = ("RESOURCE_EXHAUSTED", "Out of memory")
        if not (isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)):
            raise
        if not hardware.current().is_host_memory:
            advice += (
                " If another program has the device, such as a training run, use another one or "
                "set JAX_PLATFORMS=cpu."
            )
        raise UserError(f"Out of memory. {advice}") from None
