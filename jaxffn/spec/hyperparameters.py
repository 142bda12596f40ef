"""Splits a spec into an architecture, which keys compilation, and its hyperparameters.

These are its real numbers. They reach compiled code as values, so code that reads one from a spec
must accept a tracer.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from jaxffn.spec.fields import Node, Path
from jaxffn.spec.layers import Dense, Embedding
from jaxffn.spec.losses import Gaussian, Own
from jaxffn.spec.schema import Spec, Train

L = TypeVar("L", bound=Dense)

_TRAINING_ONLY = ("init", "bias_init", "frozen", "l1", "l2", "dropout")


def for_training(spec: Spec) -> Spec:
    """The part of a spec that a training step and a validation read."""
    kept = ("optimizer", "schedule", "clip_norm", "decay_steps", "average", "monitor")
    train = Train(validation=0).model_copy(update={key: getattr(spec.train, key) for key in kept})
    return _network(spec, ()).model_copy(update={"train": train})


def for_prediction(spec: Spec) -> Spec:
    """The part of a spec that decides what given params compute, once training is over."""
    embedding = None
    if spec.embedding:
        sizes = {"numbers", "bins", "units", "categories", "category_units"}
        shape = spec.embedding.model_dump(include=sizes)
        embedding = Embedding.model_construct(**shape)
    loss = None  # but for those that give the outputs another meaning
    if isinstance(spec.loss, Gaussian | Own) and spec.implied_task == "regression":
        loss = spec.loss.model_validate({"name": spec.loss.name})  # without its function
    changes = {"embedding": embedding, "loss": loss, "train": Train()}
    return _network(spec, _TRAINING_ONLY).model_copy(update=changes)


def _network(spec: Spec, reset: Iterable[str]) -> Spec:
    """Without its data, its written weights, and the layers' fields in `reset`."""

    def bare(layer: L) -> L:
        fields = type(layer).model_fields
        defaults = {key: fields[key].default for key in reset if key in fields}
        return layer.model_copy(update={**defaults, "weights": None, "bias": bool(layer.bias)})

    unused = dict.fromkeys(("data", "search", "positive_class", "threshold"))
    layers = {"hidden": tuple(map(bare, spec.hidden)), "output": bare(spec.output)}
    return spec.model_copy(update={"name": "network", **unused, **layers})


def hyperparameters(node: Any, path: Path = ()) -> Iterator[tuple[Path, float]]:
    """Every real-valued field. Zero switches a feature off."""
    for key, child in enumerate(node) if isinstance(node, tuple) else vars(node).items():
        if isinstance(child, float):
            yield (*path, key), child
        elif child and isinstance(child, tuple | Node):
            yield from hyperparameters(child, (*path, key))


def bind(node: Any, values: Mapping[Path, Any]) -> Any:
    """Put values into a spec without validation, so they may be JAX tracers."""
    below: dict[Any, dict[Path, Any]] = {}
    for path, value in values.items():
        below.setdefault(path[0], {})[path[1:]] = value

    def bound(key: Any, child: Any) -> Any:
        return below[key][()] if () in below[key] else bind(child, below[key])

    if isinstance(node, tuple):
        return tuple(bound(i, child) if i in below else child for i, child in enumerate(node))
    return node.model_copy(update={key: bound(key, getattr(node, key)) for key in below})


def architecture(spec: Spec) -> Spec:
    """The spec with every hyperparameter at zero: equal for specs that can share a compilation."""
    return bind(spec, {path: 0.0 for path, _ in hyperparameters(spec)})


def in_use(specs: Iterable[Spec]) -> tuple[Path, ...]:
    """The paths of the hyperparameters that any of these specs switches on."""
    paths = {path for spec in specs for path, value in hyperparameters(spec) if value}
    return tuple(sorted(paths, key=str))


def is_on(number: Any) -> bool:
    """False only for a plain zero: a bound value is unknown while compiling."""
    return not isinstance(number, int | float) or number != 0
