"""What a network's outputs mean. One head for each kind owns its loss, answer, blend and scores.

A head works on *estimates* of shape (rows, units): logits for classes, and outputs for amounts.
They may be JAX arrays, or NumPy arrays for scoring in float64.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxffn.batch import Values
from jaxffn.errors import DataError, SpecError
from jaxffn.network import metrics
from jaxffn.network.forward import Product, activate, forward, matmul
from jaxffn.network.params import Params, check_layers, penalty
from jaxffn.spec.hyperparameters import is_on
from jaxffn.spec.losses import CrossEntropy, Gaussian, Own
from jaxffn.spec.schema import Spec


class Outcome(NamedTuple):
    """What a network estimated for some rows, and the truth."""

    estimate: Values
    y: Values
    weight: Values
    losses: Values | None = None
    """Each row's, by an objective of the user's, which the estimates alone do not settle."""

    def take(self, rows: Values) -> "Outcome":
        return jax.tree.map(lambda field: field[rows], self)


class Terms(NamedTuple):
    """What it takes to read a head's estimates in the user's terms."""

    center: Values
    scale: Values
    """(amounts,): a target is `amount * scale + center`."""
    smearing: Values | None = None
    """(amounts,), if that is its logarithm: the target's mean over the exponential of it."""
    positive: Values = 1
    """Of two classes, the one that is scored and decided on."""
    threshold: Values | None = None
    """The least probability at which it, or a label, is chosen: one, or (rows, 1)."""

    def restored(self, y: Values) -> Values:
        """Encoded targets (rows, amounts) in their own units."""
        y = y * self.scale[None] + self.center[None]
        return y if self.smearing is None else y.__array_namespace__().exp(y)


@dataclass(frozen=True)
class Head(ABC):
    spec: Spec
    curvature: ClassVar[float] = 1.0
    """A bound on how fast the answer moves with the estimate."""

    @property
    def width(self) -> int:
        """How many amounts, labels or classes an answer has."""
        return self.spec.sizes[-1]

    def estimate(self, sums: Values) -> Values:
        """From the last layer's sums. Classes keep them, so no activation is applied twice."""
        return sums

    @abstractmethod
    def answer(self, estimate: Values) -> Values:
        """A probability for each class, or amounts as the network scales them."""

    def restored(self, estimate: Values, terms: Terms) -> Values:
        """The answer, with amounts in the target's units."""
        return self.answer(estimate)

    @abstractmethod
    def decide(self, estimate: Values, terms: Terms | None = None) -> Values:
        """A class number for each row, 0 or 1 for each label, or the amounts."""

    @abstractmethod
    def truth(self, y: Values) -> Values:
        """The answer that would be exactly right."""

    @abstractmethod
    def blend(self, each: Values, shares: Values) -> Values:
        """One estimate from (members, rows, units), whose answer is the members' mean."""

    @abstractmethod
    def score(self, name: str, outcome: Outcome, terms: Terms) -> Values:
        """One of the task's scores, or NaN if the rows leave it undefined."""

    def as_trained(self, y: Values) -> Values:
        """Encoded targets in the form in which a step gets them."""
        return y

    def loss(self, estimate: Values, y: Values, weight: Values | None) -> Values:
        """The weighted mean over the rows."""
        if isinstance(self.spec.loss, Own):
            estimate, y = jnp.asarray(estimate), jnp.asarray(y)
            losses = jnp.asarray(self.spec.loss(estimate, y))
            return weighted_mean(_for_each_row(losses, estimate.shape, y.shape), weight)
        xp = estimate.__array_namespace__()
        targets = self._targets(xp.asarray(y), estimate.shape).astype(estimate.dtype)
        if weight is not None:  # a NaN target would poison the gradient even at zero weight
            weight = _weights(xp.asarray(weight), estimate.shape[:-1])
            targets = xp.where(weight[..., None] == 0, 1, targets)
        return weighted_mean(self._row_losses(estimate, targets), weight)

    def _row_losses(self, estimate: Values, targets: Values) -> Values:
        xp = estimate.__array_namespace__()
        return self.spec.loss_function(xp, estimate, targets).mean(-1)

    def _targets(self, y: Values, shape: tuple[int, ...]) -> Values:
        """`y` in the outputs' shape, never by broadcasting."""
        if y.shape == shape or (*y.shape, 1) == shape:
            return y.reshape(shape)
        advice = "" if self.spec.implied_task else " For class numbers, set `task` in the spec."
        raise DataError(f"Targets of shape {y.shape} do not fit outputs of {shape}.{advice}")


