"""Trains from NJUNMT's own YAML files, merged in order.

    python train.py --config=configs/njunmt.py:model.yml,training.yml --workdir=runs/mine

docs/njunmt.md maps each of its options to ours.
"""

from ml_collections import ConfigDict

from nmt_jax import UserError
from nmt_jax.config.files import new_config
from nmt_jax.interop.njunmt.settings import training_settings
from nmt_jax.storage import split_paths


def get_config(files: str = "") -> ConfigDict:
    if not files:
        raise UserError("Name the YAML files, as in --config=njunmt:model.yml,training.yml.")
    return new_config(training_settings(split_paths(files)))
