"""Rows that are copies of each other. Across a split, they would score what was memorised."""

import numpy as np

from jaxffn.data.columns import useless_by_sample
from jaxffn.data.statistics import TrainingRows
from jaxffn.data.targets import targets_of
from jaxffn.errors import log
from jaxffn.spec.schema import Spec
from jaxffn.tables.table import Column, Table
from jaxffn.text import counted

CHANCE = 0.25
"""Equal rows are copies if chance would give them under this share of their repeats."""
MOST_WEIGHED = 32  # columns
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
    expected = _expected_twins(columns[:MOST_WEIGHED])
    unlikely = expected[rows] < CHANCE * (np.bincount(firsts)[firsts] - 1)
    order = np.argsort(firsts[unlikely], kind="stable")
    rows, firsts = rows[unlikely][order], firsts[unlikely][order]
    later, targets = rows != firsts, targets_of(table).columns.values()
    agree = np.all([one.values[rows] == one.values[np.roll(rows, 1)] for one in targets], axis=0)
    by_chance = expected[expected < CHANCE].sum() / 2
    if later.sum() <= 3 * by_chance or agree[later].mean() < 0.95:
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
    """But for ids and time stamps, which copies may differ in."""
    unused = set(spec.data.exclude).difference(spec.data.feature_columns) if spec.data else ()
    names = [name for name in table.names if name not in unused]
    if table.array_width is None:
        ids = useless_by_sample(TrainingRows(table, np.arange(len(table))), names)
        names = [name for name in names if name not in ids]
    undated = [name for name in names if table.columns[name].kind != "date"]
    if len(undated) > 1 and not (spec.data and spec.data.time):
        names = undated
    # They are shuffled, since the first are often alike.
    return [table.columns[names[i]] for i in np.random.default_rng(0).permutation(len(names))]


def _bits(column: Column) -> np.ndarray:
    """Equal for equal values."""
    values = column.values
    if values.dtype.kind == "f":
        return np.where(np.isnan(values), np.nan, values.astype(float) + 0.0).view(np.uint64)
    return np.where(column.missing, 2**63, values.astype(np.uint64))


def _mixed(hashes: np.ndarray, column: Column) -> np.ndarray:
    hashes = (hashes ^ _bits(column)) * _MIXER
    return hashes ^ hashes >> 32


def _repeated(columns: list[Column], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose values occur more than once, and for each the first row that has them."""
    rows, hashes = np.arange(count if columns else 0), np.zeros(count, np.uint64)
    for number, column in enumerate(columns, 1):
        hashes = _mixed(hashes, column.take(rows))
        if number.bit_count() == 1 or number == len(columns):  # most tables are settled early
            ordered = np.sort(hashes)
            tied = np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])
            rows, hashes = rows[tied], hashes[tied]
        if not len(rows):
            break
    _, firsts, sets = np.unique(hashes[: len(rows)], return_index=True, return_inverse=True)
    return rows, rows[firsts[sets]]


def _expected_twins(columns: list[Column]) -> np.ndarray:
    """For each row, how many others independent columns would make equal to it."""
    count = len(columns[0].values)
    each = [np.unique(_bits(one), return_inverse=True, return_counts=True)[1:] for one in columns]
    hashes, chances, sets, measures = np.zeros(count, np.uint64), np.ones(count), 0, []
    for i in np.argsort([-len(counts) for _, counts in each], kind="stable").tolist():
        (codes, counts), column = each[i], columns[i]
        hashes = _mixed(hashes, column)
        sets, before = len(np.unique(hashes)), sets
        if column.kind == "number" and (column.values % 1 > 0).any():
            measures.append(counts[codes])
        elif sets > before:  # or else the others decide it, as a code does its name
            chances *= counts[codes] / count
    _, codes, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    for alike in measures:  # which, unlike a category, only chance gives to several rows
        chances *= (alike - sizes[codes] + 1e-3) / count
    return count * chances
