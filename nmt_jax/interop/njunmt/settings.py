"""NJUNMT's YAML files as the settings of a training run."""

import itertools
import math
from collections.abc import Sequence

from etils import epath

from nmt_jax.config import Settings, flatten
from nmt_jax.config.decode import MAX_TOKENS
from nmt_jax.errors import UserError
from nmt_jax.interop.njunmt.model import model_settings
from nmt_jax.interop.njunmt.yaml_files import Section, read_yaml
from nmt_jax.storage import as_path

_OPTIMIZERS = {
    name: name.lower() for name in ("Adam", "Adadelta", "Adagrad", "RMSProp", "SGD", "Momentum")
} | {"LazyAdam": "adam"}
# Ours from TensorFlow's arguments, with its defaults.
_ARGUMENTS = {
    "adam": {"beta1": ("beta1", 0.9), "beta2": ("beta2", 0.999), "epsilon": ("epsilon", 1e-8)},
    "adadelta": {"beta2": ("rho", 0.95), "epsilon": ("epsilon", 1e-8)},
    "rmsprop": {"beta2": ("decay", 0.9), "epsilon": ("epsilon", 1e-10)},
    "momentum": {"beta1": ("momentum", 0.9)},
}
_SCHEDULES = {
    None: "constant",
    "noam_decay": "inverse_sqrt",
    "loss_decay": "plateau",
    "exponential_decay": "exponential",
    "natural_exp_decay": "exponential",
    "inverse_time_decay": "inverse_time",
}


def locate(name: str, folders: Sequence[epath.Path]) -> str:
    """The first file at that path from one of `folders` or, failing that, of that name in one."""
    if not name:
        return name
    places = [folder / path for path in (as_path(name), as_path(name).name) for folder in folders]
    return str(next((path for path in places if path.exists()), name))


def tokenizer_settings(
    data: Section, train: Section, params: Section, folders: Sequence[epath.Path]
) -> Settings:
    settings = {}
    # The second name of each is from the original's documentation and examples.
    reversals = {
        "source": train.get("features_r2l", False) | params.get("source.reverse", False),
        "target": train.get("labels_r2l", False) | train.get("reverse_target", False),
    }
    for side, reverse in reversals.items():
        bpe = data.section(f"{side}_bpecodes")
        settings[side] = {
            "vocabulary": locate(data.get(f"{side}_words_vocabulary", ""), folders) or None,
            "bpe_codes": locate(bpe.get("codes", ""), folders) or None,
            "bpe_vocabulary": locate(bpe.get("vocab", ""), folders) or None,
            "bpe_separator": bpe.get("separator", "@@"),
            "bpe_threshold": max(0, bpe.get("vocabulary_threshold", 0)),
            "right_to_left": reverse,
        }
        if settings[side]["bpe_vocabulary"] == settings[side]["vocabulary"]:
            del settings[side]["bpe_vocabulary"]
    return flatten(settings, "data.")


def search_settings(top: Section, params: Section, *overrides: Section) -> Settings:
    beam = 4 if str(top.raw("model")).endswith("Transformer") else 10
    defaults = {"beam_size": beam, "length_penalty": -1.0, "maximum_labels_length": 150}
    settings = {}
    for key, default in defaults.items():
        value = params.get(f"inference.{key}", default)
        for section in overrides:
            value = section.get(key, value)
        settings["decode." + key.replace("maximum_labels", "max")] = value
    return settings


def training_settings(paths: Sequence[str]) -> Settings:
    top = read_yaml(paths)
    folders = [as_path("."), *(as_path(path).parent for path in reversed(paths))]
    data, train, params = map(top.section, ("data", "train", "model_params"))
    loss, bleu = _metrics(top)
    settings = (
        model_settings(top, params, trained=False)
        | tokenizer_settings(data, train, params, folders)
        | search_settings(top, params, bleu)
        | _corpus(data, folders)
        | _train(train, params)
        | _validation(loss, bleu)
        | _optimizer(top.section("optimizer_params"))
    )
    if "schedule.patience" in settings and loss.values:  # It counted the loss's own validations.
        updates = settings["schedule.patience"] * loss.get("eval_steps", 100)
        settings["schedule.patience"] = math.ceil(updates / settings["train.validate_every"])
    top.ignore("give --workdir", "model_dir")
    top.ignore("give the flags of decode and score", "infer", "infer_data", "eval", "eval_data")
    top.ignore_the_rest("it has no meaning here")
    top.check_all_read()
    return settings


def _corpus(data: Section, folders: Sequence[epath.Path]) -> Settings:
    source, target, valid_source, valid_target = (
        locate(data.get(f"{part}_{side}_file", ""), folders)
        for part in ("train", "eval")
        for side in ("features", "labels")
    )
    settings: Settings = (
        {"data.train_source": (source,), "data.train_target": (target,)} if source else {}
    )
    if not valid_source:
        return settings
    if not (as_path(valid_source).exists() or as_path(source).exists()):
        data.note("eval_features_file", "is not used: like the training files, it is not there")
        return settings
    numbered = (locate(f"{valid_target}{number}", folders) for number in itertools.count())
    several = tuple(itertools.takewhile(lambda path: as_path(path).exists(), numbered))
    references = (valid_target,) if as_path(valid_target).exists() or not several else several
    return settings | {"data.valid_source": valid_source, "data.valid_target": references}


