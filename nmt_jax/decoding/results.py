"""Restoring a line: the translations of its pieces, put together with what was kept of it."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nmt_jax.config import DecodeConfig
from nmt_jax.decoding.bayes_risk import pairwise_chrf
from nmt_jax.decoding.requests import Prepared
from nmt_jax.decoding.scorer import Pair
from nmt_jax.decoding.searcher import Candidate, Query
from nmt_jax.text.scripts import fitting_gap
from nmt_jax.text.tokenizer import Tokenizer

WARNINGS = {
    "cut": "the translation reached the length limit, and was cut there",
    "split": "it has more tokens than max_source_length allows, so it was translated in parts",
    "broken_character": "the model wrote an unknown or broken character, which was left out",
}


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # What hypotheses are ranked by: `log_prob` after the length penalty, or chrF.
    log_prob: float
    # The source and target ids of each piece of the line that the model translated.
    pieces: list[Pair] = dataclasses.field(default_factory=list, repr=False)
    warnings: list[str] = dataclasses.field(default_factory=list)  # Keys of `WARNINGS`.


class Result(NamedTuple):
    hypotheses: list[Hypothesis]  # Best first. There are none if there is an error.
    error: str = ""


def restore(
    prepared: Prepared, found: Sequence[list[Candidate]], target: Tokenizer, config: DecodeConfig
) -> Result:
    """`found` has the candidates for each of the line's queries."""
    if prepared.error:
        return Result([], prepared.error)
    if not all(found):
        return Result([], "the model gives no finite probabilities: its weights are damaged.")
    searched = zip(prepared.queries, found, strict=True)
    choices = [_choose(query, candidates, target, config) for query, candidates in searched]
    if config.method == "sample" and choices:
        draws = zip(*choices, strict=False)
        return Result([_join(prepared, draw, config) for draw in draws])
    joined = (_join(prepared, x, config) for x in _best_combinations(choices, config.n_best))
    return Result(_distinct(joined, config.n_best))


def _choose(
    query: Query, found: list[Candidate], target: Tokenizer, config: DecodeConfig
) -> list[Hypothesis]:
    hypotheses = (_spell(query, candidate, target) for candidate in found)
    if config.method == "sample":
        return list(hypotheses)
    if config.method == "mbr":
        return _distinct(_by_agreement(list(hypotheses)), config.n_best)
    return _distinct(hypotheses, config.n_best)


def _spell(query: Query, candidate: Candidate, target: Tokenizer) -> Hypothesis:
    ids, score, log_prob = candidate
    warnings = [] if ids[-1] == target.special.eos else ["cut"]
    if not target.spells_whole_characters(ids):
        warnings.append("broken_character")
    # Byte tokens can spell a line separator that no single token does.
    text = " ".join(target.decode(ids).splitlines())
    return Hypothesis(text, score, log_prob, [(query.source, ids)], warnings)


def _distinct(hypotheses: Iterable[Hypothesis], most: int) -> list[Hypothesis]:
    by_text: dict[str, Hypothesis] = {}
    for hypothesis in hypotheses:
        by_text.setdefault(hypothesis.text, hypothesis)
        if len(by_text) == most:
            break
    return list(by_text.values())


def _by_agreement(samples: list[Hypothesis]) -> list[Hypothesis]:
    """Scores each sample by its mean chrF against them all, and puts the best first."""
    scores = pairwise_chrf([sample.text for sample in samples]).mean(1)
    order = np.argsort(-scores, kind="stable")
    return [dataclasses.replace(samples[i], score=float(scores[i])) for i in order]


def _best_combinations(choices: list[list[Hypothesis]], most: int) -> list[list[Hypothesis]]:
    """The ways to take one hypothesis for each piece that have the highest total score."""
    if most == 1:
        return [[ranked[0] for ranked in choices]]
    totals, trail = np.zeros(1), []
    for ranked in choices:
        sums = (totals[:, None] + [hypothesis.score for hypothesis in ranked]).ravel()
        best = np.argsort(-sums, kind="stable")[:most]
        totals = sums[best]
        trail.append(np.divmod(best, len(ranked)))
    places, columns = np.arange(len(totals)), []
    for ranked, (parents, picks) in zip(choices[::-1], trail[::-1], strict=True):
        columns.append([ranked[pick] for pick in picks[places]])
        places = parents[places]
    return [[column[i] for column in columns[::-1]] for i in range(len(totals))]


def _join(prepared: Prepared, parts: Sequence[Hypothesis], config: DecodeConfig) -> Hypothesis:
    texts, translations, last = list[str](), iter(parts), ""
    for piece in prepared.pieces:
        text = piece.text
        if piece.query:
            part = next(translations)
            # If only stray bytes were spelt, the source is better than nothing.
            text = text if "broken_character" in part.warnings and not part.text else part.text
        if not texts:
            texts += [piece.gap, text]
        elif text or "\n" in piece.gap:
            texts += [fitting_gap(last, piece.gap, text), text]
        last = text or last
    text = "".join(texts) + prepared.ending
    if config.as_is:
        text = text.strip() if prepared.is_split or not parts else text
    score = sum((part.score for part in parts), 0.0)
    warnings = {"split"} if prepared.is_split else set()
    return Hypothesis(
        text,
        score / len(parts) if config.method == "mbr" and parts else score,
        sum((part.log_prob for part in parts), 0.0),
        [pair for part in parts for pair in part.pieces],
        sorted(warnings.union(*(part.warnings for part in parts))),
    )
