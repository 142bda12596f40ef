"""The members that a spec asks for, and what has become of each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxffn.errors import SpecError
from jaxffn.network.heads import Outcome, head_of
from jaxffn.network.metrics import as_cost
from jaxffn.network.params import Params, checked, checked_extra, filled, init, unstack
from jaxffn.spec.hyperparameters import bind
from jaxffn.spec.losses import Own
from jaxffn.spec.variations import variants
from jaxffn.training.batches import Dataset, Member
from jaxffn.training.driver import Progress
from jaxffn.training.loop import CrossFit
from jaxffn.training.predictor import Predictor
from jaxffn.workflows.model import Model
from jaxffn.workflows.preparing import Problem
from jaxffn.workflows.scoring import scores

BLOWN_UP = 1e4
"""A loss that ends this many times higher than it began has diverged, though it is finite."""


@dataclass(frozen=True, eq=False)
class Trained:
    variant: int
    fold: int
    split: int
    """The number of the one that it trained on: its fold, unless all members share one."""
    member: Member
    progress: Progress
    params: Params
    cost: float
    cross_fit: CrossFit | None

    @cached_property
    def held_out(self) -> Outcome:
        """In an ensemble, each row's answer is from weights that the row had no say in."""
        member, rows = self.member, self.member.validation
        if self.cross_fit is None:
            return _outcome(member, self.params, rows)
        sums, losses, _ = jax.tree.map(lambda a: a[: len(rows)], self.cross_fit)
        estimate = np.asarray(head_of(member.spec).estimate(sums), float)
        weight = member.dataset.sample_weight[rows].astype(float)
        return Outcome(estimate, member.dataset.rows.y[rows], weight, losses)


class Team(NamedTuple):
    """Every fold of every variant, or every restart, and how far each has come."""

    problem: Problem
    members: list[Member]
    runs: list[Progress]

    @property
    def copies(self) -> int:
        """How many members each variant has."""
        return _copies(self.problem)

    @property
    def budget(self) -> int:
        return self.problem.spec.train.budget


def team_of(problem: Problem, starts: Sequence[Params] = (), cross_fits: bool = True) -> Team:
    """Member i has the seed `train.seed + i`."""
    specs = [variant for variant in variants(problem.spec) for _ in range(_copies(problem))]
    members, cross_fits = [], cross_fits and bool(problem.spec.train.ensemble)
    for i, spec in enumerate(specs):
        seeded = bind(spec, {("train", "seed"): (spec.train.seed + i) % 2**32})
        train, validation = problem.splits[i % len(problem.splits)]
        given = starts[i % len(starts)] if starts else None
        members.append(Member(seeded, problem.dataset, train, validation, given, cross_fits))
    return Team(problem, members, [Progress() for _ in members])


def starts_of(problem: Problem, start: Model | list[Params] | None, params: Any) -> list[Params]:
    """The params that members start from, in turn; none if they are drawn."""
    starts = start or []
    if isinstance(starts, Model):
        stacked = [unstack(starts.params, i) for i in range(starts.members or 0)]
        starts = stacked or [starts.params]
    if len(starts) > 1 and not problem.spec.train.ensemble and problem.spec.train.restarts == 1:
        raise SpecError(
            "`start` is an ensemble, but the spec trains one network. Set train.ensemble, or "
            "start from ffn.member(model, 0)."
        )
    if is_extra_alone(params):
        extra: Any = checked_extra(problem.spec, params)
        return [checked(problem.spec, {**one, **extra}) for one in starts] or [extra]
    if params is not None and problem.encoding.is_fitted:
        raise SpecError(
            "`params` would meet an encoding that is fitted afresh, and so lose their meaning. To "
            "go on from a model, pass start=model. For weights that are meant for these rows' "
            "encoding, pass start=ffn.build(spec, params, rows=table)."
        )
    return [checked(problem.spec, one) for one in (starts if params is None else [params])]


def is_extra_alone(params: Any) -> bool:
    return isinstance(params, Mapping) and set(params) == {"extra"}


