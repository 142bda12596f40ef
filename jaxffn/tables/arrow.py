"""Between Arrow's arrays and Columns, by their buffers: Arrow's own ways would import pandas."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxffn.errors import DataError
from jaxffn.tables.extra_rows import LABEL
from jaxffn.tables.numerals import marks_of
from jaxffn.tables.request import MARGIN, Request, setting, unnamed
from jaxffn.tables.table import MICROSECONDS_A_DAY, Column, Table

TIMESTAMP = pa.timestamp("us")
_HEAD = 32  # cells that show whether a cast is worth trying: Arrow pays for each failure
_PLAIN = re.compile(r"-?\d*[.,]?\d+(?:[eE][+-]?\d+)?", re.ASCII)
_SURE_MARK = r"[.,](\d\d?|\d{4,})(\D|$)|(^|\D)0?[.,]|\d{4}[.,]"  # no thousands mark
_ISO = re.compile(r"\d{4}-\d\d-\d\d")


def from_numpy(values: np.ndarray, gaps: np.ndarray | None = None) -> pa.Array:
    """A vector of numbers or booleans."""
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    valid = None if gaps is None else pa.py_buffer(np.packbits(~gaps, bitorder="little"))
    type_ = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(type_, len(values), [valid, pa.py_buffer(data)])


def from_texts(texts: Iterable[str]) -> pa.Array:
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def scalar(text: str) -> pa.Scalar:
    return from_texts([text])[0]


def to_numpy(array: pa.Array) -> np.ndarray:
    """The values of an array of a fixed width. A null's value means nothing."""
    if pa.types.is_boolean(array.type):
        return _bits(array, 1)
    letter = "f" if pa.types.is_floating(array.type) else "i"
    letter = "u" if pa.types.is_unsigned_integer(array.type) else letter
    size = array.type.byte_width
    data = array.buffers()[1] or b""
    return np.frombuffer(data, f"{letter}{size}", len(array), array.offset * size)


def _bits(array: pa.Array, buffer: int) -> np.ndarray:
    byte, bit = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer] or b"", np.uint8, offset=byte)
    return np.unpackbits(packed, count=bit + len(array), bitorder="little")[bit:].view(bool)


def _with_gaps(column: Column, array: pa.Array) -> Column:
    return column.without(~_bits(array, 0)) if array.null_count else column


def table_of_cells(
    name: str,
    cells: Sequence[pa.Array],
    header: Sequence[str],
    selected: Mapping[str, int],
    request: Request,
    origin: Callable[[int], str],
) -> Table:
    """The selected columns of a text file or a sheet, from the text of all of them."""
    columns = {key: column_of(cells[at], name, key, request) for key, at in selected.items()}
    if 0 not in selected.values():
        columns |= margin(cells[0])
    return Table(name, columns, range(len(cells[0])), origin, unnamed(selected, header))


def margin(cells: pa.Array) -> dict[str, Column]:
    """Of a column of text that is not asked for, the cells that may label a total, if any."""
    cells = cells.cast(pa.string())
    labels = pc.match_substring_regex(cells, LABEL)
    if not pc.any(labels).as_py():
        return {}
    return {MARGIN: _coded(_whole(pc.if_else(labels, cells, scalar(""))))}


def column_of(array: pa.Array | pa.ChunkedArray, source: str, key: str, request: Request) -> Column:
    """Text stays untyped, unless a direct cast turns all of it into numbers or dates."""
    array = _whole(array)
    if array.null_count == len(array):
        return Column("text", np.full(len(array), -1, np.int32))
    try:
        if request.kind(key) == "text":
            return _coded(array.cast(pa.string()))
        return _typed(array) or _of_text(array.cast(pa.string()), key, request)
    except pa.ArrowException:
        raise DataError(
            f"{source}: column {key!r} holds {array.type}, which is not numbers, text, booleans or "
            f"dates. Convert it, or {setting('exclude', key)}."
        ) from None


