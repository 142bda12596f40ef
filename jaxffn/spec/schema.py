"""The spec. These definitions give the validation, the JSON Schema and the reference page."""

import math
from typing import Annotated, Any, Literal, TypeAlias, cast

from pydantic import Field, Strict

from jaxffn.errors import SpecError
from jaxffn.spec.data import Data
from jaxffn.spec.document import dotted
from jaxffn.spec.fields import (
    Count,
    Flag,
    Fraction,
    Map,
    Name,
    Node,
    NonNegative,
    Number,
    Path,
    Whole,
)
from jaxffn.spec.layers import Activation, Dense, Embedding, Hidden, Output, PlainActivation
from jaxffn.spec.losses import AnyLoss, CrossEntropy, Gamma, Loss, Own, Poisson, Squared
from jaxffn.spec.optimizers import Adam, NamedSchedule, Optimizer, Schedule
from jaxffn.spec.static import static_pytree
from jaxffn.text import html_table

Task: TypeAlias = Literal["classification", "multilabel", "regression"]
Score: TypeAlias = Literal[
    "loss",
    "accuracy",
    "balanced_accuracy",
    "precision",
    "recall",
    "f1",
    "auc",
    "average_precision",
    "log_loss",
    "brier",
    "rmse",
    "mae",
    "r2",
]
_OF_LABELS = ("precision", "recall", "f1", "auc", "average_precision", "log_loss", "brier")
SCORES: dict[Task, tuple[str, ...]] = {
    "classification": ("accuracy", "balanced_accuracy", *_OF_LABELS),
    "multilabel": ("accuracy", *_OF_LABELS),
    "regression": ("rmse", "mae", "r2"),
}
Probability = Annotated[Number, Field(gt=0, lt=1)]
Folds = Annotated[Count, Field(ge=2, le=1000)]


class Ensemble(Node):
    """Several networks whose predictions are averaged."""

    folds: Folds = Field(5, description="Each member validates on one fold and trains on the rest.")
    variants: tuple[Map[Any], ...] = Field(
        (),
        max_length=100,
        description="Sets of overrides, each trained on every fold and weighted by its "
        "validation predictions. They may change how a member trains, but not what it computes.",
    )
    budget: Count | None = Field(
        None,
        description="Steps for all members together. The variants race on the first folds, and "
        "those that earn a share go on to as many more as this allows. A member stops once a "
        "third of its run has brought no better score; with 1,000 validation rows, a fifth.",
    )


class Train(Node):
    """How the network is trained."""

    optimizer: Optimizer = Field(Adam(), description="A name, or a name with settings.")
    schedule: NamedSchedule = Field(Schedule(), description="A name, or a name with settings.")
    clip_norm: NonNegative = Field(0.0, description="Caps the gradient's global norm; 0 is off.")
    decay_steps: NonNegative = Field(
        0.0,
        description="The length of run that the weight decays are meant for. One that is twice as "
        "long gets half of each, and a shorter one no more; 0 is off.",
    )
    epochs: Count = Field(100, description="Passes over the training rows.")
    steps: Count | None = Field(None, description="The run's exact length, in place of `epochs`.")
    min_steps: Count | None = Field(None, description="Adds epochs on small data.")
    max_steps: Count | None = Field(None, description="Cuts the epochs short on large data.")
    batch_size: Count | Literal["full", "auto"] = Field(
        32,
        description="Rows a step, over all devices. `auto` is up to 128, 256 from 1,024 training "
        "rows, 512 from 8,192 and 1,024 from 16,384.",
    )
    linear_start: Flag = Field(
        False,
        description="Start as the best linear model, written into the layers' weights. That is "
        "exact for plain layers of `relu`, `silu`, `gelu` or `softplus` alone.",
    )
    class_weight: Literal["balanced"] | Map[NonNegative] | None = Field(
        None, description="A weight for each class, or `balanced` to give each the same total."
    )
    weight_by_class: tuple[NonNegative, ...] | None = Field(
        None, description="`class_weight` in the order of the classes; settled by the data."
    )
    average: Fraction = Field(
        0.0,
        description="Validate and keep a moving average of the weights, in which the past has "
        "this share at each step; 0 is off.",
    )
    validation: Fraction | str = Field(
        0.2,
        description="The share of the rows held out, or a file. "
        "0 trains on every row and keeps the last weights.",
    )
    copies: Literal["together", "apart"] = Field(
        "together", description="Whether copies of a row stay on one side of every split."
    )
    validation_rows: Count = Field(100_000, description="The most rows that a share holds out.")
    validate_every: Count | Probability | None = Field(
        None,
        description="Steps between validations, or below 1 a share of the run. Else an epoch.",
    )
    monitor: Score = Field("loss", description="The validation score that picks the best weights.")
    keep: Literal["best", "last"] = Field("best", description="Which weights validation keeps.")
    patience: Count | None = Field(
        None, description="Stop after this many validations without a better score."
    )
    restarts: Annotated[Count, Field(le=10_000)] = Field(
        1, description="Train from this many random starts and keep the best."
    )
    ensemble: Ensemble | None = Field(None, description="Train several networks over folds.")
    snapshots: Annotated[Whole, Field(le=1000)] = Field(
        0, description="Keep the params at this many moments, for the report's replay."
    )
    seed: Annotated[int, Strict(), Field(ge=0, lt=2**32)] = Field(
        0, description="Decides the split, the first weights, the shuffles and dropout."
    )

    @property
    def budget(self) -> int:
        """The ensemble's, or 0 for none."""
        return (self.ensemble and self.ensemble.budget) or 0

    @property
    def depends_on_length(self) -> bool:
        """Whether a longer run would have gone otherwise from its first steps."""
        checks_by_share = (self.validate_every or 1) < 1
        return any(
            [self.schedule.depends_on_length, self.decay_steps, self.budget, checks_by_share]
        )


