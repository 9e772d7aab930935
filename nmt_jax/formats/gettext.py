"""Gettext PO files."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any

from babel.core import UnknownLocaleError
from babel.messages.plurals import get_plural

from nmt_jax.errors import UserError, import_optional
from nmt_jax.formats.columns import Sought, choose, no_choice
from nmt_jax.storage import PathLike
from nmt_jax.text.language_codes import is_known, language_of
from nmt_jax.text.lines import read_lines
from nmt_jax.text.placeholders import SYNTAX

_LINES_PARSED_AT_ONCE = 10_000


def _parsed(text: str, lines_before: int = 0) -> Any:
    polib = import_optional("polib", "documents")
    try:
        # With a line break, the text cannot be taken for a path.
        return polib.pofile(text + "\n", encoding="utf-8", wrapwidth=0)
    except OSError as error:
        fault = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) + lines_before), str(error))
        raise UserError(f"{fault}.") from None


def read_translated(path: PathLike, sought: Sought) -> Iterator[tuple[str, str]]:
    """As a corpus: the entries that are translated, and not fuzzy."""
    lines, done, is_reversed = read_lines(path), 0, False
    while block := list(itertools.islice(lines, _LINES_PARSED_AT_ONCE)):
        block += itertools.takewhile(str.strip, lines)  # To the end of an entry.
        try:
            catalogue = _parsed("\n".join(block), done)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        if not done:
            is_reversed = _is_reversed(catalogue.metadata.get("Language", ""), sought, path)
        done += len(block) + 1
        for entry in catalogue.translated_entries():
            forms = [form for _, form in sorted(entry.msgstr_plural.items())] or [entry.msgstr]
            sources = filter(None, [entry.msgid, entry.msgid_plural])
            for source, target in zip(sources, forms, strict=False):
                yield (target, source) if is_reversed else (source, target)


def _is_reversed(language: str, sought: Sought, path: PathLike) -> bool:
    """Whether its translations are the sources. `language` is theirs, if the header has it."""
    titles = ["msgid", "msgstr"]
    if is_known(language) and not sought.columns:
        titles = ["the original", language]
    if not (columns := choose(titles, sought)):
        raise no_choice(path, titles, sought)
    return columns[0] > columns[1]


class Catalogue:
    """As a document: entries with no translation get one, marked fuzzy."""

    def __init__(self, text: str) -> None:
        self._file = _parsed(text)
        self._entries = [x for x in self._file if not x.obsolete and not _is_translated(x)]
        self.texts = [text for x in self._entries for text in (x.msgid, x.msgid_plural) if text]

    def translated(self, translations: list[str], language: str) -> str:
        header, remaining = self._file.metadata, iter(translations)
        header["Content-Type"] = "text/plain; charset=UTF-8"
        if language and not header.get("Language"):
            header["Language"] = language_of(language)
        for entry in self._entries:
            singular, plural = (
                _fitting(next(remaining), text, entry) if text else ""
                for text in (entry.msgid, entry.msgid_plural)
            )
            if entry.msgid_plural:
                count = _plural_forms(header, len(entry.msgstr_plural))
                forms = [singular if count > 1 else plural] + [plural] * (count - 1)
                old = entry.msgstr_plural
                entry.msgstr_plural = {n: old.get(n) or form for n, form in enumerate(forms)}
            else:
                entry.msgstr = singular
            entry.fuzzy = True
        return str(self._file)


def _is_translated(entry: Any) -> bool:
    return all(entry.msgstr_plural.values() or [""]) if entry.msgid_plural else bool(entry.msgstr)


def _fitting(translation: str, source: str, entry: Any) -> str:
    """In a format string, even one with no placeholder, a stray `%` or brace is an error."""
    if any(re.fullmatch(r"(?!no-).*-format", flag) for flag in entry.flags):
        return translation.translate({ord(x): None for x in SYNTAX if x not in source})
    return translation


def _plural_forms(header: dict[str, str], in_entry: int) -> int:
    """A template's header gets its language's rule."""
    if stated := re.search(r"nplurals\s*=\s*(\d)", header.get("Plural-Forms", "")):
        return int(stated[1])
    with contextlib.suppress(KeyError, ValueError, TypeError, UnknownLocaleError):
        rule = get_plural(header["Language"] or "?")
        header["Plural-Forms"] = rule.plural_forms
        return rule.num_plurals
    return max(2, in_entry)
