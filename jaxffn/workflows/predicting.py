"""A model's answers for rows in the user's own terms."""

from collections import Counter
from numbers import Real
from statistics import NormalDist
from typing import Any, Literal, NamedTuple, overload
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxffn.batch import dense
from jaxffn.data.drift import Drift
from jaxffn.data.encoding import all_finite, note_set_aside
from jaxffn.data.roles import read_examples, read_inputs
from jaxffn.data.rows import ordinary_row
from jaxffn.errors import SpecError, log
from jaxffn.network.heads import Multilabel, Normal
from jaxffn.network.params import Params
from jaxffn.tables.sources import Rows, Source
from jaxffn.training.predictor import Predictor, Result
from jaxffn.workflows.model import Model, check_model, member


class _Cached(NamedTuple):
    params: Params
    """The model's arrays in containers of their own, which no edit reaches."""
    predictor: Predictor


_PREDICTORS: WeakKeyDictionary[Model, _Cached] = WeakKeyDictionary()


def predictor(model: Model) -> Predictor:
    """It is kept for as long as the model's params are the very same JAX arrays."""
    check_model(model)
    cached = _PREDICTORS.get(model)
    try:
        if cached and cached.params == model.params:  # containers compare by identity first
            return cached.predictor
    except (TypeError, ValueError):  # an array was replaced
        pass
    made = Predictor(model.spec, model.params, model.member_weights, model.encoding.categories)
    leaves = jax.tree.leaves(model.params)
    if all(isinstance(leaf, jax.Array) for leaf in leaves):  # NumPy's could be edited in place
        _PREDICTORS[model] = _Cached(jax.tree.map(lambda leaf: leaf, model.params), made)
    return made


def encoded(model: Model, rows: Rows, dtype: np.dtype[Any]) -> tuple[np.ndarray, Any]:
    """A Batch's numbers and codes. A matrix for a model that takes it as it is goes unread."""
    encoding = model.encoding
    is_matrix = type(rows) is np.ndarray and rows.shape[1:] == (len(encoding.numbers),)
    if is_matrix and encoding.identity and model.spec.data is None:
        x: Any = rows
        if x.dtype != dtype and x.dtype.kind in "biuf":
            with np.errstate(over="ignore"):
                x = x.astype(dtype)
        if x.dtype == dtype and all_finite(x):
            return x, None
    if type(rows) is dict and model.spec.data:
        found = ordinary_row(encoding, model.spec.data, rows)
        if found:
            return found[0].astype(dtype), found[1]
    table = read_inputs(model.spec, encoding, rows)
    drift = Drift(encoding)
    numbers, codes = drift.encode(table, dtype)
    drift.report()
    return numbers, codes


def results(model: Model, rows: Rows, result: Result, devices: int | None = None) -> np.ndarray:
    run = predictor(model)
    numbers, codes = encoded(model, rows, run.dtype)
    return run(numbers, result, codes, devices)


def predict(
    model: Model, rows: Rows, *, members: bool = False, devices: int | None = None
) -> np.ndarray:
    """Labels as you wrote them (rows,), 0 and 1 (rows, labels), or amounts in the target's units.

    Args:
        rows: A file, a frame, a mapping of columns, one row, or an array (rows, columns).
        members: Give each member's own, on a leading axis. One network is one member.
        devices: How many devices to deal the rows out to.
    """
    run = predictor(model)
    numbers, codes = encoded(model, rows, run.dtype)
    if not members:
        return decided(model, run, numbers, codes, devices)
    each = (decided(one, predictor(one), numbers, codes, devices) for one in _members(model))
    return np.stack(list(each))


def decided(
    model: Model, run: Predictor, numbers: np.ndarray, codes: Any, devices: int | None = None
) -> np.ndarray:
    """`predict`, of encoded rows."""
    head, terms = model.head, model.terms
    if not isinstance(head, Multilabel):
        decision = head.restored(run(numbers, "estimate", codes, devices), terms)
    elif terms.threshold is None:
        decision = run(numbers, "decision", codes, devices)
    else:  # from the very probabilities that the user can see
        decision = head.thresholded(run(numbers, "answer", codes, devices), terms)
    return model.encoding.targets.decode(decision)


def _members(model: Model) -> list[Model]:
    return [member(model, i) for i in range(model.members or 1)]


def predict_proba(
    model: Model, rows: Rows, *, members: bool = False, devices: int | None = None
) -> np.ndarray:
    """Probabilities (rows, classes), in the order of `model.classes`. Arguments are `predict`'s."""
    check_model(model)
    if model.classes is None:
        raise SpecError("A regression has no probabilities. Use ffn.predict.")
    if not members:
        return np.require(results(model, rows, "answer", devices), requirements="W")
    numbers, codes = encoded(model, rows, predictor(model).dtype)
    return np.stack([predictor(one)(numbers, "answer", codes, devices) for one in _members(model)])


