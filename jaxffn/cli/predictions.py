"""The table that `predict` writes: the answers, and any intervals and reasons."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxffn.data.drift import Drift
from jaxffn.data.roles import inputs_request, matched
from jaxffn.errors import DataError, SpecError, log
from jaxffn.explain.attribution import attributions
from jaxffn.network.heads import Multilabel
from jaxffn.tables.request import VERBATIM
from jaxffn.tables.sources import scan_table
from jaxffn.tables.table import Column, Table
from jaxffn.workflows.model import Model
from jaxffn.workflows.predicting import bounds, check_intervals, predictor


class Options(NamedTuple):
    id: str | None
    interval: float | None
    explain: int | None
    strict: bool
    devices: int | None


def prediction_chunks(model: Model, source: Any, options: Options) -> Iterator[dict[str, Column]]:
    """The columns, for each chunk of a table of any size."""
    encoding, run, drift, empty = model.encoding, predictor(model), Drift(model.encoding), 0
    if options.interval is not None:
        check_intervals(model, options.interval)
    if options.explain is not None and options.explain < 1:
        raise SpecError("--explain takes the number of reasons to give for each row, such as 3.")
    request = replace(inputs_request(model.spec, encoding, source), verbatim=options.id)
    for chunk in scan_table(source, request):
        ids = {options.id: chunk.columns[VERBATIM]} if options.id else {}
        chunk = matched(encoding, chunk)
        numbers, codes = drift.encode(chunk, run.dtype)
        empty += int(np.all([chunk.columns[name].missing for name in encoding.columns], 0).sum())
        found = run(numbers, "answer" if model.classes else "estimate", codes, options.devices)
        columns = answer_columns(model, found if model.classes else model.answer(found))
        if options.interval is not None:
            low, high = bounds(model, numbers, codes, found, options.interval)
            columns |= _numbers(model, "low", low) | _numbers(model, "high", high)
        if options.explain:
            columns |= _reasons(model, chunk, options.explain)
        if options.id in columns:
            raise DataError(f"--id {options.id}: the output has a column of that name. Rename it.")
        yield ids | columns
    drift.report(options.strict)
    if empty:
        log.warning(
            "%s row(s) hold no value that the model reads. They are answered too.", f"{empty:,}"
        )


def answer_columns(model: Model, answer: np.ndarray) -> dict[str, Column]:
    """`prediction`, and each class's probability, from what a call gives. NaN stays blank."""
    head, classes = model.head, model.classes or ()
    answer = answer.reshape(len(answer), head.width)
    if not isinstance(head, Multilabel):
        return _numbers(model, "prediction", answer)
    blank, is_one_class = np.isnan(answer[:, 0]), model.spec.task == "classification"
    if model.threshold is not None:
        decision = head.thresholded(answer, model.terms)
    else:
        decision = answer.argmax(1) if is_one_class else (answer > 0.5).astype(int)
    if is_one_class:
        columns = {"prediction": Column("category", decision, classes)}
    else:
        columns = _numbers(model, "prediction", decision)
    columns = {name: column.without(blank) for name, column in columns.items()}
    for label, probabilities in zip(classes, answer.T, strict=True):
        columns[f"probability_{label}"] = Column("number", probabilities)
    return columns


def _numbers(model: Model, heading: str, values: np.ndarray) -> dict[str, Column]:
    """A column for each target or label."""
    names, width = model.classes or model.encoding.targets.names, values.shape[1]
    suffixes = names if len(names) == width else range(1, width + 1)
    headings = [f"{heading}_{suffix}" for suffix in suffixes] if width > 1 else [heading]
    return {name: Column("number", own) for name, own in zip(headings, values.T, strict=True)}


def _reasons(model: Model, table: Table, count: int) -> dict[str, Column]:
    """The columns that moved each row's answer most, and how far."""
    contributions, names = attributions(model, table).contributions, list(model.encoding.columns)
    order, columns = np.argsort(-np.abs(contributions), axis=1, kind="stable"), {}
    for rank, places in enumerate(order.T[:count], 1):
        amounts = contributions[np.arange(len(table)), places].astype(np.float32)
        columns[f"reason_{rank}"] = Column("category", places, names)
        columns[f"contribution_{rank}"] = Column("number", amounts)
    return columns
