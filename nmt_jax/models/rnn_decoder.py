"""Recurrent decoders: simple, with attention, and with conditional attention.

Only `DecoderStep` runs inside the time loop. The embedding's projection, the attention keys and the
readout are each one large product outside it.
"""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct

from nmt_jax.config.model import ModelConfig
from nmt_jax.models.attention import ATTENTION_MAPS, Attention, AttentionMemory, View
from nmt_jax.models.bridges import Bridge
from nmt_jax.models.cells import Cell, CellInput, Projected
from nmt_jax.models.dropout import Seeds, dropout
from nmt_jax.models.layers import Dense
from nmt_jax.models.recurrence import unroll
from nmt_jax.models.states import Cache, CellState, Encoded


class DecoderState(struct.PyTreeNode):
    cells: list[CellState]  # [rows, beams, size], from the bottom layer up
    context: jax.Array | None  # [rows, beams, size]: what the `attention` decoder feeds back


class StepOutput(struct.PyTreeNode):
    hidden: jax.Array  # [rows, beams, size]
    context: jax.Array | None  # [rows, beams, size]
    weights: jax.Array | None  # [rows, heads, beams, source]


class DecoderStep(nn.Module):
    model: ModelConfig

    @nn.compact
    def __call__(
        self, state: DecoderState, projected: Projected, memory: Any, seeds: Seeds
    ) -> tuple[DecoderState, StepOutput]:
        config, cells = self.model.decoder, list(state.cells)
        attend = Attention(config.attention, self.model.dense_norm_epsilon, name="attention")
        keys_and_values, view = memory
        context = weights = None
        if config.kind == "conditional":
            query, cells[0] = Cell(config.cell, name="query_cell")(projected, cells[0], seeds)
            context, weights = attend(query, keys_and_values, view, seeds)
            projected = CellInput(config.cell, name="context_input")(context, seeds)
        elif state.context is not None:
            fed = CellInput(config.cell, bias=False, name="context_input")(state.context, seeds)
            projected = jax.tree.map(operator.add, projected, fed)
        for layer in range(config.layers):
            cell = Cell(config.cell, name=f"cell_{layer}")
            hidden, cells[layer] = cell(projected, cells[layer], seeds)
            if layer + 1 < config.layers:
                projected = CellInput(config.cell, name=f"input_{layer + 1}")(hidden, seeds)
        if config.kind == "attention":
            context, weights = attend(hidden, keys_and_values, view, seeds)
        fed_back = context if config.kind == "attention" else None
        return DecoderState(cells, fed_back), StepOutput(hidden, context, weights)


class Readout(nn.Module):
    model: ModelConfig

    @nn.compact
    def __call__(self, output: StepOutput, embedded: jax.Array, seeds: Seeds) -> jax.Array:
        config = self.model.decoder
        terms = {"hidden": (output.hidden, config.hidden_dropout)}
        if output.context is not None:
            terms["context"] = (output.context, config.hidden_dropout)
        if config.kind != "attention":
            terms["embedding"] = (embedded, config.embedding_dropout)
        size, epsilon = config.readout_size, self.model.dense_norm_epsilon
        return jnp.tanh(
            sum(
                Dense(size, epsilon, name=name)(dropout(self, name, x, rate, seeds))
                for name, (x, rate) in terms.items()
            )
        )


class RecurrentDecoder(nn.Module):
    model: ModelConfig

    def setup(self) -> None:
        config, epsilon = self.model.decoder, self.model.dense_norm_epsilon
        self.bridge = Bridge(self.model)
        self.memory = AttentionMemory(config.attention, epsilon, config.key_dropout)
        self.input = CellInput(config.cell)
        self.recurrence = DecoderStep(self.model)
        self.readout = Readout(self.model)

    def __call__(
        self, x: jax.Array, segments: jax.Array, encoded: Encoded, seeds: Seeds
    ) -> jax.Array:
        cache = self.prepare(encoded, beams=1, steps=x.shape[1], seeds=seeds)
        x = x[:, :, None]  # One beam.
        projected = self.input(x, seeds)
        _, output = unroll(self.recurrence, cache.decoding_states, projected, cache.memory, seeds)
        if output.weights is not None:
            self.sow(ATTENTION_MAPS, "cross_attention_0", output.weights[:, :, :, 0].swapaxes(1, 2))
        return self.readout(output, x, seeds)[:, :, 0]

    def prepare(self, encoded: Encoded, beams: int, steps: int, seeds: Seeds = None) -> Cache:
        config, keys_and_values, context = self.model.decoder, None, None
        if config.kind != "simple":
            keys_and_values = self.memory(encoded.memory, seeds)
        if config.kind == "attention":
            rows, _, size = encoded.memory.shape
            size = config.attention.output_size if config.attention.kind == "multi_head" else size
            context = jnp.zeros((rows, size), encoded.memory.dtype)
        memory = keys_and_values, View(encoded.segments[:, None] > 0)
        state = DecoderState(self.bridge(encoded), context)
        return Cache(memory, jax.tree.map(lambda x: jnp.repeat(x[:, None], beams, 1), state))

    def step(self, x: jax.Array, time: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        projected = self.input(x, None)
        state, output = self.recurrence(cache.decoding_states, projected, cache.memory, None)
        return self.readout(output, x, None), Cache(cache.memory, state)
