"""Defaults that follow from the size of the corpus. A value that the user sets always wins."""

from typing import NamedTuple

from nmt_jax.config.options import Settings, build
from nmt_jax.config.run import Config
from nmt_jax.errors import UserError


class Recipe(NamedTuple):
    pairs: int  # The row applies from this many training pairs up.
    transformer: str
    rnn: str
    vocab_size: int
    batch_tokens: int
    dropout: float
    r_drop: float
    epochs: float = 0
    steps: int = 0
    target_vocab_size: int = 0  # Without it, the two sides share a vocabulary.
    sampled_vocab: int = 0
    has_relative_positions: bool = False


# fmt: off
RECIPES = (
    #         pairs  transformer rnn   vocab   batch  dropout R-Drop
    Recipe(        0, "tiny",  "tiny",  2_000,  1_024, 0.3, 1.0, epochs=50),
    Recipe(    5_000, "tiny",  "tiny",  4_000,  1_024, 0.2, 1.0, epochs=30),
    Recipe(   20_000, "tiny",  "tiny",  8_000,  2_048, 0.15, 1.0, epochs=25),
    Recipe(  100_000, "slim",  "cgru", 12_000,  4_096, 0.15, 0.0, epochs=20),
    Recipe(  200_000, "mini",  "cgru", 12_000,  4_096, 0.15, 0.0, epochs=20),
    Recipe(  300_000, "small", "cgru", 16_000, 16_384, 0.15, 0.0, epochs=10),
    Recipe(2_000_000, "base",  "cgru", 32_000, 32_768, 0.1, 0.0, steps=50_000),
)
BUILT_IN_RECIPE = Recipe(0, "tiny", "tiny", 1_000, 1_024, 0.0, 0.0, epochs=4)

TRANSFORMERS: dict[str, Settings] = {
    "tiny":  {"layers": 4, "width": 128,  "feed_forward": 256,  "heads": 4},
    "slim":  {"layers": 4, "width": 192,  "feed_forward": 512,  "heads": 4, "decoder.layers": 2},
    "mini":  {"layers": 4, "width": 256,  "feed_forward": 1024, "heads": 4},
    "small": {"layers": 6, "width": 512,  "feed_forward": 1024, "heads": 4},
    "base":  {"layers": 6, "width": 512,  "feed_forward": 2048, "heads": 8},
    "big":   {"layers": 6, "width": 1024, "feed_forward": 4096, "heads": 16},
}
# fmt: on
# An encoder reads all tokens at once, so its depth costs far less time than a decoder's.
STUDENT: Settings = {"encoder.layers": 6, "decoder.layers": 1}
_CGRU = {"layers": 1, "width": 512, "decoder.attention.size": 2048}
RNNS: dict[str, Settings] = {
    "tiny": {
        "layers": 1,
        "width": 128,
        "heads": 4,
        "dense_norm": True,
        "bridge.kind": "initial_state",
    },
    "cgru": _CGRU | {"tie_embeddings": False, "tie_softmax": False},
    "deep": _CGRU
    | {
        "cell": "layer_norm_lstm",
        "encoder.layers": 4,
        "decoder.layers": 2,
        "bridge.kind": "learned",
        "dense_norm": True,
        "tie_embeddings": False,
    },
}
# Decay is multiplied by the rate, so it would wreck an optimiser whose rate is near 1.
OPTIMIZERS: dict[str, Settings] = {
    "muon": {"optimizer.weight_decay": 0.1},
    "adam": {"optimizer.weight_decay": 0.1},
    "adadelta": {"optimizer.beta2": 0.95, "optimizer.epsilon": 1e-6},
}
FINE_TUNING: Settings = {"optimizer.name": "adam", "schedule.warmup_steps": 20}
# T5's weights differ a thousandfold in size, and adapters take the size of their matrix.
_RELATIVE: Settings = {"optimizer.relative": True, "train.average_rate": 0.0}
T5_FINE_TUNING = _RELATIVE | {"model.dropout": 0.2}
LORA = _RELATIVE | {"train.label_smoothing": 0.0}
FINE_TUNING_EPOCHS = 5
# A run this short cannot overfit much, so heavy regularisation would only slow it.
SHORT_RUN_EPOCHS = 12


def recipe_for(pairs: int) -> Recipe:
    return [recipe for recipe in RECIPES if recipe.pairs <= pairs][-1]


