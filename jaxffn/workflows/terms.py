"""How a model's estimates become the user's answers, and the part of that which rows tune."""

from dataclasses import replace

import numpy as np

from jaxffn.data.targets import Targets
from jaxffn.errors import SpecError
from jaxffn.network import metrics
from jaxffn.network.heads import Outcome, Terms, head_of
from jaxffn.spec.losses import Huber, Squared
from jaxffn.spec.schema import Spec

CANDIDATES = 2000  # thresholds to try


def terms_of(spec: Spec, targets: Targets) -> Terms:
    threshold = targets.threshold if isinstance(spec.threshold, str) else spec.threshold
    center, scale, width = targets.center, targets.scale, head_of(spec).width
    if targets.task == "regression" and width != targets.units:  # outputs of the user's own
        center, scale = np.zeros(width), np.ones(width)
    return Terms(center, scale, targets.smearing, positive(spec, targets), threshold)


def positive(spec: Spec, targets: Targets) -> int:
    """Of two classes, the number of the one that is scored and decided on."""
    if spec.positive_class is None:
        return 1
    if not targets.is_two_classes:
        raise SpecError("positive_class is for two classes; more are scored by their mean.")
    return targets.class_number(spec.positive_class)


def needs_tuning(spec: Spec, targets: Targets) -> bool:
    return isinstance(spec.threshold, str) or targets.smearing is not None


def tuned(spec: Spec, targets: Targets, outcome: Outcome) -> Targets:
    """The targets with the threshold and the smearing that suit these answers."""
    if isinstance(spec.threshold, str):
        return replace(targets, threshold=_best_threshold(spec, targets, outcome))
    if targets.smearing is None:
        return targets
    smearing = np.ones(targets.units)  # a quantile needs none, and a Gaussian has its own
    if isinstance(spec.loss_function, Squared | Huber):  # Duan, 1983
        errors = (outcome.y - outcome.estimate) * targets.scale
        smearing = np.average(np.exp(errors.clip(-30, 30)), 0, outcome.weight)
    return replace(targets, smearing=smearing)


def _best_threshold(spec: Spec, targets: Targets, outcome: Outcome) -> float:
    """It lies midway between two rows' probabilities. Of equals, the nearest to one half wins."""
    head, weight = head_of(spec), outcome.weight
    chances, truth = head.answer(outcome.estimate), head.truth(outcome.y)
    if targets.task == "classification":
        own = [positive(spec, targets)]
        chances, truth = chances[:, own], truth[:, own]
    distinct = np.unique(np.append(chances, [0, 1]))
    middles = (distinct[1:] + distinct[:-1]) / 2
    tried = np.append(middles[:: len(middles) // CANDIDATES + 1], 0.5).clip(1e-30, 1 - 1e-7)
    tried = tried[np.argsort(np.abs(tried - 0.5), kind="stable")]
    total = np.zeros(len(tried))
    for values, inside in zip(chances.T, truth.T, strict=True):
        order = np.argsort(values)
        below = np.searchsorted(values[order], tried)
        ins, outs = (np.append(0, np.cumsum((weight * side)[order])) for side in (inside, ~inside))
        hits, passes = ins[-1] - ins[below], outs[below]
        if spec.threshold == "f1":
            total += metrics.ratio(2 * hits, hits + outs[-1] - passes + ins[-1])
        elif spec.threshold == "accuracy":
            total += hits + passes
        else:
            total += metrics.ratio(hits, ins[-1]) + metrics.ratio(passes, outs[-1])
    return float(tried[np.argmax(total >= total.max() * (1 - 1e-12))])
