"""The runs in docs/results.md: each is trained to its end, and scored on its test set."""

import itertools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import sacrebleu

from benchmarks.bench import NMT_JAX, Bench, flags, seconds_for, write_lines
from benchmarks.noise import with_noise
from nmt_jax.config import Settings
from nmt_jax.storage import as_path
from nmt_jax.store.layout import METRICS
from nmt_jax.store.metrics import read_metrics
from nmt_jax.text.lines import chunks, read_lines

_RESAMPLES = 1000
_FIVE_EPOCHS = flags({"train.max_epochs": 5, "train.validate_every": 100_000})
_BEST_SEEDS = 1, 2, 3
_CPU_RECIPES: list[tuple[str, str, Settings]] = [
    ("fast-8", "fast", {}),
    ("fast-25", "fast", {"train.max_epochs": 25}),
    ("rnn", "rnn", {}),
]


class Task(NamedTuple):
    pattern: str  # Of a file in the data folder, from its part and language.
    parts: tuple[str, str, str]  # Training, validation and test.
    languages: tuple[str, str]
    bleu_tokenizer: str

    def files(self, bench: Bench, part: int) -> list[Path]:
        return [bench.data / self.pattern.format(self.parts[part], x) for x in self.languages]


_CAPTIONS, _TATOEBA = ("train", "val", "test_2016_flickr"), ("train", "valid", "test")
TOKENISED = Task("multi30k/tok/{}.lc.norm.tok.{}.gz", _CAPTIONS, ("en", "de"), "none")
RAW = Task("multi30k/raw/{}.{}.gz", _CAPTIONS, ("en", "de"), "13a")
FROM_CHINESE = Task("tatoeba/{}.{}.gz", _TATOEBA, ("zh", "en"), "13a")
INTO_CHINESE = Task("tatoeba/{}.{}.gz", _TATOEBA, ("en", "zh"), "zh")
KFTT = Task("kftt/{}.{}.xz", _TATOEBA, ("ja", "en"), "13a")
TICO = {
    language: Task("tico/{}.{}.gz", _TATOEBA, ("en", language), tokenizer)
    for language, tokenizer in (("fr", "13a"), ("zh", "zh"))
}


def _recipe(recipe: str, bench: Bench, settings: Settings) -> list[str]:
    local_copy = {"data.dir": bench.data / "multi30k"}
    return [f"--config=multi30k:{recipe}", *flags(local_copy | settings)]


def _pairs(task: Task, bench: Bench) -> list[tuple[str, ...]]:
    return list(zip(*map(read_lines, task.files(bench, 0)), strict=True))


def _written(bench: Bench, name: str, pairs: Sequence[Sequence[str]]) -> list[Path]:
    return [write_lines(bench.scratch / f"{name}.{n}", (x[n] for x in pairs)) for n in (0, 1)]


def _defaults(task: Task, bench: Bench, train: Sequence[object] = ()) -> list[str]:
    names = "data.train_source", "data.train_target", "data.valid_source", "data.valid_target"
    files = dict(zip(names, [*(train or task.files(bench, 0)), *task.files(bench, 1)], strict=True))
    return ["--config=transformer", *flags(files)]


def _score(bench: Bench, name: str, task: Task, *models: Path) -> float:
    """Prints BLEU and chrF with their 95% intervals, and returns the BLEU."""
    (source, reference), output = task.files(bench, 2), bench.scratch / f"{name}.out"
    model = ",".join(map(str, models))
    seconds_for(*NMT_JAX, "decode", f"--model={model}", f"--input={source}", f"--output={output}")
    translations, references = list(read_lines(output)), [list(read_lines(reference))]
    scores = []
    bleu = sacrebleu.BLEU(tokenize=task.bleu_tokenizer, force=True, lowercase=task is KFTT)
    for metric in (bleu, sacrebleu.CHRF()):
        scores.append(metric.corpus_score(translations, references, n_bootstrap=_RESAMPLES))
        print(f"  {name}: {scores[-1].format(signature=str(metric.get_signature()))}", flush=True)
    return scores[0].score


