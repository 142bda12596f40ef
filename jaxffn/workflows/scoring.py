"""Scores on the host, in float64."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from jaxffn.data.roles import read_examples
from jaxffn.data.targets import Targets
from jaxffn.errors import SpecError
from jaxffn.network import metrics
from jaxffn.network.heads import Head, Outcome, Terms, head_of, weighted_mean
from jaxffn.spec.losses import Gaussian, Own, Poisson
from jaxffn.spec.schema import SCORES, Spec
from jaxffn.tables.sources import Rows, Source
from jaxffn.tables.table import Table
from jaxffn.workflows.model import Model, check_model
from jaxffn.workflows.predicting import bounds, encoded, predictor
from jaxffn.workflows.terms import terms_of

COVERAGE = 0.9
"""Of the intervals that are scored."""
LOTS = 20
"""The held-out rows fall into so many, for their scores' standard errors."""
JACKKNIFED = 20_000  # estimates at most


def evaluate(
    model: Model,
    x: Rows | None = None,
    y: Rows | None = None,
    *,
    sample_weight: ArrayLike | None = None,
) -> dict[str, float]:
    """The task's scores by name, and `loss`: the spec's own, without penalties.

    For classes, `precision_NAME` and `recall_NAME` are each one's. For amounts, `coverage` and
    `interval_width` are those of the model's 90% intervals.

    Args:
        x: A table that holds the target, or the inputs beside `y`. The spec's own data if None.
        y: Labels or amounts, (rows,) or (rows, targets).
        sample_weight: (rows,).
    """
    return evaluated(model, examples_for(model, x, y, sample_weight))


def evaluated(model: Model, table: Table) -> dict[str, float]:
    """`evaluate`, of rows that have been read."""
    spec, targets, run = model.spec, model.encoding.targets, predictor(model)
    rows = encoded(model, table, run.dtype)
    outcome = run.outcome(*rows, targets.encode(table), table.row_weights)
    found = scores(spec, targets, outcome) | scores_by_class(spec, targets, outcome, model.terms)
    if model.intervals and model.intervals.can_cover(COVERAGE):
        low, high = bounds(model, *rows, outcome.estimate, COVERAGE)
        y, weight = model.terms.restored(outcome.y), outcome.weight / outcome.weight.max()
        found["coverage"] = float(metrics.mean((low <= y) & (y <= high), weight).mean())
        found["interval_width"] = float(metrics.mean(high - low, weight).mean())
    return found


def examples_for(model: Model, x: object, y: object = None, weight: object = None) -> Table:
    """Rows with their targets, as `evaluate` takes them."""
    check_model(model)
    return read_examples(model.spec, Source(x, y, weight), model.encoding)


def outcome_of(model: Model, table: Table) -> Outcome:
    run, y = predictor(model), model.encoding.targets.encode(table)
    return run.outcome(*encoded(model, table, run.dtype), y, table.row_weights)


def scores(
    spec: Spec,
    targets: Targets,
    outcome: Outcome,
    names: Iterable[str] | None = None,
    terms: Terms | None = None,
) -> dict[str, float]:
    """The task's scores, but for any that these rows leave undefined, such as AUC on one class."""
    head, terms, found = head_of(spec), terms or terms_of(spec, targets), {}
    weight = outcome.weight.astype(float) / outcome.weight.max(initial=1e-300)
    outcome = outcome._replace(estimate=outcome.estimate.astype(float), weight=weight)
    known = ["loss"] if has_loss(spec) else []
    if outcome.y.any() or not spec.objective:  # an objective without targets gets zeros
        known += SCORES[targets.task]
    for name in names or known:
        with np.errstate(all="ignore"):  # the estimates of a member that has diverged
            if name == "loss":
                value = _loss(head, targets, outcome)
            else:
                value = head.score(name, outcome, terms)
        if not math.isnan(value) and (name != "r2" or len(weight) > 1):
            found[name] = float(value) + 0.0  # not -0.0
    return found


def has_loss(spec: Spec) -> bool:
    """A function of the user's is not saved."""
    return not isinstance(spec.loss, Own) or spec.loss.function is not None


def _loss(head: Head, targets: Targets, outcome: Outcome) -> float:
    """A likelihood is that of the targets in their own units."""
    spec, estimate, y = head.spec, outcome.estimate, outcome.y
    weight = _with_class_weights(spec, targets, outcome)
    if isinstance(spec.loss, Poisson):
        return head.loss(estimate * targets.scale, y * targets.scale, weight)
    if isinstance(spec.loss, Gaussian):
        return head.loss(estimate, y, weight) + np.log(targets.scale).mean()
    if spec.objective:
        return math.nan if outcome.losses is None else weighted_mean(outcome.losses, weight)
    return head.loss(estimate, head.as_trained(y), weight)


def scores_by_class(
    spec: Spec, targets: Targets, outcome: Outcome, terms: Terms
) -> dict[str, float]:
    """`precision_` and `recall_` of each class that the rows hold or the model chose."""
    if targets.classes is None:
        return {}
    head, weight = head_of(spec), outcome.weight / outcome.weight.max()
    truth, chosen = head.truth(outcome.y), head.truth(head.decide(outcome.estimate, terms))
    precisions, recalls = (f(chosen, truth, weight) for f in (metrics.precision, metrics.recall))
    found = {}
    for i in np.flatnonzero(metrics.mean(truth | chosen, weight)):
        found[f"precision_{targets.classes[i]}"] = float(precisions[i])
        found[f"recall_{targets.classes[i]}"] = float(recalls[i])
    return found


def standard_errors(
    spec: Spec, targets: Targets, outcome: Outcome, terms: Terms, lots: np.ndarray
) -> dict[str, float]:
    """By a jackknife, which leaves out each lot in turn. Large lots are scored one by one."""
    one_by_one, each = outcome.estimate.size > JACKKNIFED, defaultdict(list)
    for lot in np.unique(lots) if np.ptp(lots) else ():
        rows = (lots == lot) == one_by_one
        own = terms._replace(threshold=terms.threshold[rows]) if np.ndim(terms.threshold) else terms  # type: ignore[index, arg-type]
        for name, value in scores(spec, targets, outcome.take(rows), terms=own).items():
            each[name].append(value)
    power = -0.5 if one_by_one else 0.5
    least = 1 / len(lots) if targets.classes else 0  # a perfect score on some rows proves little
    with np.errstate(all="ignore"):
        errors = {n: float(np.std(v) * (len(v) - 1) ** power) for n, v in each.items() if v[1:]}
    return {name: max(error, least) for name, error in errors.items()}


def _with_class_weights(spec: Spec, targets: Targets, outcome: Outcome) -> np.ndarray:
    if spec.train.class_weight is None:
        return outcome.weight
    by_class = class_weights(spec, targets, class_totals(targets, outcome.y, outcome.weight))
    return outcome.weight * by_class[outcome.y.ravel().astype(int)]


def class_weights(spec: Spec, targets: Targets, totals: np.ndarray) -> np.ndarray:
    """What `train.class_weight` gives each class. `totals` are their sums of sample weights."""
    chosen = spec.train.class_weight or {}
    if isinstance(chosen, str):
        return totals.sum() / (np.count_nonzero(totals) * np.where(totals > 0, totals, np.inf))
    weights = np.ones(len(totals))
    for label, weight in chosen.items():
        weights[targets.class_number(label)] = weight
    if not weights.any():
        raise SpecError("train.class_weight: at least one class needs a weight above zero.")
    return weights


def class_totals(targets: Targets, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.bincount(y.ravel().astype(int), weight, minlength=len(targets.classes or ()))
