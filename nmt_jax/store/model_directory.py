"""Model directories: a config, tokenizers and weights, with nothing else needed to translate."""

import dataclasses
import json
from typing import Any

import numpy as np
from etils import epath

from nmt_jax import storage
from nmt_jax.config import DecodeConfig, ModelConfig, Settings, build, flatten
from nmt_jax.config.run import BLEU_TOKENIZERS
from nmt_jax.errors import UserError
from nmt_jax.models import adapters
from nmt_jax.models.search_weights import transposed_paths
from nmt_jax.models.seq2seq import Seq2Seq, declarations
from nmt_jax.models.weights import Arrays, Params, by_path, nested
from nmt_jax.store.layout import (
    DESCRIPTION,
    FORMAT_VERSION,
    SHORTLIST,
    WEIGHTS,
    check_format_version,
)
from nmt_jax.store.weight_files import read_arrays, write_arrays
from nmt_jax.text.languages import TARGET_TAG, Languages
from nmt_jax.text.pair import Tokenizers
from nmt_jax.text.renumbered import RenumberedPieces
from nmt_jax.text.shortlist import Shortlist

_KEPT_TYPES = ("float16", "bfloat16")


@dataclasses.dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    decode: DecodeConfig
    tokenizers: Tokenizers
    params: Params = dataclasses.field(repr=False)
    bleu_tokenizer: str = "auto"
    languages: Languages = dataclasses.field(default_factory=Languages)
    licence: str = ""  # That of the published model that it comes from.
    shortlist: Shortlist | None = dataclasses.field(default=None, repr=False)

    def module(self, dtype: Any = np.float32) -> Seq2Seq:
        source, target = self.tokenizers
        return Seq2Seq(self.config, source.size, target.size, target.special.bos, dtype)

    @property
    def weights(self) -> Arrays:
        """The parameters by path, such as `decoder/last/norm/scale`."""
        return by_path(self.params)

    @property
    def architecture(self) -> Settings:
        """The options that decide what the weights compute."""
        settings = flatten(self.config, "model.")
        return {k: v for k, v in settings.items() if not k.endswith(("dropout", "initializer"))}

    @property
    def stamp(self) -> Settings:
        """Stored with weights, to tell which tokenizers and config they belong to."""
        files = {f"the {side} tokenizer": x for side, x in self.tokenizers.digests().items()}
        return json.loads(json.dumps(files | self.architecture))

    def with_weights(
        self, weights: Arrays, origin: str, stamp: Settings | None = None
    ) -> "StoredModel":
        """This model with other weights, which must be those that its description calls for."""
        if stamp:
            self.check_stamp(stamp, origin)
        else:
            self._check_shapes(weights, origin)
        weights = {
            path: x if x.dtype.name in _KEPT_TYPES else np.asarray(x, np.float32)
            for path, x in weights.items()
        }
        return dataclasses.replace(self, params=nested(weights))

    def trained_as(self, trained: Params) -> "StoredModel":
        """With the weights of a run. If this model has its own, those are their adapters."""
        params = nested(adapters.merged(self.weights, by_path(trained))) if self.params else trained
        return dataclasses.replace(self, params=params)

    def check_stamp(self, stamp: Settings, origin: str) -> None:
        for name, value in self.stamp.items():
            if (theirs := stamp.get(name, value)) != value:
                fault = f"{name} is not the one that they were made with"
                if name.startswith("model."):
                    fault = f"they were made with {name} = {theirs}, and the config has {value}"
                raise UserError(f"The weights of {origin} do not fit its other files: {fault}.")

    def _check_shapes(self, weights: Arrays, origin: str) -> None:
        fault = f"The weights of {origin} do not fit the config and vocabularies"
        if (layers := self.config.encoder.layers + self.config.decoder.layers) > len(weights):
            raise UserError(f"{fault}: there are too few for {layers} layers.")
        needed = {path: declared.shape for path, declared in declarations(self.module()).items()}
        for path in sorted(needed.keys() | weights.keys()):
            found = weights[path].shape if path in weights else None
            if found != needed.get(path):
                raise UserError(
                    f"{fault}: {path} is {found or 'missing'} there, and should be "
                    f"{needed.get(path, 'absent')}."
                )
        # One table is for one tokenizer, so one that differs is another model's.
        source, target = self.tokenizers
        trained_here = all(x.fields().get("lossless") for x in self.tokenizers)
        if trained_here and self.config.tie_embeddings and source.pieces != target.pieces:
            raise UserError(f"{fault}: the source and target tokenizer should be the same one.")

    def save_description(self, directory: epath.Path) -> None:
        self.tokenizers.save(directory)
        self.save_shortlist(directory)
        description = {
            "format_version": FORMAT_VERSION,
            "model": dataclasses.asdict(self.config),
            "decode": dataclasses.asdict(self.decode),
            "bleu_tokenizer": self.bleu_tokenizer,
            "languages": dataclasses.asdict(self.languages),
            "licence": self.licence,
        }
        storage.write_json(directory / DESCRIPTION, description)

    def save_shortlist(self, directory: epath.Path) -> None:
        if self.shortlist:
            arrays = vars(self.shortlist).copy()
            stamp = {"languages": arrays.pop("languages")} | self.tokenizers.digests()
            write_arrays(directory / SHORTLIST, arrays, stamp)
        else:
            (directory / SHORTLIST).unlink(missing_ok=True)

    def save_weights(self, path: epath.Path) -> None:
        # A search then needs no second copy of those that it reads by columns.
        write_arrays(path, self.weights, self.stamp, transposed_paths(self.weights))

    def save(self, directory: epath.Path) -> None:
        self.save_weights(directory / WEIGHTS)
        self.save_description(directory)


