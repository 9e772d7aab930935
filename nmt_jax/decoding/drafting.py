"""Translating pieces: a search, a steered one where that left something out, and alignment."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from nmt_jax.config import DecodeConfig
from nmt_jax.decoding.bayes_risk import pairwise_chrf
from nmt_jax.decoding.links import Links, link_words
from nmt_jax.decoding.pieces import Piece, steered
from nmt_jax.decoding.queries import Candidate, Query
from nmt_jax.decoding.scorer import Pair
from nmt_jax.decoding.wanted import is_fulfilled
from nmt_jax.text.languages import Direction


class Draft(NamedTuple):
    """A piece's translation as the model wrote it."""

    text: str
    score: float
    log_prob: float
    ids: Pair
    warnings: list[str]
    links: Links | None = None


class _HasText(Protocol):
    @property
    def text(self) -> str: ...


def distinct[T: _HasText](translations: Iterable[T], most: int) -> list[T]:
    by_text: dict[str, T] = {}
    for translation in translations:
        by_text.setdefault(translation.text, translation)
        if len(by_text) == most:
            break
    return list(by_text.values())


@dataclasses.dataclass
class Drafter:
    search: Callable[..., list[list[Candidate]]]
    attend: Callable[[Sequence[Pair]], Sequence[np.ndarray | None]]
    direction: Direction
    config: DecodeConfig

    def __call__(self, pieces: Sequence[tuple[str, Piece]], on_progress: Any) -> list[list[Draft]]:
        """The drafts of each piece, best first. A piece comes with its line's header."""
        queries: list[Any] = [piece.query for _, piece in pieces]
        drafts = list(map(self._choose, queries, self.search(queries, on_progress=on_progress)))
        lacking = [i for i, (_, piece) in enumerate(pieces) if not _all_fulfil(drafts[i], piece)]
        texts = [
            header + piece.shown(True).text for header, piece in map(pieces.__getitem__, lacking)
        ]
        retries = {
            index: steered(pieces[index][1], source, len(drafts[index][0].ids[1]), self.direction)
            for index, source in zip(lacking, self.direction.tidy_sources(texts), strict=True)
            if len(source) <= self.config.max_source_length
        }
        for index, found in zip(retries, self.search(list(retries.values())), strict=True):
            drafts[index] = self._choose(retries[index], found, pieces[index][1]) or drafts[index]
        self._link([piece for _, piece in pieces], drafts)
        return drafts

    def _choose(
        self, query: Query, found: list[Candidate], piece: Piece | None = None
    ) -> list[Draft]:
        drafts: Iterable[Draft] = (self._spell(query, candidate) for candidate in found)
        if self.config.method == "sample":
            return list(drafts)
        if self.config.method == "mbr":
            drafts = _by_agreement(list(drafts))
        if piece:
            drafts = list(drafts)
            drafts = [draft for draft in drafts if _all_fulfil([draft], piece)] or drafts
        return distinct(drafts, self.config.n_best)

    def _spell(self, query: Query, candidate: Candidate) -> Draft:
        (ids, score, log_prob), target = candidate, self.direction.tokenizers.target
        warnings = [] if ids[-1] == target.special.eos else ["cut"]
        if not target.spells_whole_characters(ids):
            warnings.append("broken_character")
        # Byte tokens can spell a line separator that no single token does.
        text = " ".join(target.decode(ids).splitlines())
        return Draft(text, score, log_prob, (query.source, ids), warnings)

    def _link(self, pieces: list[Piece], drafts: list[list[Draft]]) -> None:
        """A draft is aligned with the first try's source, which has the user's own words."""
        places = [
            (own, rank, piece)
            for piece, own in zip(pieces, drafts, strict=True)
            if self.config.alignment or piece.has_tag_inside or not _all_fulfil(own, piece)
            for rank in range(len(own))
        ]
        pairs = [
            (piece.query.source, own[rank].ids[1]) for own, rank, piece in places if piece.query
        ]
        for (own, rank, piece), pair, attention in zip(
            places, pairs, self.attend(pairs), strict=True
        ):
            own[rank] = own[rank]._replace(
                links=self._links(piece, own[rank].text, pair, attention)
            )

    def _links(self, piece: Piece, written: str, pair: Pair, attention: Any) -> Links:
        if attention is None:
            return Links.in_order(piece.text, written)
        shown = piece.shown()
        places = self.direction.places_of_text(shown.text, pair)
        tokens: Any = [
            tokenizer.spellings([ids[place] for place in own])
            for tokenizer, ids, own in zip(self.direction.tokenizers, pair, places, strict=True)
        ]
        links = link_words((shown.text, written), tokens, attention[np.ix_(*places[::-1])])
        spans = [shown.moved_back(*span) for span in links.source.tolist()]
        return links._replace(source=np.array(spans, int).reshape(-1, 2))


def _all_fulfil(drafts: list[Draft], piece: Piece) -> bool:
    return not piece.wanted or all(is_fulfilled(draft.text, piece.wanted) for draft in drafts)


def _by_agreement(samples: list[Draft]) -> list[Draft]:
    """Scores each sample by its mean chrF against them all, and puts the best first."""
    scores = pairwise_chrf([sample.text for sample in samples]).mean(1) if samples else np.zeros(0)
    return [samples[i]._replace(score=float(scores[i])) for i in np.argsort(-scores, kind="stable")]
