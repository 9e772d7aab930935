"""How far a run has come: all that a checkpoint holds besides arrays."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple


class Validation(NamedTuple):
    step: int
    bleu: float | None  # None once it no longer compares with the others, or its weights are gone.
    loss: float


@dataclasses.dataclass
class Progress:
    step: int = 0
    loss_sum: float = 0.0  # Since the last training record, as are the tokens.
    tokens: int = 0
    skipped_in_a_row: int = 0
    validations: list[Validation] = dataclasses.field(default_factory=list)
    measure: str = ""  # A digest of how their BLEU was measured.
    seconds: float = 0.0  # Spent so far, over all starts.
    # What `train.time` has left room for. They are 0 in a run that has none.
    planned_steps: int = 0
    planned_interval: int = 0  # Between validations.
    planned_seconds: float = 0.0  # The time that they are for.

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Progress":
        progress = cls(**stored)
        progress.validations = [Validation(*values) for values in progress.validations]
        return progress

    def is_validated(self) -> bool:
        return any(validation.step == self.step for validation in self.validations)

    def ranking(self) -> list[Validation]:
        """Best first: by BLEU, then by loss."""
        return sorted(self.validations, key=lambda v: (v.bleu is None, -(v.bleu or 0), v.loss))

    @property
    def best(self) -> Validation:
        return self.ranking()[0]

    def rank_only(self, validations: Collection[Validation]) -> None:
        """These replace those of the same steps, and the rest lose their BLEU."""
        ranked = {validation.step: validation for validation in validations}
        self.validations = [ranked.get(v.step, v._replace(bleu=None)) for v in self.validations]

    def validations_without_gain(self) -> int:
        """How many have passed since either BLEU or the loss was at its best."""
        if not self.validations:
            return 0
        lowest_loss = min(self.validations, key=lambda v: v.loss)
        last_gain = max(self.best.step, lowest_loss.step)
        return sum(v.step > last_gain for v in self.validations)
