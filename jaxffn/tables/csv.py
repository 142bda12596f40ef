"""CSV and its relatives. Arrow reads regular rows, and the csv module any others."""

import codecs
import csv
import gzip
import io
import itertools
import re
import tempfile
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import islice, tee
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxffn import files
from jaxffn.errors import DataError, log
from jaxffn.spec.data import FileFormat
from jaxffn.tables import arrow, request as requests
from jaxffn.tables.header import Header, Row, find_header, head, matches, usual
from jaxffn.tables.numerals import CONTENT, NUMERAL
from jaxffn.tables.request import Request, rows_per_chunk, setting
from jaxffn.tables.table import Table
from jaxffn.text import counted, sentences

LONGEST_LINE = 2**26
_SEPARATORS = {"tab": "\t", "whitespace": " "}


class NotTextError(DataError):
    """The file is binary, or JSON."""


class _IrregularError(Exception):
    """Arrow would not read some row as it must be read."""


def read_csv(location: files.Location, name: str, request: Request) -> Iterator[Table]:
    file = _File.examine(location, name, request)
    selected = request.select(name, file.names, file.header.advice)

    def table(start: int, cells: list[pa.Array]) -> Table:
        def origin(row: int) -> str:
            return file.where(start + row)

        return arrow.table_of_cells(name, cells, file.names, selected, request, origin)

    start, waiting = 0, deque[Any]()
    threads = min(pa.cpu_count(), 4)
    with ThreadPoolExecutor(threads) as pool:  # columns are cast while the next rows are split
        for cells in file.chunks():
            waiting.append(pool.submit(table, start, cells))
            start += len(cells[0])
            if len(waiting) > threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    if not start:
        yield table(0, [arrow.from_texts([])] * len(file.names))
    if request.format.skip_footer:
        whole = request.format.model_copy(update={"skip_footer": 0})
        footer = deque(_lines(location, name, whole), maxlen=request.format.skip_footer)
        if any(line.count(file.separator) >= len(file.names) - 1 > 0 for line in footer):
            log.warning("%s: data.skip_footer leaves out lines that look like rows of data.", name)