class Range(Node):
    """Numbers to draw from. They are whole if both ends are."""

    low: Annotated[int, Strict()] | Number
    high: Annotated[int, Strict()] | Number
    log: Flag = Field(False, description="Draw evenly on a log scale.")


class Search(Node):
    """What `jaxffn search` tries."""

    space: Map[Any] = Field(
        description="For each field, named as for `--set`: a list of values, or a range "
        "`{low, high, log}`."
    )
    trials: Annotated[Count, Field(le=10_000)] | None = Field(
        None, description="The number of random draws; the whole grid if left out."
    )
    folds: Folds = Field(5, description="The folds of the cross-validation.")
    score: Score = Field("loss", description="The score that ranks the candidates.")


@static_pytree
class Spec(Node):
    """A feedforward network, its data and its training."""

    name: Name = Field("network", description="Names the model's file and its report.")
    task: Task | None = Field(None, description="Settled by the data if left out.")
    data: Data | None = Field(
        None, description="Without it, the network gets exactly the numbers passed in."
    )
    inputs: Count | None = Field(None, description="Settled by the data if left out.")
    embedding: Embedding | None = Field(None, description="A learned stage before the layers.")
    hidden: tuple[Hidden, ...] = Field(
        (), max_length=1000, description="Layers, or their numbers of units. None: a perceptron."
    )
    output: Output = Field(Output(), description="The last layer.")
    loss: Loss | None = Field(
        None, description="Cross-entropy for classes and squared error for amounts if left out."
    )
    positive_class: Name | None = Field(
        None, description="Of two classes, the one to score and decide on; the last if left out."
    )
    threshold: Probability | Literal["f1", "accuracy", "balanced_accuracy"] | None = Field(
        None,
        description="The least probability at which the positive class, or a label, is predicted. "
        "Or a score, for the threshold that maximises it on the held-out rows.",
    )
    dtype: Literal["float32", "bfloat16", "float64"] = Field(
        "float32", description="`bfloat16` computes in it and keeps float32 params."
    )
    train: Train = Field(Train(), description="How the network is trained.")
    search: Search | None = Field(None, description="What `jaxffn search` tries.")

    @property
    def layers(self) -> tuple[Dense, ...]:
        return (*self.hidden, self.output)

    @property
    def layer_paths(self) -> list[Path]:
        return [*(("hidden", i) for i in range(len(self.hidden))), ("output",)]

    @property
    def size_keys(self) -> list[str]:
        """The field that holds each of `widths`."""
        return ["inputs", *(f"{dotted(path)}.units" for path in self.layer_paths)]

    @property
    def widths(self) -> list[int | None]:
        """The number of inputs and of each layer's units, as far as the spec settles them."""
        inputs, units = self.inputs, self.output.units
        if inputs is None and self.layers[0].weights:
            inputs = len(self.layers[0].weights)
        if units is None and self.output.weights:
            units = len(self.output.weights[0])
        if units is None and isinstance(self.output.bias, tuple):
            units = len(self.output.bias)
        hidden = [None if layer.units == "auto" else layer.units for layer in self.hidden]
        return [inputs, *hidden, units or None]

    @property
    def layer_widths(self) -> list[int | None]:
        """As `widths`, but starting with what the first layer receives from any embedding."""
        inputs, *units = self.widths
        return [self.embedding.width(inputs) if inputs and self.embedding else inputs, *units]

    @property
    def code_sizes(self) -> tuple[int, ...]:
        """The last inputs are codes, of so many categories each."""
        return self.embedding.categories if self.embedding else ()

    @property
    def sizes(self) -> list[int]:
        """`widths`, all of which must be settled."""
        widths = self.widths
        if not all(widths):
            unknown = [key for key, width in zip(self.size_keys, widths, strict=True) if not width]
            raise SpecError(
                f"The spec leaves {' and '.join(unknown)} for the data to settle. "
                "Set them, or call ffn.resolve(spec, x, y) first."
            )
        return [width for width in widths if width]

    @property
    def implied_task(self) -> Task | None:
        """The task that the spec states, or that its loss or else its output implies."""
        if self.task:
            return self.task
        activation = self.output.activation.name if self.output.activation else None
        if self.loss and not isinstance(self.loss, Own):
            for_classes = isinstance(self.loss, CrossEntropy)
        elif activation:
            for_classes = activation in ("softmax", "sigmoid", "step")
        else:
            return None
        if not for_classes:
            return "regression"
        if activation in ("sigmoid", "step") and self.widths[-1] not in (None, 1):
            return "multilabel"
        return "classification"

    @property
    def output_activation(self) -> Activation:
        """The one that the spec states, or else the one that suits its task."""
        if self.output.activation:
            return self.output.activation
        if isinstance(self.loss, Poisson | Gamma):
            return PlainActivation(name="exp")
        if self.implied_task in ("regression", None):
            return PlainActivation(name="linear")
        if self.implied_task == "classification" and self.widths[-1] != 1:
            return PlainActivation(name="softmax")
        return PlainActivation(name="sigmoid")

    @property
    def loss_function(self) -> AnyLoss:
        """The loss that the spec states, or else the one that suits its task."""
        if self.loss:
            return self.loss
        if self.implied_task in ("regression", None):
            return Squared(name="squared")
        return CrossEntropy(name="cross_entropy")

    @property
    def target_scale(self) -> Literal["none", "standard", "log"]:
        """How amounts are scaled. A sigmoid could not reach a standardised target."""
        if self.data is None:
            return "none"
        if self.data.target_scale or self.implied_task != "regression":
            return self.data.target_scale or "standard"
        is_free = self.output_activation.name == "linear" or isinstance(self.loss, Poisson | Gamma)
        return "standard" if is_free and not isinstance(self.loss, Own) else "none"

    @property
    def is_positive(self) -> bool:
        """Whether its amounts cannot fall below 0, so that they must be scaled but not centred."""
        is_exp = self.output.activation == PlainActivation(name="exp")
        return is_exp or isinstance(self.loss, Poisson | Gamma)

    @property
    def objective(self) -> Own | None:
        """The user's, which sees the params and the inputs."""
        is_objective = isinstance(self.loss, Own) and self.loss.name == "own_objective"
        return cast(Own, self.loss) if is_objective else None

    @property
    def has_backtest(self) -> bool:
        """Whether the newest rows are to score a trial run, and not to validate the members."""
        return bool(self.data and self.data.time and self.data.backtest)

    @property
    def test_share(self) -> float:
        """The share of the rows that is kept for the test; none if a file holds them."""
        return self.data.test if self.data and not isinstance(self.data.test, str) else 0.0

    def summary(self) -> list[tuple[str, ...]]:
        """The layers as a table of text, under its headings."""
        inputs, (embedded, *units) = self.widths[0], self.layer_widths
        rows: list[tuple[str, ...]] = [
            ("layer", "units", "activation", "parameters", "options"),
            ("inputs", str(inputs or "from data"), "", "", ""),
        ]
        if self.embedding:
            bins, size = self.embedding.bins, "?"
            if inputs:
                size = f"{sum(map(math.prod, self.embedding.shapes(inputs).values())):,}"
            options = f"{bins} bins, frozen" if self.embedding.frozen else f"{bins} bins"
            rows.append(("embedding", str(embedded or "from data"), "", size, options))
        names = [*(f"hidden {i + 1}" for i in range(len(self.hidden))), "output"]
        activations = [*(layer.activation for layer in self.hidden), self.output.activation]
        for i, (layer, fan_in) in enumerate(zip(self.layers, self.layer_widths, strict=False)):
            width, activation = units[i], activations[i]
            size = "?"
            if fan_in and width:
                size = f"{sum(map(math.prod, layer.shapes(fan_in, width).values())):,}"
            shown = activation.name if activation else "from task"
            options = ", ".join(layer.options)
            rows.append((names[i], str(width or "from data"), shown, size, options))
        return rows

    def _repr_html_(self) -> str:
        return html_table(self.summary(), ": ".join(filter(None, [self.name, self.task])))
