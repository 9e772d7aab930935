"""Timing one model on one text, beside CTranslate2 or transformers on the same weights."""

import collections
import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sacrebleu

from benchmarks.bench import (
    KEEP_FREED_MEMORY,
    NMT_JAX,
    ROOT,
    SIDE_BY_SIDE,
    Bench,
    Process,
    seconds_for,
    write_lines,
)
from nmt_jax.hardware import has_bfloat16
from nmt_jax.store.loading import load_model

_THEIR_PROCESS = """import json, sys
from benchmarks.engines import ctranslate2
job = json.loads(sys.argv[1])
print(*ctranslate2(job)(open(sys.argv[2]).read().splitlines(), job["batch"])[0], sep="\\n")"""


class Case(NamedTuple):
    name: str
    lines: int
    sizes: Sequence[int]  # A peer gets the best of these batch sizes. Given a choice, we choose.


class Engine(NamedTuple):
    name: str
    model: Path
    kind: str
    beam: int = 0  # In place of the comparison's.

    @property
    def label(self) -> str:
        return f"{self.name} {self.kind}"


class Timing(NamedTuple):
    rate: float
    texts: list[str]


def _answer(process: Process) -> dict[str, Any]:
    return json.loads(next(line for line in process.lines() if line.startswith("{")))


@dataclasses.dataclass
class Comparison:
    bench: Bench
    name: str
    model: Path
    lines: list[str]
    beam: int = 4
    steps: int = 0  # If given, every translation has that many.
    prompt: str = ""
    passes: int = 3
    references: Sequence[str] = ()

    @property
    def _job(self) -> dict[str, Any]:
        names = "beam", "steps", "prompt"
        return {name: getattr(self, name) for name in names} | {"on_cpu": self.bench.on_cpu}

    def _started(self, engine: Engine, cases: Sequence[Case]) -> Process:
        python: Any = self.bench.peer_python
        if engine.name == "nmt_jax":
            python = sys.executable
            cases = [x if len(x.sizes) == 1 else x._replace(sizes=[0]) for x in cases]
        job = {"engine": engine.name, "model": engine.model, "type": engine.kind, "cases": cases}
        job |= self._job | {"beam": engine.beam or self.beam, "lines": self.lines}
        (path := self.bench.scratch / "job.json").write_text(json.dumps(job, default=str))
        env = KEEP_FREED_MEMORY if self.bench.on_cpu else SIDE_BY_SIDE
        return Process(python, ROOT / "benchmarks/engines.py", path, env=env, stdin=subprocess.PIPE)

    def _in_turns(self, processes: dict[Engine, Process], case: Case) -> dict[Engine, Timing]:
        """So that a machine's drift falls on all engines alike."""
        rates, texts = collections.defaultdict(list), dict[Engine, list[str]]()
        for _ in range(self.passes):
            for engine, process in processes.items():
                process.tell(case.name)
                answer = _answer(process)
                rates[engine].append(answer["rate"])
                texts.setdefault(engine, answer["texts"])
        return {x: Timing(statistics.median(rates[x]), texts[x]) for x in processes}

    def compare(self, row: str, ours: Engine, peers: list[Engine], cases: Sequence[Case]) -> None:
        """BLEU is that of the last case."""
        with contextlib.ExitStack() as stack:
            processes = {}
            for engine in [ours, *peers]:
                processes[engine] = stack.enter_context(self._started(engine, cases))
                _answer(processes[engine])  # It has found its settings, and is idle.
            for case in cases:
                timings = self._in_turns(processes, case)
                theirs = {peer.label: timings[peer].rate for peer in peers}
                self.bench.report(f"{row}, {case.name}", timings[ours].rate, "tokens/s", **theirs)
                if self.references and case is cases[-1]:
                    self._report_bleu(timings)

    def _report_bleu(self, timings: dict[Engine, Timing]) -> None:
        for engine, timing in timings.items():
            bleu = sacrebleu.corpus_bleu(timing.texts, [self.references], force=True).score
            self.bench.report(f"{self.name}, {engine.label}", bleu, "BLEU")

    def exported(self, target: str) -> Path:
        theirs = self.bench.scratch / "exported" / f"{self.model.name}-{target}"
        if not theirs.exists():
            seconds_for(
                *NMT_JAX, "export", f"--model={self.model}", f"--to={target}", f"--output={theirs}"
            )
        return theirs

    def beside_ctranslate2(self, cases: Sequence[Case], fast: bool = False) -> None:
        kinds = ["int8", "int8 with a vocabulary map"] if fast else ["float32"]
        peers = []
        if self.bench.has_peer("ctranslate2"):
            theirs = self.exported("ctranslate2")
            if fast:
                _write_vocabulary_map(self.model, theirs / "vmap.txt")
            kinds = kinds if self.bench.on_cpu else ["float16"]
            peers = [Engine("ctranslate2", theirs, kind) for kind in kinds]
        ours = Engine("nmt_jax", self.model, "fast" if fast else "exact")
        self.compare(self.name + ", fast" * fast, ours, peers, cases)

    def beside_generate(self, cases: Sequence[Case]) -> None:
        peers = []
        if self.bench.has_peer("transformers"):
            kinds = ["float32" if self.bench.on_cpu else "float16", *["bfloat16"] * has_bfloat16()]
            peers = [Engine("transformers", self.exported("huggingface"), x) for x in kinds]
        self.compare(self.name, Engine("nmt_jax", self.model, "exact"), peers, cases)

    def whole_process(self) -> None:
        bench, path = self.bench, write_lines(self.bench.scratch / "input", self.lines)
        peers = {}
        if bench.has_peer("ctranslate2"):
            kind, batch, at_once = (
                ("float32", 32, os.cpu_count()) if bench.on_cpu else ("float16", 256, 2)
            )
            job = {"model": str(self.exported("ctranslate2")), "type": kind, "batch": batch}
            job |= self._job | {"threads": {"inter_threads": at_once, "intra_threads": 1}}
            command = bench.peer_python, "-c", _THEIR_PROCESS, json.dumps(job), path
            peers[f"ctranslate2 {kind}"] = seconds_for(*command)
        decode = *NMT_JAX, "decode", f"--model={self.model}", f"--beam_size={self.beam}"
        with tempfile.TemporaryDirectory() as cache:
            for time in ("first time", "second time"):
                seconds = seconds_for(*decode, f"--input={path}", env={"XDG_CACHE_HOME": cache})
                row = f"{self.name}, process for {len(self.lines):,}, {time}"
                bench.report(row, seconds, "s", **peers)


def _write_vocabulary_map(model: Path, path: Path) -> None:
    """The model's shortlist, in CTranslate2's form."""
    stored = load_model(model)
    assert stored.shortlist, f"{model} has no shortlist"
    source, target = (np.array(tokenizer.pieces, object) for tokenizer in stored.tokenizers)
    rows = [
        ("", stored.shortlist.common),
        *zip(source, stored.shortlist.likely, strict=True),
    ]
    write_lines(
        path, (f"{x}\t{' '.join(target[ids[ids >= 0]])}" for x, ids in rows if max(ids) >= 0)
    )
