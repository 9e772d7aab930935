"""Neural machine translation on JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from nmt_jax.errors import UserError

if TYPE_CHECKING:
    from nmt_jax import runtime
    from nmt_jax.decoding.translator import Translator

__version__ = "0.1.0"
__all__ = ["Translator", "UserError", "runtime"]


def __getattr__(name: str) -> Any:
    # JAX is imported on first use, so that `--help` answers at once.
    if name == "Translator":
        from nmt_jax.decoding.translator import Translator

        return Translator
    if name == "runtime":
        return importlib.import_module("nmt_jax.runtime")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
