"""Recurrent cells, split in two so that the input's share can be computed outside the time loop."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from nmt_jax.config.model import CellConfig
from nmt_jax.models.dropout import Seeds, dropout
from nmt_jax.models.layers import Dense, LayerNorm
from nmt_jax.models.states import CellState
from nmt_jax.models.weights import ones

Projected = dict[str, jax.Array]
_LSTM_NORM_EPSILON = 1e-12


def state_parts(config: CellConfig) -> int:
    return 1 if config.kind == "gru" else 2


class CellInput(nn.Module):
    """What an input adds to each of a cell's gates."""

    config: CellConfig
    bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, seeds: Seeds) -> Projected:
        config = self.config
        x = dropout(self, "input", x, config.input_dropout, seeds)
        bias = self.bias and config.kind != "layer_norm_lstm"
        if config.kind != "gru":
            return {"lstm": Dense(4 * config.size, offset=bias, name="lstm")(x)}
        return {
            # With these biases, a GRU starts out keeping its state.
            "gates": Dense(2 * config.size, offset=bias, first_bias=ones, name="gates")(x),
            "candidate": Dense(config.size, offset=bias, name="candidate")(x),
        }


class Cell(nn.Module):
    config: CellConfig

    @nn.compact
    def __call__(
        self, projected: Projected, state: CellState, seeds: Seeds
    ) -> tuple[jax.Array, CellState]:
        if self.config.kind == "gru":
            new_state = self._gru(projected, state[0])
        else:
            new_state = self._lstm(projected, state, seeds)
        *memory, output = new_state
        return output, (*memory, dropout(self, "state", output, self.config.state_dropout, seeds))

    @nn.nowrap
    def _add_recurrent(self, projected: Projected, name: str, h: jax.Array) -> jax.Array:
        return projected[name] + Dense(projected[name].shape[-1], offset=False, name=name)(h)

    @nn.nowrap
    def _gru(self, projected: Projected, h: jax.Array) -> CellState:
        reset, update = jnp.split(nn.sigmoid(self._add_recurrent(projected, "gates", h)), 2, -1)
        # The reset gate comes before the product, unlike in Flax's and cuDNN's GRU.
        candidate = jnp.tanh(self._add_recurrent(projected, "candidate", reset * h))
        return (update * h + (1 - update) * candidate,)

    @nn.nowrap
    def _lstm(self, projected: Projected, state: CellState, seeds: Seeds) -> CellState:
        config, (c, h) = self.config, state

        def norm(name: str, x: jax.Array) -> jax.Array:
            if config.kind != "layer_norm_lstm":
                return x
            return LayerNorm(_LSTM_NORM_EPSILON, name=f"{name}_norm")(x)

        parts = jnp.split(self._add_recurrent(projected, "lstm", h), 4, -1)
        names = ("input", "candidate", "forget", "output")
        write, candidate, forget, read = map(norm, names, parts)
        candidate = dropout(self, "candidate", jnp.tanh(candidate), config.candidate_dropout, seeds)
        c = nn.sigmoid(forget + config.forget_bias) * c + nn.sigmoid(write) * candidate
        c = norm("state", c)
        return c, nn.sigmoid(read) * jnp.tanh(c)
