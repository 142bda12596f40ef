"""From a spec and rows to what training needs: a settled spec, an encoding, and encoded rows."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import jax
import numpy as np

from jaxffn import files
from jaxffn.batch import Batch
from jaxffn.data.columns import fit_encoding
from jaxffn.data.encoding import Encoding, SetAside, identity_encoding, note_set_aside
from jaxffn.data.roles import examples_request, read_examples, target_names
from jaxffn.data.splits import Split
from jaxffn.data.statistics import TrainingRows
from jaxffn.data.targets import Targets, fit_targets, given_targets, missing_marks
from jaxffn.errors import DataError, SpecError, without_notices
from jaxffn.network.params import Params, check_fits, checked, dtype_of, inputs_of, shapes, written
from jaxffn.spec.data import Kind
from jaxffn.spec.loader import SpecSource, load_spec, override, recipe, settled
from jaxffn.spec.losses import Gaussian, Own
from jaxffn.spec.schema import Spec
from jaxffn.tables.frames import numeric_array
from jaxffn.tables.sources import Rows, Source, read_table
from jaxffn.tables.table import Label, Selection, Table, numbered
from jaxffn.text import counted, listed
from jaxffn.training.batches import Dataset
from jaxffn.training.devices import aligned_zeros, bucket
from jaxffn.workflows.dividing import Division, divide, open_examples, with_unit_weights
from jaxffn.workflows.model import Model
from jaxffn.workflows.scoring import class_totals, class_weights
from jaxffn.workflows.spooling import Spool
from jaxffn.workflows.terms import positive, terms_of


@dataclass(frozen=True, eq=False)
class Problem:
    spec: Spec
    encoding: Encoding
    dataset: Dataset
    splits: list[Split]
    """One for each fold of an ensemble, or a single one that every member uses."""
    mean: np.ndarray
    """Of the training rows' targets or classes."""
    test: Table | None
    spool: Spool | None
    positions: np.ndarray | None
    """Of the dataset's rows in the user's source, if the validation rows come from there."""
    source_rows: int
    """How many that has, or 0 if it is not in memory."""


def resolve(spec: SpecSource, x: Rows | None = None, y: Rows | None = None) -> Spec:
    """The spec with its task, sizes, columns and class weights settled as `fit` would settle them.

    Args:
        x, y: As for `fit`.
    """
    return _settled_on(load_spec(spec), Source(x, y))[0]


def _settled_on(spec: Spec, source: Source) -> tuple[Spec, Encoding]:
    with open_examples(spec, source) as examples:
        division = divide(spec, examples, isinstance(spec.train.validation, str))
        return settle(division.spec, division.training)


def settle(
    spec: Spec, training: TrainingRows, kept: Encoding | None = None, targets: Targets | None = None
) -> tuple[Spec, Encoding]:
    """Fit an encoding unless one is kept, and write what the rows settle into the spec."""
    encoding = kept or fit_encoding(spec, training, targets or fit_targets(spec, training))
    spec, targets = sized(spec, encoding, len(training.rows)), encoding.targets
    changes: dict[str, Any] = {}
    if spec.data:
        read = {*encoding.columns, *targets.names, *spec.data.roles}
        formats = {name: format for name, format in training.table.formats.items() if name in read}
        if kept:
            formats |= spec.data.formats
        if formats != spec.data.formats:
            changes["data.formats"] = formats
    if spec.train.class_weight is not None:

        def measure(table: Table, rows: Selection) -> dict[str, np.ndarray]:
            weight = table.row_weights[rows].astype(dtype_of(spec))
            return {"totals": class_totals(targets, targets.encode(table)[rows], weight)}

        totals = training.total(measure)["totals"]
        changes["train.weight_by_class"] = class_weights(spec, targets, totals)
    return override(spec, changes) if changes else spec, encoding