def _copies(problem: Problem) -> int:
    train = problem.spec.train
    if len(problem.splits) > 1:
        return len(problem.splits)
    return train.ensemble.folds if train.ensemble else train.restarts


def history_of(member: Member, records: np.ndarray) -> dict[str, list[float]]:
    """A member's records as columns of plain numbers."""
    step, loss, validation_loss, score = records.T
    epoch = np.ceil(step / member.plan.epoch)
    columns = {"epoch": epoch.astype(int), "step": step.astype(int), "loss": loss}
    if member.validates:
        columns["validation_loss"] = validation_loss
        columns[f"validation_{member.spec.train.monitor}"] = score
    return {name: values.tolist() for name, values in columns.items()}


def _outcome(member: Member, params: Params, rows: np.ndarray) -> Outcome:
    run = Predictor(member.spec, params, categories=member.dataset.categories)
    return outcome_on(run, member.dataset, rows)


def outcome_on(run: Predictor, dataset: Dataset, rows: np.ndarray) -> Outcome:
    batch = dataset.rows.take(rows)
    return run.outcome(batch.numbers, batch.codes, batch.y, dataset.sample_weight[rows])


def survivors(team: Team, benched: bool = False) -> tuple[list[Trained], list[str]]:
    """The members that have trained and can be used, and why any others cannot.

    Those that are benched count apart: they are given only if they are asked for.
    """
    problem, trained, failures = team.problem, [], []
    for i, (member, own) in enumerate(zip(team.members, team.runs, strict=True)):
        if own.benched != benched or own.runs is None:  # a callback may end the run early
            continue
        run, train = own.run, member.spec.train
        params, cost = run.best, float(run.best_score)
        if params is None or train.keep == "last":
            params, cost = run.latest, as_cost(train.monitor, own.records[-1:, 3].sum())
        failure = _failure(problem, member, params, own.records)
        if failure:
            failures.append(failure)
        else:
            variant, fold = divmod(i, team.copies)
            cross_fit = run.cross_fit if len(own.records) else None
            split = fold % len(problem.splits)
            trained.append(Trained(variant, fold, split, member, own, params, cost, cross_fit))
    return trained, failures


def _failure(problem: Problem, member: Member, params: Params, records: np.ndarray) -> str | None:
    """Why the member's result cannot be used, if it cannot."""
    if not len(records):
        return None
    steps, losses, _, monitored = records.T
    largest = np.max([np.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(params)])
    bad = ~np.isfinite(losses)
    bad[-1] |= not np.isfinite(largest)
    # Only a large loss or weight is worth two more passes over the rows.
    if max(losses[-1], 100 * largest) > BLOWN_UP and not isinstance(member.spec.loss, Own):
        drawn = jax.jit(init)(member.spec, jax.random.key(member.spec.train.seed))
        first = filled(member.start, drawn)
        ceiling = BLOWN_UP * max(1, _loss(problem, member, first))
        bad |= losses > ceiling
        bad[-1] |= not _loss(problem, member, params) <= ceiling  # after the last step
    monitor = member.spec.train.monitor
    if bad[-1] or (monitor == "loss" and not np.isfinite(monitored).any()):
        epoch = math.ceil(steps[bad.argmax()] / member.plan.epoch)
        return (
            f"Training diverged in epoch {epoch}. Lower train.optimizer.learning_rate, set "
            "train.clip_norm, or scale the inputs and targets (`data: {}` does)."
        )
    if not np.isfinite(monitored).any():
        return f"The validation rows have no {monitor}. Hold out more, or change train.monitor."
    return None


def _loss(problem: Problem, member: Member, params: Params) -> float:
    """On the rows that are in memory; infinite if there are none."""
    rows = np.union1d(member.train, member.validation)
    if not len(rows):
        return np.inf
    outcome = _outcome(member, params, rows)
    return scores(member.spec, problem.encoding.targets, outcome, ["loss"]).get("loss", np.nan)
