"""The options of translating. A model stores its own defaults for them."""

from collections.abc import Sequence
from dataclasses import dataclass

from nmt_jax.config.options import option

MAX_TOKENS = 2048  # In one sentence that a model reads or writes.
DTYPES = ("auto", "float32", "bfloat16")


@dataclass(frozen=True)
class DecodeConfig:
    source_language: str = option("", "The model's own code, or a plain one such as `en`.")
    target_language: str = option("", "Likewise. A model with one direction needs neither.")
    beam_size: int = option(5, "Hypotheses kept at each step; 1 is greedy.", low=1, high=256)
    length_penalty: float = option(
        1.0,
        "Scores are divided by ((5 + length) / 6) to this power; below 0, by the length.",
        high=10,
    )
    min_length: int = option(1, "Fewest tokens before the end of sentence.", low=0, high=MAX_TOKENS)
    max_length: int = option(
        0, "Most tokens in a translation; 0 follows the source's length.", low=0, high=MAX_TOKENS
    )
    max_length_ratio: float = option(
        2.0, "With no max_length, the limit is this many times the source, plus 10.", low=0
    )
    max_source_length: int = option(
        256, "A sentence with more tokens is translated in parts.", low=8, high=MAX_TOKENS
    )
    sentences_at_once: int = option(
        1, "Most sentences that the model gets as one piece. It follows the corpus.", low=1
    )
    as_is: bool = option(False, "The model gets each line whole: nothing is copied or tidied.")
    fast: bool = option(False, "Trades a little exactness for speed: a shortlist, and early stops.")
    alignment: bool = option(False, "Which words come from which, as JSON lines.")
    n_best: int = option(1, "Translations for each line, as JSON lines.", low=1, high=256)
    batch_size: int = option(
        0, "Most sentences at once on a device; 0 suits the hardware.", low=0, high=65536
    )
    method: str = option(
        "beam", "Beam search, sampling, or minimum Bayes risk by chrF.", "beam", "sample", "mbr"
    )
    samples: int = option(32, "Samples that mbr chooses among.", low=1, high=256)
    temperature: float = option(1.0, "Sampling: below 1 favours likely tokens.", low=1e-3)
    top_k: int = option(0, "Sampling: only this many likeliest tokens; 0 is all.", low=0)
    top_p: float = option(
        1.0, "Sampling: only the likeliest tokens that reach this probability.", low=1e-6, high=1
    )
    seed: int = option(1, "Sampling: the same seed and line number give the same draws.", low=0)

    @property
    def beams(self) -> int:
        """Hypotheses that the search carries for each sentence."""
        own = {"beam": self.beam_size, "sample": 1, "mbr": self.samples}[self.method]
        return max(own, self.n_best)


def language_options(codes: Sequence[str]) -> dict[str, str]:
    """A source's and a target's. An empty code leaves the model's default."""
    names = zip(("source_language", "target_language"), codes, strict=True)
    return {name: code for name, code in names if code}
