"""Deciding what a run will be. This reads and checks, and writes nothing in the work directory."""

import dataclasses
import logging
import os
from collections.abc import Sequence

from etils import epath

from nmt_jax import storage
from nmt_jax.config import Config, Settings, build, flatten, recipes
from nmt_jax.config.options import distinctive_settings
from nmt_jax.data.corpus import Corpus, locate_corpus
from nmt_jax.data.sample import EncodedSample
from nmt_jax.data.survey import Survey
from nmt_jax.errors import UserError
from nmt_jax.store import layout
from nmt_jax.store.checkpoints import Checkpoints
from nmt_jax.store.loading import load_model, load_run_description, weights_digest
from nmt_jax.store.model_directory import StoredModel
from nmt_jax.text.languages import Direction, Languages
from nmt_jax.text.pair import make_tokenizers, read_tokenizer
from nmt_jax.text.shortlist import Shortlist
from nmt_jax.training import record as records
from nmt_jax.training.budget import recipe_in_time
from nmt_jax.training.first_model import extended_tokenizers, tagged_tokenizers
from nmt_jax.training.record import Record

log = logging.getLogger(__name__)

_FROM_THE_CORPUS = ("decode.max_length_ratio", "decode.sentences_at_once")


@dataclasses.dataclass(frozen=True)
class Plan:
    config: Config
    survey: Survey
    direction: Direction  # That of the first corpus.
    licence: str
    record: Record
    last_start: Settings | None = None  # The options that a resumed run had.
    shortlist: Shortlist | None = None  # A new run's is made from its token cache.

    @property
    def corpus(self) -> Corpus:
        return self.survey.corpus

    @property
    def model(self) -> StoredModel:
        """Without its weights."""
        config, direction = self.config, self.direction
        extras = config.train.bleu_tokenizer, direction.languages, self.licence, self.shortlist
        return StoredModel(config.model, config.decode, direction.tokenizers, {}, *extras)

    @property
    def cache_name(self) -> str:
        tokens = records.identity_of_tokens(self.config)
        tokens |= {"teacher": self.record.teacher} if self.record.teacher else {}
        return storage.digest([self.corpus.digests, tokens, self.direction.tokenizers.digests()])


def make_plan(chosen: Settings, workdir: epath.Path) -> Plan:
    record, has_checkpoints = records.read_record(workdir), Checkpoints(workdir).steps()
    if record is None:
        _check_nothing_in_the_way(workdir)
    elif has_checkpoints:
        return _resumed_run(chosen, workdir, record)
    elif (workdir / layout.BEST_MODEL / layout.WEIGHTS).exists():
        raise UserError(
            f"{workdir} has a trained model but no checkpoints to resume from. "
            f"Use a new --workdir; --config.init_from={workdir} starts from that model."
        )
    return _new_run(chosen, workdir)


def _check_nothing_in_the_way(workdir: epath.Path) -> None:
    names = layout.CONFIG, layout.BEST_MODEL, layout.DESCRIPTION, layout.CHECKPOINTS, layout.METRICS
    for name in (*names, layout.HELD_OUT):
        if (workdir / name).exists():
            raise UserError(
                f"{workdir} has a {name} but no {layout.RECORD} of ours. Use a new --workdir."
            )


def _new_run(chosen: Settings, workdir: epath.Path) -> Plan:
    first = _first_model(chosen)
    first_weights = weights_digest([first]) if first else ""
    teacher = weights_digest(map(load_model, chosen["teacher"])) if chosen.get("teacher") else ""
    inherited = None
    if first:
        inherited = distinctive_settings(first.config, "model.")
        inherited |= distinctive_settings(first.decode, "decode.")
    # Faults in the options and in tokenizer files are reported before the corpus is read.
    draft = recipes.complete(chosen, recipes.RECIPES[0], inherited)
    _check_tokenizers_and_weights(draft, first)
    corpus = locate_corpus(draft.data, workdir)
    known = first.languages if first else Languages()
    languages = known.learning([part.languages for part in corpus.train])
    _check_inputs_are_safe(draft, corpus, workdir)
    survey = Survey(corpus, draft.data.check_pairing and not corpus.built_in)
    digests, pairs = corpus.digests, survey.pairs

    recipe, is_fitted = _recipe(corpus, pairs), bool(draft.train.time) and not first
    if is_fitted:
        recipe = recipe_in_time(recipe, chosen, survey, draft.train.seconds)
    config = recipes.complete(chosen, recipe, inherited)
    _announce(config, corpus, pairs)
    tokenizers = (
        extended_tokenizers(first, languages, corpus, config)
        if first
        else tagged_tokenizers(make_tokenizers(config.data, survey.sample), known, languages)
    )
    direction = Direction(tokenizers, languages, corpus.train[0].languages, "data.")
    sample = EncodedSample(survey, direction, config)
    sample.check_tokenizers_fit()
    config = _with_defaults(config, sample.decoding_defaults(), chosen)
    identity = records.identity_of_run(config)
    origins = first_weights, teacher, recipe._asdict() if is_fitted else None
    record = Record(sorted(chosen), inherited, digests, pairs, identity, *origins)
    return Plan(config, survey, direction, first.licence if first else "", record)


