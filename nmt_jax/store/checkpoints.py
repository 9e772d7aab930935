"""Checkpoints, by Orbax: a folder for each step, which appears whole or not at all."""

import contextlib
import dataclasses
import errno
import json
import logging
import os
import re
import uuid
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import path as orbax_path
from orbax.checkpoint import v1 as ocp

from nmt_jax import storage
from nmt_jax.config import Settings
from nmt_jax.errors import UserError
from nmt_jax.models import adapters
from nmt_jax.models.weights import Arrays
from nmt_jax.store.layout import CHECKPOINTS, FORMAT_VERSION, FROZEN_WEIGHTS, check_format_version
from nmt_jax.store.model_directory import StoredModel
from nmt_jax.store.progress import Progress
from nmt_jax.store.weight_files import read_arrays

log = logging.getLogger(__name__)

PARTS = ("weights", "average", "optimizer")
_COMMITTED, _AMENDMENT = "commit_success.txt", "progress.json"
_OWN_NAMES = {*PARTS, _COMMITTED, _AMENDMENT, "_CHECKPOINT_METADATA", "orbax.checkpoint"}
# TensorStore's names for faults of a disk, a network or a permission, not of the data.
_PASSING = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|PERMISSION_DENIED|UNAUTHENT"
)


class DamagedError(UserError):
    pass


class Checkpoint(NamedTuple):
    parts: dict[str, Arrays]  # Each by dotted paths.
    progress: Progress
    stamp: Settings | None  # That of the model.


class Checkpoints:
    """Orbax numbers its operations, so every host must save and read alike. The leader writes."""

    def __init__(self, workdir: epath.Path) -> None:
        self._local = storage.is_local(workdir)
        self.directory = (workdir.resolve() if self._local else workdir) / CHECKPOINTS

    def _folders(self) -> list[epath.Path]:
        entries = self.directory.iterdir() if self.directory.exists() else []
        return [path for path in entries if path.name[0].isdecimal() and path.is_dir()]

    def _is_finished(self, folder: epath.Path) -> bool:
        """Orbax gives a finished folder its name on a disk, and marks it in a bucket."""
        signs = _OWN_NAMES if self._local else [_COMMITTED]
        return folder.name.isdecimal() and any((folder / name).exists() for name in signs)

    def steps(self) -> list[int]:
        return sorted(int(folder.name) for folder in self._folders() if self._is_finished(folder))

    def start_saving(self, checkpoint: Checkpoint) -> Callable[[], None]:
        """Returns a function that waits for the end."""
        description: Any = {
            "format_version": FORMAT_VERSION,
            "checksums": {part: _checksum(arrays) for part, arrays in checkpoint.parts.items()},
            "progress": dataclasses.asdict(checkpoint.progress),
            "stamp": checkpoint.stamp,
        }
        path, parts = self.directory / str(checkpoint.progress.step), checkpoint.parts
        with _as_system_error(path):
            response = ocp.save_checkpointables_async(path, parts, custom_metadata=description)
        return _as_system_error(path)(response.result)

    def amend(self, progress: Progress) -> None:
        """For a step that is validated after it was saved. Its arrays are never at risk."""
        path = self.directory / str(progress.step) / _AMENDMENT
        storage.write_json(path, dataclasses.asdict(progress))

    def keep_only(self, steps: Collection[int]) -> None:
        """Also clears away unfinished saves. Orbax's own retention would take users' files too."""
        for folder in self._folders():
            if not folder.name.isdecimal():
                if self._local and orbax_path.step.is_path_temporary(folder):
                    folder.rmtree()
            elif not (int(folder.name) in steps and self._is_finished(folder)):
                (folder / _COMMITTED).unlink(missing_ok=True)
                storage.remove_own(folder, _OWN_NAMES.__contains__)

    def set_aside_after(self, step: int) -> None:
        for path in (self.directory / str(later) for later in self.steps() if later > step):
            path.rename(path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:4]}"))

    def read(self, step: int, parts: Collection[str] = PARTS) -> Checkpoint:
        """Only a checkpoint that fails twice, with all its files readable, counts as damaged."""
        path = self.directory / str(step)
        with contextlib.suppress(DamagedError):
            return _read(path, parts)
        _read_every_file(path)
        return _read(path, parts)

    def read_newest(self, parts: Collection[str] = PARTS) -> Checkpoint:
        for step in reversed(self.steps()):
            try:
                return self.read(step, parts)
            except DamagedError as error:
                log.warning("%s Trying the one before.", error)
        raise UserError(f"No checkpoint in {self.directory} can be read. Use a new --workdir.")

    def frozen_model(self, description: StoredModel) -> StoredModel:
        path = self.directory.parent / FROZEN_WEIGHTS
        if not path.exists():
            raise UserError(f"{path} is missing, and the checkpoints hold only its adapters.")
        weights, stamp = read_arrays(path)
        return description.with_weights(weights, str(path), stamp)

    def model_at(self, step: int, description: StoredModel) -> StoredModel:
        """With the running average of the weights, if the run keeps one."""
        checkpoint = self.read(step, ["average"])
        arrays = checkpoint.parts.get("average") or self.read(step, ["weights"]).parts["weights"]
        weights = {name.replace(".", "/"): x for name, x in arrays.items()}
        if any(path.endswith(f"/{adapters.DOWN}") for path in weights):
            weights = adapters.merged(self.frozen_model(description).weights, weights)
        return description.with_weights(weights, f"{self.directory}/{step}", checkpoint.stamp)


