"""Scores on the host, in float64."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from jaxffn.data.roles import read_examples
from jaxffn.data.targets import Targets
from jaxffn.errors import SpecError
from jaxffn.network.heads import Outcome, head_of
from jaxffn.spec.schema import SCORES, Spec
from jaxffn.tables.sources import Rows, Source
from jaxffn.tables.table import Table
from jaxffn.workflows.model import Model, check_model
from jaxffn.workflows.predicting import results


def evaluate(
    model: Model,
    x: Rows | None = None,
    y: Rows | None = None,
    *,
    sample_weight: ArrayLike | None = None,
) -> dict[str, float]:
    """The task's scores by name, and `loss`: the spec's own, without penalties.

    Args:
        x: A table that holds the target, or the inputs beside `y`. The spec's own data if None.
        y: Labels or amounts, (rows,) or (rows, targets).
        sample_weight: (rows,).
    """
    table = examples_for(model, x, y, sample_weight)
    return scores(model.spec, model.encoding.targets, outcome_of(model, table))


def examples_for(model: Model, x: object, y: object = None, weight: object = None) -> Table:
    """Rows with their targets, as `evaluate` takes them."""
    check_model(model)
    return read_examples(model.spec, Source(x, y, weight), model.encoding)


def outcome_of(model: Model, table: Table) -> Outcome:
    y = model.encoding.targets.encode(table)
    return Outcome(results(model, table, "estimate"), y, table.row_weights)


def scores(
    spec: Spec, targets: Targets, outcome: Outcome, names: Iterable[str] | None = None
) -> dict[str, float]:
    """The task's scores, but for any that these rows leave undefined, such as AUC on one class."""
    head, found = head_of(spec), {}
    estimate, y, weight = outcome.estimate.astype(float), outcome.y, outcome.weight.astype(float)
    outcome = Outcome(estimate, y, weight / weight.max(initial=1e-300))
    for name in names or ("loss", *SCORES[targets.task]):
        with np.errstate(all="ignore"):  # the estimates of a member that has diverged
            if name == "loss":
                value = head.loss(estimate, y, _with_class_weights(spec, targets, outcome))
            else:
                value = head.score(name, outcome, targets.scale, positive(spec, targets))
        if not math.isnan(value) and (name != "r2" or len(y) > 1):
            found[name] = float(value) + 0.0  # not -0.0
    return found


def _with_class_weights(spec: Spec, targets: Targets, outcome: Outcome) -> np.ndarray:
    if spec.train.class_weight is None:
        return outcome.weight
    by_class = class_weights(spec, targets, class_totals(targets, outcome.y, outcome.weight))
    return outcome.weight * by_class[outcome.y.ravel().astype(int)]


def positive(spec: Spec, targets: Targets) -> int:
    """The number of the class that F1 and AUC score."""
    if spec.positive_class is None:
        return 1
    if not targets.is_two_classes:
        raise SpecError("positive_class is for two classes; more are scored by their mean.")
    return targets.class_number(spec.positive_class)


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
