"""How an ensemble's members share its answer, and what it says of the rows that they held out."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxffn.network.heads import Head, Outcome, Regression, head_of
from jaxffn.spec.losses import Own, Squared
from jaxffn.workflows.members import Trained
from jaxffn.workflows.preparing import Problem

MOST_ROWS = 20_000  # that judge a blend by a loss which must be worked out for each


def out_of_fold(
    head: Head, held_out: Sequence[Outcome], folds: np.ndarray, shares: np.ndarray
) -> Outcome:
    """Fold after fold, the blend of the members that did not train on it.

    Args:
        held_out, folds, shares: For each member: its outcome on its fold, that fold, its share.
    """
    parts = []
    for fold in np.unique(folds):
        own = np.flatnonzero(folds == fold).tolist()
        weights = shares[own] if shares[own].any() else np.ones(len(own))
        parts.append(_blended(head, [held_out[i] for i in own], weights / weights.sum()))
    return _joined(parts)


def _blended(head: Head, each: Sequence[Outcome], shares: np.ndarray) -> Outcome:
    """Of outcomes on the same rows."""
    used = np.flatnonzero(shares).tolist()
    if len(used) == 1:
        return each[used[0]]
    estimates = np.stack([each[i].estimate for i in used])
    losses = None if each[0].losses is None else shares[used] @ [each[i].losses for i in used]
    return each[0]._replace(estimate=head.blend(estimates, shares[used]), losses=losses)


def held_rows(problem: Problem, trained: Sequence[Trained]) -> np.ndarray:
    """Those of `out_of_fold`, in its order."""
    folds = np.unique([one.split for one in trained])
    return np.concatenate([problem.splits[fold].held_out for fold in folds])


def shares_of(problem: Problem, trained: Sequence[Trained]) -> np.ndarray:
    """Each member's share. Variants are picked greedily, by the held-out error of their blend."""
    variants = np.unique([one.variant for one in trained], return_inverse=True)[1]
    picks = np.ones(variants.max() + 1)
    if len(picks) > 1 and trained[0].member.validates:
        weight = problem.dataset.rows.weight[held_rows(problem, trained)]
        picks = _picks(problem, _by_variant(problem, trained), weight)
    elif not all(one.member.spec.train.linear_start for one in trained):
        # Only held-out rows could show that a linear model is good enough.
        picks[variants[[one.member.spec.train.linear_start for one in trained]]] = 0
    return (picks / picks.sum() / np.bincount(variants))[variants]


def cross_fitted(problem: Problem, trained: Sequence[Trained], parts: np.ndarray) -> Outcome:
    """`out_of_fold`, where the rows of each part get the blend that the other rows pick."""
    head, each = head_of(problem.spec), _by_variant(problem, trained)
    if len(each) == 1:
        return each[0]
    weight = problem.dataset.rows.weight[held_rows(problem, trained)]
    blends, places = [], np.argsort(np.argsort(parts, kind="stable"))
    for part in np.unique(parts):
        own = parts == part
        picks = _picks(problem, [one.take(~own) for one in each], weight[~own])
        blends.append(_blended(head, [one.take(own) for one in each], picks / picks.sum()))
    return _joined(blends).take(places)


def _joined(outcomes: Sequence[Outcome]) -> Outcome:
    return jax.tree.map(lambda *fields: np.concatenate(fields), *outcomes)


def _by_variant(problem: Problem, trained: Sequence[Trained]) -> list[Outcome]:
    """On a fold that a variant lacks, the others stand in for it."""
    head, held_out = head_of(problem.spec), [one.held_out for one in trained]
    folds, variants = np.array([(one.split, one.variant) for one in trained]).T
    return [out_of_fold(head, held_out, folds, 1.0 * (variants == v)) for v in np.unique(variants)]


def _picks(problem: Problem, each: Sequence[Outcome], weight: np.ndarray) -> np.ndarray:
    """How often each is the best one to add to the blend (Caruana et al., 2004)."""
    if not weight.any():
        return np.ones(len(each))
    miss, picks = _miss(head_of(problem.spec), each, weight.astype(float)), np.zeros(len(each))
    # A race leaves fewer rows to judge by, so it gets coarser shares.
    for count in range(1, 21 if problem.spec.train.budget else 41):
        misses = [miss((picks + one) / count) for one in np.eye(len(each))]
        picks[np.argmin(np.nan_to_num(misses, nan=np.inf))] += 1
    return picks


def _miss(head: Head, each: Sequence[Outcome], weight: np.ndarray) -> Callable[[np.ndarray], float]:
    """The loss of a blend. For cross-entropy it is the squared error, which no one row can sway."""
    loss = head.spec.loss_function
    if head.spec.objective:  # which judges one network at a time
        means = np.array([weight @ np.asarray(one.losses) for one in each])
        return lambda shares: shares @ means
    if isinstance(loss, Squared) or not (isinstance(head, Regression) or isinstance(loss, Own)):
        truth, root = head.truth(each[0].y), np.sqrt(weight)[:, None]
        errors = np.stack([(root * (head.answer(one.estimate) - truth)).ravel() for one in each])
        products = errors @ errors.T
        return lambda shares: shares @ products @ shares
    rows = slice(None, None, len(weight) // MOST_ROWS + 1)
    each, weight = [one.take(rows) for one in each], weight[rows]
    return lambda shares: float(head.loss(_blended(head, each, shares).estimate, each[0].y, weight))