def _checksum(arrays: Arrays) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    return checksum


def _read(path: epath.Path, parts: Collection[str]) -> Checkpoint:
    # The state is replicated, so each host loads it with no need to wait for the others.
    on_this_host = ocp.Context()
    on_this_host.multiprocessing.primary_host = jax.process_index()
    on_this_host.multiprocessing.active_processes = {jax.process_index()}
    try:
        with on_this_host:
            description: Any = ocp.checkpointables_metadata(path).custom_metadata
            check_format_version(description, path)
            sums = {k: v for k, v in description["checksums"].items() if k in parts}
            arrays = ocp.load_checkpointables(path, dict.fromkeys(sums)) if sums else {}
        if any(_checksum(arrays[part]) != checksum for part, checksum in sums.items()):
            raise ValueError("its checksum is wrong")
        progress = description["progress"]
        if (path / _AMENDMENT).exists():
            progress = json.loads((path / _AMENDMENT).read_bytes())
        return Checkpoint(arrays, Progress.from_json(progress), description.get("stamp"))
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Damage can surface as nearly any type of error.
        if reason := _fault_of_the_system(error):
            raise OSError(f"Could not read {path}: {reason}. Nothing was changed.") from error
        reason = str(error).strip().split("\n")[0][:120]
        raise DamagedError(f"The checkpoint {path} is damaged ({reason}).") from error


def _read_every_file(folder: epath.Path) -> None:
    """Brings out any error of the system's that Orbax took for a malformed checkpoint."""
    for path in folder.iterdir():
        if path.is_dir():
            _read_every_file(path)
        else:
            storage.file_digest(path)


def _fault_of_the_system(error: BaseException | None) -> str | None:
    """Why a disk or a bucket failed, if that is behind the error. A missing file is damage."""
    while error:
        reported = re.search(r"os_error_code='(\d+)'", str(error))  # As TensorStore does.
        code = int(reported[1]) if reported else getattr(error, "errno", None)
        if code and code not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR):
            return os.strerror(code)
        is_passing = isinstance(error, ConnectionError | TimeoutError | PermissionError)
        if is_passing or _PASSING.search(str(error)):
            return str(error).split(" [source")[0]
        error = error.__cause__ or error.__context__
    return None


@contextlib.contextmanager
def _as_system_error(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        reason = _fault_of_the_system(error) or str(error).split(" [source")[0]
        raise OSError(f"Could not save {path}: {reason}.") from error
