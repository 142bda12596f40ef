"""The task, and the way from the user's targets to the network's outputs and back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jaxffn.batch import Values
from jaxffn.data.statistics import Moments, TrainingRows, tamed
from jaxffn.errors import DataError, SpecError, log
from jaxffn.spec.data import BUILT_IN
from jaxffn.spec.losses import Absolute, Gamma, Gaussian, Huber, Poisson, Quantile
from jaxffn.spec.schema import Spec, Task
from jaxffn.tables.cells import FEW
from jaxffn.tables.datasets import default_target, default_task
from jaxffn.tables.numerals import MARKS, amount
from jaxffn.tables.request import SHARE_ROWS, setting
from jaxffn.tables.table import ALL, Column, Label, Selection, Table, Vocabulary, canonical
from jaxffn.text import listed, suggest

MAX_AMBIGUOUS = 50
_AS_BOOLEANS = {"true": "1", "false": "0", "1": "true", "0": "false"}


@dataclass(frozen=True, eq=False, repr=False)
class Targets:
    """What the outputs mean. For regression, a target is `output * scale + center`."""

    task: Task
    names: tuple[str, ...] = ()
    classes: tuple[Label, ...] | None = None
    center: np.ndarray = field(default_factory=lambda: np.zeros(0))
    scale: np.ndarray = field(default_factory=lambda: np.ones(0))
    flat: bool = True
    """Whether y had one dimension."""
    smearing: np.ndarray | None = None
    """If that gives a target's logarithm: the target's mean over the exponential of it."""
    threshold: float | None = None
    """The one that maximised the score which the spec's `threshold` names."""

    def __repr__(self) -> str:
        return f"Targets({self.task!r}, names={self.names}, classes={self.classes})"

    @property
    def units(self) -> int:
        if self.classes is None:
            return len(self.center)
        return 1 if self.is_two_classes else len(self.classes)

    @property
    def is_scaled(self) -> bool:
        return bool(self.center.any() or (self.scale != 1).any() or self.smearing is not None)

    @property
    def is_two_classes(self) -> bool:
        return self.task == "classification" and len(self.classes or ()) == 2

    @cached_property
    def labels(self) -> np.ndarray:
        """The classes as an array. Text is kept as objects, whose size is not the longest's."""
        kinds = {type(label) for label in self.classes or ()}
        return np.array(self.classes or (), object if str in kinds or len(kinds) > 1 else None)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.classes or ())

    def find(self, label: Label) -> int:
        """A class's number, or -1. Of two classes, true is 1 and false is 0."""
        number = self._vocabulary.find(label)
        if number < 0 and self.is_two_classes and canonical(label) in _AS_BOOLEANS:
            return self._vocabulary.find(_AS_BOOLEANS[canonical(label)])
        return number

    def class_number(self, label: Label) -> int:
        """The number of a class that a spec names."""
        number = self.find(label)
        if number < 0:
            hint = suggest(label, map(str, self.classes or ()))
            raise SpecError(f"There is no class {label!r}. {hint}")
        return number

    def encode(self, table: Table) -> np.ndarray:
        """Class numbers (rows,) for classification, and otherwise float64 (rows, units)."""
        columns = targets_of(table).columns
        if self.task == "classification" and len(columns) == 1:
            return self._class_numbers(*columns.values())
        values, names = _numbers(table, self.task), _names(table) or self.names
        wanted = len(self.classes or self.center)
        if len(columns) != wanted:
            raise DataError(f"The model has {wanted} target(s), but the rows have {len(columns)}.")
        if self.task == "classification":
            if not _is_one_hot(values):
                raise DataError(
                    f"The {describe_targets(table)} has several columns, so each row needs a "
                    "single 1 among zeros. If a row can have several, set `task: multilabel`."
                )
            labels = names if set(names) == set(self.classes or ()) else self.classes
            return self._class_numbers(Column("category", values.argmax(1), labels or ()))
        if names != self.names and set(names) == set(self.names):
            values = values[:, [names.index(name) for name in self.names]]
        if self.task == "regression":
            return self.scaled(values)
        if not _is_binary(values):
            wrong = values[(values != 0) & (values != 1)][0]
            raise DataError(
                f"A multilabel target holds only 0 and 1, but the {describe_targets(table)} holds "
                f"{wrong:g}. For amounts, set `task: regression`."
            )
        return values

    def scaled(self, amounts: np.ndarray) -> np.ndarray:
        return ((amounts if self.smearing is None else np.log(amounts)) - self.center) / self.scale

    def _class_numbers(self, column: Column) -> np.ndarray:
        column = column.as_category()
        numbers = np.array([self.find(label) for label in column.labels], np.int32)[column.values]
        if (numbers < 0).any():
            unknown = [column.labels[code] for code in np.unique(column.values[numbers < 0])]
            raise DataError(
                f"The model has no class {listed(map(repr, unknown), 5)}, "
                f"found in {(numbers < 0).sum():,} row(s). "
                f"{suggest(unknown[0], map(str, self.classes or ()))}"
            )
        return numbers

    def shaped(self, values: Values, width: int) -> Values:
        """Amounts or labels (rows, width) in the shape that y had."""
        return values[:, 0] if self.flat and width == 1 else values

    def decode(self, decision: np.ndarray) -> np.ndarray:
        """A head's decision as `predict` gives it: labels, 0 and 1, or amounts."""
        if self.task == "classification":
            return self.labels.take(decision)
        decision = self.shaped(decision, decision.shape[1])
        return decision.astype(np.int64) if self.task == "multilabel" else decision


