"""From trained members to a Model: tuned, scored and calibrated on rows that were held out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxffn.batch import dense
from jaxffn.errors import DivergenceError, log, without_notices
from jaxffn.network.heads import Outcome, Raw, Regression, head_of
from jaxffn.network.params import stack
from jaxffn.tables.table import Table
from jaxffn.training.baselines import best_constant
from jaxffn.training.batches import LINEAR_ROWS, Member
from jaxffn.training.loop import PARTS
from jaxffn.workflows import intervals
from jaxffn.workflows.blending import cross_fitted, held_rows, shares_of
from jaxffn.workflows.members import Team, Trained, history_of, survivors
from jaxffn.workflows.model import HeldOut, Model, Snapshots
from jaxffn.workflows.predicting import predictor
from jaxffn.workflows.preparing import Problem
from jaxffn.workflows.scoring import (
    LOTS,
    evaluated,
    outcome_of,
    scores,
    scores_by_class,
    standard_errors,
)
from jaxffn.workflows.terms import needs_tuning, terms_of, tuned


class Evidence(NamedTuple):
    """What a run said of some rows that it did not train on."""

    outcome: Outcome
    linear: np.ndarray | None
    """The estimates of a linear model, if the ensemble has one."""
    lots: np.ndarray
    """For each row, one of LOTS. Rows that depend on each other share theirs."""
    inputs: Callable[[np.ndarray], np.ndarray]
    """From the numbers of some of these rows to the model's inputs."""
    positions: np.ndarray | None
    """In the user's source."""
    team: Team

    @property
    def parts(self) -> np.ndarray:
        return self.lots * PARTS // LOTS


def assemble(team: Team, backtest: Team | None = None, *, scored: bool = True) -> Model:
    """Keep the best restart, or weigh an ensemble's members; then judge by what was held out."""
    problem = team.problem
    model, trained = _blended(team)
    validation = _backtested(model, backtest) if backtest else None
    is_needed = scored or needs_tuning(model.spec, model.encoding.targets)
    if is_needed and not validation and trained[0].member.validates:
        validation = _validated(team, trained)
    model = _tuned(model, validation, trained[0].member)
    if not scored:
        return model
    found: dict[str, dict[str, float]] = {}
    if validation:
        model = _calibrated(model, validation)
        found |= _scores(model, "validation", validation, validation)
        if validation.positions is not None and problem.source_rows:
            held = HeldOut(validation.outcome.estimate, validation.positions, problem.source_rows)
            model = replace(model, held_out=held)
    if problem.test is not None:
        found |= _scores(model, "test", _tested(model, model, team, problem.test), validation)
        with without_notices():
            found["test"] |= evaluated(model, problem.test) if model.intervals else {}
    return replace(model, scores=found)


def _blended(team: Team) -> tuple[Model, list[Trained]]:
    """The model, and the members that were in the running for it."""
    trained, failures = survivors(team)
    if not trained:
        raise DivergenceError(failures[0])
    if failures:
        tried = len(trained) + len(failures)
        log.warning("Left out %d of %d members. %s", len(failures), tried, failures[0])
    if not team.problem.spec.train.ensemble:
        trained = [min(trained, key=lambda one: one.cost)]
        _note_if_unfinished(trained[0])
    shares = shares_of(team.problem, trained)
    kept = [one for one, share in zip(trained, shares, strict=True) if share]
    return _model(team.problem, kept, shares[shares > 0]), trained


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


def _note_if_unfinished(one: Trained) -> None:
    """A small table gets few steps from the default epochs."""
    records = one.progress.records
    recent = records[int(0.9 * len(records)) - 1 :, 2]
    if one.member.validates and len(recent) > 2 and recent[-1] == recent.min() < 0.97 * recent[0]:
        log.info("The validation loss was still falling. More train.epochs may help.")


