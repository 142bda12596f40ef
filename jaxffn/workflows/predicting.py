"""A model's answers for rows in the user's own terms."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple, overload
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxffn.batch import dense
from jaxffn.data.encoding import SetAside, all_finite, note_set_aside
from jaxffn.data.roles import inputs_request, matched, read_examples, read_inputs
from jaxffn.errors import DataError, SpecError, log
from jaxffn.network.params import Params
from jaxffn.tables.request import VERBATIM
from jaxffn.tables.sources import Rows, Source, scan_table
from jaxffn.tables.table import Column, Table
from jaxffn.training.predictor import Predictor, Result
from jaxffn.workflows.model import Model, check_model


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


def _encoded(model: Model, rows: Rows, dtype: np.dtype[Any]) -> tuple[np.ndarray, Any]:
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
    table = read_inputs(model.spec, encoding, rows)
    numbers, codes = encoding.empty(len(table), dtype)
    note_set_aside(encoding.write(table, numbers, codes))
    return numbers, codes


def results(model: Model, rows: Rows, result: Result, devices: int | None = None) -> np.ndarray:
    run = predictor(model)
    numbers, codes = _encoded(model, rows, run.dtype)
    return run(numbers, result, codes, devices)


def predict(model: Model, rows: Rows, *, devices: int | None = None) -> np.ndarray:
    """Labels as you wrote them (rows,), 0 and 1 (rows, labels), or amounts in the target's units.

    Args:
        rows: A file, a frame, a mapping of columns, one row, or an array (rows, columns).
        devices: How many devices to deal the rows out to.
    """
    decision = results(model, rows, "decision", devices)
    return model.encoding.targets.decode(decision)


def predict_proba(model: Model, rows: Rows, *, devices: int | None = None) -> np.ndarray:
    """Probabilities (rows, classes), in the order of `model.classes`. Arguments are `predict`'s."""
    check_model(model)
    if model.classes is None:
        raise SpecError("A regression has no probabilities. Use ffn.predict.")
    return np.require(results(model, rows, "answer", devices), requirements="W")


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
        return dense(np, *_encoded(model, rows, dtype), model.encoding.categories)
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


def prediction_chunks(
    model: Model, source: Any, id_column: str | None, devices: int | None
) -> Iterator[dict[str, Column]]:
    """For each row of a table of any size: the id, `prediction`, and each class's probability."""
    encoding, run = model.encoding, predictor(model)
    request = replace(inputs_request(model.spec, encoding, source), verbatim=id_column)
    set_aside: SetAside = Counter()
    empty = 0
    for chunk in scan_table(source, request):
        ids = {id_column: chunk.columns[VERBATIM]} if id_column else {}
        chunk = matched(encoding, chunk)
        numbers, codes = encoding.empty(len(chunk), run.dtype)
        set_aside += encoding.write(chunk, numbers, codes)
        empty += _count_empty(chunk, model)
        columns = _answer_columns(model, run(numbers, "answer", codes, devices))
        if id_column in columns:
            raise DataError(f"--id {id_column}: the output has a column of that name. Rename it.")
        yield ids | columns
    note_set_aside(set_aside)
    if empty:
        log.warning(
            "%s row(s) hold no value that the model reads. They are answered too.", f"{empty:,}"
        )


def _count_empty(table: Table, model: Model) -> int:
    return int(np.all([table.columns[name].missing for name in model.encoding.columns], 0).sum())


def _answer_columns(model: Model, answer: np.ndarray) -> dict[str, Column]:
    targets, classes = model.encoding.targets, model.classes or ()
    if targets.task == "classification":
        columns = {"prediction": Column("category", answer.argmax(1), classes)}
    else:
        values = targets.decode(answer > 0.5 if classes else answer)
        names = classes or targets.names or range(1, targets.units + 1)
        suffixes = [f"_{name}" for name in names] if targets.units > 1 else [""]
        each = zip(suffixes, values.reshape(len(answer), targets.units).T, strict=True)
        columns = {f"prediction{suffix}": Column("number", one) for suffix, one in each}
    for label, probabilities in zip(classes, answer.T, strict=False):
        columns[f"probability_{label}"] = Column("number", probabilities)
    return columns
