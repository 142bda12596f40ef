"""The driver: it stacks members that can share compiled code, and advances each stack in turn."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jaxffn.network.metrics import RANKINGS
from jaxffn.network.params import (
    Params,
    capacity,
    check_fits,
    count,
    dtype_of,
    extra_of,
    row_values,
    shapes,
    stack,
    unstack,
)
from jaxffn.spec.fields import Path
from jaxffn.spec.hyperparameters import architecture, bind, for_training, hyperparameters, in_use
from jaxffn.spec.loader import own_activations
from jaxffn.spec.losses import Own
from jaxffn.spec.schema import Spec
from jaxffn.training.batches import Block, Blocks, Member, validation_of
from jaxffn.training.devices import (
    cores,
    from_each_host,
    is_cpu,
    max_over_hosts,
    meshes,
    place,
    portable,
)
from jaxffn.training.kernels import KERNEL_SIZE, Mode
from jaxffn.training.loop import ROUNDS_A_CALL, Clock, Program, Run, Validation, compiled, first_run
from jaxffn.training.optimizers import optimizer

SECONDS_A_CALL = 0.2
KERNEL_FLOPS = 3e6  # below this a step's operations cost more to dispatch than to run
TINY_FLOPS = 3e5  # below this, stacking members pays even on a CPU


@dataclass
class Progress:
    """How far one member has come."""

    step: int = 0
    done: bool = False
    benched: bool = False  # it is not to train, for now or for good
    log: list[np.ndarray] = field(default_factory=list)  # the records of each call
    snapshots: dict[int, Params] = field(default_factory=dict)
    runs: Run | None = None  # those of its stack, once it has begun
    index: int = 0  # its place in them

    @property
    def run(self) -> Run:
        """Fetched from the device, as `to_bits` gives it."""
        return unstack(to_bits(self.runs), self.index)

    @property
    def records(self) -> np.ndarray:
        """(rounds, 4): the step, the loss, the validation loss and the monitored score."""
        return np.concatenate([np.zeros((0, 4)), *self.log])


def to_bits(tree: Any) -> Any:
    """An optimizer's state may hold keys or bfloat16, which NumPy and files take as integers."""

    def plain(leaf: Any) -> Any:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key_data(leaf)
        return leaf.view(f"uint{8 * leaf.dtype.itemsize}") if leaf.dtype.kind == "V" else leaf

    return jax.tree.map(plain, tree)


def _from_bits(layout: Any, tree: Any) -> Any:
    def restored(like: Any, leaf: Any) -> Any:
        if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(leaf, dtype=like.dtype)
        return leaf if leaf.dtype == like.dtype else leaf.view(like.dtype)

    return jax.tree.map(restored, layout, tree)


def run_layouts(members: Sequence[Member], own: optax.GradientTransformation | None) -> list[Run]:
    """The shapes and types of each member's Run."""
    found: dict[int, Run] = {}
    for shared, paths, family in _families(members):
        found |= dict.fromkeys(family, _layout(shared, paths, members[family[0]], own))
    return [found[i] for i in range(len(members))]


def _layout(
    shared: Spec, paths: tuple[Path, ...], member: Member, own: optax.GradientTransformation | None
) -> Run:
    """A feature that one of a family switches on has its state in all of them."""
    spec = bind(shared, dict.fromkeys(paths, 0.5))
    transformation = own or optimizer(spec, 1)
    validation = member.validates, member.cross_fitted
    return jax.eval_shape(
        lambda given: first_run(spec, transformation, np.uint32(0), given, *validation),
        shapes(spec) | extra_of(member.given),
    )


class _Call(NamedTuple):
    """What one call to the device achieved."""

    runs: Run
    stop: int
    seconds: float
    log: np.ndarray
    rounds: np.ndarray
    stopped: np.ndarray


