"""Published models: fine-tuning beside `Seq2SeqTrainer`, and memory at a large model's shape."""

import contextlib
import json
import shutil
from pathlib import Path

from benchmarks.bench import (
    KEEP_FREED_MEMORY,
    NMT_JAX,
    ROOT,
    T5,
    Bench,
    Process,
    flags,
    write_lines,
)
from benchmarks.training import Workload, steady_rate
from nmt_jax.config import Settings
from nmt_jax.hardware import has_bfloat16

_RANK, _GB = 16, 1e9
# Whether it uses bfloat16, and the pairs in a batch. Ours have about 16.
_THEIR_SETTINGS = (
    ((True, 8), (True, 16), (False, 16)) if has_bfloat16() else ((False, 8), (False, 16))
)


def _theirs(bench: Bench, rank: int) -> float:
    sources, targets = (bench.text(f"tico/train.{language}.gz")[::12] for language in ("en", "fr"))
    pairs = list(zip((f"translate English to French: {x}" for x in sources), targets, strict=True))
    job = {"model": T5, "lora_rank": rank, "pairs": pairs, "on_cpu": bench.on_cpu}
    path, rates = bench.scratch / "job.json", []
    for bfloat16, batch in _THEIR_SETTINGS:
        own = {"bfloat16": bfloat16, "batch": batch, "steps": len(pairs) // batch}
        path.write_text(json.dumps(job | own | {"scratch": str(bench.scratch / "theirs")}))
        script = ROOT / "benchmarks/seq2seq_trainer.py"
        with Process(bench.peer_python, script, path, env=KEEP_FREED_MEMORY) as process:
            rates += [json.loads(x)["rate"] for x in process.lines() if x.startswith('{"rate"')]
    return max(rates)


def _fine_tune(bench: Bench, model: Path, settings: Settings) -> Process:
    shutil.rmtree(workdir := bench.scratch / "fine-tuned", ignore_errors=True)
    own = {"init_from": model, "data.source_language": "en", "data.target_language": "fr"}
    for role, language in (("source", "en"), ("target", "fr")):
        own[f"data.train_{role}"] = bench.data / f"tico/train.{language}.gz"
        valid = bench.text(f"tico/valid.{language}.gz")[:1]
        own[f"data.valid_{role}"] = write_lines(bench.scratch / f"valid.{language}", valid)
    return Process(*NMT_JAX, "train", f"--workdir={workdir}", *flags(own | settings))


def _speed(bench: Bench, row: str, rank: int) -> None:
    peers = {"Seq2SeqTrainer": _theirs(bench, rank)} if bench.has_peer("peft") else {}
    workload = Workload("t5-small", 1024, interval=6, warm_up=1)
    settings = {"train.lora_rank": rank, "train.log_every": workload.interval}
    rate = steady_rate(_fine_tune(bench, bench.t5, settings), r"([\d,]+) tokens/s", workload)
    bench.report(row, rate, "tokens/s", **peers)


def _memory(bench: Bench, shape: str) -> Path:
    theirs, ours = bench.scratch / "large", bench.scratch / "large-imported"
    for folder in (theirs, ours):
        shutil.rmtree(folder, ignore_errors=True)
    with Process(bench.peer_python, ROOT / "benchmarks/large_models.py", shape, theirs) as process:
        process.finish()
    size = sum(path.stat().st_size for path in theirs.glob("*.safetensors"))
    lines = bench.text("news/newstest2016.en.gz")[: 1 if shape == "3B" else 32]
    text = f"--input={write_lines(bench.scratch / 'input', lines)}", "--max_length=32"
    languages = "--source_language=en", "--target_language=de"
    for name, command in (
        ("import", ("import", theirs, f"--output={ours}")),
        (f"{len(lines)} lines", ("decode", f"--model={ours}", *text, *languages)),
    ):
        with Process(*NMT_JAX, *command) as process:
            seconds = process.finish()
        shutil.rmtree(theirs, ignore_errors=True)
        unit = f"GB, {process.peak_bytes / size:.2f} times the weights, in {seconds:.0f} s"
        bench.report(f"{shape}, {name}", process.peak_bytes / _GB, unit)
    return ours


def run(bench: Bench) -> None:
    for name, rank in (("full", 0), ("LoRA", _RANK)):
        if bench.wants(row := f"t5-small, {name}"):
            _speed(bench, row, rank)
    if bench.wants("NLLB-600M") and bench.has_peer("transformers"):
        model = _memory(bench, "NLLB-600M")
        brief = {"train.max_steps": 1, "train.batch_tokens": 256}
        brief |= {"decode.beam_size": 1, "decode.max_length": 8}
        for name, rank in (("LoRA", _RANK), ("full fine-tuning", 0)):
            process = _fine_tune(bench, model, brief | {"train.lora_rank": rank})
            with process, contextlib.suppress(MemoryError):
                process.finish()
            unit = "GB, and then out of memory" if process.is_out_of_memory else "GB"
            bench.report(f"NLLB-600M, {name}", process.peak_bytes / _GB, unit)
    if bench.wants("3B") and bench.has_peer("transformers"):
        _memory(bench, "3B")
