"""The members that a spec asks for, and the one Model that they make."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from jaxffn.errors import DivergenceError, log
from jaxffn.network.heads import Head, Outcome, head_of
from jaxffn.network.metrics import as_cost
from jaxffn.network.params import Params, filled, init, stack
from jaxffn.spec.hyperparameters import bind
from jaxffn.spec.variations import variants
from jaxffn.training.batches import Dataset, Member
from jaxffn.training.driver import Custom, Progress
from jaxffn.training.predictor import Predictor
from jaxffn.workflows.model import Model, Snapshots
from jaxffn.workflows.preparing import Problem
from jaxffn.workflows.scoring import outcome_of, scores

BLOWN_UP = 1e4
"""A loss that ends this many times higher than it began has diverged, though it is finite."""


@dataclass(frozen=True, eq=False)
class Trained:
    variant: int
    fold: int
    member: Member
    progress: Progress
    params: Params
    cost: float

    @cached_property
    def held_out(self) -> Outcome:
        return _outcome(self.member, self.params, self.member.validation)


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


def team_of(problem: Problem, starts: Sequence[Params] = ()) -> Team:
    """Member i has the seed `train.seed + i`."""
    specs = [variant for variant in variants(problem.spec) for _ in range(_copies(problem))]
    members = []
    for i, spec in enumerate(specs):
        seeded = bind(spec, {("train", "seed"): (spec.train.seed + i) % 2**32})
        train, validation = problem.splits[i % len(problem.splits)]
        given = starts[i % len(starts)] if starts else None
        members.append(Member(seeded, problem.dataset, train, validation, given))
    return Team(problem, members, [Progress() for _ in members])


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


def assemble(team: Team, custom: Custom) -> Model:
    """Keep the best restart, or weigh an ensemble's members; then score what was held out."""
    problem, spec, head = team.problem, team.problem.spec, head_of(team.problem.spec)
    trained, failures = survivors(team, custom)
    if not trained:
        raise DivergenceError(failures[0])
    if failures:
        tried = len(trained) + len(failures)
        log.warning("Left out %d of %d members. %s", len(failures), tried, failures[0])
    if not spec.train.ensemble:
        trained = [min(trained, key=lambda one: one.cost)]
        _note_if_unfinished(trained[0])
    shares = shares_of(problem, trained)
    kept = [one for one, share in zip(trained, shares, strict=True) if share]
    model = _model(problem, kept, shares[shares > 0])

    outcomes = {}
    if trained[0].member.validates:
        held_out = [one.held_out for one in trained]
        outcomes["validation"] = out_of_fold(head, held_out, _folds(problem, trained), shares)
    if problem.test is not None:
        outcomes["test"] = outcome_of(model, problem.test)
    found = {}
    for kind, outcome in outcomes.items():
        baseline = np.broadcast_to(problem.baseline, outcome.estimate.shape)
        constant = outcome._replace(estimate=baseline)
        found[kind] = scores(spec, problem.encoding.targets, outcome)
        found[f"{kind}_baseline"] = scores(spec, problem.encoding.targets, constant)
    return replace(model, scores=found)


def _model(problem: Problem, kept: list[Trained], shares: np.ndarray) -> Model:
    ensemble = problem.spec.train.ensemble
    history: dict[str, list[float]] = {}
    for number, one in enumerate(kept):
        own = history_of(one.member, one.progress.records)
        if problem.spec.train.budget:
            own = {"fold": [one.fold] * len(own["step"]), **own}
        if ensemble:
            own = {"member": [number] * len(own["step"]), **own}
        for name, values in own.items():
            history.setdefault(name, []).extend(values)
    params = stack([one.params for one in kept]) if ensemble else kept[0].params
    taken = kept[0].progress.snapshots
    return Model(
        spec=problem.spec,
        params=jax.device_put(params),
        encoding=problem.encoding,
        history=history,
        member_weights=tuple(shares.tolist()) if ensemble else None,
        snapshots=Snapshots(tuple(taken), stack(list(taken.values()))) if taken else None,
    )


def _outcome(member: Member, params: Params, rows: np.ndarray) -> Outcome:
    run = Predictor(member.spec, params, categories=member.dataset.categories)
    return outcome_on(run, member.dataset, rows)


