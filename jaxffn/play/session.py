"""The playground's state, and its answer to each request of the page."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated, Any, Literal

import jax
import numpy as np
from pydantic import Field

from jaxffn.data.roles import read_examples
from jaxffn.errors import DataError, DivergenceError, SpecError, without_notices
from jaxffn.explain.backpropagation import backward
from jaxffn.explain.neurons import neurons, traces
from jaxffn.network.params import Params, dtype_of, shapes
from jaxffn.play import settings as controls
from jaxffn.play.run import Run, problem_of
from jaxffn.play.settings import Change, Settings
from jaxffn.plots.samples import Sample
from jaxffn.plots.scene import PageScene, Scene, remarks_of
from jaxffn.plots.surfaces import column_plane, framed
from jaxffn.spec.data import BUILT_IN, Data
from jaxffn.spec.document import dotted, plain
from jaxffn.spec.fields import Node, Number, Whole
from jaxffn.spec.loader import override, raw_text
from jaxffn.spec.schema import Spec
from jaxffn.tables.sources import Source
from jaxffn.tables.table import Table
from jaxffn.training.devices import portable
from jaxffn.workflows.model import Model
from jaxffn.workflows.preparing import Problem, resolve

MOST_ROWS, MOST_DOTS, MOST_MAPS, CURVE_POINTS = 200_000, 1000, 16, 240
PACE, TOP_PACE = 60, 1000
"""Epochs a second. It starts slowly, while most is changing, and gains one with each epoch."""
TRAINING_SECONDS = 0.015  # between two pictures
SURVEY_SECONDS = 0.4


class Weight(Node):
    layer: Whole
    source: Whole | None
    """None for the bias."""
    unit: Whole
    value: Annotated[Number, Field(ge=-1e6, le=1e6)]


class Request(Node):
    action: Literal["look", "play", "step", "reset", "reseed", "change", "weight", "trace"]
    version: Whole = 0
    """Of the layout that the page has."""
    change: Change = Change()
    weight: Weight | None = None
    row: Whole = 0


class Session:
    """It trains only while the page asks for pictures. A request that fails changes nothing."""

    def __init__(self, spec: Spec) -> None:
        spec = controls.for_one_network(spec)
        self._own = None if spec.data and spec.data.source in BUILT_IN else spec
        self._helper, self._version = ThreadPoolExecutor(1), 0
        self._read: tuple[Any, Table] | None = None
        self._start(_on_first_columns(spec))

    @property
    def has_table(self) -> bool:
        return self._own is not None

    def close(self) -> None:
        self._helper.shutdown(cancel_futures=True)

    def answer(self, request: Request) -> dict[str, Any]:
        reply: dict[str, Any] = {}
        with without_notices():
            if request.action in ("play", "step"):
                self._train(paced=request.action == "play")
            elif request.action == "change":
                self._change(request.change)
            elif request.action == "weight" and request.weight:
                self._go_on(self._settings, _with_weight(self._model.params, request.weight))
            elif request.action in ("reset", "reseed"):
                seed = self._settings.spec.train.seed + (request.action == "reseed")
                spec = override(self._settings.spec, {"train.seed": seed % 2**32})
                self._start(replace(self._settings, spec=spec))
            elif request.action == "trace":
                reply["trace"] = self._trace(request.row)
            if request.version != self._version:
                reply["layout"] = self._layout
            return reply | self._state(is_playing=request.action == "play")

    def _change(self, change: Change) -> None:
        settings = self._settings
        if change.dataset is not None:
            settings = _on_first_columns(
                controls.with_dataset(settings.spec, change.dataset, self._own)
            )
        if change.columns is not None and change.columns != settings.columns:
            spec = controls.unwritten(settings.spec)
            settings = controls.on_columns(spec, settings.numbers, change.columns)
        settings = replace(settings, spec=controls.changed(settings, change))
        if change.keeps_weights and self._is_touched:
            self._go_on(settings, self._model.params)
        else:
            self._start(settings)

    @property
    def _is_touched(self) -> bool:
        return bool(self._run.steps or self._first is not None)

    @property
    def _losses(self) -> np.ndarray:
        """Since the last start, up to any divergence."""
        return np.concatenate([self._earlier, self._run.losses[: self._sound]])

    def _table(self, settings: Settings) -> Table:
        """With both columns, whichever the network gets."""
        spec = override(settings.spec, {"data.exclude": [], "data.features": []})
        if self._read is None or self._read[0] != spec.data:
            self._read = spec.data, read_examples(spec, Source(None))
        table = self._read[1]
        if len(table) > MOST_ROWS:
            raise DataError(f"The playground takes up to {MOST_ROWS:,} rows, not {len(table):,}.")
        return table

    def _start(self, settings: Settings) -> None:
        """From the weights that the spec's seed draws."""
        table = self._table(settings)
        problem = problem_of(settings.spec, table)
        controls.checked_size(problem.spec)
        if problem.spec.task != "classification" and problem.encoding.targets.units > 1:
            raise DataError("The playground predicts one target.")
        drawing = self._helper.submit(_compile_drawing, problem)
        run = Run(problem)
        drawing.result()

        rows = np.sort(np.random.default_rng(0).permutation(len(table))[:MOST_DOTS])
        kind = "rows" if len(rows) == len(table) else f"of the {len(table):,} rows"
        sample = Sample(run.model, table.take(rows), kind)
        plane = framed(column_plane(problem.encoding, settings.columns, sample.table), sample)
        scene = PageScene(Scene(run.model, plane, 0, MOST_MAPS), 2)
        self._is_held_out = np.isin(rows, problem.splits[0].held_out)
        self._layout = scene.layout(np.flatnonzero(self._is_held_out).tolist())
        self._sample, self._scene, self._version = sample, scene, self._version + 1
        self._earlier, self._remarks = np.zeros((0, 2)), dict[tuple[int, int], str]()
        self._survey: Future[Any] | None = None
        self._begin(settings, run, None)

    def _go_on(self, settings: Settings, params: Params) -> None:
        """A fresh run from these weights, so that the spec can still say how to repeat it."""
        run = Run(problem_of(settings.spec, self._table(settings)), params)
        self._earlier = self._losses
        self._begin(settings, run, params)

    def _begin(self, settings: Settings, run: Run, first: Params | None) -> None:
        self._settings, self._run, self._first, self._failure = settings, run, first, ""
        self._model, self._sound, self._steps = run.model, 0, 0
        self._played = self._owed = self._surveyed_at = 0.0
        self._surveyed: Model | None = None

    def _train(self, paced: bool) -> None:
        run, now = self._run, time.monotonic()
        if self._failure or run.is_over:
            return
        pace = min(PACE + run.epochs, TOP_PACE)
        self._owed = min(self._owed, 1) + pace * min(now - self._played, 0.05) if paced else 1
        self._played, goal = now, run.epochs + int(self._owed)
        self._owed -= int(self._owed)
        try:
            while run.epochs < goal and not run.is_over:
                run.advance()
                if paced and time.monotonic() - now > TRAINING_SECONDS:
                    break
        except DivergenceError as error:
            self._failure = str(error)
        else:
            self._model, self._sound, self._steps = run.model, run.epochs, run.steps

    def _trace(self, row: int) -> str:
        if row >= len(self._sample.table):
            raise DataError("There is no such row.")
        table = self._sample.table.take(slice(row, row + 1))
        assert table.targets
        target = next(iter(table.targets.columns.values())).cell(0)
        settings = dict(self._settings.spec.train.optimizer)
        rate = settings["learning_rate"] if settings["name"] == "sgd" else None
        return backward(self._model, replace(table, targets=None), target, rate).text

    def _keep_surveying(self, is_playing: bool) -> bool:
        """Look for redundant neurons on another thread. Whether that has caught up."""
        if self._survey and self._survey.done():
            self._remarks, self._survey = remarks_of(self._survey.result()), None
        is_due = not is_playing or time.monotonic() - self._surveyed_at > SURVEY_SECONDS
        if not self._survey and self._surveyed is not self._model and is_due:
            self._surveyed, self._surveyed_at = self._model, time.monotonic()
            self._survey = self._helper.submit(portable(neurons), self._model, self._sample.table)
        return self._survey is None and self._surveyed is self._model

    def _state(self, is_playing: bool) -> dict[str, Any]:
        is_settled = self._keep_surveying(is_playing)
        frame = self._scene.frame(self._model.params, self._remarks)
        losses = self._losses
        shown = np.linspace(0, len(losses) - 1, min(len(losses), CURVE_POINTS)).round().astype(int)
        sides = [~self._is_held_out, self._is_held_out][: 1 + bool(self._is_held_out.any())]
        is_right = np.isin(np.arange(len(self._is_held_out)), frame["wrong"], invert=True)
        is_over = self._run.is_over and "The run is at its end. Change something, or press Reset."
        return {
            "version": self._version,
            "settings": self._settings.shown(self.has_table),
            "frame": frame,
            "epoch": len(losses),
            "losses": np.nan_to_num(losses[shown].T[: len(sides)]).tolist(),
            "accuracy": [is_right[side].mean() for side in sides] if self._model.classes else None,
            "yaml": None if is_playing else self._yaml(),
            "stopped": self._failure or is_over or "",
            "settled": is_settled,
        }

    def _yaml(self) -> str:
        """The spec whose training ends on the very weights that the page shows."""
        spec, changes = self._settings.spec, dict[str, Any]({"task": self._model.spec.task})
        if self._steps or self._first is not None:
            changes["train.steps"] = max(self._steps, 1)
        if self._first is None:
            return _text(override(spec, changes))
        if any(layer.keys() - {"weights", "bias"} for layer in self._first["layers"]):
            return "# Gates and norms cannot be written out, so this starts afresh.\n" + _text(spec)
        if not self._steps:
            changes["train.optimizer.learning_rate"] = 0
        changes["data.scale"] = (spec.data or Data()).scale
        if self._model.classes is None:
            changes["data.target_scale"] = self._model.spec.target_scale
        for path, layer in zip(spec.layer_paths, self._first["layers"], strict=True):
            for name, array in layer.items():  # by way of text, a float32 keeps its few digits
                changes[f"{dotted(path)}.{name}"] = np.asarray(array).astype(str).astype(float)
        return _text(override(spec, changes))