class _Stack:
    """Members that advance together. `call` may run on any thread, and changes no progress."""

    def __init__(self, program: Program, members: list[Member], progress: list[Progress]) -> None:
        self.program, self.progress = program, progress
        self.members = self._filled(members)
        self.plan, self.step = members[0].plan, progress[0].step
        speed = 1e11 if is_cpu(program.mesh) else 1e13  # a first guess
        seconds_a_step = 1e-6 + program.members * members[0].flops / speed
        self.steps_a_call = 1 + int(SECONDS_A_CALL / seconds_a_step)
        self.runs: Run | None = None
        self.blocks: Blocks | None = None

    def _filled(self, items: list[Any]) -> list[Any]:
        """Repeats fill a short stack, so that it needs no compilation of its own."""
        return items + items[-1:] * (self.program.members - len(items))

    @property
    def done(self) -> bool:
        return all(progress.done for progress in self.progress)

    @cached_property
    def _hyperparameters(self) -> Any:
        tables = [dict(hyperparameters(for_training(member.spec))) for member in self.members]
        values = [[table[path] for path in self.program.paths] for table in tables]
        return place(np.array(values, dtype_of(self.program.architecture)), self.program.mesh)

    @cached_property
    def _validation(self) -> Validation | None:
        return validation_of(self.members, self.program.mesh, "kernel" in self.program.mode)

    @cached_property
    def _snapshot_steps(self) -> list[int]:
        """Denser at first, when a network changes most."""
        moments = np.linspace(0, 1, self.members[0].spec.train.snapshots) ** 2
        return sorted({round(moment * self.plan.total) for moment in moments.tolist()})

    def _starting(self) -> tuple[Any, ...]:
        """The arguments of `start`."""
        seeds = np.array([member.spec.train.seed for member in self.members], np.uint32)
        draws_all = all(member.draws_all for member in self.members)
        given = None if draws_all else stack([member.start for member in self.members])
        return self._hyperparameters, seeds, given

    def _advancing(self) -> tuple[Block, tuple[Any, ...]]:
        """The step's block, and the arguments of `advance` between its runs and its clock."""
        self.blocks = self.blocks or Blocks(self.members, self.program.mesh)
        block = self.blocks.at(self.step)
        return block, (self._hyperparameters, block.rows, block.order, self._validation)

    def compile(self) -> None:
        """Both functions of a new program at once, which a first call would take in turn."""
        code = compiled(self.program)
        if not code.is_new or self.progress[0].runs is not None:
            return
        code.is_new, starting = False, self._starting()
        layout, clock = code.start.eval_shape(*starting), Clock(*np.zeros(6, np.int32))
        with ThreadPoolExecutor(1) as pool:
            runs = pool.submit(portable(code.start), *starting)
            code.advance.lower(layout, *self._advancing()[1], clock).compile()
            self.runs = runs.result()

    def _first_runs(self) -> Run:
        if self.progress[0].runs is None:
            return compiled(self.program).start(*self._starting())
        saved = stack(self._filled([progress.run for progress in self.progress]))
        program = self.program
        layout = _layout(program.architecture, program.paths, self.members[0], program.optimizer)
        return _from_bits(layout, place(saved, program.mesh))

    def call(self, one_round: bool) -> _Call:
        """Train for about `SECONDS_A_CALL`. Where the call ends has no effect on the result."""
        runs = self._first_runs() if self.runs is None else self.runs
        (block, arguments), plan = self._advancing(), self.plan
        rounds = 1 if one_round else ROUNDS_A_CALL
        stops = [block.last, plan.total, self.step + self.steps_a_call]
        stops.append((self.step // plan.round + rounds) * plan.round)
        first_due = self.step + 1 if self.progress[0].snapshots or self.step else 0
        stop = min(stops + [step for step in self._snapshot_steps if step >= first_due])
        patience = self.members[0].patience
        times = (block.first, self.step, stop, plan.round, plan.total, patience or 2**31 - 1)
        clock, began = Clock(*map(np.int32, times)), time.perf_counter()
        runs, log = compiled(self.program).advance(runs, *arguments, clock)
        fetched = [np.asarray(array) for array in (log, runs.rounds, runs.stopped)]
        return _Call(runs, stop, time.perf_counter() - began, *fetched)

    def accept(self, call: _Call) -> None:
        (seconds,) = max_over_hosts(call.seconds)
        fitting = (call.stop - self.step) * SECONDS_A_CALL / max(seconds, 1e-6)
        self.steps_a_call = 1 + int(np.clip(fitting, self.steps_a_call / 2, self.steps_a_call * 8))
        rounds = self.step // self.plan.round + 1 + np.arange(ROUNDS_A_CALL)
        ends = np.minimum(rounds * self.plan.round, self.plan.total)
        self.runs, self.step = call.runs, call.stop
        for i, progress in enumerate(self.progress):
            new = call.rounds[i] - sum(map(len, progress.log))
            if new:
                progress.log.append(np.column_stack([ends[:new], call.log[i, :new]]))
            progress.step, progress.runs, progress.index = call.stop, call.runs, i
            if call.stop in self._snapshot_steps and not call.stopped[i]:
                progress.snapshots[call.stop] = progress.run.latest
            progress.done = bool(call.stopped[i]) or call.stop == self.plan.total
        if self.done:
            self.blocks = None


def train(
    members: Sequence[Member],
    progress: Sequence[Progress],
    own: optax.GradientTransformation | None,
    devices: int | None,
    one_round: bool = False,
) -> Generator[None, None, None]:
    """Advance the members to their ends, and yield whenever their progress has changed.

    Between yields, all of it is at rest. With `one_round`, a call ends at each validation.
    `own` is an optimizer of the user's.
    """
    waiting = deque(_stacks(members, progress, own, devices))
    if waiting:
        waiting[0].compile()
    places = {one.program.mesh for one in waiting}
    workers = len(places)
    if all(is_cpu(mesh) and mesh.size == 1 for mesh in places):
        workers = max(workers, cores())
    workers = min(workers, len(waiting))
    if workers <= 1 or one_round:  # hosts, too, come here: they must all keep one order
        while waiting:
            one = waiting.popleft()
            one.accept(one.call(one_round))
            if not one.done:
                waiting.append(one)
            yield
        return

    running: dict[Future[_Call], _Stack] = {}
    with ThreadPoolExecutor(workers) as pool:
        while waiting or running:
            while waiting and len(running) <= workers:  # one spare, so that no worker waits
                one = waiting.popleft()
                running[pool.submit(portable(one.call), False)] = one
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                one = running.pop(future)
                one.accept(future.result())
                if not one.done:  # taking turns with a few others, stacks end close together
                    waiting.insert(2 * workers, one)
                yield


def _stacks(
    members: Sequence[Member],
    progress: Sequence[Progress],
    own: optax.GradientTransformation | None,
    devices: int | None,
) -> list[_Stack]:
    """Sort the unfinished members into stacks, and the stacks onto devices."""
    places = meshes(devices, len(members), max(member.flops for member in members))
    stacks: list[_Stack] = []
    for shared, paths, family in _families(members):
        family = [i for i in family if not progress[i].benched]
        groups = defaultdict(list)
        for i in family:
            groups[_timetable(members[i]), progress[i].step, progress[i].runs is None].append(i)
        # A resumed run must stack as the fresh one did, or it would round differently.
        alike = Counter(_timetable(members[i]) for i in family)
        for (timetable, *_), group in groups.items():
            first = members[group[0]]
            categories, validation = first.dataset.categories, (first.validates, first.cross_fitted)
            width = _width(first, alike[timetable], places)
            is_crowded = jax.process_count() == 1 and len(members) >= cores() * width
            mode = _mode(first, bool(own), places[0], crowded=is_crowded)
            if width == 1:
                group = [i for i in group if not progress[i].done]
            for start in range(0, len(group), width):
                some, mesh = group[start : start + width], places[len(stacks) % len(places)]
                program = Program(shared, paths, categories, mesh, mode, width, *validation, own)
                stacked, runs = [members[i] for i in some], [progress[i] for i in some]
                stacks.append(_Stack(program, stacked, runs))
    return [one for one in stacks if not one.done]


def _families(members: Sequence[Member]) -> list[tuple[Spec, tuple[Path, ...], list[int]]]:
    """Each architecture, the paths of its hyperparameters, and the numbers of its members."""
    specs = [for_training(member.spec) for member in members]
    architectures = {spec: architecture(spec) for spec in set(specs)}
    families = defaultdict(list)
    for i, spec in enumerate(specs):
        families[architectures[spec]].append(i)
    return [(shared, in_use({specs[i] for i in own}), own) for shared, own in families.items()]


def _timetable(member: Member) -> Hashable:
    """Equal for members of one architecture that can advance in step."""
    validation = member.validates, member.cross_fitted, member.patience
    return member.dataset, member.plan, validation, member.spec.train.snapshots


def _width(member: Member, members: int, places: list[Mesh]) -> int:
    """How many members to stack."""
    spec, rows = member.spec, member.plan.batch // places[0].size + 1
    values = spec.sizes[0] + sum(row_values(spec))
    # Params, gradients, two moments and the best so far, with the last call's still in use.
    size = dtype_of(spec).itemsize * (9 * count(spec) + 3 * rows * values)
    what = f"Training {count(spec):,} parameters on batches of {member.plan.batch:,} rows"
    check_fits(size, what, "Use fewer units, or a smaller train.batch_size.")
    if is_cpu(places[0]):
        return 8 if members >= 8 and member.flops < TINY_FLOPS else 1
    room = min(from_each_host(capacity()))  # every host must compile the same
    return max(1, min(math.ceil(members / len(places)), room // (4 * size), 256))


def _mode(member: Member, has_own_optimizer: bool, mesh: Mesh, crowded: bool) -> Mode:
    if member.flops >= KERNEL_FLOPS:
        return "serial" if crowded else "parallel"
    if has_own_optimizer or mesh.size > 1 or not is_cpu(mesh) or not _fits_one_kernel(member):
        return "serial"
    return "tiny kernel" if member.flops < TINY_FLOPS else "kernel"


def _fits_one_kernel(member: Member) -> bool:
    """One kernel cannot hold a sort, a library's call, or whatever a user's function may need."""
    spec, batch = member.spec, member.plan.batch
    if own_activations(spec) or isinstance(spec.loss, Own):
        return False
    if spec.embedding or spec.dtype == "bfloat16":
        return False
    if spec.train.optimizer.name in ("lbfgs", "muon") or spec.train.monitor in RANKINGS:
        return False
    if len(spec.hidden) > 50:  # compiling one kernel grows faster than its length
        return False
    return max(batch, *spec.sizes) <= KERNEL_SIZE
