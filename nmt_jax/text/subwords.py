"""SentencePiece: the lossless model that is trained by default, and models that users bring."""

import array
import codecs
import collections
import dataclasses
import functools
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence

import sentencepiece

from nmt_jax.errors import UserError, suggest
from nmt_jax.text.characters import LINE_BREAK
from nmt_jax.text.scripts import is_spaced_letter
from nmt_jax.text.tokenizer import SpecialIds, Tokenizer
from nmt_jax.threads import usable_cores

LONGEST_TRAINING_TEXT = 1000  # Characters of a line that the trainer is shown.
SPACE_MARK = "\u2581"
# SentencePiece reads its own space mark as a space, so a literal one is spelt with noncharacters.
_ESCAPE = "\ufdd0"
_ESCAPES = {SPACE_MARK: _ESCAPE + "\ufdd1", _ESCAPE: _ESCAPE + _ESCAPE}
_UNESCAPES = {escaped: character for character, escaped in _ESCAPES.items()}
_LINES_A_THREAD = 32  # Fewer do not pay for starting it.
_LINES_OF_A_CORPUS, _CORES_THAT_LOOKUPS_BEAT = 2000, 4
_MOST_KEPT_WORDS, _LONGEST_KEPT_WORD = 150_000, 24
_REPLACEMENT = "\ufffd"
TAG = re.compile(r">>.*?<<")
_RESERVED_PIECES = 256 + 3  # Bytes, and the special tokens.
_LEAST_SHARE_OF_A_PLACE = 0.02  # Of the text that an average piece spells.


def split_tag(line: str) -> tuple[str, str]:
    tag = TAG.match(line.lstrip())
    return (tag[0], line.lstrip()[tag.end() :]) if tag else ("", line)


def _escape(line: str) -> str:
    line = unicodedata.normalize("NFC", line).strip()
    if SPACE_MARK in line or _ESCAPE in line:
        return re.sub("|".join(_ESCAPES), lambda match: _ESCAPES[match[0]], line)
    return line