def targets_of(table: Table) -> Table:
    assert table.targets is not None, "the table has not been given its roles"
    return table.targets


def describe_targets(table: Table) -> str:
    return f"target {listed(map(repr, _names(table)), 5)}".strip()


def _names(table: Table) -> tuple[str, ...]:
    targets = targets_of(table)
    return () if targets.unnamed else targets.names


def _numbers(table: Table, task: Task, rows: Selection = ALL) -> np.ndarray:
    targets = targets_of(table)
    if targets.matrix is not None:
        return targets.matrix[rows].astype(np.float64)
    for column in targets.columns.values():
        if column.is_coded:
            example = next((one for one in column.labels if isinstance(one, str)), column.labels[0])
            raise DataError(
                f"The {describe_targets(table)} holds text, such as {str(example)!r}, but {task} "
                "needs numbers."
            )
    return np.column_stack([column.take(rows).floats() for column in targets.columns.values()])


def settle_task(spec: Spec, table: Table) -> Task:
    """The spec decides where it can, by `Spec.implied_task`, and the target where it cannot."""
    task, reason = spec.implied_task, "of the loss" if spec.loss else "of the output activation"
    if task is None:
        task, reason = _inferred_task(table)
    elif task == "classification" and not spec.task:
        task = _task_for_classes(spec, table)
    if task == "classification" and len(targets_of(table).columns) == 1:
        _classes(spec, table)  # Before a split can fail on them with a vaguer message.
    if not spec.task:
        log.info("The task is %s, because %s.", task, reason)
    return task


def _task_for_classes(spec: Spec, table: Table) -> Task:
    """For a spec that implies classes, and may leave the number of its units to the data."""
    if any(column.is_coded for column in targets_of(table).columns.values()):
        return "classification"
    values = _numbers(table, "classification")
    if not spec.loss and (values % 1).any():
        raise _ambiguous(
            f"The output activation is one for classes, but the {describe_targets(table)} holds "
            "fractions",
            "regression",
        )
    if values.shape[1] == 1 or spec.widths[-1]:
        return "classification"
    if spec.output.activation:
        return "classification" if spec.output.activation.name == "softmax" else "multilabel"
    return "classification" if _is_one_hot(values) else "multilabel"


