"""The members that a spec asks for, and the one Model that they make."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxffn.errors import DivergenceError, log
from jaxffn.network.heads import Head, Outcome, head_of
from jaxffn.network.metrics import as_cost
from jaxffn.network.params import Params, init, merge, stack, written
from jaxffn.spec.hyperparameters import bind
from jaxffn.spec.schema import Spec
from jaxffn.spec.variations import variants
from jaxffn.training.batches import Dataset, Member
from jaxffn.training.driver import Custom, Progress
from jaxffn.training.predictor import Predictor
from jaxffn.workflows.model import Model, Snapshots
from jaxffn.workflows.preparing import Problem
from jaxffn.workflows.scoring import outcome_of, scores

BLOWN_UP = 1e4
"""A loss that ends this many times higher than it began has diverged, though it is finite."""


class _Trained(NamedTuple):
    variant: int
    fold: int
    member: Member
    progress: Progress
    params: Params
    cost: float


def members_of(problem: Problem, starts: Sequence[Params] = ()) -> list[Member]:
    """Every fold of every variant, or every restart. Member i has the seed `train.seed + i`."""
    specs = [variant for variant in variants(problem.spec) for _ in range(_copies(problem.spec))]
    members = []
    for i, spec in enumerate(specs):
        seeded = bind(spec, {("train", "seed"): (spec.train.seed + i) % 2**32})
        train, validation = problem.splits[i % len(problem.splits)]
        start = starts[i % len(starts)] if starts else written(spec)
        members.append(Member(seeded, problem.dataset, train, validation, start))
    return members


def _copies(spec: Spec) -> int:
    return spec.train.ensemble.folds if spec.train.ensemble else spec.train.restarts


def history_of(member: Member, records: np.ndarray) -> dict[str, list[float]]:
    """A member's records as columns of plain numbers."""
    step, loss, validation_loss, score = records.T
    epoch = np.ceil(step / member.plan.epoch)
    columns = {"epoch": epoch.astype(int), "step": step.astype(int), "loss": loss}
    if member.validates:
        columns["validation_loss"] = validation_loss
        columns[f"validation_{member.spec.train.monitor}"] = score
    return {name: values.tolist() for name, values in columns.items()}


def assemble(
    problem: Problem, members: Sequence[Member], progress: Sequence[Progress], custom: Custom
) -> Model:
    """Keep the best restart, or weigh an ensemble's members; then score what was held out."""
    spec, head = problem.spec, head_of(problem.spec)
    trained = _survivors(problem, members, progress, custom)
    if not spec.train.ensemble:
        trained = [min(trained, key=lambda one: one.cost)]
        _note_if_unfinished(trained[0])
    folds = np.array([one.fold % len(problem.splits) for one in trained])
    held_out = []
    if trained[0].member.validates:
        held_out = [_outcome(one.member, one.params, one.member.validation) for one in trained]
    shares = _shares(head, np.array([one.variant for one in trained]), folds, held_out)
    kept = [one for one, share in zip(trained, shares, strict=True) if share]
    model = _model(problem, kept, shares[shares > 0])

    outcomes = {"validation": out_of_fold(head, held_out, folds, shares)} if held_out else {}
    if problem.test is not None:
        outcomes["test"] = outcome_of(model, problem.test)
    found = {}
    for kind, outcome in outcomes.items():
        baseline = np.broadcast_to(problem.baseline, outcome.estimate.shape)
        constant = outcome._replace(estimate=baseline)
        found[kind] = scores(spec, problem.encoding.targets, outcome)
        found[f"{kind}_baseline"] = scores(spec, problem.encoding.targets, constant)
    return replace(model, scores=found)


def _model(problem: Problem, kept: list[_Trained], shares: np.ndarray) -> Model:
    is_ensemble = problem.spec.train.ensemble is not None
    history: dict[str, list[float]] = {}
    for number, one in enumerate(kept):
        own = history_of(one.member, one.progress.records)
        if is_ensemble:
            own = {"member": [number] * len(own["step"]), **own}
        for name, values in own.items():
            history.setdefault(name, []).extend(values)
    params = stack([one.params for one in kept]) if is_ensemble else kept[0].params
    taken = kept[0].progress.snapshots
    return Model(
        spec=problem.spec,
        params=jax.device_put(params),
        encoding=problem.encoding,
        history=history,
        member_weights=tuple(shares.tolist()) if is_ensemble else None,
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


def _shares(
    head: Head, variants: np.ndarray, folds: np.ndarray, held_out: Sequence[Outcome]
) -> np.ndarray:
    """Each member's share. Variants are picked greedily, by their held-out squared error."""
    variants = np.unique(variants, return_inverse=True)[1]
    picks = np.ones(variants.max() + 1)
    if len(picks) > 1 and held_out:
        errors = []
        for variant in range(len(picks)):
            estimate, y, weight = out_of_fold(head, held_out, folds, 1.0 * (variants == variant))
            error = head.answer(estimate) - head.truth(y)
            errors.append((error * np.sqrt(weight)[:, None]).ravel())
        products, picks = np.stack(errors) @ np.stack(errors).T, np.zeros_like(picks)
        for _ in range(40):
            picks[np.argmin(2 * products @ picks + products.diagonal())] += 1
    return (picks / picks.sum() / np.bincount(variants))[variants]


def _survivors(
    problem: Problem, members: Sequence[Member], progress: Sequence[Progress], custom: Custom
) -> list[_Trained]:
    trained, failures = [], []
    for i, (member, own) in enumerate(zip(members, progress, strict=True)):
        if own.runs is None:  # a callback ended the run before this member began
            continue
        run, train = own.run, member.spec.train
        params, cost = run.best, float(run.best_score)
        if params is None or train.keep == "last":
            params, cost = run.state.params, as_cost(train.monitor, own.records[-1:, 3].sum())
        failure = _failure(problem, member, params, own.records, custom)
        if failure:
            failures.append(failure)
        else:
            variant, fold = divmod(i, _copies(problem.spec))
            trained.append(_Trained(variant, fold, member, own, params, cost))
    if not trained:
        raise DivergenceError(failures[0])
    if failures:
        log.warning("Left out %d of %d members. %s", len(failures), len(members), failures[0])
    return trained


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
        first = merge(
            jax.jit(init)(member.spec, jax.random.key(member.spec.train.seed)), member.start
        )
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


def _note_if_unfinished(one: _Trained) -> None:
    """A small table gets few steps from the default epochs."""
    records = one.progress.records
    recent = records[int(0.9 * len(records)) - 1 :, 2]
    if one.member.validates and len(recent) > 2 and recent[-1] == recent.min() < 0.97 * recent[0]:
        log.info("The validation loss was still falling. More train.epochs may help.")
