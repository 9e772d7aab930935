"""`nmt-jax serve`."""

import argparse
from collections.abc import Sequence
from typing import Any

from nmt_jax.cli.model_flags import add_search_flags, search_options
from nmt_jax.config.decode import DTYPES
from nmt_jax.config.options import Option
from nmt_jax.errors import UserError, import_optional
from nmt_jax.storage import split_paths

_SEARCH = ("beam_size", "length_penalty", "max_length", "max_source_length", "fast", "as_is")
_LANGUAGES = ("source_language", "target_language")


class _ForLastModel(argparse.Action):
    """Collects a dict for each --model, with the languages that follow it."""

    def __call__(self, _: Any, flags: Any, value: Any, flag: str | None = None) -> None:
        if self.dest in flags.models[-1]:
            if self.dest != "model":
                raise UserError(f"Put each {flag} after the --model that it is for.")
            flags.models.append({})
        flags.models[-1][self.dest] = value
        setattr(flags, self.dest, value)


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("--model", required=True, action=_ForLastModel, metavar="DIR", help="repeat it for several")
    for name in _LANGUAGES:
        add(
            f"--{name}",
            action=_ForLastModel,
            metavar="CODE[,CODE...]",
            help="of the --model before it",
        )
    add("--host", default="127.0.0.1", help="any but a loopback address needs one of the next two")
    keys = parser.add_mutually_exclusive_group()
    keys.add_argument("--api_key_file", metavar="FILE", help="with a key on each line")
    keys.add_argument("--no_api_key", action="store_true", help="anyone who reaches it may use it")
    add("--port", default=5000, metavar="N", help="default: 5000; 0 takes a free one")
    add("--dtype", choices=DTYPES, default="auto", help="auto is float32 on CPU, else bfloat16")
    add_search_flags(parser, _SEARCH)
    flags = parser.parse_args(arguments, argparse.Namespace(models=[{}]))
    port = Option(0, "", low=0, high=65_535, type=int).parse("--port", flags.port)
    options = search_options(flags, _SEARCH)

    from nmt_jax.server.guards import Guard

    guard = Guard.for_address(flags.host, flags.api_key_file, flags.no_api_key)
    for module in ("starlette", "uvicorn", "pydantic", "python_multipart", "prometheus_client"):
        import_optional(module, "serve")

    from nmt_jax.decoding.translator import Translator
    from nmt_jax.server import app, models, running

    served = [
        models.Served(
            own["model"],
            Translator.load(split_paths(own["model"]), dtype=flags.dtype),
            [list(filter(None, own.get(name, "").split(","))) for name in _LANGUAGES],
        )
        for own in flags.models
    ]
    service = app.Service(models.Models(served, options), guard)
    with running.listening(flags.host, port) as listener:
        running.serve(service, listener)
