"""`nmt-jax import`."""

import argparse
import logging
import re
from collections.abc import Sequence

from nmt_jax import storage
from nmt_jax.errors import UserError
from nmt_jax.text.language_codes import nearest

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
        help="a Hugging Face name such as google-t5/t5-small, or its folder, or an NJUNMT folder",
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="a new model directory")
    group = parser.add_argument_group("NJUNMT files that have moved since training")
    for name in _MOVABLE:
        group.add_argument(f"--{name}", metavar="FILE")
    flags = parser.parse_args(arguments)
    source, output = storage.as_path(flags.source), storage.new_directory(flags.output)
    moved = {name: path for name in _MOVABLE if (path := getattr(flags, name))}

    from nmt_jax.interop.huggingface import folder
    from nmt_jax.interop.huggingface.importing import identify, import_huggingface
    from nmt_jax.interop.njunmt import importing

    if (source / importing.CONFIG_FILE).exists():
        model = importing.import_njunmt(source, moved)
    elif moved:
        raise UserError(f"--{min(moved)} is for NJUNMT, and {source} has no model_configs.yml.")
    elif (source / folder.CONFIG).exists():
        model = import_huggingface(source)
    elif not source.exists() and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", flags.source):
        model = import_huggingface(folder.download(flags.source, check=identify))
    else:
        raise UserError(
            f"{source} has neither Hugging Face's config.json nor NJUNMT's model_configs.yml."
        )
    model.save(output)
    log.info("Imported %s into %s.", flags.source, output)
    if (languages := model.languages).templates_of("target"):
        log.info("Give --target_language: it has %s.", nearest("en", languages.target))
    if "-nc" in model.licence.lower():
        log.warning("Its licence is %s, which forbids commercial use.", model.licence)
    elif model.licence:
        log.info("Its licence is %s.", model.licence)
