"""The compiled loop: it advances a stack of members from one step number to another."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jaxffn.batch import Batch, Categories, Values, dense
from jaxffn.network.forward import forward
from jaxffn.network.heads import Outcome, head_of, objective_losses, weighted_mean
from jaxffn.network.metrics import as_cost
from jaxffn.network.params import Params, dtype_of, filled, init
from jaxffn.spec.fields import Path
from jaxffn.spec.hyperparameters import bind, is_on
from jaxffn.spec.schema import Spec
from jaxffn.training import kernels
from jaxffn.training.optimizers import optimizer
from jaxffn.training.step import State, init_state, update

ROUNDS_A_CALL = 1024
PARTS = 5
"""Held-out rows fall into so many parts, so that what is chosen for one rests on the others."""


@dataclass(frozen=True)
class Program:
    """All that compilation depends on, shapes aside."""

    architecture: Spec
    paths: tuple[Path, ...]  # where each member's hyperparameters go in it
    categories: Categories
    mesh: Mesh
    mode: kernels.Mode
    members: int
    validates: bool
    cross_fitted: int  # rows
    optimizer: optax.GradientTransformation | None

    def bound(self, values: Array, steps: Array) -> tuple[Spec, optax.GradientTransformation]:
        """One member's spec and optimizer, from its hyperparameters."""
        spec = bind(self.architecture, {path: values[i] for i, path in enumerate(self.paths)})
        return spec, self.optimizer or optimizer(spec, steps)


class Validation(NamedTuple):
    """The rows that members are validated on."""

    rows: Values  # a Batch
    order: Values  # (members, batches, batch size) row numbers
    weight: Values  # (members, batches * batch size): for the score, without class weights
    parts: Values  # of the same shape, if they are cross-fitted
    terms: Values  # Terms


class Clock(NamedTuple):
    """Step numbers. A round is the steps between two validations: an epoch, as a rule."""

    first: Values  # the step that the block's first batch belongs to
    start: Values
    stop: Values
    round: Values
    total: Values
    patience: Values


class CrossFit(NamedTuple):
    """The validation rows' answers. Each is from the round that the other parts' rows chose."""

    sums: Array  # (rows, units): NaN until a round has ended
    losses: Array | None  # (rows,), under an objective
    best_scores: Array  # (PARTS,): of all rows but each part's, signed so that lower is better


class Run(NamedTuple):
    """One member's progress. A checkpoint names its tensors after these fields."""

    state: State
    sums: Array  # the round's weighted loss and its weight, so far
    best: Params | None  # None without validation: the last params are then the result
    best_score: Array  # signed so that lower is better
    best_round: Array
    rounds: Array
    stopped: Array
    average: Params | None  # None without `train.average`
    cross_fit: CrossFit | None  # None outside an ensemble

    @property
    def latest(self) -> Params:
        """The params that are validated, and that the run ends with."""
        return self.state.params if self.average is None else self.average


_Stepped: TypeAlias = tuple[State, Array, Params | None]
"""The fields of a Run that change at each step."""


class _Carry(NamedTuple):
    step: Array
    line: Array  # of the log
    run: Run
    log: Array


def first_run(
    spec: Spec,
    optimizer: optax.GradientTransformation,
    seed: Any,
    given: Params | None,
    validates: bool,
    cross_fitted: int,
) -> Run:
    """`given` has NaN for what is to be drawn, so that every kind of start compiles as one."""
    key, dtype = jax.random.key(seed), dtype_of(spec)
    params = init(spec, key) if given is None else filled(given, init(spec, key))
    sums = jnp.full((cross_fitted, spec.sizes[-1]), jnp.nan, dtype)
    cross_fit = CrossFit(
        sums, sums[:, 0] if spec.objective else None, jnp.full(PARTS, jnp.inf, dtype)
    )
    return Run(
        state=init_state(spec, optimizer, params, key=key),
        sums=jnp.zeros(2, dtype),
        best=params if validates else None,
        best_score=jnp.array(jnp.inf, dtype),
        best_round=jnp.int32(-1),
        rounds=jnp.int32(0),
        stopped=jnp.array(False),
        average=params if is_on(spec.train.average) else None,
        cross_fit=cross_fit if cross_fitted else None,
    )


