"""Tables as people save them, with titles, empty rows, and a header or none."""

import collections
import itertools
import zipfile
from collections.abc import Iterator
from typing import Any

from nmt_jax import storage
from nmt_jax.errors import UserError, import_optional
from nmt_jax.formats.columns import Sought, choose, is_header, no_choice
from nmt_jax.formats.delimited import Cells, read_delimited
from nmt_jax.storage import PathLike
from nmt_jax.text.lines import ending

_ROWS_SAMPLED, _MOST_ROWS_ABOVE_A_HEADER = 200, 10


def read_pairs(
    path: PathLike, sought: Sought, is_all: bool = False
) -> Iterator[tuple[int, str, str]]:
    """Each row's number, source and target. One of the two may be empty.

    `is_all` refuses a workbook that has more tables than the first.
    """
    if (kind := ending(path)) in (".xls", ".ods", ".numbers"):
        raise UserError(f"{path}: save it as .xlsx or as CSV in UTF-8.")
    is_excel = kind in (".xlsx", ".xlsm")
    return _pairs(_sheet(path, is_all) if is_excel else read_delimited(path), sought, path)


def _pairs(rows: Iterator[Cells], sought: Sought, path: PathLike) -> Iterator[tuple[int, str, str]]:
    stripped = ((number, [cell.strip() for cell in cells]) for number, cells in rows)
    sample = list(itertools.islice((row for row in stripped if any(row[1])), _ROWS_SAMPLED))
    if not sample:
        return
    first, columns, width = _layout([cells for _, cells in sample], sought, path)
    header = sample[first - 1][1] if first else None
    for number, cells in itertools.chain(sample[first:], rows):
        if len(cells) != width:
            if any(cell.strip() for cell in cells[width:]):
                raise UserError(
                    f"{path}, line {number} has more cells than the rows above. "
                    "Put quotation marks around a cell that has the separator in it."
                )
            cells = cells + [""] * (width - len(cells))
        source, target = cells[columns[0]].strip(), cells[columns[1]].strip()
        if (source or target) and cells != header:  # Files that were joined repeat it.
            yield number, source, target


def _layout(
    rows: list[list[str]], sought: Sought, path: PathLike
) -> tuple[int, tuple[int, int], int]:
    """The first row of data, the source's and the target's column, and the number of columns."""
    filled = [tuple(n for n, cell in enumerate(cells) if cell) for cells in rows]
    if max(map(len, filled)) < 2:
        raise UserError(
            f"{path} has one column. Separate the two by a tab, a comma or a semicolon."
        )
    for index, cells in enumerate(rows[:_MOST_ROWS_ABOVE_A_HEADER]):
        # Below rows like its own, a row of short words is data that happens to look like titles.
        if is_header(cells, sought) and filled[:index].count(filled[index]) < 3:
            if not (columns := choose(cells, sought)):
                raise no_choice(path, cells, sought)
            return index + 1, columns, len(cells)
    usual = collections.Counter(x for x in filled if len(x) > 1).most_common(1)[0][0]
    first = next(index for index, own in enumerate(filled) if len(own) > 1)
    width = max(usual[-1] + 1, min(len(cells) for cells in rows[first:]))
    unnamed = ["?" * (n in usual) for n in range(width)]
    if not (columns := choose(unnamed, sought)):
        raise no_choice(path, rows[first], Sought(columns=sought.columns))
    return first, columns, width


def _sheet(path: PathLike, is_all: bool) -> Iterator[Cells]:
    openpyxl = import_optional("openpyxl", "documents")
    with storage.as_path(path).open("rb") as file:
        try:
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        except (zipfile.BadZipFile, KeyError):
            raise UserError(f"{path} is not an Excel workbook, or is damaged.") from None
        tables = list(filter(_has_table, sheets)) or sheets[:1]
        if is_all and len(tables) > 1:
            titles = ", ".join(sheet.title for sheet in tables)
            raise UserError(f"{path} has tables on the sheets {titles}. Give each its own file.")
        unescape = openpyxl.utils.escape.unescape  # A carriage return is stored as `_x000D_`.
        for number, cells in enumerate(tables[0].values, 1):
            yield number, ["" if cell is None else unescape(str(cell)) for cell in cells]


def _has_table(sheet: Any) -> bool:
    sheet.reset_dimensions()  # Some programs state too few rows.
    rows = itertools.islice(sheet.values, _ROWS_SAMPLED)
    return any(len(cells) - cells.count(None) > 1 for cells in rows)
