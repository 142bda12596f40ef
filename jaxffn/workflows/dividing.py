"""Divides the rows into those to train, validate and test on, in memory or in a stream."""

import math
import tempfile
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import IO, Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxffn.batch import Batch, Categories, dense
from jaxffn.data import roles, sampling
from jaxffn.data.encoding import Encoding
from jaxffn.data.splits import Split, Splitter, validation_share
from jaxffn.data.statistics import TrainingRows
from jaxffn.data.targets import settle_task
from jaxffn.errors import DataError, SpecError, log
from jaxffn.spec.loader import override
from jaxffn.spec.schema import Spec, Task
from jaxffn.spec.variations import variants
from jaxffn.tables.request import Share
from jaxffn.tables.sources import Chunks, Source, Streaming, keep, open_table
from jaxffn.tables.table import Table
from jaxffn.training.batches import AUTO_BATCHES, plan_of
from jaxffn.training.devices import from_each_host

FEWEST_FOLDS = 7
"""With fewer, members lose too many of their training rows."""


class Examples(NamedTuple):
    """A source that has been read, and the names of its targets."""

    chunks: Chunks
    targets: tuple[str, ...]
    encoding: Encoding | None
    """The one that it was read for, if that is not to be fitted."""
    until: float = math.inf
    """The latest time of the rows that count."""

    def task(self, spec: Spec) -> Task:
        """The one that the spec states, or that the targets imply."""
        if spec.task:
            return spec.task
        if self.chunks.streamed:
            return settle_task(spec, _sample(spec, self).table)
        (table,) = self.chunks
        return settle_task(spec, roles.as_examples(spec, table, self.targets, self.encoding))

    def with_roles(self, spec: Spec, skipped: Counter[str]) -> Iterator[Table]:
        for chunk in self.chunks:
            if len(chunk):
                chunk, lacking = roles.with_roles(spec, chunk, self.targets, self.encoding)
                skipped.update(lacking)
                if self.until < math.inf:
                    chunk = chunk.take(np.flatnonzero(roles.times_of(spec, chunk) <= self.until))  # type: ignore[operator]
                if len(chunk) or self.until == math.inf:
                    yield chunk


@contextmanager
def open_examples(
    spec: Spec, source: Source, encoding: Encoding | None = None
) -> Iterator[Examples]:
    source, train = roles.own_source(spec, source), spec.train
    wanted = spec.data.stream if spec.data else None
    enough = math.inf
    if train.optimizer.name == "lbfgs":
        wanted = False
    elif train.steps and train.batch_size != "full":
        batch = max(AUTO_BATCHES.values()) if train.batch_size == "auto" else train.batch_size
        enough = train.steps * batch + 2 * train.validation_rows
    share = Share(jax.process_index(), jax.process_count())
    streaming = Streaming(wanted, share, from_each_host, enough)
    with open_table(source, roles.examples_request(spec, source, encoding), streaming) as chunks:
        yield Examples(chunks, roles.target_names(spec, source, encoding), encoding)


class Parts(NamedTuple):
    """The rows that stay in memory."""

    tables: list[Table]
    splits: list[Split]
    """Row numbers into those tables, one after another: for each fold, or for all members."""
    test: Table | None
    groups: np.ndarray | None
    """Equal for those of their rows that stay together."""
    stream: "Spool | None" = None


class Division(Protocol):
    spec: Spec
    """With its task."""
    training: TrainingRows
    size: int
    """How many rows the source has, whether or not they are used; 0 for a stream."""

    def parts(self, stack: ExitStack, encode: Callable[[Table], Batch]) -> Parts:
        """`encode` is for the rows that must go to a disk."""

    def backtest(self, spec: Spec) -> "Division":
        """The rows but for the test's, divided anew by this spec."""


