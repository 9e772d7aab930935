"""Real target tokens a second in the steady state, with the input pipeline, beside the peers."""

import itertools
import json
import re
import shutil
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.bench import (
    KEEP_FREED_MEMORY,
    NMT_JAX,
    Bench,
    Process,
    flags,
    repeated,
    write_lines,
)
from nmt_jax.config import Settings
from nmt_jax.config.recipes import TRANSFORMERS
from nmt_jax.storage import as_path
from nmt_jax.store.layout import METRICS
from nmt_jax.store.metrics import read_metrics


class Workload(NamedTuple):
    size: str
    batch_tokens: int
    interval: int  # Updates between reports.
    warm_up: int  # Reports that are left out.
    reports: int = 3


CPU_WORKLOADS = (
    Workload("tiny", 2048, 10, 2),
    Workload("base", 2048, 3, 2),
    Workload("attention-gru", 2048, 4, 2),
    Workload("cgru", 2048, 4, 2),
)
# Sockeye takes 250 updates to reach its speed on a GPU.
GPU_WORKLOADS = (
    Workload("base", 25_000, 50, 5),
    Workload("big", 25_000, 50, 5),
    Workload("attention-gru", 8192, 50, 2),
    Workload("cgru", 8192, 50, 2),
)
_RNN_PEERS = {"attention-gru": ["eole"], "cgru": []}  # Sockeye has no RNNs.
# What turns `cgru`, which no peer has, into eole's GRU with attention.
_AS_IN_EOLE: Settings = {
    "model.hidden_size": 512,
    "model.encoder.cell.size": 256,
    "model.decoder.kind": "attention",
    "model.decoder.attention.size": 512,
}


def steady_rate(process: Process, pattern: str, workload: Workload) -> float:
    with process:
        found = filter(None, (re.search(pattern, line) for line in process.lines()))
        rates = [
            float(match[1].replace(",", ""))
            for match in itertools.islice(found, workload.warm_up + workload.reports)
        ]
    return statistics.harmonic_mean(rates[workload.warm_up :])


def _fresh(path: Path) -> Path:
    shutil.rmtree(path, ignore_errors=True)
    return path


def train_command(
    bench: Bench, workload: Workload, pairs: int, workdir: Path, changes: Settings
) -> list[str]:
    recurrent = workload.size not in TRANSFORMERS
    assert bench.wmt_pieces  # This also writes their file.
    settings = bench.wmt_corpus(pairs) | {
        "data.sentencepiece": bench.scratch / "wmt.model",
        "model.dropout": 0 if recurrent else 0.1,
        "model.attention_dropout": 0 if recurrent else 0.1,
        "optimizer.name": "adam",
        "optimizer.learning_rate": 1e-4,
        "train.r_drop": 0,
        "train.batch_tokens": workload.batch_tokens,
        "train.log_every": workload.interval,
        "train.max_steps": 100_000,
    }
    settings |= _AS_IN_EOLE if workload.size == "attention-gru" else {}
    config = "--config=rnn:cgru" if recurrent else f"--config=transformer:{workload.size}"
    return [*NMT_JAX, "train", config, f"--workdir={workdir}", *flags(settings | changes)]


def ours(bench: Bench, workload: Workload, pairs: int, changes: Settings) -> float:
    workdir = _fresh(bench.scratch / "speed")
    process = Process(*train_command(bench, workload, pairs, workdir, changes))
    rate = steady_rate(process, r"([\d,]+) tokens/s", workload)
    last = read_metrics(as_path(workdir) / METRICS)[-1]
    bench.report(
        f"{workload.size}, waiting for data",
        100 * last["data_seconds"] / last["training_seconds"],
        "%",
    )
    if "peak_device_bytes" in last:
        bench.report(f"{workload.size}, peak device memory", last["peak_device_bytes"] / 1e9, "GB")
    return rate


def _segmented(bench: Bench, pairs: int) -> tuple[dict[str, Path], float]:
    """The same pieces as text for the peers, and the mean target length with its end."""
    files, processor = {}, bench.wmt_pieces.processor
    for side, lines in bench.wmt.items():
        pieces = [" ".join(x) for x in processor.encode(lines, out_type=str)]
        files[side] = write_lines(bench.scratch / f"pieces.{side}", repeated(pieces, pairs))
        files[f"valid.{side}"] = write_lines(bench.scratch / f"pieces-valid.{side}", pieces[:4])
    return files, statistics.mean(map(len, bench.wmt_pieces.encode(bench.wmt["de"])))