def _for_each_row(losses: Array, outputs: tuple[int, ...], targets: tuple[int, ...]) -> Array:
    """What a function of the user's gave, as (rows,)."""
    rows = outputs[:-1]
    if losses.shape == rows:
        return losses
    if losses.shape not in (outputs, targets):
        raise SpecError(
            f"A loss function must return a loss for each row, of shape {rows} or {outputs}, "
            f"but it returned {losses.shape}. The targets have the shape {targets}."
        )
    return losses.mean(-1)


class Regression(Head):
    """One amount for each unit."""

    @property
    def is_step(self) -> bool:
        """A step has no gradient, so it trains as a sigmoid, which is then rounded."""
        return self.spec.output_activation.name == "step"

    def estimate(self, sums: Values) -> Values:
        return jax.nn.sigmoid(sums) if self.is_step else activate(self.spec.output_activation, sums)

    def answer(self, estimate: Values) -> Values:
        return (estimate > 0.5).astype(estimate.dtype) if self.is_step else estimate

    def restored(self, estimate: Values, terms: Terms) -> Values:
        amounts = terms.restored(self.answer(estimate))
        return amounts if terms.smearing is None else amounts * terms.smearing[None]

    def decide(self, estimate: Values, terms: Terms | None = None) -> Values:
        return self.restored(estimate, terms) if terms else self.answer(estimate)

    def truth(self, y: Values) -> Values:
        return y

    def blend(self, each: Values, shares: Values) -> Values:
        return (each * shares[:, None, None]).sum(0)

    def score(self, name: str, outcome: Outcome, terms: Terms) -> Values:
        if outcome.y.shape[1] != self.width:
            return np.nan
        if terms.smearing is None:  # a large centre would cost digits, and change no score
            terms = terms._replace(center=0 * terms.center)
        said, y = self.restored(outcome.estimate, terms), terms.restored(outcome.y)
        if name == "rmse":
            return (metrics.mean((said - y) ** 2, outcome.weight) ** 0.5).mean()
        if name == "mae":
            return metrics.mean(abs(said - y), outcome.weight).mean()
        return metrics.r2(said, y, outcome.weight).mean()


