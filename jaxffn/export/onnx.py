"""A whole Model as an ONNX file: raw columns in, answers in the user's terms out."""

import json
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxffn.data.encoding import Category, CodedNumber, Encoding
from jaxffn.data.statistics import RANKS
from jaxffn.errors import SpecError
from jaxffn.export.graph import Graph, Tensor, concatenate, isnan, namespace, where
from jaxffn.network.forward import LAYER_NORM_EPSILON, category_rows
from jaxffn.network.heads import Binary, Head, Normal, Raw, Regression, Softmax
from jaxffn.network.params import Params, count, dtype_of, unstack
from jaxffn.spec.data import Data
from jaxffn.spec.layers import Activation, CustomActivation, Layer
from jaxffn.spec.schema import Spec
from jaxffn.tables.numerals import TEXT_MARKS, marks_of
from jaxffn.tables.table import Column, by_value, numbered
from jaxffn.workflows.model import Model, check_model

MAX_BYTES = 2 * 10**9  # of a protocol buffer
MISSING_INTEGER = np.iinfo(np.int64).min


def to_onnx(model: Model) -> bytes:
    """An ONNX file that answers as `predict` and `predict_proba` do, for any number of rows.

    Args:
        model: One network or an ensemble, with built-in activations only.

    Returns:
        The file's contents. It takes an input (rows,) for each column or, if the columns have
        never had names, one input `x` (rows, columns). It gives `prediction` and, for classes,
        `probabilities` (rows, classes).
    """
    check_model(model)
    spec, dtype = model.spec, dtype_of(model.spec)
    if count(spec) * (model.members or 1) * dtype.itemsize > MAX_BYTES:
        raise SpecError("An ONNX file holds at most 2 GB, and this model's weights take more.")
    graph = Graph(model.encoding.columns)
    x = _encoded(graph, model.encoding, spec.data or Data()).astype(dtype)
    members = [unstack(model.params, i) for i in range(model.members or 0)] or [model.params]
    inputs = _embedded(spec, members, x) if spec.embedding else [x] * len(members)
    _outputs(model, [_logits(spec, *each) for each in zip(members, inputs, strict=True)])
    return graph.serialize({"classes": json.dumps(model.classes)} if model.classes else {})


def _encoded(graph: Graph, encoding: Encoding, data: Data) -> Tensor:
    """Declare the graph's inputs, and encode them in float64 as the network's (rows, width)."""
    if _takes_array(encoding, data):
        raw, codes = _from_array(graph, encoding, data), list[Tensor]()
    else:
        raw, codes = _from_columns(graph, encoding, data)
    xp = namespace(graph)
    numbers = encoding.scaled(xp, raw, _ranks) if encoding.numbers else raw
    codes += [_number_codes(column, raw) for column in encoding.coded]
    return encoding.expanded(xp, numbers, _stack(codes) if codes else None)


def _takes_array(encoding: Encoding, data: Data) -> bool:
    """Whether the model's columns are numbers that have never had names."""
    if not encoding.array_width or data.source or encoding.category_columns:
        return False
    if encoding.identity:
        return tuple(encoding.columns) == numbered(encoding.array_width)
    return set(encoding.columns) <= set(numbered(encoding.array_width))


def _from_array(graph: Graph, encoding: Encoding, data: Data) -> Tensor:
    """The raw numbers less their origins (rows, numbers), from the one input `x`."""
    places = {name: place for place, name in enumerate(numbered(encoding.array_width or 0))}
    x = _without(graph.input("x", np.float64, len(places)), data.missing_numbers)
    if all(number.part == "value" for number in encoding.numbers):
        sources = [places[number.source] for number in encoding.numbers]
        raw = x if sources == list(places.values()) else x[:, sources]
    else:
        xp, columns = namespace(graph), {name: x[:, places[name]] for name in encoding.columns}
        raw = _stack([number.raw(xp, columns) for number in encoding.numbers])
    return raw - encoding.origin if encoding.origin.any() else raw


