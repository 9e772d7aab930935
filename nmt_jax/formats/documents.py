"""Which files are documents, and what each kind does."""

import importlib
import os
from typing import Protocol

from nmt_jax.errors import UserError
from nmt_jax.storage import PathLike
from nmt_jax.text.lines import read_text

# The module and the class for each ending. Their libraries are imported only when they are needed.
_KINDS = {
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
    return _ending(path) in _KINDS


def _ending(path: PathLike) -> str:
    return os.path.splitext(path)[1].lower()


def read_document(path: PathLike) -> Document:
    if not is_document(path):
        raise UserError(f"{path} must end in one of {', '.join(_KINDS)}.")
    module, kind = _KINDS[_ending(path)]
    text = read_text(path, MOST_BYTES)
    try:
        return getattr(importlib.import_module(f"nmt_jax.formats.{module}"), kind)(text)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
