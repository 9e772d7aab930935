"""A glossary from a table or a dict."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from nmt_jax.errors import UserError
from nmt_jax.formats.columns import Sought
from nmt_jax.formats.tables import read_pairs
from nmt_jax.storage import PathLike
from nmt_jax.text.glossary import Glossary, clean_term


def as_glossary(given: Any, languages: Sequence[str]) -> Glossary | None:
    """`languages` choose a table's columns."""
    if given is None or isinstance(given, Glossary):
        return given
    if isinstance(given, str | os.PathLike):
        return Glossary(_read_terms(given, languages))
    if not isinstance(given, Mapping):
        raise UserError("glossary must be a path, a dict, or a list with a dict for each line.")
    return Glossary({clean_term(source): clean_term(target) for source, target in given.items()})


def _read_terms(path: PathLike, languages: Sequence[str]) -> dict[str, str]:
    terms: dict[str, str] = {}
    for number, *cells in read_pairs(path, Sought(languages)):
        try:
            if not all(cells):
                raise UserError("a cell is empty. To keep a name as it is, put it in both columns.")
            source, target = map(clean_term, cells)
            if terms.setdefault(source, target) != target:
                raise UserError(f"{source} is {target} here, and {terms[source]} above. Keep one.")
        except UserError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
    if not terms:
        raise UserError(f"{path} has no terms.")
    return terms
