"""One row's way back through a network: its loss, each delta, each gradient, and one step."""

import html
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxffn.data.roles import read_inputs
from jaxffn.errors import DataError, SpecError
from jaxffn.explain.board import Board, columns
from jaxffn.explain.trace import unit_names, worked_lines
from jaxffn.network.forward import activate, embed, forward, normalize
from jaxffn.network.heads import Multilabel, Softmax, head_of
from jaxffn.network.params import Params, penalty
from jaxffn.spec.layers import CustomActivation, Layer
from jaxffn.spec.losses import CrossEntropy, Squared
from jaxffn.spec.schema import Spec
from jaxffn.tables.sources import Rows
from jaxffn.tables.table import Column, Table
from jaxffn.training.devices import host_cpu
from jaxffn.training.kernels import compiled_once
from jaxffn.training.optimizers import on_frozen
from jaxffn.workflows.model import Model, check_model, member
from jaxffn.workflows.scoring import examples_for


@dataclass(frozen=True, repr=False)
class Backward:
    """A backward pass, in float64. Printed, it shows its arithmetic from the inputs on."""

    loss: float
    """With the spec's penalties."""
    deltas: list[np.ndarray]
    """For each layer, the loss's slope by each neuron's sum."""
    gradients: Params
    updated: Params | None
    """The params after one step of plain gradient descent, if there was a learning rate."""
    text: str = field(compare=False)

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.text)}</pre>"


class _Layer(NamedTuple):
    """One layer's numbers for the row."""

    inputs: Any
    """What its weights multiply."""
    values: dict[str, Any]
    slopes: dict[str, Any]
    """The loss's, by each of `values`: its "sums", "activations" and any "gates"."""
    steepness: Any
    """The activation's slope, where each neuron has one of its own."""


class _Pass(NamedTuple):
    loss: Any
    penalty: Any
    layers: list[_Layer]
    gradients: Any


def backward(
    model: Model, row: Rows, target: Any, learning_rate: float | None = None, *, full: bool = False
) -> Backward:
    """Backpropagation for one row, without dropout. Of an ensemble, its first network's.

    Args:
        row: As `predict` takes it.
        target: A class, an amount in the target's units, or a list of several.
        learning_rate: Go on to one step of plain gradient descent.
        full: Print every term, however large the network.

    >>> print(ffn.backward(ffn.build("propagation"), [2, 1], 1, learning_rate=0.1))
    """
    check_model(model)
    table, network = read_inputs(model.spec, model.encoding, row), member(model, 0)
    _check(network.spec, table, learning_rate)
    y, spec = _encoded_target(network, table, target), network.spec
    params = jax.tree.map(lambda leaf: np.asarray(leaf, float), network.params)
    with jax.enable_x64(), jax.default_device(host_cpu()):
        exact = spec.model_copy(update={"dtype": "float64"})
        found = jax.device_get(_compiled_pass()(exact, params, model.encoding.inputs(table), y))
    updated = None
    if learning_rate is not None:
        moving = on_frozen(spec, np.zeros_like, found.gradients)  # type: ignore[arg-type]
        updated = jax.tree.map(lambda old, slope: old - learning_rate * slope, params, moving)
    show = Board.of(spec, full)
    show = replace(show, decimals=show.digits > 4)
    lines = [*worked_lines(model, table, full), "", *_loss(network, show, found, y, target)]
    for index in reversed(range(len(spec.layers))):
        lines += ["", *_deltas(network, show, index, found, params, y)]
        lines += _gradients(network, show, index, found, params, updated, learning_rate)
    deltas = [layer.slopes["sums"] for layer in found.layers]
    return Backward(float(found.loss), deltas, found.gradients, updated, "\n".join(lines))


def _check(spec: Spec, table: Table, learning_rate: float | None) -> None:
    if len(table) != 1:
        raise DataError(f"A backward pass follows one row, but got {len(table):,}.")
    if learning_rate is not None and not 0 <= learning_rate < math.inf:
        raise SpecError(f"The learning rate must be 0 or more, not {learning_rate}.")
    if any(layer.activation.name == "step" for layer in spec.hidden):
        raise SpecError("A hidden `step` has no gradient to pass back. Use sigmoid.")
    if spec.objective:
        raise SpecError("An objective runs the network itself, so it has no deltas. Use jax.grad.")


def _encoded_target(model: Model, table: Table, target: Any) -> np.ndarray:
    targets, given = model.encoding.targets, np.ravel(np.array(target, object)).tolist()
    wanted = 1 if targets.task == "classification" else targets.units
    if len(given) != wanted:
        raise DataError(f"The model has {wanted} target(s), but got {len(given)}.")
    if targets.task == "classification":
        return model.head.as_trained(np.array([targets.class_number(given[0])]))
    try:
        amounts = np.array(given, float)
    except (TypeError, ValueError):
        raise DataError(f"The target must be a number, not {target!r:.60}.") from None
    cells = {f"y{i + 1}": Column("number", amounts[[i]]) for i in range(wanted)}
    table = replace(table, targets=Table("the target", cells, table.positions))
    return targets.encode(examples_for(model, table))


