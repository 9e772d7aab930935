"""The options of a training run."""

from dataclasses import dataclass

from nmt_jax.config.decode import DTYPES, MAX_TOKENS, DecodeConfig
from nmt_jax.config.model import ModelConfig
from nmt_jax.config.options import Like, option, rate
from nmt_jax.errors import UserError

BLEU_TOKENIZERS = ("auto", "none", "13a", "intl", "zh", "char", "ja-mecab", "ko-mecab")
SIZES = ("auto", "tiny", "small", "base", "big", "student", "cgru", "deep")


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    sentencepiece: str = option(Like("sentencepiece"), "A SentencePiece model for this side.")
    vocabulary: str = option("", "A word list, with or without counts, or Marian's `.yml`.")
    bpe_codes: str = option("", "subword-nmt or fastBPE codes, applied before the word list.")
    bpe_separator: str = option("@@", "Marks a piece that is not the last of its word.")
    bpe_vocabulary: str = option(Like("vocabulary"), "BPE pieces not in this list are split.")
    bpe_threshold: int = option(0, "So are those whose count there is lower than this.", low=0)
    right_to_left: bool = option(False, "Reverse this side's tokens.")
    max_length: int = option(Like("max_length"), "This side's own limit.", low=2, high=MAX_TOKENS)


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    train_source: tuple[str, ...] = option((), "Text files, plain or compressed; one a corpus.")
    train_target: tuple[str, ...] = option((), "Their translations, line by line.")
    weights: tuple[float, ...] = option(
        (), "Each corpus's share of the pairs trained on. By default, its size.", low=1e-6
    )
    valid_source: str = option("", "Validation text. By default it is split off the corpus.")
    valid_target: tuple[str, ...] = option((), "Its references. The loss uses the first.")
    source_language: str = option("", "A code such as `en`. It is stored with the model.")
    target_language: str = option("", "Likewise. They pick a multilingual model's tags.")
    dataset: str = option("", "A named corpus.", "", "multi30k/tok", "multi30k/raw")
    dir: str = option("", "A local copy of the named corpus, used instead of the download.")
    vocab_size: int = option(8000, "Of the SentencePiece model that is trained.", low=300)
    sentencepiece: str = option("", "Your own SentencePiece model, for both sides.")
    max_length: int = option(256, "Pairs with more tokens are dropped.", low=2, high=MAX_TOKENS)
    max_length_ratio: float = option(
        5.0, "So are those with one side this many times the other; 0 keeps them.", low=0
    )
    tidy_sources: bool = option(
        True, "Sources lose invisible characters and odd spaces, as they do when translating."
    )
    add_characters: bool = option(True, "With init_from: add those that its tokenizer lacks.")
    check_pairing: bool = option(True, "Refuse files that look shifted, swapped or the same.")
    source: TokenizerConfig
    target: TokenizerConfig

    @property
    def languages(self) -> tuple[str, str]:
        return self.source_language, self.target_language

    def __post_init__(self) -> None:
        corpora = len(self.train_source)
        if corpora != len(self.train_target):
            raise UserError(
                f"data.train_source names {corpora} files and data.train_target "
                f"{len(self.train_target)}. Give one of each for every corpus."
            )
        if self.weights and len(self.weights) != corpora:
            raise UserError(f"data.weights has {len(self.weights)} values for {corpora} corpora.")
        if bool(self.valid_source) != bool(self.valid_target):
            raise UserError("Give both data.valid_source and data.valid_target, or neither.")
        if self.valid_source and not (corpora or self.dataset):
            raise UserError("Validation files need data.train_source and data.train_target.")
        if self.dataset and corpora:
            raise UserError(
                f"This config trains on {self.dataset}. For your own data.train_source, "
                "use the transformer or rnn config."
            )
        if self.dir and not self.dataset:
            raise UserError("data.dir is for the multi30k config. Use data.train_source for files.")
        for name, side in (("data.source", self.source), ("data.target", self.target)):
            if side.bpe_codes and not side.vocabulary:
                raise UserError(f"{name}.bpe_codes needs {name}.vocabulary; see `nmt-jax vocab`.")
            if side.sentencepiece and side.vocabulary:
                raise UserError(f"Give {name} a sentencepiece model or a vocabulary, not both.")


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
    batch_tokens: int = option(4096, "Tokens in a batch, over all devices, with padding.", low=1)
    batch_sentences: int = option(0, "If above 0, batches have this many pairs instead.", low=0)
    update_cycle: int = option(1, "Batches in one update.", low=1)
    label_smoothing: float = rate(0.1, "Probability spread over the wrong tokens.")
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
