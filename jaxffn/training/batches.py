"""Members, their rows, and which of those each step sees: that follows from the seed alone."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from jaxffn.batch import Batch, Categories, Values, dense
from jaxffn.errors import SpecError
from jaxffn.network.heads import Terms, head_of
from jaxffn.network.params import Params, count_in_use, dtype_of, extra_of, merge, shapes, written
from jaxffn.spec.schema import Spec, Train
from jaxffn.training.baselines import Linear, linear_model
from jaxffn.training.devices import (
    aligned_zeros,
    bucket,
    from_each_host,
    is_cpu,
    place,
    portable,
    round_up,
)
from jaxffn.training.loop import PARTS, Validation
from jaxffn.training.starts import linear_layers, unused_codes

BLOCK_ROWS = 2**17
SHUFFLED_BYTES = 2**23  # of the streamed inputs that are shuffled together
FEWEST_STEPS, MOST_BYTES = 16, 2**28  # in a streamed block
AUTO_BATCHES = {0: 128, 1024: 256, 8192: 512, 16_384: 1024}  # from so many training rows
LINEAR_ROWS = 20_000  # that a linear start is fitted on
SAMPLE_VALUES = 2**24  # of the rows that any start is fitted on
STRIPES = 256  # one shuffle of a stream mixes this many runs of rows, from all over the data


class Stream(Protocol):
    """Training rows that are not in memory."""

    counts: tuple[int, ...]
    """How many each host has."""
    shares: tuple[int, ...]
    """How many each had when the run began."""

    def read(self, starts: np.ndarray, stops: np.ndarray) -> Batch:
        """These ranges of this host's rows, one after another."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """Encoded rows that members share."""

    rows: Batch
    """With a stream, the validation rows alone. The last row has no weight, and pads batches."""
    sample_weight: np.ndarray
    """`rows.weight` without the class weights."""
    categories: Categories
    linear: slice
    """The inputs that a linear model reads."""
    coded_numbers: int
    """How many of the last columns of codes are numbers."""
    terms: Terms
    groups: np.ndarray | None = None
    """Equal for rows that must stay on one side of a split."""
    stream: Stream | None = None
    _placed: dict[Mesh, Batch] = field(default_factory=dict)

    @property
    def padding(self) -> int:
        return len(self.rows.weight) - 1

    def parts(self, rows: np.ndarray, count: int) -> np.ndarray:
        """For each of these rows, one of `count` random parts. A group's rows share theirs."""
        names, ranks = np.unique(rows if self.groups is None else self.groups[rows], False, True)
        return np.random.default_rng(0).permutation(len(names))[ranks] * count // len(names)

    def on(self, mesh: Mesh) -> Batch:
        if mesh not in self._placed:
            self._placed[mesh] = place(self.rows, mesh)
        return self._placed[mesh]


class Plan(NamedTuple):
    """A run's sizes: rows a step on each host, and steps an epoch, a round and in all."""

    batch: int
    epoch: int
    round: int
    total: int


