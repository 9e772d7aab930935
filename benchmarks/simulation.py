"""The search with an accelerator's shapes, on a CPU, for 1,000 news sentences.

    python -m benchmarks.simulation DATA

Prints the share of the decoder's rows that did useful work, and the number of programs. The model
stands in for base, and each translation is cut at the length of its German reference.
"""

import dataclasses
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from nmt_jax import hardware
from nmt_jax.config import DecodeConfig, ModelConfig, build
from nmt_jax.decoding import searcher
from nmt_jax.decoding.loaded_models import LoadedModels
from nmt_jax.decoding.queries import Query
from nmt_jax.models.seq2seq import NEVER, initial_weights
from nmt_jax.store.model_directory import StoredModel
from nmt_jax.text.lines import read_lines
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.subwords import train_sentencepieces
from nmt_jax.text.words import Words

_BYTES_OF_BASE = 120_000_000


class _Scripted(searcher.Searcher):
    def limit(self, query: Query, config: DecodeConfig) -> int:
        return min(query.seed, super().limit(query, config))  # Beam search has no use for a seed.


def simulate(data: Path) -> tuple[float, int]:
    sides = [list(read_lines(data / f"news/newstest2017.{x}.gz")) for x in ("en", "de")]
    pieces = train_sentencepieces(sides[0] + sides[1], 8000)
    sources, targets = (pieces.encode(lines[::3][:1000]) for lines in sides)
    queries = [
        Query([0] * len(source), [], seed=len(target))
        for source, target in zip(sources, targets, strict=True)
    ]
    words, config = Words(b"a\nb\n"), build(DecodeConfig, {"beam_size": 2})
    shape = build(ModelConfig, {"width": 4, "layers": 1, "heads": 1})
    model = StoredModel(shape, config, Tokenizers(words, words), {})
    params = initial_weights(model.module(), 1)
    params["output_bias"][words.special.eos] = NEVER
    device: Any = dataclasses.replace(hardware.ACCELERATOR, batches_at_once=1)
    with (
        mock.patch.object(hardware, "current", lambda: device),
        mock.patch.object(searcher, "search", wraps=searcher.search) as traced,
    ):
        models = LoadedModels([dataclasses.replace(model, params=params)], "float32")
        models.weight_bytes = _BYTES_OF_BASE
        search = _Scripted(models)
        search(queries, config)
    return search.steps["useful"] / search.steps["all"], traced.call_count


if __name__ == "__main__":
    print(*simulate(Path(sys.argv[1])))
