"""The cells of TSV, and of CSV with commas or semicolons."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator

from nmt_jax.errors import UserError
from nmt_jax.storage import PathLike
from nmt_jax.text.lines import read_lines

Cells = tuple[int, list[str]]  # A row's, after its line in the file.

_SEPARATORS = "\t;,"
_LINES_SAMPLED, _MOST_LINES_IN_A_CELL = 2000, 50
_QUOTED = re.compile(r'\s*"((?:[^"]|"")*+)"\s*')
_SPEECH = re.compile(r'"[^",]*[.!?。！？…]"')  # No spreadsheet would have needed to quote it.
_OPEN = re.compile(r'"(?:[^"]|"")*+')


def read_delimited(path: PathLike) -> Iterator[Cells]:
    lines = read_lines(path)
    sample = list(itertools.islice(lines, _LINES_SAMPLED))
    if sample and sample[0].lower().startswith("sep="):  # Excel's own hint.
        sample[0] = ""
    separator = max(_SEPARATORS, key=lambda x: _fitness(sample, x))
    if separator == "\t":
        return _tab_separated(itertools.chain(sample, lines), sample)
    return _quoted(itertools.chain(sample, lines), separator, path)


def _fitness(sample: list[str], separator: str) -> float:
    """The most rows that it parts alike. Commas are common inside cells, and so count less."""
    try:
        rows = (
            [x.split("\t") for x in sample]
            if separator == "\t"
            else list(csv.reader(sample, delimiter=separator))
        )
    except csv.Error:
        return 0
    widths = collections.Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(widths.values(), default=0) * (1 if separator == "," else 1.5)


def _quoted(lines: Iterator[str], separator: str, path: PathLike) -> Iterator[Cells]:
    read: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            read.append(line := line + "\n")
            yield line

    reader = csv.reader(noted(), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            # A stray quotation mark swallows the lines up to the next one, or to the end.
            if len(read) > 1 or (cells and cells[-1].endswith("\n")):
                next(csv.reader(read, delimiter=separator, skipinitialspace=True, strict=True))
            read.clear()
            yield reader.line_num, cells
    except csv.Error as error:
        first = reader.line_num - len(read) + 1
        fault = "a quotation mark is not closed" if '"' in read[0] else error
        raise UserError(f"{path}, line {first}: {fault}.") from None


def _tab_separated(lines: Iterator[str], sample: list[str]) -> Iterator[Cells]:
    """Spreadsheets quote some cells, and other programs none. An unbalanced mark is text."""
    width = collections.Counter(x.count("\t") + 1 for x in sample if "\t" in x).most_common(1)
    rows = list(_joined(iter(sample), width[0][0] if width else 2))
    with_marks = [cell for _, cells in rows for cell in cells if '"' in cell]
    is_raw = sum(not _QUOTED.fullmatch(cell) for cell in with_marks) > len(with_marks) / 10
    quotes_all = len(with_marks) > 0.9 * 2 * sum(len(cells) > 1 for _, cells in rows)

    def unquoted(cell: str) -> str:
        found = _QUOTED.fullmatch(cell)
        is_speech = not quotes_all and _SPEECH.fullmatch(cell)
        if found and ("\n" in cell or not (is_raw or is_speech)):
            return found[1].replace('""', '"')
        return cell

    for number, cells in _joined(lines, width[0][0] if width else 2):
        yield number, [unquoted(cell) if '"' in cell else cell for cell in cells]


def _joined(lines: Iterator[str], width: int) -> Iterator[Cells]:
    """Lines are one row only if quotation marks join them into as many cells as the rest have."""
    ahead: collections.deque[str] = collections.deque()
    number = 0
    while (line := ahead.popleft() if ahead else next(lines, None)) is not None:
        cells, number = line.split("\t"), number + 1
        if cells[-1].startswith('"') and _OPEN.fullmatch(cells[-1]):
            ahead.extend(itertools.islice(lines, _MOST_LINES_IN_A_CELL - len(ahead)))
            row = cells
            for count, more in enumerate(ahead, 1):
                first, *others = more.split("\t")
                row = [*row[:-1], row[-1] + "\n" + first, *others]
                if len(row) > width or (others and not _QUOTED.fullmatch(row[-1 - len(others)])):
                    break
                if not _OPEN.fullmatch(row[-1]):
                    if len(row) == width and (others or _QUOTED.fullmatch(row[-1])):
                        cells, number = row, number + count
                        ahead = collections.deque(itertools.islice(ahead, count, None))
                    break
        yield number, cells
