"""What the search is asked and what it answers, and their form as its arrays."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nmt_jax.config import DecodeConfig
from nmt_jax.config.decode import MAX_TOKENS
from nmt_jax.decoding.constraints import LONGEST_PHRASE, MOST_PHRASES, Phrases
from nmt_jax.decoding.sampling import Sampling
from nmt_jax.decoding.search import Rules, penalised
from nmt_jax.decoding.slots import Beams
from nmt_jax.decoding.vocabularies import WholeVocabulary

_FAST_FORESIGHT = 2  # With none, translations come out shorter and score lower.


class Phrase(NamedTuple):
    ids: list[int]
    due: int  # The step at which it is expected.
    is_ordered: bool


class Query(NamedTuple):
    source: list[int]
    prefix: list[int]  # The tokens that its translation must begin with.
    seed: int
    tags: int = 0  # How many of those name its language.
    phrases: Sequence[Phrase] = ()  # It must have these in it.
    any_token: bool = False  # Whether it needs the whole vocabulary.


class Candidate(NamedTuple):
    ids: list[int]  # In the model's order, with the end of sentence if it was reached.
    score: float
    log_prob: float


def rules_for(
    config: DecodeConfig, vocabulary: WholeVocabulary, width: int, steered: bool
) -> Rules:
    banned, blank, joining = vocabulary.kinds(width, steered)
    sampling = Sampling(
        np.float32(config.temperature),
        np.int32(min(config.top_k or len(banned), len(banned))),
        np.float32(config.top_p if config.top_p < 1 else np.inf),
        np.int32(vocabulary.target.size),
    )
    wants_one = config.method == "beam" and config.n_best == 1 and not steered
    foresight = _FAST_FORESIGHT if config.fast else MAX_TOKENS
    eos = int(vocabulary.places([vocabulary.target.special.eos])[0])
    return Rules(
        ruled=np.union1d(np.flatnonzero(banned | blank), [eos]),
        banned=banned,
        blank=blank,
        joining=joining,
        length_penalty=np.float32(config.length_penalty),
        min_length=np.int32(config.min_length),
        foresight=np.int32(foresight if wants_one else -1),
        sampling=None if config.method == "beam" else sampling,
        beams=config.beams,
        bos=vocabulary.target.special.bos,
        eos=eos,
        is_plain=config.method == "beam" and not steered,
    )


def phrases_of(queries: dict[int, Query], rows: int) -> Phrases:
    tokens = np.zeros((rows, MOST_PHRASES, LONGEST_PHRASE), np.int32)
    lengths, due, ordered = np.zeros((3, rows, MOST_PHRASES), np.int32)
    for row, query in queries.items():
        fitting = [phrase for phrase in query.phrases if len(phrase.ids) <= LONGEST_PHRASE]
        for index, phrase in enumerate(fitting[:MOST_PHRASES]):
            tokens[row, index, : len(phrase.ids)] = phrase.ids
            lengths[row, index], due[row, index] = len(phrase.ids), phrase.due
            ordered[row, index] = phrase.is_ordered
    return Phrases(tokens, lengths, due, ordered > 0)


def ranked(beams: Beams, config: DecodeConfig) -> Iterator[list[Candidate]]:
    log_probs, lengths = beams.log_probs.astype(np.float64), beams.lengths
    if config.length_penalty < 0:
        scores = log_probs / np.maximum(lengths, 1)
    else:
        scores = penalised(log_probs, lengths, config.length_penalty)
    # Samples stay in the order drawn, so that the first is a fair draw.
    keys = -scores if config.method == "beam" else np.zeros_like(scores)
    for row, order in enumerate(np.argsort(keys, kind="stable").tolist()):
        ids, own_scores = beams.predicted_ids[row], scores[row].tolist()
        yield [
            Candidate(ids[i, : lengths[row, i]].tolist(), own_scores[i], float(log_probs[row, i]))
            for i in order
            if math.isfinite(own_scores[i])
        ]


def outgrown(beams: Beams, limits: np.ndarray, eos: int) -> np.ndarray:
    """Which sentences had a hypothesis that was stopped only for want of room."""
    steps = beams.predicted_ids.shape[-1]
    is_cut = (beams.lengths == steps) & (beams.predicted_ids[..., -1] != eos)
    return (is_cut & np.isfinite(beams.log_probs)).any(1) & (limits > steps)
