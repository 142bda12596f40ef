"""A network's maps over a plane: as arrays for a figure, and as plain data for `scene.js`."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib import resources
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from contourpy import contour_generator
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.ticker import MaxNLocator

from jaxffn.errors import without_notices
from jaxffn.explain.neurons import Neuron, Neurons, neurons, traces
from jaxffn.explain.trace import unit_names
from jaxffn.network.params import Params, dtype_of
from jaxffn.plots import surfaces
from jaxffn.plots.diagram import Tier, tiers_of, weights_between, which_member
from jaxffn.plots.samples import Output, Sample
from jaxffn.plots.style import BLUE, INK, ORANGE, SIGNED
from jaxffn.plots.surfaces import Plane
from jaxffn.text import sentences
from jaxffn.workflows.model import Model, member

GRID = 97  # points along each axis; every second or third then reaches both ends too
SIDE = 1000  # of the square that a page's lines and dots are placed in
MOST_SURVEYED = 20_000  # rows
LOCATOR = MaxNLocator(6, steps=[1, 2, 5, 10])


class Maps(NamedTuple):
    """One tier's units that are shown, on the grid: (points, units)."""

    values: np.ndarray
    sums: np.ndarray | None
    """None where a neuron's sum does not decide its value."""


def surveyed(sample: Sample | None) -> tuple[Sample | None, Neurons]:
    """The rows that its model's neurons are judged on, and those neurons."""
    if not (sample and sample.model.spec.hidden):
        return None, Neurons()
    sample = sample.at_most(MOST_SURVEYED)
    with without_notices():
        return sample, neurons(sample.model, sample.table)


def remarks_of(found: Iterable[Neuron]) -> dict[tuple[int, int], str]:
    """For each neuron that adds nothing, by its depth and unit, why."""
    return {(one.layer + 1, one.unit): one.remark for one in found if one.remark}


def asset(name: str, folder: str = "plots") -> str:
    return resources.files(f"jaxffn.{folder}").joinpath(name).read_text(encoding="utf-8")


class Scene:
    """The first network of a model, with at most so many units of each layer."""

    def __init__(self, model: Model, plane: Plane, index: int, most: int) -> None:
        self.model, self.plane, self.output = member(model, 0), plane, Output(model, index)
        self.size = GRID // 2 + 1 if plane.is_slice else GRID  # a slice has little detail
        inputs = [plane.inputs_at(plane.grid(self.size))]
        self._points = len(inputs[0])
        if plane.sample:
            inputs.append(model.encoding.inputs(plane.sample.table))
        self._x = np.concatenate(inputs).astype(dtype_of(model.spec))
        *self.tiers, self.last = tiers_of(self.model, most)
        if plane.is_slice and model.spec.hidden:
            del self.tiers[0]  # maps of the inputs of a slice would show nothing but slopes
        else:  # nor has the flag of a missing value any map
            varies = np.ptp(inputs[0][:, self.tiers[0].units], axis=0) > 0
            if varies.any():
                self.tiers[0] = replace(self.tiers[0], units=self.tiers[0].units[varies])
        whose = "(first member)" if model.members else None
        self.title = sentences(surfaces.title_of(self.output, plane), whose)
        self.output_note = sentences(surfaces.key_of(self.output, plane), plane.caption)
        self.maps_note = sentences(which_member(model), self._about_maps())

    def _about_maps(self) -> str:
        notes = ["Each small square shows one neuron on the output's axes."]
        if len(self.plane.names) == 2:
            notes.append(
                "In those, blue is positive, orange is negative, and a line is a sum of 0."
            )
        if any(tier.left_out for tier in self.tiers if tier.depth):
            notes.append("A wide layer shows the neurons with the largest weights.")
        return sentences(*notes)

    def values(self, params: Params) -> tuple[list[Maps], np.ndarray, np.ndarray]:
        """Each tier's maps, the estimates on the grid, and the places of the wrong rows."""
        shown: list[list[Any]] = [[] for _ in self.tiers]
        grid, logits = slice(self._points), []
        for layers in traces(replace(self.model, params=params), self._x):
            logits.append(layers[-1].sums)
            for tier, batches in zip(self.tiers, shown, strict=True):
                if tier.depth:
                    batches.append([array[:, tier.units] for array in layers[tier.depth - 1]])
        maps = []
        for tier, batches in zip(self.tiers, shown, strict=True):
            if tier.depth:
                sums, values = np.concatenate(batches, axis=1)[:, grid]
                maps.append(Maps(values, sums if self._has_boundaries(tier) else None))
            else:
                maps.append(Maps(self._x[grid, tier.units], None))
        estimate = np.asarray(self.model.head.estimate(np.concatenate(logits)))
        wrong = surfaces.wrong_rows(self.output, self.plane, estimate[self._points :])
        return maps, estimate[grid], wrong

    def _has_boundaries(self, tier: Tier) -> bool:
        layer = self.model.spec.hidden[tier.depth - 1]
        return not (layer.layer_norm is True or layer.gated or layer.activation.name == "softmax")


