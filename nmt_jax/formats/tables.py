"""Tables as people save them: TSV, CSV with commas or semicolons, and Excel."""

import collections
import csv
import itertools
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nmt_jax import storage
from nmt_jax.errors import UserError, import_optional
from nmt_jax.storage import PathLike
from nmt_jax.text import language_codes
from nmt_jax.text.lines import read_lines

_SEPARATORS = "\t;,"
_ROWS_SAMPLED, _MOST_ROWS_ABOVE_A_HEADER = 200, 10
_TITLES = (
    {"source", "src", "term", "source term", "original", "原文", "源语言", "术语"},
    {"target", "tgt", "trg", "translation", "target term", "译文", "目标语言", "翻译"},
)


class Row(NamedTuple):
    number: int  # Its line in the file.
    cells: list[str]

    @property
    def filled(self) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if cell]


def read_pairs(path: PathLike, languages: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """Each row's number, source and target. One of the two may be empty."""
    rows = (row for row in _rows(path) if any(row.cells))
    sample = list(itertools.islice(rows, _ROWS_SAMPLED))
    first, columns, width = _layout(sample, languages, path)
    for number, cells in itertools.chain(sample[first:], rows):
        if any(cells[width:]):
            raise UserError(
                f"{path}, line {number} has more cells than the rows above. "
                "Put quotation marks around a cell that has the separator in it."
            )
        source, target = (cells[column] if column < len(cells) else "" for column in columns)
        yield number, source, target


def _layout(
    rows: list[Row], languages: Sequence[str], path: PathLike
) -> tuple[int, Sequence[int], int]:
    """The first row of data, the source's and the target's column, and the number of columns."""
    widest = [row.filled for row in rows if len(row.filled) > 1]
    if rows and not widest:
        raise UserError(
            f"{path} has one column. Separate the two by a tab, a comma or a semicolon."
        )
    for index, row in enumerate(rows[:_MOST_ROWS_ABOVE_A_HEADER]):
        if columns := _named_columns(row, languages):
            return index + 1, columns, len(row.cells)
    usual = collections.Counter(map(tuple, widest)).most_common(1)[0][0] if widest else (0, 1)
    first = next((index for index, row in enumerate(rows) if len(row.filled) > 1), 0)
    if len(usual) > 2:
        raise UserError(
            f"{path} has the columns {', '.join(filter(None, rows[first].cells))}. Keep two, or "
            "title two of them `source` and `target`, or with the languages' codes."
        )
    is_header = rows and all(language_codes.is_known(x) for x in rows[first].cells if x)
    return first + bool(is_header), usual, usual[-1] + 1


def _named_columns(row: Row, languages: Sequence[str]) -> list[int] | None:
    columns = []
    for titles, language in zip(_TITLES, languages, strict=True):
        codes = [cell for cell in row.cells if language and language_codes.is_known(cell)]
        named = language_codes.matches(language, codes) if codes else []
        named += [cell for cell in row.cells if cell.lower() in titles]
        columns += [row.cells.index(cell) for cell in named[:1]]
    return columns if len(set(columns)) == 2 else None


def _rows(path: PathLike) -> Iterator[Row]:
    is_excel = str(path).lower().endswith(".xlsx")
    for number, cells in _sheet(path) if is_excel else _delimited(path):
        yield Row(number, [cell.strip() for cell in cells])


def _sheet(path: PathLike) -> Iterator[tuple[int, list[str]]]:
    openpyxl = import_optional("openpyxl", "documents")
    with storage.as_path(path).open("rb") as file:
        try:
            sheet = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets[0]
        except (zipfile.BadZipFile, KeyError):
            raise UserError(f"{path} is not an Excel workbook, or is damaged.") from None
        for number, cells in enumerate(sheet.values, 1):
            yield number, ["" if cell is None else str(cell) for cell in cells]


def _delimited(path: PathLike) -> Iterator[tuple[int, list[str]]]:
    lines = read_lines(path)
    sample = list(itertools.islice(lines, _ROWS_SAMPLED))

    def rows_parted(separator: str) -> int:
        return sum(len(cells) > 1 for cells in csv.reader(sample, delimiter=separator))

    if sample and sample[0].lower().startswith("sep="):  # Excel's own hint.
        sample[0] = ""
    try:
        # Commas are common inside cells, so they must part more rows than the others.
        separator = max(_SEPARATORS, key=lambda x: rows_parted(x) * (1 if x == "," else 1.5))
        yield from _parted(itertools.chain(sample, lines), separator, path)
    except csv.Error as error:
        raise UserError(f"{path} is not a table: {error}.") from None


def _parted(
    lines: Iterable[str], separator: str, path: PathLike
) -> Iterator[tuple[int, list[str]]]:
    if separator == "\t":  # An unbalanced quotation mark is then text.
        for number, line in enumerate(lines, 1):
            yield number, [_unquoted(cell.strip()) for cell in line.split("\t")]
        return
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if (
            any(cell.count("\n") > 1 or cell.endswith("\n") for cell in cells)
            and separator in cells[-1]
        ):
            raise UserError(
                f"{path}: a quotation mark before line {reader.line_num} is not closed."
            )
        yield reader.line_num, cells


def _unquoted(cell: str) -> str:
    is_quoted = (
        len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
    )
    return cell[1:-1].replace('""', '"') if is_quoted else cell