def _text(spec: Spec) -> str:
    """As one would write it: names first, and without the fields that the controls have emptied."""

    def tidy(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(tidy, node))
        if not isinstance(node, dict):
            return node
        keys = sorted(node, key=lambda key: key not in ("name", "units", "activation"))
        kept = {key: tidy(node[key]) for key in keys if node[key] not in (None, [], {})}
        return kept["name"] if kept.keys() == {"name"} else kept

    raw = plain(spec)
    data = {key: value for key, value in raw["data"].items() if value not in (None, [], {})}
    raw = tidy(raw) | {"data": data}  # where the order of the columns counts
    return raw_text({key: raw[key] for key in Spec.model_fields if key in raw}, "yaml")


def _on_first_columns(spec: Spec) -> Settings:
    """On the two that the spec names, or else the first two that hold numbers."""
    named = list((spec.data or Data()).columns)
    everything: dict[str, Any] = {
        "data.other_columns": "infer",
        "data.exclude": [],
        "data.features": [],
        "data.components": None,
    }
    bare = override(
        spec, everything | {"inputs": None, "hidden": [], "output": {}, "train.validation": 0}
    )
    with without_notices():
        kinds = (resolve(override(bare, {"data.stream": False})).data or Data()).columns
    numbers = tuple(name for name, kind in kinds.items() if kind == "number")
    first = [name for name in dict.fromkeys([*named, *numbers]) if name in numbers]
    return controls.on_columns(spec, numbers, tuple(first[:2]))


def _compile_drawing(problem: Problem) -> None:
    """While the driver compiles its own."""
    params = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes(problem.spec))
    x = np.zeros((1, problem.encoding.width), dtype_of(problem.spec))
    next(traces(Model(problem.spec, params, problem.encoding), x))


def _with_weight(params: Params, weight: Weight) -> Params:
    params = jax.tree.map(np.array, params)
    try:
        layer: Any = params["layers"][weight.layer]
        if weight.source is None:
            layer["bias"][weight.unit] = weight.value
        else:
            layer["weights"][weight.source, weight.unit] = weight.value
    except LookupError:
        raise SpecError("The network has no such weight.") from None
    return params