@cache
def _compiled_pass() -> Any:
    def one_pass(spec: Spec, params: Params, x: Array, y: Array) -> _Pass:
        """The slope by a value is that by a zero which is added to it in the real forward pass."""
        head = head_of(spec)

        def total(params: Params, nudges: dict[tuple[int, str], Array]) -> tuple[Array, Any]:
            seen = {}

            def nudged(layer: int, stage: str, values: Array) -> Array:
                seen[layer, stage] = values[0]
                return values + nudges[layer, stage][None] if nudges else values

            sums = forward(spec, params, x, None, tap=nudged)[-1].sums
            return head.loss(head.estimate(sums), y, None) + penalty(spec, params), seen

        zeros = jax.tree.map(jnp.zeros_like, total(params, {})[1])
        (loss, seen), (gradients, slopes) = jax.value_and_grad(total, (0, 1), True)(params, zeros)
        received = embed(spec.embedding, params["embedding"], x)[0] if spec.embedding else x[0]
        layers = []
        for i, (layer, p) in enumerate(zip(spec.layers, params["layers"], strict=True)):
            values = {stage: value for (number, stage), value in seen.items() if number == i}
            own = {stage: slopes[i, stage] for stage in values}
            activation = layer.activation if isinstance(layer, Layer) else spec.output_activation
            z = values.get("gates", values["sums"])
            steepness = jax.grad(lambda z, g=activation: activate(g, z).sum())(z)
            inputs = normalize(p, received) if layer.layer_norm == "before" else received
            layers.append(_Layer(inputs, values, own, steepness))
            received = values["activations"]
        return _Pass(loss, penalty(spec, params), layers, gradients)

    return compiled_once(one_pass)


def _loss(model: Model, show: Board, found: _Pass, y: np.ndarray, target: Any) -> Iterator[str]:
    spec, head, output = model.spec, model.head, found.layers[-1].values
    shown = ", ".join(map(str, np.ravel(np.array(target, object))))
    yield f"Loss: {spec.loss_function.name}, with the target {shown}"
    if spec.dtype == "bfloat16":
        yield "  From here on, products are exact, so the sums differ a little from those above."
    if model.classes is None and model.encoding.targets.is_scaled:
        yield f"  As the network scales it, the target is {', '.join(map(show, y[0]))}."
    steps = ""
    if _is_plain_cross_entropy(spec):
        chances, truth = head.answer(output["sums"][None])[0], head.truth(y)[0]
        is_multilabel = spec.task == "multilabel"
        chances = np.where(truth, chances, 1 - chances) if is_multilabel else chances[truth]
        steps = _mean([f"-ln({show(chance)})" for chance in chances])
    elif isinstance(spec.loss, Squared):
        pairs = zip(np.asarray(head.estimate(output["sums"])), y[0], strict=True)
        steps = _mean([f"({show(said)} {show.signed(-wanted)})²" for said, wanted in pairs])
    if steps and found.penalty:
        steps += f" + {show(found.penalty)} [penalty]"
    yield f"  {steps} = {show(found.loss)}" if steps else f"  {show(found.loss)}"


def _is_plain_cross_entropy(spec: Spec) -> bool:
    return isinstance(spec.loss, CrossEntropy) and not spec.loss.label_smoothing


def _mean(terms: list[str]) -> str:
    return terms[0] if len(terms) == 1 else f"({' + '.join(terms)}) / {len(terms)}"


def _names(model: Model, depth: int) -> list[str]:
    """Of the values at a depth, where 0 is what the first layer receives."""
    spec = model.spec
    if depth == len(spec.layers):
        return unit_names(model)
    if not depth and not spec.embedding:
        return list(model.encoding.names)
    noun = "neuron" if depth else "value"
    return [f"{noun} {i + 1}" for i in range(spec.layer_widths[depth] or 0)]


def _deltas(
    model: Model, show: Board, index: int, found: _Pass, params: Params, y: np.ndarray
) -> Iterator[str]:
    spec, own, names = model.spec, found.layers[index], _names(model, index + 1)
    if index == len(spec.hidden):
        yield "Output layer, backwards"
        rule, steps = _output_steps(model, show, own, y)
    else:
        yield f"Hidden layer {index + 1}, backwards"
        rule, steps = _hidden_steps(spec, show, index, found, params)
    for stage in [stage for stage in ("sums", "gates") if stage in own.slopes]:
        deltas = own.slopes[stage]
        yield f"  {'Delta' if stage == 'sums' else 'Gate delta'}: {rule[stage]}"
        rows = [
            (f"{names[i]}:", steps[stage][i], f"= {show(deltas[i])}") for i in show.largest(deltas)
        ]
        yield from columns(rows, len(deltas))


