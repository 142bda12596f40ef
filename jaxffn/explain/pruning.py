"""A smaller model, without the neurons that add nothing."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxffn.errors import log
from jaxffn.explain.neurons import CONSTANT, Inputs, Survey, input_table, survey
from jaxffn.network.params import MATRICES, Params, dtype_of, stack
from jaxffn.spec.layers import CustomActivation
from jaxffn.spec.loader import override
from jaxffn.spec.losses import Own
from jaxffn.spec.schema import Spec
from jaxffn.tables.frames import numeric_array
from jaxffn.tables.sources import Rows
from jaxffn.workflows.model import Model, check_model, member
from jaxffn.workflows.scoring import examples_for, outcome_of, scores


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

    error: float
    """What that leaves unexplained, to rank it by."""
    unit: int
    into: int
    scale: float
    shift: float


def prune(model: Model, x: Rows | None = None, y: Rows | None = None) -> Pruned:
    """Remove the neurons that are dead, unused or duplicates on these rows, and fold them in.

    An ensemble's members keep one shape, so each loses as many as the one with the fewest.

    Args:
        x, y: As for `evaluate`. An array (rows, columns) needs no `y`.
    """
    check_model(model)
    has_targets = x is None or y is not None or numeric_array(x) is None
    table = examples_for(model, x, y) if has_targets else input_table(model, x)
    inputs = Inputs(model.encoding, table, dtype_of(model.spec))
    networks = [member(model, i) for i in range(model.members or 1)]
    plans = [  # [member][layer]
        [_folds(model.spec, i, layer) for i, layer in enumerate(survey(network, inputs))]
        for network in networks
    ]
    for index in range(len(model.spec.hidden)):
        if _obstacle(model.spec, index):
            log.warning("Left hidden layer %d whole: %s.", index + 1, _obstacle(model.spec, index))
    counts = [min(map(len, layer)) for layer in zip(*plans, strict=True)]
    plans = [[folds[:n] for folds, n in zip(plan, counts, strict=True)] for plan in plans]
    smaller = model
    if any(counts):
        each = [_folded(one.params, plan) for one, plan in zip(networks, plans, strict=True)]
        params = jax.device_put(stack(each) if model.members else each[0])
        spec = _resized(model.spec, each[0])
        smaller = Model(spec, params, model.encoding, member_weights=model.member_weights)

    def scored(one: Model) -> dict[str, float]:
        return scores(one.spec, one.encoding.targets, outcome_of(one, table)) if has_targets else {}

    removed = sorted((i, fold.unit) for i, folds in enumerate(plans[0]) for fold in folds)
    return Pruned(smaller, tuple(removed), before=scored(model), after=scored(smaller))


def _obstacle(spec: Spec, index: int) -> str:
    """Why a hidden layer must keep its width, if it must."""
    layer, following = spec.hidden[index], spec.layers[index + 1]
    spans = [(i - one.residual, i) for i, one in enumerate(spec.hidden) if one.residual]
    reasons = {
        "a residual connection ties its width": any(index in ends for ends in spans),
        "its layer_norm mixes its neurons": layer.layer_norm is True,
        "the next layer's layer_norm mixes its neurons": following.layer_norm == "before",
        "its softmax mixes its neurons": layer.activation.name == "softmax",
        "its activation may mix its neurons": isinstance(layer.activation, CustomActivation),
        "it or the next layer is frozen": layer.frozen or following.frozen,
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _folds(spec: Spec, index: int, found: Survey) -> list[_Fold]:
    """What can go from a layer, the most exact first. One unit always stays."""
    following = spec.layers[index + 1]
    if _obstacle(spec, index):
        return []
    folds = []
    for unit in np.flatnonzero(found.dead | found.unused).tolist():
        value = found.values[:, unit].mean()
        if following.bias or abs(value) <= CONSTANT:
            folds.append(
                _Fold(error=found.importances[unit], unit=unit, into=unit, scale=0.0, shift=value)
            )
    # With no bias to take it, a constant part must stay where it is.
    constant = np.full(len(found.values), bool(following.bias))
    for unit, into in found.duplicates.items():
        values, twin = found.values[:, unit], found.values[:, into]
        scale, shift = np.linalg.lstsq(np.column_stack([twin, constant]), values)[0]
        residuals = values - scale * twin - shift
        if abs(residuals.mean()) <= CONSTANT * np.abs(values).max():
            folds.append(_Fold(residuals.std() / values.std(), unit, into, scale, shift))
    return sorted(folds)[: spec.sizes[index + 1] - 1]


def _folded(params: Params, plan: list[list[_Fold]]) -> Params:
    layers = jax.tree.map(lambda array: np.array(array, float), params["layers"])
    for layer, following, folds in zip(layers, layers[1:], plan, strict=False):
        gone = [fold.unit for fold in folds]
        for weights in filter(following.__contains__, MATRICES):
            bias = weights.replace("weights", "bias")
            for fold in folds:
                outgoing = following[weights][fold.unit].copy()
                following[weights][fold.into] += fold.scale * outgoing
                if bias in following:
                    following[bias] += fold.shift * outgoing
            following[weights] = np.delete(following[weights], gone, axis=0)
        for name in layer.keys() - {"scale", "offset"}:  # those that can shrink norm their inputs
            layer[name] = np.delete(layer[name], gone, axis=-1)
    dtype = params["layers"][0]["weights"].dtype
    return params | {"layers": jax.tree.map(lambda array: array.astype(dtype), layers)}


def _resized(spec: Spec, params: Params) -> Spec:
    """The spec with the new widths, and the new numbers in place of those that it writes out."""
    changes: dict[str, object] = {}
    for path, layer, arrays in zip(spec.layer_paths, spec.layers, params["layers"], strict=True):
        key = ".".join(map(str, path))
        changes[f"{key}.units"] = arrays["weights"].shape[1]
        for name in ("weights", "bias"):
            if isinstance(getattr(layer, name), tuple):
                # By way of text, a float32 becomes 0.1 rather than 0.10000000149.
                changes[f"{key}.{name}"] = arrays[name].astype(str).astype(float).tolist()
    if spec.objective:  # whose function runs the old network
        spec = spec.model_copy(update={"loss": Own(name="own_objective")})
    return override(spec, changes)
