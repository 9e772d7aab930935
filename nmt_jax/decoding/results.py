"""Restoring a line: the translations of its pieces, put together with what was kept of it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nmt_jax.config import DecodeConfig
from nmt_jax.decoding.drafting import Draft, distinct
from nmt_jax.decoding.finishing import finish
from nmt_jax.decoding.links import Links
from nmt_jax.decoding.pieces import Piece
from nmt_jax.decoding.requests import Prepared
from nmt_jax.decoding.scorer import Pair
from nmt_jax.decoding.tags import Stretch, place_tags
from nmt_jax.text import checks
from nmt_jax.text.characters import LINE_BREAK
from nmt_jax.text.edits import Edited
from nmt_jax.text.marks import Kind
from nmt_jax.text.scripts import fitting_gap
from nmt_jax.text.sentences import Span

WARNINGS = {
    "cut": "the translation reached the length limit, and was cut there",
    "split": "it has more tokens than max_source_length allows, so it was translated in parts",
    "broken_character": "the model wrote an unknown or broken character, which was left out",
    "copied": "the model cannot spell a sentence, which was copied",
    "number": "a number is changed or missing",
    "repetition": "the translation repeats itself",
    "short": "the translation is far shorter than its source",
}


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # What hypotheses are ranked by: `log_prob` after the length penalty, or chrF.
    log_prob: float
    # The source and target ids of each piece of the line that the model translated.
    pieces: list[Pair] = dataclasses.field(default_factory=list, repr=False)
    warnings: list[str] = dataclasses.field(default_factory=list)  # Keys of `WARNINGS`.
    confidence: float = 1.0  # The geometric mean of its tokens' probabilities.
    # If asked for: the characters of a word in the source, and of one in `text`.
    alignment: list[tuple[Span, Span]] = dataclasses.field(default_factory=list, repr=False)
    # The warnings that are about one sentence, each with its characters in `text`.
    flagged: list[tuple[str, Span]] = dataclasses.field(default_factory=list, repr=False)


class Result(NamedTuple):
    hypotheses: list[Hypothesis]  # Best first. There are none if there is an error.
    error: str = ""


def restore(prepared: Prepared, choices: list[list[Draft]], config: DecodeConfig) -> Result:
    """`choices` has the drafts for each of the line's queries."""
    if prepared.error:
        return Result([], prepared.error)
    if not all(choices):
        return Result([], "the model gives no finite probabilities: its weights are damaged.")
    if config.method == "sample" and choices:
        return Result([_join(prepared, draw, config) for draw in zip(*choices, strict=False)])
    joined = (_join(prepared, x, config) for x in _best_combinations(choices, config.n_best))
    return Result(distinct(joined, config.n_best))


def _best_combinations(choices: list[list[Draft]], most: int) -> list[list[Draft]]:
    """The ways to take one draft for each piece that have the highest total score."""
    if most == 1:
        return [[ranked[0] for ranked in choices]]
    totals, trail = np.zeros(1), []
    for ranked in choices:
        sums = (totals[:, None] + [draft.score for draft in ranked]).ravel()
        best = np.argsort(-sums, kind="stable")[:most]
        totals = sums[best]
        trail.append(np.divmod(best, len(ranked)))
    places, columns = np.arange(len(totals)), []
    for ranked, (parents, picks) in zip(choices[::-1], trail[::-1], strict=True):
        columns.append([ranked[pick] for pick in picks[places]])
        places = parents[places]
    return [[column[i] for column in columns[::-1]] for i in range(len(totals))]


