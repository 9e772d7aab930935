"""Glossaries, markup, placeholders, capitals and confidence: their quality and their cost."""

import itertools
import logging
import random
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import sacrebleu

from benchmarks.bench import Bench
from nmt_jax import Translator, runtime

_GERMAN: Any = {"target_language": "de"}
_TAG, _SPAN = re.compile("<[^<>]*>"), re.compile(r'<g id="(\d+)">([^<]*)</g>')
_CATALOGUES = Path("/usr/share/locale/de/LC_MESSAGES")


def _bleu(texts: Sequence[str], references: Sequence[str], **options: Any) -> float:
    return sacrebleu.BLEU(force=True, **options).corpus_score(texts, [references]).score


def _timed(
    translate: Callable[..., list[str]], *arguments: Any, **options: Any
) -> tuple[Any, float]:
    start = time.perf_counter()
    return translate(*arguments, **options), time.perf_counter() - start


def _iate(bench: Bench) -> tuple[list[str], list[str], list[dict[str, str]]]:
    rows = [line.split("\t") for line in bench.text("news/iate.414.terminology.tsv")]
    sides = (bench.text(f"news/newstest2017.{language}.gz") for language in ("en", "de"))
    sources, references = ([side[int(row[1]) - 1] for row in rows] for side in sides)
    terms = [{a: b for a, b in zip(row[2::2], row[3::2], strict=False) if a} for row in rows]
    return sources, references, terms


def _glossary(bench: Bench) -> None:
    sources, references, terms = _iate(bench)
    translator = Translator.load(bench.t5)
    for name, glossary in (("no glossary", None), ("glossary", terms)):
        texts = translator.translate(sources, glossary=glossary, **_GERMAN)
        found = [x in text for own, text in zip(terms, texts, strict=True) for x in own.values()]
        unit = f"BLEU, {sum(found)} of {len(found)} terms"
        bench.report(f"IATE lines, {name}", _bleu(texts, references), unit)


def _costs(bench: Bench) -> None:
    (sources, _, terms), tagged = _iate(bench), bench.text("markup/dev-glossary.en")[:48]
    translator = Translator.load(bench.t5)
    for row, plain, lines, glossary in (
        ("cost of terms", sources[:96], sources[:96], terms[:96]),
        ("cost of tags", [_TAG.sub("", line) for line in tagged], tagged, None),
    ):
        for _ in range(2):  # The first pass compiles.
            seconds = _timed(translator.translate, lines, glossary=glossary, **_GERMAN)[1]
        ratio = seconds / _timed(translator.translate, plain, **_GERMAN)[1]
        bench.report(row, ratio, "times as long as plain text")

    translator, captions = Translator.load(bench.multi30k_model), bench.captions
    path = bench.scratch / "terms.tsv"
    path.write_text("".join(f"term {n} x{n}\tBegriff {n}\n" for n in range(100_000)), "utf-8")
    times = [_timed(translator.translate, captions, glossary=x)[1] for x in (None, None, path)]
    bench.report("cost of a glossary of 100,000 terms", times[2] - times[1], "s")
    for tags in (200, 2000):
        marked = (re.sub(r"(?<= )(\w{4,})", r"<b>\1</b>", x, count=1) for x in captions)
        line = " ".join(itertools.islice(marked, tags // 2))
        times = [_timed(translator.translate, [line])[1] for _ in range(2)]
        bench.report(f"cost of a line with {tags:,} tags", times[1], "s")


def _has_same_tags(source: str, text: str) -> bool:
    ElementTree.fromstring(f"<line>{text}</line>")
    return sorted(_TAG.findall(source)) == sorted(_TAG.findall(text))


def _markup(bench: Bench, name: str) -> None:
    every = 6 if name == "dev-eurlex" else 1
    sources, references = (bench.text(f"markup/{name}.{x}")[::every] for x in ("en", "de"))
    plain, translator = [_TAG.sub("", line) for line in sources], Translator.load(bench.t5)
    texts = translator.translate(sources, **_GERMAN)
    kept = sum(map(_has_same_tags, sources, texts))
    bench.report(f"{name}, lines that keep their tags", kept, f"of {len(texts)}")
    for row, own in (("tagged", texts), ("untagged", translator.translate(plain, **_GERMAN))):
        bare = ([_TAG.sub("", line) for line in side] for side in (own, references))
        bench.report(f"{name}, {row}", _bleu(*bare), "BLEU")
    if name == "dev-glossary":
        exact = [
            dict(_SPAN.findall(text)).get(id) == words
            for text, reference in zip(texts, references, strict=True)
            for id, words in _SPAN.findall(reference)
            if re.search(rf"\b{re.escape(words)}\b", _TAG.sub("", text))
        ]
        bench.report(f"{name}, spans enclosed exactly", sum(exact), f"of {len(exact)}")


def _catalogues(bench: Bench) -> None:
    """Strings with printf placeholders from the system's programs, through a PO file."""
    import polib

    strings = set()
    for path in sorted(_CATALOGUES.glob("*.mo")):
        strings |= {entry.msgid for entry in polib.mofile(str(path)) if "%" in entry.msgid}
    catalogue, path = polib.POFile(), bench.scratch / "strings.po"
    catalogue.metadata["Content-Type"] = "text/plain; charset=UTF-8"
    for text in random.Random(0).sample(sorted(strings), 1000):
        catalogue.append(polib.POEntry(msgid=text, flags=["c-format"]))
    catalogue.save(str(path))
    translated = Translator.load(bench.multi30k_model).translate_document(path)
    (path := bench.scratch / "translated.po").write_text(translated, "utf-8")
    command = "msgfmt", "--check-format", "--use-fuzzy", f"--output-file={path}.mo", str(path)
    errors = subprocess.run(command, capture_output=True, text=True).stderr.count(f"{path}:")
    bench.report("gettext strings that pass msgfmt", len(catalogue) - errors, "of 1,000")


def _captions(bench: Bench) -> None:
    translator, sources = Translator.load(bench.multi30k_model), bench.captions
    references = bench.text("multi30k/tok/val.lc.norm.tok.de.gz")
    for name, recase in (("ordinary", str), ("capitals", str.upper), ("title case", str.title)):
        lines = [" ".join(x if "&" in x else recase(x) for x in line.split()) for line in sources]
        texts = [text.casefold() for text in translator.translate(lines)]
        bleu = _bleu(texts, [x.casefold() for x in references], tokenize="none")
        bench.report(f"captions, {name}", bleu, "uncased BLEU")
    found = [hypotheses[0] for hypotheses in translator.hypotheses(sources)]
    chrf = [
        sacrebleu.sentence_chrf(x.text, [y]).score for x, y in zip(found, references, strict=True)
    ]
    ranks = np.argsort(np.argsort([chrf, [x.confidence for x in found]]))
    bench.report(
        "captions, confidence and chrF", statistics.correlation(*ranks.tolist()), "rank correlation"
    )


def run(bench: Bench) -> None:
    runtime.keep_freed_memory()
    logging.getLogger("nmt_jax").setLevel(logging.ERROR)
    if bench.wants("IATE lines"):
        _glossary(bench)
    for name in ("dev-glossary", "dev-eurlex"):
        if bench.wants(name):
            _markup(bench, name)
    if bench.wants("gettext strings"):
        _catalogues(bench)
    if bench.wants("captions"):
        _captions(bench)
    if bench.wants("cost"):
        _costs(bench)
