"""Finding the model that a path stands for: a model directory, a run's best, or a checkpoint."""

import hashlib
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from etils import epath

from nmt_jax import storage
from nmt_jax.errors import UserError
from nmt_jax.store import layout
from nmt_jax.store.model_directory import StoredModel, load_description, load_directory

if TYPE_CHECKING:
    from nmt_jax.store.checkpoints import Checkpoints

log = logging.getLogger(__name__)


def missing_files(directory: epath.Path) -> list[str]:
    return [name for name in layout.model_files(directory) if not (directory / name).exists()]


def find_description(path: storage.PathLike) -> epath.Path:
    """The folder with the config and tokenizers of a model directory or a work directory."""
    root = storage.as_path(path)
    places = root, root / layout.BEST_MODEL, root / layout.SPARE_DESCRIPTION
    for directory in places:
        if set(missing_files(directory)) <= {layout.WEIGHTS}:
            return directory
    if not root.exists():
        raise UserError(f"There is no model at {root}: it does not exist.")
    is_run = (root / layout.RECORD).exists() or (root / layout.CHECKPOINTS).exists()
    for directory in places[:2]:
        missing = missing_files(directory)
        if len(missing) < len(layout.model_files(directory)) or (is_run and directory != root):
            raise UserError(
                f"{directory} lacks {', '.join(missing)}. Weights and checkpoints cannot be used "
                "without their config and tokenizers, so restore those."
            )
    raise UserError(
        f"{root} is not a model directory or a work directory. "
        "For another tool's model, see `nmt-jax import`."
    )


def load_run_description(workdir: epath.Path) -> StoredModel:
    """As the run wrote it. People edit the one in `model/`, so that is the second choice."""
    spare = workdir / layout.SPARE_DESCRIPTION
    is_whole = missing_files(spare) == [layout.WEIGHTS]
    return load_description(spare if is_whole else find_description(workdir))


def load_model(path: storage.PathLike, step: int | None = None) -> StoredModel:
    """A model directory, or a work directory's best model, or its checkpoint at `step`."""
    root, directory = storage.as_path(path), find_description(path)
    if step is None and (directory / layout.WEIGHTS).exists():
        return load_directory(directory)

    from nmt_jax.store.checkpoints import Checkpoints  # Orbax is slow to import.

    checkpoints = Checkpoints(root)
    if not (steps := checkpoints.steps()):
        lacks = f"{layout.WEIGHTS} and no " * (step is None)
        raise UserError(f"{root} has no {lacks}checkpoints.")
    if step is None:
        step = _best_checkpoint(checkpoints, root)
    elif step not in steps:
        raise UserError(f"{root} has checkpoints at {', '.join(map(str, steps))}, not at {step}.")
    return checkpoints.model_at(step, load_description(directory))


def weights_digest(models: Iterable[StoredModel]) -> str:
    digest = hashlib.sha256()
    for model in models:
        for _, weight in sorted(model.weights.items()):
            digest.update(weight.tobytes())
    return digest.hexdigest()[:24]


def _best_checkpoint(checkpoints: "Checkpoints", workdir: epath.Path) -> int:
    progress = checkpoints.read_newest(parts=()).progress
    if not progress.validations:  # Before a run's first validation, its newest one stands in.
        return progress.step
    kept = [v.step for v in progress.ranking() if v.step in checkpoints.steps()] or [progress.step]
    log.warning(
        "%s lacks %s, so the checkpoint at step %d is used: %s.",
        workdir / layout.BEST_MODEL,
        ", ".join(missing_files(workdir / layout.BEST_MODEL)),
        kept[0],
        "it is the best model" if kept[0] == progress.best.step else "the best one is gone too",
    )
    return kept[0]
