"""How fast a run goes, and so when it ends, or how far it can get in `train.time`."""

import datetime
import math
import time

from nmt_jax import hosts
from nmt_jax.store.progress import Progress
from nmt_jax.training.timetable import Timetable

_COST_OF_A_VALIDATED_TOKEN = 3  # In trained tokens, until a validation has been timed.
_SHARE_FOR_VALIDATION = 0.05
_MEMORY_SECONDS = 120  # The speed is that of about the last so many.
_LEAST_CORRECTION = 0.01


class Pace:
    def __init__(self, started: float, spent_before: float) -> None:
        self._zero = started - spent_before
        self.update_seconds = self._validation_updates = 0.0

    @property
    def spent(self) -> float:
        return time.monotonic() - self._zero

    @property
    def validation_seconds(self) -> float:
        """It is counted in updates, so it follows the machine's speed as they do."""
        return self._validation_updates * self.update_seconds

    def guess(self, update_seconds: float, updates_in_a_validation: float) -> None:
        """From a rehearsal. The second says how many updates have as many tokens."""
        self.update_seconds = update_seconds
        self._validation_updates = _COST_OF_A_VALIDATED_TOKEN * updates_in_a_validation

    def note_validation(self, seconds: float) -> None:
        self._validation_updates = seconds / self.update_seconds

    def note_updates(self, count: int, seconds: float) -> None:
        trust = min(1, seconds / min(_MEMORY_SECONDS, self.spent / 4))
        self.update_seconds += trust * (seconds / max(1, count) - self.update_seconds)

    def seconds_left(self, step: int, timetable: Timetable) -> float:
        updates = (timetable.total_steps - step) * self.update_seconds
        return updates + timetable.validations_after(step) * self.validation_seconds

    def plan(self, progress: Progress, timetable: Timetable, seconds: float) -> None:
        """Sets the run's length, and how often it validates, so that it ends after that long."""
        steps = min(timetable.most_steps, math.ceil(seconds / self.update_seconds))
        affordable = self.validation_seconds / _SHARE_FOR_VALIDATION / self.update_seconds
        interval = math.ceil(max(affordable, steps / timetable.usual_validations(steps)))
        progress.planned_steps, progress.planned_interval = hosts.from_leader([steps, interval])
        progress.planned_seconds = seconds
        timetable.follow(progress)
        self.correct(progress, timetable)

    def correct(self, progress: Progress, timetable: Timetable) -> None:
        """A machine's speed drifts, as a laptop warms up or another program starts."""
        validating = timetable.validations_after(progress.step) * self.validation_seconds
        left = progress.planned_seconds - self.spent - validating
        steps = hosts.from_leader(progress.step + max(1, int(left / self.update_seconds)))
        if abs(steps - progress.planned_steps) > _LEAST_CORRECTION * steps:
            progress.planned_steps = steps
            timetable.follow(progress)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86_400:,.1f} days"


def ending_in(seconds: float) -> str:
    end = datetime.datetime.now() + datetime.timedelta(seconds=min(seconds, 1e10))
    return (
        f"in {duration(seconds)}, at {end:{'%H:%M' if seconds < 12 * 3600 else '%Y-%m-%d %H:%M'}}"
    )
