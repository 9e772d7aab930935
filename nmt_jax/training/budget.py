"""The recipe that makes the most of `train.time` on this machine."""

import collections
import itertools
import math
import statistics
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from nmt_jax import hardware
from nmt_jax.config import Config, Settings, recipes
from nmt_jax.config.recipes import Recipe
from nmt_jax.data.corpus import Row
from nmt_jax.data.survey import Survey

_BYTES_IN_A_TOKEN = 4
_TOKENS_FOR_EACH_WEIGHT = 10  # With fewer, a smaller model that reads more gets further.
_LONGEST = 4  # Times the recipe's own length. Beyond it a model only overfits.
_FEW_EPOCHS = 3
_SHARE_SAMPLED = 1 / 3
_FEWEST_UPDATES, _UPDATES = 2000, 8000  # Larger batches pay only where there is time for so many.
_LEAST_BATCH, _LARGEST_BATCH = 1024, 32_768
_BATCH_FOR_EACH_UNIT_OF_WIDTH = 10  # Even then, Muon's update costs about half a gradient.
_FEW_SHARED_LETTERS = 0.15
_SHARING = {"data.vocab_size", "data.sentencepiece", "model.tie_embeddings"}


def recipe_in_time(own: Recipe, chosen: Settings, survey: Survey, seconds: float) -> Recipe:
    """`own` is the recipe for the corpus, whose model is the largest that it can fill."""
    sample = survey.sample[:: 1 + len(survey.sample) // 5000]
    pair_tokens = (
        1
        + statistics.fmean(max(len(x.encode()) for x in row) for row in sample) / _BYTES_IN_A_TOKEN
    )
    operations = hardware.current().share_of_peak * _operations_a_second() * seconds
    is_one_way = len({part.languages for part in survey.corpus.train}) == 1
    may_part = is_one_way and not chosen.keys() & _SHARING and _have_different_scripts(sample)
    return fitted_recipe(own, chosen, operations, survey.pairs * pair_tokens, may_part)


def fitted_recipe(
    own: Recipe, chosen: Settings, operations: float, epoch_tokens: float, may_part: bool = False
) -> Recipe:
    """`may_part` says that the two sides have little use for each other's pieces."""
    # A model that is small for its corpus still needs more pieces than a small corpus would.
    smaller = [
        row._replace(vocab_size=above.vocab_size)
        for row, above in itertools.pairwise(recipes.RECIPES)
        if above.pairs <= own.pairs and above.transformer != row.transformer
    ]
    recipe, *larger = [*smaller, own]
    for row in larger:
        weights = _weights(_hurried(row, chosen, may_part), chosen)
        if operations >= 6 * _TOKENS_FOR_EACH_WEIGHT * weights**2:
            recipe = row
    if operations < 6 * _weights(recipe, chosen) * _FEW_EPOCHS * epoch_tokens:
        recipe = _hurried(recipe, chosen, may_part)
    tokens = operations / (6 * _weights(recipe, chosen))
    # Regularisation slows learning, and pays only in a run that could learn its corpus by heart.
    epochs = tokens / epoch_tokens
    could_overfit = epochs > _FEW_EPOCHS and epoch_tokens < _weights(recipe, chosen)
    most_dropout = 1 if epochs > recipes.SHORT_RUN_EPOCHS else 0.1 * could_overfit
    epochs = min(epochs, _LONGEST * own.epochs or math.inf)
    return recipe._replace(
        batch_tokens=_batch_tokens(epochs * epoch_tokens, recipes.complete(chosen, recipe)),
        dropout=min(own.dropout, most_dropout),
        r_drop=own.r_drop * (epochs > 2 * recipes.SHORT_RUN_EPOCHS),
        epochs=_LONGEST * own.epochs,
        steps=_LONGEST * own.steps,
    )


def _hurried(recipe: Recipe, chosen: Settings, may_part: bool) -> Recipe:
    """With less time for the output layer, which is nearly half of a small model's work."""
    if may_part:
        # Half of the shared pieces would never be written. Relative positions are learnt sooner,
        # and rule out only Hugging Face's formats, as two sizes of vocabulary do anyway.
        own_pieces = recipe.vocab_size // 2
        recipe = recipe._replace(target_vocab_size=own_pieces, has_relative_positions=True)
    written = _written_pieces(recipes.complete(chosen, recipe))
    return recipe._replace(sampled_vocab=256 * math.ceil(written * _SHARE_SAMPLED / 256))


def _batch_tokens(tokens_in_run: float, config: Config) -> int:
    least = max(_LEAST_BATCH, _BATCH_FOR_EACH_UNIT_OF_WIDTH * config.model.decoder.width)
    ample = max(2 * least, hardware.current().busy_batch)
    batch = max(least, tokens_in_run / _UPDATES, min(tokens_in_run / _FEWEST_UPDATES, ample))
    return min(1 << round(math.log2(batch)), _LARGEST_BATCH)


def _written_pieces(config: Config) -> int:
    return config.data.target_vocab_size or config.data.vocab_size


def _weights(recipe: Recipe, chosen: Settings) -> int:
    """About those that each token is multiplied by."""
    config = recipes.complete(chosen, recipe)
    sides = config.model.encoder, config.model.decoder
    layers = sum(
        x.layers * x.width * (4 * attentions * x.width + 2 * x.feed_forward)
        for attentions, x in enumerate(sides, 1)
    )
    scored = config.train.sampled_vocab or _written_pieces(config)
    return layers + scored * config.model.decoder.width


def _have_different_scripts(sample: Sequence[Row]) -> bool:
    source, target = (
        collections.Counter(filter(str.isalpha, "".join(row[side] for row in sample)))
        for side in (0, 1)
    )
    return (source & target).total() < _FEW_SHARED_LETTERS * min(source.total(), target.total())


def _operations_a_second() -> float:
    """In large matrix products, on all the devices of the run."""
    size, dtype = hardware.current().timed_product_size, hardware.compute_dtype("auto")
    square, matrix = jax.jit(lambda x: x @ x), jnp.full((size, size), 1 / size, dtype)
    square(matrix).block_until_ready()
    count, start = 0, time.perf_counter()
    while time.perf_counter() < start + 0.5:
        count, matrix = count + 1, square(matrix).block_until_ready()
    rate = 2 * size**3 * count / (time.perf_counter() - start)
    is_shared = hardware.current().is_host_memory  # A host's CPU devices share its cores.
    return rate * (jax.process_count() if is_shared else jax.device_count())
