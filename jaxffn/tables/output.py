"""CSV that is safe to open in a spreadsheet."""

from collections.abc import Iterable, Mapping
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxffn.tables.arrow import from_numpy, from_texts, scalar
from jaxffn.tables.table import Column

_FORMULA = r"^([\t\r]|[\s\p{Z}]*[=+@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}-])"
_NUMBER = r"^[+-](\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?$"
_SPECIAL = r'[",;\t\r\n]'  # some spreadsheets split at semicolons and tabs


def write_csv(chunks: Iterable[Mapping[str, Column]], file: IO[bytes]) -> None:
    """Write chunks of numbers and text under one header, in UTF-8, quoted only where needed.

    Text that a spreadsheet would run as a formula gets an apostrophe in front.
    """
    for index, chunk in enumerate(chunks):
        if index == 0:
            header = _escape(from_texts(chunk)).to_pylist()
            file.write(",".join(header).encode() + b"\n")
        file.write(_lines([_cells(column) for column in chunk.values()]))


def _lines(columns: list[pa.Array]) -> pa.Buffer | bytes:
    if not len(columns[0]):
        return b""
    join = pc.binary_join_element_wise
    lines = join(*columns, scalar(","), null_handling="replace")
    if len(columns) == 1:  # an empty line would not count as a row
        lines = pc.if_else(pc.equal(lines, scalar("")), scalar('""'), lines)
    _, offsets, data = join(lines, scalar(""), scalar("\n")).buffers()
    return data[: np.frombuffer(offsets, np.int32)[len(lines)]]


def _cells(column: Column) -> pa.Array:
    values = from_numpy(column.values, column.missing)
    if column.is_coded:
        return _escape(from_texts(map(str, column.labels))).take(values)
    return values.cast(pa.string())


def _escape(text: pa.Array) -> pa.Array:
    join, has = pc.binary_join_element_wise, pc.match_substring_regex
    formula = has(text, _FORMULA)
    if pc.any(formula).as_py():
        formula = pc.and_not(formula, has(text, _NUMBER))
        text = pc.if_else(formula, join(scalar(""), text, scalar("'")), text)
    special = has(text, _SPECIAL)
    if pc.any(special).as_py():
        quoted = join(scalar(""), pc.replace_substring(text, '"', '""'), scalar(""), scalar('"'))
        text = pc.if_else(special, quoted, text)
    return text
