"""A short cut for one ordinary row, as a service would send it."""

import math
from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np

from jaxffn.data.encoding import Category, Encoding, interpolated_ranks
from jaxffn.spec.data import Data

_NUMBERS = {"number": (float, int, np.float64), "boolean": (bool,)}
_ABSENT = object()


def ordinary_row(
    encoding: Encoding, data: Data, row: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray] | None:
    """A Batch's numbers and codes. None if any cell needs reading, or may deserve a notice."""
    profile, kinds = encoding.profile, encoding.columns
    if profile is None or data.missing or encoding.basis is not None or encoding.origin.any():
        return None
    values = []
    for number in encoding.numbers:
        value = _number(kinds.get(number.source, ""), data, row.get(number.source, _ABSENT))
        if value is None or number.part == "feature":
            return None
        if math.isnan(value) and not (number.flagged or number.is_cycle):
            return None
        values.append(number.raw(np, {number.source: value}))
    raw = np.array([values], float)
    codes = [_code(one, row.get(one.source, _ABSENT)) for one in encoding.category_columns]
    if -1 in codes or ((raw < profile.deciles[:, 0]) | (raw > profile.deciles[:, -1])).any():
        return None
    codes += [column.codes(np, raw)[0] for column in encoding.coded]
    return encoding.scaled(np, raw, interpolated_ranks), np.array([codes], np.int32)


def _number(kind: str, data: Data, cell: Any) -> float | None:
    """A date's is its days since 1970."""
    if cell is None:
        return math.nan
    if type(cell) in _NUMBERS.get(kind, ()):
        return None if abs(cell) > 2**53 else cell
    if kind == "date" and type(cell) in (str, date) and not data.date_format:
        with suppress(ValueError):
            day = date.fromisoformat(str(cell))
            return (day - date(1970, 1, 1)).days if str(day) == str(cell) else None
    return None


def _code(column: Category, cell: object) -> int:
    if cell is None:
        return column.missing_code
    return column.vocabulary.find(cell) if isinstance(cell, str | int) else -1
