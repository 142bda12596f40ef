"""Tables in memory: frames, arrays, mappings and lists of rows, and the targets beside them."""

import io
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxffn.errors import DataError
from jaxffn.tables.request import Request, fold, unnamed
from jaxffn.tables.table import Column, Label, Table, numbered


class _Frame(NamedTuple):
    names: list[str]
    column: Callable[[int], Any]
    """Gets one without touching the others."""


def is_batches(source: object) -> bool:
    """Whether the source yields tables, `(x, y)` or `(x, y, weight)`, and is no table itself."""
    if isinstance(source, list | tuple):
        first = source[0] if source else 0
        if isinstance(first, Mapping | list | tuple):
            cells = first.values() if isinstance(first, Mapping) else first
            return not all(map(_is_cell, cells)) and not _is_matrix(first)
        return _is_frame(first) or getattr(first, "ndim", 1) > 1
    if isinstance(source, io.IOBase):
        raise DataError("Pass a file's path, or a frame, in place of an open file.")
    is_table = isinstance(source, str | bytes | Mapping | range) or hasattr(source, "__array__")
    return isinstance(source, Iterable) and not is_table and not _is_frame(source)


def _is_matrix(rows: object) -> bool:
    return isinstance(rows, list) and all(isinstance(row, list) for row in rows)


def _is_frame(source: object) -> bool:
    return hasattr(type(source), "columns")


def _is_cell(value: object) -> bool:
    sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) != 0
    return isinstance(value, str | bytes) or not sized


def _is(source: object, module: str, *names: str) -> bool:
    """isinstance, without importing a library that the caller has not."""
    return isinstance(source, tuple(getattr(sys.modules.get(module), n, ()) for n in names))


def numeric_array(rows: Any) -> np.ndarray | None:
    """NumPy, JAX and nested-list input as an array, if it holds numbers alone."""
    if type(rows) is not np.ndarray:
        if isinstance(rows, np.ma.MaskedArray) and rows.dtype.kind in "biuf":
            return np.ma.filled(rows.astype(np.float64), np.nan)
        plain = isinstance(rows, list | tuple | range | int | float) or hasattr(rows, "__array__")
        if _is_frame(rows) or not plain:
            return None
        if _is(rows, "pandas", "Series") and all(isinstance(key, str) for key in rows.index):
            return None  # a frame's row, whose names must be matched
        try:
            rows = np.asarray(rows)
        except ValueError:
            return None
    if rows.dtype.kind in "biuf":
        return rows
    return rows.astype(np.float32) if rows.dtype.name == "bfloat16" else None


def read_frame(source: Any, request: Request, name: str | None = None) -> Table:
    """One table in memory, untyped. An array of numbers stays whole, whatever was asked for."""
    array = numeric_array(source)
    if array is not None:
        return Table.of_array(_as_rows(array, request), name or "the array")
    name = name or ("the data frame" if _is_frame(source) else "the data")
    names, column = _frame(source, name, request)
    if not names:
        raise DataError(f"{name} has no columns.")
    selected = request.select(name, names)
    columns = {key: _column(column(at), name, key, request) for key, at in selected.items()}
    rows = max((len(one.values) for one in columns.values()), default=len(column(0)))
    for key, one in columns.items():
        if len(one.values) != rows:
            count = len(one.values)
            raise DataError(f"{name}: column {key!r} has {count} rows, but another has {rows}.")
    if rows > 3:
        columns |= _margin(source, None if 0 in selected.values() else column(0), rows)
    return Table(name, columns, range(rows), unnamed=unnamed(selected, names))


def _margin(source: Any, unread: Any, rows: int) -> dict[str, Column]:
    """What may label a total outside the columns: an index of text, or an unread first column."""
    index: Any = source.index if _is(source, "pandas", "DataFrame") else None
    for cells in (index, unread):
        dtype = "object" if isinstance(cells, list) else getattr(cells, "dtype", None)
        dtype = str(getattr(cells, "type", None) if dtype is None else dtype).lower()
        if dtype in ("object", "str", "string", "large_string") and len(cells) == rows:
            import pyarrow as pa

            from jaxffn.tables import arrow

            if dtype == "object":  # as after frame.loc["Total"] = ...
                return arrow.margin(arrow.from_texts(map(str, cells)))
            return arrow.margin(pa.array(cells))
    return {}


def _as_rows(array: np.ndarray, request: Request) -> np.ndarray:
    """A vector is one column or, for a model of several, one row."""
    if array.shape == (0,):
        return array.reshape(0, request.width or 1)
    if array.ndim < 2:
        array = array.reshape((-1, 1) if request.width in (None, 1) else (1, -1))
    if array.ndim > 2 or not array.shape[1]:
        raise DataError(f"x must have the shape (rows, inputs), but it has {array.shape}.")
    return array


