"""What import and export need to know of one architecture in `transformers`."""

import abc
from collections.abc import Iterator
from typing import Any, ClassVar

from nmt_jax.config import ModelConfig, Settings, flatten
from nmt_jax.errors import UserError
from nmt_jax.interop.huggingface.folder import Tensors
from nmt_jax.models.weights import Arrays

Options = dict[str, Any]  # Those of a `config.json`.
STACKS = ("encoder", "decoder")
_ACTIVATIONS = {
    "relu": "relu",
    "swish": "swish",
    "silu": "swish",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Family(abc.ABC):
    model_type: ClassVar[str]
    architecture: ClassVar[str]
    tokenizer_class: ClassVar[str]  # If its folder names none.

    @abc.abstractmethod
    def settings(self, options: Options) -> Settings:
        """Our `model` options for theirs, but for tying."""

    @abc.abstractmethod
    def options(self, config: ModelConfig) -> Options:
        """Theirs for ours, as near as they come. Export checks them by reading them back."""

    @abc.abstractmethod
    def names(self, config: ModelConfig) -> Iterator[tuple[str, str]]:
        """Our path and their name, for all but the token tables. Their kernels are transposed."""

    @abc.abstractmethod
    def table_names(self, tensors: Tensors, options: Options) -> tuple[str, str, str]:
        """Where the source, target and output tables are."""

    @abc.abstractmethod
    def tables(self, weights: Arrays, config: ModelConfig) -> Arrays:
        """The token tables, by their names."""


def on_both_sides(**settings: Any) -> Settings:
    return flatten(dict.fromkeys(STACKS, settings))


def our_activation(theirs: str) -> str:
    if theirs not in _ACTIVATIONS:
        raise UserError(f"This model uses the activation {theirs}, which nmt-jax lacks.")
    return _ACTIVATIONS[theirs]


def their_activation(ours: str) -> str:
    return next(theirs for theirs, name in _ACTIVATIONS.items() if name == ours)


def attention_names(block: str, prefix: str, *projections: str) -> dict[str, str]:
    """From their names for the query, key, value and output projections."""
    ours = "attention/query", "memory/key", "memory/value", "attention/output"
    return {f"{block}/{x}": f"{prefix}.{y}" for x, y in zip(ours, projections, strict=True)}


def weight_names(modules: dict[str, str], biases: bool) -> Iterator[tuple[str, str]]:
    for ours, theirs in modules.items():
        yield f"{ours}/{'scale' if ours.endswith('norm') else 'kernel'}", f"{theirs}.weight"
        if biases:
            yield f"{ours}/bias", f"{theirs}.bias"