def _train_and_score(bench: Bench, name: str, task: Task, arguments: list[str]) -> float:
    workdir = bench.scratch / name
    seconds = seconds_for(*NMT_JAX, "train", f"--workdir={workdir}", *arguments)
    bench.report(f"{name}, training", seconds / 60, "min")
    return _score(bench, name, task, workdir)


def _paragraphs(bench: Bench, name: str, task: Task, model: Path) -> None:
    """The validation sentences, joined in groups: translated so, and translated apart."""
    sources, references = (list(read_lines(path)) for path in task.files(bench, 1))
    source_gap, target_gap = ("" if language == "zh" else " " for language in task.languages)
    metric = sacrebleu.BLEU(tokenize=task.bleu_tokenizer, force=True)

    def translated(lines: list[str], *options: str) -> list[str]:
        path, output = write_lines(bench.scratch / "lines", lines), bench.scratch / "lines.out"
        seconds_for(
            *NMT_JAX,
            "decode",
            f"--model={model}",
            f"--input={path}",
            f"--output={output}",
            *options,
        )
        return list(read_lines(output))

    apart = translated(sources)
    for size in (1, 2, 4, 6):
        joined = list(map(source_gap.join, chunks(sources, size)))
        truth = [list(map(target_gap.join, chunks(references, size)))]
        outputs = {
            "apart": list(map(target_gap.join, chunks(apart, size))),
            "joined": translated(joined),
            "joined, as is": translated(joined, "--as_is"),
        }
        scores = [f"{k} {metric.corpus_score(x, truth).score:.2f}" for k, x in outputs.items()]
        print(f"  {name}, {size} a line: {'; '.join(scores)}", flush=True)


def _validated(bench: Bench, name: str, arguments: list[str]) -> None:
    record = read_metrics(as_path(bench.trained(name, *arguments)) / METRICS)[-1]
    for key in (key for key in record if key.startswith("valid_bleu")):
        bench.report(f"{name}, {key}", record[key], "BLEU")


def _noise(bench: Bench) -> None:
    for corpus, task in (("raw", RAW), ("zh-en", FROM_CHINESE)):
        for kind, change in (("clean", list), ("noisy", with_noise)):
            if bench.wants(name := f"noise-{corpus}-{kind}"):
                train = _written(bench, name, change(_pairs(task, bench)))
                _validated(bench, name, _defaults(task, bench, train) + _FIVE_EPOCHS)


def _both_directions(bench: Bench) -> None:
    both = {
        "data.source_language": "zh",
        "data.target_language": "en",
        "data.both_directions": True,
    }
    for kind, task, settings in (
        ("zh-en", FROM_CHINESE, {}),
        ("en-zh", INTO_CHINESE, {}),
        ("both", FROM_CHINESE, both),
    ):
        if bench.wants(name := f"directions-{kind}"):
            _validated(bench, name, _defaults(task, bench) + _FIVE_EPOCHS + flags(settings))


def _back_translation(bench: Bench) -> None:
    if not bench.wants(name := "back-translation"):
        return
    pairs, backwards = _pairs(RAW, bench), RAW._replace(languages=RAW.languages[::-1])
    real, made = _written(bench, "real", pairs[:5000]), _written(bench, "made", pairs[5000:])
    reverse = bench.trained(
        "reverse", *_defaults(backwards, bench, real[::-1]), "--config.train.time=5m"
    )
    seconds_for(
        *NMT_JAX,
        "decode",
        f"--model={reverse}",
        f"--input={made[1]}",
        f"--output={made[0]}",
        "--beam_size=1",
    )
    mixed = _defaults(RAW, bench, [f"{x},{y}" for x, y in zip(real, made, strict=True)])
    mixed += flags({"data.back_translated": "false,true"})
    for kind, arguments in (("without", _defaults(RAW, bench, real)), ("with", mixed)):
        _train_and_score(bench, f"{name}-{kind}", RAW, [*arguments, "--config.train.time=5m"])


