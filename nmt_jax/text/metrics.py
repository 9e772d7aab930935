"""BLEU and chrF, by sacreBLEU."""

import logging
import unicodedata
from collections.abc import Sequence
from typing import Any

import sacrebleu

from nmt_jax.errors import UserError
from nmt_jax.text import scripts
from nmt_jax.text.lines import is_blank
from nmt_jax.text.subwords import SPACE_MARK

log = logging.getLogger(__name__)


def fitting_tokenizer(references: Sequence[str]) -> str:
    text = "".join(references[:: 1 + len(references) // 2000])
    # Japanese is scored by characters, as MeCab's scores depend on an extra dictionary.
    if scripts.share_of_letters(text, scripts.KANA + scripts.SOUTHEAST_ASIAN) > 0.1:
        return "char"
    return "zh" if scripts.share_of_letters(text, scripts.HAN) > 0.2 else "13a"


def _warn_of_unlike_forms(references: Sequence[Sequence[str]]) -> None:
    """References are scored as they are, so say what would make the score mislead."""
    lines = [line for reference in references for line in reference]
    if other_form := sum(not unicodedata.is_normalized("NFC", line) for line in lines):
        log.warning(
            "%d reference lines are not in Unicode's NFC form, as translations are, so words that "
            "look the same will not match. Convert them, as with `uconv -x nfc`, for a true score.",
            other_form,
        )
    if sum("@@ " in line or SPACE_MARK in line for line in lines) > len(lines) / 10:
        log.warning(
            "The references are cut into subword pieces (@@ or \u2581), so this score does not "
            "compare with one on words. Give references with the pieces joined."
        )


class References:
    """One or more reference translations of a text."""

    def __init__(self, references: Sequence[Sequence[str]], tokenizer: str = "auto") -> None:
        if not references[0]:
            raise UserError("The references are empty, so there is nothing to score.")
        if tokenizer == "auto":
            tokenizer = fitting_tokenizer(references[0])
        _warn_of_unlike_forms(references)
        # A blank reference beside others is a missing one. Its length would excuse short output.
        rows = [
            [None if is_blank(x) and not all(map(is_blank, row)) else x for x in row]
            for row in zip(*references, strict=True)
        ]
        self._references: Any = list(zip(*rows, strict=True))
        self.tokenizer = tokenizer
        logging.getLogger("sacrebleu").setLevel(logging.ERROR)
        try:
            self._bleu = sacrebleu.BLEU(tokenize=tokenizer, force=True, references=self._references)
        except RuntimeError as error:  # The MeCab tokenizers say what to install.
            raise UserError(" ".join(str(error).split())) from None

    def bleu(self, translations: Sequence[str]) -> float:
        return self._bleu.corpus_score(translations, None).score

    def report(self, translations: Sequence[str]) -> list[str]:
        """BLEU and chrF, each with its signature."""
        return [
            metric.corpus_score(translations, None).format(signature=str(metric.get_signature()))
            for metric in (self._bleu, sacrebleu.CHRF(references=self._references))
        ]
