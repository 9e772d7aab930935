"""Gettext PO files. Entries with no translation get one, marked fuzzy."""

import contextlib
import re
from typing import Any

from babel.core import UnknownLocaleError
from babel.messages.plurals import get_plural

from nmt_jax.errors import UserError, import_optional
from nmt_jax.text.language_codes import language_of
from nmt_jax.text.placeholders import SYNTAX


class Catalogue:
    def __init__(self, text: str) -> None:
        polib = import_optional("polib", "documents")
        try:
            # With a line break, the text cannot be taken for a path.
            self._file = polib.pofile(text + "\n", encoding="utf-8", wrapwidth=0)
        except OSError as error:
            raise UserError(f"{error}.") from None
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
