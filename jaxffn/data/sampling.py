"""A seeded, capped sample from across a stream, and which of the stream's rows are held out."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxffn.data.roles import groups_of, times_of
from jaxffn.data.splits import validation_share
from jaxffn.data.statistics import GOLDEN
from jaxffn.data.targets import targets_of
from jaxffn.errors import DataError
from jaxffn.spec.schema import Spec
from jaxffn.tables.request import SHARE_ROWS
from jaxffn.tables.table import Table

SAMPLE_ROWS = 100_000
SAMPLE_VALUES = 2_000_000
MOST_CLASSES = 20_000
TEST, VALIDATION, TRAIN, UNUSED = range(4)
HELD_OUT = (TEST, VALIDATION)


class Sample(NamedTuple):
    table: Table
    keys: np.ndarray
    """Each row's `split_keys`."""
    lots: np.ndarray
    """The rows with the lowest lots are drawn. The lot of a row that was not is infinite."""
    firsts: np.ndarray
    """Whether the row is the first of its class, and so is kept even if it was not drawn."""
    lowest: np.ndarray
    """The lowest keys in the whole stream, in order: enough to say exactly which are held out."""
    total: int
    """The number of rows in the stream that have any weight."""
    heaviest: float

    @property
    def drawn(self) -> np.ndarray:
        return np.isfinite(self.lots)


def split_keys(spec: Spec, chunk: Table, random: np.random.Generator) -> np.ndarray:
    """A number for each row. The lowest are held out: the newest, whole groups, or any."""
    groups, times = groups_of(spec, chunk), times_of(spec, chunk)
    if times is not None:
        if groups is not None:
            raise DataError("A stream is split by `data.time` or by `data.group`. Keep one.")
        return -times.astype(float)
    if groups is not None:
        odd = np.random.default_rng(spec.train.seed).integers(2**63, dtype=np.uint64) * 2 + 1
        return groups.view(np.uint64) * odd / 2**64
    return random.random(len(chunk))


def key_generator(spec: Spec, share: int) -> np.random.Generator:
    return np.random.default_rng([spec.train.seed, share])


def sampled(spec: Spec, chunks: Iterable[Table], share: int) -> Sample:
    """A uniform sample of one share's chunks, and a row of every class, however rare."""
    for_keys = key_generator(spec, share)
    for_lots = np.random.default_rng([spec.train.seed, share, 1])
    parts: list[Sample] = []
    labels: set[object] = set()
    lot_limit, key_limit, rows_waiting, keys_waiting = 1.0, np.inf, 0, 0
    for chunk in chunks:
        keys, lots = split_keys(spec, chunk, for_keys), for_lots.random(len(chunk))
        weights, room = chunk.row_weights, _room(spec, chunk)
        lots[(weights == 0) | (lots >= lot_limit)] = np.inf
        firsts = np.zeros(len(chunk), bool)
        if spec.implied_task != "regression":
            firsts[_firsts(chunk, labels)] = True
        kept = np.flatnonzero(np.isfinite(lots) | firsts)
        lowest = keys[(weights > 0) & (keys < key_limit)]
        total, heaviest = int(np.count_nonzero(weights)), weights.max(initial=0)
        parts.append(
            Sample(chunk.take(kept), keys[kept], lots[kept], firsts[kept], lowest, total, heaviest)
        )
        rows_waiting, keys_waiting = rows_waiting + len(kept), keys_waiting + len(lowest)
        if len(parts) > 256 or rows_waiting > room / 2 or keys_waiting > _most_keys(spec):
            whole = merged(spec, parts)
            parts, rows_waiting, keys_waiting = [whole], 0, 0
            if whole.drawn.sum() == room:
                lot_limit = whole.lots[whole.drawn].max()
            if len(whole.lowest) == _most_keys(spec):
                key_limit = whole.lowest[-1]
    return merged(spec, parts)


