"""Every other feature, on one line and on a thousand: whole processes, the second time."""

import shutil
import sys
from pathlib import Path
from typing import Any

from benchmarks.bench import NMT_JAX, Bench, repeated, seconds_for, write_lines
from benchmarks.models import untrained
from nmt_jax.config import Settings
from nmt_jax.store.loading import load_model

_RNN = {"model.encoder.kind": "stacked_bidirectional", "model.decoder.kind": "conditional"}
VARIANTS: dict[str, Settings] = {
    "Transformer": {},
    "conditional GRU": _RNN,
    "attention LSTM": _RNN | {"model.decoder.kind": "attention", "model.cell": "lstm"},
    "simple GRU": {"model.encoder.kind": "unidirectional", "model.decoder.kind": "simple"},
    "layer-norm LSTM, multi-head": _RNN
    | {"model.cell": "layer_norm_lstm", "model.decoder.attention.kind": "multi_head"},
    "Transformer into GRU": {"model.decoder.kind": "conditional"},
    "GRU into Transformer": {"model.encoder.kind": "bidirectional", "model.encoder.layers": 1},
}
_FROM_PYTHON = """import sys, nmt_jax
nmt_jax.Translator.load(sys.argv[1]).translate(open(sys.argv[2], encoding="utf-8"))"""


def _time(bench: Bench, name: str, *command: Any, stdin: str = "") -> None:
    """`{}` in the command stands for the number of lines."""
    if not bench.wants(name):
        return
    seconds = []
    for count in (1, 1000) if any("{}" in str(x) for x in (*command, stdin)) else (0,):
        for _ in range(2):
            shutil.rmtree(bench.scratch / "made", ignore_errors=True)
            with Path(stdin.format(count) or "/dev/null").open("rb") as file:
                taken = seconds_for(
                    *(str(x).replace("{}", str(count)) for x in command), stdin=file
                )
        seconds.append(f"{taken:.1f} s")
    print(f"  {name}: {' and '.join(seconds)}", flush=True)


def run(bench: Bench) -> None:
    model, scratch = bench.multi30k_model, bench.scratch
    references = bench.text("multi30k/tok/val.lc.norm.tok.de.gz")
    for count in (1, 1000):
        write_lines(scratch / f"{count}.en", bench.captions[:count])
        write_lines(scratch / f"{count}.de", references[:count])
        write_lines(scratch / f"{count}.prefix", [x.split()[0] for x in references[:count]])
    source, made = f"{scratch}/{{}}.en", f"--output={scratch}/made"
    decode = *NMT_JAX, "decode", f"--input={source}"
    own = *decode, f"--model={model}"
    score = (
        *NMT_JAX,
        "score",
        f"--model={model}",
        f"--source={source}",
        f"--target={scratch}/{{}}.de",
    )
    _time(bench, "file", *own)
    _time(bench, "pipe", *NMT_JAX, "decode", f"--model={model}", stdin=source)
    _time(bench, "Python", sys.executable, "-c", _FROM_PYTHON, model, source)
    _time(bench, "BLEU and chrF", *own, f"--reference={scratch}/{{}}.de")
    _time(bench, "5-best", *own, "--n_best=5")
    _time(bench, "ensemble of two", *decode, f"--model={model},{model}")
    _time(bench, "prefix", *own, f"--prefix={scratch}/{{}}.prefix")
    _time(bench, "sampling, top-p", *own, "--method=sample", "--top_p=0.9")
    _time(bench, "minimum Bayes risk, 8 samples", *own, "--method=mbr", "--samples=8")
    _time(bench, "score", *score)
    _time(bench, "attention", *own, "--attention", f"--output={scratch}/{{}}.jsonl")
    if bench.wants("attention"):
        _time(bench, "attention plot", *NMT_JAX, "plot", scratch / "1000.jsonl", f"{made}.png")
    _time(bench, "average", *NMT_JAX, "average", f"--model={model},{model}", made)
    _time(bench, "export", *NMT_JAX, "export", f"--model={model}", "--to=ctranslate2", made)
    tokenizer = load_model(model).tokenizers.target
    for index, (name, settings) in enumerate(VARIANTS.items()):
        if bench.wants(name := f"{name}, 16 steps"):
            variant = untrained(bench, f"variant-{index}", settings, tokenizer)
            _time(bench, name, *decode, f"--model={variant}", "--min_length=16", "--max_length=16")
    if bench.wants(name := "import of Marian base"):
        base = untrained(
            bench, "base-post", {"size": "base", "model.norm": "post"}, bench.wmt_pieces
        )
        shutil.rmtree(marian := scratch / "marian", ignore_errors=True)
        seconds_for(*NMT_JAX, "export", f"--model={base}", "--to=huggingface", f"--output={marian}")
        _time(bench, name, *NMT_JAX, "import", marian, made)
    if bench.wants(name := "vocab with BPE codes, 200,000 lines"):
        text, codes = (
            write_lines(scratch / "words", repeated(bench.wmt["de"], 200_000)),
            scratch / "codes",
        )
        learn = sys.executable, "-m", "subword_nmt.learn_bpe", "--symbols=2000"
        seconds_for(*learn, f"--input={text}", f"--output={codes}")
        _time(bench, name, *NMT_JAX, "vocab", f"--input={text}", f"--bpe_codes={codes}")