def sockeye(bench: Bench, workload: Workload, pairs: int) -> float:
    size, (files, mean_length) = TRANSFORMERS[workload.size], _segmented(bench, pairs)
    vocabulary = bench.scratch / "sockeye-vocabulary.json"
    pieces = ["<pad>", "<unk>", "<s>", "</s>", *bench.wmt_pieces.pieces[3:-1]]
    vocabulary.write_text(json.dumps({piece: id for id, piece in enumerate(pieces)}))
    launch = (
        f"import sockeye.constants as C; C.MEASURE_SPEED_EVERY = {workload.interval}; "
        "from sockeye.train import main; main()"
    )
    options = {
        "source": files["en"],
        "target": files["de"],
        "validation-source": files["valid.en"],
        "validation-target": files["valid.de"],
        "source-vocab": vocabulary,
        "target-vocab": vocabulary,
        "output": _fresh(bench.scratch / "sockeye"),
        "num-layers": size["layers"],
        "transformer-model-size": size["width"],
        "transformer-attention-heads": size["heads"],
        "transformer-feed-forward-num-hidden": size["feed_forward"],
        "transformer-dropout-act": 0,
        "batch-type": "max-word",
        "batch-size": workload.batch_tokens,
        "batch-sentences-multiple-of": 1 if bench.on_cpu else 8,
        "bucket-width": 8,
        "max-updates": 100_000,
        "checkpoint-interval": 100_000,
    }
    arguments = [f"--{name}={value}" for name, value in options.items()]
    arguments += ["--shared-vocab", "--use-cpu" if bench.on_cpu else "--amp"]
    env = KEEP_FREED_MEMORY if bench.on_cpu else {}
    process = Process(bench.peer_python, "-c", launch, *arguments, env=env)
    # Its own count of tokens includes padding.
    return steady_rate(process, r"\ss/sec=([\d.]+)", workload) * mean_length


def _eole_model(name: str) -> dict[str, Any]:
    if name not in TRANSFORMERS:
        gru = {"rnn_type": "GRU", "layers": 1}
        return {
            "architecture": "rnn",
            "hidden_size": 512,
            "embeddings": {"word_vec_size": 512},
            "encoder": gru | {"encoder_type": "brnn"},
            "decoder": gru | {"decoder_type": "rnn", "global_attention": "mlp"},
        }
    size = TRANSFORMERS[name]
    return {
        "architecture": "transformer",
        "layers": size["layers"],
        "hidden_size": size["width"],
        "heads": size["heads"],
        "transformer_ff": size["feed_forward"],
        "share_embeddings": True,
        "share_decoder_embeddings": True,
        "embeddings": {
            "word_vec_size": size["width"],
            "position_encoding_type": "SinusoidalInterleaved",
        },
    }


def eole(bench: Bench, workload: Workload, pairs: int) -> float:
    files, _ = _segmented(bench, pairs)
    counted = (f"{piece}\t1" for piece in bench.wmt_pieces.pieces[4:])
    config = {
        "src_vocab": str(write_lines(bench.scratch / "eole-vocabulary", counted)),
        "src_vocab_size": 32_000,
        "share_vocab": True,
        "report_every": workload.interval,
        "data": {"corpus": {"path_src": str(files["en"]), "path_tgt": str(files["de"])}},
        "model": _eole_model(workload.size),
        "training": {
            "model_path": str(_fresh(bench.scratch / "eole")),
            "optim": "adam",
            "learning_rate": 1e-4,
            "label_smoothing": 0.1,
            "dropout": [0.1 * (workload.size in TRANSFORMERS)],
            "attention_dropout": [0.1],
            "batch_type": "tokens",
            "normalization": "tokens",
            "batch_size": workload.batch_tokens,
            # On a GPU, one bucket holds the whole run, so that its loader never stalls it.
            "bucket_size": pairs,
            "num_workers": 0 if bench.on_cpu else 1,
            "prefetch_factor": 500,
            "compute_dtype": "fp32" if bench.on_cpu else "bf16",
            "gpu_ranks": [] if bench.on_cpu else [0],
            "self_attn_backend": "pytorch",
        },
    }
    launch = (
        "import json, sys; from eole.config.run import TrainConfig; "
        "from eole.train_single import main; "
        f"main(TrainConfig(**json.loads(sys.argv[1])), {-1 if bench.on_cpu else 0})"
    )
    process = Process(bench.peer_python, "-c", launch, json.dumps(config), env=KEEP_FREED_MEMORY)
    return steady_rate(process, r"/\s*(\d+) tok/s", workload)


def _whole_run(bench: Bench) -> None:
    records = read_metrics(as_path(bench.multi30k_model) / METRICS)
    training, data, validating, saving = (
        sum(record.get(f"{name}_seconds", 0) for record in records)
        for name in ("training", "data", "valid", "saving")
    )
    percent = 100 / (training + validating + saving)
    bench.report("a whole Multi30k run, waiting for data", data * percent, "%")
    bench.report(
        "a whole Multi30k run, validating and saving", (validating + saving) * percent, "%"
    )


def run(bench: Bench) -> None:
    if bench.wants("a whole Multi30k run"):
        _whole_run(bench)
    pairs = 10_000 if bench.on_cpu else 500_000
    installed = [peer for peer in (sockeye, eole) if bench.has_peer(peer.__name__)]
    for workload in CPU_WORKLOADS if bench.on_cpu else GPU_WORKLOADS:
        if bench.wants(row := f"{workload.size}, batches of {workload.batch_tokens:,}"):
            names = _RNN_PEERS.get(workload.size, ["sockeye", "eole"])
            peers = [peer for peer in installed if peer.__name__ in names]
            rates = {peer.__name__: peer(bench, workload, pairs) for peer in peers}
            bench.report(row, ours(bench, workload, pairs, {}), "tokens/s", **rates)
