"""One row's way through a network, as a teacher would write it on a board."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from jaxffn.explain.board import MOST_ROWS, Board, columns
from jaxffn.explain.neurons import LayerValues, traces
from jaxffn.network.forward import LAYER_NORM_EPSILON, embed
from jaxffn.network.heads import Normal
from jaxffn.spec.layers import Activation, Layer
from jaxffn.tables.table import Column, Table
from jaxffn.text import counted
from jaxffn.workflows.model import Model, member
from jaxffn.workflows.predicting import decided, encode, predictor

MOST_INPUTS = 24
_FINE = Board(6)


def worked_lines(model: Model, table: Table, in_full: bool = False) -> Iterator[str]:
    """The inputs, each layer's arithmetic, and the prediction.

    Args:
        table: One row, under the model's column names.
        in_full: Leave nothing out, however large the network.
    """
    x, network = encode(model, table), member(model, 0)
    show = Board.of(model.spec, in_full)
    yield from _inputs(model, show, table, x[0])
    yield ""
    if model.members:
        yield from (f"The first of the ensemble's {model.members} networks follows.", "")
    incoming = x[0]
    if model.spec.embedding:
        incoming = np.asarray(
            embed(model.spec.embedding, network.params["embedding"], jnp.asarray(x))
        )[0]
        names = [f"value {i + 1}" for i in range(len(incoming))]
        learned = "curves of each number"
        if model.spec.code_sizes:
            learned += " and values of each code"
        yield f"Embedding: the inputs, then learned {learned}, all with learned scales"
        yield from (*_values(show, names, incoming, MOST_ROWS), "")
    received = [incoming]
    for index, layer in enumerate(next(traces(network, x))):
        yield from (*_layer(network, show, index, received, layer), "")
        received.append(layer.activations[0])
    if model.members:
        yield from (*_blend(model, show, x), "")
    yield from _prediction(model, x)


def _inputs(model: Model, show: Board, table: Table, x: np.ndarray) -> Iterator[str]:
    encoding = model.encoding
    if encoding.identity:
        yield "Inputs"
    else:
        cells = [(name, "=", _cell(table.column(name))) for name in encoding.columns]
        shown = cells if show.in_full else cells[:MOST_INPUTS]
        yield from ("Columns", *columns(shown, len(cells)), "")
        yield "Inputs, as encoded for the network"
    yield from _values(show, encoding.names, x, MOST_INPUTS)


def _cell(column: Column) -> str:
    value = column.cell(0)
    if value is None:
        return "(missing)"
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _values(show: Board, names: Sequence[str], values: np.ndarray, most: int) -> Iterator[str]:
    return columns(
        [(names[i], "=", show(values[i])) for i in show.largest(values, most)], len(values)
    )


def _layer(
    network: Model, show: Board, index: int, received: list[np.ndarray], found: LayerValues
) -> Iterator[str]:
    layer, sums, values = network.spec.layers[index], found.sums[0], found.activations[0]
    params = {name: np.asarray(a, float) for name, a in network.params["layers"][index].items()}
    units, incoming = len(sums), received[-1]
    if isinstance(layer, Layer):
        title, activation, show_value = f"Hidden layer {index + 1}", layer.activation, show
        names = [f"neuron {i + 1}" for i in range(units)]
    else:
        title, activation, show_value = "Output layer", network.spec.output_activation, _FINE
        names = unit_names(network)
    is_gated = isinstance(layer, Layer) and layer.gated
    kind = f"gated {_described(activation)}" if is_gated else _described(activation)
    yield f"{title}: {counted(units, 'neuron')}, {kind}"
    if activation.name == "softmax":
        yield "  Softmax divides each exp(sum) by the total of them all."
    rows: list[tuple[str, ...]]
    if layer.layer_norm == "before":
        steps, incoming = _normalized(show, params, incoming)
        rows = [(f"input {i + 1}:", *steps[i]) for i in show.largest(incoming)]
        yield "  Layer norm: (input - the inputs' mean) / their deviation × scale + offset"
        yield from (*columns(rows, len(incoming)), "  Sums:")

    def summed(i: int, totals: np.ndarray = sums, prefix: str = "") -> tuple[str, ...]:
        terms = show.terms(incoming, params[f"{prefix}weights"][:, i])
        if layer.bias:
            terms += f" {show.signed(params[f'{prefix}bias'][i])}"
        return f"{names[i]}:", terms, f"= {show(totals[i])}"

    def activated(i: int, z: float) -> tuple[str, ...]:
        call = f"  {activation.name}({show(z)})"
        if is_gated:
            call += f" × {show.factor(sums[i])}"
        if isinstance(layer, Layer) and layer.residual:
            call += f" {show.signed(received[-layer.residual][i])} [residual]"
        return call, f"= {show_value(values[i])}"

    shown = show.largest(values)
    if is_gated:
        gates = incoming @ params["gate_weights"] + params.get("gate_bias", 0)
        yield from columns([summed(i) for i in shown], units)
        yield "  Gates: the activation of a second sum multiplies the first"
        rows = [summed(i, gates, "gate_") + activated(i, gates[i]) for i in shown]
    elif layer.layer_norm is True:
        steps, z = _normalized(show, params, sums)
        yield from columns([summed(i) for i in shown], units)
        yield "  Layer norm: (sum - the sums' mean) / their deviation × scale + offset"
        rows = [(f"{names[i]}:", *steps[i], *activated(i, z[i])) for i in shown]
    else:
        rows = [summed(i) + activated(i, sums[i]) for i in shown]
    yield from columns(rows, units)


def _normalized(
    show: Board, params: dict[str, np.ndarray], values: np.ndarray
) -> tuple[list[tuple[str, str]], np.ndarray]:
    """The arithmetic of a layer norm for each value, and the results."""
    mean, deviation = values.mean(), np.sqrt(values.var() + LAYER_NORM_EPSILON)
    results, steps = (values - mean) / deviation * params["scale"] + params["offset"], []
    for value, scale, offset, result in zip(
        values, params["scale"], params["offset"], results, strict=True
    ):
        standardized = f"({show(value)} {show.signed(-mean)}) / {show(deviation)}"
        steps.append(
            (f"{standardized} × {show.factor(scale)} {show.signed(offset)}", f"= {show(result)}")
        )
    return steps, results


def unit_names(model: Model) -> list[str]:
    """Of the output layer's neurons."""
    targets, units = model.encoding.targets, model.spec.sizes[-1]
    if targets.classes is not None and len(targets.classes) == units:
        return [f"class {label}" for label in targets.classes]
    if isinstance(model.head, Normal):
        return [*model.output_names, *(f"log deviation of {name}" for name in model.output_names)]
    if targets.classes is None and len(targets.names) == units:
        return list(targets.names)
    return ["output"] if units == 1 else [f"output {i + 1}" for i in range(units)]