def _inferred_task(table: Table) -> tuple[Task, str]:
    target = f"the {describe_targets(table)}"
    for column in targets_of(table).columns.values():
        if len(column.labels) > FEW and all(map(_has_sign, column.labels)):
            raise DataError(
                f"T{target[1:]} holds amounts as text, such as {column.labels[0]!r}. Pass numbers, "
                "or leave it in the table and name it in `data.target`. If they are classes, set "
                "`task: classification`."
            )
        if column.is_coded:
            return "classification", f"{target} holds text"
    values = _numbers(table, "regression")
    if values.shape[1] > 1:
        if _is_one_hot(values):
            raise _ambiguous(f"T{target[1:]} has a single 1 in each row", "multilabel")
        if _is_binary(values):
            return "multilabel", f"{target} has several columns of 0 and 1"
        return "regression", f"{target} has several columns of amounts"
    if table.name in BUILT_IN and _names(table) == (default_target(table.name),):
        return default_task(table.name), f"the data set is {table.name}"
    if (values != np.rint(values)).any():
        return "regression", f"{target} holds fractions"
    if any(table.formats.get(name, "").strip("0,") for name in _names(table)):
        return "regression", f"{target} holds amounts with a sign or a unit"
    (column,) = targets_of(table).columns.values()
    count = len(np.unique(column.values))
    if count == 1:
        raise DataError(
            f"In every row {target} is {column.values[0]}, so there is nothing to learn."
        )
    if count == 2:
        return "classification", f"{target} has two values"
    if count > MAX_AMBIGUOUS:
        return "regression", f"{target} holds {count:,} different numbers"
    raise _ambiguous(f"T{target[1:]} holds {count} different whole numbers", "regression")


def _has_sign(label: Label) -> bool:
    number = amount(str(label).strip())
    return number is not None and bool(number.sign) and not number.has_unit


def _ambiguous(finding: str, other: Task) -> DataError:
    return DataError(
        f"{finding}, which suits two tasks. Set `task: classification` or `task: {other}` in "
        "the spec, or pass --task."
    )


def _is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _is_one_hot(values: np.ndarray) -> bool:
    return _is_binary(values) and bool((values.sum(axis=1) == 1).all())


def fit_targets(spec: Spec, training: TrainingRows, tames: bool = True) -> Targets:
    """Scales come from the training rows alone, and classes from all of the table.

    If it `tames`, a few wild targets do not set the scale of a loss that is meant to ignore them.
    """
    table, task = training.table, spec.task or "regression"
    names, count = _names(table), len(targets_of(table).columns)
    if task == "multilabel":
        return Targets(task, names, names or tuple(range(count)), flat=table.flat)
    if task == "classification":
        classes = _classes(spec, table) if count == 1 else _sorted(names or range(count))
        return Targets(task, names, classes, flat=table.flat and count == 1)

    is_log = spec.target_scale == "log"

    def measure(chunk: Table, rows: Selection) -> dict[int, Moments]:
        values = _numbers(chunk, task, rows)
        return dict(enumerate(map(Moments.of, np.log(values).T if is_log else values.T)))

    center, scale = np.zeros(count), np.ones(count)
    is_robust = tames and not is_log and isinstance(spec.loss, Absolute | Huber | Quantile)
    for i, moments in training.total(measure).items() if spec.target_scale != "none" else ():
        center[i], scale[i] = moments.center_and_scale("standard")
        usual = moments
        if is_robust:
            usual = Moments.of(tamed(_numbers(table, task, training.chosen)[:, i]))
        if spec.is_positive:
            center[i], scale[i] = 0, abs(moments.mean) or 1
        elif 0 < 3 * usual.spread < moments.spread:
            center[i], scale[i] = usual.mean, usual.spread
    return Targets(task, names, None, center, scale, table.flat, np.ones(count) if is_log else None)


