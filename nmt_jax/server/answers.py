"""From a request's texts or document to its answer. This runs in the request's own thread."""

import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from nmt_jax.decoding.requests import Request
from nmt_jax.decoding.results import WARNINGS, Hypothesis
from nmt_jax.decoding.windows import windows
from nmt_jax.errors import UserError
from nmt_jax.formats.documents import KINDS, Document, parse_document
from nmt_jax.formats.glossaries import as_glossary
from nmt_jax.server import limits
from nmt_jax.server.batching import Abandoned, Batcher
from nmt_jax.server.models import Offer
from nmt_jax.server.protocol import Asked, FileRequest, Flag, TextRequest
from nmt_jax.text.lines import as_text, ending

_WINDOW_CHARACTERS = 20_000  # Of a request that are prepared at once, which bounds its memory.
_PLAIN = ".txt"

Lines = Sequence[list[Hypothesis]]


class _PlainText:
    def __init__(self, text: str) -> None:
        self.texts = text.split("\n")

    def translated(self, translations: list[str], language: str) -> str:
        return "\n".join(translations)


@dataclasses.dataclass
class Work:
    offer: Offer
    batcher: Batcher
    is_abandoned: threading.Event

    def texts(self, asked: TextRequest) -> dict[str, Any]:
        texts, is_html = [asked.q] if isinstance(asked.q, str) else asked.q, asked.format == "html"
        limits.check_size(len(texts), limits.MOST_TEXTS, "The texts in q can be")
        if is_html and asked.alignment:
            raise UserError("alignment is for the format text.")
        documents = [parse_document(x, ".html") if is_html else _PlainText(x) for x in texts]
        n_best = min(1 + (asked.alternatives or 0), self.offer.config.beam_size)
        found = self._translate(documents, asked, n_best=n_best, alignment=asked.alignment)
        wanted: dict[str, tuple[Any, Callable[[Document, Lines], Any]]] = {
            "translatedText": (True, lambda document, lines: self._joined(document, lines, 0)),
            "detectedLanguage": (
                asked.source == "auto",
                lambda *_: {"confidence": 100.0, "language": self.offer.source},
            ),
            "alternatives": (asked.alternatives, functools.partial(self._alternatives, n_best)),
            "alignment": (asked.alignment, _alignment),
            "confidence": (asked.confidence, _confidence),
            "warnings": (asked.warnings, _flags),
        }
        answer = {
            name: list(map(make, documents, found))
            for name, (is_on, make) in wanted.items()
            if is_on
        }
        return {name: x[0] for name, x in answer.items()} if isinstance(asked.q, str) else answer

    def file(self, asked: FileRequest, name: str) -> str:
        if (kind := ending(name)) not in (*KINDS, _PLAIN):
            raise UserError(f"The file's name must end in one of {', '.join([*KINDS, _PLAIN])}.")
        text = as_text(asked.file, "The file")
        try:
            document = _PlainText(text) if kind == _PLAIN else parse_document(text, kind)
        except UserError as error:
            raise UserError(f"The file cannot be read: {error}") from None
        return self._joined(document, self._translate([document], asked)[0], 0)

    def _translate(
        self, documents: Sequence[Document], asked: Asked, **options: Any
    ) -> list[Lines]:
        """The hypotheses of each text of each document."""
        translator, config = (
            self.offer.translator,
            dataclasses.replace(self.offer.config, **options),
        )
        lines = [line for document in documents for line in document.texts]
        limits.check_size(
            max(map(len, lines), default=0),
            limits.MOST_LINE_CHARACTERS,
            "The characters in a line can be",
        )
        limits.check_size(len(asked.glossary), limits.MOST_TERMS, "The terms in a glossary can be")
        glossary = as_glossary(asked.glossary or None, ("", ""))
        search = functools.partial(self.batcher.search, translator.searcher, self.is_abandoned)
        found: list[list[Hypothesis]] = []
        for window in windows(lines, len, _WINDOW_CHARACTERS):
            if self.is_abandoned.is_set():
                raise Abandoned
            requests = [Request(line, glossary=glossary) for line in window]
            for hypotheses, error in translator.answer(requests, config, searcher=search):
                if error:
                    raise UserError(f"Line {len(found) + 1}: {error}")
                found.append(hypotheses)
        remaining = iter(found)
        return [list(itertools.islice(remaining, len(document.texts))) for document in documents]

    def _joined(self, document: Document, lines: Lines, rank: int) -> str:
        texts = [hypotheses[min(rank, len(hypotheses) - 1)].text for hypotheses in lines]
        return document.translated(texts, self.offer.config.target_language)

    def _alternatives(self, n_best: int, document: Document, lines: Lines) -> list[str]:
        return list(dict.fromkeys(self._joined(document, lines, n) for n in range(n_best)))[1:]


def _starts(lines: Sequence[str]) -> list[int]:
    return [0, *itertools.accumulate(len(line) + 1 for line in lines)]


def _alignment(document: Document, lines: Lines) -> list[Any]:
    starts = _starts(document.texts), _starts([best.text for best, *_ in lines])
    return [
        ((source + a, source + b), (target + c, target + d))
        for (best, *_), source, target in zip(lines, *starts, strict=False)
        for (a, b), (c, d) in best.alignment
    ]


def _confidence(_: Document, lines: Lines) -> float:
    tokens = sum(len(ids) for best, *_ in lines for _, ids in best.pieces)
    return math.exp(sum(best.log_prob for best, *_ in lines) / max(1, tokens))


def _flags(document: Document, lines: Lines) -> list[Flag]:
    flags = []
    for (best, *_), start in zip(lines, _starts([x[0].text for x in lines]), strict=False):
        for kind in best.warnings:
            for a, b in [span for own, span in best.flagged if own == kind] or [
                (0, len(best.text))
            ]:
                flags.append(Flag(kind=kind, message=WARNINGS[kind]))
                if isinstance(document, _PlainText):
                    flags[-1]["target"] = start + a, start + b
    return flags
