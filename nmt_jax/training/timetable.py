"""When a run records, validates, saves and ends."""

import math
from typing import NamedTuple

from nmt_jax.config import Config
from nmt_jax.data.token_cache import TokenCache
from nmt_jax.training.progress import Progress

# By default a run validates about this often, but spends only a small share of its time on it.
_VALIDATIONS, _LONGEST_INTERVAL, _TRAINED_PAIRS_PER_VALIDATED_PAIR = 20, 5000, 100
# A small corpus could afford only its last validation, which would miss a peak before overfitting.
_EPOCHS_WORTH_A_VALIDATION = 10


class Due(NamedTuple):
    record: bool
    validate: bool
    save: bool


class Timetable:
    def __init__(self, config: Config, steps_per_epoch: int, cache: TokenCache) -> None:
        train = config.train
        limits = train.max_steps, math.ceil(train.max_epochs * steps_per_epoch)
        self.total_steps = min(filter(None, limits))
        epochs = _TRAINED_PAIRS_PER_VALIDATED_PAIR * len(cache.validation) / sum(cache.corpus_sizes)
        affordable = min(epochs, _EPOCHS_WORTH_A_VALIDATION) * steps_per_epoch
        wanted = min(self.total_steps / _VALIDATIONS, _LONGEST_INTERVAL)
        validate_every = train.validate_every or math.ceil(max(affordable, wanted))
        self._intervals = train.log_every, validate_every, train.checkpoint_every
        # A schedule that falls to zero gains most at its end, so it always gets there.
        self._patience = 0 if config.schedule.kind == "linear" else train.patience

    def next_pause(self, step: int) -> int:
        return min(self.total_steps, *((step // every + 1) * every for every in self._intervals))

    def due_at(self, step: int) -> Due:
        return Due(*(step == self.total_steps or step % every == 0 for every in self._intervals))

    def is_out_of_patience(self, progress: Progress) -> bool:
        return 0 < self._patience <= progress.validations_without_gain()

    def is_over(self, progress: Progress) -> bool:
        return progress.step >= self.total_steps or self.is_out_of_patience(progress)