def _firsts(chunk: Table, labels: set[object]) -> np.ndarray:
    """The first row of each class that is not among the labels. Those then join them."""
    column, *others = targets_of(chunk).columns.values()
    if others or len(labels) >= MOST_CLASSES:
        return np.arange(0)
    column = column.as_category()
    if labels.issuperset(column.labels):
        return np.arange(0)
    present, places = np.unique(column.values, return_index=True)
    new = [i for i, code in enumerate(present) if column.labels[code] not in labels][:MOST_CLASSES]
    labels.update(column.labels[code] for code in present[new])
    return places[new]


def merged(spec: Spec, samples: Sequence[Sample]) -> Sample:
    tables, keys, lots, firsts, lowest, totals, heaviest = zip(*samples, strict=True)
    table = Table.concatenate(tables)
    all_lots, all_firsts = np.concatenate(lots), np.concatenate(firsts)
    all_lots[np.argsort(all_lots)[_room(spec, table) :]] = np.inf
    kept = np.flatnonzero(np.isfinite(all_lots) | all_firsts)
    return Sample(
        table=table.take(kept),
        keys=np.concatenate(keys)[kept],
        lots=all_lots[kept],
        firsts=all_firsts[kept],
        lowest=np.sort(np.concatenate(lowest))[: _most_keys(spec)],
        total=sum(totals),
        heaviest=max(heaviest),
    )


def _most_keys(spec: Spec) -> int:
    return 2 * spec.train.validation_rows + 1  # the test rows, the validation rows and one more


def _room(spec: Spec, table: Table) -> int:
    width = len(table.columns) - bool(spec.data and spec.data.group)
    return max(2000, min(SAMPLE_ROWS, SAMPLE_VALUES // max(width, 1)))


class Cuts(NamedTuple):
    """Rows whose keys lie below `test` are for the test, and others below `validation` for that."""

    test: float
    validation: float
    spared: np.ndarray
    """Keys that stay in training, which would otherwise lack a class."""
    scattered: float | None = None
    """Under a backtest, the share of the other rows that validate, whatever their keys."""

    def places(self, keys: np.ndarray, table: Table) -> np.ndarray:
        """TEST, VALIDATION or TRAIN for each row of a table."""
        trains = keys >= self.validation
        if self.scattered is not None:
            lots = table.row_numbers % SHARE_ROWS * GOLDEN % 1
            trains = (keys >= self.test) & (lots >= self.scattered)
        places = (keys >= self.test).astype(np.int8) + trains
        return np.where(np.isin(keys, self.spared), TRAIN, places)


def cuts_of(spec: Spec, sample: Sample, own_validation: bool) -> Cuts:
    keys, taken, bounds = sample.lowest, 0, [-np.inf]
    for share in spec.test_share, validation_share(spec, own_validation):
        if share:
            wanted = min(max(round(share * (sample.total - taken)), 1), spec.train.validation_rows)
            # Equal keys stay together: in training, unless nothing else would be held out.
            below = np.searchsorted(keys, keys[min(taken + wanted, len(keys) - 1)])
            taken = int(below if below > taken else np.searchsorted(keys, keys[taken], "right"))
            if taken == sample.total:
                raise DataError(
                    "The stream has too few rows, groups or times to hold some out and still train "
                    "on the rest. Set `train.validation: 0` (and `data.test: 0`), or name a file."
                )
            if taken == len(keys):
                raise DataError(
                    "One value of `data.group` or `data.time` has far more rows than may be held "
                    "out. Raise train.validation_rows."
                )
        bounds.append(keys[taken] if share else bounds[-1])
    cuts = Cuts(bounds[1], bounds[2], keys[:0])
    if spec.has_backtest:
        tested = int(np.searchsorted(keys, cuts.test))
        return cuts._replace(scattered=(taken - tested) / (sample.total - tested))
    if spec.task != "classification" or (spec.data and spec.data.time):
        return cuts
    labels = next(iter(targets_of(sample.table).columns.values())).values
    trained = labels[cuts.places(sample.keys, sample.table) == TRAIN]
    return cuts._replace(spared=sample.keys[sample.firsts & ~np.isin(labels, trained)])
