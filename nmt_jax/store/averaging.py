"""Averaging the weights of checkpoints or models."""

import logging
from collections.abc import Sequence

import numpy as np

from nmt_jax import storage
from nmt_jax.errors import UserError
from nmt_jax.store.checkpoints import Checkpoints
from nmt_jax.store.loading import find_description, load_model
from nmt_jax.store.model_directory import StoredModel

log = logging.getLogger(__name__)


def average_models(paths: Sequence[str], steps: Sequence[int] = (), last: int = 0) -> StoredModel:
    """Of model directories, and of work directories' `steps`, `last` few or all checkpoints."""
    members: list[tuple[str, int | None]] = []
    for path in paths:
        find_description(path)
        chosen = steps or Checkpoints(storage.as_path(path)).steps()[-last:]
        members += [(path, step) for step in chosen] or [(path, None)]
    if len(members) < 2:
        raise UserError(f"Averaging needs two or more checkpoints or models, not {len(members)}.")
    first = load_model(*members[0])
    totals = {path: x.astype(np.float64) for path, x in first.weights.items()}
    for member in members[1:]:
        model, names = load_model(*member), f"{members[0][0]} and {member[0]}"
        _check_alike(first, model, names)
        for path, weight in model.weights.items():
            totals[path] += weight
    log.info("Averaged %s.", ", ".join(p if s is None else f"{p} at {s}" for p, s in members))
    return first.with_weights({path: x / len(members) for path, x in totals.items()}, "the average")


def _check_alike(first: StoredModel, other: StoredModel, names: str) -> None:
    first.tokenizers.check_same_vocabularies(other.tokenizers, names)
    if first.tokenizers.source.right_to_left != other.tokenizers.source.right_to_left:
        raise UserError(f"{names} read in different directions.")
    theirs = other.architecture
    for name, value in first.architecture.items():
        if value != theirs[name]:
            raise UserError(f"{names} differ in {name}: {value} and {theirs[name]}.")
