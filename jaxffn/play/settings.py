"""What the page's controls mean for a spec. A request picks from lists; it names no file."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from jaxffn.errors import DataError, SpecError
from jaxffn.spec.data import BUILT_IN, GATES, GENERATED, Data
from jaxffn.spec.document import plain
from jaxffn.spec.fields import Count, Node, NonNegative
from jaxffn.spec.layers import ACTIVATIONS
from jaxffn.spec.loader import override
from jaxffn.spec.schema import Spec
from jaxffn.text import suggest

MOST_LAYERS, MOST_UNITS = 6, 64
HELD_OUT = 0.3
OWN = "your table"
DEFAULT = {
    "name": "playground",
    "hidden": [{"units": 8, "activation": "tanh"}] * 2,
    "train": {"optimizer": {"name": "adam", "learning_rate": 0.01}},
}
CHOICES = {
    "activation": [name for name in ACTIVATIONS if name not in ("step", "softmax")],
    "optimizer": ["sgd", "adam", "adamw", "rmsprop", "adagrad", "lion"],
    "penalty": ["l1", "l2"],
}
_OPEN = dict.fromkeys(("inputs", "output.units", "output.activation"))
"""What the data settles."""


class Change(Node):
    """Any of the controls."""

    dataset: str | None = None
    noise: Annotated[NonNegative, Field(le=10)] | None = None
    columns: tuple[str, str] | None = None
    features: tuple[str, ...] | None = None
    hidden: tuple[Count, ...] | None = None
    activation: str | None = None
    optimizer: str | None = None
    learning_rate: NonNegative | None = None
    penalty: tuple[Literal["l1", "l2"], NonNegative] | None = None

    @property
    def keeps_weights(self) -> bool:
        return self.model_fields_set <= {"optimizer", "learning_rate", "penalty"}


@dataclass(frozen=True)
class Settings:
    """A spec for one network on two columns, and what the controls need besides."""

    spec: Spec
    columns: tuple[str, str]
    numbers: tuple[str, ...]
    """The columns to choose those from."""

    @property
    def data(self) -> Data:
        return self.spec.data or Data()

    @property
    def dataset(self) -> str:
        return self.data.source if self.data.source in BUILT_IN else OWN

    @property
    def features(self) -> dict[str, bool]:
        """Each that is offered, and whether the network gets it."""
        a, b = (
            name if re.fullmatch(r"[A-Za-z_]\w*", name) else f"`{name}`" for name in self.columns
        )
        offered = [f"{a}^2", f"{b}^2", f"{a}*{b}", f"sin({a})", f"sin({b})", *self.data.features]
        plain = {name: name not in self.data.exclude for name in self.columns}
        return plain | {text: text in self.data.features for text in offered}

    def shown(self, has_table: bool) -> dict[str, Any]:
        """The controls' values and choices."""
        spec, optimizer, first = self.spec, dict(self.spec.train.optimizer), self.spec.layers[0]
        names = {layer.activation.name for layer in spec.hidden}
        activation = "several" if len(names) > 1 else next(iter(names), None)
        return {
            "dataset": self.dataset,
            "noise": self.data.noise if self.dataset in GENERATED else None,
            "columns": self.columns,
            "features": list(self.features.items()),
            "hidden": [layer.units for layer in spec.hidden],
            "activation": activation,
            "optimizer": optimizer["name"],
            "learning_rate": optimizer.get("learning_rate"),
            "penalty": ["l1", first.l1] if first.l1 else ["l2", first.l2],
            "choices": CHOICES
            | {
                "dataset": [OWN] * has_table + [*GENERATED, "penguins", *GATES],
                "columns": self.numbers,
            },
        }


def for_one_network(spec: Spec) -> Spec:
    """The spec as the playground trains it: one network, for as long as it is watched."""
    if spec.embedding:
        raise SpecError("The playground has no embedding. For a table, pass it with --target.")
    if spec.widths[0] not in (None, 2) and not (spec.data and spec.data.source):
        raise SpecError(f"The playground draws two inputs, but the spec has {spec.widths[0]}.")
    kept = ("optimizer", "batch_size", "clip_norm", "class_weight", "seed")
    train = {key: value for key, value in plain(spec.train).items() if key in kept}
    changes: dict[str, Any] = {"train": train | {"keep": "last"}, "search": None}
    if spec.train.optimizer.name == "lbfgs":
        changes["train.optimizer"] = DEFAULT["train"]["optimizer"]  # type: ignore[index]
    changes |= {f"hidden.{i}.units": 8 for i, one in enumerate(spec.hidden) if one.units == "auto"}
    if isinstance(spec.threshold, str):
        changes["threshold"] = None
    if not spec.data and any(layer.is_written for layer in spec.layers):
        changes["data"] = {"scale": "none", "target_scale": "none"}
    if not (spec.data and spec.data.source):
        changes["data.source"] = spec.name if spec.name in GATES else "spirals"
    else:
        changes |= {"data.test": 0.0} if spec.data.test else {}
    source = changes.get("data.source") or (spec.data and spec.data.source)
    return checked_size(override(spec, changes | {"train.validation": _held_out(source)}))


