"""`nmt-jax vocab`."""

import argparse
import collections
from collections.abc import Sequence

from nmt_jax.cli import streams
from nmt_jax.errors import UserError
from nmt_jax.storage import split_paths
from nmt_jax.text.bpe import BytePairCodes
from nmt_jax.text.lines import chunks
from nmt_jax.text.word_files import read_codes


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("--input", default="-", metavar="FILE[,FILE...]", help="default: standard input")
    add("--output", default="-", metavar="FILE", help="default: standard output")
    add("--min_count", type=int, default=1, metavar="N", help="leave out rarer tokens")
    add("--max_size", type=int, metavar="N", help="keep only the most frequent")
    add("--lowercase", action="store_true", help="count the text in lower case")
    unit = parser.add_mutually_exclusive_group()
    unit.add_argument("--characters", action="store_true", help="count characters, not words")
    unit.add_argument("--bpe_codes", metavar="FILE", help="count the pieces that these codes make")
    add("--bpe_separator", default="@@", metavar="TEXT", help="marks pieces inside a word")
    flags = parser.parse_args(arguments)
    if flags.max_size is not None and flags.max_size < 1:
        raise UserError("--max_size must be at least 1.")
    paths = split_paths(flags.input)
    streams.check_paths(flags.output, [*paths, *filter(None, [flags.bpe_codes])])
    codes = flags.bpe_codes and BytePairCodes(read_codes(flags.bpe_codes), flags.bpe_separator, ())

    counts = collections.Counter[str]()
    for path in paths:
        for lines in chunks(streams.input_lines(path), 1000):
            text = " ".join(lines).lower() if flags.lowercase else " ".join(lines)
            counts.update("".join(text.split()) if flags.characters else text.split())
    if codes:
        words, counts = counts, collections.Counter()
        for word, count in words.items():
            for piece in codes.segment(word):
                counts[piece] += count
    ranked = sorted(
        ((n, token) for token, n in counts.items() if n >= flags.min_count), reverse=True
    )
    with streams.output_lines(flags.output) as write:
        write(f"{token}\t{count}" for count, token in ranked[: flags.max_size])
