"""How much each of the user's columns added to one prediction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxffn.data.encoding import encode_inputs
from jaxffn.data.targets import class_number
from jaxffn.data.values import Label
from jaxffn.errors import DataError, SpecError, suggest
from jaxffn.network.ensembles import joint_estimates
from jaxffn.network.params import Params
from jaxffn.spec import numbers
from jaxffn.spec.schema import Spec
from jaxffn.training.compiler import options
from jaxffn.workflows.explain.probes import rotate, unrotated
from jaxffn.workflows.model import Model
from jaxffn.workflows.prediction import predictor, reading_spec

POINTS, PIECES, ROUNDS = 256, 8, 32
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Attribution:
    """`baseline_logit` plus the contributions is `logit`."""

    output: Label
    """The class or the target that is explained."""
    baseline_logit: float
    logit: float
    """For a regression, the prediction in the target's units."""
    contributions: dict[str, float]
    """For each column, the largest first."""


def attribute(
    model: Model, row: Any, *, output: Label | None = None, baseline: Any = None
) -> Attribution:
    """Integrated gradients of one row's logit, along the line from a baseline.

    Args:
        output: A class or a target. If None: the positive one of two classes, the predicted one
            of more, or the first target.
        baseline: Rows, whose mean is where the line starts. If None, it starts where every
            encoded number is zero: scaled numbers at their centres, and no category.
    """
    run, encoding, plain = predictor(model), model.encoding, unrotated(model.encoding)
    if any(layer.activation.name == "step" for layer in model.spec.hidden):
        raise SpecError("A hidden `step` has no gradient to integrate. Use ffn.importance.")

    def expanded(rows: Any) -> np.ndarray:
        return encode_inputs(plain, rows, reading_spec(model, rows).data, np.float64)

    ends = expanded(row)
    starts = np.zeros_like(ends) if baseline is None else expanded(baseline)
    if len(ends) != 1 or not len(starts):
        raise DataError(
            f"Expected one row and some for a baseline, but got {len(ends):,} and {len(starts):,}."
        )
    line = np.stack([starts.mean(0), ends[0]])
    start, end = rotate(encoding, line)
    name, pick, offset = _output(model, output, run(end[None].astype(run.dtype), "estimates")[0])
    spec = numbers.function(model.spec)
    if spec.dtype == "bfloat16":  # whose rounding would make the logit a staircase
        spec = spec.model_copy(update={"dtype": "float32"})
    shares = model.member_weights and np.array(model.member_weights, run.dtype)

    def along(times: np.ndarray) -> np.ndarray:
        x = (start + times[:, None] * (end - start)).astype(run.dtype)
        return np.column_stack(_slopes()(spec, model.params, shares, x, pick.astype(run.dtype)))

    first, last, gradient = _integrate(along, end - start)
    gradient = gradient if encoding.basis is None else encoding.basis @ gradient
    totals = dict.fromkeys(encoding.columns, 0.0)
    for sources, part in zip(plain.sources, (gradient * (line[1] - line[0])).tolist(), strict=True):
        for column in sources:  # a feature's part is shared equally
            totals[column] += part / len(sources)
    ranked = dict(sorted(totals.items(), key=lambda item: -abs(item[1])))
    return Attribution(name, first + offset, last + offset, ranked)


def _output(
    model: Model, output: Label | None, estimate: np.ndarray
) -> tuple[Label, np.ndarray, float]:
    """The output's name, and the weights and offset that give its logit from the estimates."""
    targets, units = model.encoding.targets, np.eye(len(estimate))
    if targets.classes is None:
        names = targets.names or tuple(f"y{i + 1}" for i in range(len(units)))
        if output is not None and output not in names:
            raise SpecError(f"There is no target {output!r}. {suggest(str(output), names)}")
        i = 0 if output is None else names.index(output)
        return names[i], units[i] * targets.scale[i], float(targets.center[i])
    two = targets.task == "classification" and len(targets.classes) == 2
    output = model.spec.positive_class if output is None else output
    default = 1 if two else int(estimate.argmax())
    i = default if output is None else class_number(targets, str(output))
    if two:  # the log odds, from one sigmoid or from a softmax of two
        odds = units[0] if len(units) == 1 else units[1] - units[0]
        return targets.classes[i], odds if i else -odds, 0.0
    # An ensemble gives log probabilities, which go flat as it grows sure. Their contrast does not.
    centred = model.members and targets.task == "classification"
    return targets.classes[i], units[i] - (1 / len(units) if centred else 0), 0.0


def _integrate(
    along: Callable[[np.ndarray], np.ndarray], step: np.ndarray
) -> tuple[float, float, np.ndarray]:
    """The values at both ends, and the mean gradient between them.

    `along` gives (times, 1 + inputs): a value and its gradient. Even spacing would step over a
    sharp bend, so the stretches whose trapezoids miss their true change most are cut finer.
    """
    times = np.linspace(0, 1, POINTS)
    found = along(times).astype(float)
    for _ in range(ROUNDS):
        values, widths = found[:, 0], np.diff(times)
        areas = widths[:, None] * (found[1:, 1:] + found[:-1, 1:]) / 2
        misses, changes = np.diff(values) - areas @ step, np.diff(values)
        adds_up = abs(misses.sum()) <= TOLERANCE * abs(changes.sum())
        if adds_up and np.abs(misses).sum() <= 10 * TOLERANCE * np.abs(changes).sum():
            break
        worst = np.argsort(-np.abs(misses))[: POINTS // PIECES, None]
        new = (times[worst] + widths[worst] * np.arange(1, PIECES + 1) / (PIECES + 1)).ravel()
        order = np.argsort(times := np.concatenate([times, new]))
        times, found = times[order], np.concatenate([found, along(new)])[order]
    return float(values[0]), float(values[-1]), areas.sum(0)


@cache
def _slopes() -> Callable[..., Any]:
    def slopes(spec: Spec, params: Params, shares: Array | None, x: Array, pick: Array) -> Any:
        def logit(x: Array) -> tuple[Array, Array]:
            values = (joint_estimates(spec, params, shares, x) * pick[None]).sum(1)
            return values.sum(), values

        return jax.grad(logit, has_aux=True)(x)[::-1]

    return jax.jit(slopes, compiler_options=options(jax.default_backend(), "once"))
