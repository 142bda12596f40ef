"""The models that a network has to beat: the best constant, and a linear model."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxffn.network.heads import Head, Multilabel, Normal, head_of
from jaxffn.spec.hyperparameters import for_prediction
from jaxffn.spec.losses import Absolute, Gamma, Huber, Own, Quantile
from jaxffn.spec.schema import Spec
from jaxffn.training.kernels import compiled_once

PENALTIES = np.logspace(-8, 2, 21)  # to try, as multiples of the inputs' mean variance
ROUNDS = 40  # of an iterated fit


class Linear(NamedTuple):
    slopes: np.ndarray  # (inputs, units)
    intercepts: np.ndarray  # (units,)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.slopes + self.intercepts[None]


def best_constant(
    head: Head, y: np.ndarray, weight: np.ndarray, mean: np.ndarray | None = None
) -> np.ndarray:
    """The estimate (units,) with the least loss on these rows.

    Args:
        mean: That of the truth, where it is known of more rows than these.
    """
    loss, weight = head.spec.loss_function, weight.astype(float)
    if isinstance(loss, Own):
        return _descended(head, np.zeros((len(y), 0)), y, weight).intercepts
    mean = np.average(head.truth(y), 0, weight) if mean is None else mean
    if isinstance(head, Multilabel):
        return head.logits_of(mean)
    if isinstance(head, Normal):
        variance = np.average(np.square(y - mean), 0, weight)
        return np.append(mean, np.log(variance + 1e-12) / 2)
    if isinstance(loss, Absolute | Quantile):
        share = loss.quantile if isinstance(loss, Quantile) else 0.5
        return np.quantile(y, share, axis=0, weights=weight, method="inverted_cdf")
    for _ in range(ROUNDS if isinstance(loss, Huber) else 0):  # a mean that discounts the far rows
        pull = weight[:, None] / np.maximum(np.abs(y - mean), getattr(loss, "delta", 1))
        mean = (pull * y).sum(0) / pull.sum(0)
    return mean


def linear_model(head: Head, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Linear:
    """The output layer's sums as a linear function of `x`, with a penalty that the rows choose."""
    spec = head.spec
    if isinstance(head, Multilabel):
        return _logistic(head, _Design(x, weight), head.truth(y)[:, -spec.sizes[-1] :])
    if spec.objective and y.shape[1] != head.width:
        return Linear(np.zeros((x.shape[1], head.width)), np.zeros(head.width))
    if spec.objective:  # which takes a network's params, and no line's
        return ridge(x, y, weight)
    if isinstance(spec.loss, Own):
        return _descended(head, x, y, weight)
    if spec.output_activation.name == "exp":
        return log_linear(x, y, weight, is_gamma=isinstance(spec.loss, Gamma))
    usual = y
    if isinstance(spec.loss, Absolute | Huber | Quantile):  # which no wild target should sway
        usual = y.clip(*np.quantile(y, [0.01, 0.99], axis=0))
    line = ridge(x, usual, weight)
    shift = best_constant(head, y - line(x), weight)  # to a quantile, say; and any deviations
    others = len(shift) - len(line.intercepts)
    slopes = np.pad(line.slopes, [(0, 0), (0, others)])
    return Linear(slopes, np.pad(line.intercepts, (0, others)) + shift)


class _Design:
    """Inputs, centred and turned to their principal axes, where a ridge regression is a product."""

    def __init__(self, x: np.ndarray, weight: np.ndarray) -> None:
        self.share = weight[:, None] / weight.sum(dtype=float)
        self.mean = (self.share * x).sum(0)
        self.variances, self.axes = _principal_axes(np.sqrt(self.share) * (x - self.mean))
        self.x = (x - self.mean) @ self.axes

    def solved(self, y: np.ndarray, penalty: float) -> Linear:
        aim = self.share * y
        return Linear(self.x.T @ aim / (self.variances + penalty)[:, None], aim.sum(0))

    def best_penalty(self, y: np.ndarray) -> float:
        """The one whose leave-one-out squared error is least."""
        x, share, y = self.x, self.share, y - (self.share * y).sum(0)
        products, squares = x.T @ (share * y), np.square(x)

        def error(penalty: float) -> float:
            inverse = 1 / (self.variances + penalty)[:, None]
            leverage = share * (1 + squares @ inverse)
            misses = (y - x @ (products * inverse)) / np.maximum(1 - leverage, 1e-12)
            return (share * np.square(misses)).sum()

        return min(PENALTIES * (self.variances.mean() if len(self.variances) else 1), key=error)

    def of_inputs(self, line: Linear) -> Linear:
        slopes = self.axes @ line.slopes
        return Linear(slopes, line.intercepts - self.mean @ slopes)