def _whole(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(array, pa.ChunkedArray):
        return array
    chunks = [chunk for chunk in array.chunks if len(chunk)] or [pa.nulls(0)]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def _typed(array: pa.Array) -> Column | None:
    """A column whose type says what it holds; None for text."""
    type_, types = array.type, pa.types
    if types.is_dictionary(type_):
        values = _typed(array.dictionary) if len(array.dictionary) else None
        labels = (values or _coded(array.dictionary.cast(pa.string()))).as_category()
        codes = to_numpy(array.indices).astype(np.int32)
        codes = _with_gaps(Column("category", codes), array).values
        return Column("category", np.append(labels.values, np.int32(-1))[codes], labels.labels)
    if types.is_timestamp(type_) or types.is_date(type_):
        days = to_numpy(array.cast(TIMESTAMP, safe=False)) / MICROSECONDS_A_DAY
        return _with_gaps(Column("date", days), array)
    if types.is_duration(type_):
        per_second = np.timedelta64(1, "s") / np.timedelta64(1, type_.unit)
        return _with_gaps(Column("number", to_numpy(array) / per_second), array)
    if types.is_boolean(type_):
        return _with_gaps(Column("boolean", to_numpy(array)), array)
    if types.is_floating(type_):
        return _with_gaps(Column("number", to_numpy(array)), array)
    integers = _cast(array, pa.int64()) if types.is_integer(type_) else None
    # Decimals go by way of text, which keeps long integers exact and rounds fractions right.
    return None if integers is None else _with_gaps(Column("number", to_numpy(integers)), array)


def _coded(text: pa.Array) -> Column:
    encoded = text.dictionary_encode()
    column = Column("text", to_numpy(encoded.indices), encoded.dictionary.to_pylist())
    return _with_gaps(column, encoded)


def _of_text(text: pa.Array, key: str, request: Request) -> Column:
    marks = marks_of(request.format)
    head = [cell for cell in text[:_HEAD].to_pylist() if cell is not None]
    cells = [cell.strip() for cell in head if cell.strip() not in marks]
    mark = "," if any("," in cell for cell in cells) else "."
    cast = _cast_for(cells, mark, key, request)
    if cast is None or request.read_once:
        return _coded(text)
    values = cast(text) if head == cells else None
    if values is None:  # perhaps for spaces or marks of missing values
        trimmed = pc.utf8_trim_whitespace(text)
        blank = pc.is_in(trimmed, value_set=from_texts(marks))
        values = cast(pc.if_else(blank, pa.nulls(1, pa.string())[0], trimmed))
    column = None if values is None else _typed(values)
    if values is None or column is None:
        return _coded(text)
    for sought in ("[.,]", _SURE_MARK) if values.type == pa.float64() else ():
        if not any(re.search(sought, cell) for cell in cells):
            found = text.filter(pc.match_substring_regex(text, sought))
            cells += map(str.strip, found[:_HEAD].to_pylist())
    return replace(column, written=[cell for cell in cells if cell not in marks])


def _cast_for(
    cells: Sequence[str], mark: str, key: str, request: Request
) -> Callable[[pa.Array], pa.Array | None] | None:
    """The cast that a column's first cells make worth trying."""
    kind, format = request.kind(key), request.format
    if cells and kind in (None, "number") and all(map(_PLAIN.fullmatch, cells)):
        whole_only = key == request.classes or format.decimal_mark not in (None, mark)
        return partial(_numbers, mark=None if whole_only else mark)
    if cells and kind in (None, "date") and all(map(_ISO.match, cells)):
        return None if (format.date_format or "").startswith("%Y-%d") else _dates
    return None


def _numbers(text: pa.Array, mark: str | None) -> pa.Array | None:
    """Whole numbers, or else floats with this decimal mark, if there is one."""
    integers = _cast(text, pa.int64())
    if integers is not None:  # it would take 007 and 0x1F too
        padded = pc.and_(pc.starts_with(text, "0"), pc.not_equal(text, scalar("0")))
        return None if pc.any(padded).as_py() else integers
    if mark is None:
        return None
    if mark == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", "!"), ",", ".")
    floats = _cast(text, pa.float64())
    has_mark = (pc.any(pc.match_substring(part, ".")).as_py() for part in (text[:_HEAD], text))
    return floats if floats is not None and any(has_mark) else None


def _dates(text: pa.Array) -> pa.Array | None:
    dates = _cast(text, TIMESTAMP)
    return _cast(text, pa.timestamp("us", "UTC")) if dates is None else dates


def _cast(array: pa.Array, type_: pa.DataType) -> pa.Array | None:
    with suppress(pa.ArrowInvalid):
        array[:_HEAD].cast(type_)
        return array.cast(type_)
    return None
