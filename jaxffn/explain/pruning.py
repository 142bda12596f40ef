"""A smaller model, without the neurons that add nothing."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxffn.data.examples import load_examples
from jaxffn.data.values import numeric_array
from jaxffn.network.params import Params
from jaxffn.spec.layers import CustomActivation, Layer
from jaxffn.spec.loader import override
from jaxffn.spec.rules import layer_paths
from jaxffn.spec.schema import Spec
from jaxffn.workflows.explain.probes import encoded, member
from jaxffn.workflows.explain.redundancy import CONSTANT, Survey, survey
from jaxffn.workflows.model import Model
from jaxffn.workflows.prediction import predictor, reading_spec
from jaxffn.workflows.scoring import answered, scores


@dataclass(frozen=True)
class Pruned:
    model: Model
    removed: tuple[tuple[int, int], ...]
    """The layer and the unit of each, in the old model; of an ensemble, in its first member."""
    before: dict[str, float]
    after: dict[str, float]
    """Scores on the rows that were given. Both are empty for an array without targets."""


class _Fold(NamedTuple):
    """A unit's value is `scale` times that of the unit `into`, plus `shift`."""

    unit: int
    into: int
    scale: float
    shift: float


def prune(model: Model, x: Any = None, y: Any = None) -> Pruned:
    """Remove the neurons that are dead or duplicates on these rows, and fold in their weights.

    An ensemble's members keep one shape, so each loses as many as the one with the fewest.
    """
    predictor(model)
    unscored = y is None and x is not None and numeric_array(x) is not None
    reading = reading_spec(model, x)
    examples = None if unscored else load_examples(reading, x, y, encoding=model.encoding)
    inputs = encoded(model, x if examples is None else examples.inputs)
    networks = [member(model, i) for i in range(model.members or 1)]
    plans = [
        [_folds(model.spec, i, layer) for i, layer in enumerate(survey(network, inputs))]
        for network in networks
    ]
    counts = [min(map(len, layer)) for layer in zip(*plans, strict=True)]
    plans = [[folds[:n] for folds, n in zip(plan, counts, strict=True)] for plan in plans]
    smaller = model
    if any(counts):
        each = [_folded(n.params, plan) for n, plan in zip(networks, plans, strict=True)]
        params = jax.tree.map(lambda *arrays: np.stack(arrays), *each) if model.members else each[0]
        spec = _resized(model.spec, each[0])
        smaller = Model(spec, jax.device_put(params), model.encoding, {}, model.member_weights)
    before, after = (
        {} if examples is None else scores(m.spec, m.encoding.targets, *answered(m, examples))
        for m in (model, smaller)
    )
    removed = sorted((i, fold.unit) for i, folds in enumerate(plans[0]) for fold in folds)
    return Pruned(smaller, tuple(removed), before, after)


def _folds(spec: Spec, index: int, found: Survey) -> list[_Fold]:
    """What can go from a layer, the most exact first."""
    layer, following = spec.hidden[index], spec.layers[index + 1]
    own = isinstance(layer.activation, CustomActivation)
    mixes_units = layer.layer_norm or layer.activation.name == "softmax" or own
    tied_width = layer.residual or (isinstance(following, Layer) and following.residual)
    if mixes_units or tied_width or layer.frozen or following.frozen:
        return []
    folds = []
    for unit in (*np.flatnonzero(found.dead).tolist(), *found.duplicates):
        values, into = found.values[:, unit], found.duplicates.get(unit, unit)
        terms = np.column_stack(
            [found.values[:, into] * (into != unit), np.full(len(values), bool(following.bias))]
        )
        scale, shift = np.linalg.lstsq(terms, values)[0]
        miss = float(np.std(values) and np.std(values - terms[:, 0] * scale) / np.std(values))
        # With no bias to take it, a constant part must stay where it is.
        lost = abs(np.mean(values - terms[:, 0] * scale - shift))
        if lost <= CONSTANT * (1 if into == unit else np.abs(values).max()):
            folds.append((miss * (into != unit), _Fold(unit, into, scale, shift)))
    return [fold for _, fold in sorted(folds)][: layer.units - 1]


def _folded(params: Params, plan: list[list[_Fold]]) -> Params:
    layers = jax.tree.map(lambda array: np.array(array, float), params["layers"])
    for layer, following, folds in zip(layers, layers[1:], plan, strict=False):
        for fold in folds:
            outgoing = following["weights"][fold.unit].copy()
            following["weights"][fold.into] += fold.scale * outgoing
            if "bias" in following:
                following["bias"] += fold.shift * outgoing
        gone = [fold.unit for fold in folds]
        layer |= {name: np.delete(array, gone, axis=-1) for name, array in layer.items()}
        following["weights"] = np.delete(following["weights"], gone, axis=0)
    dtype = params["layers"][0]["weights"].dtype
    return params | {"layers": jax.tree.map(lambda array: array.astype(dtype), layers)}


def _resized(spec: Spec, params: Params) -> Spec:
    """The spec with the new widths, and the new numbers in place of those that it writes out."""
    changes: dict[str, Any] = {}
    for path, layer, arrays in zip(layer_paths(spec), spec.layers, params["layers"], strict=True):
        key = ".".join(map(str, path))
        changes[f"{key}.units"] = arrays["weights"].shape[1]
        for name in ("weights", "bias"):
            if isinstance(getattr(layer, name), tuple):
                changes[f"{key}.{name}"] = arrays[name].astype(str).astype(float).tolist()
    return override(spec, changes)
