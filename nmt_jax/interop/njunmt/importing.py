"""Importing an NJUNMT model directory."""

import os
import re
from collections.abc import Mapping

from etils import epath

from nmt_jax.config import Config, build
from nmt_jax.errors import UserError, import_optional
from nmt_jax.interop.njunmt.model import model_settings
from nmt_jax.interop.njunmt.settings import search_settings, tokenizer_settings
from nmt_jax.interop.njunmt.weights import convert_weights
from nmt_jax.interop.njunmt.yaml_files import read_yaml
from nmt_jax.models.weights import Arrays
from nmt_jax.storage import as_path
from nmt_jax.store.model_directory import StoredModel
from nmt_jax.store.weight_files import read_arrays
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.word_files import read_words

CONFIG_FILE = "model_configs.yml"
_FIRST_SCOPE = "/input_symbol_modality/"


def import_njunmt(directory: epath.Path, moved: Mapping[str, str]) -> StoredModel:
    """`moved` has new paths for tokenizer files, by names such as `source_vocabulary`."""
    top = read_yaml([directory / CONFIG_FILE])
    data, train, params = map(top.section, ("data", "train", "model_params"))
    settings = (
        model_settings(top, params, trained=True)
        | tokenizer_settings(data, train, params, [directory, as_path("."), directory.parent])
        | search_settings(top, params, top.section("infer"))
        | {"data." + name.replace("_", ".", 1): path for name, path in moved.items()}
    )
    params.raw("label_smoothing")
    params.check_all_read()
    config = build(Config, settings)
    sides = {"source": config.data.source, "target": config.data.target}
    for name, side in sides.items():
        for file in ("vocabulary", "bpe_codes", "bpe_vocabulary")[: 3 if side.bpe_codes else 1]:
            if not (path := getattr(side, file)) or not as_path(path).exists():
                raise UserError(f"{path or 'A file'} is missing. Give its path as --{name}_{file}.")
    tokenizers = Tokenizers(*map(read_words, sides.values()))
    model = StoredModel(config.model, config.decode, tokenizers, {}, bleu_tokenizer="none")
    weights = convert_weights(_model_variables(directory), config.model)
    return model.with_weights(weights, str(directory))


def _model_variables(directory: epath.Path) -> Arrays:
    arrays = directory / "weights.npz"
    variables = read_arrays(arrays)[0] if arrays.exists() else _read_checkpoint(directory)
    # The saved problem_name is not to be trusted: the original's flags overwrite it.
    prefix = min(
        (n.split(_FIRST_SCOPE)[0] + "/" for n in variables if _FIRST_SCOPE in n), default=""
    )
    return {n.removeprefix(prefix): x for n, x in variables.items() if n.startswith(prefix)}


def _read_checkpoint(directory: epath.Path) -> Arrays:
    index = directory / "checkpoint"
    newest = index.exists() and re.search(
        r'^model_checkpoint_path: "(.*)"', index.read_text(), re.M
    )
    if not newest:
        raise UserError(f"{directory} has no weights.npz, and no `checkpoint` file that names one.")
    # An absolute path is from where the model was trained; the copy that is here comes first.
    candidates = [directory / as_path(newest[1]).name, directory / newest[1]]
    path = next((x for x in candidates if as_path(f"{x}.index").exists()), candidates[0])
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    tensorflow = import_optional("tensorflow", "tensorflow")
    try:
        reader = tensorflow.train.load_checkpoint(os.fspath(path))
        names = [n for n in reader.get_variable_to_shape_map() if "OptimizeLoss/" not in n]
        return {name: reader.get_tensor(name) for name in names}
    except (tensorflow.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        raise UserError(f"TensorFlow cannot read {path}: {str(error).splitlines()[0]}") from None
