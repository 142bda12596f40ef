"""How much each of the user's columns matters: to a score, and to one prediction."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxffn.data.roles import read_inputs
from jaxffn.errors import DataError, SpecError
from jaxffn.explain.neurons import Inputs
from jaxffn.network.forward import category_rows
from jaxffn.network.heads import Outcome, Softmax, estimates
from jaxffn.network.metrics import as_cost
from jaxffn.network.params import Params, count_in_use
from jaxffn.spec.hyperparameters import bind, for_prediction
from jaxffn.spec.schema import SCORES, Spec
from jaxffn.tables.sources import Rows
from jaxffn.tables.table import Label, Table
from jaxffn.text import suggest
from jaxffn.training.kernels import compiled_once
from jaxffn.workflows.model import Model, check_model
from jaxffn.workflows.predicting import predictor
from jaxffn.workflows.scoring import examples_for, positive, scores

FLOPS = 1e11  # to spend on the importances of all the columns
FEWEST_ROWS, MOST_ROWS = 128, 4096
POINTS = 256  # where a gradient is taken, in each round of an integration
CUTS = 8  # the new points in an interval that needs more
MOST_ROUNDS = 32
TOLERANCE = 1e-3


def importance(
    model: Model,
    x: Rows | None = None,
    y: Rows | None = None,
    *,
    score: str = "loss",
    rows: int | None = None,
    seed: int = 0,
) -> dict[str, float]:
    """How much worse a score gets when each column is shuffled, the most important first.

    Args:
        x, y: As for `evaluate`.
        score: Any that `evaluate` gives.
        rows: How many to score: a sample of a long table, or a short one shuffled many times.
            If None, 4,096, or fewer where the model is large and the columns are many.
        seed: Decides the sample and the shuffles.
    """
    check_model(model)
    known = ("loss", *SCORES[model.encoding.targets.task])
    if score not in known:
        raise SpecError(f"This model has no score {score!r}. {suggest(score, known)}")
    if rows is not None and rows < 2:
        raise SpecError(f"`rows` must be 2 or more, not {rows}.")
    return permutation_importance(model, examples_for(model, x, y), score, rows, seed)


def permutation_importance(
    model: Model, table: Table, score: str = "loss", rows: int | None = None, seed: int = 0
) -> dict[str, float]:
    """`importance`, of rows that have been read."""
    run, encoding, plain = predictor(model), model.encoding, model.encoding.unrotated()
    rng, rows = np.random.default_rng(seed), rows or affordable_rows(model)
    sample, donors = _drawn(table, rows, rng), _drawn(table, rows, rng)
    truth = encoding.targets.encode(sample)

    def cost(inputs: np.ndarray) -> float:
        estimate = run(encoding.rotated(inputs).astype(run.dtype, copy=False), "estimate")
        outcome = Outcome(estimate, truth, sample.row_weights)
        found = scores(model.spec, encoding.targets, outcome, [score])
        if score not in found:
            raise DataError(f"These rows leave {score} undefined. Use more rows or another score.")
        return as_cost(score, found[score])

    places: dict[str, list[int]] = {name: [] for name in encoding.columns}
    for place, sources in enumerate(plain.sources):
        for name in sources:
            places[name].append(place)
    combined = {name for sources in plain.sources if len(set(sources)) > 1 for name in sources}
    inputs, shuffled = plain.inputs(sample, run.dtype), plain.inputs(donors, run.dtype)
    before, rises = cost(inputs), dict.fromkeys(places, 0.0)
    for name, at in places.items():
        own = inputs[:, at]
        if name in combined:  # a feature of several columns must be worked out again
            mixed = replace(sample, columns={**sample.columns, name: donors.column(name)})
            rises[name] = cost(plain.inputs(mixed, run.dtype)) - before
        elif (own != shuffled[:, at]).any():
            inputs[:, at] = shuffled[:, at]
            rises[name] = cost(inputs) - before
            inputs[:, at] = own
    return dict(sorted(rises.items(), key=lambda item: -item[1]))


def affordable_rows(model: Model) -> int:
    flops_a_row = 2 * count_in_use(model.spec) * (model.members or 1) * len(model.encoding.columns)
    return int(np.clip(FLOPS / flops_a_row, FEWEST_ROWS, MOST_ROWS))


def _drawn(table: Table, rows: int, rng: np.random.Generator) -> Table:
    """At most so many of the rows that have a weight, in random order and equally often."""
    pool = np.flatnonzero(table.row_weights)
    shuffles = [rng.permutation(pool) for _ in range(max(1, rows // len(pool)))]
    return table.take(np.concatenate(shuffles)[:rows])


@dataclass(frozen=True)
class Attribution:
    """`baseline_logit` plus the contributions is `logit`."""

    output: Label
    """The class or the target that is explained."""
    baseline_logit: float
    logit: float
    """For a regression, the prediction in the target's units; for a `step`, before it rounds."""
    contributions: dict[str, float]
    """For each column, the largest first."""


