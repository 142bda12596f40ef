"""What each hidden neuron adds to its network, as records and in plain sentences."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxffn.batch import dense
from jaxffn.data.encoding import Encoding, note_set_aside
from jaxffn.data.roles import read_inputs
from jaxffn.errors import DataError
from jaxffn.network.forward import Trace, forward, trace
from jaxffn.network.heads import Softmax, head_of
from jaxffn.network.params import Params, dtype_of
from jaxffn.spec.data import BUILT_IN
from jaxffn.spec.hyperparameters import for_prediction
from jaxffn.spec.layers import Layer
from jaxffn.spec.schema import Spec
from jaxffn.tables.sources import Rows
from jaxffn.tables.table import Selection, Table
from jaxffn.text import Listing
from jaxffn.training.devices import round_up
from jaxffn.training.kernels import compiled_once, matmul
from jaxffn.workflows.model import Model, member as member_of
from jaxffn.workflows.scoring import examples_for

BATCH = 512  # rows; one size, so that the forward pass compiles once
SAMPLE = 2048  # rows
CONSTANT = 1e-6  # the most that a dead neuron moves, or moves a sum of the next layer
ALIKE = 0.999  # the correlation of two series that say the same
BOUNDS = {"sigmoid": (0, 1), "hard_sigmoid": (0, 1), "tanh": (-1, 1)}
FLOPS = 1e10  # to spend on the importances of one layer
UNUSED = 0.01  # the most that a layer's unused neurons move the output, over its quartiles' range
MOST_LISTED, OF_MANY = 12, 5  # neurons that a sentence names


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
    unused: bool = False
    """Its value varies, but next to nothing of that reaches the output."""

    @property
    def remark(self) -> str:
        """Why the network could do without it, if it could."""
        if self.dead or self.unused:
            return "dead" if self.dead else "unused"
        return "" if self.duplicate_of is None else f"like {self.duplicate_of + 1}"


class Neurons(Listing[Neuron]):
    def rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("hidden layer", "neuron", "importance", "remarks")]
        for one in self:
            remarks = [one.remark, "saturated" if one.saturated else ""]
            remarks.append(f"copies {one.copy_of}" if one.copy_of else "")
            place = str(one.layer + 1), str(one.unit + 1)
            rows.append((*place, f"{one.importance:.4f}", ", ".join(filter(None, remarks))))
        return rows


class Survey(NamedTuple):
    """One hidden layer on a sample of the rows."""

    values: np.ndarray  # (rows, units)
    importances: np.ndarray  # (units,)
    dead: np.ndarray
    unused: np.ndarray
    duplicates: dict[int, int]  # from a unit to an earlier one
    copies: dict[int, str]  # from a unit to an input's name


class LayerValues(NamedTuple):
    """A LayerTrace on the host. Both are (rows, units)."""

    sums: np.ndarray
    activations: np.ndarray


class Inputs:
    """Encoded rows. Their categories stay codes until some of the rows are taken."""

    def __init__(self, encoding: Encoding, table: Table, dtype: np.dtype) -> None:
        if not len(table):
            raise DataError("There are no rows to look at.")
        self._numbers, self._codes = encoding.empty(len(table), dtype)
        self._categories = encoding.categories
        note_set_aside(encoding.write(table, self._numbers, self._codes))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, rows: Selection) -> np.ndarray:
        return dense(np, self._numbers[rows], self._codes[rows], self._categories)


def neurons(model: Model, rows: Rows | None = None, *, member: int = 0) -> Neurons:
    """A record for each hidden neuron, layer by layer.

    Args:
        rows: As for `predict`, or a built-in data set's name. The spec's own data if None.
        member: Which network of an ensemble to look at.
    """
    model = member_of(model, member)
    x = Inputs(model.encoding, input_table(model, rows), dtype_of(model.spec))
    found = Neurons()
    for index, layer in enumerate(survey(model, x)):
        saturated = _saturated(model.spec.hidden[index], layer.values[:SAMPLE])
        found += [
            Neuron(
                layer=index,
                unit=unit,
                importance=float(layer.importances[unit]),
                dead=bool(layer.dead[unit]),
                saturated=bool(saturated[unit] and not layer.unused[unit]),
                duplicate_of=layer.duplicates.get(unit),
                copy_of=layer.copies.get(unit),
                unused=bool(layer.unused[unit]),
            )
            for unit in range(len(layer.dead))
        ]
    return found


def input_table(model: Model, rows: Rows | None) -> Table:
    """The rows, or the spec's own, under the model's column names. A file needs no targets."""
    if rows is None and model.spec.data:
        rows = model.spec.data.source
    if rows is None or (isinstance(rows, str) and rows in BUILT_IN):
        return examples_for(model, rows)
    return read_inputs(model.spec, model.encoding, rows)


def traces(model: Model, x: np.ndarray | Inputs) -> Iterator[list[LayerValues]]:
    """One network's values in each layer, for `BATCH` rows of `x` (rows, inputs) at a time."""
    spec = for_prediction(model.spec)
    for start in range(0, len(x), BATCH):
        batch = x[start : start + BATCH]
        padded = np.pad(batch, [(0, BATCH - len(batch)), (0, 0)])
        layers = _compiled_trace()(spec, model.params, padded)
        yield [LayerValues(*(np.asarray(a)[: len(batch)] for a in layer)) for layer in layers]


