"""Prediction intervals: conformal, on errors that a small model of the noise has evened out."""

import math
from typing import NamedTuple

import numpy as np

from jaxffn.errors import DataError
from jaxffn.network.heads import Head, Normal, Outcome
from jaxffn.spec.losses import Gamma, Poisson
from jaxffn.training.baselines import Linear, log_linear

MOST_ROWS, MOST_VALUES = 10_000, 2**22  # to calibrate on
MOST_CLUES = 12
LEAST_EVIDENCE = 3.0  # in standard errors, that a value tells of the noise
KNOTS = np.linspace(-1, 1, 17)


class Noise(NamedTuple):
    """How large the errors are, as a log-linear function of a few clues."""

    clues: np.ndarray
    """Their places among the network's inputs, followed by its estimates."""
    knots: np.ndarray
    """(clues, KNOTS): their quantiles."""
    line: Linear
    limits: np.ndarray
    """(2, targets): about the least and the most that it gave for those rows."""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.exp(self.line(_curves(values[:, self.clues], self.knots)).clip(*self.limits))


class Intervals(NamedTuple):
    noise: Noise
    errors: np.ndarray
    """(rows, targets): those of held-out rows over their noise, in rising order."""
    levels: np.ndarray
    """The chance that a new row's is no larger than each."""

    def reach(self, head: Head, x: np.ndarray, estimate: np.ndarray, coverage: float) -> np.ndarray:
        """Half the width (rows, targets), as the network scales the target."""
        places = np.count_nonzero(self.levels < coverage - 1e-9, axis=0)
        if places.max() == len(self.errors):
            needed = max(math.ceil(coverage / (1 - coverage) - 1e-6), len(self.errors) + 1)
            raise DataError(
                f"Intervals that cover {100 * coverage:g}% need {needed:,} held-out rows, but the "
                f"model has {len(self.errors):,}. Ask for less coverage."
            )
        bound = np.take_along_axis(self.errors, places[None], 0)
        return bound * self.noise(_values(head, x, estimate)) * _own_spread(head, estimate)

    def can_cover(self, coverage: float) -> bool:
        return bool(self.levels[-1].min() >= coverage - 1e-9)


def calibrated(head: Head, x: np.ndarray, outcome: Outcome, parts: np.ndarray) -> Intervals:
    """From held-out rows. Each part's noise is taken from the others, as a new row's will be.

    Args:
        x: Their inputs to the network, without any codes.
    """
    estimate, weight = outcome.estimate, outcome.weight
    values = _values(head, x, estimate)
    sizes = np.abs(outcome.y - head.answer(estimate)) / _own_spread(head, estimate)
    errors = np.empty_like(sizes)
    for part in np.unique(parts):
        own = parts == part
        others = own if own.all() else ~own
        noise = _noise(values[others], sizes[others], weight[others])
        errors[own] = sizes[own] / noise(values[own])
    levels = np.cumsum(weight[np.argsort(errors, 0)], 0) / (weight.sum() + weight.mean())
    return Intervals(_noise(values, sizes, weight), np.sort(errors, 0), levels)


def _values(head: Head, x: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    if head.spec.is_positive:  # whose noise goes by a power of the mean
        estimate = np.log(np.maximum(estimate, 1e-30))
    return np.hstack([x, estimate], dtype=float)


def _own_spread(head: Head, estimate: np.ndarray) -> np.ndarray | float:
    """The noise that the loss itself assumes, up to a factor."""
    if isinstance(head.spec.loss, Poisson | Gamma):
        return np.maximum(estimate, 1e-12) ** (0.5 if isinstance(head.spec.loss, Poisson) else 1)
    return head.deviation(estimate) if isinstance(head, Normal) else 1.0


def _noise(values: np.ndarray, sizes: np.ndarray, weight: np.ndarray) -> Noise:
    """A gamma regression of the errors' sizes, on the values that show a sign of mattering."""
    sizes = np.minimum(sizes, 2 * np.quantile(sizes, 0.98, axis=0) + 1e-30)  # one row sways nothing
    tamed = _standardized(np.sqrt(sizes / (sizes.mean(0) + 1e-30)).mean(1, keepdims=True))
    z = _standardized(values)
    evidence = np.abs([tamed.T @ z, tamed.T @ _standardized(np.abs(z))]).max((0, 1)) / len(z) ** 0.5
    clues = np.argsort(-evidence, kind="stable")[:MOST_CLUES]
    clues = clues[evidence[clues] > LEAST_EVIDENCE]
    places = np.rint((KNOTS + 1) / 2 * (len(values) - 1)).astype(int)
    knots = np.sort(values[:, clues], 0)[places].T
    curves = _curves(values[:, clues], knots)
    spread = curves.std(0) + 1e-6
    line = log_linear(curves / spread, sizes + 0.02 * sizes.mean(0), weight, is_gamma=True)
    line = line._replace(slopes=line.slopes / spread[:, None])
    return Noise(clues, knots, line, np.quantile(line(curves), [0.002, 0.998], axis=0))


def _standardized(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / (values.std(0) + 1e-12)


def _curves(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """(rows, 5 × clues): each one's value and rank, and bends at its quartiles; level outside."""
    curves = [np.zeros((len(values), 0))]
    for own, quantiles in zip(values.T, knots, strict=True):
        rank = np.interp(own, quantiles, KNOTS)
        share = np.interp(own, quantiles[[0, -1]], [0, 1])
        curves.append(np.column_stack([share, rank, abs(rank + 0.5), abs(rank), abs(rank - 0.5)]))
    return np.hstack(curves)
