"""The models that are served, and which one a pair of languages chooses."""

import collections
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nmt_jax.config import DecodeConfig, Settings
from nmt_jax.config.decode import language_options
from nmt_jax.decoding.translator import Translator
from nmt_jax.errors import UserError
from nmt_jax.server.protocol import Language
from nmt_jax.text import language_codes
from nmt_jax.text.languages import SIDES

# LibreTranslate's older codes, which its clients still send.
_ALIASES = {"zh": "zh-Hans", "zt": "zh-Hant", "pb": "pt-BR"}


class Served(NamedTuple):
    name: str
    translator: Translator
    typed: Sequence[Sequence[str]]  # For each side, the codes to serve. With none, all are.


class Offer(NamedTuple):
    translator: Translator
    config: DecodeConfig
    source: str  # As /languages has it.
    target: str


class Models:
    def __init__(self, models: Sequence[Served], options: Settings) -> None:
        self._options = options | {"method": "beam", "n_best": 1, "alignment": False}
        # By the public codes of the source and the target: the model, and its own codes.
        self._pairs: dict[str, dict[str, tuple[Served, str, str]]] = collections.defaultdict(dict)
        self.offer = functools.lru_cache(1024)(self._offer)
        self.first_offers = [self._add(model) for model in models]

    def _add(self, model: Served) -> Offer:
        sources, targets = (_public(_codes(model, side)) for side in SIDES)
        pairs = [
            (x, y) for x in sources for y in targets if x != y or len(sources) == len(targets) == 1
        ]
        # Where two models overlap, the first one keeps the pair.
        if not (free := [(x, y) for x, y in pairs if y not in self._pairs[x]]):
            raise UserError(f"{model.name} has no pair of languages that an earlier --model lacks.")
        for source, target in free:
            self._pairs[source][target] = model, sources[source], targets[target]
        return self._offer(*free[0])

    def languages(self) -> list[Language]:
        codes = sorted({code for x, own in self._pairs.items() for code in (x, *own)})
        return [
            Language(code=x, name=_name(x), targets=sorted(self._pairs.get(x, ()))) for x in codes
        ]

    def _offer(self, source: str, target: str) -> Offer:
        sources = self._pairs if source == "auto" else _matches(source, self._pairs)
        found = [(x, y) for x in sources for y in _matches(target, self._pairs[x])]
        if not found:
            raise UserError(
                f"{source} to {target} is not supported. /languages has those that are."
            )
        if len(found) > 1:
            listed = ", ".join(f"{x} to {y}" for x, y in found[:8])
            raise UserError(f"{source} to {target} is ambiguous. Give one of these: {listed}.")
        model, *own = self._pairs[found[0][0]][found[0][1]]
        return Offer(
            model.translator,
            model.translator.config(**self._options, **language_options(own)),
            *found[0],
        )


def _matches(typed: str, codes: Collection[str]) -> list[str]:
    found = language_codes.matches(typed, codes) if typed.strip() else []
    return found if len(found) == 1 or typed not in _ALIASES else _matches(_ALIASES[typed], codes)


def _codes(model: Served, side: str) -> list[str]:
    languages, typed = model.translator.languages, model.typed[SIDES.index(side)]
    if not (codes := [languages.code(side, x) for x in typed] or list(getattr(languages, side))):
        raise UserError(
            f"{model.name} does not say its {side} language. "
            f"Put --{side}_language=CODE after its --model."
        )
    if side == "target" and len(codes) > 1 and not languages.templates_of(side):
        raise UserError(f"{model.name} has one target language, so give it one.")
    return codes


def _public(codes: list[str]) -> dict[str, str]:
    """From `de` to `deu_Latn`. A language keeps its script, or its whole code, to stay apart."""
    plain = {code: language_codes.plain(code) for code in codes}
    languages, scripts = (
        collections.Counter(x.language for x in plain.values()),
        collections.Counter(plain.values()),
    )

    def public(code: str) -> str:
        language, script = plain[code]
        if languages[language] == 1 and language_codes.matches(f"{language}-{script}", [language]):
            return language
        return (
            f"{language}-{script}"
            if script and scripts[plain[code]] == 1
            else code.replace("_", "-")
        )

    return {public(code): code for code in codes}


def _name(code: str) -> str:
    detail = code.partition("-")[2]
    detail = {"Hans": "simplified", "Hant": "traditional"}.get(detail, detail)
    return language_codes.english_name(code) + f" ({detail})" * bool(detail)
