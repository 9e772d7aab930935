"""Training's verdict on each pair of a corpus, for `nmt-jax clean`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nmt_jax.config import Settings, recipes
from nmt_jax.config.decode import language_options
from nmt_jax.data.corpus import Corpus, Row
from nmt_jax.data.noise import Sides
from nmt_jax.data.parts import training_parts
from nmt_jax.data.sieve import CHUNK_PAIRS, Sieve, Tally
from nmt_jax.data.survey import Survey
from nmt_jax.errors import UserError
from nmt_jax.text.languages import Direction, Languages
from nmt_jax.text.lines import chunks
from nmt_jax.text.pair import make_tokenizers
from nmt_jax.threads import map_ahead

_PAIRS_A_MODEL_LEARNS_FROM = 4000  # Its scores are slow, and need only a limit.


class Verdict(NamedTuple):
    number: int  # Among the corpus's pairs, from 1.
    pair: Row
    reason: str  # Empty if it is kept.
    score: float | None  # A model's mean log-probability of the target's tokens.


class Cleaner:
    def __init__(self, settings: Settings, models: Sequence[str]) -> None:
        data = recipes.complete(settings, recipes.RECIPES[0]).data
        self._part, *others = training_parts(data)
        if others:
            raise UserError("Clean one pair of languages at a time.")
        self._corpus = Corpus([self._part], [])
        self._corpus.check_files()
        survey = Survey(self._corpus, check_pairing=False, holds_out=False)
        config = recipes.complete(settings, recipes.recipe_for(survey.pairs))
        self.name, self.tally, self._translator = self._part.name, Tally(), None
        languages = self._part.languages
        self.titles = (
            languages if all(languages) and len(set(languages)) > 1 else ("source", "target")
        )
        if models:
            from nmt_jax.decoding.translator import Translator

            self._translator = translator = Translator.load(models)
            direction = translator.direction(translator.config(**language_options(languages)))
            longest = min(config.data.max_length, *translator.scorer.longest_pair)
            config = recipes.complete(settings | {"data.max_length": longest}, recipes.RECIPES[0])
            sample = survey.sample[:_PAIRS_A_MODEL_LEARNS_FROM]
            self._sieve = Sieve(direction, config, sample, self._scores)
        else:
            tokenizers = make_tokenizers(config.data, survey.sample)
            direction = Direction(tokenizers, Languages(), languages)
            self._sieve = Sieve(direction, config, survey.sample)

    def _scores(self, sides: Sides) -> np.ndarray:
        assert self._translator
        pairs = list(zip(*(side.to_lists() for side in sides), strict=True))
        return np.array([x.mean() for x in self._translator.scorer.token_log_probs(pairs)])

    def __iter__(self) -> Iterator[list[Verdict]]:
        done, parts = 0, chunks(self._corpus.rows(self._part), CHUNK_PAIRS)
        for rows, sifted in map_ahead(lambda rows: (rows, self._sieve(rows)), parts):
            self.tally.add(sifted)
            scores = [None if np.isnan(x) else round(x, 4) for x in sifted.scores.tolist()]
            numbers = range(done + 1, (done := done + len(rows)) + 1)
            yield list(map(Verdict, numbers, rows, sifted.reasons, scores))
