"""Which columns of a table are targets, weights, groups and times, and which a model's inputs."""

import hashlib
import json
import os
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from jaxffn import files
from jaxffn.data.encoding import Encoding
from jaxffn.data.targets import check_amounts, describe_targets, targets_of
from jaxffn.errors import DataError, log
from jaxffn.spec.data import BUILT_IN, Data, FileFormat, Kind
from jaxffn.spec.schema import Spec, Task
from jaxffn.tables.cells import without_codes
from jaxffn.tables.datasets import default_target
from jaxffn.tables.request import VERBATIM, Request, fold
from jaxffn.tables.sources import Source, read_table
from jaxffn.tables.table import Column, Table, by_value, numbered
from jaxffn.text import listed, suggest

ANY_ROW = ""
"""In a count of the rows that lack each target, the key for those that lack any."""


def own_source(spec: Spec, source: Source) -> Source:
    """The source that was given, or else the spec's own."""
    if source.x is not None:
        return source
    if not (spec.data and spec.data.source):
        raise DataError("There are no rows. Set `data.source`, or pass a table (--data FILE).")
    return source._replace(x=spec.data.source)


def target_names(spec: Spec, source: Source, encoding: Encoding | None) -> tuple[str, ...]:
    if spec.data and spec.data.target:
        return spec.data.target
    if encoding and encoding.targets.names:
        return encoding.targets.names
    for name in (spec.data and spec.data.source, source.x):
        if isinstance(name, str) and name in BUILT_IN:
            return (default_target(name),)
    return ()


def inputs_request(spec: Spec, encoding: Encoding, x: Any) -> Request:
    """For the rows that a model is to answer."""
    format: FileFormat = spec.data or FileFormat()
    if spec.data and spec.data.skip_footer and isinstance(x, str | os.PathLike):
        is_own = spec.data.source in (files.public(x), os.path.abspath(x))
        if not is_own:  # the training file's footer says nothing of another file's end
            format = format.model_copy(update={"skip_footer": 0})
    by_name = encoding.array_width is None
    return Request(
        format,
        names=tuple(encoding.columns) if by_name else (),
        kinds=encoding.columns if by_name else {},
        only=by_name,
        purpose="model" if spec.data else "numbers",
        width=len(encoding.columns),
        every_row=True,
    )


def examples_request(spec: Spec, source: Source, encoding: Encoding | None) -> Request:
    """For rows with their targets: to fit an encoding on, or for one that is fitted."""
    data = spec.data or Data()
    targets = target_names(spec, source, encoding) if source.y is None else ()
    task: Task | None
    if encoding:
        request = inputs_request(spec, encoding, source.x)
        request = replace(request, optional=tuple(data.roles), every_row=False)
        task, has_text = encoding.targets.task, encoding.targets.labels.dtype == object
    else:
        request, task, has_text = _training_request(spec, data, targets), spec.implied_task, False
    kinds: dict[str, Kind] = dict(request.kinds)
    if data.group:
        kinds[data.group] = "category"
    if data.weight:
        kinds[data.weight] = "number"
    if task == "regression":
        kinds |= dict.fromkeys(targets, "number")
    classes = targets[0] if task == "classification" and len(targets) == 1 else None
    if classes and has_text:
        kinds[classes] = "category"
    names = tuple(dict.fromkeys((*request.names, *targets)))
    return replace(request, names=names, kinds=kinds, classes=classes)


def _training_request(spec: Spec, data: Data, targets: tuple[str, ...]) -> Request:
    unused = set(data.exclude).difference(data.feature_columns)
    kinds = {name: kind for name, kind in data.columns.items() if name not in unused}
    wanted = [*kinds, *data.feature_columns, *data.roles]
    only = data.other_columns == "ignore"
    # Excluded columns must exist, or a misspelt exclusion would let the column in.
    ignore = () if only else tuple(sorted(unused.difference(wanted, targets)))
    purpose: Any = "training" if spec.data else "numbers"
    return Request(data, (*wanted, *ignore), (), only, ignore, kinds, purpose=purpose)