@dataclass(frozen=True)
class _File:
    """A text file, and what its first rows show of it."""

    location: files.Location
    name: str
    request: Request
    separator: str
    header: Header
    names: list[str]
    """The header's, after an empty one if the rows start with a name of their own."""
    start: int
    """The first line below the header."""
    width: int
    """How many cells most rows have."""

    @classmethod
    def examine(cls, location: files.Location, name: str, request: Request) -> "_File":
        _check_text(location, name, request.format)
        with closing(_lines(location, name, request.format)) as once:
            (lines,) = tee(once, 1)
            separator = request.format.separator or _find_separator(name, lines, request)
            separator = _SEPARATORS.get(separator, separator)
            rows = head(_rows(name, copy(lines), separator))
            header = find_header(name, rows, request)
            data = [row for row in rows if row.line > header.line]
            every = _rows(name, copy(lines), separator)
            start = next((row.line for row in every if row.line > header.line), 0)
            first = next(islice(lines, data[0].line - 1, None)) if data else ""
        width = usual(len(row.cells) for row in data) or len(header.names)
        has_names = _has_row_names(header, data, separator, quoted=first.startswith('"'))
        names = ["", *header.names] if has_names else header.names
        file = cls(location, name, request, separator, header, names, start, width)
        if request.every_row and data and 0 < request.format.skip == header.line:
            file._check_skipped(data[0])
        return file

    def _check_skipped(self, first: Row) -> None:
        """A model skips what its training file began with, which this file may lack."""
        format = self.request.format.model_copy(update={"skip": 0})
        with closing(_lines(self.location, self.name, format)) as lines:
            *_, last = _rows(self.name, islice(lines, self.header.line), self.separator)
        if any(_numerals(first)) and _numerals(last) == _numerals(first):
            raise DataError(
                f"{self.name}, line {last.line}: data.skip would leave out what looks like a row "
                f"of data. To answer it, {setting('skip', 0)}."
            )

    def lines(self) -> "closing[Generator[str, None, None]]":
        return closing(_lines(self.location, self.name, self.request.format))

    def where(self, position: int) -> str:
        """Reads the file again, so that a table need not keep its lines."""
        with suppress(OSError, DataError, StopIteration), closing(self.rows()) as rows:
            return f"{self.name}, line {next(islice(rows, position, None)).line}"
        return f"{self.name}, row {position + 1}"

    def chunks(self) -> Iterator[list[pa.Array]]:
        """The text of each column, some rows at a time."""
        done = 0
        with suppress(_IrregularError, pa.ArrowInvalid, UnicodeError):
            for cells in self._regular_chunks():
                done += len(cells[0])
                yield cells
            return
        with closing(self.rows()) as every:
            rows = (row.cells for row in islice(every, done, None))
            for batch in iter(lambda: list(islice(rows, rows_per_chunk(self.width))), []):
                yield [arrow.from_texts(cells) for cells in zip(*batch, strict=True)]

    def rows(self) -> Generator[Row, None, None]:
        """The rows of data, each with one cell for each name."""
        width, every_row = len(self.names), self.request.every_row
        named = max((at + 1 for at, name in enumerate(self.names) if name), default=width)
        short, filled, waiting = None, False, list[Row]()
        with self.lines() as lines:
            for row in _rows(self.name, lines, self.separator):
                if row.line <= self.header.line:
                    continue
                count, is_blank = len(row.cells), row.is_blank
                # In a file of one column an empty line is an empty cell, unless the file ends so.
                spelled_out = row.cells == [""] if width == 1 else count > 1 and every_row
                if is_blank and (spelled_out or (width == 1 and every_row)):
                    waiting.append(Row(row.line, [""] * width))
                if spelled_out or not is_blank:
                    yield from waiting
                    waiting.clear()
                if is_blank:
                    continue
                if count < named - 1 or (count > width and not Row(0, row.cells[named:]).is_blank):
                    raise self._ragged(row, named)
                # A last column that is always empty may be left off.
                short = short or (row if count < named else None)
                filled = filled or (count >= named and bool(row.cells[named - 1].strip()))
                if short and filled:
                    raise self._ragged(short, named)
                yield Row(row.line, row.cells[:width] + [""] * (width - count))

    def _ragged(self, row: Row, width: int) -> DataError:
        count = len(row.cells)
        if self.separator == "\t" and count - row.cells.count("") == width:
            advice = f"Its tabs are doubled: {setting('separator', 'whitespace')}."
        elif count > width:
            advice = f"Put quotes around a value with {self.separator!r}, or set data.separator."
        else:
            advice = "Give it a cell for each column, empty if need be, or set data.separator."
        with self.lines() as lines:
            below = list(islice(lines, row.line - 1, row.line + 20))
        is_last = len(below) <= 20 and all(line.count(self.separator) < width - 1 for line in below)
        footer = f"If it is a footer, {setting('skip_footer', len(below))}." if is_last else ""
        cells, columns = counted(count, "cell"), counted(width, "column")
        problem = f"this row has {cells}, but the table has {columns}."
        return DataError(sentences(f"{self.name}, line {row.line}: {problem}", advice, footer))

    def _regular_chunks(self) -> Iterator[list[pa.Array]]:
        width, checked = len(self.names), False
        if not self.start or min(width, self.width) < 2 or width > self.width + 1:
            raise _IrregularError
        with self._for_arrow() as (file, encoding):
            for batch in pyarrow.csv.open_csv(file, **self._options(encoding)):
                cells = self._without_blank_rows(batch).columns
                for spare in cells[width:]:
                    if pc.any(pc.match_substring_regex(spare, CONTENT.pattern)).as_py():
                        raise _IrregularError
                texts = [column.buffers()[2].to_pybytes() for column in cells if len(column)]
                if any(b'"' in text and (b' "' in text or self.separator == " ") for text in texts):
                    raise _IrregularError
                if not checked and any(b"\n" in text or b"\r" in text for text in texts):
                    checked = True
                    deque(self.rows(), maxlen=0)  # an unclosed quote makes Arrow swallow rows
                yield [*cells, pa.nulls(len(cells[0]), pa.string())][:width]

    def _options(self, encoding: str) -> dict[str, Any]:
        def on_ragged(row: Any) -> str:
            counts = self.request.every_row and self.separator in row.text
            return "error" if counts or CONTENT.search(row.text) else "skip"

        names = [str(number) for number in range(self.width)]
        wide = min(1 + self.width // 500, 16)  # each column of each chunk has a fixed cost
        return {
            "read_options": pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows=self.start - 1,
                block_size=requests.CHUNK_BYTES * wide,
                encoding=encoding,
                use_threads=False,
            ),
            "parse_options": pyarrow.csv.ParseOptions(
                delimiter=self.separator, newlines_in_values=True, invalid_row_handler=on_ragged
            ),
            "convert_options": pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        }

    @contextmanager
    def _for_arrow(self) -> Iterator[tuple[Any, str]]:
        """The file and its encoding; or a copy without what Arrow cannot leave out."""
        if not self.request.format.skip_footer and self.separator != " ":
            with _bytes(self.location) as file:
                yield file, self.request.format.encoding
            return
        with tempfile.TemporaryFile() as tidy, self.lines() as lines:
            spaced = (" ".join(line.split()) + "\n" for line in lines)
            tidy.writelines(map(str.encode, spaced if self.separator == " " else lines))
            tidy.seek(0)
            yield tidy, "utf-8"

    def _without_blank_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        blank = np.ones(len(batch), bool)
        for column in batch.columns:
            if self.request.every_row or not blank.any():
                return batch
            lengths = pc.binary_length(pc.ascii_trim(column, " \t,;"))
            blank &= (arrow.to_numpy(lengths) == 0) | arrow.to_numpy(column.is_null())
        return batch.filter(arrow.from_numpy(~blank))


