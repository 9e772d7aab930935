"""Large corpora and large inputs: time and memory."""

import shutil
from pathlib import Path

from benchmarks.bench import NMT_JAX, Bench, Process, flags, repeated, write_lines
from benchmarks.corpus_files import WRITERS
from nmt_jax.config import Settings
from nmt_jax.storage import as_path

_SMALL = {"model.layers": 1, "train.batch_tokens": 2048, "train.log_every": 1}
_GB = 1e9


def _move_checkpoint(workdir: Path, step: int) -> None:
    """Gives the newest checkpoint a later step, which saves training up to there."""
    import jax

    jax.config.update("jax_platforms", "cpu")
    from nmt_jax.store.checkpoints import Checkpoints

    checkpoints = Checkpoints(as_path(workdir))
    newest = checkpoints.read_newest()
    newest.progress.step = step
    checkpoints.start_saving(newest)()


def _command(bench: Bench, corpus: Settings) -> tuple[str, ...]:
    shutil.rmtree(workdir := bench.scratch / "scale", ignore_errors=True)
    return (
        *NMT_JAX,
        "train",
        "--config=transformer:tiny",
        f"--workdir={workdir}",
        *flags(corpus | _SMALL),
    )


def _report_preparation(bench: Bench, name: str, pairs: int, process: Process) -> None:
    seconds = process.seconds_until("Compiling")
    bench.report(f"{name}, preparation", seconds, f"s, {pairs / seconds:,.0f} pairs/s")
    bench.report(f"{name}, memory in preparation", process.peak_bytes / _GB, "GB")


def _formats(bench: Bench, pairs: int) -> None:
    as_text = bench.wmt_corpus(pairs)
    corpora = {"text": as_text}
    for kind, write in WRITERS.items():
        if not (path := bench.scratch / f"wmt.{kind}").exists():
            write(path, zip(*(repeated(side, pairs) for side in bench.wmt.values()), strict=True))
        corpora[kind] = {k: x for k, x in as_text.items() if "valid" in k} | {"data.train": path}
    for kind, corpus in corpora.items():
        with Process(*_command(bench, corpus)) as process:
            _report_preparation(bench, f"formats, {kind}", pairs, process)


def _preparation(bench: Bench, pairs: int) -> None:
    workdir, name = bench.scratch / "scale", f"{pairs:,} pairs"
    command = _command(bench, bench.wmt_corpus(pairs))
    with Process(*command, "--config.train.max_steps=2") as process:
        _report_preparation(bench, name, pairs, process)
        seconds, _ = process.seconds, process.seconds_until("an epoch")
        steps_per_epoch = int(process.log[-1].split("(")[-1].split()[0])
        bench.report(
            f"{name}, then compiling and the first step",
            process.seconds_until("Step") - seconds,
            "s",
        )
        process.finish()
        bench.report(f"{name}, memory with training", process.peak_bytes / _GB, "GB")
    _move_checkpoint(workdir, steps_per_epoch * 19 // 10)
    with Process(*command, "--config.train.max_epochs=3") as process:
        bench.report(
            f"{name}, second start to a step in epoch 1.9", process.seconds_until("Step"), "s"
        )


def _translation_memory(bench: Bench) -> None:
    peaks = []
    for count in (20_000, 200_000):
        path = write_lines(bench.scratch / "input", repeated(bench.captions, count))
        options = f"--model={bench.multi30k_model}", f"--input={path}", f"--output={path}.out"
        with Process(
            *NMT_JAX,
            "decode",
            *options,
            "--beam_size=1",
            env={"XDG_CACHE_HOME": str(bench.scratch / f"cache-{count}")},
        ) as process:
            seconds = process.finish()
        shutil.rmtree(bench.scratch / f"cache-{count}")
        peaks.append(process.peak_bytes)
        bench.report(f"translating {count:,} lines", peaks[-1] / _GB, f"GB, in {seconds:.0f} s")
    bench.report("translating ten times the lines", peaks[1] / peaks[0], "times the memory")


def run(bench: Bench) -> None:
    for pairs in (1_000_000, 10_000_000):
        if bench.wants(f"{pairs:,} pairs"):
            _preparation(bench, pairs)
    if bench.wants("formats"):
        _formats(bench, 1_000_000)
    if bench.wants("translating"):
        _translation_memory(bench)