class PageScene:
    """A scene as JSON for `scene.js`: a layout, and then a frame for each set of params.

    Pictures are bytes that index a palette, from the top left. Lines are SVG paths.
    """

    def __init__(self, scene: Scene, stride: int) -> None:
        """A neuron's map takes every `stride`-th point of the grid."""
        self._scene, self._stride, plane = scene, stride, scene.plane
        self._is_curve = len(plane.names) == 1
        self._actual = None
        if plane.sample and scene.output.has_targets:
            self._actual = scene.output.actual(plane.sample.y)
        self._range = np.array([0.0, 1.0])  # of probabilities, or amounts
        if not scene.output.classes:
            amounts = self._actual
            if amounts is None:
                amounts = scene.output.predicted(scene.values(scene.model.params)[1])
            scale = surfaces.scale_of(amounts)
            self._range = np.array([scale.vmin, scale.vmax])
        self._limits = plane.limits
        if self._is_curve:
            margins = np.ptp(self._range) * np.array([-0.08, 0.08])
            self._limits = np.vstack([plane.limits, self._range + margins])

    def layout(self, held_out: Sequence[int] = ()) -> dict[str, Any]:
        """`held_out` are the places of the dots that the network does not train on."""
        scene, output = self._scene, self._scene.output
        names = list(scene.plane.names)
        if self._is_curve:
            names.append(f"probability of {output.name}" if output.classes else output.name)
        palette = colormaps["viridis"](np.arange(256))[:, :3]
        if output.classes:
            palette = surfaces.region_colours(len(output.classes))
        has_ramp = not (output.classes or self._is_curve)
        return {
            "title": scene.title,
            "outputNote": scene.output_note,
            "mapsNote": scene.maps_note,
            "axes": [_axis(*each) for each in zip(names, self._limits, strict=True)],
            "tiers": [self._tier(tier) for tier in (*scene.tiers, scene.last)],
            "mapPalette": _bytes(255 * SIGNED(np.arange(256))[:, :3]),
            "outputPalette": _bytes(255 * palette),
            "target": output.name,
            "classes": [[str(label), *self._look(k)] for k, label in enumerate(output.classes)],
            "range": [_rounded(end) for end in self._range] if has_ramp else None,
            "dots": self._dots(set(held_out)),
        }

    def _tier(self, tier: Tier) -> dict[str, Any]:
        model, units = self._scene.model, tier.units.tolist()
        names = [str(unit + 1) for unit in units]
        if not tier.depth or tier is self._scene.last:
            known = unit_names(model) if tier.depth else model.encoding.names
            names = [known[unit].removeprefix("class ") for unit in units]
        fields = {"depth": tier.depth, "title": tier.title, "detail": tier.detail}
        return fields | {"units": units, "names": names, "more": tier.left_out}

    def _look(self, value: Any) -> tuple[str, str]:
        """The colour and the marker of a class or an amount."""
        if self._scene.output.classes:
            look = surfaces.look_of(int(value))
            return look["color"], look["marker"]
        share = (value - self._range[0]) / np.ptp(self._range)
        return BLUE if self._is_curve else to_hex(colormaps["viridis"](share)), "o"

    def _dots(self, held_out: set[int]) -> list[list[Any]]:
        """For each row with a place: its number, that place, its look, and if it is held out."""
        points, actual = self._scene.plane.dots, self._actual
        if points is None or actual is None:
            return []
        if self._is_curve:
            heights = np.full(len(actual), -0.04) if self._scene.output.classes else actual
            points = np.column_stack([points, heights])
        places = _placed((points - self._limits[:, 0]) / np.ptp(self._limits, axis=1))
        rows = np.flatnonzero(~np.isnan(points).any(1)).tolist()
        return [
            [row, *places[row].tolist(), *self._look(actual[row]), row in held_out] for row in rows
        ]

    def frame(self, params: Params, remarks: dict[tuple[int, int], str]) -> dict[str, Any]:
        scene, tiers = self._scene, [*self._scene.tiers, self._scene.last]
        maps, estimate, wrong = scene.values(params)
        weights = (weights_between(params, *pair) for pair in pairwise(tiers))
        layers = [params["layers"][tier.depth - 1] if tier.depth else {} for tier in tiers]
        return {
            "maps": [[self._map(own, i) for i in range(own.values.shape[1])] for own in maps],
            "output": self._output(estimate),
            "wrong": wrong.tolist(),
            "weights": [None if matrix is None else _short(matrix) for matrix in weights],
            "biases": [
                _short(np.asarray(layer["bias"])[tier.units]) if "bias" in layer else None
                for tier, layer in zip(tiers, layers, strict=True)
            ],
            "remarks": [
                [remarks.get((t.depth, unit), "") for unit in t.units.tolist()] for t in tiers
            ],
        }

    def _map(self, maps: Maps, unit: int) -> dict[str, Any]:
        values = np.nan_to_num(maps.values[:, unit].astype(float))
        values = values / (np.abs(values).max() or 1)
        if self._is_curve:
            return {"lines": [[_curve(0.5 + 0.42 * values), INK]]}
        size, some = self._scene.size, (slice(None, None, self._stride),) * 2
        lines = (
            [] if maps.sums is None else _contours(maps.sums[:, unit].reshape(size, -1)[some], [0])
        )
        pixels = _bytes(127.5 + 120 * values.reshape(size, -1)[some][::-1])
        return {"pixels": pixels, "lines": [[path, INK] for path in lines]}

    def _output(self, estimate: np.ndarray) -> dict[str, Any]:
        output, size = self._scene.output, self._scene.size
        if self._is_curve:
            predicted = output.predicted(estimate)
            curves = np.exp(predicted.T) if output.classes else predicted[None]
            shares = (curves - self._limits[1, 0]) / np.ptp(self._limits[1])
            colours = [self._look(k)[0] for k in range(len(output.classes))] or [ORANGE]
            return {
                "lines": [[_curve(s), colour] for s, colour in zip(shares, colours, strict=True)]
            }
        if output.classes:
            log_p = output.leaning(estimate).reshape(size, size, -1)
            paths = [path for lead in surfaces.leads(log_p) for path in _contours(lead, [0])]
            pixels, colour = surfaces.shades(log_p, output), INK
        else:
            shares = (output.predicted(estimate) - self._range[0]) / np.ptp(self._range)
            pixels, colour = 255 * np.nan_to_num(shares).reshape(size, size), "#ffffff70"
            paths = _contours(pixels, range(16, 256, 32))
        return {"pixels": _bytes(pixels[::-1]), "lines": [[path, colour] for path in paths]}


