"""A Model as one safetensors file, and its history as text."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import Field, StrictBool, StrictFloat, StrictInt, StrictStr

from jaxffn import files
from jaxffn.data.drift import DECILES, event_count
from jaxffn.data.encoding import Category, CodedNumber, Encoding, Number, Part, Profile
from jaxffn.data.statistics import RANKS
from jaxffn.data.targets import Targets
from jaxffn.errors import ModelFileError, SpecError
from jaxffn.network.heads import head_of
from jaxffn.network.params import checked, dtype_of, extra_of, shapes, unstack
from jaxffn.spec.data import Kind
from jaxffn.spec.fields import Count, Flag, Node, Positive, Whole
from jaxffn.spec.loader import (
    Activations,
    anchor_files,
    load_spec,
    relate_files,
    settled,
    with_own_loss,
)
from jaxffn.spec.losses import Own
from jaxffn.spec.schema import Probability, Spec, Task
from jaxffn.tables.table import canonical
from jaxffn.training.baselines import Linear
from jaxffn.training.step import LossFunction, Objective
from jaxffn.workflows import archives
from jaxffn.workflows.intervals import Intervals, Noise
from jaxffn.workflows.model import Model, Snapshots


def save(model: Model, path: files.Location) -> None:
    """Write the model as one safetensors file, whole or not at all.

    Args:
        path: A file or a URL. The spec's data files are named relative to it.
    """
    if not isinstance(model, Model):
        raise ModelFileError("Call ffn.save(model, path), with a Model from ffn.fit or ffn.build.")
    encoding, arrays = _encoding_to_parts(model.encoding)
    description: dict[str, Any] = {
        "spec": model.spec.model_dump(mode="json"),  # in full, so that defaults are free to change
        "spec_as_written": model.spec.model_dump(mode="json", exclude_unset=True),
        "encoding": encoding,
        "member_weights": model.member_weights,
        "history": list(model.history),
        "scores": model.scores,
        "snapshots": model.snapshots.steps if model.snapshots else (),
    }
    params = checked(model.spec, model.params, model.members)
    one = unstack(params, 0) if model.members else params
    description["extra"] = archives.skeleton(extra_of(one))
    for key in ("spec", "spec_as_written"):
        relate_files(description[key], os.path.dirname(files.local(path)))
    arrays = {f"encoding/{name}": array for name, array in arrays.items()}
    arrays |= {f"history/{name}": np.array(values) for name, values in model.history.items()}
    arrays |= archives.named_leaves(params, "params")
    arrays |= archives.named_leaves(model.snapshots and model.snapshots.params, "snapshots")
    arrays |= archives.named_leaves(model.intervals, "intervals")
    archives.write(path, "model", description, arrays)


def load(
    path: files.Location,
    *,
    activations: Activations | None = None,
    loss: LossFunction | None = None,
    objective: Objective | None = None,
) -> Model:
    """Read a model that any release has saved.

    Args:
        path: A file or a URL.
        activations: The functions of your own that its spec was loaded with.
        loss, objective: The function of your own that trained it, for `evaluate` to score it by.
    """
    model = unpack(path, *archives.read(path, "model"), activations)
    if loss is None and objective is None:
        return model
    spec = with_own_loss(model.spec, loss, objective)
    if spec.loss_function.name != model.spec.loss_function.name:
        raise SpecError(f"The model's loss is {model.spec.loss_function.name}. Pass no other.")
    return replace(model, spec=spec)


def read_start(path: files.Location, activations: Activations) -> Model | list[Any]:
    """A model, or the latest params of each member that has begun in a checkpoint."""
    description, arrays = archives.read(path, "model", "checkpoint")
    if description["kind"] == "model":
        return unpack(path, description, arrays, activations)
    members: dict[int, Any] = {}
    depth = len(description["spec"]["hidden"]) + 1
    for key, array in arrays.items():
        found = re.fullmatch(r"(\d+)/run/state/params/(?:layers/(\d+)|embedding)/(\w+)", key)
        if found:
            member, layer, name = found.groups()
            params = members.setdefault(int(member), {"layers": [{} for _ in range(depth)]})
            part = params["layers"][int(layer)] if layer else params.setdefault("embedding", {})
            part[name] = array
    extra = archives.layout_of(description.get("extra"), np.dtype(float)) or {}
    for number, params in members.items():
        leaves = [arrays[key] for key in archives.named_leaves(extra, f"{number}/run/state/params")]
        params |= jax.tree.unflatten(jax.tree.structure(extra), leaves)
    return [members[number] for number in sorted(members)]


def unpack(
    path: files.Location,
    description: dict[str, Any],
    arrays: dict[str, np.ndarray],
    activations: Activations | None = None,
) -> Model:
    """The model in an archive that has been read."""
    name = files.public(path)
    with archives.damage(name):
        try:
            spec = _spec(path, description, activations)
            layout = shapes(spec)
        except SpecError as error:
            problem = f"{name} holds a spec that cannot be used here:\n{error}"
            raise ModelFileError(problem) from None
        layout |= archives.layout_of(description.get("extra"), dtype_of(spec)) or {}
        weights = tuple(map(float, description["member_weights"] or ()))
        steps = tuple(map(int, description["snapshots"]))
        members = [len(weights)] if weights else []
        params = archives.tree_like(layout, arrays, "params", *members)
        taken = steps and archives.tree_like(layout, arrays, "snapshots", len(steps))
        own = {key.removeprefix("encoding/"): array for key, array in arrays.items()}
        scores = description["scores"]
        model = Model(
            spec=spec,
            params=jax.device_put(checked(spec, params, len(weights))),
            encoding=_encoding_from_parts(description["encoding"], own),
            history={k: arrays[f"history/{k}"].ravel().tolist() for k in description["history"]},
            member_weights=weights or None,
            scores={kind: {k: float(v) for k, v in scores[kind].items()} for kind in scores},
            snapshots=Snapshots(steps, taken) if taken else None,
            intervals=_intervals(spec, arrays) if "intervals/errors" in arrays else None,
        )
        _check_whole(model)
    return model


def _spec(
    path: files.Location, description: dict[str, Any], activations: Activations | None
) -> Spec:
    """As it was written, unless a default has changed since."""
    full, brief = dict(description["spec"]), dict(description["spec_as_written"])
    if brief.get("data") is not None:  # in format 1, it had a default
        brief["data"].setdefault("target_scale", full["data"]["target_scale"])
    if description["format_version"] > 1 and not files.is_url(files.local(path)):
        for raw in (full, brief):
            anchor_files(raw, os.path.dirname(files.local(path)))
    spec, as_written = (load_spec(raw, activations=activations) for raw in (full, brief))
    return as_written if as_written == spec else spec


def _intervals(spec: Spec, arrays: Mapping[str, np.ndarray]) -> Intervals:
    line = Linear(*(arrays[f"intervals/noise/line/{name}"] for name in Linear._fields))
    clues, knots, limits = (arrays[f"intervals/noise/{n}"] for n in ("clues", "knots", "limits"))
    noise = Noise(clues, knots, line, limits)
    found = Intervals(noise, arrays["intervals/errors"], arrays["intervals/levels"])
    x, estimate = np.zeros((1, spec.sizes[0] - len(spec.code_sizes))), np.ones((1, spec.sizes[-1]))
    if not np.isfinite(found.reach(head_of(spec), x, estimate, 0)).all():
        raise ValueError("its intervals are not finite")
    return found


def _check_whole(model: Model) -> None:
    spec, targets, weights = model.spec, model.encoding.targets, model.member_weights or (1,)
    if not (
        settled(spec) == spec
        and (spec.inputs, spec.task) == (model.encoding.width, targets.task)
        and (model.encoding.identity or model.encoding.code_sizes == spec.code_sizes)
        and (
            isinstance(spec.loss, Own)
            or head_of(spec).width == len(targets.classes or targets.center)
        )
        and min(weights) > 0
        and abs(sum(weights) - 1) < 1e-6
        and len(set(map(len, model.history.values()))) <= 1
    ):
        raise ValueError("its parts do not fit each other")


_StoredCategory = tuple[str, tuple[Annotated[str, Field(min_length=1)] | None, ...], Flag]


class _StoredEncoding(Node):
    columns: tuple[tuple[str, Kind], ...]
    numbers: tuple[tuple[str, Part, Flag], ...]
    one_hots: tuple[_StoredCategory, ...]
    embedded: tuple[_StoredCategory, ...] = ()
    coded: tuple[tuple[Whole, tuple[StrictInt, ...]], ...] = ()
    soft_clip: Positive | None
    components: Count | None
    identity: Flag
    array_width: Count | None
    task: Task
    target_names: tuple[str, ...]
    classes: tuple[StrictStr | StrictBool | StrictInt | StrictFloat, ...] | None
    flat: Flag
    threshold: Probability | None = None
    rows: Count | None = None


def _encoding_to_parts(encoding: Encoding) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    targets = encoding.targets
    description = {
        "columns": [[name, kind] for name, kind in encoding.pinned],
        "numbers": [[n.source, n.part, n.flagged] for n in encoding.numbers],
        "one_hots": [[h.source, list(h.categories), h.has_rare] for h in encoding.one_hots],
        "embedded": [[c.source, list(c.categories), c.has_rare] for c in encoding.embedded],
        "coded": [[c.place, list(c.values)] for c in encoding.coded],
        "soft_clip": encoding.soft_clip,
        "components": None if encoding.basis is None else encoding.width,
        "identity": encoding.identity,
        "array_width": encoding.array_width,
        "task": targets.task,
        "target_names": list(targets.names),
        "classes": None if targets.classes is None else list(targets.classes),
        "flat": targets.flat,
        "threshold": targets.threshold,
        "rows": encoding.profile and encoding.profile.rows,
    }
    arrays = {"origin": encoding.origin, "center": encoding.center, "scale": encoding.scale}
    if targets.task == "regression":
        arrays |= {"target_center": targets.center, "target_scale": targets.scale}
    if encoding.mean is not None and encoding.basis is not None:
        arrays |= {"mean": encoding.mean, "basis": encoding.basis}
    if encoding.knots is not None:
        arrays["knots"] = encoding.knots
    if encoding.spreads is not None:
        arrays["spreads"] = encoding.spreads
    if targets.smearing is not None:
        arrays["smearing"] = targets.smearing
    if encoding.profile:
        arrays |= {name: value for name, value in vars(encoding.profile).items() if name != "rows"}
    return description, arrays


def _encoding_from_parts(
    description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> Encoding:
    """Damage raises a ValueError or a KeyError."""

    def array(name: str, *shape: int) -> np.ndarray:
        values = np.asarray(arrays[name])
        _require(values.shape == shape and values.dtype == np.float64, f"the shape of {name}")
        _require(np.isfinite(values).all() or name == "deciles", f"the values of {name}")
        divides = name.endswith(("scale", "spreads", "smearing"))
        _require(not divides or (values > 0).all(), f"the values of {name}")
        return values

    stored = _StoredEncoding.model_validate(description)
    meaning = stored.task, stored.target_names, stored.classes
    targets = Targets(*meaning, flat=stored.flat, threshold=stored.threshold)
    if stored.task == "regression":
        units = np.size(arrays["target_center"])
        center, scale = array("target_center", units), array("target_scale", units)
        smearing = array("smearing", units) if "smearing" in arrays else None
        targets = replace(targets, center=center, scale=scale, smearing=smearing)
    numbers = tuple(Number(*number) for number in stored.numbers)
    encoding = Encoding(
        stored.columns,
        numbers,
        array("origin", len(numbers)),
        array("center", len(numbers)),
        array("scale", len(numbers)),
        targets,
        tuple(Category(*one_hot) for one_hot in stored.one_hots),
        stored.soft_clip,
        embedded=tuple(Category(*column) for column in stored.embedded),
        coded=tuple(CodedNumber(*column) for column in stored.coded),
        spreads=array("spreads", len(numbers)) if "spreads" in arrays else None,
        identity=stored.identity,
        array_width=stored.array_width,
    )
    if stored.rows:
        profile = Profile(
            rows=stored.rows,
            deciles=array("deciles", len(numbers), DECILES),
            shares=array("shares", event_count(encoding)),
            novel=array("novel", len(encoding.category_columns)),
        )
        encoding = replace(encoding, profile=profile)
    if "knots" in arrays:
        knots = array("knots", len(numbers), len(RANKS))
        _require((np.diff(knots) >= 0).all() and not stored.identity, "the knots")
        encoding = replace(encoding, knots=knots)
    if stored.components:
        mean = array("mean", encoding.width)
        basis = array("basis", encoding.width, stored.components)
        encoding = replace(encoding, mean=mean, basis=basis)
    _check_inputs(encoding)
    _check_targets(targets)
    return encoding


def _check_inputs(encoding: Encoding) -> None:
    kinds = encoding.kinds
    _require(len(kinds) == len(encoding.pinned) and encoding.expanded_width, "the columns")
    for number in encoding.numbers:
        fitting = ("number", "boolean") if number.part == "value" else ("date",)
        _require(number.part == "feature" or kinds.get(number.source) in fitting, number.name)
    for column in encoding.category_columns:
        labels = {label and canonical(label) for label in column.categories}
        is_category = kinds.get(column.source) == "category"
        _require(is_category and len(labels) == len(column.categories), column.source)
    for coded in encoding.coded:
        _require(coded.place < len(encoding.numbers) and (np.diff(coded.array) > 0).all(), "codes")
    _require(encoding.basis is None or not encoding.code_sizes, "the components")
    _require(len(encoding.columns) <= (encoding.array_width or np.inf), "the width")
    if encoding.identity:
        plain = encoding.numbers == tuple(map(Number, kinds)) and not encoding.soft_clip
        _require(plain and encoding.basis is None and encoding.width == len(kinds), "the identity")


def _check_targets(targets: Targets) -> None:
    count = len(targets.classes or ())
    _require((targets.classes is None) == (targets.task == "regression"), "the classes")
    _require(len(set(map(canonical, targets.classes or ()))) == count, "the classes")
    if targets.task == "classification":
        _require(count >= 2, "the classes")
    else:
        _require(targets.units == 1 or (targets.units and not targets.flat), "the targets")


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"the encoding is damaged: see {what}")


def save_history(history: Mapping[str, list[float]], path: files.Location) -> None:
    """Write `model.history` as JSON Lines if the name ends in .jsonl, else as CSV."""
    text, rows = io.StringIO(), zip(*history.values(), strict=True)
    if os.fspath(path).endswith((".jsonl", ".ndjson")):
        for row in rows:
            finite = [value if math.isfinite(value) else None for value in row]
            print(json.dumps(dict(zip(history, finite, strict=True))), file=text)
    else:
        csv.writer(text, lineterminator="\n").writerows([history, *rows])
    with files.writing(path) as file:
        file.write(text.getvalue().encode())
