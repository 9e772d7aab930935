"""A Hugging Face model's folder: fetching it, and its settings, card and tensors.

Only data is read. Code in a repository is neither downloaded nor run.
"""

import contextlib
import functools
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import yaml
from etils import epath

from nmt_jax import storage
from nmt_jax.errors import UserError, import_optional
from nmt_jax.models.weights import Arrays

CONFIG, CARD = "config.json", "README.md"
_SAFETENSORS, _PICKLE, _INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"
_SHARD_BYTES = 2_000_000_000


def download(name: str, check: Callable[[epath.Path], Any]) -> epath.Path:
    """`check` can refuse the model by its small files, before its weights are fetched."""
    hub = import_optional("huggingface_hub", "huggingface")

    def fetch(*patterns: str) -> epath.Path:
        try:
            return epath.Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
        except Exception as error:  # The hub's client raises many kinds.
            reason = str(error).strip().split("\n")[0]
            raise UserError(
                f"{name} is not a folder, and could not be downloaded: {reason}"
            ) from None

    check(directory := fetch("*.json", "*.spm", "*.model", CARD))
    for weights in (_SAFETENSORS, _PICKLE):
        directory = fetch(*_shards(directory, weights))
        if (directory / _shards(directory, weights)[0]).exists():
            break
    return directory


def optional_json(path: epath.Path) -> dict[str, Any]:
    content = storage.read_json(path) if path.exists() else {}
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return content


def licence(directory: epath.Path) -> str:
    """As the YAML at the top of the model's card names it."""
    with contextlib.suppress(OSError, UnicodeError, yaml.YAMLError, TypeError, AttributeError):
        card = (directory / CARD).read_bytes().decode("utf-8-sig")
        header: Any = re.match(r"\s*---\s*\n(.*?)\n---", card, re.DOTALL)
        fields = yaml.load(header[1], yaml.BaseLoader)
        name = fields.get("license_name") or fields.get("license", "")
        return " ".join((name if isinstance(name, str) else ", ".join(name)).split())
    return ""


def _shards(directory: epath.Path, name: str) -> list[str]:
    if (directory / name).exists() or not (index := directory / (name + _INDEX)).exists():
        return [name]
    files = sorted(set(optional_json(index).get("weight_map", {}).values()))
    if not files or not all(re.fullmatch(r"\w[\w.-]*", file) for file in files):
        raise UserError(f"{index} must name files in its own folder.")
    return files


class Tensors(Mapping[str, np.ndarray]):
    """Each in the type that it is stored in. Safetensors are read only when asked for."""

    def __init__(self, directory: epath.Path) -> None:
        self._readers: dict[str, Callable[[], np.ndarray]] = {}
        for name, add in ((_SAFETENSORS, self._add_safetensors), (_PICKLE, self._add_pickle)):
            paths = [directory / file for file in _shards(directory, name)]
            if missing := [path.name for path in paths if not path.exists()]:
                if len(missing) < len(paths):
                    raise UserError(f"{directory} lacks {', '.join(missing)}.")
                continue
            for path in paths:
                add(path)
            return
        raise UserError(f"{directory} has neither {_SAFETENSORS} nor {_PICKLE}, nor their shards.")

    def _add_safetensors(self, path: epath.Path) -> None:
        safetensors = import_optional("safetensors", "huggingface")

        def read(name: str) -> np.ndarray:
            # An open file stays mapped, which would double the memory in use.
            with safetensors.safe_open(os.fspath(path), "numpy") as file:
                return file.get_tensor(name)

        try:
            with safetensors.safe_open(os.fspath(path), "numpy") as file:
                self._readers |= {x: functools.partial(read, x) for x in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged: {error}") from None

    def _add_pickle(self, path: epath.Path) -> None:
        torch = import_optional("torch", "huggingface")

        def read(tensor: Any) -> np.ndarray:
            if tensor.dtype == torch.bfloat16:
                return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            return tensor.detach().numpy()

        try:
            state = torch.load(os.fspath(path), map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            if "not in the zipfile format" in str(error):
                raise UserError(
                    f"{path} is damaged, or is from before PyTorch 1.6, which the installed one "
                    "cannot read safely. Use the model's safetensors, or import it with torch 2.13."
                ) from None
            raise UserError(f"{path} is damaged, or holds more than tensors.") from None
        self._readers |= {name: functools.partial(read, x) for name, x in state.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._readers:
            raise UserError(f"The model's weights lack {name}.")
        tensor = self._readers[name]()
        if "float" not in tensor.dtype.name:
            raise UserError(f"{name} is quantised to {tensor.dtype}. Import the original model.")
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def first_name(self, *names: str) -> str:
        """A tied table may be stored under any of its names."""
        return next((name for name in names if name in self), names[0])


def write_tensors(tensors: Arrays, directory: epath.Path) -> None:
    save = import_optional("safetensors.numpy", "huggingface").save
    shards: list[Arrays] = [{}]
    for name, tensor in tensors.items():
        if sum(x.nbytes for x in shards[-1].values()) >= _SHARD_BYTES:
            shards.append({})
        shards[-1][name] = tensor
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        file = file if len(shards) > 1 else _SAFETENSORS
        contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in shard.items()}
        storage.write_bytes(directory / file, save(contiguous, metadata={"format": "pt"}))
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        index = {"metadata": {}, "weight_map": places}
        storage.write_json(directory / (_SAFETENSORS + _INDEX), index)