def _train(train: Section, params: Section) -> Settings:
    tokens = train.get("batch_tokens_size", 0)
    if tokens:
        train.ignore("batches are sized in tokens alone", "batch_size")
    train.ignore("the data is always shuffled", "shuffle_every_epoch")
    return flatten(
        {
            "init_from": train.get("pretrain_model", None, str),
            "data.source.max_length": train.get("maximum_features_length", MAX_TOKENS),
            "data.target.max_length": train.get("maximum_labels_length", MAX_TOKENS),
            "data.max_length_ratio": 0,
            "train.batch_tokens": tokens or None,
            "train.batch_sentences": 0 if tokens else train.get("batch_size", 80),
            "train.update_cycle": train.get("update_cycle", 1),
            "train.max_steps": train.get("train_steps", 10_000_000),
            "train.checkpoint_every": train.get("save_checkpoint_steps", 1000),
            "train.keep_latest": 8,
            "train.log_every": train.get("eval_steps", 100),
            "train.label_smoothing": params.get("label_smoothing", 0.0),
            "train.r_drop": 0,
            "train.average_rate": 0,
        }
    )


def _metrics(top: Section) -> tuple[Section, Section]:
    """The parameters of the loss metric and of the BLEU metric. An absent one is empty."""
    listed, found = top.raw("metrics") or [], {}
    if not isinstance(listed, list):
        raise UserError("metrics must be a list.")
    for entry in listed:
        metric = top.child(entry, "metrics")
        kind = metric.choice("class", "", {"LossMetricSpec": "loss", "BleuMetricSpec": "bleu"})
        found[kind] = options = metric.section("params")
        options.values["eval_steps"] = options.get("eval_steps", 100 if kind == "loss" else 1000)
        options.ignore("validation runs from the start", "start_at")
        options.ignore("summaries are always written", "do_summary")
    return found.get("loss", Section(None, "")), found.get("bleu", Section(None, ""))


def _validation(loss: Section, bleu: Section) -> Settings:
    every = bleu.get("eval_steps", loss.get("eval_steps", 0))
    if loss.get("eval_steps", every) != every:
        loss.note("eval_steps", f"becomes {every}: the loss is validated together with BLEU")
    loss.ignore("scoring sizes its own batches", "batch_size")
    if bleu.get("delimiter", " ") != " ":
        bleu.ignore("tokens are joined with spaces", "delimiter")
    stops = bleu.get("early_stop", bleu.get("early_step", bool(bleu.values)))
    return {
        "train.validate_every": every,
        "train.patience": bleu.get("estop_patience", 30) * stops,
        "train.keep_best": bleu.get("maximum_keep_models", 5),
        "train.bleu_tokenizer": "zh" if bleu.get("char_level", False) else "none",
        "decode.batch_size": bleu.get("batch_size", 0),
    }


def _optimizer(options: Section) -> Settings:
    name = options.choice("optimizer.name", "Adam", _OPTIMIZERS)
    if options.raw("optimizer.name") == "LazyAdam":
        options.note("optimizer.name", "LazyAdam becomes Adam: every embedding row's moments move")
    arguments, rate = (
        options.section("optimizer.params"),
        options.get("optimizer.learning_rate", 1e-4),
    )
    optimizer = {
        "name": name,
        "learning_rate": rate,
        "clip_norm": options.get("optimizer.clip_gradients", 1.0),
        "weight_decay": 0,
    } | {ours: arguments.get(*theirs) for ours, theirs in _ARGUMENTS.get(name, {}).items()}
    arguments.ignore_the_rest(f"{name} has no such setting here")
    options.ignore(
        "devices always move in step",
        "optimizer.sync_replicas",
        "optimizer.sync_replicas_to_aggregate",
    )
    return flatten(optimizer, "optimizer.") | _schedule(options.section("optimizer.lr_decay"), rate)


def _schedule(decay: Section, rate: float) -> Settings:
    kind = decay.choice("decay_type", None, _SCHEDULES)
    settings: Settings = {"schedule.kind": kind, "schedule.warmup_steps": 0}
    if kind != "constant":
        settings["schedule.start_step"] = decay.get("start_decay_at", 0)
        settings["schedule.stop_step"] = decay.get("stop_decay_at", 0)
        settings["schedule.min_rate"] = decay.get("min_learning_rate", 1e-9)
    if kind == "inverse_sqrt":
        warmup, width = decay.get("decay_steps", 100), decay.get("dmodel", 0)
        if min(warmup, width) <= 0:
            raise UserError(f"noam_decay needs {decay.path('dmodel')} and decay_steps above 0.")
        settings["optimizer.learning_rate"] = decay.get("scale", 1.0) * (width * warmup) ** -0.5
        settings |= {"schedule.warmup_steps": warmup, "schedule.start_rate": rate}
    elif kind == "plateau":
        if not decay.get("patience", 0):
            raise UserError(f"loss_decay needs {decay.path('patience')}.")
        settings |= {"schedule.patience": decay.get("patience", 0), "schedule.decay_rate": 0.5}
    elif kind != "constant":
        factor, natural = decay.get("decay_rate", 0.99), "natural" in decay.raw("decay_type")
        settings["schedule.decay_rate"] = math.exp(-factor) if natural else factor
        settings["schedule.decay_steps"] = decay.get("decay_steps", 100)
        settings["schedule.staircase"] = decay.get("staircase", False)
    decay.ignore_the_rest("this decay_type does not read it")
    return settings
