"""The formulas behind the scores, for NumPy on the host and for JAX inside the training loop.

Each takes arrays of shape (rows, columns) and a weight for each row, and gives a value for each
column. A column is a class, a label or a target.
"""

import numpy as np

from jaxffn.batch import Values

LOWER_IS_BETTER = ("loss", "log_loss", "brier", "rmse", "mae")
RANKINGS = ("auc", "average_precision")
"""The scores that sort the rows."""


def as_cost(name: str, score: Values) -> Values:
    """The score, signed so that lower is better."""
    return score if name in LOWER_IS_BETTER else -score


def mean(values: Values, weight: Values) -> Values:
    if isinstance(values, np.ndarray):  # whose sums down narrow columns are slow
        return weight @ values.astype(float, copy=False) / weight.sum()
    return (values * weight[:, None]).sum(0) / weight.sum()


def ratio(part: Values, whole: Values) -> Values:
    """Zero where both are."""
    return part / whole.__array_namespace__().where(whole > 0, whole, 1)


def precision(chosen: Values, truth: Values, weight: Values) -> Values:
    return ratio(mean(chosen & truth, weight), mean(chosen, weight))


def recall(chosen: Values, truth: Values, weight: Values) -> Values:
    return ratio(mean(chosen & truth, weight), mean(truth, weight))


def f1(chosen: Values, truth: Values, weight: Values) -> Values:
    return ratio(2 * mean(chosen & truth, weight), mean(chosen, weight) + mean(truth, weight))


def auc(ranking: Values, truth: Values, weight: Values) -> Values:
    """The chance that a row of a class outranks a row of another; a tie counts half."""
    xp, wins = ranking.__array_namespace__(), []
    for values, inside in zip(ranking.T, truth.T, strict=True):
        order = xp.argsort(values)
        values, inside, share = values[order], inside[order], weight[order] / weight.sum()
        below = xp.cumulative_sum(share * ~inside, include_initial=True)
        beaten = below[xp.searchsorted(values, values, side="left")]
        beaten_or_tied = below[xp.searchsorted(values, values, side="right")]
        wins.append(((beaten + beaten_or_tied) / 2 * share * inside).sum())
    pairs = mean(truth, weight) * mean(~truth, weight)
    return xp.minimum(ratio(xp.stack(wins), pairs), 1)


def average_precision(ranking: Values, truth: Values, weight: Values) -> Values:
    """The mean, over the rows of a class, of the precision if the threshold were at that row."""
    xp, totals = ranking.__array_namespace__(), []
    for values, inside in zip(-ranking.T, truth.T, strict=True):
        order = xp.argsort(values)
        values, inside, share = values[order], inside[order], weight[order] / weight.sum()
        last_tied = xp.searchsorted(values, values, side="right") - 1
        precisions = ratio(xp.cumulative_sum(share * inside), xp.cumulative_sum(share))
        totals.append((precisions[last_tied] * share * inside).sum())
    return xp.minimum(ratio(xp.stack(totals), mean(truth, weight)), 1)


def r2(estimate: Values, y: Values, weight: Values) -> Values:
    xp = estimate.__array_namespace__()
    error = mean((estimate - y) ** 2, weight)
    y = y - y[weight.argmax()][None]  # a constant target then has no spread, to the last bit
    spread = mean((y - mean(y, weight)[None]) ** 2, weight)
    return xp.where(spread > 0, 1 - ratio(error, spread), xp.where(error == 0, 1.0, 0.0))