def _output_steps(
    model: Model, show: Board, own: _Layer, y: np.ndarray
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """The rule for the deltas in words, and each one's arithmetic."""
    spec, head, sums = model.spec, model.head, own.values["sums"]
    rule, steps = "the loss's slope by the neuron's sum", ["slope"] * len(sums)
    count = 1 if isinstance(head, Softmax) else len(sums)
    share = f" / {count}" if count > 1 else ""
    if isinstance(head, Multilabel) and isinstance(spec.loss, CrossEntropy):
        said = head.answer(sums[None])[0, -len(sums) :]
        wanted = 1.0 * head.truth(y)[0, -len(sums) :]
        wanted = head.smoothed(wanted, max(len(sums) // count, 2))
        rule += ", which here is its probability less its target"
        steps = [f"{show(p)} - {show(t)}" for p, t in zip(said, wanted, strict=True)]
        steps = [f"({text}){share}" for text in steps] if share else steps
    elif isinstance(spec.loss, Squared) and spec.output_activation.name not in ("step", "softmax"):
        rule += ": twice its error, times its activation's slope"
        each = zip(own.values["activations"], y[0], own.steepness, strict=True)
        steps = [f"2×({show(a)} {show.signed(-t)}) × {show.factor(s)}{share}" for a, t, s in each]
    return {"sums": rule}, {"sums": steps}


def _hidden_steps(
    spec: Spec, show: Board, index: int, found: _Pass, params: Params
) -> tuple[dict[str, str], dict[str, list[str]]]:
    layer, own, following = spec.hidden[index], found.layers[index], found.layers[index + 1]
    arriving, rule = [show.factor(slope) for slope in own.slopes["activations"]], "what comes back"
    is_skipped = any(i - one.residual == index != i for i, one in enumerate(spec.hidden))
    if not (
        is_skipped or "gates" in following.values or spec.layers[index + 1].layer_norm == "before"
    ):
        weights = np.asarray(params["layers"][index + 1]["weights"])
        arriving = [f"({show.terms(following.slopes['sums'], row)})" for row in weights]
        rule = "(each next delta × its weight)"
    name, z = layer.activation.name, own.values.get("gates", own.values["sums"])
    if (
        layer.layer_norm is True
        or name == "softmax"
        or isinstance(layer.activation, CustomActivation)
    ):
        return {"sums": f"{rule}, through all of the layer's neurons"}, {"sums": ["slope"] * len(z)}
    slopes = [
        f"{show.factor(s)} [{name}'({show(at)})]" for s, at in zip(own.steepness, z, strict=True)
    ]
    if not layer.gated:
        steps = [f"{a} × {slope}" for a, slope in zip(arriving, slopes, strict=True)]
        return {"sums": f"{rule} × the activation's slope"}, {"sums": steps}
    each = zip(arriving, own.values["sums"], slopes, strict=True)
    rules = {"sums": f"{rule} × the gate", "gates": f"{rule} × the sum × the activation's slope"}
    return rules, {
        "sums": [f"{a} × {name}({show(at)})" for a, at in zip(arriving, z, strict=True)],
        "gates": [f"{a} × {show.factor(total)} × {slope}" for a, total, slope in each],
    }


def _gradients(
    model: Model,
    show: Board,
    index: int,
    found: _Pass,
    params: Params,
    updated: Params | None,
    rate: float | None,
) -> Iterator[str]:
    layer, own = model.spec.layers[index], found.layers[index]
    sources, names = [*_names(model, index), "bias"], _names(model, index + 1)
    if rate is None or layer.frozen:
        yield "  Gradient: the weight's input × its neuron's delta"
    else:
        yield "  Gradient: the weight's input × its neuron's delta. Step: weight - rate × gradient"

    def matrix(tree: Any, prefix: str) -> np.ndarray:
        """The weights, and under them any biases."""
        arrays = tree["layers"][index]
        return np.vstack([arrays[prefix + n] for n in ("weights", "bias") if prefix + n in arrays])

    for stage, prefix in [("sums", ""), ("gates", "gate_")][: 1 + ("gates" in own.values)]:
        gradients, inputs, rows = matrix(found.gradients, prefix), [*own.inputs, 1], []
        old, new = matrix(params, prefix), matrix(updated or params, prefix)
        for place in show.largest(gradients.T.ravel()):
            unit, source = divmod(place, len(gradients))
            gradient, delta = gradients[source, unit], own.slopes[stage][unit]
            steps = f"{show.factor(inputs[source])} × {show.factor(delta)}"
            if (layer.l1 or layer.l2) and source < len(own.inputs):
                steps += f" {show.signed(gradient - inputs[source] * delta)} [penalty]"
            row = [
                f"{sources[source]} → {names[unit]}{prefix and ' (gate)'}:",
                steps,
                f"= {show(gradient)}",
            ]
            if rate is not None and not layer.frozen:
                row.append(f"  {show(old[source, unit])} - {show(rate)}×{show.factor(gradient)}")
                row.append(f"= {show(new[source, unit])}")
            rows.append(row)
        yield from columns(rows, gradients.size)