def _in_time(bench: Bench) -> None:
    if bench.wants(name := "kftt-90m"):
        _train_and_score(bench, name, KFTT, [*_defaults(KFTT, bench), "--config.train.time=90m"])


def _sizes(bench: Bench) -> None:
    """Each size gets the same time, on a part of KFTT and on all of it."""
    time, sizes = "25m" if bench.on_cpu else "5m", ("tiny", "slim", "mini", "small")
    softmaxes: dict[str, Settings] = {"whole": {"train.sampled_vocab": 0}}
    if bench.on_cpu:  # Only there is the run so short that it would sample.
        softmaxes["sampled"] = {}
    as_in_recipes = {f"model.{side}.positions": "sinusoidal" for side in ("encoder", "decoder")}
    for pairs, size, softmax in itertools.product((100_000, 440_000), sizes, softmaxes):
        if bench.wants(name := f"sizes-{pairs}-{size}-{softmax}"):
            own = _written(bench, name, random.Random(0).sample(_pairs(KFTT, bench), pairs))
            settings = flags(
                {"size": size, "train.time": time} | as_in_recipes | softmaxes[softmax]
            )
            _validated(bench, name, _defaults(KFTT, bench, own) + settings)


def _best(bench: Bench) -> None:
    seeds = {f"best-{seed}": seed for seed in _BEST_SEEDS}
    scores = [
        _train_and_score(bench, name, TOKENISED, _recipe("best", bench, {"seed": seed}))
        for name, seed in seeds.items()
    ]
    bench.report("best, mean of the seeds", sum(scores) / len(scores), "BLEU")
    _score(bench, "best-ensemble", TOKENISED, *(bench.scratch / name for name in seeds))


def run(bench: Bench) -> None:
    for name, recipe, settings in _CPU_RECIPES:
        if bench.wants(name):
            _train_and_score(bench, name, TOKENISED, _recipe(recipe, bench, settings))
    for name, task, pairs in (
        ("raw-2000", RAW, 2_000),
        ("raw-10000", RAW, 10_000),
        ("raw-29000", RAW, None),
        ("tatoeba-zh-en", FROM_CHINESE, None),
        ("tatoeba-en-zh", INTO_CHINESE, None),
        ("kftt-default", KFTT, None),
    ):
        if bench.wants(name):
            own = _written(bench, name, _pairs(task, bench)[:pairs])
            _train_and_score(bench, name, task, _defaults(task, bench, own))
    for name, language, rank in (
        ("tico-fr", "fr", 0),
        ("tico-lora", "fr", 16),
        ("tico-zh", "zh", 0),
    ):
        if bench.wants(name):
            tuning = {
                "init_from": bench.t5,
                "data.target_language": language,
                "train.lora_rank": rank,
            }
            _train_and_score(
                bench, name, TICO[language], _defaults(TICO[language], bench) + flags(tuning)
            )
    for experiment in (_noise, _both_directions, _back_translation, _in_time, _sizes):
        experiment(bench)
    short = flags({"train.max_epochs": 8})
    for name, task in (
        ("raw", RAW),
        ("tok", TOKENISED),
        ("zh-en", FROM_CHINESE),
        ("en-zh", INTO_CHINESE),
    ):
        if bench.wants(name := f"paragraphs-{name}"):
            arguments = (
                _recipe("fast", bench, {}) if task is TOKENISED else _defaults(task, bench) + short
            )
            _paragraphs(bench, name, task, bench.trained(name, *arguments))
    if bench.wants("best") and bench.on_cpu:
        print("  best: skipped, as it needs an accelerator")
    elif bench.wants("best"):
        _best(bench)