def _from_columns(graph: Graph, encoding: Encoding, data: Data) -> tuple[Tensor, list[Tensor]]:
    """The raw numbers less their origins, and the codes, from an input for each column."""
    integers = {  # those that a float64 would blur
        number.source
        for number, origin, scale in zip(
            encoding.numbers, encoding.origin, encoding.scale, strict=True
        )
        if 0 < abs(origin) < 2**63 and np.spacing(abs(origin)) > 1e-6 * scale
    }
    given, columns = {}, {}
    for name, kind in encoding.columns.items():
        if kind == "category":
            given[name] = graph.input(name, object)
            continue
        given[name] = graph.input(name, np.int64 if name in integers else np.float64)
        column = given[name].astype(np.float64)
        if name in integers:
            column = where(given[name] == MISSING_INTEGER, np.nan, column)
        columns[name] = _without(column, data.missing_numbers if kind == "number" else ())
    xp, raw = namespace(graph), []
    for number, origin in zip(encoding.numbers, encoding.origin, strict=True):
        values = number.raw(xp, columns)
        if origin and number.source in integers:
            exact = given[number.source] - int(origin)
            values = where(isnan(values), np.nan, exact.astype(np.float64))
        elif origin:
            values = values - origin
        raw.append(values)
    codes = [_codes(column, given[column.source], data) for column in encoding.category_columns]
    if not raw:  # an empty matrix must still have the rows
        return _stack(codes)[:, []].astype(np.float64), codes
    return _stack(raw), codes


def _without(values: Tensor, missing: Sequence[float]) -> Tensor:
    for code in missing:
        values = where(values == code, np.nan, values)
    return values


def _stack(columns: Sequence[Tensor]) -> Tensor:
    """(rows, columns). ONNX Runtime joins rows and transposes faster than it joins columns."""
    return concatenate([column.unsqueeze(0) for column in columns], 0).op("Transpose")


def _codes(category: Category, text: Tensor, data: Data) -> Tensor:
    """`Category.codes` (rows,). A graph cannot parse, so it looks up the usual spellings."""
    labels = [label for label in category.categories if label is not None]
    spellings = [spelling for label in labels for spelling in _spellings(label)]
    composed = [unicodedata.normalize("NFC", spelling) for spelling in spellings]
    column = Column("category", np.arange(-1, len(spellings)), composed)
    if_missing, *places = category.codes(column, Counter()).tolist()
    codes = {key: place for key, place in zip(spellings, places, strict=True) if place >= 0}
    codes |= dict.fromkeys(sorted(marks_of(data, TEXT_MARKS)), if_missing)
    trimmed = text.op("StringSplit", maxsplit=0)  # (rows, 1), or (rows, 0) if all are blank
    found = _looked_up(trimmed, keys_strings=list(codes), values_int64s=list(codes.values()))
    return found.op("Pad", [0, 0, 0, 1], if_missing)[:, 0]


def _number_codes(column: CodedNumber, raw: Tensor) -> Tensor:
    """`CodedNumber.codes` (rows,)."""
    given, places = raw[:, column.place], list(range(len(column.values)))
    is_whole = (given.op("Round") == given) & (given.op("Abs") < 2**53)
    whole = where(is_whole, given, 2**53).astype(np.int64)
    return _looked_up(whole, keys_int64s=list(column.values), values_int64s=places)


def _looked_up(keys: Tensor, **table: list[Any]) -> Tensor:
    return keys.op("LabelEncoder", dtype=np.int64, domain="ai.onnx.ml", default_int64=-1, **table)


def _spellings(label: str) -> Iterator[str]:
    """Texts that may stand for this label."""
    value = by_value(label)
    yield from (label, unicodedata.normalize("NFD", label), value.capitalize(), value.upper())
    yield from (value + ending for ending in ("", "0", "00", ".0", ".00"))


def _ranks(z: Tensor, knots: np.ndarray) -> Tensor:
    """`np.interp` of each column from its knots to RANKS, by a binary search of all at once."""
    knots = knots.T  # (knots, numbers)
    table, gaps = z.like(knots), np.diff(knots, axis=0)
    place = z.graph.constant(0, np.int64).op("Expand", z.op("Shape", dtype=np.int64))
    for bit in reversed(range((len(gaps) - 1).bit_length())):
        further = (place + 2**bit).op("Min", len(gaps) - 1)
        place = where(z >= table.op("GatherElements", further), further, place)
    gap = z.like(np.where(gaps > 0, gaps, 1)).op("GatherElements", place)
    steps = place.astype(z.dtype) + (z - table.op("GatherElements", place)) / gap
    steps = where(z < knots[0], 0, steps)
    steps = where(z >= knots[-1], len(gaps), steps)
    return steps * (RANKS[1] - RANKS[0]) + RANKS[0]


