"""Steering the search to write given phrases.

A hypothesis owes a debt for each token of a phrase that it has not written, and cannot end until it
is paid. The debt grows once the phrase is overdue, so the phrase goes in where the model finds it
likeliest, and seldom waits for the end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nmt_jax.decoding.top_k import top_k

MOST_PHRASES, LONGEST_PHRASE = 16, 32  # In a sentence, and in tokens.
_DEBT, _DEBT_A_STEP = 2.0, 0.5  # In log-probability, for each token.
_AT_THE_LIMIT, _STRICT = 1e3, 30


class Phrases(NamedTuple):
    tokens: Any  # [sentences, phrases, longest]
    lengths: Any  # [sentences, phrases]; 0 where there is none
    due: Any  # [sentences, phrases]: the step at which each is expected
    ordered: Any  # [sentences, phrases]: these must come in the order listed


class Coverage(NamedTuple):
    written: jax.Array  # [sentences, beams, phrases]: the tokens of each so far
    has_just_ended: jax.Array  # [sentences, beams]: whether the last token ended one

    @classmethod
    def none(cls, shape: tuple[int, int]) -> "Coverage":
        return cls(jnp.zeros((*shape, MOST_PHRASES), jnp.int32), jnp.zeros(shape, bool))


class Steering(NamedTuple):
    """For one step."""

    phrases: Phrases
    written: jax.Array
    has_just_ended: jax.Array
    debts: jax.Array  # [sentences, 1, phrases], for each token

    @classmethod
    def at(cls, time: jax.Array, limits: Any, phrases: Phrases, coverage: Any) -> "Steering":
        debts = _DEBT + _DEBT_A_STEP * jnp.maximum(time[:, None] - phrases.due, 0)
        is_last_chance = time + phrases.lengths.sum(-1) + 1 >= limits
        debts += _AT_THE_LIMIT * is_last_chance[:, None]
        return cls(phrases, coverage.written, coverage.has_just_ended, debts[:, None])

    @property
    def unmet(self) -> jax.Array:
        return self.written < self.phrases.lengths[:, None]

    @property
    def _open(self) -> jax.Array:
        waiting = self.unmet & self.phrases.ordered[:, None]
        return self.unmet & ~(waiting & (waiting.cumsum(-1) > 1))

    @property
    def _next_tokens(self) -> jax.Array:
        places = self.written[..., None]
        return jnp.take_along_axis(self.phrases.tokens[:, None], places, -1, mode="clip")[..., 0]

    @property
    def owed(self) -> jax.Array:
        """[sentences, beams]. A phrase that was begun counts only if the next token goes on."""
        return (self.unmet * self.debts * self.phrases.lengths[:, None]).sum(-1)

    def steer(self, logits: jax.Array, eos: int, joining: jax.Array) -> jax.Array:
        """Each token's logit, plus what it would pay off. A phrase also ends a word."""
        is_barred = (jnp.arange(len(joining)) == eos) & self.unmet.any(-1, keepdims=True)
        # A hypothesis that would end must pay at once. Left free, it makes up another sentence.
        is_cornered = is_barred[..., eos] & (logits[..., eos] >= logits.max(-1))
        is_barred |= joining & self.has_just_ended[..., None]
        logits = jnp.where(is_barred, -jnp.inf, logits)
        sentences, beams, _ = jnp.indices(self.written.shape, sparse=True)
        places = sentences, beams, self._next_tokens
        # A phrase that is out of turn is held back, unless one whose turn it is begins alike.
        held = logits.at[places].min(logits[places] - (self.unmet & ~self._open) * _AT_THE_LIMIT)
        held = jnp.where(is_cornered[..., None], -jnp.inf, held)
        paid = logits[places] + self.debts * (self.written + 1)
        return held.at[places].max(jnp.where(self._open, paid, -jnp.inf))

    def after(self, parents: jax.Array, tokens: jax.Array) -> Coverage:
        """For the hypotheses that extend these parents by these tokens."""
        rows, tokens = jnp.arange(len(tokens))[:, None], tokens[..., None]
        own = self._replace(written=self.written[rows, parents])
        lengths = self.phrases.lengths[:, None]
        begins = tokens == self.phrases.tokens[:, None, :, 0]
        written = own._open * jnp.where(tokens == own._next_tokens, own.written + 1, begins)
        # The same tokens cannot count for two phrases.
        completes = own.unmet & (written == lengths)
        is_first = completes & (completes.cumsum(-1) == 1)
        written = jnp.where(completes.any(-1, keepdims=True), is_first * lengths, written)
        return Coverage(jnp.where(own.unmet, written, lengths), completes.any(-1))


def in_two_banks(scores: Callable[[float], jax.Array], beams: int) -> jax.Array:
    """The places of the best candidates. `scores` takes the weight of their debts.

    Half of the beam is kept for those that owe least, however unlikely they look for now.
    """
    best = top_k(scores(1), beams - beams // 2)[1]
    if beams == 1:
        return best
    # With too few candidates, a place that was not taken must come before one that was.
    rest = jnp.maximum(scores(_STRICT), jnp.finfo(jnp.float32).min)
    rest = rest.at[jnp.arange(len(best))[:, None], best].set(-jnp.inf)
    return jnp.concatenate([best, top_k(rest, beams // 2)[1]], -1)
