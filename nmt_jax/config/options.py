"""Declaring an option, and building a checked dataclass from a flat dict of settings."""

import dataclasses
import functools
import math
import numbers
import os
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from nmt_jax.errors import UserError, suggest
from nmt_jax.storage import split_paths

Settings = dict[str, Any]  # Values by dotted name, such as {"train.max_steps": 100}.


@dataclasses.dataclass(frozen=True)
class Like:
    """A default taken from the nearest earlier option of that name, in this group or around it."""

    name: str
    convert: Callable[[Any], Any] = lambda value: value
    wording: str = ""


@dataclasses.dataclass(frozen=True)
class Option:
    default: Any
    help: str
    choices: tuple[str, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    type: Any = None

    def parse(self, name: str, value: Any) -> Any:
        """Returns `value`, which may be text from a command line, as this option's type."""
        if typing.get_origin(self.type) is not tuple:
            return self._parse_one(name, value, self.type)
        if isinstance(value, str):
            value = split_paths(value)
        items = value if isinstance(value, tuple | list) else [value]
        return tuple(self._parse_one(name, item, typing.get_args(self.type)[0]) for item in items)

    def _parse_one(self, name: str, value: Any, kind: type) -> Any:
        try:
            value = _convert(value, kind)
        except (ValueError, TypeError, KeyError, OverflowError):
            wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
            raise UserError(f"{name} must be {wanted[kind]}, not {value!r}.") from None
        if self.choices and value not in self.choices:
            valid = ", ".join(self.choices)
            hint = suggest(value, self.choices)
            raise UserError(f"{name} must be one of {valid}, not {value!r}.{hint}")
        if kind in (int, float) and not self.low <= value <= self.high:
            limit = f"at least {self.low}" if value < self.low else f"at most {self.high}"
            raise UserError(f"{name} must be {limit}, not {value}.")
        return value


def _convert(value: Any, kind: type) -> Any:
    if kind is str:
        return os.fspath(value)
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
    if isinstance(value, bool) or not math.isfinite(number := float(value)):
        raise ValueError(value)
    if kind is int and not number.is_integer():
        raise ValueError(value)
    return kind(value if isinstance(value, numbers.Integral) else number)


def option(default: Any, help: str, *choices: str, **limits: float) -> Any:
    return dataclasses.field(metadata={"option": Option(default, help, choices, **limits)})


def rate(default: Any, help: str) -> Any:
    return option(default, help, low=0, high=0.99)


@functools.cache
def _option_of(field: dataclasses.Field[Any]) -> Option | None:
    """None for a field that is a group of options."""
    declared = field.metadata.get("option")
    return declared and dataclasses.replace(declared, type=field.type)


def all_options(group: Any, prefix: str = "") -> dict[str, Option]:
    options = {}
    for field in dataclasses.fields(group):
        if declared := _option_of(field):
            options[prefix + field.name] = declared
        else:
            options |= all_options(field.type, f"{prefix}{field.name}.")
    return options


def parse_settings(group: Any, settings: Mapping[str, Any]) -> Settings:
    options = all_options(group)
    for name in sorted(settings.keys() - options.keys()):
        elsewhere = [other for other in options if other.endswith("." + name.split(".")[-1])]
        hint = suggest(name, elsewhere) or suggest(name, options)
        raise UserError(f"There is no option {name}.{hint}")
    return {name: options[name].parse(name, value) for name, value in settings.items()}


def _defaults(
    group: Any, chosen: Mapping[str, Any], prefix: str = "", around: Mapping[str, Any] = {}
) -> Iterator[tuple[str, Any]]:
    """The default of every option, given the values chosen for the others."""
    scope = dict(around)
    for field in dataclasses.fields(group):
        name = prefix + field.name
        if declared := _option_of(field):
            default = declared.default
            if isinstance(default, Like):
                default = default.convert(scope[default.name])
            scope[field.name] = chosen.get(name, default)
            yield name, default
        else:
            yield from _defaults(field.type, chosen, name + ".", scope)


def _construct(group: Any, values: Settings, prefix: str = "") -> Any:
    return group(
        **{
            field.name: values[prefix + field.name]
            if _option_of(field)
            else _construct(field.type, values, f"{prefix}{field.name}.")
            for field in dataclasses.fields(group)
        }
    )


def build[T](group: type[T], settings: Mapping[str, Any]) -> T:
    chosen = parse_settings(group, settings)
    return _construct(group, dict(_defaults(group, chosen)) | chosen)


def flatten(tree: Any, prefix: str = "") -> Settings:
    """The settings in a config or in nested dicts."""
    if not isinstance(tree, Mapping):
        tree = dataclasses.asdict(tree)
    settings: Settings = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            settings |= flatten(value, f"{prefix}{name}.")
        elif value is not None:
            settings[prefix + name] = value
    return settings


def distinctive_settings(config: Any, prefix: str = "") -> Settings:
    """The fewest settings that build `config`, so that the rest still follow a change to them."""
    values = flatten(config)
    defaults = _defaults(type(config), values)
    return {prefix + name: values[name] for name, default in defaults if values[name] != default}