def sized(spec: Spec, encoding: Encoding, rows: int) -> Spec:
    """The spec, settled to fit an encoding and so many training rows."""
    targets, (inputs, *_, units) = encoding.targets, spec.widths
    # A trained model's spec pins its columns. Other rows of them may have other categories or gaps.
    pinned = spec.data and spec.data.other_columns == "ignore" and spec.layers[0].weights is None
    if inputs not in (None, encoding.width) and not pinned:
        raise DataError(
            f"The spec has {inputs} inputs, but the data gives {encoding.width}: "
            f"{listed(encoding.names, 20)}. Change `inputs`, or leave it out."
        )
    one_for_each = len(targets.classes) if targets.classes else targets.units
    needed = 2 * targets.units if isinstance(spec.loss, Gaussian) else targets.units
    if isinstance(spec.loss, Own) and targets.task == "regression":
        _check_own_outputs(spec, targets)
    elif units not in (None, needed, one_for_each if targets.classes else needed):
        classes = listed(map(repr, targets.classes or ()), 20)
        found = f"classes: {classes}" if classes else "targets"
        raise DataError(
            f"The spec has {units} output units, but the data has {one_for_each} {found}. "
            "Change `output.units`, or leave it out."
        )
    softmax = spec.output.activation and spec.output.activation.name == "softmax"
    changes: dict[str, Any] = {
        "task": targets.task,
        "inputs": encoding.width,
        "output.units": units or (one_for_each if softmax else needed),
    }
    changes |= auto_units(spec, repeat(int(np.clip(math.isqrt(rows) // 32 * 32, 64, 128))))
    if spec.embedding and not spec.data and spec.embedding.numbers is None:
        changes["embedding.numbers"] = encoding.numeric - len(spec.code_sizes)
    if spec.embedding and spec.data:
        changes["embedding.numbers"] = encoding.numeric
        if encoding.code_sizes != spec.code_sizes:
            changes["embedding.categories"] = encoding.code_sizes
    if spec.data:
        changes |= pinning(encoding)
    if spec.threshold and targets.task == "classification" and not targets.is_two_classes:
        raise SpecError(
            f"`threshold` is for two classes, but the data has {one_for_each}. To favour some of "
            "them, set train.class_weight."
        )
    number = positive(spec, targets)
    if targets.is_two_classes:
        changes["positive_class"] = str(targets.labels[number])
    return settled(override(spec, changes))


def _check_own_outputs(spec: Spec, targets: Targets) -> None:
    """Under a function of the user's they may be any number, but then stand for no target."""
    if spec.widths[-1] in (None, targets.units):
        return
    differ = f"{spec.widths[-1]} outputs are not the {counted(targets.units, 'target')}"
    if spec.target_scale != "none" or targets.is_scaled:
        raise SpecError(f"The {differ}, so those cannot be scaled. Set data.target_scale: none.")
    if spec.train.monitor != "loss":
        raise SpecError(f"The {differ}, so there is no {spec.train.monitor}. Monitor the loss.")


def auto_units(spec: Spec, widths: Iterable[int]) -> dict[str, int]:
    """The changes that give these widths to those hidden layers that have `units: auto`."""
    pairs = enumerate(zip(spec.hidden, widths, strict=False))
    return {f"hidden.{i}.units": width for i, (layer, width) in pairs if layer.units == "auto"}


def pinning(encoding: Encoding) -> dict[str, Any]:
    """The changes to a spec that write its columns out, so that no other can join unasked."""
    targets, kinds = encoding.targets, encoding.kinds
    if missing_marks(targets.classes or ()):  # which the user has asked to have as classes
        kinds |= dict.fromkeys(targets.names[:1], "category")
    changes = {"data.columns": kinds, "data.other_columns": "ignore"}
    return changes | {"data.target": targets.names} if targets.names else changes


def own_validation(spec: Spec, validation: Any) -> Source | None:
    if validation is None:
        return Source(spec.train.validation) if isinstance(spec.train.validation, str) else None
    if isinstance(validation, int | float) or (isinstance(validation, tuple) and validation[3:]):
        raise DataError(
            "`validation` takes rows: a table, (x, y) or (x, y, sample_weight). "
            "To hold out a share, set train.validation in the spec."
        )
    return Source.of(validation)


def for_objective(spec: Spec, source: Source, objective: object) -> tuple[Spec, Source]:
    """An objective may need no targets, as when it asks the network to obey an equation."""
    if objective is None and not spec.objective:
        return spec, source
    x = numeric_array(source.x)
    if source.y is None and x is not None and x.ndim == 2:
        source = source._replace(y=np.zeros(len(x)))
    y = numeric_array(source.y)
    if spec.implied_task is None and y is not None and y.size and y.min() == y.max():
        spec = override(spec, {"task": "regression"})
    return spec, source


def with_source(spec: Spec, x: Any) -> Spec:
    """The spec with the rows that it really trains on as its source."""
    if x is None or spec.data is None:
        return spec
    source = files.anchored(x) if isinstance(x, str | os.PathLike) else None
    return override(spec, {"data.source": source}) if source or spec.data.source else spec


def prepare(
    stack: ExitStack, division: Division, spec: Spec, encoding: Encoding, validation: Source | None
) -> Problem:
    """Encode the rows. `spec` and `encoding` are from `settle`, and `validation` is the user's."""
    set_aside, totals = Counter[tuple[str, str]](), []

    def encode_to_spool(table: Table) -> Batch:
        batch = _encode(spec, encoding, [table], len(table), set_aside)
        totals.append(_target_sums(spec, batch.y, batch.weight))
        return batch

    tables, splits, test, groups, spool = division.parts(stack, encode_to_spool)
    positions = None if spool else tables[0].row_numbers
    if validation is not None:
        own = with_unit_weights(read_examples(spec, validation, encoding))
        splits = [Split(splits[0].train, sum(map(len, tables)) + np.arange(len(own)))]
        tables, groups, positions = [*tables, own], None, None
    # Weightless rows fill up to a size that compiled code shares.
    room = bucket(max(sum(map(len, tables)), 1000) + 1)
    rows = _encode(spec, encoding, tables, room, set_aside)
    for field in rows[:-1]:
        field[-1] = field[0]  # a user's loss may not be finite on zeros
    note_set_aside(set_aside, ["undefined"])  # rare categories are as the spec asks

    if spool:
        spool.weigh = lambda batch: _with_class_weights(spec, batch)
        total = np.sum([one for own in spool.sharing.gathered(totals) for one in own], axis=0)
    else:
        first, train = rows.take(slice(len(tables[0]))), division.training.chosen
        total = _target_sums(spec, first.y[train], first.weight[train])
    terms = terms_of(spec, encoding.targets)
    dataset = Dataset(
        rows=_with_class_weights(spec, rows),
        sample_weight=rows.weight,
        categories=encoding.categories,
        linear=encoding.linear if spec.data else slice(encoding.width - len(spec.code_sizes)),
        coded_numbers=len(encoding.coded),
        terms=terms,
        groups=groups,
        stream=spool,
    )
    test = test_file(spec, encoding) if test is None else test
    mean = total[1:] / total[0]
    return Problem(spec, encoding, dataset, splits, mean, test, spool, positions, division.size)


def prepare_backtest(
    stack: ExitStack, division: Division, problem: Problem, kept: Encoding | None
) -> Problem:
    """The same job, with the newest of its rows as a test. Its outputs mean what `problem`'s do."""
    spec = override(problem.spec, {"data.test": problem.spec.train.validation})
    with without_notices():
        earlier = division.backtest(spec)
        found = settle(spec, earlier.training, kept, problem.encoding.targets)
        return prepare(stack, earlier, *found, None)


def test_file(spec: Spec, encoding: Encoding) -> Table | None:
    if spec.data and isinstance(spec.data.test, str):
        return read_examples(spec, Source(spec.data.test), encoding)
    return None


def _encode(
    spec: Spec, encoding: Encoding, tables: Sequence[Table], room: int, set_aside: SetAside
) -> Batch:
    """The tables one after another, and then rows of zeros."""
    dtype, units = dtype_of(spec), encoding.targets.units
    width = sum(array.shape[1] for array in encoding.empty(0, dtype))
    what = f"Holding {room:,} rows of {width:,} columns"
    check_fits(room * width * dtype.itemsize, what, "Set data.stream: true.")
    is_numbered = spec.output_activation.name == "softmax" and spec.task == "classification"
    y = aligned_zeros((room,), np.int32) if is_numbered else aligned_zeros((room, units), dtype)
    batch = Batch(*encoding.empty(room, dtype, aligned_zeros), y, aligned_zeros((room,), dtype))
    start = 0
    for table in tables:
        part = batch.take(slice(start, start + len(table)))
        set_aside.update(encoding.write(table, part.numbers, part.codes))
        values = encoding.targets.encode(table).reshape(part.y.shape)
        if np.abs(values).max(initial=0) > np.finfo(dtype).max ** 0.5:
            raise DataError("The targets are too large to square. Scale them, or add `data: {}`.")
        part.y[:], part.weight[:] = values, 1 if table.weights is None else table.weights
        start += len(table)
    batch.codes[start:] = -1
    return batch


def _target_sums(spec: Spec, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The total weight, and then each output's weighted sum of targets."""
    weight = weight.astype(float)
    sums = np.bincount(y, weight, spec.sizes[-1]) if y.ndim == 1 else weight @ y
    return np.append(weight.sum(), sums)


def _with_class_weights(spec: Spec, batch: Batch) -> Batch:
    if spec.train.class_weight is None:
        return batch
    of_class = np.array(spec.train.weight_by_class)[batch.y.ravel().astype(int)]
    return batch._replace(weight=(batch.weight * of_class).astype(batch.weight.dtype))


def build(
    spec: SpecSource,
    params: Params | Mapping[str, Any] | None = None,
    *,
    rows: Rows | None = None,
    classes: Sequence[Label] | None = None,
) -> Model:
    """A Model from weights that you already have, or from those that the spec writes out.

    Args:
        params: Weights are (inputs, units). With a leading axis, as from `vmap` or a sampler,
            they make an ensemble whose members count equally.
        rows: A table, or `(x, y)`, to fit the encoding on as `fit` would. Without targets,
            all rows count and the outputs are taken as they are.
        classes: Names for the outputs, in order, where no targets give them. 0, 1, ... if None.
    """
    spec = load_spec(spec)
    if params is None and any(layer.weights is None for layer in spec.layers):
        raise SpecError(
            f"The spec {spec.name!r} does not write out all its weights. Train it first, "
            "and use the model that training gives."
        )
    members, sizes = (None, {}) if params is None else _open_sizes(spec, params)
    if rows is not None and spec.data and spec.embedding:  # the rows settle which inputs are codes
        sizes.pop("inputs", None)
    spec = override(spec, sizes)
    if rows is None:
        spec, encoding = _without_rows(spec, classes)
    else:
        spec, encoding = _on_rows(spec, Source.of(rows), classes)
    params = checked(spec, _by_hand(spec) if params is None else params, members)
    shares = None if members is None else (1 / members,) * members
    return Model(spec, jax.device_put(params), encoding, member_weights=shares)


def _open_sizes(spec: Spec, params: Any) -> tuple[int | None, dict[str, int]]:
    """How many members the params stack, if any, and their sizes that the spec leaves open."""
    try:
        *members, _, _ = np.shape(params["layers"][-1]["weights"])
        *hidden, units = (np.shape(layer["weights"])[-1] for layer in params["layers"])
        sizes = auto_units(spec, hidden)
        sizes |= {} if spec.inputs else {"inputs": inputs_of(spec, params)}
        sizes |= {} if spec.output.units else {"output.units": units}
        return members[0] if members else None, sizes
    except (LookupError, TypeError, ValueError):
        raise SpecError('Params look like {"layers": [{"weights": W, "bias": b}, ...]}.') from None


def _without_rows(spec: Spec, classes: Sequence[Label] | None) -> tuple[Spec, Encoding]:
    data = spec.data
    if data and (data.scale != "none" or data.features or data.components or data.soft_clip):
        raise SpecError(
            "The spec's `data` section changes the inputs, which needs an encoding. Pass the rows "
            "to fit it on, as ffn.build(spec, params, rows=table), or remove the section."
        )
    spec = settled(spec)
    kinds: dict[str, Kind] = dict(data.columns) if data else {}
    if len(kinds) != spec.inputs or not set(kinds.values()) <= {"number", "boolean"}:
        kinds = dict.fromkeys(numbered(spec.sizes[0]), "number")
    return spec, identity_encoding(kinds, given_targets(spec, classes), spec.inputs)


def _on_rows(spec: Spec, source: Source, classes: Sequence[Label] | None) -> tuple[Spec, Encoding]:
    if source.y is not None or target_names(spec, source, None):
        if classes is not None:
            raise SpecError("The rows' targets give the classes. Leave `classes` out.")
        return _settled_on(spec, source)
    table = read_table(source, examples_request(spec, source, None))
    training = TrainingRows(table, np.arange(len(table)))
    encoding = fit_encoding(spec, training, given_targets(spec, classes))
    return sized(spec, encoding, len(table)), encoding


def _by_hand(spec: Spec) -> dict[str, Any]:
    """What the spec writes out, with zeros for any other bias, and layer norms that do nothing."""
    layers = []
    for layout, own in zip(shapes(spec)["layers"], written(spec)["layers"], strict=True):
        layers.append(
            {name: np.full(like.shape, name == "scale") for name, like in layout.items()} | own
        )
    return {"layers": layers}


def pinned_recipe(reading: Spec, changes: Mapping[str, Any]) -> Spec:
    """The recipe for a table, with all that training would infer of its columns written out."""
    with open_examples(reading, Source(None)) as examples:
        spec = recipe(examples.task(reading), changes)
        division = divide(spec, examples, isinstance(spec.train.validation, str))
        found, encoding = settle(spec, division.training)
    formats = {"data.formats": found.data.formats} if found.data and found.data.formats else {}
    return override(spec, pinning(encoding) | formats)
