"""Recurrent encoders."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from nmt_jax.config.model import CellConfig, ModelConfig
from nmt_jax.models.cells import Cell, CellInput, state_parts
from nmt_jax.models.dropout import Seeds
from nmt_jax.models.recurrence import unroll
from nmt_jax.models.states import CellState, Encoded

ByDirection = dict[str, Any]  # Keyed by "forward" and, if there is one, "backward".


class EncoderStep(nn.Module):
    """One step in each direction, so that both share a loop."""

    config: CellConfig

    @nn.compact
    def __call__(
        self, states: ByDirection, inputs: ByDirection, _: None, seeds: Seeds
    ) -> tuple[ByDirection, ByDirection]:
        new_states, outputs = {}, {}
        for direction, (projected, real) in inputs.items():
            old = states[direction]
            outputs[direction], new = Cell(self.config, name=direction)(projected, old, seeds)
            # Padding leaves the state alone, so a backward pass starts at the sentence's own end.
            new_states[direction] = tuple(
                jnp.where(real[:, None], *parts) for parts in zip(new, old, strict=True)
            )
        return new_states, outputs


class EncoderLayer(nn.Module):
    config: CellConfig

    @nn.compact
    def __call__(
        self, inputs: ByDirection, real: jax.Array, seeds: Seeds
    ) -> tuple[ByDirection, dict[str, CellState]]:
        def in_reading_order(direction: str, x: jax.Array) -> jax.Array:
            return x[:, ::-1] if direction == "backward" else x

        zeros = jnp.zeros((len(real), self.config.size), inputs["forward"].dtype)
        scanned = {
            direction: (
                CellInput(self.config, name=direction)(in_reading_order(direction, x), seeds),
                in_reading_order(direction, real),
            )
            for direction, x in inputs.items()
        }
        states = dict.fromkeys(inputs, (zeros,) * state_parts(self.config))
        step = EncoderStep(self.config, name="cells")
        states, outputs = unroll(step, states, scanned, None, seeds)
        return {key: in_reading_order(key, outputs[key]) for key in inputs}, states


class RecurrentEncoder(nn.Module):
    model: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array, segments: jax.Array, seeds: Seeds) -> Encoded:
        config = self.model.encoder
        inputs = {"forward": x} | ({} if config.kind == "unidirectional" else {"backward": x})
        for layer in range(config.layers):
            run_layer = EncoderLayer(config.cell, name=f"layer_{layer}")
            outputs, states = run_layer(inputs, segments > 0, seeds)
            memory = jnp.concatenate(list(outputs.values()), axis=-1)
            if config.kind == "stacked_bidirectional":
                inputs = outputs  # The two stacks meet only at the top.
            elif config.kind == "bidirectional":
                inputs = {"forward": memory, "backward": memory}
            else:
                inputs = {"forward": memory}
        return Encoded(memory, segments, tuple(states[direction] for direction in outputs))
