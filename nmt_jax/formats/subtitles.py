"""SRT and WebVTT subtitles. A sentence that runs over lines or cues is translated as one."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from nmt_jax.errors import UserError, import_optional
from nmt_jax.text.scripts import fitting_gap, is_unspaced

_MOST_CUES_JOINED = 4
_TAG = r"<[^<>]*>|\{\\[^{}]*\}"
_NEW_SPEAKER = re.compile(rf"(?:{_TAG})*\s*[-–—♪]|<v[ .]")
_FINISHED = re.compile(r"""[.!?…。！？♪\])）]["'”’»」]*$""")
_UNIT = re.compile(rf"(?:{_TAG})+|&#?\w+;|\S", re.DOTALL)


class _Subtitles:
    """Each text is one speaker's lines. They are parted again in their old proportions."""

    def __init__(self, cues: Sequence[str]) -> None:
        self._cues = len(cues)
        self._groups: list[list[tuple[int, str]]] = []
        for index, cue in enumerate(cues):
            for line in filter(None, map(str.strip, cue.split("\n"))):
                if not (self._groups and _goes_on(self._groups[-1], index, line)):
                    self._groups.append([])
                self._groups[-1].append((index, line))
        self.texts = [_joined([line for _, line in group]) for group in self._groups]

    def _new_cues(self, translations: list[str]) -> list[str]:
        cues: list[list[str]] = [[] for _ in range(self._cues)]
        for group, translation in zip(self._groups, translations, strict=True):
            lines = _parted(translation, [len(line) for _, line in group])
            for (index, _), line in zip(group, lines, strict=True):
                cues[index] += [line] * bool(line)
            for index, _ in group:  # With too few words to go round, a cue shows them all.
                cues[index] = cues[index] or [translation]
        return ["\n".join(lines).replace("-->", "->") for lines in cues]


def _goes_on(group: list[tuple[int, str]], cue: int, line: str) -> bool:
    last_cue, last = group[-1]
    if _NEW_SPEAKER.match(line) or _FINISHED.search(re.sub(_TAG, "", last)):
        return False
    # A tag cannot stay open from one cue to the next.
    has_tags = any(re.search(_TAG, text) for _, text in [*group, (cue, line)])
    is_continued = line[0].islower() or last[-1] in ",，、"
    is_near = cue - group[0][0] < _MOST_CUES_JOINED
    return cue == last_cue or (is_continued and is_near and not has_tags)


def _joined(lines: list[str]) -> str:
    gaps = (fitting_gap(before, "", after) for before, after in itertools.pairwise(lines))
    return lines[0] + "".join(gap + line for gap, line in zip(gaps, lines[1:], strict=True))


def _parted(text: str, lengths: list[int]) -> list[str]:
    places = [
        unit.start()
        for last, unit in itertools.pairwise(_UNIT.finditer(text))
        if last.end() < unit.start() or (is_unspaced(last[0]) and unit[0].isalpha())
    ]
    cuts = [0]
    for length in itertools.accumulate(lengths[:-1]):
        ideal, later = len(text) * length / sum(lengths), [x for x in places if x > cuts[-1]]
        cuts.append(min(later, key=lambda place: abs(place - ideal), default=len(text)))
    return [text[start:end].strip() for start, end in itertools.pairwise([*cuts, len(text)])]


class SubRip(_Subtitles):
    def __init__(self, text: str) -> None:
        self._srt = import_optional("srt", "documents")
        try:
            self._subtitles = list(self._srt.parse(text))
        except self._srt.SRTParseError as error:
            raise UserError(
                f"this is no subtitle: {error.unmatched_content.strip()[:60]!r}."
            ) from None
        except OverflowError:
            raise UserError("a time in it is out of range.") from None
        super().__init__([subtitle.content for subtitle in self._subtitles])

    def translated(self, translations: list[str], language: str) -> str:
        for subtitle, cue in zip(self._subtitles, self._new_cues(translations), strict=True):
            subtitle.content = cue
        return self._srt.compose(self._subtitles, reindex=False)


class WebVtt(_Subtitles):
    def __init__(self, text: str) -> None:
        webvtt = import_optional("webvtt", "documents")
        try:
            self._file: Any = webvtt.from_string(text)
        except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError):
            raise UserError(
                "it must begin with WEBVTT, and have times such as 00:01.500."
            ) from None
        if lost := len(re.findall("-->", text)) - self._file.content.count("-->"):
            raise UserError(f"{lost} of its cues have no text, or times unlike 00:01.500.")
        super().__init__([caption.raw_text for caption in self._file.captions])

    def translated(self, translations: list[str], language: str) -> str:
        for caption, cue in zip(self._file.captions, self._new_cues(translations), strict=True):
            caption.lines = cue.split("\n")
        return self._file.content