def _held_out(source: object) -> float:
    return 0 if source in GATES else HELD_OUT


def checked_size(spec: Spec) -> Spec:
    if len(spec.hidden) > MOST_LAYERS or any(
        (width or 0) > MOST_UNITS for width in spec.widths[1:]
    ):
        raise SpecError(
            f"The playground takes up to {MOST_LAYERS} hidden layers of up to {MOST_UNITS} neurons."
        )
    return spec


def on_columns(spec: Spec, numbers: tuple[str, ...], columns: tuple[str, ...]) -> Settings:
    """With just these two columns as its inputs."""
    if len(numbers) < 2:
        raise DataError("The playground needs two columns of numbers besides the target.")
    for name in columns:
        if name not in numbers:
            raise DataError(f"There is no column of numbers {name!r}. {suggest(name, numbers)}")
    if columns[0] == columns[1]:
        raise DataError("Choose two different columns.")
    data = spec.data or Data()
    if data.source not in (*GENERATED, *GATES):
        features = data.features if set(data.feature_columns) <= set(columns) else ()
        section = plain(data) | {
            "columns": dict.fromkeys(columns, "number"),
            "other_columns": "ignore",
            "exclude": [name for name in data.exclude if name in columns and features],
            "features": features,
            "components": None,
            "stream": False,
        }
        spec = override(spec, {"data": section, "inputs": None})
    return Settings(spec, (columns[0], columns[1]), numbers)


def with_dataset(spec: Spec, name: str, own: Spec | None) -> Spec:
    """`own` is the spec that reads the user's table, if there is one."""
    if name not in BUILT_IN and not (name == OWN and own):
        raise DataError(f"There is no data set {name!r:.60}. {suggest(name, BUILT_IN)}")
    meaning = dict.fromkeys(("task", "loss", "positive_class", "threshold"))
    changes: dict[str, Any] = meaning | {"data": {"source": name}, "train.class_weight": None}
    if own and name == OWN:
        changes |= {key: getattr(own, key) for key in (*meaning, "data")}
        changes["train.class_weight"] = own.train.class_weight
    return override(unwritten(spec), changes | _OPEN | {"train.validation": _held_out(name)})


def unwritten(spec: Spec) -> Spec:
    """Without any numbers written by hand."""

    def bare(layer: Any) -> dict[str, Any]:
        fields = plain(layer).items()
        return {
            key: value
            for key, value in fields
            if key != "weights" and not (key == "bias" and value)
        }

    return override(spec, {"hidden": list(map(bare, spec.hidden)), "output": bare(spec.output)})


def changed(settings: Settings, change: Change) -> Spec:
    """The spec after a change to anything but the data set and the columns."""
    spec, changes = settings.spec, dict[str, Any]()
    for key in ("activation", "optimizer"):
        value = getattr(change, key)
        if value is not None and value not in CHOICES[key]:
            raise SpecError(f"There is no {key} {value!r:.60} here. {suggest(value, CHOICES[key])}")
    if change.noise is not None:
        changes["data.noise"] = change.noise
    if change.features is not None:
        spec = unwritten(spec)
        changes |= _features(settings, change.features)
    if change.hidden is not None:
        spec = unwritten(spec)
        changes["hidden"] = _layers(spec, change.hidden)
    if change.activation:
        changes["hidden.*.activation"] = change.activation
    if change.optimizer:
        rate = dict(spec.train.optimizer)["learning_rate"]
        changes["train.optimizer"] = {"name": change.optimizer, "learning_rate": rate}
    if change.learning_rate is not None:
        changes["train.optimizer.learning_rate"] = change.learning_rate
    if change.penalty:
        kind, rate = change.penalty
        for key in ("l1", "l2"):
            if key == kind or any(getattr(layer, key) for layer in spec.layers):
                changes |= dict.fromkeys((f"hidden.*.{key}", f"output.{key}"), rate * (key == kind))
    return checked_size(override(spec, changes))


def _features(settings: Settings, chosen: tuple[str, ...]) -> dict[str, Any]:
    if not chosen or not set(chosen) <= settings.features.keys():
        raise DataError("The network needs one input at least, from those that are offered.")
    derived = [
        text for text in settings.features if text in chosen and text not in settings.columns
    ]
    exclude = [name for name in settings.columns if name not in chosen]
    return {"inputs": None, "data.features": derived, "data.exclude": exclude}


def _layers(spec: Spec, widths: tuple[int, ...]) -> list[dict[str, Any]]:
    """A new layer is like the last. A residual connection stays while its ends are as wide."""
    old, layers = [plain(layer) for layer in spec.hidden] or [{"activation": "tanh"}], []
    for i, units in enumerate(widths):
        layer = old[min(i, len(old) - 1)] | {"units": units}
        start = i - layer.get("residual", 0)
        if start < 0 or widths[start] != units:
            del layer["residual"]
        layers.append(layer)
    return layers