@cache
def _compiled_trace() -> Callable[..., Trace]:
    return compiled_once(trace)


def survey(model: Model, x: Inputs) -> Iterator[Survey]:
    """Each hidden layer of one network, on rows drawn at random and then on its extreme rows."""
    if not model.spec.hidden:
        return
    rows = np.random.default_rng(0).permutation(len(x))[:SAMPLE]
    if len(x) > SAMPLE:  # a neuron that fires on one row in a million is not dead
        rows = np.concatenate([rows, np.setdiff1d(_extreme_rows(model, x), rows)])
    batches, inputs = list(traces(model, x[rows])), x[rows].astype(float)
    names = model.encoding.names
    for i, layer in enumerate(model.spec.hidden):
        sums, values = np.concatenate([batch[i] for batch in batches], axis=1, dtype=float)
        outgoing = np.abs(np.asarray(model.params["layers"][i + 1]["weights"])).max(1, initial=1)
        dead = np.ptp(values, axis=0) * outgoing <= CONSTANT
        importances, unused = _effects(model, i, inputs, values)
        importances, unused = np.where(dead, 0, importances), unused & ~dead
        alive = LayerValues(
            values if layer.residual or layer.gated else sums, np.where(dead | unused, 0, values)
        )
        like_inputs = _likeness(alive, LayerValues(inputs, inputs))
        copies = {unit: names[row.argmax()] for unit, row in enumerate(like_inputs) if row.any()}
        yield Survey(
            values, importances, dead, unused, _duplicates(_likeness(alive, alive)), copies
        )


def _extreme_rows(model: Model, x: Inputs) -> np.ndarray:
    """The rows on which some neuron is at its highest or its lowest."""
    width = 2 * sum(model.spec.sizes[1:-1])
    best, rows = np.full(width, -np.inf), np.zeros(width, int)
    for number, layers in enumerate(traces(model, x)):
        hidden = np.hstack([layer.activations for layer in layers[:-1]])
        values = np.hstack([hidden, -hidden])
        better = np.flatnonzero(values.max(0) > best)
        best[better] = values[:, better].max(0)
        rows[better] = number * BATCH + values[:, better].argmax(0)
    return rows


def _duplicates(likeness: np.ndarray) -> dict[int, int]:
    duplicates = {}
    for unit in range(1, len(likeness)):
        if likeness[unit, :unit].any():
            duplicates[unit] = int(likeness[unit, :unit].argmax())
            likeness[:, unit] = 0  # so that each points at a neuron which stays
    return duplicates


def _likeness(a: LayerValues, b: LayerValues) -> np.ndarray:
    """|Correlation| of each unit of `a` with each of `b`, or 0 where they are not alike.

    Values alone would pair any two neurons that one odd row sets off, so the sums must agree too.
    """
    values = _correlations(a.activations, b.activations)
    if values.max() < ALIKE:
        return np.zeros_like(values)
    sums = _correlations(_winsorized(a.sums), _winsorized(b.sums))
    return np.where((values >= ALIKE) & (sums >= 0.99), values, 0)


