"""Models with random weights, for timing work whose length is fixed."""

import dataclasses
from pathlib import Path

from benchmarks.bench import Bench
from nmt_jax.config import Settings, recipes
from nmt_jax.models.seq2seq import initial_weights
from nmt_jax.storage import as_path
from nmt_jax.store.model_directory import StoredModel
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.tokenizer import Tokenizer


def untrained(bench: Bench, name: str, settings: Settings, tokenizer: Tokenizer) -> Path:
    directory = bench.scratch / name
    if not directory.exists():
        config = recipes.complete(settings, recipes.RECIPES[0])
        model = StoredModel(config.model, config.decode, Tokenizers(tokenizer, tokenizer), {})
        dataclasses.replace(model, params=initial_weights(model.module(), 1)).save(
            as_path(directory)
        )
    return directory