def divide(spec: Spec, examples: Examples, own_validation: bool) -> Division:
    if examples.chunks.streamed:
        return Streamed(spec, examples, own_validation)
    (table,) = examples.chunks
    size = int(table.positions[-1]) + 1 if len(table) else 0
    table = roles.as_examples(spec, table, examples.targets, examples.encoding)
    spec = spec if examples.encoding else with_task(spec, table)
    return InMemory(spec, table, np.arange(len(table)), own_validation, size)


def with_task(spec: Spec, table: Table) -> Spec:
    task = settle_task(spec, table)
    return spec if spec.task else override(spec, {"task": task})


def with_unit_weights(table: Table, unit: float | None = None) -> Table:
    """Only the weights' ratios count, and float32 may not hold their size."""
    if table.weights is None:
        return table
    return replace(table, weights=table.weights / (unit or table.weights.max()))


class InMemory:
    def __init__(
        self, spec: Spec, table: Table, rows: np.ndarray, own_validation: bool, size: int = 0
    ) -> None:
        self.spec, self._table, self.size = spec, with_unit_weights(table), size
        self._splitter, share = Splitter(spec, table), validation_share(spec, own_validation)
        self._rows, self.test = self._splitter.tested(rows)
        self.splits = self._splitter.validated(self._rows, share, _folds(spec, len(self._rows)))
        train = self.splits[0].train if len(self.splits) == 1 else self._rows
        self.training = TrainingRows(self._table, train)

    def parts(self, stack: ExitStack, encode: Callable[[Table], Batch]) -> Parts:
        test = self._table.take(self.test) if len(self.test) else None
        groups = self._splitter.groups if len(self.splits[0].held_out) else None
        return Parts([self._table], self.splits, test, groups)

    def backtest(self, spec: Spec) -> "InMemory":
        return InMemory(spec, self._table, self._rows, False)