@dataclass(frozen=True, eq=False)
class Member:
    """One network to train. Its spec is settled, and holds its own seed."""

    spec: Spec
    dataset: Dataset
    train: np.ndarray  # row numbers; unused with a stream
    validation: np.ndarray
    given: Params | None = None  # by the user, to start from: all of them, or `extra` alone
    cross_fits: bool = False  # whether to keep answers that its validation rows did not choose

    @property
    def validates(self) -> bool:
        return len(self.validation) > 0

    @property
    def cross_fitted(self) -> int:
        """Room for the validation rows whose answers the loop is to keep."""
        chooses = self.cross_fits and self.spec.train.keep == "best"
        return bucket(len(self.validation)) if chooses else 0

    @cached_property
    def plan(self) -> Plan:
        stream = self.dataset.stream
        plan = plan_of(self.spec.train, stream.shares if stream else (len(self.train),))
        if stream and stream.counts != stream.shares:  # other hosts take the same steps
            return plan._replace(batch=math.ceil(max(stream.counts) / plan.epoch))
        return plan

    @property
    def patience(self) -> int | None:
        """In rounds. Under a budget it is a share of the run, and longer where scores are noisy."""
        train = self.spec.train
        if not self.validates or train.keep == "last":
            return None
        if train.patience or not train.budget:
            return train.patience
        share = 1 / 5 if len(self.validation) >= 1000 else 1 / 3
        return max(round(share * self.plan.total / self.plan.round), 3)

    @property
    def draws_all(self) -> bool:
        """Whether `start` can be left out. An ensemble's members keep it, to compile as one."""
        train, is_written = self.spec.train, any(layer.is_written for layer in self.spec.layers)
        from_rows = train.linear_start or self.dataset.coded_numbers
        return not (self.given or is_written or from_rows or train.ensemble)

    @cached_property
    def start(self) -> Params:
        """The first params, with NaN for those to be drawn. Hosts that stream must ask together."""
        if self.given and "layers" in self.given:
            return self.given
        spec, dataset = self.spec, self.dataset
        start = jax.tree.map(lambda like: np.broadcast_to(np.nan, like.shape), shapes(spec))
        if spec.train.linear_start:
            start["layers"] = linear_layers(spec, dataset.linear, self.linear)
        elif dataset.coded_numbers:
            rows = self.sample(SAMPLE_VALUES // spec.sizes[0] // 4 + 2)
            start["embedding"] |= unused_codes(spec, dataset.linear, rows, dataset.coded_numbers)
        start = jax.tree.map(lambda a: a.astype(dtype_of(spec)), merge(start, written(spec)))
        return start | extra_of(self.given)

    @cached_property
    def linear(self) -> Linear:
        """The linear model of its training rows, on `dataset.linear`."""
        rows = self.sample(min(LINEAR_ROWS, SAMPLE_VALUES // self.spec.sizes[0] + 2))
        x = rows.numbers[:, self.dataset.linear].astype(float)
        return linear_model(head_of(self.spec), x, rows.y, rows.weight)

    def sample(self, most: int) -> Batch:
        """Training rows from all over the data. Their numbers are all of the network's inputs."""
        rows = self._some_rows(most)
        return rows._replace(numbers=dense(np, rows.numbers, rows.codes, self.dataset.categories))

    def _some_rows(self, most: int) -> Batch:
        stream, random = self.dataset.stream, np.random.default_rng(self.spec.train.seed)
        if not stream:
            return self.dataset.rows.take(random.permutation(self.train)[:most])
        own, wanted = stream.counts[jax.process_index()], most // len(stream.counts) + 1
        stripe = 1 + own // 2**16
        rows = stream.read(*_ranges(own, stripe, 0, 0, min(own, wanted))) if own else None
        parts = from_each_host(rows)
        return Batch(*map(np.concatenate, zip(*filter(None, parts), strict=True)))

    @cached_property
    def flops(self) -> int:
        """The arithmetic in one step: a product forward and two back."""
        return 6 * count_in_use(self.spec) * self.plan.batch


def plan_of(train: Train, counts: Sequence[int]) -> Plan:
    """For so many training rows on each host."""
    batch = bucket(max(counts))
    if train.batch_size != "full":
        size = _auto_batch(sum(counts)) if train.batch_size == "auto" else train.batch_size
        batch = min(batch, math.ceil(size / len(counts)))
    epoch = math.ceil(max(counts) / batch)
    total = max(train.epochs * epoch, round_up(train.min_steps or 0, epoch))
    total = train.steps or min(total, train.max_steps or total)
    if total >= 2**31:
        raise SpecError(f"The run has {total:,} steps; the limit is 2^31. Lower train.epochs.")
    every = train.validate_every or epoch
    return Plan(batch, epoch, math.ceil(every * total if every < 1 else every), total)


def _auto_batch(rows: int) -> int:
    """Evened out, so that an epoch's last batch is no scrap."""
    most = max(size for fewest, size in AUTO_BATCHES.items() if rows >= fewest)
    return round_up(math.ceil(rows / math.ceil(rows / most)), most // 8)


class Block(NamedTuple):
    """The batches for the steps from `first` up to `last`."""

    first: int
    last: int
    rows: Batch
    order: Values  # (members, steps, batch size) row numbers


class Blocks:
    """Hands out the block that holds a step, while a thread prepares the next."""

    def __init__(self, members: Sequence[Member], mesh: Mesh) -> None:
        stream = members[0].dataset.stream
        make = partial(_streamed, stream) if stream else _in_memory
        self._make: Callable[[int], Block] = portable(partial(make, members, mesh))
        self._total = members[0].plan.total
        self._block: Block | None = None
        self._next: Future[Block] | None = None
        self._thread = ThreadPoolExecutor(1)

    def at(self, step: int) -> Block:
        if self._block is None or step >= self._block.last:
            self._block = self._next.result() if self._next else self._make(step)
            if self._block.last < self._total:
                self._next = self._thread.submit(self._make, self._block.last)
        return self._block


def validation_of(members: Sequence[Member], mesh: Mesh, batch_sized: bool) -> Validation | None:
    """The members' validation rows, in batches that stay in the cache."""
    dataset, most = members[0].dataset, max(len(member.validation) for member in members)
    if not most:
        return None
    if batch_sized:
        size = max(members[0].plan.batch, 32)
    else:
        size = min(bucket(most), 256 if is_cpu(mesh) else 8192)
    size = round_up(size, mesh.size)
    order = np.full((len(members), round_up(bucket(most), size)), dataset.padding, np.int32)
    for row, member in zip(order, members, strict=True):
        row[: len(member.validation)] = member.validation
    batches, weight = order.reshape(len(members), -1, size), dataset.sample_weight[order]
    parts = np.zeros_like(order) if members[0].cross_fitted else None
    for row, member in zip(() if parts is None else parts, members, strict=False):
        row[: len(member.validation)] = dataset.parts(member.validation, PARTS)
    return Validation(dataset.on(mesh), *place((batches, weight, parts, dataset.terms), mesh))


def _in_memory(members: Sequence[Member], mesh: Mesh, step: int) -> Block:
    """Whole epochs, each a fresh shuffle of the member's rows."""
    dataset, plan = members[0].dataset, members[0].plan
    room = max(BLOCK_ROWS // plan.batch, bucket(plan.epoch) if plan.epoch > 1 else 1)
    length = room // plan.epoch * plan.epoch
    first = step // length * length
    epochs = math.ceil(min(length, plan.total - first) / plan.epoch)
    order = aligned_zeros((len(members), room, round_up(plan.batch, mesh.size)), np.int32)
    for batches, member in zip(order, members, strict=True):
        slots = np.full((epochs, plan.epoch * plan.batch), dataset.padding)
        rows = slots[:, : len(member.train)]
        rows[:] = member.train
        if plan.epoch > 1:
            np.random.default_rng([member.spec.train.seed, first]).permuted(rows, axis=1, out=rows)
        batches[: epochs * plan.epoch, : plan.batch] = slots.reshape(-1, plan.batch)
        batches[:, plan.batch :] = dataset.padding
    return Block(first, first + length, dataset.on(mesh), place(order, mesh))


def _streamed(stream: Stream, members: Sequence[Member], mesh: Mesh, step: int) -> Block:
    """One or more shuffles: enough that a call's own cost is small beside their steps."""
    held, plan = members[0].dataset.rows, members[0].plan
    row_bytes = members[0].spec.sizes[0] * held.numbers.itemsize
    room = max(1, min(BLOCK_ROWS, SHUFFLED_BYTES // row_bytes) // plan.batch)  # steps a shuffle
    wanted = math.ceil(FEWEST_STEPS / room) if is_cpu(mesh) else FEWEST_STEPS
    shuffles = max(1, min(wanted, MOST_BYTES // (room * plan.batch * row_bytes)))

    padding, width = shuffles * room * plan.batch, round_up(plan.batch, len(mesh.local_devices))
    rows = Batch(*(aligned_zeros((padding + 1, *a.shape[1:]), a.dtype) for a in held))
    order = np.full((len(members), shuffles * room, width), padding, np.int32)
    first = last = _shuffle(plan, room, step).start
    for start in range(0, padding, room * plan.batch):
        steps = _shuffle(plan, room, last)
        read, sizes = _rows_for(stream, plan, room, steps)
        for into, values, template in zip(rows, read, held, strict=True):
            into[start : start + len(values)] = values.reshape(len(values), *into.shape[1:])
            into[-1] = template[-1]
        filled = np.arange(width)[None] < sizes[:, None]
        for batches, member in zip(order, members, strict=True):
            random = np.random.default_rng([member.spec.train.seed, last, jax.process_index()])
            own = batches[last - first : steps.stop - first]
            own[filled] = start + random.permutation(len(read.weight))
        last = steps.stop
        if last >= plan.total:
            break
    # A host's devices read only their own columns of the order, so the others may hold anything.
    return Block(first, last, *place((rows, np.tile(order, len(stream.counts))), mesh))


def _shuffle(plan: Plan, room: int, step: int) -> range:
    """The steps whose rows are shuffled with this one's.

    An epoch is cut evenly: a short last part would hold a few stripes, perhaps all of one class.
    """
    parts, (epoch, within) = math.ceil(plan.epoch / room), divmod(step, plan.epoch)
    number = within * parts // plan.epoch
    begin, end = (math.ceil(n * plan.epoch / parts) for n in (number, number + 1))
    return range(epoch * plan.epoch + begin, epoch * plan.epoch + end)


def _rows_for(stream: Stream, plan: Plan, room: int, steps: range) -> tuple[Batch, np.ndarray]:
    """And how many each step gets. A host spreads its rows, however many, evenly over an epoch."""
    own, (epoch, begin) = stream.counts[jax.process_index()], divmod(steps.start, plan.epoch)
    bounds = np.arange(begin, begin + len(steps) + 1) * own // plan.epoch
    stripe = max(1, own // (math.ceil(plan.epoch / room) * STRIPES))
    ranges = _ranges(own, stripe, epoch, int(bounds[0]), int(bounds[-1]))
    return stream.read(*ranges), np.diff(bounds)


def _ranges(
    count: int, stripe: int, epoch: int, low: int, high: int
) -> tuple[np.ndarray, np.ndarray]:
    """Where rows `low` to `high` lie, once the epoch has shuffled the data's stripes."""
    starts, offsets = _stripes(count, stripe, epoch)
    first, last = np.searchsorted(offsets, low, "right") - 1, np.searchsorted(offsets, high)
    shift = starts[first:last] - offsets[first:last]
    edges = offsets[first : last + 1].clip(low, high)
    return edges[:-1] + shift, edges[1:] + shift


@lru_cache(maxsize=2)
def _stripes(count: int, stripe: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
    starts = np.random.default_rng(epoch).permutation(np.arange(0, count, stripe))
    return starts, np.cumulative_sum(np.minimum(stripe, count - starts), include_initial=True)