def read_inputs(spec: Spec, encoding: Encoding, x: Any) -> Table:
    """Rows for a model to answer, under its names for their columns."""
    return matched(encoding, read_table(Source(x), inputs_request(spec, encoding, x)))


def read_examples(spec: Spec, source: Source, encoding: Encoding | None = None) -> Table:
    """Rows with their targets, in memory: the spec's own, a table that holds them, or x and y."""
    source = own_source(spec, source)
    table = read_table(source, examples_request(spec, source, encoding))
    return as_examples(spec, table, target_names(spec, source, encoding), encoding)


def as_examples(
    spec: Spec, table: Table, targets: tuple[str, ...], encoding: Encoding | None
) -> Table:
    """`with_roles` of a whole table, which must be of some use."""
    if not len(table):
        raise DataError("There are no rows to learn from or to score.")
    table, skipped = with_roles(spec, table, targets, encoding)
    if not len(table):
        raise DataError(f"The {describe_targets(table)} is missing in every row.")
    if table.weights is not None and not table.weights.any():
        raise DataError("Every sample weight is zero. At least one must be above zero.")
    if spec.data and spec.data.weight and table.weights is None:
        log.info("These rows have no column %r, so they all count equally.", spec.data.weight)
    note_skipped(skipped)
    return table


def with_roles(
    spec: Spec, table: Table, names: tuple[str, ...], encoding: Encoding | None
) -> tuple[Table, Counter[str]]:
    """The rows that have their targets, with those and the weights set apart from the columns.

    Also how many rows lacked each target.
    """
    data = spec.data or Data()
    table = _with_targets(data, _named(data, table, encoding), names)
    targets = targets_of(table)
    gaps = {name: column.missing for name, column in targets.columns.items()}
    missing = np.any(list(gaps.values()), axis=0)
    skipped: Counter[str] = Counter()
    if missing.any():
        named = {name: int(gap.sum()) for name, gap in gaps.items() if name not in targets.unnamed}
        skipped.update({ANY_ROW: int(missing.sum()), **named})
        table = table.take(np.flatnonzero(~missing))
    check_amounts(spec, table)
    # Rows that are only scored need no weights.
    may_lack = encoding is not None and data.weight not in table.columns
    table = _with_weights(table, None if may_lack else data.weight)
    apart = {_find(table, name) for name in (*names, data.weight) if name}
    read = encoding.columns if encoding else ()  # as an autoencoder reads its targets
    inputs = [name for name in table.columns if name not in apart or name in read]
    if not inputs:
        raise DataError(f"{table.name} has no column to use as an input, besides the target.")
    if len(inputs) < len(table.columns):
        table = table.select({name: name for name in inputs})
    return matched(encoding, table) if encoding else table, skipped


def _find(table: Table, name: str) -> str | None:
    """The column of this name or, failing that, of this name in another letter case."""
    if name in table.columns:
        return name
    return next((other for other in table.columns if fold(other) == fold(name)), None)


def _named(data: Data, table: Table, encoding: Encoding | None) -> Table:
    """An array takes the model's names, or those that the spec pins, if they are as many."""
    names = tuple(encoding.columns if encoding else data.columns)
    if table.matrix is None or len(names) != len(table.columns):
        return table
    own = set(names) <= set(table.columns)
    if own and (encoding is None or (encoding.array_width == len(names) and not encoding.identity)):
        return table
    return table.select(dict(zip(names, table.columns, strict=True)))


def _with_targets(data: Data, table: Table, names: tuple[str, ...]) -> Table:
    given = table.targets
    if given is not None:
        if len(names) == len(given.columns) and set(names) != set(given.columns) - given.unnamed:
            given = given.select(dict(zip(names, given.columns, strict=True)))
            given = replace(given, unnamed=frozenset())
        if data.missing:
            marked = {name: without_codes(column, data) for name, column in given.columns.items()}
            given = replace(given, columns=marked)
        return replace(table, targets=given)
    if not names:
        raise DataError(
            "No target is named. Set `data.target` (--target COLUMN), or pass the targets as y."
        )
    if table.matrix is not None and not set(names) <= set(table.columns):
        raise DataError("x is an array, so pass the targets too, as y.")
    columns = {name: _as_declared(table.column(name)) for name in names}
    for name, column in columns.items():
        if column.kind == "date":
            raise DataError(f"The target {name!r} holds dates. Predict a number of days instead.")
    return replace(table, targets=Table(table.name, columns, table.positions), flat=len(names) == 1)


