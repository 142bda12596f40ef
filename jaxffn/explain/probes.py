"""What every analysis starts from: one network, the user's rows, and the values inside."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxffn.data.examples import load_examples
from jaxffn.data.fitted import Encoding
from jaxffn.data.inputs import as_rows, input_options, match_columns
from jaxffn.data.values import Columns, numeric_array
from jaxffn.errors import DataError, SpecError
from jaxffn.network.forward import trace
from jaxffn.spec import numbers
from jaxffn.spec.data import BUILT_IN
from jaxffn.spec.file_format import FileFormat
from jaxffn.spec.loader import override
from jaxffn.training.compiler import options
from jaxffn.workflows.model import Model
from jaxffn.workflows.prediction import encode, predictor, reading_spec

CHUNK = 512


def member(model: Model, index: int) -> Model:
    """One network of an ensemble, as an ordinary model. A single network is its own member 0."""
    predictor(model)
    if not 0 <= index < (count := model.members or 1):
        raise SpecError(f"There is no member {index}. The model has {count}, numbered from 0.")
    if not model.members:
        return model
    own = [i for i, number in enumerate(model.history.get("member", ())) if number == index]
    history = {name: [values[i] for i in own] for name, values in model.history.items() if own}
    history.pop("member", None)
    return Model(
        override(model.spec, {"train.ensemble": None}),
        jax.device_put(jax.tree.map(lambda stacked: np.asarray(stacked)[index], model.params)),
        model.encoding,
        history,
        snapshots=None if index else model.snapshots,
    )


def own_rows(model: Model, rows: Any) -> Any:
    """Rows as `predict` takes them, from None (the spec's own) or a built-in data set's name."""
    predictor(model)
    if rows is None and model.spec.data:
        rows = model.spec.data.source
    if rows is None or (isinstance(rows, str) and rows in BUILT_IN):
        return load_examples(model.spec, rows, encoding=model.encoding).inputs
    return rows


def encoded(model: Model, rows: Any) -> np.ndarray:
    if not len(x := encode(model, own_rows(model, rows))):
        raise DataError("There are no rows to look at.")
    return x


def columns_of_rows(model: Model, rows: Any) -> Columns:
    """The rows under the model's column names, not yet encoded."""
    rows, encoding = own_rows(model, rows), model.encoding
    if (array := numeric_array(rows)) is not None:
        return match_columns(encoding, as_rows(array, len(encoding.columns) == 1))
    from jaxffn.data.tables import read_table

    format = reading_spec(model, rows).data or FileFormat()
    return match_columns(encoding, read_table(rows, format, **input_options(encoding)))


def unrotated(encoding: Encoding) -> Encoding:
    """The encoding before its principal components, where each output has its own columns."""
    return replace(encoding, mean=None, basis=None)


def rotate(encoding: Encoding, x: np.ndarray) -> np.ndarray:
    """From the outputs of `unrotated(encoding)` to those of `encoding`."""
    return x if encoding.basis is None else (x - encoding.mean) @ encoding.basis


def traces(model: Model, x: np.ndarray) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """One network's sums and activations for each layer, `CHUNK` rows at a time."""
    spec = numbers.function(model.spec)
    for start in range(0, len(x), CHUNK):
        part = x[start : start + CHUNK]
        layers = _trace()(spec, model.params, np.pad(part, [(0, CHUNK - len(part)), (0, 0)]))
        yield [(np.asarray(z)[: len(part)], np.asarray(a)[: len(part)]) for z, a in layers]


@cache
def _trace() -> Callable[..., Any]:
    return jax.jit(trace, compiler_options=options(jax.default_backend(), "once"))