def predict_interval(
    model: Model, rows: Rows, coverage: float = 0.9, *, devices: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The low and the high ends of intervals for the target, each in the shape of `predict`'s.

    They are calibrated on the rows that training held out, and are wider where those were noisier.

    Args:
        rows, devices: As for `predict`.
        coverage: The share of new rows whose target should lie within its interval.
    """
    run = predictor(model)
    check_intervals(model, coverage)
    numbers, codes = encoded(model, rows, run.dtype)
    low, high = bounds(model, numbers, codes, run(numbers, "estimate", codes, devices), coverage)
    return model.encoding.targets.decode(low), model.encoding.targets.decode(high)


def check_intervals(model: Model, coverage: float) -> None:
    if model.classes:
        raise SpecError("Intervals are for amounts. For classes, use the probabilities.")
    if not (isinstance(coverage, Real) and 0 < coverage < 1):
        raise SpecError(f"The coverage is a share between 0 and 1, such as 0.9, not {coverage!r}.")
    if model.intervals is None and not isinstance(model.head, Normal):
        raise SpecError(
            "This model has no intervals. Training calibrates them on its validation rows, under "
            "a built-in loss, and they hold for those weights alone. Train it again so."
        )


def bounds(
    model: Model, numbers: np.ndarray, codes: Any, estimate: np.ndarray, coverage: float
) -> tuple[np.ndarray, np.ndarray]:
    """`predict_interval` as (rows, targets), of encoded rows and their estimates."""
    head, encoding, estimate = model.head, model.encoding, estimate.astype(float)
    answer = head.answer(estimate)
    reach, width = np.empty_like(answer), encoding.width - len(model.spec.code_sizes)
    for rows in encoding.blocks(len(answer)):
        if model.intervals:
            own = None if codes is None else codes[rows]
            x = dense(np, numbers[rows], own, encoding.categories)
            reach[rows] = model.intervals.reach(head, x[:, :width], estimate[rows], coverage)
        elif isinstance(head, Normal):
            reach[rows] = NormalDist().inv_cdf((1 + coverage) / 2) * head.deviation(estimate[rows])
    low, high = model.terms.restored(answer - reach), model.terms.restored(answer + reach)
    return np.maximum(low, 0) if model.spec.is_positive else low, high


@overload
def encode(model: Model, rows: Rows, *, targets: Literal[False] = False) -> np.ndarray: ...
@overload
def encode(
    model: Model, rows: Rows, *, targets: Literal[True]
) -> tuple[np.ndarray, np.ndarray]: ...
def encode(model: Model, rows: Rows, *, targets: bool = False) -> Any:
    """The numbers that the network sees, (rows, inputs).

    Args:
        rows: As for `predict`.
        targets: Give `(x, y)` as `ffn.train_step` takes them: `y` holds class numbers (rows,),
            or scaled amounts (rows, targets). `rows` is then a table with the target, or `(x, y)`.
    """
    dtype = predictor(model).dtype
    if not targets:
        return dense(np, *encoded(model, rows, dtype), model.encoding.categories)
    table = read_examples(model.spec, Source.of(rows), model.encoding)
    y = model.encoding.targets.encode(table)
    return encode(model, table), y.astype(dtype) if y.dtype.kind == "f" else y


def arrays(model: Model, rows: Rows) -> dict[str, np.ndarray]:
    """Rows as `model(x)` takes them: an array (rows,) for each column.

    Numbers keep their own units, booleans are 0 and 1, and dates are days since 1970; NaN is
    missing. A category is its code, from `model.encoding.category_columns`, or -1 for none.

    Args:
        rows: As for `predict`.
    """
    check_model(model)
    encoding, dtype = model.encoding, jax.dtypes.canonicalize_dtype(float)
    table, set_aside = read_inputs(model.spec, encoding, rows), Counter[tuple[str, str]]()
    texts = encoding.category_columns
    found = {
        column.source: column.codes(table.column(column.source), set_aside) for column in texts
    }
    note_set_aside(set_aside)
    with np.errstate(over="ignore"):
        found |= {n: table.numbers(n).astype(dtype) for n in encoding.columns if n not in found}
    for place, number in enumerate(encoding.numbers):
        if number.part == "feature":
            continue
        origin = encoding.origin[place]
        rounded = found[number.source].astype(float) - origin
        lost = np.abs(rounded - table.numbers(number.source, origin=origin))
        unit = number.period / (2 * np.pi) if number.is_cycle else encoding.scale[place]
        if any(column.place == place for column in encoding.coded):
            unit = 1
        if (lost > 1e-3 * unit).any() and not encoding.identity:
            log.warning(
                f"In {dtype}, the values of {number.source!r} lose differences that the model "
                "uses. ffn.predict keeps them, and so does JAX's 64-bit mode for most."
            )
    return {name: found[name] for name in encoding.columns}
