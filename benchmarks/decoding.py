"""Decoding beside CTranslate2 and transformers on the same weights, and whole processes."""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.bench import (
    KEEP_FREED_MEMORY,
    NMT_JAX,
    ROOT,
    Bench,
    Process,
    flags,
    repeated,
    seconds_for,
    write_lines,
)
from benchmarks.models import untrained

Batches = Sequence[tuple[int, int]]  # A batch size, and how many sentences it is timed on.
_FIXED_LENGTH = 32


def _rates(bench: Bench, python: Any, **job: Any) -> dict[str, float]:
    path = bench.scratch / "job.json"
    path.write_text(json.dumps(job, default=str))
    with Process(python, ROOT / "benchmarks/engines.py", path, env=KEEP_FREED_MEMORY) as process:
        return json.loads([line for line in process.lines() if line.startswith("{")][-1])


def _compare(
    bench: Bench,
    name: str,
    model: Path,
    lines: list[str],
    batches: Batches,
    steps: int = 0,
    beam: int = 4,
) -> None:
    engine, target = "ctranslate2", "ctranslate2"
    types = ["float32", "int8"] if bench.on_cpu else ["float16"]
    if "generate" in name:
        engine, target, types = "transformers", "huggingface", [types[0], "bfloat16"]
    job, peers = {"lines": lines, "batches": batches, "steps": steps, "beam": beam}, {}
    job["passes"] = 2 if "t5" in name else 3
    with tempfile.TemporaryDirectory(dir=bench.scratch) as folder:
        if bench.has_peer(engine):
            theirs = Path(folder) / "theirs"
            seconds_for(
                *NMT_JAX, "export", f"--model={model}", f"--to={target}", f"--output={theirs}"
            )
            for kind in types:
                peers[f"{engine} {kind}"] = _rates(
                    bench, bench.peer_python, engine=engine, model=theirs, type=kind, **job
                )
            if engine == "transformers":
                model = Path(folder) / "imported"
                seconds_for(*NMT_JAX, "import", theirs, f"--output={model}")
        ours = _rates(bench, sys.executable, engine="nmt_jax", model=model, **job)
    for size, rate in ours.items():
        bench.report(
            f"{name}, batch {size}", rate, "tokens/s", **{k: v[size] for k, v in peers.items()}
        )
    if len(ours) > 2:
        best = {peer: max(rates.values()) for peer, rates in peers.items()}
        bench.report(f"{name}, each at its best batch", max(ours.values()), "tokens/s", **best)


def _whole_process(bench: Bench, name: str, model: Path, lines: list[str]) -> None:
    path = write_lines(bench.scratch / "input", lines)
    command = sys.executable, ROOT / "decode.py", f"--model={model}", f"--input={path}"
    with tempfile.TemporaryDirectory() as cache:
        for time in ("first time", "second time"):
            bench.report(
                f"{name}, {time}", seconds_for(*command, env={"XDG_CACHE_HOME": cache}), "s"
            )


def _of_fixed_length(bench: Bench) -> list[str]:
    pieces = bench.wmt_pieces
    sources = [ids for ids in pieces.encode(bench.wmt["en"]) if len(ids) >= _FIXED_LENGTH]
    return [pieces.decode(ids[: _FIXED_LENGTH - 1]) for ids in sources[:256]]


def _news_model(bench: Bench) -> Path:
    """Base, trained just enough to stop at natural lengths."""
    settings = {"data.vocab_size": 32_000, "train.batch_tokens": 25_000, "train.max_steps": 1500}
    return bench.trained(
        "news",
        "--config=transformer:base",
        *flags(bench.wmt_corpus(10_000) | settings | {"train.r_drop": 0}),
    )


def run(bench: Bench) -> None:
    news = bench.text("wmt-sample/test.en.gz") + bench.text("ntrex/newstest2019-src.eng.txt")
    few = [(1, 3), (16, 64), (32, 64)] if bench.on_cpu else [(1, 20), (32, 256)]
    for name, norm in (("base, 32 steps", "pre"), ("Marian base, 32 steps, generate", "post")):
        if bench.wants(name):
            model = untrained(
                bench, f"base-{norm}", {"size": "base", "model.norm": norm}, bench.wmt_pieces
            )
            _compare(bench, name, model, _of_fixed_length(bench), few, _FIXED_LENGTH)
    for name, beam in (("tiny, captions", 4), ("tiny, captions, greedy", 1)):
        if bench.wants(name):
            batches = [(1, 100), *((size, len(bench.captions)) for size in (16, 32, 64, 128))]
            _compare(bench, name, bench.multi30k_model, bench.captions, batches, beam=beam)
    if bench.wants("tiny, news"):
        lowered = [line.lower() for line in news[::10]]
        batches = [(1, 40), (16, len(lowered)), (32, len(lowered))]
        _compare(bench, "tiny, news", bench.multi30k_model, lowered, batches)
    prompted = [f"translate English to German: {x}" for x in bench.text("news/newstest2016.en.gz")]
    for name in ("t5-small, news", "t5-small, news, generate"):
        if bench.wants(name):
            _compare(bench, name, bench.t5, prompted[::23], [(16, 128), (32, 128)])
    if bench.wants("tiny, process"):
        for count in (1, 3000):
            lines = list(repeated(bench.captions, count))
            _whole_process(bench, f"tiny, process for {count:,}", bench.multi30k_model, lines)
    if not bench.on_cpu and bench.wants("base, news"):
        batches = [(1, 100), (32, 1000), (256, len(news)), (1024, len(news))]
        _compare(bench, "base, news", _news_model(bench), news, batches)
        _whole_process(bench, "base, process for 3,000", _news_model(bench), news[:3000])