def load_description(directory: epath.Path) -> StoredModel:
    """Everything but the weights."""
    description = storage.read_json(directory / DESCRIPTION)
    try:
        check_format_version(description, directory)
        config = _options(ModelConfig, description["model"], directory)
        decode = _options(DecodeConfig, description["decode"], directory)
        if (bleu_tokenizer := description["bleu_tokenizer"]) not in BLEU_TOKENIZERS:
            raise UserError(
                f"{directory / DESCRIPTION}: bleu_tokenizer must be one of "
                f"{', '.join(BLEU_TOKENIZERS)}, not {bleu_tokenizer!r}."
            )
        tokenizers = Tokenizers.load(directory)
        if not all(tokenizer.size for tokenizer in tokenizers):
            raise RuntimeError("an empty tokenizer")
        languages, licence = _languages(description, tokenizers), description.get("licence", "")
        extras = bleu_tokenizer, languages, licence, _shortlist(directory / SHORTLIST, tokenizers)
        return StoredModel(config, decode, tokenizers, {}, *extras)
    except (KeyError, TypeError, AttributeError, RuntimeError, UnicodeError) as error:
        raise UserError(f"The model in {directory} is damaged: {error!r}") from None


def _shortlist(path: epath.Path, tokenizers: Tokenizers) -> Shortlist | None:
    if not path.exists():
        return None
    arrays, stamp = read_arrays(path)
    if not stamp or not tokenizers.digests().items() <= stamp.items():
        raise UserError(f"{path} was made for other tokenizers. Restore those, or delete it.")
    source, target = stamp["languages"]
    return Shortlist((source, target), **arrays)


def _languages(description: dict[str, Any], tokenizers: Tokenizers) -> Languages:
    if "languages" in description:
        return Languages(**description["languages"])
    if not isinstance(tokenizers.source, RenumberedPieces):
        return Languages()
    # A Marian import of version 1, which took lines with or without a tag.
    return dataclasses.replace(Languages.tagged_in(tokenizers.source, TARGET_TAG), optional=True)


def _options(group: Any, stored: Any, directory: epath.Path) -> Any:
    try:
        return build(group, flatten(stored))
    except UserError as error:
        raise UserError(f"{directory / DESCRIPTION}: {error}") from None


def load_directory(directory: epath.Path) -> StoredModel:
    model = load_description(directory)
    weights, stamp = read_arrays(directory / WEIGHTS)
    return model.with_weights(weights, str(directory), stamp)
