"""Files that have both languages of a corpus. Their ending says what kind they are."""

from collections.abc import Callable, Iterator

from nmt_jax.formats import gettext, records, tables
from nmt_jax.formats.columns import Sought
from nmt_jax.storage import PathLike
from nmt_jax.text.lines import ending


def _read_table(path: PathLike, sought: Sought) -> records.Pairs:
    return (row[1:] for row in tables.read_pairs(path, sought, is_all=True))


_READERS: dict[str, Callable[[PathLike, Sought], records.Pairs]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), records.read_json_lines),
    ".parquet": records.read_parquet,
    ".tmx": records.read_tmx,
    ".po": gettext.read_translated,
}


def read_corpus(path: PathLike, sought: Sought) -> Iterator[tuple[str, str]]:
    """Its pairs, each side as a line of a text file would have it."""
    for source, target in _READERS.get(ending(path), _read_table)(path, sought):
        if "\n" in source or "\n" in target or "\r" in source or "\r" in target:
            source, target = _on_one_line(source), _on_one_line(target)
        yield source, target


def _on_one_line(text: str) -> str:
    return " ".join(filter(None, map(str.strip, text.replace("\r", "\n").split("\n"))))