@dataclasses.dataclass(frozen=True)
class SentencePieces(Tokenizer):
    kind = "sentencepiece"
    model: bytes = dataclasses.field(repr=False)
    lossless: bool = False  # Trained here. Any other model keeps its own rules.

    @functools.cached_property
    def processor(self) -> sentencepiece.SentencePieceProcessor:
        return sentencepiece.SentencePieceProcessor(model_proto=self.model)

    @functools.cached_property
    def pieces(self) -> list[str]:
        pieces = self.processor.id_to_piece(list(range(len(self.processor))))
        return pieces + ["</s>"] * (self.processor.eos_id() < 0)

    @functools.cached_property
    def special(self) -> SpecialIds:
        bos, eos = self.processor.bos_id(), self.processor.eos_id()
        eos = eos if eos >= 0 else len(self.processor)
        return SpecialIds(self.processor.unk_id(), bos if bos >= 0 else eos, eos)

    @functools.cached_property
    def _tags(self) -> dict[str, int]:
        """Language tags that were added to the model. No text spells them."""
        found = ((piece, id) for id, piece in enumerate(self.pieces) if TAG.fullmatch(piece))
        return {piece: id for piece, id in found if self.processor.is_control(id)}

    def split_header(self, line: str) -> tuple[str, str]:
        tag, text = split_tag(line)
        if tag in self._tags:
            return tag, text
        if self._tags and re.fullmatch(r">>\w+<<", tag):
            raise UserError(f"This model has no language tag {tag}.{suggest(tag, self._tags)}")
        return super().split_header(line)

    def _cut(self, lines: Sequence[str]) -> list[list[int]]:
        if not self._tags:
            return self._cut_text(lines)
        parts = [x if (x := split_tag(line))[0] in self._tags else ("", line) for line in lines]
        cut = zip(parts, self._cut_text([text for _, text in parts]), strict=True)
        return [[self._tags[tag], *ids] if tag else ids for (tag, _), ids in cut]

    def _cut_text(self, lines: Sequence[str]) -> list[list[int]]:
        texts = list(map(_escape, lines) if self.lossless else lines)
        if self.lossless and _is_faster_by_words(texts):  # Its pieces never span a space.
            return list(map(self._cut_words.of_line, texts))
        return self.processor.encode(
            texts, num_threads=min(usable_cores(), len(texts) // _LINES_A_THREAD + 1)
        )

    @functools.cached_property
    def _cut_words(self) -> "_CutWords":
        return _CutWords(self.processor.encode)

    def _join(self, ids: list[int]) -> str:
        text = self.processor.decode(ids)
        if _REPLACEMENT in text:
            text = self.processor.decode(self._without_stray_bytes(ids))
        if self.lossless and _ESCAPE in text:
            return re.sub("|".join(_UNESCAPES), lambda match: _UNESCAPES[match[0]], text)
        return text

    @functools.cached_property
    def byte_values(self) -> dict[int, int]:
        ids = {piece: id for id, piece in enumerate(self.pieces) if piece.startswith("<0x")}
        return {ids[name]: byte for byte in range(256) if (name := f"<0x{byte:02X}>") in ids}

    def _without_stray_bytes(self, ids: Sequence[int]) -> list[int]:
        values, kept = self.byte_values, list[int]()
        for are_bytes, group in itertools.groupby(ids, values.__contains__):
            run = list(group)
            if are_bytes:
                id_of = {values[id]: id for id in run}
                valid = bytes(values[id] for id in run).decode(errors="ignore").encode()
                run = [id_of[byte] for byte in valid]
            kept += run
        return kept

    def spells_whole_characters(self, ids: Sequence[int]) -> bool:
        if self.byte_values.keys().isdisjoint(ids):
            return True
        in_order = ids[::-1] if self.right_to_left else ids
        return len(self._without_stray_bytes(in_order)) == len(ids)

    def _spellings(self) -> list[str]:
        ascii_bytes = {f"<0x{code:02X}>": chr(code) for code in range(128)}
        return [ascii_bytes.get(piece) or piece.replace(SPACE_MARK, " ") for piece in self.pieces]

    @functools.cached_property
    def joining_ids(self) -> list[int]:
        pieces = [] if self.right_to_left else self.pieces
        return [id for id, piece in enumerate(pieces) if is_spaced_letter(piece[:1])]

    def spellings(self, ids: Sequence[int]) -> list[str]:
        """A character that is spelt in bytes goes to the last of them."""
        decode, values = codecs.getincrementaldecoder("utf-8")("ignore").decode, self.byte_values
        return [
            decode(bytes([values[id]])) if id in values else self.pieces[id].replace(SPACE_MARK, "")
            for id in ids
        ]

    def banned_ids(self) -> list[int]:
        breaks = [id for id, text in enumerate(self._spellings()) if LINE_BREAK.search(text)]
        return sorted(self._control_ids - {-1, self.special.eos}) + breaks

    @functools.cached_property
    def _control_ids(self) -> set[int]:
        return {self.special.unk, self.special.bos, self.processor.pad_id(), *self._tags.values()}

    def blank_ids(self) -> list[int]:
        return [id for id, text in enumerate(self._spellings()) if text.isspace()]


class _CutWords(dict[str, bytes]):
    """The ids of words. It keeps the first that it meets, and so nearly all the common ones."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> bytes:
        ids = array.array("i", self._encode(word)).tobytes()  # A list would miss the CPU's cache.
        if len(self) < _MOST_KEPT_WORDS and len(word) <= _LONGEST_KEPT_WORD:
            self[word] = ids
        return ids

    def of_line(self, line: str) -> list[int]:
        return array.array("i", b"".join(map(self.__getitem__, line.split(" ")))).tolist()


def _is_faster_by_words(texts: Sequence[str]) -> bool:
    """Looking words up takes one core, where SentencePiece would use them all."""
    if len(texts) < _LINES_OF_A_CORPUS or usable_cores() > _CORES_THAT_LOOKUPS_BEAT:
        return False
    some = "".join(texts[:100])
    return len(some) < some.count(" ") * _LONGEST_KEPT_WORD / 2


def read_sentencepieces(model: bytes, name: str) -> SentencePieces:
    tokenizer = SentencePieces(model)
    try:
        if model and tokenizer.size:
            return tokenizer
    except RuntimeError:
        pass
    raise UserError(f"{name} is not a SentencePiece model.")


def train_sentencepieces(
    lines: Sequence[str], vocab_size: int, is_thrifty: bool = False
) -> SentencePieces:
    """Learns BPE pieces. The vocabulary shrinks if the text cannot fill it.

    A thrifty one has no place for a character that is far rarer than its pieces.
    """
    # Pieces never span a space, so the words' counts are all that the trainer needs.
    words = collections.Counter[str]()
    for line in lines:
        words.update(_escape(line).replace("\t", " ").split(" "))
    rare = _rare_characters(words, vocab_size, is_thrifty)
    counted = ((word.translate(rare).strip(" "), count) for word, count in words.items())
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{word}\t{count}" for word, count in counted if word),
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        byte_fallback=True,
        character_coverage=1.0,
        max_sentence_length=4 * LONGEST_TRAINING_TEXT,
        num_threads=usable_cores(),
        minloglevel=2,
    )
    return SentencePieces(model.getvalue(), lossless=True)


def _rare_characters(
    words: collections.Counter[str], vocab_size: int, is_thrifty: bool
) -> dict[int, str]:
    """A table that blanks them, to leave room for merges. They are then spelt in bytes."""
    room, counts = (vocab_size - _RESERVED_PIECES) * 3 // 4, collections.Counter[str]()
    for word, count in words.items():
        for character in word:
            counts[character] += count
    fewest = is_thrifty * _LEAST_SHARE_OF_A_PLACE * counts.total() / vocab_size
    ranked = enumerate(counts.most_common())
    return {ord(x): " " for rank, (x, count) in ranked if rank >= room or count < fewest}