def start(program: Program, hyperparameters: Array, seed: Array, given: Params | None) -> Run:
    spec, transformation = program.bound(hyperparameters, jnp.int32(1))
    return first_run(spec, transformation, seed, given, program.validates, program.cross_fitted)


def advance(
    program: Program,
    run: Run,
    hyperparameters: Array,
    rows: Batch,
    order: Array,
    validation: Validation | None,
    clock: Clock,
) -> tuple[Run, Array]:
    """Train one member, and log (loss, validation loss, score) for each round that ends."""
    spec, transformation = program.bound(hyperparameters, clock.total)
    product = partial(kernels.product, program.mode)

    @partial(kernels.one_kernel, mode=program.mode)
    def step(number: Array, carry: _Stepped) -> _Stepped:
        state, sums, average = carry
        chosen = lax.dynamic_index_in_dim(
            order, number - clock.first, keepdims=False, allow_negative_indices=False
        )
        x, y, weight = _gather(program, rows, chosen)
        state, loss = update(spec, transformation, state, x, y, weight, product)
        sums += weight.sum() * jnp.stack([loss, jnp.ones_like(loss)])
        return state, sums, average and _averaged(average, state, spec.train.average)

    def finish_round(run: Run) -> tuple[Run, Array]:
        loss = run.sums[0] / jnp.where(run.sums[1] > 0, run.sums[1], 1)
        validation_loss = score = loss
        if validation is not None:
            run, validation_loss, score = _validate(program, spec, run, validation)
        out_of_patience = run.rounds - run.best_round >= clock.patience
        run = run._replace(
            sums=jnp.zeros_like(run.sums),
            rounds=run.rounds + ~run.stopped,
            stopped=run.stopped | out_of_patience | ~jnp.isfinite(loss),
        )
        return run, jnp.stack([loss, validation_loss, score])

    def next_round(carry: _Carry) -> _Carry:
        """To the end of the round, or to where the call stops within it."""
        now, line, run, log = carry
        boundary = now + jnp.minimum(clock.round - now % clock.round, clock.total - now)
        end = jnp.minimum(boundary, clock.stop)
        state, sums, average = lax.fori_loop(now, end, step, (run.state, run.sums, run.average))
        run = run._replace(state=state, sums=sums, average=average)
        run, record = lax.cond(end == boundary, finish_round, lambda run: (run, log[0]), run)
        return _Carry(end, line + 1, run, lax.dynamic_update_index_in_dim(log, record, line, 0))

    def going(carry: _Carry) -> Array:
        live = jnp.int32(~carry.run.stopped)
        if program.members > 1:  # they keep one clock, so that the loop is not masked step by step
            live = lax.psum(live, "members")
        return (carry.step < clock.stop) & (live > 0)

    log = jnp.zeros((ROUNDS_A_CALL, 3), hyperparameters.dtype)
    last = lax.while_loop(going, next_round, _Carry(clock.start, jnp.int32(0), run, log))
    return last.run, last.log


def _averaged(average: Params, state: State, decay: float) -> Params:
    """As in Adam, the division leaves no trace of the first params."""
    share = (1 - decay) / (1 - decay ** state.step.astype(jnp.result_type(decay)))
    return jax.tree.map(lambda old, new: old + share * (new - old), average, state.params)


def _gather(program: Program, rows: Batch, chosen: Array) -> tuple[Array, Array, Array]:
    """The inputs, targets and weights of some rows. Each device takes its part of them."""

    def take(rows: Batch, chosen: Array) -> tuple[Array, Array, Array]:
        how: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        batch = Batch(*(field.at[chosen].get(**how) for field in rows))
        return dense(jnp, batch.numbers, batch.codes, program.categories), batch.y, batch.weight

    if program.mesh.size == 1:
        return take(rows, chosen)
    whole, split = PartitionSpec(), PartitionSpec("rows")
    on_each = jax.shard_map(take, mesh=program.mesh, in_specs=(whole, split), out_specs=split)
    return on_each(rows, chosen)