def _principal_axes(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of `x.T @ x` that are not zero, and their vectors (inputs, values)."""
    is_wide = x.shape[1] > len(x)
    values, vectors = np.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    kept = values > 1e-12 * values.max(initial=0)
    values, vectors = values[kept], vectors[:, kept]
    return values, x.T @ vectors / np.sqrt(values) if is_wide else vectors


def ridge(x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Linear:
    design = _Design(x, weight)
    return design.of_inputs(design.solved(y, design.best_penalty(y)))


def _logistic(head: Head, design: _Design, truth: np.ndarray) -> Linear:
    """Each round is one ridge regression, on the loss's bound by its curvature (Böhning, 1992)."""
    truth, units = truth.astype(float), truth.shape[1]
    penalty = design.best_penalty(truth)
    fitted = before = np.zeros_like(truth)
    sizes: list[Any] = []
    for number in range(ROUNDS):
        ahead = fitted + number / (number + 3) * (fitted - before)  # Nesterov's momentum
        aim = ahead + (truth - head.answer(ahead)[:, -units:]) / head.curvature
        # The penalty was chosen for the first round's slopes. Larger ones call for less.
        line = design.solved(aim, penalty * sizes[0] / sizes[-1] if sizes else penalty)
        sizes.append(np.linalg.norm(line.slopes) + 1e-300)
        before, fitted = fitted, line(design.x)
    return design.of_inputs(line)


def log_linear(x: np.ndarray, y: np.ndarray, weight: np.ndarray, *, is_gamma: bool) -> Linear:
    """The logarithm of the mean of `y`: a gamma or a Poisson regression, by Fisher's scoring."""
    design = _Design(x, weight)
    mean = np.maximum((design.share * y).sum(0), 1e-30)
    y = np.maximum(y / mean, 0)
    penalty = design.best_penalty(np.log(y + 0.1))
    x = np.column_stack([design.x, np.ones(len(y))])
    penalties = np.append(np.full(x.shape[1] - 1, penalty), 1e-9)
    fitted = np.zeros((x.shape[1], y.shape[1]))
    for _ in range(ROUNDS):
        said = np.exp(x @ fitted)
        pull = design.share if is_gamma else design.share * said
        gradient = x.T @ (pull * (y / said - 1)) - penalties[:, None] * fitted
        if is_gamma:  # whose curvature never changes
            step = gradient / (np.append(design.variances, 1) + penalties)[:, None]
        else:
            curvatures = [(x.T * own) @ x + np.diag(penalties) for own in pull.T]
            step = np.linalg.solve(curvatures, gradient.T[..., None])[..., 0].T
        largest = np.abs(x @ step).max(0)
        fitted += step / np.maximum(largest, 1)
        if largest.max() < 0.01:
            break
    return design.of_inputs(Linear(fitted[:-1], fitted[-1] + np.log(mean)))


def _descended(head: Head, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Linear:
    """For a loss of the user's, of which only the gradient is known."""
    from scipy.optimize import minimize  # which takes a quarter of a second

    shape, spec = (x.shape[1] + 1, head.spec.sizes[-1]), head.spec
    spec = for_prediction(spec).model_copy(update={"loss": spec.loss})

    def cost(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = _cost_and_gradient()(flat.reshape(shape), spec, x, y, weight)
        gradient = np.nan_to_num(np.array(gradient, float).ravel())
        return float(value) if np.isfinite(value) else 1e30, gradient

    options = {"maxiter": 5 * ROUNDS, "ftol": 0}
    found = minimize(cost, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", options=options)
    return Linear(found.x.reshape(shape)[:-1], found.x.reshape(shape)[-1])


@cache
def _cost_and_gradient() -> Callable[..., Any]:
    def cost(matrix: Array, spec: Spec, x: Array, y: Array, weight: Array) -> Array:
        slopes, intercepts = matrix[:-1], matrix[-1:]
        penalty = (slopes**2).sum() / (2 * len(x))
        return head_of(spec).loss(x @ slopes + intercepts, y, weight) + penalty

    return compiled_once(jax.value_and_grad(cost))
