"""Rows that are copies of each other. Across a split, they would score what was memorised."""

import numpy as np

from jaxffn.data.columns import useless_by_sample
from jaxffn.data.statistics import TrainingRows
from jaxffn.data.targets import targets_of
from jaxffn.errors import log
from jaxffn.spec.schema import Spec
from jaxffn.tables.table import Column, Table
from jaxffn.text import counted

CHANCE = 0.01
"""Rows are copies if a table of this size should hold fewer like them than this."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def copies_of(spec: Spec, table: Table) -> np.ndarray | None:
    """For each row, the first row that it is a copy of, or itself. None if there are no copies.

    Rows of a few discrete columns repeat by nature, and new rows will repeat them too. So equal
    inputs count only where chance would not give them, and where the targets repeat with them.
    """
    columns = _inputs(spec, table)
    rows, firsts = _repeated(columns, len(table))
    if not len(rows) or len(table) - np.count_nonzero(rows != firsts) < len(table) / 20:
        return None
    unlikely = _are_unlikely(columns, firsts)
    rows, firsts = rows[unlikely], firsts[unlikely]
    targets = targets_of(table).columns.values()
    agree = np.all([column.values[rows] == column.values[firsts] for column in targets], axis=0)
    later = rows != firsts
    if not later.any() or agree[later].mean() < 0.95:
        return None
    log.warning(
        "Found %s of other rows. Each stays on its original's side of every split, so that no "
        "score rests on a row that was trained on.",
        counted(int(later.sum()), "copy", "copies"),
    )
    originals = np.arange(len(table))
    originals[rows] = firsts
    return originals


def _inputs(spec: Spec, table: Table) -> list[Column]:
    """But for ids, which copies may differ in. Shuffled, since the first are often alike."""
    names = [name for name in table.names if not (spec.data and name in spec.data.exclude)]
    if table.array_width is None:
        ids = useless_by_sample(TrainingRows(table, np.arange(len(table))), names)
        names = [name for name in names if name not in ids]
    return [table.columns[names[i]] for i in np.random.default_rng(0).permutation(len(names))]


def _bits(column: Column) -> np.ndarray:
    """Equal for equal values."""
    values = column.values
    if values.dtype.kind == "f":
        return np.where(np.isnan(values), np.nan, values.astype(float) + 0.0).view(np.uint64)
    return np.where(column.missing, 2**63, values.astype(np.uint64))


def _repeated(columns: list[Column], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose values occur more than once, and for each the first row that has them."""
    rows, hashes = np.arange(count if columns else 0), np.zeros(count, np.uint64)
    for number, column in enumerate(columns, 1):
        hashes = (hashes ^ _bits(column.take(rows))) * _MIXER
        hashes ^= hashes >> 32
        if number.bit_count() == 1 or number == len(columns):  # most tables are settled early
            ordered = np.sort(hashes)
            tied = np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])
            rows, hashes = rows[tied], hashes[tied]
        if not len(rows):
            break
    _, firsts, sets = np.unique(hashes[: len(rows)], return_index=True, return_inverse=True)
    return rows, rows[firsts[sets]]


def _are_unlikely(columns: list[Column], firsts: np.ndarray) -> np.ndarray:
    """Whether independent columns would hardly give each set of equal rows its values."""
    originals, sets, sizes = np.unique(firsts, return_inverse=True, return_counts=True)
    count = len(columns[0].values)
    expected = np.full(len(originals), float(count))
    for column in columns:
        bits = _bits(column)
        ordered, own = np.sort(bits), bits[originals]
        alike = np.searchsorted(ordered, own, "right") - np.searchsorted(ordered, own)
        # A category may well belong to one set alone. A measurement recurs only by chance.
        is_measured = column.kind == "number" and (column.values[originals] % 1 > 0).any()
        expected *= (alike - sizes + CHANCE / 2 if is_measured else alike) / count
        if (expected < CHANCE).all():
            break
    return (expected < CHANCE)[sets]