class Normal(Regression):
    """For each amount a mean, and then for each the logarithm of its standard deviation."""

    @property
    def width(self) -> int:
        return self.spec.sizes[-1] // 2

    def answer(self, estimate: Values) -> Values:
        return estimate[:, 0 : self.width]

    def deviation(self, estimate: Values) -> Values:
        return estimate.__array_namespace__().exp(estimate[:, self.width : 2 * self.width])

    def restored(self, estimate: Values, terms: Terms) -> Values:
        amounts = super().restored(estimate, terms)
        if terms.smearing is None:
            return amounts
        xp = estimate.__array_namespace__()  # the mean of a log-normal
        return amounts * xp.exp(xp.square(self.deviation(estimate) * terms.scale[None]) / 2)

    def blend(self, each: Values, shares: Values) -> Values:
        """The mean and the deviation of the members' mixture."""
        xp = each.__array_namespace__()
        means, log_deviations = xp.split(each, 2, axis=-1)
        mean = super().blend(means, shares)
        variance = super().blend(xp.exp(2 * log_deviations) + xp.square(means - mean[None]), shares)
        return xp.concatenate([mean, xp.log(variance) / 2], axis=-1)

    def _targets(self, y: Values, shape: tuple[int, ...]) -> Values:
        return super()._targets(y, (*shape[:-1], shape[-1] // 2))


class Raw(Regression):
    """Outputs that a function of the user's gives their meaning. It works on the sums."""

    def estimate(self, sums: Values) -> Values:
        return sums

    def answer(self, estimate: Values) -> Values:
        outputs = activate(self.spec.output_activation, estimate)
        return np.asarray(outputs) if isinstance(estimate, np.ndarray) else outputs


class Multilabel(Head):
    """Labels that are each on or off. The heads for classes differ from it only where they must."""

    curvature = 0.25

    def log_probabilities(self, z: Values) -> Values:
        return _log_sigmoid(z)

    def answer(self, estimate: Values) -> Values:
        if isinstance(estimate, Array):
            return jax.nn.sigmoid(estimate)
        return np.exp(_log_sigmoid(estimate))

    def decide(self, estimate: Values, terms: Terms | None = None) -> Values:
        if terms is None or terms.threshold is None:
            return self._likeliest(estimate)
        return self.thresholded(self.answer(estimate), terms)

    def thresholded(self, answer: Values, terms: Terms) -> Values:
        """`decide`, from probabilities."""
        reached = answer >= terms.threshold
        if self.spec.implied_task == "multilabel":
            return reached.astype(np.int32)
        xp, positive = answer.__array_namespace__(), terms.positive
        return xp.where(reached[:, positive], positive, 1 - positive)

    def _likeliest(self, estimate: Values) -> Values:
        return (estimate > 0).astype(np.int32)

    def truth(self, y: Values) -> Values:
        return y > 0.5

    def blend(self, each: Values, shares: Values) -> Values:
        return _log_mean(_log_sigmoid(each), shares) - _log_mean(_log_sigmoid(-each), shares)

    def logits_of(self, mean: np.ndarray) -> np.ndarray:
        """The estimate whose answer is this mean of the truth."""
        share = mean[-self.spec.sizes[-1] :].clip(1e-12, 1 - 1e-12)
        return np.log(share / (1 - share))

    def score(self, name: str, outcome: Outcome, terms: Terms) -> Values:
        z, y, weight = outcome.estimate, outcome.y, outcome.weight
        xp, truth = z.__array_namespace__(), self.truth(y)
        if name == "log_loss":
            unsmoothed = type(self)(self.spec.model_copy(update={"loss": None}))
            return unsmoothed.loss(z, y, weight)
        if name == "brier":
            errors = metrics.mean((self.answer(z) - truth) ** 2, weight)
            return errors.sum() if self._has_many_classes else errors.mean()
        chosen, present = self.truth(self.decide(z, terms)), metrics.mean(truth, weight) > 0
        if name == "accuracy":
            return metrics.mean((chosen == truth).all(1, keepdims=True), weight)[0]
        if name == "balanced_accuracy":
            return metrics.recall(chosen, truth, weight).sum() / present.sum()
        if name in metrics.RANKINGS:
            values = getattr(metrics, name)(self._ranking(z), truth, weight)
            counted = present & (metrics.mean(~truth, weight) > 0)
        else:
            values = getattr(metrics, name)(chosen, truth, weight)
            counted = present | (metrics.mean(chosen, weight) > 0)
            counted = counted if self._has_many_classes else xp.ones_like(counted)
        if self.spec.implied_task == "classification" and not self._has_many_classes:
            counted = counted & (xp.arange(2) == terms.positive)
        average = metrics.ratio((values * counted).sum(), counted.sum())
        return xp.where(counted.any(), average, xp.nan)

    @property
    def _has_many_classes(self) -> bool:
        return False

    def _ranking(self, z: Values) -> Values:
        """Values in the order of each column's probabilities, even where those round to 1."""
        return z

    def _row_losses(self, estimate: Values, targets: Values) -> Values:
        return super()._row_losses(estimate, self.smoothed(targets, 2))

    def smoothed(self, targets: Values, classes: int) -> Values:
        loss = self.spec.loss_function
        if isinstance(loss, CrossEntropy) and is_on(loss.label_smoothing):
            return targets + loss.label_smoothing * (1 / classes - targets)
        return targets

    def _targets(self, y: Values, shape: tuple[int, ...]) -> Values:
        y = super()._targets(y, shape)
        return _if_known(y, y, (y >= 0) & (y <= 1), top=1)


class Binary(Multilabel):
    """Two classes from one sigmoid, whose logit is the second's."""

    @property
    def width(self) -> int:
        return 2

    def as_trained(self, y: Values) -> Values:
        return y.reshape(-1, 1).astype(float)

    def log_probabilities(self, z: Values) -> Values:
        return _log_sigmoid(self._ranking(z))

    def answer(self, estimate: Values) -> Values:
        return super().answer(self._ranking(estimate))

    def _likeliest(self, estimate: Values) -> Values:
        return super()._likeliest(estimate[..., 0])

    def truth(self, y: Values) -> Values:
        return y.reshape(-1, 1) == y.__array_namespace__().arange(2)[None]

    def _ranking(self, z: Values) -> Values:
        return z.__array_namespace__().concatenate([-z, z], axis=-1)


class Softmax(Multilabel):
    """One class of several, from a unit for each."""

    curvature = 0.5

    def log_probabilities(self, z: Values) -> Values:
        if isinstance(z, Array):
            return jax.nn.log_softmax(z)
        z = z - z.max(-1, keepdims=True)
        return z - np.log(np.exp(z).sum(-1, keepdims=True))

    def answer(self, estimate: Values) -> Values:
        if isinstance(estimate, Array):
            return jax.nn.softmax(estimate)
        return np.exp(self.log_probabilities(estimate))

    def _likeliest(self, estimate: Values) -> Values:
        return estimate.argmax(-1)

    def truth(self, y: Values) -> Values:
        return y.reshape(-1, 1) == y.__array_namespace__().arange(self.spec.sizes[-1])[None]

    def blend(self, each: Values, shares: Values) -> Values:
        return _log_mean(self.log_probabilities(each), shares)

    def logits_of(self, mean: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(mean, 1e-12))

    @property
    def _has_many_classes(self) -> bool:
        return self.spec.sizes[-1] > 2

    def _ranking(self, z: Values) -> Values:
        return self.log_probabilities(z) if self._has_many_classes else z - z[:, ::-1]

    def _row_losses(self, estimate: Values, targets: Values) -> Values:
        targets = self.smoothed(targets, estimate.shape[-1])
        return -(targets * self.log_probabilities(estimate)).sum(-1)

    def _targets(self, y: Values, shape: tuple[int, ...]) -> Values:
        *rows, classes = shape
        if y.shape not in (tuple(rows), (*rows, 1)):
            return super()._targets(y, shape)
        xp, y = y.__array_namespace__(), y.reshape(*rows, 1)
        one_hot = y == xp.arange(classes).reshape(*(1 for _ in rows), classes)
        known = (y >= 0) & (y < classes) & (y == xp.round(y))
        return _if_known(one_hot, y, known, top=classes - 1)


def head_of(spec: Spec) -> Head:
    """The one place where a task chooses how outputs are read."""
    if spec.implied_task == "multilabel":
        return Multilabel(spec)
    if spec.implied_task == "classification":
        return Softmax(spec) if spec.output_activation.name == "softmax" else Binary(spec)
    if isinstance(spec.loss, Own):
        return Raw(spec)
    return Normal(spec) if isinstance(spec.loss, Gaussian) else Regression(spec)


def estimates(
    spec: Spec,
    params: Params,
    shares: Values | Sequence[float] | None,
    x: Array,
    product: Product = matmul,
) -> Array:
    """A network's estimates for rows `x`. With `shares`, the blend of stacked members'."""
    head = head_of(spec)

    def of_one(params: Params) -> Array:
        return head.estimate(forward(spec, params, x, None, product)[-1].sums)

    if shares is None:
        return of_one(params)
    each = jax.lax.map(of_one, params)
    return head.blend(each, jnp.asarray(shares, each.dtype))


def loss(
    spec: Spec,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    key: Array | None = None,
    sample_weight: ArrayLike | None = None,
) -> Array:
    """The spec's loss as a weighted mean over the rows, plus its L1 and L2 penalties.

    Args:
        x: Encoded rows, (..., inputs).
        y: A class number for each row (...,), or a value for each output (..., units).
        key: Switches dropout on.
        sample_weight: (...,). The spec's class weights multiply it.
    """
    weight = with_class_weights(spec, y, sample_weight, output_shape(spec, params, x))
    return data_loss(spec, params, x, y, key, weight) + penalty(spec, params)


def output_shape(spec: Spec, params: Params, x: ArrayLike) -> tuple[int, ...]:
    check_layers(spec, params)
    return (*jnp.asarray(x).shape[:-1], np.shape(params["layers"][-1]["weights"])[-1])


def data_loss(
    spec: Spec,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    key: Array | None,
    weight: ArrayLike | None,
    product: Product = matmul,
) -> Array:
    """`loss` without the penalties, for weights that include their classes'."""
    if spec.objective:
        return weighted_mean(objective_losses(spec, params, x, y, key), weight)
    head = head_of(spec)
    return head.loss(head.estimate(forward(spec, params, x, key, product)[-1].sums), y, weight)


def objective_losses(
    spec: Spec, params: Params, x: ArrayLike, y: ArrayLike, key: Array | None = None
) -> Array:
    """(rows,) by the user's objective. Outside training its key is always the same."""
    assert spec.objective
    x, y = jnp.asarray(x), jnp.asarray(y)
    losses = spec.objective(params, x, y, jax.random.key(0) if key is None else key)
    return _for_each_row(jnp.asarray(losses), output_shape(spec, params, x), y.shape)


def with_class_weights(
    spec: Spec, y: ArrayLike, weight: ArrayLike | None, shape: tuple[int, ...]
) -> ArrayLike | None:
    """Each row's weight times its class's, for outputs of this shape."""
    if spec.train.class_weight is None:
        return weight
    *rows, units = shape
    shares = head_of(spec)._targets(jnp.asarray(y), shape)
    if units == 1:
        shares = jnp.concatenate([1 - shares, shares], axis=-1)
    by_class = jnp.asarray(_weight_by_class(spec, shares.shape[-1]))
    of_class = (shares * jnp.broadcast_to(by_class, shares.shape)).sum(-1)
    if weight is None:
        return of_class
    weight = _weights(jnp.asarray(weight), tuple(rows))
    return jnp.where(weight == 0, 0, weight * of_class)


def _weight_by_class(spec: Spec, classes: int) -> list[float]:
    """As the data settled them, or as the spec gives them for class numbers."""
    chosen, settled = spec.train.class_weight or {}, spec.train.weight_by_class
    if settled and len(settled) == classes:
        return list(settled)
    numbers = [str(number) for number in range(classes)]
    if isinstance(chosen, str) or not set(chosen) <= set(numbers):
        raise SpecError(
            "train.class_weight depends on the classes of all the rows. "
            "Call ffn.resolve(spec, x, y) first, and use the spec that it gives."
        )
    return [chosen.get(number, 1.0) for number in numbers]


def weighted_mean(values: Values, weight: Values | None) -> Values:
    if weight is None:
        return values.mean()
    xp = values.__array_namespace__()
    weight = _weights(xp.asarray(weight), values.shape).astype(values.dtype)
    return (values * weight).sum() / xp.where(weight.sum() == 0, 1, weight.sum())


def _weights(weight: Values, rows: tuple[int, ...]) -> Values:
    if weight.shape != rows:
        raise DataError(f"Expected sample weights of shape {rows}, but got {weight.shape}.")
    return weight


def _if_known(targets: Values, y: Values, known: Values, top: int) -> Values:
    """A class that does not exist is an error or, where its value is traced, NaN."""
    xp = y.__array_namespace__()
    if not isinstance(known, jax.core.Tracer):
        unknown = ~known & ~xp.isnan(y)
        if unknown.any():
            raise DataError(f"The target {y[unknown][0]} is not a class from 0 to {top}.")
    return xp.where(known, targets, xp.nan)


def _log_sigmoid(z: Values) -> Values:
    return -z.__array_namespace__().logaddexp(0, -z)


def _log_mean(log_p: Values, shares: Values) -> Values:
    xp, top = log_p.__array_namespace__(), log_p.max(0)
    return top + xp.log((xp.exp(log_p - top[None]) * shares[:, None, None]).sum(0))