def _embedded(spec: Spec, members: Sequence[Params], x: Tensor) -> list[Tensor]:
    """Each member's `forward.embed`, as a look-up of each number's linear piece, which all share.

    ONNX Runtime takes a batch whole, so the ramps would need `bins` times the rows' memory.
    """
    stages, inputs = [params["embedding"] for params in members], spec.sizes[0]
    numbers, bins, units = stages[0]["weights"].shape
    plain = inputs - len(spec.code_sizes)
    parts = [[x[:, 0:plain] if spec.code_sizes else x] if plain else [] for _ in stages]
    if numbers:
        position = (x[:, 0:numbers].op("Clip", -1, 1) + 1) * (bins / 2)
        piece = position.op("Floor").op("Min", bins - 1)
        along = (position - piece).unsqueeze(2)
        place = piece.astype(np.int64) + np.arange(numbers) * bins
        for own, p in zip(parts, stages, strict=True):
            rise = 2 * np.asarray(p["weights"], np.float64)
            start = rise.cumsum(1) - rise - rise.sum(1, keepdims=True) / 2
            base, slope = (x.like(a.reshape(-1, units)).op("Gather", place) for a in (start, rise))
            own.append((base + slope * along).op("Flatten"))
    if spec.embedding and spec.code_sizes:
        rows = category_rows(namespace(x.graph), spec.embedding, x[:, plain:inputs])
        rows = rows.astype(np.int64)
        for own, p in zip(parts, stages, strict=True):
            own.append(x.like(p["categories"]).op("Gather", rows).op("Flatten"))
    return [concatenate(own, 1) * p["scale"] for own, p in zip(parts, stages, strict=True)]


def _logits(spec: Spec, params: Params, x: Tensor) -> Tensor:
    """The last layer's sums."""
    received = []
    for layer, p in zip(spec.layers, params["layers"], strict=True):
        received.append(x)
        x = _normalized(p, x) if layer.layer_norm == "before" else x
        sums = _sums(spec, x, p["weights"], p.get("bias"))
        if not isinstance(layer, Layer):
            break
        if layer.gated:
            gates = _sums(spec, x, p["gate_weights"], p.get("gate_bias"))
            y = _activate(layer.activation, gates) * sums
        else:
            z = _normalized(p, sums) if layer.layer_norm is True else sums
            y = _activate(layer.activation, z)
        x = received[-layer.residual] + y if layer.residual else y
    return sums


def _normalized(p: dict[str, Any], x: Tensor) -> Tensor:
    return x.op("LayerNormalization", p["scale"], p["offset"], epsilon=LAYER_NORM_EPSILON)


def _sums(spec: Spec, x: Tensor, weights: Any, bias: Any) -> Tensor:
    if spec.dtype == "bfloat16":  # Few runtimes multiply in it, so only the operands are rounded.
        x, weights = x.astype(jnp.bfloat16).astype(x.dtype), weights.astype(jnp.bfloat16)
    return x.op("Gemm", weights) if bias is None else x.op("Gemm", weights, bias)


