"""Reading NJUNMT's YAML files, so that every option is either used or named."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from nmt_jax.config.options import Option
from nmt_jax.errors import UserError, suggest
from nmt_jax.storage import PathLike, as_path

log = logging.getLogger(__name__)


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_maps = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both_maps else value
    return merged


def read_yaml(paths: Sequence[PathLike]) -> "Section":
    merged: dict[str, Any] = {}
    for path in paths:
        try:
            content = yaml.safe_load(as_path(path).read_bytes())
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not plain YAML: {' '.join(str(error).split())}") from None
        merged = merge(merged, Section(content, str(path)).values)
    return Section(merged, "")


class Section:
    """A map of options that remembers which were read. Null stands for the default."""

    def __init__(self, values: Any, name: str) -> None:
        if not isinstance(values, dict | None):
            raise UserError(f"{name} must be a map of options, not {values!r}.")
        self.values = {str(key): value for key, value in (values or {}).items()}
        self._name, self._read, self._children = name, set[str](), list[Section]()

    def path(self, key: str) -> str:
        return f"{self._name}/{key}".removeprefix("/")

    def raw(self, key: str) -> Any:
        self._read.add(key)
        return self.values.get(key)

    def get(self, key: str, default: Any, kind: type | None = None) -> Any:
        if (value := self.raw(key)) is None:
            return default
        return Option(default, "", type=kind or type(default)).parse(self.path(key), value)

    def choice(self, key: str, default: Any, meanings: Mapping[Any, Any]) -> Any:
        """What the value means here. A class name's dotted prefix is left out."""
        value = self.get(key, default, str)
        name = value and value.rpartition(".")[2]
        if name not in meanings:
            valid = ", ".join(filter(None, meanings))
            raise UserError(f"{self.path(key)} must be one of {valid}, not {value}.")
        return meanings[name]

    def dropout(self, key: str, keep: float = 1.0) -> float:
        return round(1 - self.get(key, keep), 9)

    def child(self, values: Any, name: str) -> "Section":
        self._children.append(Section(values, self.path(name)))
        return self._children[-1]

    def section(self, key: str) -> "Section":
        return self.child(self.raw(key), key)

    def note(self, key: str, message: str) -> None:
        log.warning("NJUNMT's %s %s.", self.path(key), message)

    def ignore(self, reason: str, *keys: str) -> None:
        for key in keys:
            if self.raw(key) not in (None, {}, []):
                self.note(key, f"is not used: {reason}")

    def ignore_the_rest(self, reason: str) -> None:
        self.ignore(reason, *sorted(self.values.keys() - self._read))

    def check_all_read(self) -> None:
        for key in sorted(self.values.keys() - self._read):
            raise UserError(f"NJUNMT has no option {self.path(key)}.{suggest(key, self._read)}")
        for child in self._children:
            child.check_all_read()
