"""`nmt-jax import`."""

import argparse
import logging
import re
from collections.abc import Sequence

from nmt_jax import storage
from nmt_jax.errors import UserError

log = logging.getLogger(__name__)

_MOVABLE = [
    f"{side}_{file}"
    for side in ("source", "target")
    for file in ("vocabulary", "bpe_codes", "bpe_vocabulary")
]


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="an NJUNMT or Marian folder, or a Hugging Face name like Helsinki-NLP/opus-mt-zh-en",
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="a new model directory")
    group = parser.add_argument_group("NJUNMT files that have moved since training")
    for name in _MOVABLE:
        group.add_argument(f"--{name}", metavar="FILE")
    flags = parser.parse_args(arguments)
    source, output = storage.as_path(flags.source), storage.new_directory(flags.output)
    moved = {name: path for name in _MOVABLE if (path := getattr(flags, name))}

    from nmt_jax.interop.huggingface import marian
    from nmt_jax.interop.njunmt import importing

    if (source / importing.CONFIG_FILE).exists():
        model = importing.import_njunmt(source, moved)
    elif moved:
        raise UserError(f"--{min(moved)} is for NJUNMT, and {source} has no model_configs.yml.")
    elif (source / "config.json").exists():
        model = marian.import_marian(source)
    elif not source.parent.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", flags.source):
        model = marian.import_marian(marian.download(flags.source))
    else:
        raise UserError(
            f"{source} has neither NJUNMT's model_configs.yml nor Marian's config.json."
        )
    model.save(output)
    log.info("Imported %s into %s.", flags.source, output)