def _join(prepared: Prepared, drafts: Sequence[Draft], config: DecodeConfig) -> Hypothesis:
    remaining, parts, faults = iter(drafts), [], []
    for piece in prepared.pieces:
        draft = next(remaining) if piece.query else None
        faults.append(_faults(piece, draft, prepared))
        parts.append(_final(piece, draft, prepared, config))
    text, stretches = _with_gaps(prepared, parts)
    tagged = Edited(
        text, place_tags(prepared.line, text, stretches) if prepared.line.masked else ()
    )
    warnings = {"split"} if prepared.is_split else set()
    warnings.update(*faults)
    places = zip(faults, stretches[1:], strict=False)
    is_trimmed = config.as_is and (prepared.is_split or not drafts) and not config.alignment
    score, log_prob = sum((x.score for x in drafts), 0.0), sum((x.log_prob for x in drafts), 0.0)
    return Hypothesis(
        tagged.text.strip() if is_trimmed else tagged.text,
        score / len(drafts) if config.method == "mbr" and drafts else score,
        log_prob,
        [draft.ids for draft in drafts],
        sorted(warnings - {"short"} if "cut" in warnings else warnings),
        math.exp(log_prob / max(1, sum(len(draft.ids[1]) for draft in drafts))),
        _alignment(prepared, stretches, tagged) if config.alignment else [],
        [(kind, tagged.moved(*place.target)) for kinds, place in places for kind in kinds],
    )


def _faults(piece: Piece, draft: Draft | None, prepared: Prepared) -> list[str]:
    if draft:
        return [*draft.warnings, *checks.faults(piece.text, draft.text)]
    masked = prepared.line.masked_in((piece.start, piece.end))
    return ["copied"] * any(x.kind == Kind.UNSPELT for x in masked)


def _final(
    piece: Piece, draft: Draft | None, prepared: Prepared, config: DecodeConfig
) -> tuple[str, Links | None]:
    # If only stray bytes were spelt, the source is better than nothing.
    if draft and (draft.text or "broken_character" not in draft.warnings):
        text, links = draft.text, draft.links
    else:
        text = piece.shown(all_wanted=True).text
        is_linked = config.alignment or piece.has_tag_inside
        links = Links.in_order(piece.text, text) if is_linked else None
    line = prepared.line
    if piece.wanted or piece.in_capitals or line.is_markup or line.has_placeholders:
        return finish(piece, line, text, links)
    return text, links


def _with_gaps(
    prepared: Prepared, parts: list[tuple[str, Links | None]]
) -> tuple[str, list[Stretch]]:
    """The pieces' translations with the white space between them, and where each one is."""
    source, breaks = prepared.line.text, set(prepared.line.breaks)
    texts, stretches, last = list[str](), [Stretch((0, 0), (0, 0), None)], ""
    for piece, (text, links) in zip(prepared.pieces, parts, strict=True):
        (_, done), (_, length), _ = stretches[-1]
        gap = source[done : piece.start]
        if texts and "\n" not in gap and breaks.isdisjoint(range(done, piece.start + 1)):
            # Other line breaks would end a line for many readers.
            gap = fitting_gap(last, LINE_BREAK.sub(" ", gap), text) if text else ""
        texts += [gap, text]
        start, last = length + len(gap), text or last
        stretches.append(Stretch((piece.start, piece.end), (start, start + len(text)), links))
    whole = "".join(texts) + source[stretches[-1].source[1] :]
    return whole, [*stretches, Stretch((len(source),) * 2, (len(whole),) * 2, None)]


def _alignment(
    prepared: Prepared, stretches: list[Stretch], tagged: Edited
) -> list[tuple[Span, Span]]:
    typed, line = prepared.request.text, prepared.line
    pairs = []
    for (source, _), (target, _), links in stretches:
        for (a, b), (c, d) in links.pairs() if links else ():
            start, end = line.origin(source + a, source + b)
            pairs.append((start, end, tagged.moved(target + c, target + d)))
    # What was typed may also have a language tag, and invisible characters.
    places, place = [], len(typed)
    for character in reversed(line.original or line.text):
        places.append(place := typed.rindex(character, 0, place))
    return [((places[~start], places[-end] + 1), span) for start, end, span in pairs]