class _Logit(NamedTuple):
    """The number that is explained: `estimate @ weights + offset`."""

    output: Label
    weights: np.ndarray
    offset: float = 0.0


def attribute(
    model: Model, row: Rows, *, output: Label | None = None, baseline: Rows | None = None
) -> Attribution:
    """Integrated gradients of one row's logit, along the line from a baseline.

    Args:
        row: One row, as `predict` takes it.
        output: A class or a target. If None: the positive one of two classes, the predicted one
            of more, or the first target.
        baseline: Rows, whose mean is where the line starts. If None, it starts where every
            encoded number is zero: scaled numbers at their centres, and no category.
    """
    run, encoding, plain = predictor(model), model.encoding, model.encoding.unrotated()
    if any(layer.activation.name == "step" for layer in model.spec.hidden):
        raise SpecError("A hidden `step` has no gradient to integrate. Use ffn.importance.")
    baselines, end = _ends(model, row, baseline)
    estimate = run(encoding.rotated(end).astype(run.dtype), "estimate")
    logit = _logit(model, output, estimate[0])
    line, values = _line(model, baselines, end)
    start, end = encoding.rotated(line)
    spec = for_prediction(model.spec)
    if spec.dtype == "bfloat16":  # whose rounding would make the logit a staircase
        spec = spec.model_copy(update={"dtype": "float32"})
    shares = np.array(model.member_weights, run.dtype) if model.members else None

    def along(times: np.ndarray) -> np.ndarray:
        x = (start + times[:, None] * (end - start)).astype(run.dtype)
        weights = logit.weights.astype(run.dtype)
        return np.column_stack(
            _values_and_gradients()(spec, model.params, shares, x, weights, values)
        )

    first, last, gradient = _integrate(along, end - start)
    if encoding.basis is not None:
        gradient = encoding.basis @ gradient
    totals = dict.fromkeys(encoding.columns, 0.0)
    for sources, part in zip(plain.sources, gradient * (line[1] - line[0]), strict=True):
        for column in sources:  # a feature's part is shared equally
            totals[column] += float(part) / len(sources)
    ranked = dict(sorted(totals.items(), key=lambda item: -abs(item[1])))
    return Attribution(logit.output, first + logit.offset, last + logit.offset, ranked)


def _ends(
    model: Model, row: Rows, baseline: Rows | None
) -> tuple[Iterable[np.ndarray], np.ndarray]:
    """Blocks of the baseline's rows, and the row, as inputs before any principal components."""
    plain = model.encoding.unrotated()
    end = read_inputs(model.spec, plain, row)
    starts = None if baseline is None else read_inputs(model.spec, plain, baseline)
    given = len(end if starts is None else starts)
    if len(end) != 1 or not given:
        raise DataError(
            f"Expected one row and some for a baseline, but got {len(end):,} and {given:,}."
        )
    last = Inputs(plain, end, np.dtype(float))[:]
    if starts is None:
        is_code = np.arange(plain.width) >= plain.width - len(model.spec.code_sizes)
        return [np.where(is_code, -1.0, 0.0)[None]], last
    x = Inputs(plain, starts, np.dtype(float))
    return (x[rows] for rows in plain.blocks(len(x))), last


