"""The options that name a run's corpora and tokenizers."""

from dataclasses import dataclass

from nmt_jax.config.decode import MAX_TOKENS
from nmt_jax.config.options import Like, option
from nmt_jax.errors import UserError

_LEAST_VOCAB_SIZE = 300  # Bytes take 256.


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
    train: tuple[str, ...] = option(
        (),
        "Corpora with both languages in one file: TSV, CSV, Excel, JSON lines, Parquet, TMX, PO.",
    )
    train_source: tuple[str, ...] = option((), "Text files, plain or compressed; one a corpus.")
    train_target: tuple[str, ...] = option((), "Their translations, line by line.")
    columns: tuple[str, ...] = option(
        (), "The source's and the target's, by name or number, where the languages do not tell."
    )
    weights: tuple[float, ...] = option(
        (), "Each corpus's share of the pairs trained on. By default, its size.", low=1e-6
    )
    language_temperature: float = option(
        1.0,
        "Above 1, small directions are sampled up: a share is its size to the power 1/this.",
        low=1,
    )
    back_translated: tuple[bool, ...] = option(
        (), "For each corpus, whether a model wrote its sources. It then stays out of validation."
    )
    both_directions: bool = option(False, "Also learn to translate the targets into the sources.")
    valid: tuple[str, ...] = option((), "Validation sets, each in one file. By default, split off.")
    valid_source: tuple[str, ...] = option((), "Validation text; one file a set.")
    valid_target: tuple[str, ...] = option(
        (), "Their references. A lone set can have several, and the loss uses the first."
    )
    source_language: str = option(
        "", "A code such as `en`, or one for each corpus. It is stored with the model."
    )
    target_language: str = option("", "Likewise. They pick a table's columns and a model's tags.")
    valid_source_language: str = option(Like("source_language"), "Or one for each validation set.")
    valid_target_language: str = option(Like("target_language"), "Likewise.")
    dataset: str = option("", "A named corpus.", "", "multi30k/tok", "multi30k/raw")
    dir: str = option("", "A local copy of the named corpus, used instead of the download.")
    vocab_size: int = option(
        8000, "Of the SentencePiece model that is trained.", low=_LEAST_VOCAB_SIZE
    )
    target_vocab_size: int = option(
        0, "If given, each side gets a model of its own, and the target's has this size.", low=0
    )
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
    clean: bool = option(
        True, "Drop copies, and pairs that are misaligned or in the wrong language."
    )
    source: TokenizerConfig
    target: TokenizerConfig

    @property
    def languages(self) -> tuple[str, str]:
        return self.source_language, self.target_language

    def __post_init__(self) -> None:
        if len(self.train_source) != len(self.train_target):
            raise UserError(
                f"data.train_source names {len(self.train_source)} files and data.train_target "
                f"{len(self.train_target)}. Give one of each for every corpus, or give data.train "
                "a file that has both languages."
            )
        corpora, sets = self.train or self.train_source, len(self.valid_source)
        if bool(sets) != bool(self.valid_target):
            raise UserError("Give both data.valid_source and data.valid_target, or neither.")
        if 1 < sets != len(self.valid_target):
            raise UserError(
                f"data.valid_source names {sets} sets. Give each one data.valid_target."
            )
        if (sets or self.valid) and not (corpora or self.dataset):
            raise UserError(
                "Validation files need data.train, or data.train_source and data.train_target."
            )
        if 0 < self.target_vocab_size < _LEAST_VOCAB_SIZE:
            raise UserError(f"data.target_vocab_size must be 0, or at least {_LEAST_VOCAB_SIZE}.")
        if len(self.columns) not in (0, 2):
            raise UserError("data.columns names two: the source's, and then the target's.")
        if self.dataset and corpora:
            raise UserError(
                f"This config trains on {self.dataset}. For your own corpus, "
                "use the transformer or rnn config."
            )
        if self.dir and not self.dataset:
            raise UserError("data.dir is for the multi30k config. Use data.train_source for files.")
        for name, side in (("data.source", self.source), ("data.target", self.target)):
            if side.bpe_codes and not side.vocabulary:
                raise UserError(f"{name}.bpe_codes needs {name}.vocabulary; see `nmt-jax vocab`.")
            if side.sentencepiece and side.vocabulary:
                raise UserError(f"Give {name} a sentencepiece model or a vocabulary, not both.")
