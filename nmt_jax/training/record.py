"""`run.json`: what must stay the same for a run to resume, and what has changed along the way."""

import dataclasses
import fnmatch
import json
from collections.abc import Collection
from typing import Any, NamedTuple

from etils import epath

from nmt_jax import storage
from nmt_jax.config import Config, Settings, build, flatten
from nmt_jax.config.options import parse_settings
from nmt_jax.errors import UserError
from nmt_jax.store import layout

_TOKENIZER = ("data.vocab_size", "data.source.*", "data.target.*", "data.tidy_sources")
_TOKENS = (
    *("data.max_length*", "data.*_language", "data.add_characters", *_TOKENIZER),
    *("model.*positions", "model.tie_embeddings"),
    *("data.columns", "data.clean", "data.both_directions", "data.back_translated"),
)
_RUN = (
    *("model.*", *_TOKENS, "seed", "data.weights", "data.language_temperature"),
    *("data.target_vocab_size", "optimizer.name", "optimizer.relative", "train.lora_rank"),
)
_FILES = ("*.sentencepiece", "*.vocabulary", "*.bpe_codes", "*.bpe_vocabulary")
_RECIPE = (
    *("size", "model.*", "optimizer.*", "schedule.*"),
    *("data.*vocab_size", "data.tidy_sources", "data.clean"),
    *("train.r_drop", "train.batch_*", "train.label_smoothing"),
    *("train.average_rate", "train.sampled_vocab"),
)
_LENGTH = {"train.max_steps", "train.max_epochs"}
# What runs of earlier versions did, for the options that they lacked.
_EARLIER: Settings = {
    **dict.fromkeys(("data.tidy_sources", "data.clean", "data.both_directions"), False),
    "optimizer.relative": False,
    **dict.fromkeys(("train.lora_rank", "train.sampled_vocab", "data.target_vocab_size"), 0),
    "data.back_translated": [],
    "data.language_temperature": 1.0,
}


class Change(NamedTuple):
    step: int  # The updates after this one had the new value.
    option: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.option} from {json.dumps(self.before)} to {json.dumps(self.after)}"


@dataclasses.dataclass(frozen=True)
class Record:
    chosen: list[str]  # The options that the user set.
    inherited: Settings | None  # The options of the model that the run started from.
    corpus: dict[str, list[str]]
    pairs: int
    identity: Settings
    first_weights: str = ""  # A digest of that model's.
    teacher: str = ""  # A digest of the teacher's.
    recipe: Settings | None = None  # The one that `train.time` chose.
    changes: list[Change] = dataclasses.field(default_factory=list)

    def write(self, workdir: epath.Path) -> None:
        fields = dataclasses.asdict(self) | {"changes": [x._asdict() for x in self.changes]}
        storage.write_json(
            workdir / layout.RECORD, {"format_version": layout.FORMAT_VERSION} | fields
        )


def read_record(workdir: epath.Path) -> Record | None:
    """None if no run has begun there."""
    path = workdir / layout.RECORD
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored == {"format_version": 1}:  # What that version left if its start failed.
            return None
        if "identity" in stored:
            layout.check_format_version(stored, workdir)
        names = stored.keys() & {field.name for field in dataclasses.fields(Record)}
        record = Record(**{name: stored[name] for name in names})
        return dataclasses.replace(record, changes=[Change(**x) for x in stored.get("changes", [])])
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(
            f"{path} is damaged, or is another program's. Use a new --workdir."
        ) from None


def read_settings(workdir: epath.Path) -> Settings:
    """The options in force at the run's last start."""
    if not (workdir / layout.CONFIG).exists():
        raise UserError(f"{workdir} lacks {layout.CONFIG}, which a run needs to resume.")
    stored = storage.read_json(workdir / layout.CONFIG)
    return parse_settings(Config, _EARLIER | flatten(stored))


def _matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, p) for p in patterns)]


def _as_json(settings: Settings) -> Settings:
    return json.loads(json.dumps(settings))


def tokenizer_files(config: Config) -> dict[str, str]:
    settings = flatten(config)
    return {name: settings[name] for name in _matching(settings, _FILES) if settings[name]}


def _describe(config: Config, patterns: Collection[str]) -> Settings:
    settings = flatten(config)
    chosen = {name: settings[name] for name in _matching(settings, patterns)}
    # A file may move; its contents count.
    files = {k: [storage.file_digest(x)] for k, x in tokenizer_files(config).items() if k in chosen}
    return _as_json(chosen | files)


def identity_of_tokens(config: Config) -> Settings:
    """The options that decide what the token cache holds."""
    return _describe(config, _TOKENS)


def identity_of_run(config: Config) -> Settings:
    train = config.train
    # The same update can be cut into more, smaller batches, as on a machine with less memory.
    unit = "batch_sentences" if train.batch_sentences else "batch_tokens"
    update = {f"train.{unit} x train.update_cycle": getattr(train, unit) * train.update_cycle}
    return _describe(config, _RUN) | update


def check_unchanged(earlier: Settings, now: Settings, workdir: epath.Path) -> None:
    for name, value in now.items():
        before = earlier.get(name, _EARLIER.get(name, None if " x " in name else value))
        if value != before:
            is_file = bool(_matching([name], _FILES))
            change = (
                f"other contents in {name}"
                if is_file and value
                else f"{name} = {before}, not {value}"
            )
            raise other_run(workdir, change)


def check_same_corpus(earlier: Settings, now: Settings, workdir: epath.Path) -> None:
    for name in earlier | now:
        if earlier.get(name) != now.get(name):
            raise other_run(workdir, f"other contents in {name}")


def other_run(workdir: epath.Path, difference: str) -> UserError:
    return UserError(
        f"{workdir} was trained with {difference}. Resume it as it was, or use a new --workdir."
    )


def keep_earlier_defaults(config: Config, earlier: Settings, chosen: Collection[str]) -> Config:
    """A run keeps the recipe it began with, even if a new length or release would pick another.

    `chosen` has the options that the user set, now or then.
    """
    kept = set(_matching(earlier, _RECIPE)) - set(chosen)
    if _LENGTH.isdisjoint(chosen) and earlier.get("train.time", "") == config.train.time == "":
        kept |= _LENGTH
    return build(Config, flatten(config) | {name: earlier[name] for name in kept})


def differences(before: Settings, config: Config, step: int) -> list[Change]:
    before, after = _as_json(before), _as_json(flatten(config))
    changed = [name for name, value in after.items() if before.get(name, value) != value]
    return [Change(step, name, before[name], after[name]) for name in changed]


def changes_up_to(step: int, record: Record, last_start: Settings, config: Config) -> list[Change]:
    """The history of a run that goes on from `step`. Changes from there on never took effect."""
    undone = {x.option: x.before for x in reversed(record.changes) if x.step >= step}
    kept = [change for change in record.changes if change.step < step]
    return kept + differences(last_start | undone, config, step)
