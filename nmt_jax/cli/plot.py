"""`nmt-jax plot`."""

import argparse
import itertools
import json
from collections.abc import Sequence
from typing import Any

from nmt_jax import storage
from nmt_jax.cli import streams
from nmt_jax.errors import UserError
from nmt_jax.store.layout import METRICS
from nmt_jax.store.metrics import read_metrics
from nmt_jax.text.lines import open_unpacked


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="JSON lines from decode or score --attention; or work directories, for their curves",
    )
    add("--output", required=True, metavar="FILE", help="ending in .png, .svg or .pdf")
    add("--line", type=int, default=1, metavar="N", help="which sentence, from 1")
    add("--piece", type=int, default=1, metavar="N", help="of a line translated in pieces")
    add(
        "--kind",
        choices=("cross", "encoder", "decoder"),
        default="cross",
        help="target to source (the default), or a Transformer's self-attention",
    )
    add("--layer", metavar="N|mean", help="from 1; default: all")
    add("--head", metavar="N|mean", help="from 1; default: all")
    flags = parser.parse_args(arguments)
    paths = [path for given in flags.inputs for path in storage.split_paths(given)]
    streams.check_paths(flags.output, paths)

    from nmt_jax import plots

    if flags.output.rpartition(".")[2].lower() not in plots.FORMATS:
        raise UserError(f"--output must end in one of {', '.join(plots.FORMATS)}.")
    if len(paths) == 1 and not storage.as_path(paths[0]).is_dir():
        figure = plots.attention_figure(*_chosen_maps(_read_attention(paths[0], flags), flags))
    else:
        figure = plots.learning_curves({path: _read_records(path) for path in paths})
    plots.save(figure, flags.output)


def _read_records(workdir: str) -> list[dict[str, float]]:
    if not (records := read_metrics(storage.as_path(workdir) / METRICS)):
        raise UserError(f"{workdir} has no training records in {METRICS}.")
    return records


def _read_attention(path: str, flags: argparse.Namespace) -> dict[str, Any]:
    where = f"{path}, line {flags.line}"
    with open_unpacked(path) as file:
        line = next(itertools.islice(file, flags.line - 1, None), None) if flags.line > 0 else None
    if line is None:
        raise UserError(f"{path} has no line {flags.line}.")
    try:
        pieces = json.loads(line)["attention"]
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{where} has no attention. Use decode or score with --attention."
        ) from None
    if not 1 <= flags.piece <= len(pieces):
        raise UserError(f"{where} has {len(pieces)} pieces, so no piece {flags.piece}.")
    if flags.kind not in pieces[flags.piece - 1]:
        raise UserError(f"{where}: this model has no {flags.kind} attention.")
    return pieces[flags.piece - 1]


def _chosen_maps(maps: dict[str, Any], flags: argparse.Namespace) -> tuple[Any, ...]:
    import numpy as np

    weights, titles = np.array(maps[flags.kind]), []
    for axis, (name, choice) in enumerate((("layer", flags.layer), ("head", flags.head))):
        numbers = [str(n + 1) for n in range(weights.shape[axis])]
        if choice == "mean":
            weights = weights.mean(axis, keepdims=True)
        elif choice in numbers:
            weights = weights.take([numbers.index(choice)], axis)
        elif choice is not None:
            raise UserError(f"--{name} must be mean, or from 1 to {len(numbers)}.")
        titles.append([f"{name} {n}" for n in ([choice] if choice else numbers)])
    source, target = maps["source_tokens"], maps["target_tokens"]
    # The decoder reads the tokens before those that it predicts.
    keys = ["<start>", *target[:-1]] if flags.kind == "decoder" else source
    return weights, source if flags.kind == "encoder" else target, keys, *titles
