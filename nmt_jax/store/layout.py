"""The names in a model directory and a work directory, and the version of their format."""

import contextlib
import os
from typing import Any

from etils import epath

from nmt_jax import storage
from nmt_jax.errors import UserError
from nmt_jax.text import pair

FORMAT_VERSION = 3

# In a model directory, beside the tokenizers' files.
DESCRIPTION, WEIGHTS = "model.json", "weights.npz"
SHORTLIST = "shortlist.npz"  # A model is whole without it.
# In a work directory.
BEST_MODEL, CHECKPOINTS, CACHE, TENSORBOARD = "model", "checkpoints", "cache", "tensorboard"
CONFIG, RECORD, METRICS = "config.json", "run.json", "metrics.jsonl"
BUILT_IN, HELD_OUT = (
    "built-in",
    "held-out",
)  # That corpus, and validation pairs that were split off.
SPARE_DESCRIPTION = f"{CHECKPOINTS}/description"  # It keeps checkpoints usable without `model/`.
FROZEN_WEIGHTS = f"{CHECKPOINTS}/frozen.npz"  # What the adapters in a LoRA run's checkpoints adapt.


def check_format_version(description: dict[str, Any], path: epath.Path) -> None:
    if (version := description["format_version"]) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this nmt-jax reads up to "
            f"{FORMAT_VERSION}. Upgrade nmt-jax to open it."
        )


def model_files(directory: epath.Path) -> list[str]:
    """The names that make up the model in `directory`, whether or not they are all there."""
    names = [DESCRIPTION, WEIGHTS, pair.INDEX]
    with contextlib.suppress(OSError, UserError, LookupError, TypeError, AttributeError):
        for side, entry in storage.read_json(directory / pair.INDEX).items():
            names += [f"{side}.{name}" for name in entry["files"]]
    return names


def is_part_of_a_run(path: epath.Path, workdir: epath.Path) -> bool:
    """Whether training in `workdir` may replace or delete the file at `path`."""
    if not path.is_relative_to(workdir) or path == workdir:
        return False
    first = path.relative_to(workdir).parts[0]
    return first in (CONFIG, RECORD, METRICS, BEST_MODEL, CHECKPOINTS, HELD_OUT)


def is_stored(name: str) -> bool:
    """Whether a file belongs to some model or run, directly or through a link."""
    paths = {storage.as_path(name)}
    if storage.is_local(name):
        paths = {epath.Path(f(x)) for x in paths for f in (os.path.abspath, os.path.realpath)}
    for path in paths:
        if (path.parent / DESCRIPTION).exists():
            if path.name in (*model_files(path.parent), SHORTLIST):
                return True
        elif path.exists() and any(
            is_part_of_a_run(path, folder) and (folder / BEST_MODEL / DESCRIPTION).exists()
            for folder in path.parents
        ):
            return True
    return False
