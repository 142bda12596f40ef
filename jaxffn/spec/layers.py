"""Layers and their activations."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationInfo
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError

from jaxffn.spec.fields import (
    Count,
    Flag,
    Fraction,
    Node,
    NonNegative,
    Number,
    Positive,
    Whole,
    named,
    names_in,
)
from jaxffn.text import suggest


class PlainActivation(Node):
    """An activation without parameters."""

    name: Literal[
        "linear", "relu", "sigmoid", "tanh", "softmax", "step", "selu", "silu", "mish", "exp"
    ]


class HardSigmoid(Node):
    """`clip(slope x + 0.5, 0, 1)`."""

    name: Literal["hard_sigmoid"]
    slope: Positive = 0.2


class LeakyRelu(Node):
    """`x` above zero and `slope x` below."""

    name: Literal["leaky_relu"]
    slope: Number = 0.01


class Elu(Node):
    """`x` above zero and `alpha (exp(x) - 1)` below."""

    name: Literal["elu"]
    alpha: Number = 1.0


class Gelu(Node):
    """`x Φ(x)`, exact unless `approximate` asks for the tanh form."""

    name: Literal["gelu"]
    approximate: Flag = False


class Softplus(Node):
    """`log(1 + exp(beta x)) / beta`."""

    name: Literal["softplus"]
    beta: Positive = 1.0


class Sin(Node):
    """`sin(frequency x)`."""

    name: Literal["sin"]
    frequency: Number = 1.0


class CustomActivation(Node):
    """A function passed to `load_spec`. Only its name is ever written down."""

    name: str
    function: Callable[[Any], Any] = Field(exclude=True, repr=False)


BuiltIn = PlainActivation | HardSigmoid | LeakyRelu | Elu | Gelu | Softplus | Sin
ACTIVATIONS = tuple(names_in(BuiltIn))


def _activation(value: Any, info: ValidationInfo) -> Any:
    value, functions = named(value), (info.context or {}).get("activations", {})
    name = value.get("name") if isinstance(value, dict) else None
    if not isinstance(name, str):
        raise ValueError("expected the name of an activation, or a mapping with a `name`")
    if name in functions:
        return {**value, "function": functions[name]}
    if name not in ACTIVATIONS:
        raise PydanticCustomError(
            "activation",
            "unknown activation {name}. {hint} Pass one of your own as activations={{name}: f}",
            {"name": repr(name), "hint": suggest(name, [*ACTIVATIONS, *functions])},
        )
    return value


def _origin(value: Any) -> str:
    return "custom" if "function" in dict(value) else "built in"


Activation = Annotated[
    Annotated[Annotated[BuiltIn, Discriminator("name")], Tag("built in")]
    | Annotated[SkipJsonSchema[CustomActivation], Tag("custom")],
    Discriminator(_origin),
    BeforeValidator(_activation, json_schema_input_type=Literal[ACTIVATIONS] | BuiltIn),
]
Draw = Literal[
    "glorot_uniform",
    "glorot_normal",
    "he_uniform",
    "he_normal",
    "lecun_uniform",
    "lecun_normal",
    "uniform",
    "orthogonal",
    "siren",
    "zeros",
]


class Scaled(Node):
    """An initialiser whose draws are multiplied by a number."""

    name: Draw = "glorot_uniform"
    scale: NonNegative = 1.0


def _form(value: Any) -> str:
    if isinstance(value, dict | Scaled):
        return "scaled"
    return "constant" if isinstance(value, int | float) else "named"


_Named = Annotated[Draw, Tag("named")]
_Scaled = Annotated[Scaled, Tag("scaled")]
Initializer = Annotated[
    _Named | _Scaled, Discriminator(lambda value: "scaled" if _form(value) == "scaled" else "named")
]
BiasInitializer = Annotated[
    _Named | _Scaled | Annotated[Number, Tag("constant")], Discriminator(_form)
]


class Dense(Node):
    """What every layer has: the sum `X W + b`, and how it is trained."""

    weights: tuple[tuple[Number, ...], ...] | None = Field(
        None, description="Written by hand: `weights[j][k]` joins input j to unit k."
    )
    bias: Flag | tuple[Number, ...] = Field(True, description="On, off, or written by hand.")
    init: Initializer = Field("glorot_uniform", description="How the weights are drawn.")
    bias_init: BiasInitializer | None = Field(
        None,
        description="The biases' first value, or how they are drawn. If left out, 0; but under "
        "`init: siren`, `uniform`.",
    )
    layer_norm: Flag | Literal["before"] = Field(
        False, description="Normalise each row's sums or, with `before`, the layer's inputs."
    )
    frozen: Flag = Field(False, description="Training leaves the layer as it is.")
    l1: NonNegative = Field(0.0, description="Adds `l1 Σ|W|` to the loss.")
    l2: NonNegative = Field(0.0, description="Adds `l2 ΣW²` to the loss.")

    @property
    def is_written(self) -> bool:
        """Whether the layer has any number written by hand."""
        return self.weights is not None or isinstance(self.bias, tuple)

    def shapes(self, fan_in: int, units: int) -> dict[str, tuple[int, ...]]:
        """Of its params."""
        shapes: dict[str, tuple[int, ...]] = {"weights": (fan_in, units)}
        if self.bias:
            shapes["bias"] = (units,)
        if isinstance(self, Layer) and self.gated:
            shapes |= {f"gate_{name}": shape for name, shape in shapes.items()}
        if self.layer_norm:
            normalized = fan_in if self.layer_norm == "before" else units
            shapes |= dict.fromkeys(("scale", "offset"), (normalized,))
        return shapes

    @property
    def options(self) -> list[str]:
        """What sets it apart from a plain layer, in words."""
        fields, words = dict(self), []
        for key in ("dropout", "layer_norm", "gated", "residual", "frozen", "l1", "l2"):
            value = fields.get(key)
            if isinstance(value, float):
                value = f"{value:g}" if value else None
            if value:
                words.append(key if value is True else f"{key} {value}")
        if not self.bias:
            words.append("no bias")
        if self.is_written:
            words.append("by hand")
        return words


class Layer(Dense):
    """A hidden layer: sum, layer norm, activation, dropout, residual, in that order."""

    units: Count | Literal["auto"] = Field(
        description="The number of neurons. `auto` is 64, 96 from 9,216 training rows, and 128 "
        "from 16,384."
    )
    activation: Activation = Field(
        PlainActivation(name="relu"), description="A name, or a name with parameters."
    )
    gated: Flag = Field(
        False, description="Give `activation(X gate_weights + gate_bias) * (X weights + bias)`."
    )
    dropout: Fraction = Field(0.0, description="The share of activations dropped in training.")
    residual: Flag | Whole = Field(
        False,
        description="Add the input of the block that this layer ends, of so many layers. "
        "`true` is 1.",
    )


class Output(Dense):
    """The last layer."""

    units: Count | None = Field(None, description="Settled by the data if left out.")
    activation: Activation | None = Field(None, description="Settled by the task if left out.")


class Embedding(Node):
    """A stage before the first layer: it embeds numbers and categories, then scales each input."""

    numbers: Whole | None = Field(
        None, description="How many of the first inputs are numbers; settled by the data."
    )
    bins: Count = Field(32, description="Linear pieces over [-1, 1], which `scale: rank` fills.")
    units: Count = Field(4, description="Learned functions of each number.")
    std: NonNegative = Field(0.1, description="The spread of their first weights.")
    frequency: NonNegative = Field(
        0.0, description="Adds a cosine to each first function. Their frequencies have this spread."
    )
    learning_rate_factor: Positive = Field(
        1.0, description="For those weights, and for the values of categories."
    )
    weight_decay: NonNegative = Field(
        0.0, description="Each step shrinks the numbers' weights by this times the learning rate."
    )
    category_units: Whole = Field(
        0,
        description="Learned values for each category of a column that has more than 20, or than "
        "`data.max_categories`, and for whole numbers that are codes. 0 is off.",
    )
    categories: tuple[Count, ...] = Field(
        (),
        description="The last inputs are codes, of so many categories each; settled by the data.",
    )
    category_l2: NonNegative = Field(
        0.0, description="Adds `category_l2` times the sum of those values' squares to the loss."
    )
    frozen: Flag = Field(False, description="Training leaves the embedding as it starts.")
    scale: Positive = Field(1.0, description="The first value of each input's learned scale.")
    scale_learning_rate_factor: Positive = Field(1.0, description="For the scales.")
    scale_l1: NonNegative = Field(
        0.0, description="Adds `scale_l1 Σ|scale|` to the loss, but not for categories' values."
    )

    @property
    def looked_up(self) -> int:
        """How many values it makes of the codes. They come last."""
        return len(self.categories) * self.category_units

    def width(self, inputs: int) -> int:
        """How many values it makes of so many inputs."""
        return inputs - len(self.categories) + self._numbers(inputs) * self.units + self.looked_up

    def _numbers(self, inputs: int) -> int:
        return inputs - len(self.categories) if self.numbers is None else self.numbers

    def shapes(self, inputs: int) -> dict[str, tuple[int, ...]]:
        """Of its params. Each column of codes has a row for "other", then one for each category."""
        shapes = {
            "weights": (self._numbers(inputs), self.bins, self.units),
            "scale": (self.width(inputs),),
        }
        if self.categories:
            rows = sum(self.categories) + len(self.categories)
            shapes["categories"] = rows, self.category_units
        return shapes


def _layer(value: Any) -> Any:
    """`16` is short for `{units: 16}`."""
    return {"units": value} if isinstance(value, int | float) else value


Hidden = Annotated[Layer, BeforeValidator(_layer, json_schema_input_type=Count | Layer)]