def _folds(spec: Spec, rows: int) -> int:
    """An ensemble's. They are fewer than it asks for, if its budget can then train on all."""
    train = spec.train
    if not train.ensemble:
        return 1
    trains = [variant.train for variant in variants(spec)] if train.budget else []
    for folds in range(train.ensemble.folds, FEWEST_FOLDS - 1, -1) if trains else ():
        steps = sum(plan_of(one, [max(rows - rows // folds, 1)]).total for one in trains)
        if round(train.budget / steps) >= folds:
            return folds
    return train.ensemble.folds


def _sample(spec: Spec, examples: Examples) -> sampling.Sample:
    """Of all hosts' rows."""
    skipped: Counter[str] = Counter()
    own = sampling.sampled(spec, examples.with_roles(spec, skipped), jax.process_index())
    samples = [one for one in from_each_host(own) if one and one.total]
    if not samples:
        raise DataError("There are no rows with a target and a weight to learn from.")
    roles.note_skipped(sum(from_each_host(skipped), Counter()))
    return sampling.merged(spec, samples)


class Streamed:
    """A sample settles the split. Every epoch then reads the encoded rows from a scratch file."""

    size = 0

    def __init__(self, spec: Spec, examples: Examples, own_validation: bool) -> None:
        if spec.train.batch_size == "full" or spec.train.optimizer.name == "lbfgs":
            raise SpecError("A stream cannot be one batch. Set train.batch_size to a number.")
        sample, self._examples = _sample(spec, examples), examples
        self._unit = 1.0 if 1e-12 < sample.heaviest < 1e12 else sample.heaviest
        self.spec = spec if examples.encoding else with_task(spec, sample.table)
        self._cuts = sampling.cuts_of(self.spec, sample, own_validation)
        rows = np.flatnonzero(
            sample.drawn & (self._cuts.places(sample.keys, sample.table) == sampling.TRAIN)
        )
        if not len(rows):
            raise DataError("No rows are left to train on. Add rows, or lower train.validation.")
        stream = None if sample.drawn.sum() == sample.total else self._training_chunks
        table = with_unit_weights(sample.table, self._unit)
        self.training = TrainingRows(table, rows, stream, from_each_host)

    def _placed(self) -> Iterator[tuple[Table, np.ndarray]]:
        """Each chunk, and what each of its rows is for."""
        random = sampling.key_generator(self.spec, jax.process_index())
        for chunk in self._examples.with_roles(self.spec, Counter()):
            chunk = with_unit_weights(chunk, self._unit)
            places = self._cuts.places(sampling.split_keys(self.spec, chunk, random), chunk)
            yield chunk, np.where(chunk.row_weights > 0, places, sampling.UNUSED)

    def _training_chunks(self) -> Iterator[tuple[Table, np.ndarray]]:
        return ((chunk, np.flatnonzero(at == sampling.TRAIN)) for chunk, at in self._placed())

    def parts(self, stack: ExitStack, encode: Callable[[Table], Batch]) -> Parts:
        spool = Spool(stack.enter_context(tempfile.TemporaryFile()))
        held: dict[int, list[Table]] = {sampling.VALIDATION: [], sampling.TEST: []}
        for chunk, places in self._placed():
            for place, kept in held.items():
                if (places == place).any():
                    kept.append(chunk.take(np.flatnonzero(places == place)))
            train = np.flatnonzero(places == sampling.TRAIN)
            if len(train):
                spool.append(encode(chunk if len(train) == len(chunk) else chunk.take(train)))
        spool.counts = tuple(from_each_host(spool.count))
        log.info("Streaming %s training rows.", f"{sum(spool.counts):,}")
        everyone = from_each_host(held)
        validation, test = ([t for own in everyone for t in own[place]] for place in held)
        splits = [Split(np.arange(0), np.arange(sum(map(len, validation))))]
        groups: Any = [roles.groups_of(self.spec, table) for table in validation]
        groups = np.concatenate(groups) if groups and groups[0] is not None else None
        return Parts(validation, splits, Table.concatenate(test) if test else None, groups, spool)

    def backtest(self, spec: Spec) -> "Streamed":
        return Streamed(spec, self._examples._replace(until=-self._cuts.test), False)


class Spool:
    """One host's encoded training rows, in a scratch file."""

    def __init__(self, file: IO[bytes]) -> None:
        self.count = 0
        self.counts: tuple[int, ...] = ()
        self.weigh: Callable[[Batch], Batch] = lambda batch: batch
        """Adds the class weights as rows are read."""
        self._file, self._lock = file, threading.Lock()
        self._record: np.dtype[Any] = np.dtype([(name, bool) for name in Batch._fields])

    def append(self, batch: Batch) -> None:
        fields = zip(Batch._fields, batch, strict=True)
        self._record = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in fields])
        records = np.empty(len(batch.weight), self._record)
        for name, array in zip(Batch._fields, batch, strict=True):
            records[name] = array
        keep(records.view(np.uint8), self._file)
        self.count += len(records)

    def read(self, starts: np.ndarray, stops: np.ndarray) -> Batch:
        return self.weigh(self._read(starts, stops))

    def _read(self, starts: np.ndarray, stops: np.ndarray) -> Batch:
        records = np.empty((stops - starts).sum(), self._record)
        parts = np.split(records, np.cumsum(stops - starts))
        with self._lock:
            for start, part in zip(starts.tolist(), parts, strict=False):
                self._file.seek(start * records.itemsize)
                self._file.readinto(part.view(np.uint8))  # type: ignore[attr-defined]
        return Batch(*(records[name] for name in Batch._fields))

    def checksum(self, categories: Categories) -> int:
        """Of the rows as the network sees them."""
        checksum = 0
        for start in range(0, self.count, 1024):
            rows = self._read(np.array([start]), np.array([min(start + 1024, self.count)]))
            x = dense(np, rows.numbers, rows.codes, categories)
            records = np.column_stack([x, rows.y.astype(x.dtype), rows.weight])
            checksum = zlib.crc32(np.ascontiguousarray(records).data, checksum)
        return checksum