def _rounded(amount: float) -> str:
    """Four digits that count, as in 63,770."""
    return f"{float(f'{amount:.4g}'):,.12g}"


def _axis(name: str, limits: np.ndarray) -> dict[str, Any]:
    low, high = limits
    ticks = [tick for tick in LOCATOR.tick_values(low, high) if low <= tick <= high]
    return {"name": name, "ticks": [[(t - low) / (high - low), f"{t + 0.0:.6g}"] for t in ticks]}


def _bytes(values: np.ndarray) -> str:
    return base64.b64encode(np.rint(values).clip(0, 255).astype(np.uint8).tobytes()).decode()


def _short(values: np.ndarray) -> Any:
    """Lists of numbers with few digits, for JSON."""
    return np.nan_to_num(values.astype(float), posinf=0, neginf=0).round(5).tolist()


def _placed(shares: np.ndarray) -> np.ndarray:
    """From shares (points, 2) of each axis to a page's coordinates, which run downwards."""
    shares = np.nan_to_num(shares).clip(-1, 2)
    return np.rint(SIDE * np.column_stack([shares[:, 0], 1 - shares[:, 1]])).astype(int)


def _path(shares: np.ndarray) -> str:
    return "M" + " ".join(map(str, _placed(shares).ravel().tolist()))


def _curve(heights: np.ndarray) -> str:
    return _path(np.column_stack([np.linspace(0, 1, len(heights)), heights]))


def _contours(field: np.ndarray, levels: Iterable[float]) -> list[str]:
    generator: Any = contour_generator(z=field)
    return [_path(line / (len(field) - 1)) for level in levels for line in generator.lines(level)]
