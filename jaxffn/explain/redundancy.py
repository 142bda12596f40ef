"""What each hidden neuron adds to its network."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxffn.network.params import count
from jaxffn.spec.layers import Layer
from jaxffn.workflows.explain import probes
from jaxffn.workflows.model import Model
from jaxffn.workflows.predictor import Predictor

SAMPLE = 2048
CONSTANT = 1e-6  # the most that a dead neuron moves, or moves a sum of the next layer
ALIKE = 0.999  # the correlation of two series that say the same
BOUNDS = {"sigmoid": (0, 1), "hard_sigmoid": (0, 1), "tanh": (-1, 1)}
ARITHMETIC = 1e10  # to spend on the importances of one layer


@dataclass(frozen=True)
class Neuron:
    """A hidden neuron, as it behaves on some rows. Layers and units count from 0."""

    layer: int
    unit: int
    importance: float
    """How far the logits move (root mean square) when the neuron is held at its mean."""
    dead: bool
    """It gives the same value on every row."""
    saturated: bool
    """On 95% of the rows, its sigmoid or tanh is within 1% of an end of its range."""
    duplicate_of: int | None
    """An earlier unit of its layer, whose value it repeats up to a scale and a shift."""
    copy_of: str | None
    """An input, whose value it repeats up to a scale and a shift."""


class Survey(NamedTuple):
    """One hidden layer on a sample of the rows."""

    values: np.ndarray  # (rows, units)
    dead: np.ndarray  # (units,)
    duplicates: dict[int, int]
    copies: dict[int, int]


def neurons(model: Model, rows: Any = None, *, member: int = 0) -> list[Neuron]:
    """A record for each hidden neuron, on `rows` or on the spec's own data."""
    model = probes.member(model, member)
    x, names = probes.encoded(model, rows), model.encoding.names
    found = []
    for i, layer in enumerate(survey(model, x)):
        typical = layer.values[: min(len(x), SAMPLE)]
        importance = _importances(model, i, typical, layer.dead)
        saturated = _saturated(model.spec.hidden[i], typical)
        found += [
            Neuron(
                i,
                unit,
                float(importance[unit]),
                bool(layer.dead[unit]),
                bool(saturated[unit]),
                layer.duplicates.get(unit),
                names[layer.copies[unit]] if unit in layer.copies else None,
            )
            for unit in range(len(importance))
        ]
    return found


def survey(model: Model, x: np.ndarray) -> Iterator[Survey]:
    """Each hidden layer of one network, on rows drawn at random and then on its extreme rows."""
    if not model.spec.hidden:
        return
    rows = np.random.default_rng(0).permutation(len(x))[:SAMPLE]
    if len(x) > SAMPLE:  # a neuron that fires on one row in a million is not dead
        rows = np.concatenate([rows, np.setdiff1d(_extreme_rows(model, x), rows)])
    chunks, inputs = list(probes.traces(model, x[rows])), x[rows].astype(float)
    for i, layer in enumerate(model.spec.hidden):
        sums, values = np.concatenate([chunk[i] for chunk in chunks], axis=1, dtype=float)
        causes = values if layer.residual else sums
        reach = np.abs(np.asarray(model.params["layers"][i + 1]["weights"])).max(1, initial=1)
        dead = np.ptp(values, axis=0) * reach <= CONSTANT
        values_if_alive = values * ~dead
        twins = _likeness(values_if_alive, causes, values_if_alive, causes)
        duplicates: dict[int, int] = {}
        for unit in range(1, layer.units):
            if twins[unit, :unit].any():
                duplicates[unit] = int(twins[unit, :unit].argmax())
                twins[:, unit] = 0  # so that each points at a neuron which stays
        like = _likeness(values_if_alive, causes, inputs, inputs)
        copies = {unit: int(row.argmax()) for unit, row in enumerate(like) if row.any()}
        yield Survey(values, dead, duplicates, copies)


def _extreme_rows(model: Model, x: np.ndarray) -> np.ndarray:
    """The rows on which some neuron is at its highest or its lowest."""
    width = 2 * sum(layer.units for layer in model.spec.hidden)
    best, rows = np.full(width, -np.inf), np.zeros(width, int)
    for number, layers in enumerate(probes.traces(model, x)):
        values = np.hstack([sign * a for _, a in layers[:-1] for sign in (1, -1)])
        better = np.flatnonzero(values.max(0) > best)
        best[better] = values[:, better].max(0)
        rows[better] = number * probes.CHUNK + values[:, better].argmax(0)
    return rows


def _likeness(a: np.ndarray, a_sums: np.ndarray, b: np.ndarray, b_sums: np.ndarray) -> np.ndarray:
    """|Correlation| of each column of `a` with each of `b`, or 0 where they are not alike.

    Values alone would pair any two neurons that one odd row sets off, so the sums must agree too.
    """
    values = _correlations(a, b)
    if values.max() < ALIKE:
        return np.zeros_like(values)
    return values * (values >= ALIKE) * (_correlations(_tamed(a_sums), _tamed(b_sums)) >= 0.99)


def _correlations(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    def unit(values: np.ndarray) -> np.ndarray:
        values = values - values[0]  # exactly zero if constant, which the mean alone is not
        values = values - values.mean(0)
        return values / np.maximum(np.linalg.norm(values, axis=0), 1e-300)

    return np.abs(unit(a).T @ unit(b))


def _tamed(values: np.ndarray) -> np.ndarray:
    """Each column without its outliers, unless they are all that it has."""
    low, high = np.quantile(values, [0.05, 0.95], axis=0)
    return np.where(low < high, values.clip(low, high), values)


def _saturated(layer: Layer, values: np.ndarray) -> np.ndarray:
    if layer.residual or layer.activation.name not in BOUNDS:
        return np.zeros(layer.units, bool)
    low, high = BOUNDS[layer.activation.name]
    return (np.minimum(values - low, high - values) <= 0.01 * (high - low)).mean(0) >= 0.95


def _importances(model: Model, layer: int, values: np.ndarray, dead: np.ndarray) -> np.ndarray:
    """Run the rest of the network with each neuron in turn held at its mean."""
    units, hidden = values.shape[1], model.spec.hidden[layer + 1 :]
    spec = model.spec.model_copy(update={"inputs": units, "hidden": hidden, "embedding": None})
    rest = Predictor(spec, {"layers": model.params["layers"][layer + 1 :]})
    means, rows = values.mean(0), max(64, int(ARITHMETIC / (2 * count(spec) * units)))
    values = values[: min(rows, probes.CHUNK)].astype(rest.dtype)
    whole, moves = rest(values, "estimates"), np.zeros(units)
    for unit in np.flatnonzero(~dead):
        held = values.copy()
        held[:, unit] = means[unit]
        change = rest(held, "estimates").astype(float) - whole
        if spec.task == "classification" and change.shape[1] > 1:
            change -= change.mean(1, keepdims=True)  # a softmax ignores a common shift
        moves[unit] = np.sqrt(np.square(change).mean())
    return moves
