"""One row's way through a network, as a teacher would write it on a board."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxffn.data.values import Columns
from jaxffn.network.embedding import embed
from jaxffn.network.forward import LAYER_NORM_EPSILON, matmul
from jaxffn.spec.layers import Activation, Layer
from jaxffn.spec.rules import is_written
from jaxffn.spec.settle import output_of
from jaxffn.workflows.explain.probes import columns_of_rows, member, traces
from jaxffn.workflows.model import Model
from jaxffn.workflows.prediction import encode, predict, predict_proba

NEURONS, TERMS, INPUTS = 10, 4, 24  # the most that are written out


class _Pen(NamedTuple):
    """Writes numbers to some significant digits."""

    digits: int

    def __call__(self, value: float) -> str:
        return f"{float(value) + 0.0:.{self.digits if abs(value) < 1000 else 7}g}"

    def factor(self, value: float) -> str:
        return f"({self(value)})" if value < 0 else self(value)

    def signed(self, value: float) -> str:
        return f"{'-' if value < 0 else '+'} {self(abs(value))}"


_FINE = _Pen(6)


def _pen(model: Model) -> _Pen:
    """Weights written by hand get checked by hand. Trained ones only need to fit on a line."""
    return _FINE if any(map(is_written, model.spec.layers)) else _Pen(4)


def worked_lines(model: Model, row: Any) -> Iterator[str]:
    """The inputs, each layer's arithmetic, and the prediction."""
    x, network = encode(model, row), member(model, 0)
    yield from _inputs(model, columns_of_rows(model, row), x[0])
    if model.members:
        yield from ("", f"The first of the ensemble's {model.members} networks follows.")
    incoming = x[0]
    if model.spec.embedding:
        incoming = np.asarray(embed(network.params["embedding"], jnp.asarray(x), matmul))[0]
        yield ""
        yield "Embedding: the inputs, then learned curves of each number, all with learned scales"
        lines = [
            (f"value {i + 1}", "=", _pen(model)(incoming[i])) for i in _largest(incoming, NEURONS)
        ]
        yield from _table(lines, len(incoming))
    for index, (sums, values) in enumerate(next(traces(network, x))):
        yield ""
        yield from _layer(network, index, incoming, sums[0], values[0])
        incoming = values[0]
    yield ""
    if model.members:
        yield from _blend(model, x)
    yield from _prediction(model, row)


def _inputs(model: Model, columns: Columns, x: np.ndarray) -> Iterator[str]:
    encoding = model.encoding
    if not encoding.identity:
        yield "Columns"
        cells = [(name, "=", _cell(columns, name)) for name in encoding.columns]
        yield from (*_table(cells[:INPUTS], len(cells)), "")
    yield "Inputs" if encoding.identity else "Inputs, as encoded for the network"
    names = encoding.names
    yield from _table([(names[i], "=", _pen(model)(x[i])) for i in _largest(x, INPUTS)], len(x))


def _cell(columns: Columns, name: str) -> str:
    column = columns.column(name)
    value = column[0] if isinstance(column, np.ndarray) else column[0].as_py()
    if value is None or value != value:
        return "(missing)"
    return f"{value:.15g}" if isinstance(value, float) else str(value).removesuffix(" 00:00:00")


