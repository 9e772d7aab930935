"""The model that joins any encoder to any decoder."""

import functools
import zlib
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from nmt_jax.arrays.tokens import Tokens
from nmt_jax.config.model import ModelConfig
from nmt_jax.models.adapters import LAST_ROWS
from nmt_jax.models.dropout import Seeds, dropout
from nmt_jax.models.embeddings import Embedding, Table
from nmt_jax.models.output import OutputColumns, OutputLayer
from nmt_jax.models.products import side_by_side
from nmt_jax.models.rnn_decoder import RecurrentDecoder
from nmt_jax.models.rnn_encoder import RecurrentEncoder
from nmt_jax.models.states import Cache, Encoded
from nmt_jax.models.transformer import TransformerDecoder, TransformerEncoder
from nmt_jax.models.weights import (
    DECLARATIONS,
    Declaration,
    Params,
    Role,
    Start,
    by_initializer,
    by_path,
    embeddings_of,
    nested,
    weight,
    zeros,
)

NEVER = -1e4  # As a token's output bias, this takes it out of the distribution.


class Decoder(Protocol):
    """All that training and search ask of a decoder. `x` is the previous token's embedding."""

    def __call__(
        self, x: jax.Array, segments: jax.Array, encoded: Encoded, seeds: Seeds
    ) -> jax.Array:
        """Teacher-forced: [rows, target, width] to the output layer's [rows, target, size]."""

    def prepare(self, encoded: Encoded, beams: int, steps: int) -> Cache:
        """A cache with room for `steps`. Arrays have a row for each sentence, unless `ByToken`."""

    def step(self, x: jax.Array, time: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        """From [sentences, beams, width] to [sentences, beams, size], at `time` [sentences]."""


class Seq2Seq(nn.Module):
    config: ModelConfig
    source_vocab_size: int
    target_vocab_size: int
    bos: int
    dtype: Any = jnp.float32
    rematerialize: bool = False

    def setup(self) -> None:
        config, encoder, decoder = self.config, self.config.encoder, self.config.decoder
        vocab_size = self.target_vocab_size

        def table(name: str, rows: int, size: int, start: Start) -> Table:
            name = f"{name}_table"
            last_rows: jax.Array | None = self.get_variable("params", name + LAST_ROWS)
            return Table(weight(self, name, (rows, size), Role.TABLE, start), last_rows)

        self.target_embeddings = table("target", vocab_size, decoder.width, embeddings_of(decoder))
        self.source_embeddings = (
            self.target_embeddings
            if config.tie_embeddings
            else table("source", self.source_vocab_size, encoder.width, embeddings_of(encoder))
        )
        self.output_embeddings = (
            self.target_embeddings
            if config.tie_softmax
            else table("output", vocab_size, decoder.output_size, by_initializer)
        )
        self.bias = (
            weight(self, "output_bias", (vocab_size,), Role.VECTOR, zeros)
            if config.output_bias
            else jnp.zeros(vocab_size)
        )
        self.source_embedding = Embedding(config, encoder, self.dtype)
        self.target_embedding = Embedding(config, decoder, self.dtype)
        self.encoder = (
            RecurrentEncoder(config)
            if encoder.recurrent
            else TransformerEncoder(config, self.rematerialize)
        )
        self.decoder: Decoder = (
            RecurrentDecoder(config)
            if decoder.recurrent
            else TransformerDecoder(config, self.rematerialize)
        )

    @nn.nowrap
    def init(self, rngs: Any, *_: Any, **__: Any) -> dict[str, Any]:
        """As Flax's, but the shapes follow from the config, so it needs no sample input."""
        key = rngs["params"] if isinstance(rngs, dict) else rngs
        return {"params": initial_weights(self, int(jax.random.key_data(key)[-1]))}

    @nn.nowrap
    def run(self, params: Params, *arguments: Any, method: Any = None) -> Any:
        return self.apply({"params": params}, *arguments, method=method)

    def encode(self, source: Tokens, seeds: Seeds = None) -> Encoded:
        x = self.source_embedding(self.source_embeddings, source.ids, source.positions)
        return self.encoder(x, source.segments, seeds)

    def __call__(
        self, source: Tokens, target: Tokens, seeds: Seeds = None
    ) -> tuple[jax.Array, OutputLayer]:
        """Teacher-forced features, and the layer that turns them into logits.

        The caller applies it, so that the logits of a whole batch need never exist at once.
        """
        previous = target.shifted(self.bos)
        x = self.target_embedding(self.target_embeddings, previous, target.positions)
        features = self.decoder(x, target.segments, self.encode(source, seeds), seeds)
        features = dropout(self, "features", features, self.config.logit_dropout, seeds)
        return self._output(features)

    def prepare(self, source: Tokens, beams: int, steps: int, per_row: int = 1) -> Cache:
        return self.decoder.prepare(self.encode(source).replace(per_row=per_row), beams, steps)

    def step(
        self,
        ids: jax.Array,
        time: jax.Array,
        cache: Cache,
        only: tuple[OutputColumns, jax.Array] | None = None,
    ) -> tuple[jax.Array, Cache]:
        """From the last ids [sentences, beams] to logits [sentences, beams, vocabulary].

        `only` has the columns of common tokens, and the ids of each sentence's own.
        """
        x = self.target_embedding(self.target_embeddings, ids, time)
        features, cache = self.decoder.step(x, time, cache)
        features = self._output(features)[0]
        whole = OutputColumns(self.output_embeddings.stored, self.bias)
        if only is None:
            logits = whole(features)
        else:
            common, own_ids = only
            logits = side_by_side(common(features), whole.listed(features, own_ids))
        return logits.reshape(*ids.shape, -1), cache

    def output_columns(self, ids: jax.Array) -> OutputColumns:
        return OutputColumns(self.output_embeddings.look_up(ids).astype(self.dtype), self.bias[ids])

    @nn.nowrap
    def _output(self, features: jax.Array) -> tuple[jax.Array, OutputLayer]:
        if self.config.scale_output:
            features *= features.shape[-1] ** -0.5
        table = self.output_embeddings
        return features, OutputLayer(table.whole(), self.bias, table.frozen_rows)


@functools.lru_cache(maxsize=8)
def declarations(model: Seq2Seq) -> dict[str, Declaration]:
    """Every weight of the model, by a path such as `decoder/last/norm/scale`."""
    tokens = Tokens(*np.ones((3, 1, 2), np.int32))
    _, variables = jax.eval_shape(lambda: model.init_with_output({}, tokens, tokens))
    return by_path(variables[DECLARATIONS])


def initial_weights(model: Seq2Seq, seed: int) -> Params:
    """NumPy draws them, which needs no compilation and is the same on every device."""
    weights = {}
    for path, declared in declarations(model).items():
        random = np.random.default_rng([seed, zlib.crc32(path.encode())])
        weights[path] = declared.start(random, declared.shape, model.config).astype(np.float32)
    return nested(weights)
