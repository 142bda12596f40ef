"""Rows that are not data: further headers, units and totals."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from jaxffn.errors import DataError, log
from jaxffn.tables import dates
from jaxffn.tables.numerals import MARKS, amount, marks_of
from jaxffn.tables.request import SHARE_ROWS, VERBATIM, Request, fold, setting
from jaxffn.tables.table import Column, Table

LABEL = r"(?i)^.{0,30}\b(sub-? ?)?totals?\b.{0,30}$|^\s*(sum|summe|gesamt|all|overall):?\s*$"
"""What may label a total, if its numbers bear that out."""
_SURE_LABEL = re.compile(r"(?i)\s*((grand |sub-? ?)?totals?|sum):?\s*")
_TOTALS = "holds the totals of the others"


def report(extra: dict[int, str], where: Callable[[int], str], request: Request) -> None:
    """Refuse the rows in `extra`, which says what is wrong at each position, or give notice."""
    for position in sorted(extra)[:5]:
        problem = f"{where(position)}: this row {extra[position]}"
        if request.format.extra_rows == "refuse":
            raise DataError(
                f"{problem}. Remove it, or {setting('extra_rows', 'skip')}; data.skip_footer "
                "also leaves out a file's last lines. If it is data, set data.extra_rows to keep."
            )
        log.warning("%s, and is left out.", problem)
    if len(extra) > 5:
        log.warning("Left out %d more rows that are not data.", len(extra) - 5)


def without(chunk: Table, extra: dict[int, str]) -> Table:
    if not extra:
        return chunk
    return chunk.take(np.flatnonzero(~np.isin(chunk.row_numbers, list(extra))))


def out_of_place(chunk: Table, request: Request, at_top: bool) -> dict[int, str]:
    """The rows of an untyped chunk whose text gives them away, by their positions."""
    texts = {name: c for name, c in chunk.columns.items() if c.kind == "text" and name != VERBATIM}
    if not texts or len(chunk) < 2:
        return {}
    found: dict[int, str] = {}
    among_values = {name: column for name, column in texts.items() if _holds_values(column)}
    for column in among_values.values():
        rows = _rows_with(column, [bool(_SURE_LABEL.fullmatch(label)) for label in column.labels])
        found |= dict.fromkeys(rows, _TOTALS)
    if at_top:
        units = _units(chunk, among_values.values(), request)
        found |= dict.fromkeys(units, "holds units or names")
    named = [name for name in chunk.columns if name not in chunk.unnamed and name[0] != "\0"]
    echoes: Counter[int] = Counter()
    if 2 * len(texts) > len(named):
        for name in texts.keys() & named:
            labels = (label.strip("\ufeff") for label in texts[name].labels)
            echoes.update(_rows_with(texts[name], [fold(text) == fold(name) for text in labels]))
    for row, count in echoes.items():
        if count > max(1, len(named) / 2) or (count == len(named) and among_values):
            found[row] = "repeats the names of the header"
    return {int(chunk.positions[row]): problem for row, problem in found.items()}


def _rows_with(column: Column, chosen: list[bool]) -> list[int]:
    """The rows that hold one of the chosen labels."""
    return np.flatnonzero(np.array([*chosen, False])[column.values]).tolist() if any(chosen) else []


def _is_value(cell: str) -> bool:
    return bool(amount(cell) or dates.readings(cell, None))


def _holds_values(column: Column) -> bool:
    """Whether most of its first cells are numbers or dates."""
    cells = [column.labels[code].strip() for code in column.values[:20].tolist() if code >= 0]
    cells = [cell for cell in cells if cell not in MARKS]
    return 2 * sum(map(_is_value, cells)) > len(cells)


def _units(chunk: Table, columns: Iterable[Column], request: Request) -> Iterator[int]:
    """The first rows, while they have words but no value in the columns of numbers and dates."""
    marks = marks_of(request.format)
    typed = [column for column in chunk.columns.values() if not column.is_coded]
    for row in range(min(3, len(chunk) - 2)):
        cells = [str(column.cell(row) or "").strip() for column in columns]
        words = [cell for cell in cells if cell not in marks]
        if not words or any(map(_is_value, words)):
            return
        if any(column.cell(row) is not None for column in typed):
            return
        texts = [c for c in chunk.columns.values() if c.is_coded and c.cell(row) not in marks]
        if len(set(words)) == 1 and not all(_is_lone(column, row) for column in texts):
            return  # a word that comes again is a category, or stands for a missing value
        yield row


def _is_lone(column: Column, row: int) -> bool:
    return column.values[row] < 0 or np.count_nonzero(column.values == column.values[row]) == 1


def _labelled(chunk: Table) -> np.ndarray:
    """For each row of an untyped chunk: 0, 1 if it has a label that a total may have, 2 if sure."""
    levels, pattern = np.zeros(len(chunk), np.int8), re.compile(LABEL)
    for column in chunk.columns.values():
        labels = list(map(str, column.labels))
        if re.search(r"total|sum|gesamt|all\b", "\n".join(labels).lower()):
            own = [bool(pattern.search(t)) + bool(_SURE_LABEL.fullmatch(t)) for t in labels]
            levels = np.maximum(levels, np.array([*own, 0], np.int8)[column.values])
    return levels


@dataclass
class _Sums:
    """For each column of numbers of some rows, and the values of those that may be their total."""

    rows: int = 0
    moments: np.ndarray = field(default_factory=lambda: np.zeros((3, 1)))
    """How many are not zero, their sum, and the sum of their squares."""
    largest: dict[int, np.ndarray] = field(default_factory=dict)

    def add(self, other: "_Sums") -> None:
        self.rows += other.rows
        self.moments = self.moments + other.moments
        self.largest |= other.largest

    def totals(self) -> Iterator[int]:
        """Among small whole numbers, zeros or equal values, a row could match by chance."""
        nonzero, sums, squares = self.moments
        dense = nonzero >= max(5, self.rows / 2)
        for position, values in self.largest.items() if dense.any() else ():
            with np.errstate(over="ignore", invalid="ignore"):
                others = sums - values
                varied = (self.rows - 1) * (squares - values**2) > others**2 * (1 + 1e-9)
                unusual = (2 * values**2 > squares) | (values != values.round(1))
                with_mean = values * (1 + 1 / (self.rows - 2))  # a row of averages beside it
                equal = _equal(values, others) | _equal(with_mean, others)
            if np.count_nonzero(equal & dense & unusual) >= 2 and (equal & varied).any():
                yield position


class Totals:
    """Finds the rows that add up others, in typed chunks that it sees one after another."""

    def __init__(self, request: Request) -> None:
        self._trust_labels = request.purpose != "model"  # there, Total may be a known category
        self._unwanted = request.format.extra_rows == "keep"
        self._all = _Sums()  # of the rows without a label
        self._files = defaultdict[str, _Sums](_Sums)
        self._labelled: list[tuple[int, int, np.ndarray, np.ndarray]] = []

    def add(self, chunk: Table, untyped: Table) -> None:
        columns = [column for column in chunk.columns.values() if column.kind == "number"]
        if self._unwanted or not columns or not len(chunk):
            return
        labels = _labelled(untyped)
        values = np.stack([column.floats() for column in columns])  # (columns, rows)
        values[~np.isfinite(values)] = 0
        rows = np.flatnonzero(labels)
        own, values[:, rows] = values[:, rows], 0
        if len(rows) and len(self._labelled) < 100_000:
            before = self._all.moments[1][:, None] + values.cumsum(1)[:, rows]
            positions = chunk.row_numbers[rows].tolist()
            self._labelled += zip(positions, labels[rows], own.T, before.T, strict=True)
        with np.errstate(over="ignore"):
            squares = np.einsum("ij,ij->i", values, values)
        moments = np.stack([np.count_nonzero(values, axis=1), values.sum(1), squares])
        votes = Counter(np.abs(values).argmax(1).tolist())
        suspects = {0, len(chunk) - 1, *dict(votes.most_common(2))}
        largest = {int(chunk.positions[row]): values[:, row].copy() for row in suspects}
        for sums in (self._all, self._files[chunk.name]):
            sums.add(_Sums(len(chunk), moments, largest))

    def found(self) -> dict[int, str]:
        """Those rows, by their positions."""
        parts = [self._all, *self._files.values()] if len(self._files) > 1 else [self._all]
        by_sums = (position for sums in parts for position in sums.totals())
        return dict.fromkeys([*self._by_label(), *by_sums], _TOTALS)

    def _by_label(self) -> list[int]:
        """A label is believed if most rows that have one add up, or if it is alone at an end."""
        adding, previous, rows = [], np.zeros(1), self._all.rows
        for position, _, values, before in self._labelled:
            equal = _equal(values, self._all.moments[1]) | _equal(values, before - previous)
            if equal.any() and 3 * equal.sum() >= np.count_nonzero(values):
                adding.append(position)
            previous = before
        if 3 * len(self._labelled) <= rows and 2 * len(adding) > len(self._labelled):
            return adding
        sure = [position for position, level, *_ in self._labelled if level == 2]
        if len(sure) != 1 or rows < 10 or not self._trust_labels:
            return []
        place = sure[0] % SHARE_ROWS
        return sure if place == 0 or place >= rows - 3 else []


def _equal(values: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """But for the rounding of what is shown."""
    size = np.abs(values)
    slack = np.where((size >= 100) & (values % 1 == 0), 0.5, 0)
    return (values != 0) & (np.abs(values - sums) <= 1e-4 * size + slack)