def _validated(team: Team, trained: Sequence[Trained]) -> Evidence:
    problem, dataset = team.problem, team.problem.dataset
    trained = [*trained, *survivors(team, benched=True)[0]]  # dropping those was a choice too
    rows = held_rows(problem, trained)
    lots = dataset.parts(rows, LOTS)

    def inputs(some: np.ndarray, rows: np.ndarray = rows) -> np.ndarray:
        batch = dataset.rows.take(rows[some])
        return dense(np, batch.numbers, batch.codes, dataset.categories)

    linear = [
        _linear(member, inputs, member.validation)
        for split in np.unique([one.split for one in trained])
        for member in _linear_members(team)[split : split + 1]
    ]
    outcome = cross_fitted(problem, trained, lots * PARTS // LOTS)
    positions = None if problem.positions is None else problem.positions[rows]
    return Evidence(
        outcome, np.concatenate(linear) if linear else None, lots, inputs, positions, team
    )


def _backtested(model: Model, team: Team) -> Evidence | None:
    """None if that run has come to nothing."""
    assert team.problem.test
    with without_notices():
        if not survivors(team)[0]:
            return None
        return _tested(model, _blended(team)[0], team, team.problem.test)


def _tested(model: Model, answering: Model, team: Team, table: Table) -> Evidence:
    """`answering` is the team's model."""
    everyone, dtype = np.arange(len(table)), predictor(model).dtype
    linear = None
    for member in _linear_members(team)[:1]:
        linear = _linear(member, lambda at, _: answering.encoding.inputs(table.take(at)), everyone)
    return Evidence(
        outcome=outcome_of(answering, table),
        linear=linear,
        lots=_lots(model, table),
        inputs=lambda some: model.encoding.inputs(table.take(some), dtype),
        positions=table.row_numbers,
        team=team,
    )


def _lots(model: Model, table: Table) -> np.ndarray:
    """Periods, or else whole groups, or else any rows."""
    data, units = model.spec.data, np.arange(len(table))
    for name in (data.group, data.time) if data else ():
        units = table.columns[name].values if name and name in table.columns else units
    names, ranks = np.unique(units, return_inverse=True)
    if not (data and data.time in table.columns):
        ranks = np.random.default_rng(0).permutation(len(names))[ranks]
    return ranks * LOTS // len(names)


def _linear_members(team: Team) -> list[Member]:
    """One for each fold, whether or not it has trained."""
    return [member for member in team.members if member.spec.train.linear_start][: team.copies]


def _linear(
    member: Member, inputs: Callable[[np.ndarray, np.ndarray], np.ndarray], rows: np.ndarray
) -> np.ndarray:
    blocks = np.array_split(np.arange(len(rows)), len(rows) // 4096 + 1)
    sums = [member.linear(inputs(block, rows)[:, member.dataset.linear]) for block in blocks]
    return np.asarray(head_of(member.spec).estimate(np.concatenate(sums)), float)


def _tuned(model: Model, validation: Evidence | None, member: Member) -> Model:
    spec, targets = model.spec, model.encoding.targets
    if not needs_tuning(spec, targets):
        return model
    if validation:
        outcome = validation.outcome
    else:
        rows = member.sample(LINEAR_ROWS)
        estimate = predictor(model)(rows.numbers, "estimate").astype(float)
        weight = rows.weight.astype(float)
        if spec.train.weight_by_class:
            weight /= np.maximum(spec.train.weight_by_class, 1e-30)[rows.y.ravel().astype(int)]
        outcome = Outcome(estimate, rows.y, weight)
        if spec.threshold:
            log.warning("No rows were held out, so the training rows chose the threshold.")
    return replace(model, encoding=replace(model.encoding, targets=tuned(spec, targets, outcome)))


def _calibrated(model: Model, validation: Evidence) -> Model:
    """With intervals, if its answers are amounts."""
    head, outcome = model.head, validation.outcome
    if not isinstance(head, Regression) or isinstance(head, Raw) or head.is_step:
        return model
    width = model.encoding.width - len(model.spec.code_sizes)
    most = min(intervals.MOST_ROWS, max(intervals.MOST_VALUES // (width + 16 * head.width), 1000))
    some = np.random.default_rng(0).permutation(np.flatnonzero(outcome.weight))[:most]
    x, parts = validation.inputs(some)[:, :width], validation.parts[some]
    if model.spec.data and model.spec.data.time:
        # When the errors were large is no clue to when they will be.
        x[:, [model.spec.data.time in sources for sources in model.encoding.sources[:width]]] = 0
    with np.errstate(all="ignore"):
        found = intervals.calibrated(head, x, outcome.take(some), parts)
    is_finite = all(np.isfinite(array).all() for array in jax.tree.leaves(found))
    return replace(model, intervals=found) if is_finite else model


def _scores(
    model: Model, kind: str, evidence: Evidence, validation: Evidence | None
) -> dict[str, dict[str, float]]:
    """The model's, and its rivals'. Each is tuned on its own answers for the validation rows."""
    spec, targets, outcome = model.spec, model.encoding.targets, evidence.outcome
    terms = terms_of(spec, targets)
    if isinstance(spec.threshold, str) and evidence is validation:
        terms = terms._replace(threshold=_cross_fitted_thresholds(model, evidence))
    found = {kind: scores(spec, targets, outcome, terms=terms)}
    found[kind] |= scores_by_class(spec, targets, outcome, terms)
    if spec.train.ensemble:
        found[f"{kind}_standard_error"] = standard_errors(
            spec, targets, outcome, terms, evidence.lots
        )
    if spec.objective:  # which takes a network's params, and no rival's
        return found
    own, judged = _rivals(evidence), validation or evidence
    is_tuned_apart = judged is not evidence and needs_tuning(spec, targets)
    for name, tuning in (_rivals(judged) if is_tuned_apart else own).items():
        its_targets = tuned(spec, targets, judged.outcome._replace(estimate=tuning))
        found[f"{kind}_{name}"] = scores(spec, its_targets, outcome._replace(estimate=own[name]))
    if spec.train.class_weight:  # under which another constant has the least loss
        weighted = outcome._replace(estimate=_constant(evidence, with_class_weights=True))
        found[f"{kind}_baseline"] |= scores(spec, targets, weighted, ["loss"])
    return found


def _cross_fitted_thresholds(model: Model, evidence: Evidence) -> np.ndarray:
    """(rows, 1): for each row, the one that the other parts choose."""
    thresholds, parts = np.full((len(evidence.lots), 1), 0.5), evidence.parts
    for part in np.unique(parts):
        others = evidence.outcome.take(parts != part)
        thresholds[parts == part] = tuned(model.spec, model.encoding.targets, others).threshold
    return thresholds


def _rivals(evidence: Evidence) -> dict[str, np.ndarray]:
    linear = {} if evidence.linear is None else {"linear": evidence.linear}
    return linear | {"baseline": _constant(evidence)}


def _constant(evidence: Evidence, with_class_weights: bool = False) -> np.ndarray:
    problem, member = evidence.team.problem, evidence.team.members[0]
    if problem.spool:
        *_, y, weight = member.sample(LINEAR_ROWS)
    else:
        y, weight = problem.dataset.rows.y[member.train], problem.dataset.rows.weight[member.train]
    mean = None if with_class_weights else problem.mean
    constant = best_constant(head_of(problem.spec), y, weight, mean)
    return np.broadcast_to(constant, evidence.outcome.estimate.shape)
