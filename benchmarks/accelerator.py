"""A first visit to a GPU or a TPU, in nine minutes. On a CPU, it rehearses at toy size."""

import re
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks import training
from benchmarks.bench import NMT_JAX, SIDE_BY_SIDE, Bench, Process, flags, seconds_for
from benchmarks.comparison import Case, Comparison
from nmt_jax.config import Settings

_NO_PAUSES = {"train.validate_every": 100_000, "train.checkpoint_every": 100_000}


class Sizes(NamedTuple):
    workload: training.Workload
    pairs: int
    news: int
    cases: list[Case]
    multi30k: Settings  # In place of the defaults.
    news_model: Settings  # It is trained just enough to stop at natural lengths.


FULL = Sizes(
    training.GPU_WORKLOADS[0],
    pairs=50_000,
    news=3000,
    cases=[
        Case("single sentences", 40, [1]),
        Case("32 at once", 1000, [32]),
        Case("each at its best", 3000, [256, 128, 512, 1024]),
    ],
    multi30k={},
    news_model={"train.max_steps": 1200, "optimizer.learning_rate": 7e-4},
)
_TOY = {"model.layers": 1, "model.width": 32, "data.max_length": 64, "decode.max_length": 8}
TOY = Sizes(
    training.Workload("tiny", 128, interval=1, warm_up=1, reports=1),
    pairs=100,
    news=2,
    cases=[Case("each at its best", 2, [2, 4])],
    multi30k=_TOY | {"train.max_steps": 30, "train.log_every": 1, "data.vocab_size": 400},
    news_model=_TOY | {"train.max_steps": 3},
)


def _multi30k(bench: Bench, sizes: Sizes) -> None:
    """The README's two commands, with a SIGTERM on the way."""
    raw, workdir = bench.data / "multi30k/raw", bench.scratch / "readme"
    parts = {"train": "val" if bench.on_cpu else "train", "valid": "val"}
    corpus = {
        f"data.{use}_{role}": raw / f"{part}.{side}.gz"
        for use, part in parts.items()
        for role, side in (("source", "en"), ("target", "de"))
    }
    train = *NMT_JAX, "train", f"--workdir={workdir}", *flags(corpus | sizes.multi30k)
    with Process(*train, env=SIDE_BY_SIDE) as process:
        process.seconds_until("tokens/s")
        status = process.terminate()
    with Process(*train, env=SIDE_BY_SIDE) as process:
        process.finish()
    resumed = _found(r"Resuming from step (\d+)", process)
    print(f"  Multi30k: SIGTERM gave status {status}, and it resumed at {resumed:.0f}", flush=True)
    test = raw / "test_2016_flickr"
    files = f"--input={test}.en.gz", f"--reference={test}.de.gz", f"--output={workdir}/test.out"
    with Process(*NMT_JAX, "decode", f"--model={workdir}", *files) as process:
        process.finish()
    bench.report("Multi30k, raw, test", _found(r"BLEU\S* = ([\d.]+)", process), "BLEU")


def _found(pattern: str, process: Process) -> float:
    if not (match := re.search(pattern, log := "".join(process.log))):
        raise RuntimeError(f"There is no {pattern} in:\n{log}")
    return float(match[1])


def _news_model(bench: Bench, sizes: Sizes) -> None:
    workdir, brief = (
        bench.scratch / "news",
        {"schedule.warmup_steps": 300, "schedule.kind": "linear"},
    )
    command = training.train_command(
        bench, sizes.workload, sizes.pairs, workdir, brief | sizes.news_model | _NO_PAUSES
    )
    seconds_for(*command, env=SIDE_BY_SIDE)


def _training_speed(bench: Bench, sizes: Sizes) -> None:
    workload, pairs = sizes.workload, sizes.pairs
    ours = training.ours(bench, workload, pairs, sizes.news_model | _NO_PAUSES)
    bench.report(row := f"{workload.size}, batches of {workload.batch_tokens:,}", ours, "tokens/s")
    if bench.has_peer("sockeye"):
        bench.report(row, ours, "tokens/s", sockeye=training.sockeye(bench, workload, pairs))


def run(bench: Bench) -> None:
    if not bench.wants("accelerator"):
        return
    sizes, start, failures = TOY if bench.on_cpu else FULL, time.perf_counter(), 0
    lines = bench.text("news/newstest2017.en.gz")[: sizes.news]
    news = Comparison(
        bench, f"{sizes.workload.size}, news", bench.scratch / "news", lines, passes=2
    )
    # What is not timed runs side by side. A part that fails leaves the rest to run.
    with ThreadPoolExecutor() as pool:
        untimed = [pool.submit(part, bench, sizes).result for part in (_multi30k, _news_model)]
    for part in (
        *untimed,
        lambda: _training_speed(bench, sizes),
        lambda: news.beside_ctranslate2(sizes.cases),
        news.whole_process,
    ):
        try:
            part()
        except RuntimeError:
            failures += 1
            traceback.print_exc()
        print(f"  ({time.perf_counter() - start:.0f} s so far)", flush=True)
    if failures:
        raise SystemExit(f"{failures} part(s) failed.")