def _outputs(model: Model, logits: Sequence[Tensor]) -> None:
    """Declare the graph's outputs, from each member's logits."""
    head, targets, graph = model.head, model.encoding.targets, logits[0].graph
    terms = model.terms
    if isinstance(head, Binary):
        logits = [concatenate([-z, z], 1) for z in logits]
    each = [_activated(head, z) for z in logits]
    if model.member_weights:
        each = [one * share for one, share in zip(each, model.member_weights, strict=True)]
    mean = sum(each[1:], each[0])
    shape = () if targets.flat and head.width == 1 else (head.width,)
    if isinstance(head, Regression):
        plain = Regression(head.spec) if isinstance(head, Raw) else head  # `_estimate` activates
        amounts = plain.restored(_estimate(model, mean, logits).astype(np.float64), terms)
        graph.output("prediction", targets.shaped(amounts, head.width), *shape)
        return
    if isinstance(head, Binary | Softmax):
        labels = targets.labels
        if labels.dtype == object:
            labels = np.array([str(label) for label in labels], object)
        ranking = mean if model.members else logits[0]  # logits differ where probabilities round
        best = ranking.op("ArgMax", dtype=np.int64, axis=1, keepdims=0)
        if terms.threshold is not None:
            reached = mean[:, terms.positive] >= terms.threshold
            best = (reached if terms.positive else ~reached).astype(np.int64)
        graph.output("prediction", graph.constant(labels, labels.dtype).op("Gather", best))
    else:
        chosen = mean > 0.5 if terms.threshold is None else mean >= terms.threshold
        graph.output("prediction", targets.shaped(chosen.astype(np.int64), head.width), *shape)
    graph.output("probabilities", mean, len(targets.labels))


def _estimate(model: Model, mean: Tensor, logits: Sequence[Tensor]) -> Tensor:
    """A regression's, from the mean of its members' `_activated`."""
    head = model.head
    if isinstance(head, Raw):
        return _activate(head.spec.output_activation, mean)
    if not (isinstance(head, Normal) and model.member_weights):
        return mean
    terms = []
    for z, share in zip(logits, model.member_weights, strict=True):
        deviation, offset = head.deviation(z), head.answer(z) - head.answer(mean)
        terms.append((deviation * deviation + offset * offset) * share)
    return concatenate([head.answer(mean), sum(terms[1:], terms[0]).op("Log") / 2], 1)


def _activated(head: Head, z: Tensor) -> Tensor:
    """What an ensemble averages: probabilities, or a regression's estimates."""
    if isinstance(head, Raw):
        return z
    if isinstance(head, Regression) and not head.is_step:
        return _activate(head.spec.output_activation, z)
    if isinstance(head, Softmax):
        return z.op("Softmax")
    # ONNX Runtime's Sigmoid is a polynomial that loses small probabilities, and so their order.
    return z.like(1) / ((-z).op("Exp") + 1)


def _activate(activation: Activation, sums: Tensor) -> Tensor:
    if isinstance(activation, CustomActivation):
        raise SpecError(
            f"The activation {activation.name!r} has no ONNX form. Use a built-in one, or "
            "export to StableHLO, which can hold any JAX function."
        )
    return ACTIVATIONS[activation.name](sums, **{k: v for k, v in activation if k != "name"})


def _softplus(x: Tensor) -> Tensor:
    """In a form that cannot overflow, whatever the runtime."""
    return x.op("Relu") + ((-x.op("Abs")).op("Exp") + 1).op("Log")


def _elu(x: Tensor, alpha: float) -> Tensor:
    return x.op("Relu") + (x.op("Min", 0).op("Exp") - 1) * alpha


def _gelu(x: Tensor, approximate: bool) -> Tensor:
    if approximate:
        twice_less_one = ((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).op("Tanh")
    else:
        twice_less_one = (x / math.sqrt(2)).astype(np.float32).op("Erf").astype(x.dtype)
    return x * (twice_less_one + 1) * 0.5


# ONNX has operators for most of these, but ONNX Runtime has few of them for float64.
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "linear": lambda x: x,
    "relu": lambda x: x.op("Relu"),
    "sigmoid": lambda x: x.op("Sigmoid"),
    "tanh": lambda x: x.op("Tanh"),
    "softmax": lambda x: x.op("Softmax"),
    "hard_sigmoid": lambda x, slope: (x * slope + 0.5).op("Clip", 0, 1),
    "step": lambda x: (x > 0).astype(x.dtype),
    "leaky_relu": lambda x, slope: x.op("Relu") + x.op("Min", 0) * slope,
    "elu": _elu,
    "selu": lambda x: _elu(x, 1.6732632423543772) * 1.0507009873554805,
    "gelu": _gelu,
    "silu": lambda x: x / ((-x).op("Exp") + 1),
    "mish": lambda x: x * _softplus(x).op("Tanh"),
    "exp": lambda x: x.op("Exp"),
    "softplus": lambda x, beta: _softplus(x * beta) / beta,
    "sin": lambda x, frequency: (x * frequency).op("Sin"),
}
