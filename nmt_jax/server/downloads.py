"""Translated files, held in memory until their clients have had time to fetch them."""

import secrets
import time
from typing import NamedTuple

from nmt_jax.server.limits import Refusal

KEPT_SECONDS, _MOST_BYTES, _MOST_FILES = 600, 50_000_000, 1000


class Download(NamedTuple):
    name: str
    content: bytes
    made: float


class Downloads:
    def __init__(self) -> None:
        self._files: dict[str, Download] = {}  # Oldest first.

    def add(self, name: str, text: str) -> str:
        """Returns a token that cannot be guessed, and that stands in for a key."""
        token = secrets.token_urlsafe(24)
        self._files[token] = Download(name, text.encode(), time.monotonic())
        self._drop_old()
        return token

    def __getitem__(self, token: str) -> Download:
        self._drop_old()
        if token not in self._files:
            raise Refusal(404, "There is no such file, or it is no longer kept.")
        return self._files[token]

    def _drop_old(self) -> None:
        size = sum(len(file.content) for file in self._files.values())
        for token, file in list(self._files.items()):
            is_full = size > _MOST_BYTES or len(self._files) > _MOST_FILES
            if not (is_full or file.made + KEPT_SECONDS < time.monotonic()):
                break
            size -= len(self._files.pop(token).content)