def _correlations(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    def normalized(values: np.ndarray) -> np.ndarray:
        values = values - values[0]  # exactly zero if constant, which the mean alone is not
        values = values - values.mean(0)
        return values / np.maximum(np.linalg.norm(values, axis=0), 1e-300)

    return np.abs(normalized(a).T @ normalized(b))


def _winsorized(values: np.ndarray) -> np.ndarray:
    """Each column with its outliers clipped, unless they are all that it has."""
    low, high = np.quantile(values, [0.05, 0.95], axis=0)
    return np.where(low < high, values.clip(low, high), values)


def _saturated(layer: Layer, values: np.ndarray) -> np.ndarray:
    if layer.residual or layer.gated or layer.activation.name not in BOUNDS:
        return np.zeros(values.shape[1], bool)
    low, high = BOUNDS[layer.activation.name]
    near_an_end = np.minimum(values - low, high - values) <= 0.01 * (high - low)
    return near_an_end.mean(0) >= 0.95


def _effects(
    model: Model, layer: int, x: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each neuron's importance, from holding it at its mean, and whether it is unused.

    Args:
        x, values: The inputs and the layer's values, on a survey's rows.
    """
    spec, dtype, means = for_prediction(model.spec), dtype_of(model.spec), values[:SAMPLE].mean(0)
    rest = sum(leaf.size for leaf in jax.tree.leaves(model.params["layers"][layer + 1 :]))
    rows = slice(int(np.clip(FLOPS / (2 * rest * len(means)), 64, BATCH)))
    found = _compiled_changes(layer)(spec, model.params, x[rows].astype(dtype), means.astype(dtype))
    importances, estimates = (np.asarray(array, float) for array in found)
    # A neuron may be quiet on those rows and loud on one other, so its effect is scaled to that.
    usual, most = np.sqrt(np.square(values[rows] - means).mean(0)), np.abs(values - means).max(0)
    reach = np.where(
        np.ptp(values[rows], axis=0) > 0, importances * most / (usual + 1e-300), np.inf
    )
    allowed = UNUSED * np.ptp(np.quantile(estimates, [0.25, 0.75], axis=0), axis=0).min()
    order = np.argsort(reach)
    return importances, (np.cumsum(reach[order]) <= allowed)[np.argsort(order)]


@cache
def _compiled_changes(layer: int) -> Callable[..., tuple[Array, Array]]:
    def changes(spec: Spec, params: Params, x: Array, means: Array) -> tuple[Array, Array]:
        head = head_of(spec)

        def estimate(unit: Array) -> Array:
            def hold(number: int, stage: str, values: Array) -> Array:
                if (number, stage) != (layer, "activations"):
                    return values
                return jnp.where(jnp.arange(len(means))[None] == unit, means[None], values)

            return head.estimate(forward(spec, params, x, None, matmul, hold)[-1].sums)

        def moved(unit: Array) -> Array:
            change = estimate(unit) - before
            if isinstance(head, Softmax):  # which ignores a common shift
                change -= change.mean(1, keepdims=True)
            return jnp.sqrt(jnp.square(change).mean())

        before = estimate(jnp.int32(-1))
        # Within a batch of units, the layers up to theirs are run once.
        units = jnp.arange(round_up(len(means), 8), dtype=jnp.int32)
        return jax.lax.map(moved, units, batch_size=8)[: len(means)], before

    return compiled_once(changes)


def findings(neurons: Sequence[Neuron]) -> list[str]:
    """A few sentences for each layer. As in the pictures, layers and neurons count from 1.

    Args:
        neurons: The records from `ffn.neurons`.
    """
    if not neurons:
        return ["The network has no hidden neurons."]
    sentences = []
    for index in sorted({neuron.layer for neuron in neurons}):
        layer = [neuron for neuron in neurons if neuron.layer == index]
        found = _redundancy(layer) or [
            "no neuron is dead, unused, saturated, a duplicate or a copy"
        ]
        sentences += [f"In hidden layer {index + 1}, {text}." for text in found + _leaders(layer)]
    return sentences


def _redundancy(layer: Sequence[Neuron]) -> list[str]:
    dead = [f"{n.unit + 1}" for n in layer if n.dead]
    unused = [f"{n.unit + 1}" for n in layer if n.unused]
    saturated = [f"{n.unit + 1}" for n in layer if n.saturated and not n.dead]
    duplicates = [
        f"{n.unit + 1} (like {n.duplicate_of + 1})" for n in layer if n.duplicate_of is not None
    ]
    copies = [f"{n.unit + 1} ({n.copy_of})" for n in layer if n.copy_of is not None]
    kinds = [
        (dead, "is", "are", "dead, with the same value on every row"),
        (unused, "is", "are", "unused, with next to no effect on the output"),
        (saturated, "is", "are", "saturated, nearly always at an end of the activation's range"),
        (duplicates, "duplicates", "duplicate", "another"),
        (copies, "copies", "copy", "an input"),
    ]
    return [_clause(len(layer), units, *words) for units, *words in kinds if units]


def _leaders(layer: Sequence[Neuron]) -> list[str]:
    """The neurons that carry 80% of the layer's effect, if a third of them is enough."""
    ranked = sorted(layer, key=lambda neuron: -neuron.importance)
    totals = np.cumsum([neuron.importance for neuron in ranked])
    needed = int(np.searchsorted(totals, 0.8 * totals[-1])) + 1
    if not totals[-1] or 3 * needed > len(layer):
        return []
    units = [f"{neuron.unit + 1}" for neuron in ranked[:needed]]
    share = totals[needed - 1] / totals[-1]
    part = "over 99%" if share > 0.99 else f"{share:.0%}"
    return [_clause(len(layer), units, "carries", "carry", f"{part} of the layer's effect")]


def _clause(size: int, units: list[str], singular: str, plural: str, rest: str) -> str:
    """As in `2 of 8 neurons are dead: neurons 3 and 5`."""
    some = f"{len(units)} of {size} {'neuron' if size == 1 else 'neurons'}"
    if len(units) == 1:
        return f"{some} {singular} {rest}: neuron {units[0]}"
    if len(units) > MOST_LISTED:
        units = [*units[:OF_MANY], f"{len(units) - OF_MANY} more"]
    return f"{some} {plural} {rest}: neurons {', '.join(units[:-1])} and {units[-1]}"
