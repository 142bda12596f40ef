"""The losses: each one's fields in a spec, and its formula.

A formula compares estimates with targets of the same shape, value by value. It is written over
an array namespace `xp`, so it serves JAX in training and NumPy in scoring.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field
from pydantic.json_schema import SkipJsonSchema

from jaxffn.errors import SpecError
from jaxffn.spec.fields import Fraction, Node, Positive, named, names_in

LEAST_MEAN = 1e-30
"""A positive output may underflow, and its logarithm must not."""


class CrossEntropy(Node):
    """For classes: on the sums of a softmax output, or of each sigmoid."""

    name: Literal["cross_entropy"]
    label_smoothing: Fraction = 0.0

    def __call__(self, xp: Any, estimate: Any, target: Any) -> Any:
        """Of sigmoids. A softmax ties its outputs together, so its head has its own formula."""
        return target * xp.logaddexp(0, -estimate) + (1 - target) * xp.logaddexp(0, estimate)


class Squared(Node):
    """The mean squared error, not halved."""

    name: Literal["squared"]

    def __call__(self, xp: Any, estimate: Any, target: Any) -> Any:
        return xp.square(estimate - target)


class Absolute(Node):
    """The mean absolute error."""

    name: Literal["absolute"]

    def __call__(self, xp: Any, estimate: Any, target: Any) -> Any:
        return xp.abs(estimate - target)


class Huber(Node):
    """Half the squared error within `delta`, and linear beyond."""

    name: Literal["huber"]
    delta: Positive = 1.0

    def __call__(self, xp: Any, estimate: Any, target: Any) -> Any:
        error = xp.abs(estimate - target)
        within = xp.minimum(error, self.delta)
        return within**2 / 2 + self.delta * (error - within)


class Quantile(Node):
    """The pinball loss, whose best prediction is that quantile of the target."""

    name: Literal["quantile"]
    quantile: Annotated[Fraction, Field(gt=0)] = 0.5

    def __call__(self, xp: Any, estimate: Any, target: Any) -> Any:
        shortfall = target - estimate
        return xp.maximum(self.quantile * shortfall, (self.quantile - 1) * shortfall)


class Poisson(Node):
    """The Poisson deviance, for counts. Targets are 0 or more, and the output is their mean."""

    name: Literal["poisson"]

    def __call__(self, xp: Any, estimate: Any, target: Any) -> Any:
        log_ratio = xp.log(xp.where(target == 0, 1, target)) - _log(xp, estimate)
        return 2 * (target * log_ratio - target + estimate)


class Gamma(Node):
    """The gamma deviance, for amounts above 0 whose noise grows in proportion to their mean."""

    name: Literal["gamma"]

    def __call__(self, xp: Any, estimate: Any, target: Any) -> Any:
        log_ratio = xp.log(target) - _log(xp, estimate)
        return 2 * (xp.expm1(log_ratio) - log_ratio)


def _log(xp: Any, mean: Any) -> Any:
    return xp.log(xp.maximum(mean, LEAST_MEAN))


class Gaussian(Node):
    """The negative log likelihood of a normal. Outputs are the means, then the log deviations."""

    name: Literal["gaussian"]

    def __call__(self, xp: Any, estimate: Any, target: Any) -> Any:
        mean, log_deviation = xp.split(estimate, 2, axis=-1)
        z = (target - mean) * xp.exp(-log_deviation)
        return (xp.square(z) + math.log(2 * math.pi)) / 2 + log_deviation


class Own(Node):
    """What `fit` records of a function that it was given as `loss=` or `objective=`."""

    name: Literal["own_loss", "own_objective"]
    function: SkipJsonSchema[Callable[..., Any] | None] = Field(None, exclude=True, repr=False)

    @property
    def keyword(self) -> str:
        return self.name.removeprefix("own_")

    def __call__(self, *arguments: Any) -> Any:
        if self.function is None:
            raise SpecError(
                f"The spec's loss is a function of your own, which no file holds. Pass it again as "
                f"{self.keyword}=, or set `loss` to a built-in one."
            )
        return self.function(*arguments)


AnyLoss = CrossEntropy | Squared | Absolute | Huber | Quantile | Poisson | Gamma | Gaussian | Own
LOSSES = tuple(names_in(AnyLoss))
Loss = Annotated[
    AnyLoss,
    Discriminator("name"),
    BeforeValidator(named, json_schema_input_type=Literal[LOSSES] | AnyLoss),
]
