"""Times one engine, warm, from text to text. It runs in that engine's own environment.

    python benchmarks/engines.py JOB.json

It finds the best of each case's batch sizes and of the engine's thread settings, and prints `{}`.
Then, for each case named on its input, it prints target tokens a second and the translations.
A batch of one is sent a sentence at a time.
"""

import functools
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Job = dict[str, Any]
# From lines and a batch size to their translations, and the number of tokens in them.
Translate = Callable[[list[str], int], tuple[list[str], int]]


def nmt_jax(job: Job) -> Translate:
    from nmt_jax import Translator

    translator = Translator.load(job["model"])
    options = {"beam_size": job["beam"], "as_is": True, "fast": job["type"] == "fast"}
    options |= {"target_language": "de"} if job["prompt"] else {}
    options |= dict.fromkeys(("min_length", "max_length"), job["steps"]) if job["steps"] else {}

    def translate(lines: list[str], batch_size: int) -> tuple[list[str], int]:
        found = [best for (best,) in translator.hypotheses(lines, batch_size=batch_size, **options)]
        eos = translator.tokenizers.target.special.eos
        tokens = sum(len(ids) - ids.count(eos) for best in found for _, ids in best.pieces)
        return [best.text for best in found], tokens

    return translate


def ctranslate2(job: Job) -> Translate:
    import ctranslate2
    import sentencepiece

    (file,) = [*Path(job["model"]).glob("source.model"), *Path(job["model"]).glob("*/spiece.model")]
    pieces, end = (
        sentencepiece.SentencePieceProcessor(str(file)),
        ["</s>"] * (file.stem == "spiece"),
    )
    kind, _, vocabulary_map = job["type"].partition(" ")
    translator = ctranslate2.Translator(job["model"], "auto", compute_type=kind, **job["threads"])

    def translate(lines: list[str], batch_size: int) -> tuple[list[str], int]:
        sources = [x + end for x in pieces.encode([job["prompt"] + x for x in lines], out_type=str)]
        results = translator.translate_batch(
            sources,
            beam_size=job["beam"],
            max_batch_size=batch_size,
            min_decoding_length=job["steps"] or 1,
            max_decoding_length=job["steps"] or 2 * max(map(len, sources)) + 12,
            use_vmap=bool(vocabulary_map),
        )
        found = [result.hypotheses[0] for result in results]
        return list(map(pieces.decode_pieces, found)), sum(map(len, found))

    return translate


def transformers(job: Job) -> Translate:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(job["model"])
    model = model.to(device, getattr(torch, job["type"]))

    def translate(lines: list[str], batch_size: int) -> tuple[list[str], int]:
        lines, texts, tokens = sorted((job["prompt"] + x for x in lines), key=len), [], 0
        for start in range(0, len(lines), batch_size):
            batch = tokenizer(lines[start : start + batch_size], padding=True, return_tensors="pt")
            limits = {"min_new_tokens": job["steps"], "max_new_tokens": job["steps"] or 256}
            ids = model.generate(**batch.to(device), num_beams=job["beam"], **limits)
            texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
            tokens += int((ids != tokenizer.pad_token_id).sum())
        return texts, tokens

    return translate


def thread_settings(job: Job, batch_size: int) -> list[tuple[int, int]]:
    """Batches side by side, and threads for each. Only CTranslate2 has the choice."""
    cores = os.cpu_count() or 1
    if job["engine"] != "ctranslate2":
        return [(1, cores)]
    side_by_side = cores if job["on_cpu"] else 2
    return sorted({(1, cores), (1 if batch_size == 1 else side_by_side, 1)})


def _best(choices: list[Any], rate: Callable[[Any], float]) -> Any:
    return max(choices, key=rate) if len(choices) > 1 else choices[0]


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text("utf-8"))
    engine = {x.__name__: x for x in (nmt_jax, ctranslate2, transformers)}[job["engine"]]

    @functools.cache
    def loaded(batches: int, each: int) -> Translate:
        return engine(job | {"threads": {"inter_threads": batches, "intra_threads": each}})

    def calls(count: int, size: int) -> list[list[str]]:
        return [[line] for line in job["lines"][:count]] if size == 1 else [job["lines"][:count]]

    def measure(count: int, size: int, threads: tuple[int, int]) -> tuple[float, list[str]]:
        translate = loaded(*threads)
        if engine is not nmt_jax:
            translate(job["lines"][:1], size)
        start = time.perf_counter()
        results = [translate(lines, size) for lines in calls(count, size)]
        rate = sum(tokens for _, tokens in results) / (time.perf_counter() - start)
        return rate, [text for texts, _ in results for text in texts]

    if engine is nmt_jax:  # Everything is compiled first, side by side.
        everything = [(x, size) for _, count, (size,) in job["cases"] for x in calls(count, size)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(loaded(*thread_settings(job, 1)[0]), *zip(*everything, strict=True)))

    def best_settings(count: int, sizes: list[int]) -> tuple[int, int, Any]:
        """The best threads are found at the first size, and then the best size with those."""
        rate = functools.cache(lambda size, threads: measure(count, size, threads)[0])
        threads = _best(thread_settings(job, sizes[0]), lambda x: rate(sizes[0], x))
        return count, _best(sizes, lambda x: rate(x, threads)), threads

    settings = {name: best_settings(count, sizes) for name, count, sizes in job["cases"]}
    print("{}", flush=True)
    for name in sys.stdin:
        rate, texts = measure(*settings[name.strip()])
        print(json.dumps({"rate": rate, "texts": texts}), flush=True)


if __name__ == "__main__":
    main()
