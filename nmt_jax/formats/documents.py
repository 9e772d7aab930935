"""Which files are documents, and what each kind does."""

import importlib
from typing import Protocol

from nmt_jax.errors import UserError
from nmt_jax.storage import PathLike
from nmt_jax.text.lines import ending, read_text

# The module and the class for each ending. Their libraries are imported only when they are needed.
KINDS = {
    **dict.fromkeys((".po", ".pot"), ("gettext", "Catalogue")),
    ".srt": ("subtitles", "SubRip"),
    ".vtt": ("subtitles", "WebVtt"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), ("pages", "Page")),
}
MOST_BYTES = 50_000_000


class Document(Protocol):
    texts: list[str]  # What there is to translate.

    def translated(self, translations: list[str], language: str) -> str:
        """The file's new text. `language` may be empty."""


def is_document(path: PathLike) -> bool:
    return ending(path) in KINDS


def read_document(path: PathLike) -> Document:
    if not is_document(path):
        raise UserError(f"{path} must end in one of {', '.join(KINDS)}.")
    text = read_text(path, MOST_BYTES)
    try:
        return parse_document(text, ending(path))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def parse_document(text: str, kind: str) -> Document:
    module, name = KINDS[kind]
    return getattr(importlib.import_module(f"nmt_jax.formats.{module}"), name)(text)
