"""Why a row got its answer: integrated gradients, summed up for each of the user's columns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxffn.batch import dense
from jaxffn.data.drift import Drift, one_hot_shares
from jaxffn.data.encoding import Encoding, interpolated_ranks
from jaxffn.data.roles import read_inputs
from jaxffn.errors import DataError, SpecError
from jaxffn.network.forward import embed, forward
from jaxffn.network.heads import Regression, Softmax, Terms, head_of
from jaxffn.network.params import Params
from jaxffn.spec.hyperparameters import for_prediction
from jaxffn.spec.schema import Spec
from jaxffn.tables.sources import Rows
from jaxffn.tables.table import Label, Table
from jaxffn.text import suggest
from jaxffn.training import kernels
from jaxffn.workflows.model import Model, check_model
from jaxffn.workflows.predicting import predictor

STRETCHES = 128  # of a line, in each compiled call
NODES, WEIGHTS = np.polynomial.legendre.leggauss(6)
CUTS, MOST_ROUNDS = 4, 7  # a stretch whose integral misses is cut into so many, so many times
TOLERANCE = 2e-3


@dataclass(frozen=True)
class Attribution:
    """`baseline_logit` plus the contributions is `logit`. For several rows, each is an array."""

    output: Any
    """The class or the target that is explained."""
    baseline_logit: Any
    logit: Any
    """For a regression, the prediction in the target's units; for a `step`, before it rounds."""
    contributions: Any
    """For each column, the largest first."""


def attribute(
    model: Model, row: Rows, *, output: Label | None = None, baseline: Rows | None = None
) -> Attribution:
    """Integrated gradients of each row's logit, along the line from a baseline.

    Args:
        row: One row or many, as `predict` takes them. One gives numbers, and many give arrays.
        output: A class or a target. If None: the positive one of two classes, the predicted one
            of more, or the first target.
        baseline: Rows, whose mean is where the line starts. If None, an ordinary row: each number
            at its centre, and the training rows' mix of categories.
    """
    check_model(model)
    plain = model.encoding.unrotated()
    table = read_inputs(model.spec, plain, row)
    starts = None if baseline is None else read_inputs(model.spec, plain, baseline)
    if not len(table) or (starts is not None and not len(starts)):
        raise DataError("There are no rows to explain, or none for the baseline.")
    drift = Drift(plain)
    found = attributions(model, table, output, starts, drift)
    drift.report()
    names, contributions = list(plain.columns), found.contributions
    order = np.argsort(-np.abs(contributions).sum(0), kind="stable")
    if len(table) > 1:
        ranked = {names[i]: contributions[:, i] for i in order}
        return Attribution(found.output, found.baseline_logit, found.logit, ranked)
    shares = {names[i]: float(contributions[0, i]) for i in order}
    return Attribution(found.output.item(), found.baseline_logit.item(), found.logit.item(), shares)


def attributions(
    model: Model,
    table: Table,
    output: Label | None = None,
    baseline: Table | None = None,
    drift: Drift | None = None,
) -> Attribution:
    """`attribute` of rows that have been read, with the contributions as (rows, columns)."""
    if any(layer.activation.name == "step" for layer in model.spec.hidden):
        raise SpecError("A hidden `step` has no gradient to integrate. Use ffn.importance.")
    encoding, plain, run = model.encoding, model.encoding.unrotated(), predictor(model)
    network, start = _Network.of(model), _ordinary_row(model)
    received = network.received(encoding.rotated(start))
    if baseline is not None:
        blocks = [baseline.take(rows) for rows in plain.blocks(len(baseline))]
        start = np.sum([plain.inputs(block).sum(0) for block in blocks], 0)[None] / len(baseline)
        each = (len(block) * network.received(encoding.inputs(block)) for block in blocks)
        received = np.asarray(sum(each)) / len(baseline)
    numbers, codes = (drift or Drift(plain)).encode(table, np.dtype(float))
    parts, owners = [], _owners(plain)
    for rows in plain.blocks(len(table)) if len(table) else [slice(0)]:
        end = dense(np, numbers[rows], codes[rows], plain.categories)
        x = encoding.rotated(end).astype(run.dtype)
        outputs, weights = _explained(model, output, run(x, "estimate"))
        first, last, shares = _integrated(network, received, x, weights.astype(run.dtype))
        if encoding.basis is not None:  # back through the principal components, which are linear
            step = x - encoding.rotated(start)
            slopes = np.divide(shares, step, np.zeros_like(shares), where=step != 0)
            shares = slopes @ encoding.basis.T * (end - start)
        offset = weights @ model.terms.center if _has_offset(model) else 0
        parts.append((outputs, first + offset, last + offset, shares @ owners))
    return Attribution(*map(np.concatenate, zip(*parts, strict=True)))


