"""Optimizers and schedules. Each optimizer's fields are the arguments of its optax namesake."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field

from jaxffn.spec.fields import Count, Flag, Fraction, Node, NonNegative, Positive, named, names_in


class _Moments(Node):
    learning_rate: NonNegative = 1e-3
    b1: Fraction = 0.9
    b2: Fraction = 0.999
    eps: Positive = 1e-8


class Adam(_Moments):
    """Adam and its close relatives."""

    name: Literal["adam", "nadam", "radam", "adamax"] = "adam"


class AdamW(_Moments):
    """Adam with decoupled weight decay."""

    name: Literal["adamw"]
    weight_decay: NonNegative = 1e-4


class Lamb(_Moments):
    """AdamW with a step size for each layer, for large batches."""

    name: Literal["lamb"]
    eps: Positive = 1e-6
    weight_decay: NonNegative = 0.0


class Lion(Node):
    """Steps by the sign of the momentum."""

    name: Literal["lion"]
    learning_rate: NonNegative = 1e-4
    b1: Fraction = 0.9
    b2: Fraction = 0.99
    weight_decay: NonNegative = 1e-3


class Muon(Node):
    """Orthogonalised momentum for the hidden layers' weights, and Nesterov Adam for the rest."""

    name: Literal["muon"]
    learning_rate: NonNegative = 2e-2
    beta: Fraction = 0.95
    ns_steps: Annotated[Count, Field(le=20)] = 5
    weight_decay: NonNegative = 0.0


class Sgd(Node):
    """Stochastic gradient descent."""

    name: Literal["sgd"]
    learning_rate: NonNegative = 1e-2
    momentum: Fraction = 0.0
    nesterov: Flag = False


class RmsProp(Node):
    """Divides by a running root mean square of the gradient."""

    name: Literal["rmsprop"]
    learning_rate: NonNegative = 1e-3
    decay: Fraction = 0.9
    eps: Positive = 1e-8
    momentum: Fraction = 0.0


class Adagrad(Node):
    """Divides by the root of the summed squared gradients."""

    name: Literal["adagrad"]
    learning_rate: NonNegative = 1e-2
    initial_accumulator_value: NonNegative = 0.1
    eps: Positive = 1e-7


class Lbfgs(Node):
    """Full-batch L-BFGS. A line search sets the size of each step, and an epoch is one step."""

    name: Literal["lbfgs"]
    memory_size: Annotated[Count, Field(le=1000)] = 10


def _optimizer(value: Any) -> Any:
    return {"name": "adam", **value} if isinstance(value, dict) else named(value)


AnyOptimizer = Adam | AdamW | Lamb | Lion | Muon | Sgd | RmsProp | Adagrad | Lbfgs
OPTIMIZERS = tuple(names_in(AnyOptimizer))
Optimizer = Annotated[
    AnyOptimizer,
    Discriminator("name"),
    BeforeValidator(_optimizer, json_schema_input_type=Literal[OPTIMIZERS] | AnyOptimizer),
]

ScheduleName = Literal["constant", "linear", "cosine", "exponential"]


class Schedule(Node):
    """How the learning rate moves over the run."""

    name: ScheduleName = Field("constant", description="The shape of the decay.")
    warmup: NonNegative = Field(
        0.0, description="Steps, or below 1 a share of the run, in which the rate rises."
    )
    final: Fraction = Field(0.0, description="The share of the rate that is left at the end.")

    @property
    def depends_on_length(self) -> bool:
        return self.name != "constant" or 0 < self.warmup < 1


NamedSchedule = Annotated[
    Schedule, BeforeValidator(named, json_schema_input_type=ScheduleName | Schedule)
]
