"""Reading the word lists and byte-pair codes that other tools write."""

import json
import re
from collections.abc import Iterable

import yaml

from nmt_jax.config.data import TokenizerConfig
from nmt_jax.errors import UserError
from nmt_jax.storage import PathLike
from nmt_jax.text.bpe import END_OF_WORD, BytePairCodes
from nmt_jax.text.lines import BYTE_ORDER_MARK, ending, is_blank, open_unpacked, read_lines
from nmt_jax.text.words import Words

_FIELD = re.compile(r"[^ \t]+")
_OTHERS_SPECIAL_TOKENS = ("<s>", "</s>", "<unk>", "<pad>")


def _pack(lines: Iterable[str]) -> bytes:
    return "".join(line + "\n" for line in lines).encode()


def read_word_counts(path: PathLike) -> dict[str, int | None]:
    """A word list in file order. Its first line decides whether it has counts."""
    if ending(path) in (".yml", ".yaml", ".json"):
        return dict.fromkeys(_read_id_map(path))
    lines = [x.removesuffix(" #fairseq:overwrite") for x in read_lines(path, keep_marks=True)]
    while lines and is_blank(lines[-1]):
        lines.pop()
    if not lines:
        raise UserError(f"{path} has no words.")
    rows = list(map(_FIELD.findall, lines))
    # U+FEFF can be part of a token. At the file's start it is a mark, unless that makes no sense.
    unmarked = _FIELD.findall(lines[0].removeprefix(BYTE_ORDER_MARK))
    if len(unmarked) == len(rows[-1]) and not any(row[:1] == unmarked[:1] for row in rows[1:]):
        rows[0] = unmarked
    counted = len(rows[0]) == 2
    counts: dict[str, int | None] = {}
    for number, (line, fields) in enumerate(zip(lines, rows, strict=True), 1):
        if len(fields) != 1 + counted or (counted and not fields[1].isdecimal()):
            form = "a token and its count" if counted else "one token"
            raise UserError(f"{path}, line {number}: expected {form}, not {line!r}.")
        if fields[0] in counts:
            raise UserError(f"{path}, line {number}: {fields[0]!r} is in the list twice.")
        counts[fields[0]] = int(fields[1]) if counted else None
    if "</s>:" in counts:
        raise UserError(f"{path} is a Marian vocabulary. Give it a name that ends in .yml.")
    return counts


def _read_id_map(path: PathLike) -> list[str]:
    """Marian's and Sockeye's map from tokens to ids."""
    with open_unpacked(path) as file:
        content = file.read()
    try:
        # This loader makes only strings, so `no` and `1e3` stay tokens.
        is_json = ending(path) == ".json"
        ids = json.loads(content) if is_json else yaml.load(content, yaml.BaseLoader)
        tokens = sorted(ids, key=lambda token: int(ids[token]))
    except (yaml.YAMLError, ValueError, TypeError, IndexError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{path} is not a map from tokens to ids: {reason}") from None
    return [x for x in tokens if x not in _OTHERS_SPECIAL_TOKENS and "\n" not in x]


def read_codes(path: PathLike) -> list[str]:
    """subword-nmt's or fastBPE's codes, in the form of the first."""
    lines = list(read_lines(path, keep_marks=True))
    lines[:1] = [line.removeprefix(BYTE_ORDER_MARK) for line in lines[:1]]
    rows = list(map(_FIELD.findall, lines))
    counted = all(len(row) == 3 and row[2].isdecimal() for row in rows if row)
    lines = [" ".join(row[:2] if counted else row) for row in rows]
    try:
        BytePairCodes(lines, "", ())
    except UserError as error:
        raise UserError(f"{path}, {error}") from None
    if not any(lines):
        raise UserError(f"{path} has no BPE codes.")
    # With no header, the end of a word is a symbol of its own. fastBPE's is part of the last one.
    ends = {line.split(" ")[-1] for line in lines if line.endswith(END_OF_WORD)}
    if ends and END_OF_WORD not in ends and not lines[0].startswith("#version:"):
        return ["#version: 0.2", *lines]
    return lines


def read_words(config: TokenizerConfig) -> Words:
    tokens, separator = read_word_counts(config.vocabulary), config.bpe_separator
    if not config.bpe_codes:
        is_cut = any(token.endswith(separator) and token != separator for token in tokens)
        return Words(
            _pack(tokens),
            bpe_separator=separator if is_cut else "",
            right_to_left=config.right_to_left,
        )
    counts = read_word_counts(config.bpe_vocabulary) if config.bpe_vocabulary else {}
    if config.bpe_threshold and None in counts.values():
        raise UserError(f"A BPE threshold needs counts, and {config.bpe_vocabulary} has none.")
    known = [piece for piece, count in counts.items() if (count or 0) >= config.bpe_threshold]
    codes = _pack(read_codes(config.bpe_codes))
    return Words(_pack(tokens), codes, _pack(known), separator, right_to_left=config.right_to_left)
