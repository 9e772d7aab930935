"""Reading UTF-8 text line by line. Only LF ends a line."""

import codecs
import contextlib
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import xopen

from nmt_jax import storage
from nmt_jax.errors import UserError
from nmt_jax.storage import PathLike

MAX_LINE_CHARACTERS = 100_000
_MAX_LINE_BYTES = 4 * MAX_LINE_CHARACTERS + 8
PACKED = ("gz", "bz2", "xz", "zst")
BYTE_ORDER_MARK = "\ufeff"


def is_blank(line: str) -> bool:
    return not line or line.isspace()


def chunks[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def check_line_length(line: str, where: str) -> None:
    if len(line) > MAX_LINE_CHARACTERS:
        raise UserError(f"{where}: a line can have at most {MAX_LINE_CHARACTERS:,} characters.")


def decode_lines(
    stream: IO[bytes], name: str, *, keep_long: bool = False, keep_marks: bool = False
) -> Iterator[str]:
    """Yields the stream's lines without their ends.

    A line over the limit is an error or, with `keep_long`, is cut just past the limit, for the
    caller to drop. Either way it is never held in memory whole. A byte-order mark is dropped from
    any line, since joined files have them in the middle too, unless `keep_marks` is set.
    """
    number = 0
    try:
        while raw := stream.readline(_MAX_LINE_BYTES):
            number += 1
            cut = len(raw) == _MAX_LINE_BYTES and not raw.endswith(b"\n")
            line = codecs.utf_8_decode(raw, "strict", not cut)[0]
            line = line if keep_marks else line.removeprefix(BYTE_ORDER_MARK)
            if number == 1:
                _check_first_line(line, name)
            line = line.rstrip("\r\n")
            if not keep_long:
                check_line_length(line, f"{name}, line {number}")
            while cut and (rest := stream.readline(_MAX_LINE_BYTES)):
                cut = not rest.endswith(b"\n")
            if raw != codecs.BOM_UTF8:
                yield line
    except UnicodeDecodeError as error:
        raise _not_utf_8(error, f"{name}, line {number}") from None


def _check_first_line(line: str, name: str) -> None:
    if not line.endswith("\n") and "\r" in line.rstrip("\r"):
        raise UserError(f"{name}, line 1: lines end in CR alone. Save the file with LF or CRLF.")
    if line.count("\0") > max(2, len(line) / 3):
        raise UserError(f"{name}, line 1: it is full of NUL bytes, like UTF-16. Save it as UTF-8.")
    if re.match(r"\s*<(src|ref|tst)set\s+\w+=", line):
        raise UserError(f"{name} is a WMT .sgm file. Give the text of its <seg> tags, one a line.")


def ending(path: PathLike) -> str:
    """What kind of file it is once unpacked: `.tsv` for `corpus.TSV.gz`."""
    name = re.sub(rf"\.({'|'.join(PACKED)})$", "", os.fspath(path).lower())
    return os.path.splitext(name)[1]


@contextlib.contextmanager
def open_unpacked(path: PathLike) -> Iterator[IO[bytes]]:
    """Opens a plain, gzip, bzip2, xz or zstd file."""
    file: Any
    with storage.as_path(path).open("rb") as file:
        if not storage.is_local(path):  # A bucket's own `readline` takes no limit, and is slow.
            file = io.BufferedReader(file, 1 << 20)
        try:
            with xopen.xopen(file, "rb", threads=0) as stream:
                yield stream
        except Exception as error:  # Each format has its own kinds of error.
            if isinstance(error, UserError | MemoryError) or getattr(error, "errno", None):
                raise
            raise UserError(f"{path} could not be unpacked; it may be damaged: {error}") from None


def read_lines(path: PathLike, **options: bool) -> Iterator[str]:
    with open_unpacked(path) as stream:
        yield from decode_lines(stream, str(path), **options)


def read_text(path: PathLike, most_bytes: int) -> str:
    """A whole file, with LF for every line end."""
    with open_unpacked(path) as stream:
        if len(content := stream.read(most_bytes + 1)) > most_bytes:
            raise UserError(f"{path} has over {most_bytes:,} bytes. Split it.")
    return as_text(content, str(path))


def as_text(content: bytes, name: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise _not_utf_8(error, f"{name}, line {content.count(10, 0, error.start) + 1}") from None


def _not_utf_8(error: UnicodeDecodeError, where: str) -> UserError:
    return UserError(
        f"{where}: byte {error.object[error.start]:#x} is not valid UTF-8. "
        "Convert UTF-16, Latin-1 or GBK to UTF-8, and unpack an archive."
    )


def align(names: Sequence[PathLike], files: Sequence[Iterable[str]]) -> Iterator[tuple[str, ...]]:
    """Zips lines, and fails at the end if the files differ by more than blank lines there."""
    counts: list[int] = []
    rows = itertools.zip_longest(*files)
    for shared, row in enumerate(rows):
        if None not in row:
            yield row
            continue
        counts, uneven = [shared] * len(files), False
        for extra in itertools.chain([row], rows):
            counts = [count + (line is not None) for count, line in zip(counts, extra, strict=True)]
            uneven = uneven or not all(map(is_blank, extra))
        if uneven:
            sizes = [f"{name} has {n:,} lines" for name, n in zip(names, counts, strict=True)]
            raise UserError(f"{' but '.join(sizes)}. They must match line by line.")