def _as_declared(column: Column) -> Column:
    """Categories that are all whole numbers or booleans come back as such."""
    plain = re.compile(r"true|false|0|-?[1-9][0-9]{0,17}")
    if not all(isinstance(label, str) and plain.fullmatch(label) for label in column.labels):
        return column
    return replace(column, labels=[json.loads(label) for label in column.labels])


def _with_weights(table: Table, name: str | None) -> Table:
    factors = [] if name is None else [table.numbers(name)]
    if table.weights is not None:
        factors.append(np.asarray(table.weights, np.float64))
    for factor in factors:
        wrong = ~((factor >= 0) & (factor < np.inf))
        if wrong.any():
            row = int(wrong.argmax())
            raise DataError(
                f"{table.where(row)}: the weight is {factor[row]:g}. "
                "Every weight must be a finite number, 0 or more."
            )
    return replace(table, weights=np.prod(factors, axis=0)) if factors else table


def note_skipped(skipped: Counter[str]) -> None:
    each = (f"{count:,} lack {name!r}" for name, count in skipped.items() if name and count)
    details = listed(each, 10)
    if skipped[ANY_ROW]:
        total = f"{skipped[ANY_ROW]:,}"
        log.warning("Skipped %s row(s) without a target%s.", total, details and f": {details}")


def matched(encoding: Encoding, table: Table) -> Table:
    """The rows under the model's names: matched by name, or by place if one side has no names."""
    wanted, width = tuple(encoding.columns), encoding.array_width
    if table.matrix is not None:
        table = _named(Data(), table, encoding)
        if set(wanted) <= set(table.columns) and len(table.columns) in (width, len(wanted)):
            return table
        raise DataError(
            f"The model takes {width or len(wanted)} value(s) in each row "
            f"({listed(wanted, 10)}), but the rows have {len(table.columns)}."
        )
    if all(name in table.columns for name in wanted):
        return table
    folded = {fold(name): name for name in table.columns}
    found = {name: folded[fold(name)] for name in wanted if fold(name) in folded}
    absent = [name for name in wanted if name not in found]
    if absent:
        problem = f"{table.name} has no column {absent[0]!r}. {suggest(absent[0], table.columns)}"
        if width is None:
            raise DataError(problem)
        others = (*encoding.targets.names, *table.index, VERBATIM)
        inputs = [name for name in table.columns if name not in others]
        places = dict(
            zip(wanted if len(wanted) == width else numbered(width), inputs, strict=False)
        )
        if len(inputs) != width or any(places.get(new) != old for new, old in found.items()):
            raise DataError(
                f"{problem} The model takes the columns {listed(wanted, 10)}, or any {width} in "
                f"order; these rows have {len(inputs)}."
            )
        found = places
    return table.select(found | {key: key for key in table.columns if key == VERBATIM})


def groups_of(spec: Spec, table: Table) -> np.ndarray | None:
    """A 64-bit hash of each row's group, which is the same in every chunk and every run."""
    if not (spec.data and spec.data.group):
        return None
    column = table.column(spec.data.group).as_category()
    texts = [*map(by_value, column.labels), ""]  # Rows without a group stay together too.
    digests = b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(digests, "<i8")[column.values]


def times_of(spec: Spec, table: Table) -> np.ndarray | None:
    if not (spec.data and spec.data.time):
        return None
    name = spec.data.time
    column = table.column(name)
    if column.is_coded:
        raise DataError(
            f"`data.time` needs dates or numbers, but {name!r} holds text. If it holds dates, "
            "say how they are written in `data.date_format`."
        )
    if column.missing.any():
        raise DataError(
            f"{table.where(int(column.missing.argmax()), name)}: the time is missing, so the row "
            "cannot be placed in order. Fill it in, or remove the row."
        )
    return column.values