def _frame(source: Any, name: str, request: Request) -> _Frame:
    if _is(source, "polars", "LazyFrame"):
        source = source.collect()
    if _is(source, "pandas", "Series") and any(key in source.index for key in request.names):
        source = source.to_dict()  # one row of a frame
    if _is(source, "pandas", "Series"):
        return _Frame(["" if source.name is None else str(source.name)], lambda _: source)
    if _is(source, "pandas", "DataFrame"):
        return _pandas(source, request)
    if _is(source, "polars", "DataFrame"):
        return _Frame(source.columns, source.to_series)
    if _is(source, "polars", "Series"):
        return _Frame([source.name], lambda _: source)
    if hasattr(source, "__arrow_c_stream__") or _is(source, "pyarrow", "RecordBatch"):
        import pyarrow as pa

        table = pa.table(source)
        return _Frame(table.column_names, table.column)
    if isinstance(source, Mapping):
        one_row = all(map(_is_cell, source.values()))
        return _records([source], name) if one_row else _mapping(source, name)
    if isinstance(source, list | tuple) and source and isinstance(source[0], Mapping):
        return _records(source, name)
    return _objects(source, name, request)


def _pandas(frame: Any, request: Request) -> _Frame:
    """An index that has a name is a column, as it is in the frame's file."""
    names = list(map(str, frame.columns))
    wanted = set(map(fold, (*request.names, *request.optional)))
    levels = [
        level
        for level, name in enumerate(frame.index.names)
        if name is not None and str(name) not in names
        if request.purpose == "training" or fold(str(name)) in wanted
    ]

    def column(at: int) -> Any:
        if at < len(levels):
            return frame.index.get_level_values(levels[at]).to_series()
        return frame.iloc[:, at - len(levels)]

    return _Frame([*(str(frame.index.names[level]) for level in levels), *names], column)


def _records(rows: Sequence[Any], name: str) -> _Frame:
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise DataError(f"{name}, row {index + 1}: expected a mapping, as in the first row.")
    keys = list(dict.fromkeys(key for row in rows for key in row))
    return _Frame(list(map(str, keys)), lambda at: [row.get(keys[at]) for row in rows])


def _mapping(source: Mapping[Any, Any], name: str) -> _Frame:
    """A matrix gives several columns: those of X are x1, x2 and so on."""
    names, columns = [], []
    for key, values in source.items():
        stem = "x" if key == "X" else str(key)
        if getattr(values, "ndim", 1) != 2:
            names.append(str(key))
            columns.append(values)
            continue
        alone = values.shape[1] == 1 and stem != "x"
        names += [stem] if alone else [f"{stem}{at + 1}" for at in range(values.shape[1])]
        columns += list(np.asarray(values).T)

    def column(at: int) -> Any:
        values = columns[at]
        if _is_cell(values) or isinstance(values, Mapping | set) or getattr(values, "ndim", 1) > 1:
            raise DataError(
                f"{name}: column {names[at]!r} must be a list with a value for each row."
            )
        return values

    return _Frame(names, column)


def _objects(source: Any, name: str, request: Request) -> _Frame:
    """An array, or a list of rows, that holds more than numbers."""
    if hasattr(source, "toarray"):
        raise DataError(f"{name} is sparse. Pass source.toarray().")
    listed = isinstance(source, list | tuple)
    array = np.asarray(source, object if listed else None)
    if array.dtype.names and array.ndim == 1:
        return _mapping({key: array[key] for key in array.dtype.names}, name)
    if array.ndim not in (1, 2):
        found = f"shape {array.shape}" if array.ndim else f"a {type(source).__name__}"
        raise DataError(f"Expected a table, such as a file, a frame or a 2-D array, not {found}.")
    if listed and array.ndim == 1 and not all(map(_is_cell, array)):
        raise DataError(f"{name}: the rows differ in length.")
    matrix = array if array.ndim == 2 else array[:, None]
    return _Frame(stated_names(request, matrix.shape[1]), lambda at: matrix[:, at])


def stated_names(request: Request, width: int) -> list[str]:
    stated = request.format.header
    return list(stated) if isinstance(stated, tuple) and len(stated) == width else [""] * width


