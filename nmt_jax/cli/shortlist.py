"""`nmt-jax shortlist`."""

import argparse
import dataclasses
import heapq
import logging
import random
from collections.abc import Sequence

from nmt_jax import storage
from nmt_jax.config import Settings
from nmt_jax.config.decode import language_options
from nmt_jax.errors import UserError
from nmt_jax.text.lines import align, is_blank, read_lines

log = logging.getLogger(__name__)


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="DIR", help="the shortlist is stored in it")
    add(
        "--source", required=True, metavar="FILE[,FILE...]", help="text like what it will translate"
    )
    add("--target", default="", metavar="FILE[,FILE...]", help="default: the model's translations")
    add("--source_language", metavar="CODE", help="if the model has several")
    add("--target_language", metavar="CODE", help="likewise")
    flags = parser.parse_args(arguments)
    sources, targets = storage.split_paths(flags.source), storage.split_paths(flags.target)
    if targets and len(targets) != len(sources):
        raise UserError(f"--source names {len(sources)} files, and --target {len(targets)}.")

    from nmt_jax.decoding.translator import Translator
    from nmt_jax.store.loading import find_description, load_description
    from nmt_jax.text.shortlist import MOST_PAIRS, make_shortlist

    corpora = zip(*filter(None, (sources, targets)), strict=True)
    rows = (row for paths in corpora for row in align(paths, list(map(read_lines, paths))))
    usable, draw = (row for row in rows if not any(map(is_blank, row))), random.Random(0).random
    sample = heapq.nsmallest(MOST_PAIRS, usable, key=lambda _: draw())
    translator = Translator.load(flags.model)
    languages: Settings = language_options([flags.source_language, flags.target_language])
    direction = translator.direction(translator.config(**languages))
    lines = [row[0] for row in sample]
    if targets:
        ids = direction.tidy_sources(lines), direction.targets([row[1] for row in sample])
    else:
        log.info("Translating %s lines.", f"{len(lines):,}")
        found = translator.hypotheses(lines, beam_size=1, n_best=1, fast=False, **languages)
        pairs = [pair for (best,) in found for pair in best.pieces]
        ids = [source for source, _ in pairs], [target for _, target in pairs]
    if not (shortlist := make_shortlist(*ids, direction)):
        raise UserError(
            f"From these {len(lines):,} lines, any shortlist would leave out tokens that "
            "translations need. Give more text."
        )
    directory = find_description(flags.model)
    dataclasses.replace(load_description(directory), shortlist=shortlist).save_shortlist(directory)
    log.info("Stored in %s, with %s common tokens.", directory, f"{len(shortlist.common):,}")