@contextmanager
def _bytes(location: files.Location) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        file: Any = stack.enter_context(files.reading(location))
        if files.public(location).lower().endswith(".gz"):
            file = stack.enter_context(gzip.open(file))
        yield file


def _check_text(location: files.Location, name: str, format: FileFormat) -> None:
    if codecs.lookup(format.encoding).name.startswith(("utf-16", "utf-32")):
        return
    with _bytes(location) as file:
        start = file.read(4096)
    ascii_in_utf16 = re.match(rb"\0?([^\0]\0){8}", start)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or ascii_in_utf16:
        raise _not_text(name, format, "utf-16")
    is_json = re.match(rb'\s*(\[\s*)?\{\s*"', start)
    if is_json or len(re.findall(rb"[\0-\x08\x0e-\x19]", start)) > max(2, len(start) / 50):
        raise NotTextError(name)


def _not_text(where: str, format: FileFormat, likely: str = "cp1252") -> DataError:
    likely = "latin-1" if likely == format.encoding else likely  # which takes every byte
    return DataError(
        f"{where}: this is not {format.encoding} text. "
        f"Save the file as UTF-8, or {setting('encoding', likely)}."
    )


def _lines(location: files.Location, name: str, format: FileFormat) -> Generator[str, None, None]:
    """The lines up to the footer. Skipped ones are empty, so that the others keep their numbers."""
    footer = deque[str]()
    with (
        _bytes(location) as file,
        io.TextIOWrapper(file, format.encoding, "surrogateescape", "") as text,
    ):
        try:
            for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    raise DataError(f"{name}, line {number}: a row is longer than 64 MB.")
                if not line.isascii():
                    line = line.removeprefix("\ufeff") if number == 1 else line
                    if re.search("[\udc80-\udcff]", line):
                        raise _not_text(f"{name}, line {number}", format)
                footer.append("\n" if number <= format.skip else line)
                if len(footer) > format.skip_footer:
                    yield footer.popleft()
        except UnicodeError:
            raise _not_text(name, format) from None


def _rows(name: str, lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Every row, blank ones too."""
    own: list[str] = []  # the lines of the row that is being read

    def noted() -> Iterator[str]:
        for line in lines:
            own.append(line.replace("\t", " ").strip() + "\n" if separator == " " else line)
            yield own[-1]

    split = partial(csv.reader, delimiter=separator, skipinitialspace=True)
    number = 1
    try:
        for cells in split(noted()):
            if len(own) > 1:  # a cell that spans lines must end as a quoted cell should
                list(split([re.sub('" +', '"', line) for line in own], strict=True))
            yield Row(number, cells)
            number += len(own)
            own.clear()
    except csv.Error:
        raise DataError(
            f"{name}, line {number}: a quote opens and is never closed, or a cell is longer than "
            f"{csv.field_size_limit():,} characters. Remove the quote; one inside a quoted cell is "
            'written twice, as in "5"" disk".'
        ) from None


def _find_separator(name: str, lines: Iterator[str], request: Request) -> str:
    """The one that reveals the wanted names, and cuts the most rows into equally many cells."""

    def before_a_mistake(separator: str) -> Iterator[Row]:
        with suppress(DataError):
            yield from _rows(name, copy(lines), separator)

    def merit(separator: str) -> tuple[int, float]:
        rows = head(before_a_mistake(separator))
        widths = [len(row.cells) for row in rows]
        width = usual(widths)
        if width < 2:
            return 0, 0
        names = max(matches([row for row in rows if len(row.cells) > 1], request))
        if separator == " " and not names and sum(_numerals(rows[-1])) <= width / 2:
            return 0, 0
        return names, widths.count(width) / len(rows)

    def is_alone() -> bool:
        return matches(head(before_a_mistake(";"))[:1], request) == [1]

    # Commas come last of the marks, since at a tie they are decimal commas.
    merits = {mark: merit(mark) for mark in "\t;|,"}
    best = max(merits, key=merits.__getitem__)
    if best == "," and not merits[best][0] and len(set(request.names)) == 1 and is_alone():
        return ";"  # one column, with decimal commas
    if merits[best] > (0, 0):
        return best
    return " " if merit(" ")[1] > 0.9 else ","


def _numerals(row: Row) -> list[bool]:
    return [bool(NUMERAL.fullmatch(cell.strip())) for cell in row.cells]


def _has_row_names(header: Header, rows: list[Row], separator: str, quoted: bool) -> bool:
    """Whether each row starts with a name of its own, for which R writes none in the header."""
    if len(rows) < 2 - quoted or {len(row.cells) for row in rows} != {len(header.names) + 1}:
        return False
    first, *others = zip(*(row.cells for row in rows), strict=True)
    if len(set(first)) < len(first) or Row(0, list(others[-1])).is_blank:
        return False
    # Between commas, two columns of digits may be the halves of a number with a decimal comma.
    digits = [all(cell.lstrip("-").isdigit() for cell in column) for column in (first, *others)]
    halves = any(map(all, itertools.pairwise(digits)))
    return quoted or separator != "," or not halves
