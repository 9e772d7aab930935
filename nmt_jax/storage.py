"""Paths on a local disk or in a bucket, and writes that a crash cannot leave half done."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from etils import epath

from nmt_jax.errors import UserError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> epath.Path:
    return epath.Path(os.path.expanduser(path))  # A shell leaves the tilde of `--flag=~/x` alone.


def is_local(path: PathLike) -> bool:
    return "://" not in os.fspath(path)


def prepare_buckets(paths: Iterable[Any]) -> None:
    """Sets up the libraries behind bucket paths, if there are any. Call it before opening one."""
    if all(is_local(str(path)) for path in paths):
        return
    import fsspec

    # Where TensorFlow is installed epath would use its files, which lack part of Python's API.
    os.environ.setdefault("EPATH_USE_TF", "false")
    # By default a folder is listed once, so a host would never see what another has changed.
    for protocol in ("gs", "s3"):
        fsspec.config.conf.setdefault(protocol, {}).setdefault("use_listings_cache", False)


def split_paths(text: str) -> tuple[str, ...]:
    """Splits at commas, unless the comma is part of a file's name."""
    if "," in text and is_local(text) and os.path.exists(os.path.expanduser(text)):
        return (text,)
    return tuple(filter(None, text.split(",")))


def user_cache(*parts: str) -> epath.Path:
    """A local folder for things that can be made again."""
    root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return as_path(root).joinpath("nmt-jax", *parts)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def file_digest(path: PathLike) -> str:
    with as_path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_names_a_file(path: str) -> None:
    if os.path.basename(path) in ("", ".", "..") or as_path(path).is_dir():
        raise UserError(f"{path or 'An empty path'} names a folder. Name a file for the output.")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` only once it is complete."""
    target = as_path(os.path.realpath(as_path(path)) if is_local(path) else path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if is_local(target):
                file.flush()
                os.fsync(file.fileno())
                if target.exists():
                    shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def final_name(path: epath.Path) -> str:
    """The name that a file has, or that `replacing` would have given it."""
    return re.sub(r"^\.(.+)\.[0-9a-f]{8}\.partial$", r"\1", path.name)


def remove_own(folder: epath.Path, is_own: Callable[[str], Any]) -> None:
    """Removes the entries with names that we write, and the folder if it holds no others."""
    for path in list(folder.iterdir()):
        if is_own(final_name(path)):
            path.rmtree() if path.is_dir() else path.unlink()
    if folder.exists() and not any(folder.iterdir()):
        folder.rmdir()


def write_bytes(path: PathLike, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def copy_file(source: epath.Path, target: epath.Path) -> None:
    with source.open("rb") as reader, replacing(target) as writer:
        shutil.copyfileobj(reader, writer)


def write_json(path: PathLike, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(as_path(path).read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def new_directory(path: PathLike) -> epath.Path:
    """Names an output folder, refusing one whose contents could be overwritten."""
    directory = as_path(path)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} already exists and is not empty. Name a new folder.")
    return directory
