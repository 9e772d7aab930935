"""Fitting the model that fine-tuning starts from to the corpus's languages and characters."""

import dataclasses
import itertools
import logging
from typing import Any

import numpy as np

from nmt_jax.arrays import aligned
from nmt_jax.config import Config
from nmt_jax.data.corpus import Corpus
from nmt_jax.data.sieve import tidied
from nmt_jax.models.seq2seq import NEVER
from nmt_jax.models.weights import Arrays
from nmt_jax.store.model_directory import StoredModel
from nmt_jax.text import extending
from nmt_jax.text.languages import SIDES, Languages
from nmt_jax.text.lines import chunks
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_SIDE_OF = {"source_table": 0, "target_table": 1, "output_table": 1, "output_bias": 1}
_ROWS_MEASURED = 20_000


def tagged_tokenizers(tokenizers: Tokenizers, old: Languages, new: Languages) -> Tokenizers:
    before, after = ({tag for side in SIDES for tag in x.tags(side)} for x in (old, new))
    return extending.with_tags(tokenizers, sorted(after - before))


def extended_tokenizers(
    first: StoredModel, languages: Languages, corpus: Corpus, config: Config
) -> Tokenizers:
    """With a tag for each new language, and the corpus's characters."""
    tagged = tokenizers = tagged_tokenizers(first.tokenizers, first.languages, languages)
    if config.data.add_characters:
        rows = itertools.chain.from_iterable(map(corpus.rows, corpus.train))
        parts = (tidied(part, tagged.source, config) for part in chunks(rows, 4096))
        tokenizers = extending.with_characters(tagged, itertools.chain.from_iterable(parts))
    for side in SIDES:
        for code in getattr(languages, side).keys() - getattr(first.languages, side).keys():
            if languages.templates_of(side):
                log.info(
                    "The %s language %s is new to this model, and gets its own tag.", side, code
                )
    added = {x for old, new in zip(tagged, tokenizers, strict=True) for x in new.pieces[old.size :]}
    if added:
        shown = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in sorted(added))
        log.info("Added %d characters that the tokenizer lacked: %s", len(added), shown)
    return tokenizers


def new_rows(first: StoredModel, tokenizers: Tokenizers) -> dict[str, int]:
    """How many each table gains."""
    tables = {name: side for name, side in _SIDE_OF.items() if name.endswith("table")}
    return {
        name: tokenizers[side].size - first.tokenizers[side].size
        for name, side in tables.items()
        if name in first.params
    }


def grown_weights(first: StoredModel, tokenizers: Tokenizers, seed: int) -> Arrays:
    """The first model's, with a row for each new token."""
    weights, random = first.weights, np.random.default_rng(seed)
    for name, side in _SIDE_OF.items():
        old, new = first.tokenizers[side], tokenizers[side]
        if name in weights and new.size > old.size:
            rows = _first_rows(weights[name], old, new.pieces[old.size :], random)
            weights[name] = aligned.with_rows(weights[name], rows)
    return weights


def _first_rows(table: np.ndarray, old: Tokenizer, pieces: list[str], random: Any) -> np.ndarray:
    """Drawn like the table's own, so that the model can tell them apart from the start."""
    usual = table[:: 1 + len(table) // _ROWS_MEASURED].astype(np.float32)
    if table.ndim == 1:
        return np.full(len(pieces), usual[usual > NEVER / 2].mean())
    rows = random.normal(usual.mean(0), usual.std(0), (len(pieces), table.shape[1]))
    # A character that used to be read as another, such as a full-width comma, starts as that one.
    as_inside_a_word = dataclasses.replace(old, right_to_left=False).encode(
        ["0" + x for x in pieces]
    )
    for row, piece, ids in zip(rows, pieces, as_inside_a_word, strict=True):
        if len(piece) == 1 and old.special.unk not in ids:
            row[:] = table[ids[-2]]
    return rows