def _line(
    model: Model, blocks: Iterable[np.ndarray], row: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """The mean inputs at both ends (2, inputs), and any codes' mean values (2, ..., codes, units).

    No line runs between two codes. It runs between their values, as the input goes from 0 to 1.
    """
    stage, count = model.spec.embedding, len(model.spec.code_sizes)

    def totals(x: np.ndarray) -> list[Any]:
        if not (stage and count):
            return [len(x), x.sum(0)]
        table = np.asarray(model.params["embedding"]["categories"])
        places = category_rows(np, stage, x[:, -count:]).astype(int)
        return [len(x), x.sum(0), table[..., places, :].sum(-3)]

    rows, *sums = (sum(parts) for parts in zip(*map(totals, blocks), strict=True))
    line, *values = (np.stack([a / rows, b]) for a, b in zip(sums, totals(row)[1:], strict=True))
    if not count:
        return line, None
    line[:, -count:] = [[0], [1]]
    return line, values[0]


def _logit(model: Model, output: Label | None, estimate: np.ndarray) -> _Logit:
    targets, units = model.encoding.targets, np.eye(len(estimate))
    if targets.classes is None:
        names = targets.names or tuple(f"y{i + 1}" for i in range(len(units)))
        if output is not None and output not in names:
            raise SpecError(f"There is no target {output!r}. {suggest(output, names)}")
        i = 0 if output is None else names.index(output)
        return _Logit(names[i], units[i] * targets.scale[i], float(targets.center[i]))
    if output is not None:
        i = targets.class_number(str(output))
    elif targets.is_two_classes:
        i = positive(model.spec, targets)
    else:
        i = int(estimate.argmax())
    is_softmax = isinstance(model.head, Softmax)
    if targets.is_two_classes:
        log_odds = units[1] - units[0] if is_softmax else units[0]
        return _Logit(targets.classes[i], log_odds if i else -log_odds)
    if model.members and is_softmax:
        # An ensemble gives log probabilities, which go flat as it grows sure. Contrasts do not.
        return _Logit(targets.classes[i], units[i] - 1 / len(units))
    return _Logit(targets.classes[i], units[i])


def _integrate(
    along: Callable[[np.ndarray], np.ndarray], step: np.ndarray
) -> tuple[float, float, np.ndarray]:
    """The values at both ends, and the mean gradient between them.

    `along` gives (times, 1 + inputs): a value and its gradient. Even spacing would step over a
    sharp bend, so the intervals whose trapezoids miss their true change most are cut finer.
    """
    times = np.linspace(0, 1, POINTS)
    found = along(times).astype(float)
    for _ in range(MOST_ROUNDS):
        values, gradients = found[:, 0], found[:, 1:]
        widths, changes = np.diff(times), np.diff(values)
        areas = widths[:, None] * (gradients[1:] + gradients[:-1]) / 2
        misses = changes - areas @ step
        adds_up = abs(misses.sum()) <= TOLERANCE * abs(changes.sum())
        if adds_up and np.abs(misses).sum() <= 10 * TOLERANCE * np.abs(changes).sum():
            break
        worst = np.argsort(-np.abs(misses))[: POINTS // CUTS, None]
        new = (times[worst] + widths[worst] * np.arange(1, CUTS + 1) / (CUTS + 1)).ravel()
        times, found = np.concatenate([times, new]), np.concatenate([found, along(new)])
        order = np.argsort(times)
        times, found = times[order], found[order]
    return float(values[0]), float(values[-1]), areas.sum(0)


def _between(spec: Spec, params: Params, x: Array, ends: Array) -> tuple[Spec, Params, Array]:
    """The network with a category for each row of `x`, whose values lie that far between `ends`."""
    rows, count = len(x), len(spec.code_sizes)
    start, end = ends[..., None, :]  # (..., codes, 1, units)
    how_far = jnp.expand_dims(x[:, -count:].T[..., None], range(start.ndim - 3))
    table = (start + how_far * (end - start)).reshape(*start.shape[:-3], count * rows, -1)
    spec = bind(spec, {("embedding", "categories"): (rows - 1,) * count})
    params = params | {"embedding": params["embedding"] | {"categories": table}}
    return spec, params, x.at[:, -count:].set(jnp.arange(-1.0, rows - 1, dtype=x.dtype)[:, None])


@cache
def _values_and_gradients() -> Callable[..., tuple[Array, Array]]:
    def of_rows(
        spec: Spec,
        params: Params,
        shares: Array | None,
        x: Array,
        weights: Array,
        ends: Array | None,
    ) -> tuple[Array, Array]:
        def total(x: Array) -> tuple[Array, Array]:
            own, own_params = spec, params
            if ends is not None:
                own, own_params, x = _between(spec, params, x, ends)
            values = (estimates(own, own_params, shares, x) * weights[None]).sum(1)
            return values.sum(), values

        gradients, values = jax.grad(total, has_aux=True)(x)
        return values, gradients

    return compiled_once(of_rows)