def _has_offset(model: Model) -> bool:
    """A target's centre is added in float64, unless it is a logarithm's."""
    return model.classes is None and model.terms.smearing is None


def _ordinary_row(model: Model) -> np.ndarray:
    """(1, inputs) before any principal components. No code is more ordinary than "other"."""
    plain = model.encoding.unrotated()
    numbers, codes = plain.empty(1, float, np.zeros)
    if plain.numbers and not plain.identity:
        numbers[:] = plain.scaled(np, plain.center[None], interpolated_ranks)
    row = dense(np, numbers, codes - 1, plain.categories)
    row[:, row.shape[1] - len(model.spec.code_sizes) :] = -1
    if plain.profile:
        shares = one_hot_shares(plain, plain.profile)
        row[0, numbers.shape[1] :][: len(shares)] = shares
    return row


def _owners(plain: Encoding) -> np.ndarray:
    """(inputs, columns): each column's share of each input. A feature's are equal."""
    places = {name: i for i, name in enumerate(plain.columns)}
    owners = np.zeros((plain.width, len(places)), np.float32)
    for row, sources in zip(owners, plain.sources, strict=True):
        np.add.at(row, [places[name] for name in sources], 1 / len(sources))
    return owners


def _explained(
    model: Model, output: Label | None, estimate: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, what is explained, and the weights that pick it from its values."""
    targets, head = model.encoding.targets, model.head
    if targets.classes is None:
        names = model.output_names
        if output is not None and output not in names:
            raise SpecError(f"There is no target {output!r}. {suggest(output, names)}")
        chosen = np.full(len(estimate), 0 if output is None else names.index(output))
        return np.array(names, object)[chosen], np.eye(len(names))[chosen]
    chosen, units = estimate.argmax(1), np.eye(estimate.shape[1])
    if output is not None:
        chosen[:] = targets.class_number(str(output))
    elif targets.is_two_classes:
        chosen[:] = model.terms.positive
    if targets.is_two_classes:
        log_odds = units[1] - units[0] if isinstance(head, Softmax) else units[0]
        units = np.stack([-log_odds, log_odds])
    elif model.members and isinstance(head, Softmax):
        # An ensemble gives log probabilities, which go flat as it grows sure. Contrasts do not.
        units = units - 1 / len(units)
    return targets.labels[chosen], units[chosen]


class _Network(NamedTuple):
    """A model as compiled code takes it. One network is an ensemble of one."""

    spec: Spec
    params: Params
    shares: np.ndarray | None
    terms: Terms

    @classmethod
    def of(cls, model: Model) -> "_Network":
        spec, terms, dtype = for_prediction(model.spec), model.terms, predictor(model).dtype
        if spec.dtype == "bfloat16":  # whose rounding would make the logit a staircase
            spec = spec.model_copy(update={"dtype": "float32"})
        if _has_offset(model):
            terms = terms._replace(center=0 * terms.center)
        params = model.params if model.members else jax.tree.map(lambda a: a[None], model.params)
        shares = np.array(model.member_weights, dtype) if model.members else None
        return cls(spec, params, shares, terms)

    def received(self, x: np.ndarray) -> np.ndarray:
        """(members, values): the mean of what each first layer receives of these rows."""
        dtype = self.params["layers"][0]["weights"].dtype
        if not self.spec.embedding:
            return np.tile(x.mean(0).astype(dtype), (len(self.params["layers"][0]["weights"]), 1))
        return np.asarray(_compiled(_mean_received)(self, x.astype(dtype)))


def _integrated(
    network: _Network, start: np.ndarray, x: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values at both ends of each row's line, and each input's share of the change.

    A stretch whose integral misses its true change has a sharp bend in it, and is cut finer.
    """
    rows, begins, width = np.arange(len(x)), np.zeros(len(x)), 1.0
    total = np.zeros(x.shape)
    for number in range(MOST_ROUNDS):
        before, after, shares = _stretches(network, start, x[rows], weights[rows], begins, width)
        if not number:
            first, last = before, after
            size = np.maximum(np.abs(shares).sum(1), np.abs(last - first))
            allowed = TOLERANCE * size + 4 * np.finfo(x.dtype).eps * (abs(first) + abs(last))
        misses = np.abs(after - before - shares.sum(1)) > allowed[rows] * width**0.5
        misses &= number < MOST_ROUNDS - 1
        np.add.at(total, rows[~misses], shares[~misses])
        if not misses.any():
            break
        rows, width = np.repeat(rows[misses], CUTS), width / CUTS
        begins = (begins[misses, None] + width * np.arange(CUTS)[None]).ravel()
    sizes = np.abs(total)  # what is still missing is shared out, so that they add up exactly
    missing = (last - first - total.sum(1)) / np.maximum(sizes.sum(1), 1e-300)
    return first, last, total + sizes * np.clip(missing, -1, 1)[:, None]


def _stretches(
    network: _Network, start: np.ndarray, x: Any, weights: Any, begins: np.ndarray, width: float
) -> list[np.ndarray]:
    """`_along`, for any number of rows. A few sizes are compiled."""
    ends = np.column_stack([begins, begins + width]).astype(x.dtype)
    size = STRETCHES if len(x) > 16 else 16
    room = [(0, -len(x) % size if len(x) else size), (0, 0)]
    padded = [np.pad(array, room) for array in (x, weights, ends)]
    calls = [
        _compiled(_along)(network, start.astype(x.dtype), *(a[at : at + size] for a in padded))
        for at in range(0, len(padded[0]), size)
    ]
    return [np.concatenate(each, dtype=float)[: len(x)] for each in zip(*calls, strict=True)]


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return kernels.compiled_once(function)


def _received(spec: Spec, params: Params, x: Array) -> Array:
    """(members, rows, values)."""
    stage = spec.embedding
    return jax.lax.map(lambda own: embed(stage, own["embedding"], x) if stage else x, params)


def _mean_received(network: _Network, x: Array) -> Array:
    return _received(network.spec, network.params, x).mean(1)


def _along(
    network: _Network, start: Array, x: Array, weights: Array, ends: Array
) -> tuple[Array, Array, Array]:
    """On a stretch of each row's line: the values at its ends, and each input's integral.

    The line runs between what the first layer receives. An embedding's curves are too sharp for a
    few points to follow, and no line runs between two codes.
    """
    spec, params, shares, terms = network
    head, step = head_of(spec), _received(spec, params, x) - start[:, None]
    where = np.append([0, 1], (NODES + 1) / 2).astype(x.dtype)
    half = (ends[:, 1:] - ends[:, :1]) / 2
    times = ends[:, :1] + 2 * half * where[None]  # (rows, points)

    def values_of(inputs: Array) -> Array:
        """(rows, points) from (members, rows, points, values)."""

        def of_member(own: tuple[Params, Array]) -> Array:
            return head.estimate(_rest(spec, *own))

        each = jax.lax.map(of_member, (params, inputs.reshape(len(inputs), times.size, -1)))
        estimate = each[0] if shares is None else head.blend(each, shares)
        if isinstance(head, Regression) and not head.is_step:
            estimate = head.restored(estimate, terms)
        return (estimate.reshape(*times.shape, -1) * weights[:, None]).sum(-1)

    values, backward = jax.vjp(
        values_of, start[:, None, None] + times[None, :, :, None] * step[:, :, None]
    )
    (gradients,) = backward(half * np.append([0, 0], WEIGHTS).astype(x.dtype)[None])
    return values[:, 0], values[:, 1], _by_input(spec, (gradients.sum(2) * step).sum(0))


def _rest(spec: Spec, params: Params, received: Array) -> Array:
    bare = spec.model_copy(update={"embedding": None, "inputs": received.shape[-1]})
    return forward(bare, {"layers": params["layers"]}, received, None, kernels.matmul)[-1].sums


def _by_input(spec: Spec, values: Array) -> Array:
    """From a number for each value that the first layer receives, to their sum for each input."""
    stage, inputs = spec.embedding, spec.sizes[0]
    if not stage:
        return values
    plain, numbers = inputs - len(stage.categories), stage.shapes(inputs)["weights"][0]
    owners = [np.arange(plain), np.repeat(np.arange(numbers), stage.units)]
    owners.append(np.repeat(np.arange(plain, inputs), stage.category_units))
    return jnp.zeros((len(values), inputs), values.dtype).at[:, np.concatenate(owners)].add(values)