def complete(chosen: Settings, recipe: Recipe, inherited: Settings | None = None) -> Config:
    """Builds the config from what the user chose, with `recipe` for the rest.

    `inherited` has the settings of the model that a fine-tuning run starts from.
    """
    if inherited is None:
        defaults = _size_settings(chosen, recipe) | _training_settings(chosen, recipe)
        defaults |= _untied_where_needed(defaults | chosen)
    else:
        batch_tokens = recipe.batch_tokens if recipe.pairs >= 100_000 else 1024
        defaults = inherited | FINE_TUNING | {"train.batch_tokens": batch_tokens}
        if chosen.get("train.lora_rank"):
            defaults |= LORA
        elif inherited.get("model.norm_kind") == "rms":
            defaults |= T5_FINE_TUNING
        recipe = recipe._replace(epochs=FINE_TUNING_EPOCHS, steps=0)
    if not (chosen.get("train.max_steps") or chosen.get("train.max_epochs")):
        chosen = chosen | {"train.max_steps": recipe.steps, "train.max_epochs": recipe.epochs}
    for name in ("source_language", "target_language"):
        language = chosen.get(f"data.{name}") or defaults.get(f"decode.{name}", "")
        codes = {code.strip() for code in language.split(",")}
        is_one = len(codes) == 1 and not chosen.get("data.both_directions")
        defaults |= {f"data.{name}": language, f"decode.{name}": codes.pop() if is_one else ""}
    settings = defaults | chosen
    settings.setdefault("optimizer.learning_rate", _learning_rate(build(Config, settings)))
    config = build(Config, settings | {"size": defaults.get("size", "auto")})
    config.model.check_trainable()
    return config


def _size_settings(chosen: Settings, recipe: Recipe) -> Settings:
    recurrent = chosen.get("model.decoder.kind", "transformer") != "transformer"
    size = chosen.get("size", "auto")
    if size == "auto":
        size = recipe.rnn if recurrent else recipe.transformer
    student: dict[str, Settings] = {"student": TRANSFORMERS[recipe.transformer] | STUDENT}
    sizes = RNNS if recurrent else TRANSFORMERS | student
    if size not in sizes:
        raise UserError(f"With this decoder, size is one of {', '.join(sizes)}, not {size}.")
    settings = {"size": size}
    for name, value in sizes[size].items():
        # The user's model.layers also wins over the size's model.encoder.layers.
        if f"model.{name.rpartition('.')[2]}" not in chosen:
            settings[f"model.{name}"] = value
    for side in ("model.encoder", "model.decoder") if recipe.has_relative_positions else ():
        if chosen.get(f"{side}.kind", "transformer") == "transformer":
            settings[f"{side}.positions"] = "relative"
    # Inner sizes keep their proportion to the width.
    growth = chosen.get("model.width", sizes[size]["width"]) / sizes[size]["width"]
    for name in {"model.feed_forward", "model.decoder.attention.size"} & settings.keys():
        settings[name] = round(settings[name] * growth)
    return settings


def _untied_where_needed(settings: Settings) -> Settings:
    untied: Settings = {"model.tie_embeddings": False, "model.tie_softmax": False}
    config = build(Config, settings | untied)
    model, source, target = config.model, config.data.source, config.data.target
    joint = (source.sentencepiece, source.vocabulary) == (target.sentencepiece, target.vocabulary)
    if joint and not config.data.target_vocab_size and model.encoder.width == model.decoder.width:
        del untied["model.tie_embeddings"]
    if model.decoder.output_size == model.decoder.width:
        del untied["model.tie_softmax"]
    return untied


def _training_settings(chosen: Settings, recipe: Recipe) -> Settings:
    epochs = chosen.get("train.max_epochs", 0)
    short = 0 < epochs <= SHORT_RUN_EPOCHS
    dropout = chosen.get("model.dropout", min(recipe.dropout, 0.1) if short else recipe.dropout)
    return OPTIMIZERS.get(chosen.get("optimizer.name", "muon"), {}) | {
        "data.vocab_size": recipe.vocab_size,
        "data.target_vocab_size": recipe.target_vocab_size,
        "model.dropout": dropout,
        "train.batch_tokens": recipe.batch_tokens,
        "train.sampled_vocab": recipe.sampled_vocab,
        "train.r_drop": 0.0 if short or not dropout else recipe.r_drop,
    }


def _learning_rate(config: Config) -> float:
    """Wider layers, and post-norm ones, need smaller steps."""
    model, optimizer = config.model, config.optimizer.name
    if config.optimizer.relative:
        return 2e-2 if config.train.lora_rank else 4e-3
    if config.init_from and optimizer in ("adam", "muon", "rmsprop"):
        return 1e-4 * 512 / model.decoder.width
    narrowness = min(1.0, 128 / model.decoder.width)
    rates = {
        "muon": 1e-2 * narrowness**0.75,
        "adam": 5e-3 * narrowness**1.5,
        "rmsprop": 1e-3 * narrowness,
        "adagrad": 0.1,
        "momentum": 0.1,
    }
    rate = rates.get(optimizer, 1.0) / (10 if config.init_from else 1)
    return float(f"{rate / 4 if model.norm == 'post' else rate:.2g}")
