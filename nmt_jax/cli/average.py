"""`nmt-jax average`."""

import argparse
from collections.abc import Sequence

from nmt_jax import storage
from nmt_jax.config.options import Option


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument(
        "--model",
        required=True,
        metavar="DIR[,DIR...]",
        help="work directories, for all their checkpoints, or model directories",
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="a new model directory")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--steps", default="", metavar="N[,N...]", help="only these checkpoints")
    which.add_argument("--last", default=0, metavar="N", help="only the newest N checkpoints")
    flags = parser.parse_args(arguments)
    output = storage.new_directory(flags.output)
    steps = Option((), "", low=0, type=tuple[int, ...]).parse("--steps", flags.steps)
    last = Option(0, "", low=0, type=int).parse("--last", flags.last)

    from nmt_jax.store.averaging import average_models

    average_models(storage.split_paths(flags.model), steps, last).save(output)
