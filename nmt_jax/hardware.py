"""What suits each kind of device."""

import contextlib
import dataclasses
import importlib.util
import os
import pathlib
from typing import Any

from nmt_jax.threads import usable_cores

_LEAST_WIDTH_FOR_BFLOAT16 = 512


def cpu_has(feature: str) -> bool:
    features = pathlib.Path("/proc/cpuinfo")
    return features.exists() and feature in features.read_text()


@dataclasses.dataclass(frozen=True)
class Hardware:
    dtype: str  # What `auto` computes in.
    search_slots: tuple[int, ...]  # The numbers of sentences at once that are compiled.
    search_rows: int  # Sentences times beams that are enough to keep the device busy.
    search_lanes: int  # Searches that a device runs side by side at full speed.
    search_programs: int  # The most for one input.
    program_tokens: int  # The padding that another program must save a model of 100 MB.
    served_slots: int  # A server's. Its batches are small, and must fill them.
    search_room: int  # Most source tokens times beams in a batch, which bounds memory.
    search_bytes: int  # So does this, on what a large model keeps of those tokens.
    beams_masking_history: int  # Most. That costs their square; more look their keys up in lists.
    beams_listing_source: int  # Most. Sources can then be packed. More read them by a product.
    own_tokens_at_once: int  # Of a sentence's shortlist; 0 for all. Fewer can skip its padding.
    score_tokens: int  # In a batch that is scored.
    batches_at_once: int  # One batch's small operations leave most of a device idle.
    loss_block_logits: int  # Few enough for a CPU's cache, or enough to keep an accelerator busy.
    timed_product_size: int  # Of the square matrices that measure its speed.
    share_of_peak: float  # That training reaches. It only chooses a recipe; the length is timed.
    busy_batch: int  # Tokens in a training batch that keep it busy.
    sums_in_float32: bool  # Whether bfloat16 products are fast only with float32 results.
    rounds_float32: bool  # Unless told not to. A CPU that is told so runs thin products slowly.
    packs_second_operand: bool  # Whether a product first copies it, which costs a thin one most.
    is_host_memory: bool  # Asking for too much of it gets a process killed without a word.
    compiler_options: dict[str, Any]
    hosts_compile_together: bool  # Each then tunes a share of the kernels, and waits for the rest.


CPU = Hardware(
    dtype="float32",
    search_slots=(1, 4, 8, 16, 32, 64),
    search_rows=160,
    search_lanes=min(4, usable_cores()),
    search_programs=4,
    program_tokens=2000,
    served_slots=8,
    search_room=20_480,
    search_bytes=96 << 20,
    beams_masking_history=0,
    beams_listing_source=5,
    own_tokens_at_once=8,
    score_tokens=1024,
    batches_at_once=min(4, usable_cores()),
    loss_block_logits=1 << 21,
    timed_product_size=1024,
    share_of_peak=0.55,
    busy_batch=2048,
    sums_in_float32=True,
    rounds_float32=False,
    packs_second_operand=True,
    is_host_memory=True,
    compiler_options={"xla_cpu_prefer_vector_width": 512} if cpu_has("avx512f") else {},
    hosts_compile_together=False,
)
ACCELERATOR = Hardware(
    dtype="bfloat16",
    search_slots=(1, 16, 32, 64, 128, 256, 512),
    search_rows=2560,
    search_lanes=1,
    search_programs=2,
    program_tokens=100_000,
    served_slots=32,
    search_room=163_840,
    search_bytes=2 << 30,
    beams_masking_history=32,
    beams_listing_source=0,
    own_tokens_at_once=0,
    score_tokens=8192,
    batches_at_once=2,
    loss_block_logits=1 << 26,
    timed_product_size=8192,
    share_of_peak=0.35,
    busy_batch=8192,
    sums_in_float32=False,
    rounds_float32=True,
    packs_second_operand=False,
    is_host_memory=False,
    compiler_options={},
    hosts_compile_together=True,
)
GPU_BEFORE_AMPERE = dataclasses.replace(ACCELERATOR, dtype="float32")


def current() -> Hardware:
    import jax

    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return CPU
    generation = getattr(device, "compute_capability", "")
    return GPU_BEFORE_AMPERE if generation.startswith(("5.", "6.", "7.")) else ACCELERATOR


def may_use_accelerator() -> bool:
    """Judged by what is installed, for settings that must be made before JAX starts."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return False
    return any(importlib.util.find_spec(plugin) for plugin in ("jax_plugins", "libtpu"))


def compute_dtype(name: str) -> Any:
    import jax

    return jax.numpy.dtype(current().dtype if name == "auto" else name)


def training_dtype(name: str, transformer_width: int) -> Any:
    """A CPU with bfloat16 instructions gains by them once products take most of the time."""
    is_wide = name == "auto" and transformer_width >= _LEAST_WIDTH_FOR_BFLOAT16
    return compute_dtype("bfloat16" if is_wide and current() is CPU and has_bfloat16() else name)


def has_bfloat16() -> bool:
    return cpu_has("avx512_bf16")


def products_in(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """Keeps float32 products in float32. GPUs and TPUs otherwise round their inputs."""
    import jax

    exact = jax.numpy.dtype(dtype) == "float32" and current().rounds_float32
    return jax.default_matmul_precision("highest" if exact else None)