def outcome_on(run: Predictor, dataset: Dataset, rows: np.ndarray) -> Outcome:
    batch = dataset.rows.take(rows)
    estimate = run(batch.numbers, "estimate", batch.codes)
    return Outcome(estimate.astype(float), batch.y, dataset.sample_weight[rows].astype(float))


def out_of_fold(
    head: Head, held_out: Sequence[Outcome], folds: np.ndarray, shares: np.ndarray
) -> Outcome:
    """Fold after fold, the blend of the members that did not train on it.

    Args:
        held_out, folds, shares: For each member: its outcome on its fold, that fold, its share.
    """
    parts = []
    for fold in np.unique(folds):
        own = np.flatnonzero(folds == fold)
        weights = shares[own] if shares[own].any() else np.ones(len(own))
        each = np.stack([held_out[i].estimate for i in own[weights > 0]])
        estimate = head.blend(each, weights[weights > 0] / weights.sum())
        parts.append(held_out[own[0]]._replace(estimate=estimate))
    return Outcome(*map(np.concatenate, zip(*parts, strict=True)))


def _folds(problem: Problem, trained: Sequence[Trained]) -> np.ndarray:
    return np.array([one.fold % len(problem.splits) for one in trained])


def shares_of(problem: Problem, trained: Sequence[Trained]) -> np.ndarray:
    """Each member's share. Variants are picked greedily, by the held-out error of their blend."""
    variants = np.unique([one.variant for one in trained], return_inverse=True)[1]
    picks = np.ones(variants.max() + 1)
    if len(picks) > 1 and trained[0].member.validates:
        head, folds = head_of(problem.spec), _folds(problem, trained)
        held_out = [one.held_out for one in trained]
        each = [
            out_of_fold(head, held_out, folds, 1.0 * (variants == v)) for v in range(len(picks))
        ]
        # A race leaves fewer rows to judge by, so it gets coarser shares.
        picks = _picks(head, each, 20 if problem.spec.train.budget else 40)
    elif not all(one.member.spec.train.linear_start for one in trained):
        # Only held-out rows could show that a linear model is good enough.
        picks[variants[[one.member.spec.train.linear_start for one in trained]]] = 0
    return (picks / picks.sum() / np.bincount(variants))[variants]


def _picks(head: Head, each: Sequence[Outcome], rounds: int) -> np.ndarray:
    """How often each is the best one to add to a mean of answers (Caruana et al., 2004)."""
    _, y, weight = each[0]
    answers = [head.answer(one.estimate) for one in each]
    picks, total = np.zeros(len(each)), np.zeros_like(answers[0])
    for count in range(1, rounds + 1):
        best = np.argmin([head.miss((total + answer) / count, y, weight) for answer in answers])
        picks[best] += 1
        total += answers[best]
    return picks


def survivors(team: Team, custom: Custom) -> tuple[list[Trained], list[str]]:
    """The members that have trained and can be used, and why any others cannot."""
    problem, trained, failures = team.problem, [], []
    for i, (member, own) in enumerate(zip(team.members, team.runs, strict=True)):
        if own.benched or own.runs is None:  # a callback may end the run before a member begins
            continue
        run, train = own.run, member.spec.train
        params, cost = run.best, float(run.best_score)
        if params is None or train.keep == "last":
            params, cost = run.latest, as_cost(train.monitor, own.records[-1:, 3].sum())
        failure = _failure(problem, member, params, own.records, custom)
        if failure:
            failures.append(failure)
        else:
            variant, fold = divmod(i, team.copies)
            trained.append(Trained(variant, fold, member, own, params, cost))
    return trained, failures


def _failure(
    problem: Problem, member: Member, params: Params, records: np.ndarray, custom: Custom
) -> str | None:
    """Why the member's result cannot be used, if it cannot."""
    if not len(records):
        return None
    steps, losses, _, monitored = records.T
    largest = np.max([np.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(params)])
    bad = ~np.isfinite(losses)
    bad[-1] |= not np.isfinite(largest)
    # Only a large loss or weight is worth two more passes over the rows.
    if max(losses[-1], 100 * largest) > BLOWN_UP and not custom.loss:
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


def _note_if_unfinished(one: Trained) -> None:
    """A small table gets few steps from the default epochs."""
    records = one.progress.records
    recent = records[int(0.9 * len(records)) - 1 :, 2]
    if one.member.validates and len(recent) > 2 and recent[-1] == recent.min() < 0.97 * recent[0]:
        log.info("The validation loss was still falling. More train.epochs may help.")
