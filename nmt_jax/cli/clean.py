"""`nmt-jax clean`."""

import argparse
import contextlib
import csv
import io
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from nmt_jax import storage
from nmt_jax.cli import streams
from nmt_jax.config import Config, Settings, flatten
from nmt_jax.config.options import parse_settings
from nmt_jax.errors import UserError
from nmt_jax.text.lines import ending

log = logging.getLogger(__name__)

_FILES = {"input": "data.train", "source": "data.train_source", "target": "data.train_target"}
_OPTIONS = ("source_language", "target_language", "columns", "max_length", "max_length_ratio")
_SEPARATORS = {".tsv": "\t", ".csv": ","}


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("--input", metavar="FILE", help="a corpus with both languages, as for data.train")
    add("--source", metavar="FILE", help="or a text file,")
    add("--target", metavar="FILE", help="and its translations")
    add("--output", required=True, metavar="FILE", help="the kept pairs: .tsv, .csv or .jsonl")
    add("--rejected", required=True, metavar="FILE", help="likewise the others, with reasons")
    add("--model", metavar="DIR[,DIR...]", help="judge and report alignment by this model's scores")
    for name in _OPTIONS:
        add(f"--{name}", metavar="X", help=f"as data.{name} in training")
    flags = parser.parse_args(arguments)
    if (bool(flags.input),) * 2 != (not flags.source, not flags.target):
        raise UserError("Give --input, or both --source and --target.")
    files = {option: (path,) for flag, option in _FILES.items() if (path := getattr(flags, flag))}
    for path in (flags.output, flags.rejected):
        if ending(path) not in (*_SEPARATORS, ".jsonl"):
            raise UserError(f"{path} must end in .tsv, .csv or .jsonl, which may be compressed.")
        streams.check_paths(path, [x for (x,) in files.values()])
    if len({os.path.realpath(storage.as_path(x)) for x in (flags.output, flags.rejected)}) == 1:
        raise UserError("--output and --rejected must be different files.")
    options = flatten({"data": {name: getattr(flags, name) for name in _OPTIONS}})
    _clean(parse_settings(Config, files | options), flags)


def _clean(settings: Settings, flags: argparse.Namespace) -> None:
    from nmt_jax.training.cleaning import Cleaner

    cleaner = Cleaner(settings, storage.split_paths(flags.model or ""))
    titles, scores = cleaner.titles, ["score"] * bool(flags.model)
    with (
        _table(flags.output, [*titles, *scores]) as keep,
        _table(flags.rejected, ["row", "reason", *titles, *scores]) as reject,
    ):
        for verdicts in cleaner:
            keep((*x.pair, x.score) for x in verdicts if not x.reason)
            reject((x.number, x.reason, *x.pair, x.score) for x in verdicts if x.reason)
    log.info("%s: %s.", cleaner.name, cleaner.tally)


@contextlib.contextmanager
def _table(path: str, titles: list[str]) -> Iterator[Callable[[Iterable[Sequence[Any]]], None]]:
    """Yields a function that writes rows. Values past the last title are left out."""

    def as_lines(rows: Iterable[Sequence[Any]]) -> Iterable[str]:
        if ending(path) == ".jsonl":
            return (
                json.dumps(dict(zip(titles, x, strict=False)), ensure_ascii=False) for x in rows
            )
        text = io.StringIO()
        writer = csv.writer(text, delimiter=_SEPARATORS[ending(path)], lineterminator="\n")
        # A tab inside a cell would part it for most readers of TSV.
        writer.writerows(
            [str(x).replace("\t", " ") if x is not None else "" for x in row[: len(titles)]]
            for row in rows
        )
        return text.getvalue().split("\n")[:-1]

    with streams.output_lines(path) as write:
        write(as_lines([titles] * (ending(path) != ".jsonl")))
        yield lambda rows: write(as_lines(rows))
