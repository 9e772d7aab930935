"""HTML pages. Only their text changes: everything else stays as it was, character for character."""

import html.parser
import itertools
import re
from typing import Any

from nmt_jax.text import markup
from nmt_jax.text.characters import has_letters
from nmt_jax.text.edits import Edit, Edited
from nmt_jax.text.language_codes import language_of
from nmt_jax.text.marks import Kind

_WHITE_SPACE = " \t\r\n\f"
# Around each text, so that it counts as markup even if it has no tag.
_OPENING, _CLOSING = "<p>", "</p>"


class Page(html.parser.HTMLParser):
    """A text is what lies between two block tags, with its inline tags."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._page, self._spans = text, list[tuple[int, int]]()
        self._line_starts = [0, *itertools.accumulate(len(x) + 1 for x in text.split("\n"))]
        self._start, self._has_words = 0, False
        self._copied: list[str] = []  # The element that is being copied, once for each depth.
        self._is_block_copied = False
        self.feed(text)
        self.close()
        self._end_text(len(text), len(text))
        self.texts = [_OPENING + _on_one_line(text[a:b]) + _CLOSING for a, b in self._spans]

    def translated(self, translations: list[str], language: str) -> str:
        texts = (x.removeprefix(_OPENING).removesuffix(_CLOSING) for x in translations)
        page = Edited(
            self._page, (Edit(*x, text) for x, text in zip(self._spans, texts, strict=True))
        )
        if not language:
            return page.text
        declared = r"""(?i)(<html\b[^<>]*?\slang\s*=\s*["']?)[\w-]*"""
        return re.sub(declared, lambda found: found[1] + language_of(language), page.text, count=1)

    @property
    def _place(self) -> int:
        line, column = self.getpos()
        return self._line_starts[line - 1] + column

    def _end_text(self, end: int, next_start: int) -> None:
        if self._has_words:
            text = self._page[self._start : end]
            start = end - len(text.lstrip(_WHITE_SPACE))
            self._spans.append((start, start + len(text.strip(_WHITE_SPACE))))
        self._start, self._has_words = next_start, False

    def handle_starttag(self, tag: str, attrs: Any) -> None:
        whole = self.get_starttag_text() or ""
        if self._copied:
            self._copied += [tag] * (tag == self._copied[0])
            return
        kind = markup.copied_as(tag, whole) if tag not in markup.VOID else None
        if tag in markup.BLOCKS or kind == Kind.BREAK:
            self._end_text(self._place, self._place + len(whole))
        if kind:
            self._copied, self._is_block_copied = [tag], kind == Kind.BREAK

    def handle_endtag(self, tag: str) -> None:
        is_block = tag in markup.BLOCKS
        if self._copied:
            if tag == self._copied[0]:
                self._copied.pop()
            is_block = self._is_block_copied and not self._copied
        if is_block:
            self._end_text(self._place, self._page.find(">", self._place) + 1)

    def handle_data(self, data: str) -> None:
        self._has_words |= not self._copied and has_letters(data)

    def handle_decl(self, decl: str) -> None:
        self._end_text(self._place, self._page.find(">", self._place) + 1)


def _on_one_line(text: str) -> str:
    """A line break in HTML's text is only a space. Inside a tag or code it is kept."""
    ends = [0, *(end for tag in markup.find_tags(text) for end in tag[:2]), len(text)]
    parts = (text[start:end] for start, end in itertools.pairwise(ends))
    return "".join(
        x if n % 2 else re.sub(f"[{_WHITE_SPACE}]+", " ", x) for n, x in enumerate(parts)
    )
