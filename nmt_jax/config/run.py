"""The options of a training run."""

import re
from dataclasses import dataclass

from nmt_jax.config.data import DataConfig
from nmt_jax.config.decode import DTYPES, DecodeConfig
from nmt_jax.config.model import ModelConfig
from nmt_jax.config.options import option, rate
from nmt_jax.errors import UserError

BLEU_TOKENIZERS = ("auto", "none", "13a", "intl", "zh", "char", "ja-mecab", "ko-mecab")
SIZES = ("auto", "tiny", "slim", "mini", "small", "base", "big", "student", "cgru", "deep")
_DURATION = re.compile(
    r"(\d{1,9}(?:\.\d+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)"
)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: str = option(
        "muon",
        "Muon takes the layers' matrices and leaves the rest to Adam.",
        *("muon", "adam", "adadelta", "adagrad", "rmsprop", "sgd", "momentum"),
    )
    learning_rate: float = option(1e-3, "The rate at the end of the warm-up.", low=0)
    relative: bool = option(False, "Steps are in proportion to each matrix's or vector's own size.")
    beta1: float = option(0.9, "Adam's first moment, or the momentum.", low=0, high=0.9999)
    beta2: float = option(0.98, "Decay of the second moment.", low=0, high=0.999999)
    epsilon: float = option(1e-8, "Keeps adaptive optimisers from dividing by zero.", low=1e-30)
    weight_decay: float = option(0.0, "Decoupled decay of matrices and embeddings.", low=0)
    clip_norm: float = option(1.0, "Limit on the gradient's norm; 0 turns it off.", low=0)


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    kind: str = option(
        "linear",
        "After the warm-up. `linear` falls to zero; `inverse_sqrt` is the Noam schedule.",
        *("linear", "inverse_sqrt", "constant", "plateau", "exponential", "inverse_time"),
    )
    warmup_steps: int = option(100, "Updates over which the rate rises from zero.", low=0)
    decay_rate: float = option(0.5, "Of plateau, exponential and inverse-time decay.", low=0)
    decay_steps: int = option(10_000, "Updates in which it applies once.", low=1)
    staircase: bool = option(False, "Decay in jumps, every `decay_steps`.")
    patience: int = option(3, "Validations with no better loss that make a plateau.", low=1)
    start_step: int = option(0, "The schedule starts at this update.", low=0)
    start_rate: float = option(0.0, "The rate until then; 0 is the learning rate.", low=0)
    stop_step: int = option(0, "The rate stays as it is from this update; 0 is never.", low=0)
    min_rate: float = option(0.0, "The rate is never lower than this.", low=0)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    max_steps: int = option(0, "Most updates; 0 is no limit.", low=0)
    max_epochs: float = option(0.0, "Most passes over the corpus; 0 is no limit.", low=0)
    time: str = option("", "Such as `90m` or `1h30m`. The run is planned to end in that time.")
    batch_tokens: int = option(4096, "Tokens in a batch, over all devices, with padding.", low=1)
    batch_sentences: int = option(0, "If above 0, batches have this many pairs instead.", low=0)
    update_cycle: int = option(1, "Batches in one update.", low=1)
    label_smoothing: float = rate(0.1, "Probability spread over the wrong tokens.")
    sampled_vocab: int = option(
        0, "If above 0, training scores only this many pieces: a batch's own, then a sample.", low=0
    )
    r_drop: float = option(0.0, "Weight of the R-Drop loss; 0 turns it off.", low=0)
    average_rate: float = option(
        10.0, "The running average moves this/step towards the weights; 0 turns it off.", low=0
    )
    lora_rank: int = option(
        0, "With init_from: train only adapters of this rank.", low=0, high=1024
    )
    rematerialize: bool = option(False, "Saves a Transformer's memory, for a third more time.")
    dtype: str = option("auto", "Of the computation. Weights that train are float32.", *DTYPES)
    log_every: int = option(100, "Updates between training records.", low=1)
    validate_every: int = option(0, "Updates between validations; 0 suits the run.", low=0)
    checkpoint_every: int = option(1000, "Updates between checkpoints.", low=1)
    keep_latest: int = option(3, "Newest checkpoints to keep.", low=1)
    keep_best: int = option(3, "Best checkpoints to keep.", low=1)
    patience: int = option(10, "Stop after this many validations with no gain; 0 never.", low=0)
    bleu_tokenizer: str = option("auto", "sacreBLEU's tokenizer.", *BLEU_TOKENIZERS)

    @property
    def seconds(self) -> float:
        """Of `time`; 0 if there is none."""
        return sum(float(n) * _SECONDS[unit[0]] for n, unit in _DURATION.findall(self.time.lower()))

    def __post_init__(self) -> None:
        if self.time and (_DURATION.sub("", self.time.lower()).strip() or not self.seconds):
            raise UserError(f"train.time must be like 90m, 1h30m, 1.5h or 2d, not {self.time!r}.")


@dataclass(frozen=True, kw_only=True)
class Config:
    size: str = option("auto", "The model's size. `auto` follows the corpus.", *SIZES)
    seed: int = option(1, "Of the first weights, the data order and dropout.", low=0)
    init_from: str = option("", "Start from this model's weights and tokenizer.")
    teacher: tuple[str, ...] = option(
        (), "Learn from this model's translations of the sources. Several make an ensemble."
    )
    data: DataConfig
    model: ModelConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    train: TrainConfig
    decode: DecodeConfig

    def __post_init__(self) -> None:
        if self.train.lora_rank and not self.init_from:
            raise UserError("train.lora_rank adapts a trained model. Name one with init_from.")

    @property
    def longest_pair(self) -> tuple[float, float]:
        """The most source and target tokens in a pair that is trained on."""
        return (
            min(self.data.source.max_length, self.model.encoder.longest),
            min(self.data.target.max_length, self.model.decoder.longest),
        )