def _resumed_run(chosen: Settings, workdir: epath.Path, record: Record) -> Plan:
    last_start = records.read_settings(workdir)
    _check_same_origins(chosen, last_start, record, workdir)
    draft = recipes.complete(chosen, recipes.RECIPES[0], record.inherited)
    corpus = locate_corpus(draft.data, workdir)
    records.check_same_corpus(record.corpus, corpus.digests, workdir)

    recipe = recipes.Recipe(**record.recipe) if record.recipe else _recipe(corpus, record.pairs)
    afresh, survey = recipes.complete(chosen, recipe, record.inherited), Survey(corpus)
    config = records.keep_earlier_defaults(afresh, last_start, {*chosen, *record.chosen})
    identity = records.identity_of_run(config)
    records.check_unchanged(record.identity, identity, workdir)
    _announce(config, corpus, record.pairs)
    _announce_kept_defaults(config, afresh)

    model = load_run_description(workdir)
    direction = Direction(model.tokenizers, model.languages, corpus.train[0].languages, "data.")
    if all(name in last_start and name not in record.chosen for name in _FROM_THE_CORPUS):
        defaults = {name: last_start[name] for name in _FROM_THE_CORPUS}
    else:
        defaults = EncodedSample(survey, direction, config).decoding_defaults()
    record = dataclasses.replace(record, chosen=sorted(chosen), identity=identity)
    config = _with_defaults(config, defaults, chosen)
    return Plan(config, survey, direction, model.licence, record, last_start, model.shortlist)


def _recipe(corpus: Corpus, pairs: int) -> recipes.Recipe:
    return recipes.BUILT_IN_RECIPE if corpus.built_in else recipes.recipe_for(pairs)


def _with_defaults(config: Config, defaults: Settings, chosen: Settings) -> Config:
    return build(Config, flatten(config) | {k: x for k, x in defaults.items() if k not in chosen})


def _first_model(chosen: Settings) -> StoredModel | None:
    if not chosen.get("init_from"):
        return None
    for name in sorted(chosen.keys() & {"data.vocab_size", "data.target_vocab_size"}):
        raise UserError(f"{name} has no effect with init_from, which brings its tokenizer.")
    return load_model(chosen["init_from"])


def _origins(settings: Settings) -> dict[str, Sequence[str]]:
    """The models that a run learns from, by the option that names them."""
    first = settings.get("init_from")
    return {"init_from": [first] if first else [], "teacher": settings.get("teacher", ())}


def _check_same_origins(
    chosen: Settings, last_start: Settings, record: Record, workdir: epath.Path
) -> None:
    """They are no longer needed, so they may have moved or gone. But they must not be others."""
    for option, digest in (("init_from", record.first_weights), ("teacher", record.teacher)):
        now, before = (_origins(settings)[option] for settings in (chosen, last_start))
        new, old = ",".join(now) or "nothing", ",".join(before) or "nothing"
        if len(now) != len(before):
            raise records.other_run(workdir, f"{option} = {old}, not {new}")
        paths = list(map(storage.as_path, now))
        has_moved = paths != list(map(storage.as_path, before)) and all(x.exists() for x in paths)
        if has_moved and digest and weights_digest(map(load_model, now)) != digest:
            raise records.other_run(workdir, f"{option} = {old}, and {new} is another model")


def _check_tokenizers_and_weights(config: Config, first: StoredModel | None) -> None:
    sides = config.data.source, config.data.target
    brought = [read_tokenizer(side) for side in sides]
    if first is None:
        return
    dataclasses.replace(first, config=config.model).with_weights(first.weights, config.init_from)
    for side, own, theirs in zip(sides, brought, first.tokenizers, strict=True):
        other_words = own is not None and own.fingerprint != theirs.fingerprint
        other_order = (own or side.right_to_left) and side.right_to_left != theirs.right_to_left
        if other_words or other_order:
            raise UserError(f"init_from brings its tokenizer, and {config.init_from} has another.")


def _check_inputs_are_safe(config: Config, corpus: Corpus, workdir: epath.Path) -> None:
    def real(path: storage.PathLike) -> epath.Path:
        path = storage.as_path(path)
        return epath.Path(os.path.realpath(path)) if storage.is_local(path) else path

    names = [name for paths in corpus.files.values() for name in paths]
    for name in [*names, *records.tokenizer_files(config).values()]:
        if layout.is_part_of_a_run(real(name), real(workdir)):
            raise UserError(f"{name} is where the run writes. Move it, or use a new --workdir.")
    for name, content in corpus.built_in.items():
        if (path := storage.as_path(name)).exists() and path.read_bytes() != content:
            raise UserError(
                f"{name} is not the built-in corpus, which would replace it. To train on it, give "
                "data.train_source and data.train_target. Otherwise use a new --workdir."
            )


def _announce(config: Config, corpus: Corpus, pairs: int) -> None:
    adapters = f"adapters of rank {config.train.lora_rank}, " * bool(config.train.lora_rank)
    log.info(
        "Recipe for %s: %s, dropout %g, R-Drop %g, %s at %g with a %s schedule.",
        "the built-in synthetic corpus" if corpus.built_in else f"{pairs:,} pairs",
        f"{adapters}from {config.init_from}" if config.init_from else f"size {config.size}",
        *(config.model.dropout, config.train.r_drop),
        *(config.optimizer.name, config.optimizer.learning_rate, config.schedule.kind),
    )


def _announce_kept_defaults(config: Config, afresh: Config) -> None:
    # The options of a model's parts only follow those of the whole.
    kept = [x for x in records.differences(flatten(config), afresh, 0) if x.option.count(".") < 2]
    if kept:
        log.warning(
            "This run keeps the recipe that it began with. A new --workdir would get %s.",
            ", ".join(f"{x.option}={x.after} in place of {x.before}" for x in kept),
        )
