"""What a sample of the corpus says about the tokenizers, and about how to translate."""

import collections
import logging
import math
from typing import Any

import numpy as np

from nmt_jax.arrays.sentences import Sentences
from nmt_jax.config import Config, Settings
from nmt_jax.data.sieve import length_faults, tidied
from nmt_jax.data.survey import Survey
from nmt_jax.errors import UserError
from nmt_jax.text.languages import Direction
from nmt_jax.text.sentences import sentence_spans
from nmt_jax.text.tokenizer import Tokenizer
from nmt_jax.text.words import Words

log = logging.getLogger(__name__)

_PAIRS, _PAIRS_CUT_INTO_SENTENCES = 20_000, 2000
# In a corpus of single sentences, a few lines have two. This share means that it has paragraphs.
_SHARE_OF_PARAGRAPHS = 0.25


class EncodedSample:
    def __init__(self, survey: Survey, direction: Direction, config: Config) -> None:
        self._tokenizers, self._config = direction.tokenizers, config
        parts, self._files = survey.corpus.train, survey.corpus.train[0].files
        encoded: list[Any] = []
        for part, sample in zip(parts, survey.samples, strict=True):
            rows = tidied(sample[: _PAIRS // len(parts)], direction.tokenizers.source, config)
            encoded += zip(rows, *direction.between(part.languages).pairs(rows), strict=True)
        rows, *self._ids = zip(*encoded, strict=True)
        self._texts = list(zip(*rows, strict=True))

    def check_tokenizers_fit(self) -> None:
        source, target = self._tokenizers
        if self._config.model.tie_embeddings and source.pieces != target.pieces:
            raise UserError("The two vocabularies differ, so set model.tie_embeddings=false.")
        for index, (side, tokenizer) in enumerate(self._tokenizers._asdict().items()):
            sentences, name = self._ids[index], self._files[-index]
            unknown = [ids.count(tokenizer.special.unk) for ids in sentences]
            share = sum(unknown) / max(1, sum(len(ids) - 1 for ids in sentences))
            if share > 0.5:
                raise UserError(
                    f"{share:.0%} of the tokens in {name} are not in the {side} vocabulary. Is it "
                    "for this language, and is the text tokenised the same way?"
                )
            if lines := [x for x, n in zip(self._texts[index], unknown, strict=True) if n]:
                log.warning(
                    "The %s vocabulary lacks %s, so %.1f%% of lines in %s have an unknown token.",
                    *(side, _what_is_unknown(lines, tokenizer)),
                    *(100 * len(lines) / len(sentences), name),
                )

    def decoding_defaults(self) -> Settings:
        """Room for translations that are long, and whole lines for a model of paragraphs."""
        source, target = map(Sentences.from_lists, self._ids)
        kept = ~np.any(list(length_faults((source, target), self._config).values()), axis=0)
        ratios = ((target.lengths - 10.0) / source.lengths)[kept]
        ratio = math.ceil(np.quantile(ratios, 0.998)) if kept.any() else 0
        sources = self._texts[0][:: -(-len(self._texts[0]) // _PAIRS_CUT_INTO_SENTENCES)]
        counts = np.array([len(sentence_spans(x)) for x in sources])
        has_paragraphs = np.mean(counts > 1) >= _SHARE_OF_PARAGRAPHS
        return {
            "decode.max_length_ratio": max(self._config.decode.max_length_ratio, ratio),
            "decode.sentences_at_once": math.ceil(np.quantile(counts, 0.98))
            if has_paragraphs
            else 1,
        }


def _what_is_unknown(lines: list[str], tokenizer: Tokenizer) -> str:
    """The commonest characters that the tokenizer cannot spell, or the words that a list lacks."""
    units = str.split if isinstance(tokenizer, Words) else list
    counts = collections.Counter(unit for line in lines for unit in units(line))
    commonest = [unit for unit, _ in counts.most_common()]
    encoded = zip(commonest, tokenizer.encode(commonest), strict=True)
    unknown = [repr(unit) for unit, ids in encoded if tokenizer.special.unk in ids]
    rest = f" and {len(unknown) - 10:,} more" if len(unknown) > 10 else ""
    return ", ".join(unknown[:10]) + rest or "some pieces"
