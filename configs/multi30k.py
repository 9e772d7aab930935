"""Multi30k English-German, lower-cased and tokenised as in the papers.

    python train.py --config=configs/multi30k.py[:fast|best|rnn|student] [--config.data.dir=DIR]

fast     Transformer tiny, 8 epochs. --config.train.max_epochs=25 also brings R-Drop.
best     A wider Transformer with R-Drop, 50 epochs, meant for a GPU.
rnn      The conditional GRU with R-Drop, 18 epochs.
student  As fast, in a shape that decodes faster, for --config.teacher=DIR.

The corpus is downloaded unless data.dir names a folder with its raw/ and tok/. For cased text, add
--config.data.dataset=multi30k/raw --config.train.bleu_tokenizer=13a.
docs/results.md has times and scores.
"""

from ml_collections import ConfigDict

from nmt_jax import UserError
from nmt_jax.config import Settings
from nmt_jax.config.files import new_config

_FAST: Settings = {
    "train.max_epochs": 8,
    "train.batch_tokens": 1024,
    "optimizer.learning_rate": 6e-3,
}
RECIPES: dict[str, Settings] = {
    "fast": _FAST,
    "best": {
        "size": "mini",
        "model.dropout": 0.3,
        "data.vocab_size": 8000,
        "optimizer.learning_rate": 6e-3,
        "train.batch_tokens": 4096,
        "train.r_drop": 1.0,
        "train.max_epochs": 50,
    },
    "student": _FAST | {"size": "student"},
    "rnn": {
        "model.encoder.kind": "stacked_bidirectional",
        "model.decoder.kind": "conditional",
        "train.max_epochs": 18,
    },
}


def get_config(recipe: str = "fast") -> ConfigDict:
    if recipe not in RECIPES:
        raise UserError(f"The Multi30k recipes are {', '.join(RECIPES)}, not {recipe}.")
    config = new_config(RECIPES[recipe])
    config.data.dataset = "multi30k/tok"
    config.train.bleu_tokenizer = "none"
    return config