def _layer(
    network: Model, index: int, incoming: np.ndarray, sums: np.ndarray, values: np.ndarray
) -> Iterator[str]:
    layer, count = network.spec.layers[index], len(sums)
    arrays = {name: np.asarray(a, float) for name, a in network.params["layers"][index].items()}
    hidden, pen = layer if isinstance(layer, Layer) else None, _pen(network)
    activation = hidden.activation if hidden else output_of(network.spec)
    title = f"Hidden layer {index + 1}" if hidden else "Output layer"
    yield f"{title}: {count} neuron{'s' * (count > 1)}, {_described(activation)}"
    names = [f"neuron {i + 1}" for i in range(count)] if hidden else _outputs(network)
    if activation.name == "softmax":
        yield "  Softmax divides each exp(sum) by the total of them all."

    def summed(i: int) -> tuple[str, ...]:
        terms = _terms(pen, incoming, arrays["weights"][:, i])
        bias = f" {pen.signed(arrays['bias'][i])}" if layer.bias else ""
        return f"{names[i]}:", terms + bias, f"= {pen(sums[i])}"

    def activated(i: int, z: float) -> tuple[str, ...]:
        skip = f" {pen.signed(incoming[i])} [residual]" if hidden and hidden.residual else ""
        return f"  {activation.name}({pen(z)}){skip}", f"= {(pen if hidden else _FINE)(values[i])}"

    shown = _largest(values, NEURONS)
    if not (hidden and hidden.layer_norm):
        yield from _table([summed(i) + activated(i, sums[i]) for i in shown], count)
        return
    mean, spread = sums.mean(), np.sqrt(sums.var() + LAYER_NORM_EPSILON)

    def normed(i: int) -> tuple[str, ...]:
        scale, offset = arrays["scale"][i], arrays["offset"][i]
        z = (sums[i] - mean) / spread * scale + offset
        unit = f"({pen(sums[i])} {pen.signed(-mean)}) / {pen(spread)}"
        steps = f"{unit} × {pen.factor(scale)} {pen.signed(offset)}"
        return f"{names[i]}:", steps, f"= {pen(z)}", *activated(i, z)

    yield from _table([*map(summed, shown)], count)
    yield "  Layer norm: (sum - the sums' mean) / their deviation × scale + offset"
    yield from _table([*map(normed, shown)], count)


def _terms(pen: _Pen, incoming: np.ndarray, weights: np.ndarray) -> str:
    """Value × weight for each input; of many, the two largest and the total of the others."""
    products = incoming * weights
    shown = _largest(products, TERMS if len(weights) <= TERMS else 2)
    text = " + ".join(f"{pen.factor(incoming[i])}×{pen.factor(weights[i])}" for i in shown)
    if others := len(weights) - len(shown):
        text += f" {pen.signed(np.delete(products, shown).sum())} [{others} more]"
    return text


def _outputs(model: Model) -> list[str]:
    targets, units = model.encoding.targets, model.spec.output.units or 1
    if targets.classes is not None and len(targets.classes) == units:
        return [f"class {label}" for label in targets.classes]
    if targets.classes is None and targets.names:
        return list(targets.names)
    return ["output"] if units == 1 else [f"output {i + 1}" for i in range(units)]


def _blend(model: Model, x: np.ndarray) -> Iterator[str]:
    shares = np.array(model.member_weights)
    each = np.array([next(traces(member(model, i), x))[-1][1][0] for i in range(len(shares))])
    unit = int((shares @ each).argmax()) if model.classes else 0
    yield f"Ensemble: each network's share × its value for {_outputs(model)[unit]}"
    lines = [
        (f"network {i + 1}:", f"{_FINE(shares[i])} × {_FINE.factor(each[i, unit])}")
        for i in _largest(shares, NEURONS)
    ]
    yield from (*_table(lines, len(shares)), f"  total = {_FINE(shares @ each[:, unit])}", "")


def _prediction(model: Model, row: Any) -> Iterator[str]:
    targets, answer = model.encoding.targets, predict(model, row)[0]
    if targets.classes is None:
        for name, value, center, scale in zip(
            _outputs(model), np.ravel(answer), targets.center, targets.scale, strict=True
        ):
            scaled = _FINE.factor((value - center) / scale)
            steps = f"{scaled} × {_FINE(scale)} {_FINE.signed(center)} = "
            yield f"Prediction: {name} = {steps * bool(center or scale != 1)}{_FINE(value)}"
    elif targets.task == "multilabel":
        labels = [
            str(label) for label, on in zip(targets.classes, np.ravel(answer), strict=True) if on
        ]
        yield f"Prediction: {', '.join(labels) or 'none of the labels'}"
    elif output_of(model.spec).name == "step":
        yield f"Prediction: {answer}"
    else:
        yield f"Prediction: {answer}, with probability {_FINE(predict_proba(model, row).max())}"


def _described(activation: Activation) -> str:
    settings = [f"{key} {value}" for key, value in activation if key not in ("name", "function")]
    return activation.name + f" ({', '.join(settings)})" * bool(settings)


def _largest(values: np.ndarray, count: int) -> list[int]:
    """The places of the values that are furthest from zero, in their own order."""
    return sorted(np.argsort(-np.abs(values), kind="stable")[:count].tolist())


def _table(rows: Sequence[Sequence[str]], total: int) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + " ".join(map(str.ljust, row, widths)).rstrip()
    if total > len(rows):
        yield f"  ... and {total - len(rows):,} more"
