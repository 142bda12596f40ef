"""Files and folders: which reader takes each, and the readers of all but text."""

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any, TypeAlias
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa

from jaxffn import files
from jaxffn.errors import DataError, SpecError, log, require
from jaxffn.tables import arrow
from jaxffn.tables.csv import NotTextError, read_csv
from jaxffn.tables.frames import read_frame, stated_names
from jaxffn.tables.header import Row, find_header, head, matches
from jaxffn.tables.request import VERBATIM, Request, Share, rows_per_chunk, setting
from jaxffn.tables.table import Column, Table
from jaxffn.text import listed, nearest, sentences, suggest

Reader: TypeAlias = Callable[[files.Location, str, Request, Share], Iterator[Table]]
"""From a file and its name in messages to this host's untyped chunks: one or more."""

MOST_CELLS = 20_000_000  # of a sheet
MOST_BYTES = 2 * 10**9  # of a file that is loaded whole, once it is unpacked
_HIDDEN = re.compile(r"(^|/)(\.|~\$|_[^/]*/|_[^/.]*$)")
"""What systems, Excel and Spark leave beside tables: .DS_Store, ~$a.xlsx, _temporary/, _SUCCESS."""


def read_files(source: str, name: str, request: Request, share: Share) -> Iterator[Table]:
    """A file, or each file of a folder. Later ones are asked for the columns of the first."""
    locations = locate(source)
    if share.hosts > 1 and not request.only:
        request = request.like(next(_read(source, locations[0], name, request, Share())))
    if len(locations) >= share.hosts:
        locations, share = locations[share.host :: share.hosts], Share()
    for location in locations:
        for chunk in _read(source, location, name, request, share):
            yield chunk
        request = request.like(chunk)


def locate(source: str) -> list[str]:
    """The files of a source, in order of name, but for hidden and empty ones and a README."""
    name = files.public(source)
    if not files.exists(source):
        folder, wanted = os.path.split(name)
        beside = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
        raise DataError(sentences(f"{name} does not exist.", nearest(wanted, beside)))
    try:
        sizes = files.sizes(source)
    except OSError as error:
        raise DataError(f"{error.filename or name} cannot be read: {error.strerror}.") from error
    below = {location: _below(location, source) for location in sizes}
    if not os.path.isdir(source) and list(below.values()) in ([""], ["."]):
        return [source]
    shown = [one for one, path in below.items() if sizes[one] and not _HIDDEN.search(path)]
    notes = [one for one in shown if re.search(r"(?i)(^|/)(readme|licen[cs]e)(\.(txt|md))?$", one)]
    if notes:
        log.info("%s: passing over %s.", name, listed((below[one] for one in notes), 3))
    if len(shown) == len(notes):
        raise DataError(f"{name} holds no table.")
    return [location for location in shown if location not in notes]


def _below(location: str, source: str) -> str:
    """The path of a file within the source's folder."""
    if files.is_url(source):
        folder = files.public(source).partition("://")[2].strip("/").removeprefix("./")
        return files.public(location).partition(folder)[2].lstrip("/")
    return os.path.relpath(location, source).replace(os.sep, "/")


def least_size(source: str, request: Request) -> int:
    """About how many bytes the rows will take in memory, as far as that shows without reading."""
    locations, total = locate(source), 0
    sizes = files.sizes(source)
    for location in locations:
        size = sum(sizes.values()) if location == source else sizes[location]
        if _reader(location) is _read_parquet:
            with suppress(OSError, pa.ArrowException), files.reading(location) as file:
                about = _parquet().read_metadata(file)
                columns = len(request.names) if request.only else about.num_columns
                size = max(size, 8 * about.num_rows * columns)
        total += size
    return total


def _reader(location: str) -> Reader:
    return READERS.get(os.path.splitext(files.public(location))[1].lower(), _read_text)


def _read(source: str, location: str, name: str, request: Request, share: Share) -> Iterator[Table]:
    name = name if location == source else files.public(location)
    partitions = _partitions(_below(location, source), name, request)
    request = replace(
        request,
        names=tuple(key for key in request.names if key not in partitions),
        optional=(*request.optional, *partitions.keys() - {VERBATIM}),
        verbatim=None if VERBATIM in partitions else request.verbatim,
    )
    try:
        for chunk in _reader(location)(location, name, request, share):
            same = np.zeros(len(chunk), np.int32)
            absent = [key for key in partitions if key not in chunk.columns]
            added = {key: Column("text", same, [partitions[key]]) for key in absent}
            yield replace(chunk, columns={**chunk.columns, **added}) if added else chunk
    except NotTextError:
        raise DataError(
            f"{name} is no table that jaxffn reads. Save it as CSV or other delimited text, which "
            f"may end in .gz, or as one of: {', '.join(READERS)}."
        ) from None
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or str(error).strip()
        raise DataError(f"{name} cannot be read: {reason}") from error