def _blend(model: Model, show: Board, x: np.ndarray) -> Iterator[str]:
    shares = np.array(model.member_weights)
    outputs = (next(traces(member(model, i), x))[-1] for i in range(len(shares)))
    each = np.concatenate([output.activations for output in outputs])  # (members, units)
    unit = int((shares @ each).argmax()) if model.classes else 0
    lines = [
        (f"network {i + 1}:", f"{_FINE(shares[i])} × {_FINE.factor(each[i, unit])}")
        for i in show.largest(shares)
    ]
    yield f"Ensemble: each network's share × its value for {unit_names(model)[unit]}"
    yield from columns(lines, len(shares))
    yield f"  total = {_FINE(shares @ each[:, unit])}"


def _prediction(model: Model, x: np.ndarray) -> Iterator[str]:
    targets, run = model.encoding.targets, predictor(model)
    answer, terms = decided(model, run, x, None).ravel(), model.terms
    if targets.classes is None:
        outputs = model.head.answer(run(x, "estimate"))[0]
        for i, name in enumerate(unit_names(model)[: len(answer)]):
            center, scale = terms.center[i], terms.scale[i]
            steps = f"{_FINE.factor(outputs[i])} × {_FINE(scale)} {_FINE.signed(center)}"
            if terms.smearing is not None:
                to_mean = answer[i] / np.exp(outputs[i] * scale + center)
                steps = f"exp({steps}) × {_FINE(to_mean)}"
            steps = f"{steps} = " if center or scale != 1 or terms.smearing is not None else ""
            yield f"Prediction: {name} = {steps}{_FINE(answer[i])}"
    elif targets.task == "multilabel":
        labels = [str(label) for label, on in zip(targets.classes, answer, strict=True) if on]
        yield f"Prediction: {', '.join(labels) or 'none of the labels'}"
    elif model.spec.output_activation.name == "step":
        yield f"Prediction: {answer[0]}"
    else:
        chance = run(x, "answer")[0, targets.find(answer.tolist()[0])]
        yield f"Prediction: {answer[0]}, with probability {_FINE(chance)}"
    if terms.threshold is not None:
        yield f"  The threshold is {_FINE(terms.threshold)}."


def _described(activation: Activation) -> str:
    settings = [f"{key} {value}" for key, value in activation if key not in ("name", "function")]
    return f"{activation.name} ({', '.join(settings)})" if settings else activation.name
