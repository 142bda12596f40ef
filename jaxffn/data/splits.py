"""Which rows are held out. Every result is a sorted array of row numbers into the table."""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxffn.data.copies import copies_of
from jaxffn.data.roles import groups_of, times_of
from jaxffn.data.targets import targets_of
from jaxffn.errors import DataError
from jaxffn.spec.schema import Spec
from jaxffn.tables.table import Table


class Split(NamedTuple):
    train: np.ndarray
    held_out: np.ndarray


def validation_share(spec: Spec, own_validation: bool) -> float:
    share = spec.train.validation
    return 0.0 if own_validation or isinstance(share, str) else share


class Splitter:
    """Holds out rows of one table: whole groups, and for a test the newest."""

    def __init__(self, spec: Spec, table: Table) -> None:
        self.spec, self.table, self.times = spec, table, times_of(spec, table)
        self._groups = groups_of(spec, table)

    @cached_property
    def groups(self) -> np.ndarray | None:
        """Equal for rows that stay together: those of a group, or else copies."""
        if self._groups is not None or self.spec.train.copies == "apart":
            return self._groups
        return copies_of(self.spec, self.table)

    def tested(self, rows: np.ndarray) -> Split:
        """The rows that count, without and within the test's share."""
        if self.table.weights is not None:
            rows = rows[self.table.weights[rows] > 0]
        return self._holdout(rows, self.spec.test_share, len(rows), in_order=True)

    def validated(self, rows: np.ndarray, share: float, folds: int) -> list[Split]:
        """Rows to train and to validate on: for each of so many folds, or for all members."""
        spec = self.spec
        in_order = self.times is not None and not spec.has_backtest
        if in_order or not (spec.train.ensemble and share):
            return [self._holdout(rows, share, spec.train.validation_rows, in_order)]
        # Under a budget not every fold is needed, so a few rows or groups get as many as they can.
        for count in range(folds, 2, -1) if spec.train.budget else ():
            with suppress(DataError):
                return self.folds(rows, count, in_order=False)
        return self.folds(rows, 2 if spec.train.budget else folds, in_order=False)

    def _holdout(self, rows: np.ndarray, share: float, most: int, in_order: bool) -> Split:
        """Hold out about `share` of the rows, and no more than `most` unless groups demand it."""
        rows = np.sort(rows, kind="stable")  # quick where they are in order already
        if share == 0:
            return Split(rows, rows[:0])
        units = _Units(self, rows, in_order)
        wanted = min(share * len(rows), most)
        held = np.zeros(len(units.sizes), bool)
        if len(held) > 1 and wanted > 0.999:
            order = np.arange(len(held))[::-1] if units.timed else units.interleaved()
            if self.times is not None and not in_order:  # the very newest are all trained on
                newest = self.times[rows] > np.quantile(self.times[rows], 0.95)
                order = order[np.argsort(np.isin(order, units.of_row[newest]), kind="stable")]
            count = np.abs(np.cumsum(units.sizes[order[:-1]]) - wanted).argmin() + 1
            held[order[:count]] = True
        train, out = units.split(held)
        if not len(out):
            raise DataError(
                f"{units} are too few to hold some out and still train on the rest. Add rows, "
                "or set `train.validation: 0` (and `data.test: 0`) to train on all of them."
            )
        return Split(train, out)

    def folds(self, rows: np.ndarray, k: int, in_order: bool = True) -> list[Split]:
        """`k` splits that hold out different rows. With times, each trains on the past alone.

        A class's only row, or only group, is never held out.
        """
        rows = np.sort(rows, kind="stable")  # quick where they are in order already
        units = _Units(self, rows, in_order)
        count, splits = len(units.sizes), []
        if units.timed and count > k:
            steps = np.arange(1, k + 1)
            starts = np.searchsorted(np.cumsum(units.sizes), len(rows) * steps / (k + 1), "right")
            # However uneven the units are, every period gets at least one.
            starts = np.maximum.accumulate(np.clip(starts - steps, 0, count - k - 1)) + steps
            period = np.searchsorted(starts, units.of_row, "right")
            splits = [Split(rows[period < step], rows[period == step]) for step in steps]
        elif not units.timed and count >= k:
            fold = np.empty(count, np.int32)
            laps, place = np.divmod(np.arange(count), k)
            if units.grouped:
                place = np.where(laps % 2, k - 1 - place, place)  # To and fro, to even out sizes.
            fold[units.by_class(largest_first=True)] = place
            splits = [units.split(fold == number) for number in range(k)]
        if not splits or not all(len(held) for _, held in splits):
            raise DataError(
                f"{units} are too few for {k} folds. Add rows, or set fewer `folds` "
                "(in `train.ensemble` or `search`)."
            )
        return splits


