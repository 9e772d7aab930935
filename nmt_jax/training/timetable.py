"""When a run records, validates, saves and ends."""

import bisect
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from nmt_jax.config import Config
from nmt_jax.data.token_cache import TokenCache
from nmt_jax.store.progress import Progress

log = logging.getLogger(__name__)

# By default a run validates about this often, but spends only a small share of its time on it.
_VALIDATIONS, _LONGEST_INTERVAL, _TRAINED_PAIRS_PER_VALIDATED_PAIR = 20, 5000, 100
_FEWEST_VALIDATIONS = 5  # Whatever they cost, since fewer make no learning curve.
# A small corpus could afford only its last validation, which would miss a peak before overfitting.
_EPOCHS_WORTH_A_VALIDATION = 10


class Due(NamedTuple):
    record: bool
    validate: bool
    save: bool


class Timetable:
    def __init__(self, config: Config, steps_per_epoch: int, cache: TokenCache) -> None:
        self._config, self._steps_per_epoch = config, steps_per_epoch
        validated = sum(len(own.rows) for own in cache.validation)
        self._validated_share = validated / sum(cache.corpus_sizes)
        train, schedule = config.train, config.schedule
        limits = train.max_steps, math.ceil(train.max_epochs * steps_per_epoch)
        self.most_steps = min(filter(None, limits))
        self.follow(Progress())
        # A schedule that falls to zero gains most at its end, so it always gets there.
        self._patience = 0 if schedule.kind == "linear" else train.patience
        if schedule.kind != "linear" and schedule.warmup_steps > self.total_steps:
            message = "The run's %d steps end inside its warm-up. Lower schedule.warmup_steps."
            log.warning(message, self.total_steps)

    def follow(self, progress: Progress) -> None:
        """Takes on the length that `train.time` has left room for, if there is one."""
        self.total_steps = total = min(self.most_steps, progress.planned_steps or self.most_steps)
        train = self._config.train

        def every(interval: int) -> Sequence[int]:
            return range(interval, total, interval)

        if train.validate_every:
            validations = every(train.validate_every)
        elif progress.planned_steps:  # They stay in their places when the length is corrected.
            interval = progress.planned_interval
            validations = range(interval, total - interval // 2, interval)
        else:
            count = self.usual_validations(total)
            validations = [-(-total * n // count) for n in range(1, count)]
        self._steps = every(train.log_every), validations, every(train.checkpoint_every)

    def usual_validations(self, total_steps: int) -> int:
        epochs = _TRAINED_PAIRS_PER_VALIDATED_PAIR * self._validated_share
        affordable = min(epochs, _EPOCHS_WORTH_A_VALIDATION) * self._steps_per_epoch
        wanted = min(total_steps / _VALIDATIONS, _LONGEST_INTERVAL)
        return max(_FEWEST_VALIDATIONS, round(total_steps / max(affordable, wanted)))

    def validations_after(self, step: int) -> int:
        later = self._steps[1][bisect.bisect(self._steps[1], step) :]
        return len(later) + (step < self.total_steps)

    def next_pause(self, step: int) -> int:
        places = ((steps, bisect.bisect(steps, step)) for steps in self._steps)
        return min((steps[i] for steps, i in places if i < len(steps)), default=self.total_steps)

    def due_at(self, step: int) -> Due:
        return Due(*(step == self.total_steps or step in steps for steps in self._steps))

    def is_out_of_patience(self, progress: Progress) -> bool:
        return 0 < self._patience <= progress.validations_without_gain()

    def is_over(self, progress: Progress) -> bool:
        return progress.step >= self.total_steps or self.is_out_of_patience(progress)