def _partitions(path: str, name: str, request: Request) -> dict[str, str]:
    """The wanted columns that Spark and Hive keep in a path, as in year=2024/part-0.parquet."""
    pairs = re.findall(r"([^/=]+)=([^/]*)/", path)
    keys = [key for key, _ in pairs]
    values = [unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for _, value in pairs]
    verbatim = request.verbatim if request.verbatim in keys else None
    any_of = replace(
        request, names=(), optional=request.names + request.optional, verbatim=verbatim
    )
    return {key: values[at] for key, at in any_of.select(name, keys).items()}


def _in_chunks(table: Table, share: Share) -> Iterator[Table]:
    size = rows_per_chunk(len(table.columns))
    for start in range(0, max(len(table), 1), size):
        chunk = table.take(slice(start, start + size))
        yield chunk.take(share.of(len(chunk)))


def _read_text(
    location: files.Location, name: str, request: Request, share: Share
) -> Iterator[Table]:
    return (chunk.take(share.of(len(chunk))) for chunk in read_csv(location, name, request))


def _parquet() -> Any:
    from pyarrow import parquet  # slow to import

    return parquet


def _read_parquet(
    location: files.Location, name: str, request: Request, share: Share
) -> Iterator[Table]:
    with files.reading(location) if files.is_url(location) else pa.OSFile(location) as file:
        # Buffered reads keep memory flat even where one row group holds the whole file.
        # Spark's dates reach the year 9999, and nanoseconds do not.
        reader = _parquet().ParquetFile(
            file, pre_buffer=False, buffer_size=2**18, coerce_int96_timestamp_unit="us"
        )
        schema = reader.schema_arrow
        names = [one for one in schema.names if not one.startswith("__index_level_")]
        selected = {key: names[at] for key, at in request.select(name, names).items()}
        texts = {one.name for one in schema if one.type in (pa.string(), pa.large_string())}
        unread = texts.difference(selected.values())
        margins = [one for one in ("__index_level_0__", *names[:1]) if one in unread][:1]
        wanted = list(dict.fromkeys([*selected.values(), *margins]))

        def table(batch: Any, start: int) -> Table:
            batch.validate(full=True)  # Parquet does not check that its text is UTF-8
            columns = {k: arrow.column_of(batch[v], name, k, request) for k, v in selected.items()}
            columns |= arrow.margin(batch[margins[0]]) if margins and len(batch) else {}
            return Table(name, columns, range(start, start + len(batch)))

        if not reader.metadata.num_rows:
            yield table(reader.read(wanted), 0)
        groups = range(reader.num_row_groups)
        starts = np.cumsum([0, *(reader.metadata.row_group(at).num_rows for at in groups)])
        if len(groups) >= share.hosts:
            groups, share = groups[share.host :: share.hosts], Share()
        for group in groups:
            start = int(starts[group])
            for batch in reader.iter_batches(rows_per_chunk(len(wanted)), [group], wanted):
                yield table(batch, start).take(share.of(len(batch)))
                start += len(batch)


def _read_arrays(
    location: files.Location, name: str, request: Request, share: Share
) -> Iterator[Table]:
    try:
        arrays = _load_arrays(location, name)
    except (SpecError, DataError):
        raise
    except Exception as error:  # NumPy's header parser and zipfile raise a dozen types
        raise DataError(
            f"{name} cannot be read as NumPy arrays of numbers or text; pickled objects are "
            f"never loaded ({type(error).__name__})."
        ) from error
    table = read_frame(arrays, request, name)
    if table.matrix is not None:
        selected = request.select(name, stated_names(request, len(table.names)))
        columns = {key: table.columns[table.names[at]] for key, at in selected.items()}
        table = Table(name, columns, table.positions, unnamed=table.unnamed.intersection(selected))
    return _in_chunks(table, share)


def _load_arrays(location: files.Location, name: str) -> Any:
    if name.lower().endswith(".npy") and not files.is_url(location):
        return np.lib.format.open_memmap(location, "r")
    with files.reading(location) as file:
        _check_size(file, name)
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        arrays = {key: loaded[key] for key in loaded.files}
    matrices = [key for key, array in arrays.items() if np.ndim(array) == 2 and array.shape[1] > 1]
    if len(matrices) == 1 and "x" not in arrays:
        return {"x" if key in matrices else key: array for key, array in arrays.items()}
    return arrays


