"""Errors that a user can cause and mend."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """Bad input or a bad option. The commands print the message with no traceback."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """Names the nearest valid name, if one is near. A shared `--` or `data.` is not nearness."""

    def last_word(dotted: str) -> str:
        return dotted.lstrip("-").rpartition(".")[2].lower()

    def is_near(candidate: str) -> bool:
        typed, meant = last_word(name), last_word(candidate)
        abbreviates = len(typed) > 2 and (meant.startswith(typed) or meant.endswith("_" + typed))
        swapped = sorted(typed) == sorted(meant)
        return abbreviates or swapped or difflib.SequenceMatcher(a=typed, b=meant).ratio() >= 0.72

    nearest = difflib.get_close_matches(name, list(filter(is_near, valid)), n=1, cutoff=0)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def import_optional(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}. In a clone of nmt-jax, run: pip install '.[{extra}]'"
        ) from None