def check_amounts(spec: Spec, table: Table) -> None:
    """Refuse targets that are infinite, or that the loss or a logarithm cannot take."""
    is_log = spec.target_scale == "log" and spec.implied_task in ("regression", None)
    cause = "data.target_scale: log" if is_log else f"loss: {spec.loss_function.name}"
    for name, column in targets_of(table).columns.items():
        if column.is_coded:
            continue
        values, advice = column.values, "Correct or blank it."
        wrong = np.isinf(values)
        if (is_log or isinstance(spec.loss, Gamma)) and not wrong.any():
            wrong = values <= 0
            advice = f"`{cause}` needs amounts above 0. For zeros, use `loss: poisson`."
        elif isinstance(spec.loss, Poisson) and not wrong.any():
            wrong, advice = values < 0, f"`{cause}` needs amounts of 0 or more."
        if wrong.any():
            value, row = values[wrong.argmax()], table.row_numbers[wrong.argmax()] % SHARE_ROWS + 1
            shown = "infinite" if np.isinf(value) else f"{value:g}"
            raise DataError(f"The target {name!r} is {shown} in row {row}. {advice}")


def _classes(spec: Spec, table: Table) -> tuple[Label, ...]:
    (column,) = targets_of(table).columns.values()
    column, target = column.as_category(), describe_targets(table)
    classes = _sorted([column.labels[code] for code in np.flatnonzero(column.counts()).tolist()])
    for name in _names(table) if spec.data else ():
        _check_marks(spec, table, name, column, classes)
    count = max(spec.widths[-1] or 0, 2)
    if all(layer.weights for layer in spec.layers) and set(classes) < set(range(count)):
        return tuple(range(count))  # a network that is written out has its classes already
    if len(classes) < 2:
        raise DataError(f"The {target} has one class only, {classes[0]!r}. Two or more are needed.")
    fractions = any(isinstance(label, float) and label % 1 for label in classes)
    if len(classes) > (MAX_AMBIGUOUS if fractions else 1000) and len(classes) > len(table) / 3:
        raise DataError(
            f"The {target} has {len(classes):,} different values in {len(table):,} rows, which "
            "makes it an identifier or an amount, and not a class. Check `data.target`, or set "
            "`task: regression`."
        )
    return classes


def missing_marks(classes: Sequence[Label]) -> list[Label]:
    """The classes that could as well mean that the label is missing."""
    return [label for label in classes if label in MARKS and not (label == "-" and "+" in classes)]


def _check_marks(
    spec: Spec, table: Table, name: str, column: Column, classes: Sequence[Label]
) -> None:
    if spec.data and spec.data.columns.get(name) == "category":
        return
    for label in missing_marks(classes):
        row = int(np.argmax(column.values == list(column.labels).index(label)))
        as_class = setting(f"columns.{name}", "category")
        raise DataError(
            f"{table.where(row)}: the target {name!r} is {label!r}. If that means a missing label, "
            f"{setting('missing', label)}. If it is a class, {as_class}."
        )


def _sorted(labels: Sequence[Label]) -> tuple[Label, ...]:
    return tuple(sorted(labels, key=lambda label: (isinstance(label, str), label)))


def given_targets(spec: Spec, classes: Sequence[Label] | None) -> Targets:
    """The targets of a network that has seen none. `classes` follow the order of its units."""
    task, units = spec.implied_task or "regression", spec.widths[-1] or 1
    names = spec.data.target if spec.data else ()
    if task == "regression":
        if classes is not None:
            raise SpecError("A regression has no classes.")
        units = units // 2 if isinstance(spec.loss, Gaussian) else units
        return Targets(task, names, None, np.zeros(units), np.ones(units), units == 1)
    count = max(units, 2) if task == "classification" else units
    if classes is None:
        classes = names if task == "multilabel" and len(names) == count else range(count)
    labels = tuple(item.item() if isinstance(item, np.generic) else item for item in classes)
    if not len(labels) == len(set(map(canonical, labels))) == count:
        raise SpecError(f"An output of {units} unit(s) needs {count} different classes: {labels}.")
    if task == "classification" and labels != _sorted(labels):
        raise SpecError("`classes` must be sorted. Put the output units in that order too.")
    return Targets(task, names, labels, flat=task == "classification")
