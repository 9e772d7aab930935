"""Scripts that are written without spaces between words."""

import re

HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
KANA = "\u3040-\u30ff"
SOUTHEAST_ASIAN = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai to Tibetan, Burmese, Khmer.
_FULL_WIDTH = "\u3000-\u303f\uff00-\uffef"
_UNSPACED = re.compile(f"[{HAN}{KANA}{_FULL_WIDTH}]")
_COMBINING = "\u0300-\u036f\u0900-\u0dff\u064b-\u065f\u200c\u200d"
_SPACED_LETTER = re.compile(rf"[^\W{HAN}{KANA}{SOUTHEAST_ASIAN}]")
# A run of letters and digits, or any one other character. Each Chinese character counts as a word.
WORD = re.compile(rf"(?:{_SPACED_LETTER.pattern}|[{_COMBINING}](?<![।॥]))+|\S[{_COMBINING}]*")


def share_of_letters(text: str, script: str) -> float:
    return len(re.findall(f"[{script}]", text)) / max(1, sum(map(str.isalpha, text)))


def is_unspaced(character: str) -> bool:
    return bool(_UNSPACED.match(character))


def fitting_gap(before: str, gap: str, after: str) -> str:
    """The white space between two translated sentences, given that between their sources.

    Chinese and Japanese have no space between sentences, and other scripts need one.
    """
    if gap.strip(" "):
        return gap
    end = before[-2:]
    follows_number = end[:1].isdigit() and not gap and is_unspaced(after[:1])  # As in a list.
    return "" if (_UNSPACED.search(end) and " " not in end) or follows_number else gap or " "


def is_spaced_letter(character: str) -> bool:
    """Or a digit. Two of them in a row are part of one word."""
    return bool(_SPACED_LETTER.match(character))
