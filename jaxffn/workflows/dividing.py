"""Divides the rows into those to train, validate and test on, in memory or in a stream."""

import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, groupby
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxffn.batch import Batch
from jaxffn.data import roles, sampling
from jaxffn.data.encoding import Encoding
from jaxffn.data.splits import Split, Splitter, validation_share
from jaxffn.data.statistics import TrainingRows
from jaxffn.data.targets import settle_task
from jaxffn.errors import DataError, SpecError, log
from jaxffn.spec.loader import override
from jaxffn.spec.schema import Spec, Task
from jaxffn.spec.variations import variants
from jaxffn.tables.request import SHARE_ROWS
from jaxffn.tables.sources import Chunks, Source, Streaming, open_table
from jaxffn.tables.table import Table
from jaxffn.training.batches import AUTO_BATCHES, plan_of
from jaxffn.workflows.spooling import Sharing, Spool

FEWEST_FOLDS = 7
"""With fewer, members lose too many of their training rows."""


class Examples(NamedTuple):
    """A source that has been read, and the names of its targets."""

    chunks: Chunks
    targets: tuple[str, ...]
    encoding: Encoding | None
    """The one that it was read for, if that is not to be fitted."""
    sharing: Sharing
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

    def _with_roles(self, spec: Spec, skipped: Counter[str]) -> Iterator[Table]:
        for chunk in self.chunks:
            if len(chunk):
                chunk, lacking = roles.with_roles(spec, chunk, self.targets, self.encoding)
                skipped.update(lacking)
                if self.until < math.inf:
                    chunk = chunk.take(np.flatnonzero(roles.times_of(spec, chunk) <= self.until))  # type: ignore[operator]
                if len(chunk):
                    yield chunk

    def shares(self, spec: Spec, skipped: Counter[str]) -> Iterator[tuple[int, Iterator[Table]]]:
        """The number of each of this host's shares, and its chunks with their roles."""
        chunks = self._with_roles(spec, skipped)
        return groupby(chunks, lambda chunk: int(chunk.positions[0]) // SHARE_ROWS)


@contextmanager
def open_examples(
    spec: Spec, source: Source, encoding: Encoding | None = None, shares: int = 0
) -> Iterator[Examples]:
    """A stream is cut into so many `shares`, or else into one for each host."""
    source, train = roles.own_source(spec, source), spec.train
    wanted = spec.data.stream if spec.data else None
    enough = math.inf
    if train.optimizer.name == "lbfgs":
        wanted = False
    elif train.steps and train.batch_size != "full":
        batch = max(AUTO_BATCHES.values()) if train.batch_size == "auto" else train.batch_size
        enough = train.steps * batch + 2 * train.validation_rows
    sharing = Sharing(shares or jax.process_count())
    streaming = Streaming(wanted, sharing.own, sharing.gathered, enough)
    with open_table(source, roles.examples_request(spec, source, encoding), streaming) as chunks:
        yield Examples(chunks, roles.target_names(spec, source, encoding), encoding, sharing)


class Parts(NamedTuple):
    """The rows that stay in memory."""

    tables: list[Table]
    splits: list[Split]
    """Row numbers into those tables, one after another: for each fold, or for all members."""
    test: Table | None
    groups: np.ndarray | None
    """Equal for those of their rows that stay together."""
    stream: Spool | None = None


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
    own = {n: sampling.sampled(spec, chunks, n) for n, chunks in examples.shares(spec, skipped)}
    samples = [one for one in examples.sharing.by_share(own).values() if one.total]
    if not samples:
        raise DataError("There are no rows with a target and a weight to learn from.")
    roles.note_skipped(sum(examples.sharing.gathered(skipped), Counter()))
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
        self.training = TrainingRows(table, rows, stream, examples.sharing.gathered)

    def _placed(self) -> Iterator[tuple[int, Table, np.ndarray]]:
        """Each chunk after its share's number, and what each of its rows is for."""
        for share, chunks in self._examples.shares(self.spec, Counter()):
            random = sampling.key_generator(self.spec, share)
            for chunk in chunks:
                chunk = with_unit_weights(chunk, self._unit)
                places = self._cuts.places(sampling.split_keys(self.spec, chunk, random), chunk)
                yield share, chunk, np.where(chunk.row_weights > 0, places, sampling.UNUSED)

    def _training_chunks(self) -> Iterator[tuple[Table, np.ndarray]]:
        return ((chunk, np.flatnonzero(at == sampling.TRAIN)) for _, chunk, at in self._placed())

    def parts(self, stack: ExitStack, encode: Callable[[Table], Batch]) -> Parts:
        sharing = self._examples.sharing
        spool = Spool(stack.enter_context(tempfile.TemporaryFile()), sharing)
        held = {place: defaultdict[int, list[Table]](list) for place in sampling.HELD_OUT}
        for share, chunk, places in self._placed():
            for place, kept in held.items():
                if (places == place).any():
                    kept[share].append(chunk.take(np.flatnonzero(places == place)))
            train = np.flatnonzero(places == sampling.TRAIN)
            if len(train):
                rows = chunk if len(train) == len(chunk) else chunk.take(train)
                spool.append(share, encode(rows))
        spool.finish()
        log.info("Streaming %s training rows.", f"{sum(spool.counts):,}")
        test, validation = ([*chain(*sharing.by_share(own).values())] for own in held.values())
        splits = [Split(np.arange(0), np.arange(sum(map(len, validation))))]
        groups: Any = [roles.groups_of(self.spec, table) for table in validation]
        groups = np.concatenate(groups) if groups and groups[0] is not None else None
        return Parts(validation, splits, Table.concatenate(test) if test else None, groups, spool)

    def backtest(self, spec: Spec) -> "Streamed":
        return Streamed(spec, self._examples._replace(until=-self._cuts.test), False)
