"""Declaring a weight: its shape, its role in training, and how its first value is drawn."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util
from numpy.random import Generator

from nmt_jax.config.model import ModelConfig, SideConfig

Params = dict[str, Any]  # Nested, as Flax has them.
Arrays = dict[str, np.ndarray]  # By a path, such as `decoder/last/norm/scale`.
Shape = tuple[int, ...]
Start = Callable[[Generator, Shape, ModelConfig], np.ndarray]
DECLARATIONS = "declarations"  # The Flax collection that gathers them.


class Role(enum.Enum):
    KERNEL = "a layer's matrix: it decays, and Muon takes it"
    TABLE = "embeddings: they decay"
    VECTOR = "a bias, a scale or the like"
    CORRECTION = "the half of an adapter that starts at zero"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Declaration:
    shape: Shape
    role: Role
    start: Start


def by_path(params: Params) -> dict[str, Any]:
    return traverse_util.flatten_dict(params, sep="/")


def nested(weights: dict[str, Any]) -> Params:
    return traverse_util.unflatten_dict(weights, sep="/")


def weight(module: nn.Module, name: str, shape: Shape, role: Role, start: Start) -> jax.Array:
    if module.is_initializing():
        module.put_variable(DECLARATIONS, name, Declaration(shape, role, start))
    # Unlike `module.param`, this does not trace an initialiser on every call, which slows start-up.
    return module.variable("params", name, jnp.empty, shape).value


def zeros(random: Generator, shape: Shape, model: ModelConfig) -> np.ndarray:
    return np.zeros(shape)


def ones(random: Generator, shape: Shape, model: ModelConfig) -> np.ndarray:
    return np.ones(shape)


def by_initializer(random: Generator, shape: Shape, model: ModelConfig) -> np.ndarray:
    return _draw(model.initializer, random, shape, model.decoder.width)


def embeddings_of(side: SideConfig) -> Start:
    return lambda random, shape, _: _draw(side.embedding_initializer, random, shape, side.width)


def _draw(kind: str, random: Generator, shape: Shape, width: int) -> np.ndarray:
    if kind == "normal":
        return random.normal(0, width**-0.5, shape)
    if kind == "uniform":
        return random.uniform(-1, 1, shape) * width**-0.5
    fan = (shape[0] + shape[-1]) / 2
    if kind == "glorot_uniform":
        return random.uniform(-1, 1, shape) * (3 / fan) ** 0.5
    values = random.normal(size=shape)
    while (outside := abs(values) > 2).any():
        values[outside] = random.normal(size=outside.sum())
    return values * (1.3 / fan) ** 0.5  # 1.3 makes up for the variance cut off.