def _validate(
    program: Program, spec: Spec, run: Run, validation: Validation
) -> tuple[Run, Array, Array]:
    """The run with its best params kept, the loss, and the monitored score."""
    head, monitor = head_of(spec), spec.train.monitor
    product = partial(kernels.product, program.mode)

    def of_batch(chosen: Array) -> tuple[Array, Array | None, Array, Array]:
        x, y, weight = _gather(program, validation.rows, chosen)
        losses = objective_losses(spec, run.latest, x, y) if spec.objective else None
        return forward(spec, run.latest, x, None, product)[-1].sums, losses, y, weight

    batches = lax.map(of_batch, validation.order)
    sums, losses, y, weight = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), batches)
    estimate = head.estimate(sums)

    def scored(name: str, counted: Array | bool = True) -> Array:
        if name != "loss":
            outcome = Outcome(estimate, y, validation.weight * counted)
            return head.score(name, outcome, validation.terms).astype(sums.dtype)
        if losses is not None:
            return weighted_mean(losses, weight * counted).astype(sums.dtype)
        return head.loss(estimate, y, weight * counted)

    loss, score = scored("loss"), scored(monitor)
    if run.cross_fit is not None:
        others = validation.parts[None] != jnp.arange(PARTS)[:, None]
        costs = as_cost(monitor, jax.vmap(partial(scored, monitor))(others))
        latest, is_live = CrossFit(sums, losses, costs), jnp.isfinite(loss) & ~run.stopped
        run = run._replace(
            cross_fit=_keep_answers(run.cross_fit, latest, validation.parts, is_live)
        )
    return _keep_best(run, as_cost(monitor, score)), loss, score


def _keep_answers(kept: CrossFit, latest: CrossFit, parts: Array, is_live: Array) -> CrossFit:
    """Where the other parts' rows cannot tell two rounds apart, the later one stands."""
    better = ~(latest.best_scores > kept.best_scores) & is_live
    rows = slice(len(kept.sums))
    is_new, losses = better[parts[rows]], kept.losses
    if latest.losses is not None and losses is not None:
        losses = jnp.where(is_new, latest.losses[rows].astype(losses.dtype), losses)
    sums = jnp.where(is_new[:, None], latest.sums[rows], kept.sums)
    return CrossFit(sums, losses, jnp.where(better, latest.best_scores, kept.best_scores))


def _keep_best(run: Run, value: Array) -> Run:
    better = (value < run.best_score) & ~run.stopped
    new, old = (run.latest, value, run.rounds), (run.best, run.best_score, run.best_round)
    best, best_score, best_round = jax.tree.map(partial(jnp.where, better), new, old)
    return run._replace(best=best, best_score=best_score, best_round=best_round)


@dataclass
class Compiled:
    """Two jitted functions."""

    start: Any
    advance: Any
    is_new: bool = True


@lru_cache(maxsize=64)
def compiled(program: Program) -> Compiled:
    """`start` and `advance`, for members that are stacked on a leading axis."""
    validation = Validation(None, 0, 0, 0, None) if program.validates else None
    axes = (0, 0, None, 0, validation, None)
    return Compiled(
        kernels.compiled(_each(program, start, (0, 0, 0)), program.mesh, "once"),
        kernels.compiled(_each(program, advance, axes), program.mesh, program.mode),
    )


def _each(program: Program, function: Callable[..., Any], axes: Any) -> Callable[..., Any]:
    """`vmap` over members. A lone member drops its axis, which would slow XLA's products."""
    if program.members > 1:
        return jax.vmap(partial(function, program), axes, axis_name="members")

    def first(axis: int | None, tree: Any) -> Any:
        return tree if axis is None else jax.tree.map(lambda a: a[0], tree)

    def lone(*args: Any) -> Any:
        args = jax.tree.map(first, axes, args, is_leaf=lambda axis: axis is None)
        return jax.tree.map(lambda a: a[None], function(program, *args))

    return lone
