"""Writing a large corpus in each format that training reads."""

import csv
import itertools
from collections.abc import Iterable
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow
import pyarrow.parquet

Pairs = Iterable[tuple[str, str]]


def write_csv(path: Path, pairs: Pairs) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(itertools.chain([("en", "de")], pairs))


def write_parquet(path: Path, pairs: Pairs) -> None:
    sides = zip(("en", "de"), zip(*pairs, strict=True), strict=True)
    pyarrow.parquet.write_table(pyarrow.table(dict(sides)), path, use_dictionary=False)


def write_tmx(path: Path, pairs: Pairs) -> None:
    unit = '<tu><tuv xml:lang="en"><seg>{}</seg></tuv><tuv xml:lang="de"><seg>{}</seg></tuv></tu>\n'
    with path.open("w", encoding="utf-8") as file:
        file.write('<tmx version="1.4"><header srclang="en"/><body>\n')
        file.writelines(unit.format(*map(escape, pair)) for pair in pairs)
        file.write("</body></tmx>\n")


WRITERS = {"csv": write_csv, "parquet": write_parquet, "tmx": write_tmx}