class _Units:
    """The sets of rows that stay together: single rows, groups, or moments in order of time."""

    def __init__(self, splitter: Splitter, rows: np.ndarray, in_order: bool) -> None:
        spec, table, groups = splitter.spec, splitter.table, splitter.groups
        times = splitter.times if in_order else None
        self.rows, self.seed = rows, spec.train.seed
        self.grouped, self.timed = groups is not None, times is not None
        self.of_row, self.noun = np.arange(len(rows)), "rows"
        if groups is not None:
            self.of_row = _ranks(groups[rows])
            self.noun = (
                "groups of `data.group`" if spec.data and spec.data.group else "distinct rows"
            )
        if times is not None:
            first = np.full(len(rows), len(rows))  # A group is as new as its first row.
            np.minimum.at(first, self.of_row, _ranks(times[rows]))
            self.of_row, self.noun = _ranks(first[self.of_row]), "distinct values of `data.time`"
        self.sizes = np.bincount(self.of_row)
        self.classes = np.zeros(len(rows), np.intp)
        if spec.task == "classification" and not self.timed:
            columns = [column.values[rows] for column in targets_of(table).columns.values()]
            self.classes = _ranks(columns[0] if len(columns) == 1 else np.argmax(columns, axis=0))
        self.counts = np.bincount(self.classes)
        # A group goes with its rarest class, which is the hardest to spread evenly.
        self.strata = np.full(len(self.sizes), len(self.counts))
        rarity = np.argsort(np.argsort(self.counts, kind="stable"))
        np.minimum.at(self.strata, self.of_row, rarity[self.classes])

    def __str__(self) -> str:
        if len(self.rows) == 1:
            return "The rows (1 sample)"
        classes = f" in {len(self.counts)} classes" if len(self.counts) > 1 else ""
        return f"{len(self.sizes)} {self.noun}{classes}"

    def by_class(self, largest_first: bool = False) -> np.ndarray:
        order = np.random.default_rng(self.seed).permutation(len(self.sizes))
        if largest_first:
            order = order[np.argsort(-np.log2(self.sizes[order]).astype(np.int8), kind="stable")]
        strata = self.strata.astype(np.min_scalar_type(len(self.counts)))  # For a radix sort.
        return order[np.argsort(strata[order], kind="stable")]

    def interleaved(self) -> np.ndarray:
        """A random order in which every beginning holds the classes in proportion."""
        order = self.by_class()
        sizes, strata = self.sizes[order], self.strata[order]
        totals = np.bincount(strata, sizes)
        middles = np.cumsum(sizes) - sizes / 2 - (np.cumsum(totals) - totals)[strata]
        return order[np.argsort(middles / totals[strata], kind="stable")]

    def split(self, held: np.ndarray) -> Split:
        """Hold out these units, but for any that training needs in order to see every class."""
        out = held[self.of_row]
        lost = np.bincount(self.classes[out], minlength=len(self.counts)) == self.counts
        for number in np.flatnonzero(lost):
            units = self.of_row[self.classes == number]
            if held[units].all():
                held[units[self.sizes[units].argmin()]] = False
        out = held[self.of_row] if lost.any() else out
        return Split(self.rows[~out], self.rows[out])


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]
