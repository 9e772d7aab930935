"""Times one engine, warm, from text to text. It runs in that engine's own environment.

    python benchmarks/engines.py JOB.json

Prints target tokens a second for each batch size, at the best of the engine's thread settings.
A batch of one is sent a sentence at a time.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Job = dict[str, Any]
Translate = Callable[[list[str], int], int]  # From lines and a batch size to the tokens written.


def nmt_jax(job: Job) -> Translate:
    from nmt_jax import Translator

    translator = Translator.load(job["model"])
    fixed: Job = dict.fromkeys(("min_length", "max_length"), job["steps"]) if job["steps"] else {}

    def translate(lines: list[str], batch_size: int) -> int:
        options = {"beam_size": job["beam"], "batch_size": batch_size, "as_is": True}
        found = translator.hypotheses(lines, **options, **fixed)
        eos = translator.tokenizers.target.special.eos
        return sum(id != eos for (best,) in found for _, ids in best.pieces for id in ids)

    return translate


def ctranslate2(job: Job) -> Translate:
    import ctranslate2
    import sentencepiece

    (file,) = [*Path(job["model"]).glob("source.model"), *Path(job["model"]).glob("*/spiece.model")]
    pieces, end = (
        sentencepiece.SentencePieceProcessor(str(file)),
        ["</s>"] * (file.stem == "spiece"),
    )
    translator = ctranslate2.Translator(
        job["model"], "auto", compute_type=job["type"], **job["threads"]
    )

    def translate(lines: list[str], batch_size: int) -> int:
        sources = [source + end for source in pieces.encode(lines, out_type=str)]
        results = translator.translate_batch(
            sources,
            beam_size=job["beam"],
            max_batch_size=batch_size,
            min_decoding_length=job["steps"] or 1,
            max_decoding_length=job["steps"] or 2 * max(map(len, sources)) + 12,
        )
        pieces.decode([result.hypotheses[0] for result in results])
        return sum(len(result.hypotheses[0]) for result in results)

    return translate


def thread_settings(engine: str) -> list[Job]:
    """CTranslate2 is fastest on a file with a batch on each core, and on one sentence otherwise."""
    cores = os.cpu_count() or 1
    splits = sorted({(cores, 1), (1, cores), (1, 1)}) if engine == "ctranslate2" else [(1, cores)]
    return [{"inter_threads": batches, "intra_threads": each} for batches, each in splits]


def transformers(job: Job) -> Translate:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(job["model"])
    model = model.to(device, getattr(torch, job["type"]))

    def translate(lines: list[str], batch_size: int) -> int:
        lines, tokens = sorted(lines, key=len), 0
        for start in range(0, len(lines), batch_size):
            batch = tokenizer(lines[start : start + batch_size], padding=True, return_tensors="pt")
            limits = {"min_new_tokens": job["steps"], "max_new_tokens": job["steps"] or 256}
            ids = model.generate(**batch.to(device), num_beams=job["beam"], **limits)
            tokenizer.batch_decode(ids, skip_special_tokens=True)
            tokens += int((ids != tokenizer.pad_token_id).sum())
        return tokens

    return translate


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text("utf-8"))
    engines = {engine.__name__: engine for engine in (nmt_jax, ctranslate2, transformers)}
    rates = dict[int, float]()
    for threads in thread_settings(job["engine"]):
        translate = engines[job["engine"]](job | {"threads": threads})
        for batch_size, count in job["batches"]:
            lines = job["lines"][:count]
            calls = [[line] for line in lines] if batch_size == 1 else [lines]
            for _ in range(
                job["passes"]
            ):  # The first pass compiles, so the best pass is a warm one.
                start = time.perf_counter()
                tokens = sum(translate(call, batch_size) for call in calls)
                rate = tokens / (time.perf_counter() - start)
                rates[batch_size] = max(rate, rates.get(batch_size, 0))
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
