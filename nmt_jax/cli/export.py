"""`nmt-jax export`."""

import argparse
import logging
from collections.abc import Sequence

from nmt_jax import storage
from nmt_jax.errors import UserError

log = logging.getLogger(__name__)


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="DIR", help="a work directory or a model directory")
    add("--step", type=int, metavar="N", help="use this checkpoint, not the best model")
    add("--to", required=True, choices=("ctranslate2", "huggingface"), help="the runtime")
    add("--output", required=True, metavar="DIR", help="a new folder")
    add(
        "--quantization",
        choices=("float32", "float16", "int8"),
        default="float32",
        help="of CTranslate2's weights",
    )
    flags = parser.parse_args(arguments)
    output = storage.new_directory(flags.output)
    if flags.to != "ctranslate2" and flags.quantization != "float32":
        raise UserError("--quantization is for --to=ctranslate2.")
    if flags.to == "ctranslate2" and not storage.is_local(output):
        raise UserError("CTranslate2 writes only to a local folder.")

    from nmt_jax.interop.ctranslate2 import export_ctranslate2
    from nmt_jax.interop.huggingface.exporting import export_huggingface
    from nmt_jax.store.loading import load_model

    model = load_model(flags.model, flags.step)
    if flags.to == "ctranslate2":
        export_ctranslate2(model, output, flags.quantization)
    else:
        export_huggingface(model, output)
    log.info("Exported %s to %s.", flags.model, output)