def _column(values: Any, source: str, key: str, request: Request) -> Column:
    """NumPy's numbers and Python's text need no Arrow, which takes longer than a short column."""
    if np.ma.isMaskedArray(values):
        return _column(values.data, source, key, request).without(np.ma.getmaskarray(values))
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and (dtype.kind in "bif" or dtype.name == "bfloat16"):
        array = np.asarray(values, np.float64 if dtype.kind == "V" or dtype.itemsize > 8 else None)
        return Column("boolean" if dtype.kind == "b" else "number", array)
    if isinstance(values, list | tuple | range):
        if all(isinstance(cell, str) or cell is None for cell in values):
            return _of_cells(values)
        if all(isinstance(cell, float) for cell in values):
            return Column("number", np.array(values))

    import pyarrow as pa

    from jaxffn.tables.arrow import column_of

    if _is(values, "polars", "Series"):
        values = values.to_list() if values.dtype.is_object() else values.to_arrow()
    if _is(getattr(dtype, "categories", None), "pandas", "IntervalIndex"):  # from pandas.cut
        values = getattr(values, "cat", values).rename_categories(str)
    if _is(dtype, "pandas", "PeriodDtype"):
        values = getattr(values, "dt", values).to_timestamp()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, ValueError, TypeError, OverflowError):
            if all(map(_is_cell, values)):  # of mixed types: as a file would hold them
                return _of_cells([None if _is_missing(cell) else str(cell) for cell in values])
            values = pa.array([[]] * len(values))  # lists, which are refused by name
    return column_of(values, source, key, request)


def _of_cells(cells: Iterable[Any]) -> Column:
    places: dict[Any, int] = {}
    codes = [-1 if cell is None else places.setdefault(cell, len(places)) for cell in cells]
    return Column("text", np.array(codes, np.int32), list(places))


def _is_missing(cell: object) -> bool:
    return not isinstance(cell, str) and str(cell) in ("None", "nan", "NaN", "NaT", "<NA>")


def with_given(table: Table, x: Any, y: Any, weight: Any) -> Table:
    """The table of `x` with the targets and the weights that were passed beside it."""
    for what, given in (("y", y), ("sample_weight", weight)):
        indexed = [one.index for one in (x, given) if _is(one, "pandas", "Series", "DataFrame")]
        if len(indexed) == 2 and len(x) == len(given) and not indexed[0].equals(indexed[1]):
            raise DataError(
                f"The index of {what} is not that of x, so their rows may not belong together. "
                f"Pass {what}.loc[x.index] to pair them by index, or {what}.to_numpy() by position."
            )
    if y is not None:
        targets, flat = _targets(y)
        if len(targets) != len(table):
            raise DataError(f"x has {len(table):,} rows, but y has {len(targets):,}.")
        table = replace(table, targets=targets, flat=flat)
    if weight is not None:
        array = numeric_array(np.asarray(weight) if hasattr(weight, "keys") else weight)
        if array is None or array.shape != (len(table),):
            found = "something else" if array is None else f"the shape {array.shape}"
            raise DataError(
                f"sample_weight must hold one number for each of the {len(table):,} rows, "
                f"but it has {found}."
            )
        table = replace(table, weights=array)
    return table


def _targets(y: Any) -> tuple[Table, bool]:
    """Labels as they were given, with no cell typed; and whether y has one dimension."""
    if isinstance(y, Mapping):
        names, y = list(y), np.array([list(column) for column in y.values()], object).T
    elif _is_frame(y):
        names, y = list(getattr(y, "column_names", y.columns)), np.asarray(y)
    else:
        names, y = [getattr(y, "name", None)], np.asarray(y) if hasattr(y, "keys") else y
    array = numeric_array(y)
    values = np.asarray(y, object) if array is None else array
    if values.ndim not in (1, 2) or values.shape[1:] == (0,):
        raise DataError(
            f"y must hold one value, or one list of values, for each row; its shape is "
            f"{values.shape}. To predict a column of the table, name it in `data.target`."
        )
    table = Table.of_array(values if values.ndim == 2 else values[:, None], "y")
    if array is None:
        labels = {name: _of_labels(column.values) for name, column in table.columns.items()}
        table = replace(table, columns=labels)
    are_names = all(isinstance(name, str) and name for name in names)
    if are_names and len(set(names)) == len(table.names):
        table = table.select(dict(zip(names, numbered(len(names)), strict=True)))
        table = replace(table, unnamed=frozenset())
    return table, values.ndim == 1


def _of_labels(objects: np.ndarray) -> Column:
    """Categories; or numbers, if every label is one, as in a list that holds a None."""
    try:
        cells = _of_cells(objects.tolist())
    except TypeError:
        raise DataError("y must hold numbers or labels, and as many for every row.") from None
    column = Column.of_labels(cells.values, [_label(cell) for cell in cells.labels])
    if any(isinstance(label, str) for label in column.labels):
        return column
    numbers = np.array([*column.labels, False])
    numbers = numbers.astype(np.float64) if numbers.dtype == object else numbers
    return Column("number", numbers[column.values]).without(column.missing)


def _label(cell: Any) -> Label | None:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if _is_missing(cell):
        return None
    if isinstance(cell, str | int | float):
        return cell
    if hasattr(cell, "as_integer_ratio"):
        return float(cell)
    raise DataError(f"y must hold numbers or text, not a {type(cell).__name__}.")
