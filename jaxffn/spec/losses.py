"""The losses: each one's fields in a spec, and its formula.

A formula compares estimates with targets of the same shape, value by value. It is written over
an array namespace `xp`, so it serves JAX in training and NumPy in scoring.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field

from jaxffn.spec.fields import Fraction, Node, Positive, named, names_in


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


AnyLoss = CrossEntropy | Squared | Absolute | Huber | Quantile
LOSSES = tuple(names_in(AnyLoss))
Loss = Annotated[
    AnyLoss,
    Discriminator("name"),
    BeforeValidator(named, json_schema_input_type=Literal[LOSSES] | AnyLoss),
]
