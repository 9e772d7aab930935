"""Corpora whose rows name their own fields: JSON lines, Parquet and TMX."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nmt_jax import storage
from nmt_jax.errors import UserError, import_optional
from nmt_jax.formats.columns import Sought, choose, no_choice
from nmt_jax.storage import PathLike
from nmt_jax.text import language_codes
from nmt_jax.text.lines import is_blank, open_unpacked, read_lines

Pairs = Iterator[tuple[str, str]]

_NESTED = "translation"  # Hugging Face's field, which has one for each language.
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_NATIVE_CODE = {"bpt", "ept", "it", "ph", "ut"}  # TMX's elements for a document's own formatting.


def _pairs(records: Iterable[Mapping[str, Any]], sought: Sought, path: PathLike) -> Pairs:
    """A record that lacks a side is blank, since a memory need not have every language of each."""
    seen: dict[str, None] = {}
    is_found = False

    @functools.lru_cache(4096)
    def fields(names: tuple[str, ...]) -> list[str] | None:
        nonlocal sought, is_found
        seen.update(dict.fromkeys(names))
        if columns := choose(names, sought):
            chosen, is_found = [names[column] for column in columns], True
            sought = sought if sought.columns else _as_chosen(sought, chosen)
            return chosen
        if len(names) > 2 and not (is_found or sought.columns or all(sought.languages)):
            raise no_choice(path, names, sought)
        return None

    for record in records:
        names = fields(tuple(record))
        yield (_text(record[names[0]], path), _text(record[names[1]], path)) if names else ("", "")
    if seen and not is_found:
        raise no_choice(path, list(seen), sought)


def _as_chosen(sought: Sought, chosen: list[str]) -> Sought:
    """Later records must have the same sides, in whatever order."""
    if all(map(language_codes.is_known, chosen)):
        return Sought([typed or name for typed, name in zip(sought.languages, chosen, strict=True)])
    return Sought(columns=chosen)


def _text(value: Any, path: PathLike) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{path} has {str(value)[:60]} where there should be a text.")
    return "" if value is None else str(value)


def read_json_lines(path: PathLike, sought: Sought) -> Pairs:
    def records() -> Iterator[Mapping[str, Any]]:
        for number, line in enumerate(read_lines(path), 1):
            try:
                if not is_blank(line):
                    record = json.loads(line)
                    nested = record.get(_NESTED)
                    if "\\ud" in line or "\\uD" in line:  # Half of a surrogate pair is no text.
                        json.dumps(record, ensure_ascii=False).encode()
                    yield nested if isinstance(nested, dict) else record
            except (ValueError, AttributeError, RecursionError):
                raise UserError(
                    f"{path}, line {number} is not a JSON object of texts. Put one on each line, "
                    'such as {"en": "Hello", "de": "Hallo"}.'
                ) from None

    return _pairs(records(), sought, path)


def read_parquet(path: PathLike, sought: Sought) -> Pairs:
    arrow, parquet = (import_optional(x, "documents") for x in ("pyarrow", "pyarrow.parquet"))
    with storage.as_path(path).open("rb") as file:
        try:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            schema, prefix = table.schema_arrow, ""
            if _NESTED in schema.names and arrow.types.is_struct(schema.field(_NESTED).type):
                schema, prefix = schema.field(_NESTED).type, _NESTED + "."
            if not (columns := choose(schema.names, sought)):
                raise no_choice(path, schema.names, sought)
            names = [prefix + schema.names[column] for column in columns]
            for batch in table.iter_batches(4096, columns=names, use_threads=False):
                flat = arrow.table(batch).flatten()
                sides = ([_text(x, path) for x in flat[name].to_pylist()] for name in names)
                yield from zip(*sides, strict=True)
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            raise UserError(f"{path} is not a Parquet file, or is damaged: {error}") from None


def read_tmx(path: PathLike, sought: Sought) -> Pairs:
    etree = import_optional("lxml.etree", "documents")

    def records() -> Iterator[Mapping[str, str]]:
        with open_unpacked(path) as file:
            safe = {"resolve_entities": "internal", "load_dtd": False, "no_network": True}
            first = None
            try:
                for _, unit in etree.iterparse(file, tag="{*}tu", **safe):
                    if first is None:
                        header = unit.getroottree().find("{*}header")
                        first = "" if header is None else header.get("srclang", "").lower()
                    yield _segments(unit, first)
                    unit.clear()
                    while unit.getprevious() is not None:
                        del unit.getparent()[0]
            except etree.XMLSyntaxError as error:
                raise UserError(
                    f"{path} is not valid XML: {' '.join(error.msg.split())}."
                ) from None

    return _pairs(records(), sought, path)


def _segments(unit: Any, first: str) -> dict[str, str]:
    """By language, with the memory's own source first."""
    segments: dict[str, str] = {}
    for segment in unit.iter("{*}seg"):
        variant = segment.getparent()
        language = variant.get(_LANGUAGE) or variant.get("lang", "")
        text = _inner_text(segment) if len(segment) else segment.text or ""
        if segments and language.lower() == first:
            segments = {language: text} | segments
        segments.setdefault(language, text)
    return segments


def _inner_text(element: Any) -> str:
    parts = [element.text or ""]
    for child in element:
        is_text = isinstance(child.tag, str) and child.tag.rpartition("}")[2] not in _NATIVE_CODE
        parts += [_inner_text(child) if is_text else "", child.tail or ""]
    return "".join(parts)