def _check_size(file: IO[bytes], name: str) -> None:
    size = file.seek(0, os.SEEK_END)
    if zipfile.is_zipfile(file):
        size = sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
    if size > MOST_BYTES:
        raise DataError(
            f"{name} holds {size / 1e9:,.1f} GB, and such a file is loaded whole, up to "
            f"{MOST_BYTES / 1e9:g} GB. Save it as Parquet or CSV, which can be streamed."
        )
    file.seek(0)


def _read_workbook(
    location: files.Location, name: str, request: Request, share: Share
) -> Iterator[Table]:
    """A sheet is read as the text that a CSV export would hold."""
    calamine, stated = require("python_calamine", "xlsx"), request.format.sheet
    with files.reading(location) as file:
        try:
            _check_size(file, name)
            ranges = _used_ranges(file)
            book = calamine.CalamineWorkbook.from_filelike(file)
            if stated is not None and stated not in book.sheet_names:
                hint = suggest(stated, book.sheet_names)
                raise DataError(f"{name} has no sheet {stated!r} (data.sheet). {hint}")
            visible = calamine.SheetVisibleEnum.Visible
            titles = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
            titles = [stated] if stated is not None else titles or book.sheet_names
            sheets = {t: _sheet(book, t, ranges.get(t, 0), name, request) for t in titles}
        except (calamine.CalamineError, zipfile.BadZipFile) as error:
            raise DataError(f"{name} cannot be read as a workbook: {error}") from None
    heads = {title: head(rows) for title, rows in sheets.items()}
    title = max(titles, key=lambda title: max(matches(heads[title], request), default=-1))
    if sum(map(bool, heads.values())) + len(book.sheet_names) - len(titles) > 1 and stated is None:
        log.warning(f"{name}: reading sheet {title!r}. For another, {setting('sheet', 'NAME')}.")
    header = find_header(name, heads[title], request)
    selected = request.select(name, header.names, header.advice)
    rows = [row for row in sheets[title] if row.line > header.line]
    rows = rows if request.every_row else [row for row in rows if not row.is_blank]
    if len(header.names) > len(heads[title][0].cells):
        raise DataError(
            f"{name} has {len(heads[title][0].cells)} columns, but data.header names more."
        )
    cells = [arrow.from_texts(row.cells[at] for row in rows) for at in range(len(header.names))]
    lines = [row.line for row in rows]
    table = arrow.table_of_cells(
        name, cells, header.names, selected, request, lambda row: f"{name}, row {lines[row]}"
    )
    return _in_chunks(table, share)


def _used_ranges(file: IO[bytes]) -> dict[str, int]:
    """How many cells each sheet of an .xlsx says that it spans: millions, for one stray cell."""
    ranges = {}
    with suppress(zipfile.BadZipFile, KeyError, ElementTree.ParseError):
        archive = zipfile.ZipFile(file)
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        paths = {link.get("Id"): link.get("Target", "") for link in links}
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        for sheet in book.iterfind(".//{*}sheet"):
            link = next(value for key, value in sheet.items() if key.endswith("}id"))
            with archive.open("xl/" + paths[link].removeprefix("/xl/")) as content:
                last = re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', content.read(4096))
            if last:
                width = sum(26**i * (letter - 64) for i, letter in enumerate(reversed(last[1])))
                ranges[sheet.get("name", "")] = width * int(last[2])
    file.seek(0)
    return ranges


def _sheet(book: Any, title: str, span: int, name: str, request: Request) -> list[Row]:
    if span <= MOST_CELLS:
        sheet = book.get_sheet_by_name(title, load_merged_cells=False)
        span = sheet.height * sheet.width
    if span > MOST_CELLS:
        raise DataError(
            f"{name}: sheet {title!r} spans {span:,} cells, and the limit is {MOST_CELLS:,}. "
            "Delete stray cells far from the table, name another in data.sheet, or save it as CSV."
        )
    format, values = request.format, sheet.to_python()
    first = sheet.start[0] + 1 if values else 1
    if format.skip_footer and any("" not in row for row in values[-format.skip_footer :]):
        log.warning("data.skip_footer leaves out rows of the sheet that look like data.")

    def text(value: object) -> str:
        if isinstance(value, float):
            return repr(value).removesuffix(".0").replace(".", format.decimal_mark or ".")
        return str(value)

    kept = enumerate(values[: len(values) - format.skip_footer], first)
    return [Row(line, list(map(text, row))) for line, row in kept if line > format.skip]


READERS: dict[str, Reader] = {
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), _read_workbook),
    **dict.fromkeys((".npy", ".npz"), _read_arrays),
}
"""By suffix. Any other file is read as text."""
