"""A map of each neuron over the inputs, laid out as the network is."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from jaxffn.explain.neurons import LayerValues, traces
from jaxffn.network.heads import Softmax
from jaxffn.network.params import Params, dtype_of
from jaxffn.plots.diagram import LETTER, Sheet, Tier, tiers_of, weights_between, which_member
from jaxffn.plots.samples import Output, sample_if_any
from jaxffn.plots.style import GREY, INK, SIGNED, backing, plain, short
from jaxffn.plots.surfaces import Plane, Surface, is_flat, plane_of
from jaxffn.tables.sources import Rows
from jaxffn.text import sentences
from jaxffn.workflows.model import Model, member

MOST_MAPS = 8
GRID = 96
SPACE, GAP, PANEL = 0.07, 0.62, 3.0  # inches: between maps, between layers, and the output's side


def neuron_maps(
    model: Model,
    x: Rows | None = None,
    y: Rows | None = None,
    *,
    columns: Sequence[str] | None = None,
    output: int = 0,
) -> Figure:
    """Each neuron's value and boundary, and then the output's. Arguments are as for `regions`."""
    return NeuronMaps(model, plane_of(model, sample_if_any(model, x, y), columns), output).figure


class NeuronMaps:
    """The figure of the maps, which `paint` redraws for other weights of the same network."""

    def __init__(self, model: Model, plane: Plane, output: int = 0) -> None:
        self.model, self.plane, self.output = member(model, 0), plane, Output(model, output)
        self.size = GRID if is_flat(model) else GRID // 2  # a slice has little detail
        self.x = plane.inputs_at(plane.grid(self.size)).astype(dtype_of(model.spec))
        *self.tiers, self.last = tiers_of(self.model, MOST_MAPS)
        if not is_flat(model) and model.spec.hidden:
            del self.tiers[0]  # maps of the inputs of a slice would show nothing but slopes
        self._lay_out(sentences(which_member(model), self._note()))
        self.figure = self.sheet.figure
        self.drawn: list[Artist] = []
        self.paint(self.model.params)

    def _note(self) -> str:
        note = "Each small square shows one neuron on the output's axes."
        if len(self.plane.names) == 2:
            note += " Blue is positive, orange is negative, and the line is where its sum is 0."
        if any(tier.left_out for tier in self.tiers if tier.depth):
            note += " A wide layer shows the neurons with the largest weights."
        return sentences(note, self.plane.caption)

    def _lay_out(self, note: str) -> None:
        """Draw all that does not depend on the weights."""
        tiers, names = self.tiers, self.model.encoding.names
        inputs = [] if tiers[0].depth else [short(names[unit], 18) for unit in tiers[0].units]
        rows = max(len(tier.units) for tier in tiers)
        self.side = min(0.95, 4.9 / rows - SPACE)
        margin = 0.25 + LETTER * max(map(len, inputs), default=1)
        lefts = margin + (self.side + GAP) * np.arange(len(tiers) + 1)
        body = max(rows * (self.side + SPACE), PANEL + 1.2)
        self.sheet = Sheet(tiers, lefts[-1] + PANEL + 0.95, 0.15 + body, note)
        middle = self.sheet.floor + 0.15 + body / 2

        self.corners = []  # of each tier's maps, (units, 2)
        for tier, across in zip(tiers, lefts, strict=False):
            places = (len(tier.units) - 1) / 2 - np.arange(len(tier.units))
            ups = middle + places * (self.side + SPACE) - self.side / 2
            self.corners.append(np.array([(across, up) for up in ups]))
            self._draw_frames(tier, across, ups, inputs)
        self.inlet = np.array([[lefts[-1], middle]])  # where the edges meet the output
        self.surface = Surface(self._panel(lefts[-1], middle - PANEL / 2), self.plane, self.output)
        self.sheet.heading(self.last, lefts[-1] + PANEL / 2)
        for (left, right), across in zip(pairwise([*tiers, self.last]), lefts[1:], strict=True):
            if weights_between(self.model.params, left, right) is None:
                self.sheet.bar(left, right, across - GAP * 0.6, middle, body - 0.4)

    def _draw_frames(self, tier: Tier, across: float, ups: np.ndarray, inputs: list[str]) -> None:
        axes, side = self.sheet.axes, self.side
        self.sheet.heading(tier, across + side / 2)
        for i, up in enumerate(ups):
            frame = Rectangle((across, up), side, side, fill=False, edgecolor=GREY, linewidth=0.6)
            axes.add_patch(frame).set_zorder(3)
            if tier.depth:
                look = plain(6.5, va="top", bbox=backing(1, 0.85), zorder=4)
                axes.text(across + 0.025, up + side - 0.025, str(tier.units[i] + 1), **look)
            else:
                look = plain(9.5, ha="right", va="center")
                axes.text(across - 0.07, up + side / 2, inputs[i], **look)
        if tier.left_out:
            look = plain(8.5, GREY, ha="center", va="top")
            axes.text(across + side / 2, ups[-1] - 0.06, f"+ {tier.left_out:,} more", **look)

    def _panel(self, left: float, bottom: float) -> Axes:
        width, height = self.sheet.figure.get_size_inches()
        place = (left / width, bottom / height, PANEL / width, PANEL / height)
        panel = self.sheet.figure.add_axes(place, facecolor="white")
        panel.tick_params(colors=GREY, labelsize=8.5)
        panel.spines[:].set_color(GREY)
        panel.yaxis.tick_right()
        panel.yaxis.set_label_position("right")
        return panel

    def paint(self, params: Params) -> None:
        for artist in self.drawn:
            artist.remove()
        tiers, logits = self._values(params)
        self.drawn = self.surface.paint(np.asarray(self.model.head.estimate(jnp.asarray(logits))))
        for tier, corners, values in zip(self.tiers, self.corners, tiers, strict=True):
            for i, corner in enumerate(corners):
                sums = values.sums[:, i] if self._has_boundaries(tier) else None
                self._draw_map(corner, values.activations[:, i], sums)
        self._draw_edges(params)

    def _values(self, params: Params) -> tuple[list[LayerValues], np.ndarray]:
        """Each tier's values (points, units shown), and the last layer's sums."""
        shown: dict[Tier, list[np.ndarray]] = {tier: [] for tier in self.tiers if tier.depth}
        logits = []
        for layers in traces(replace(self.model, params=params), self.x):
            logits.append(layers[-1].sums)
            for tier, batches in shown.items():
                batches.append(np.stack([a[:, tier.units] for a in layers[tier.depth - 1]]))
        tiers = [LayerValues(*np.concatenate(batches, axis=1)) for batches in shown.values()]
        if not self.tiers[0].depth:
            inputs = self.x[:, self.tiers[0].units]
            tiers.insert(0, LayerValues(inputs, inputs))
        return tiers, np.concatenate(logits)

    def _has_boundaries(self, tier: Tier) -> bool:
        """Under a layer norm, a gate or a softmax, a neuron's sum does not decide its value."""
        if not tier.depth:
            return False
        layer = self.model.spec.hidden[tier.depth - 1]
        return not (layer.layer_norm is True or layer.gated or layer.activation.name == "softmax")

    def _draw_map(self, corner: np.ndarray, values: np.ndarray, sums: np.ndarray | None) -> None:
        axes = self.sheet.axes
        across, up = (np.linspace(start, start + self.side, self.size) for start in corner)
        values = values / (np.abs(values).max() or 1)
        if len(self.plane.names) == 1:
            heights = corner[1] + self.side * (0.5 + 0.42 * values)
            self.drawn += axes.plot(across, heights, color=INK, linewidth=1.2)
            return
        colours = SIGNED(0.5 + 0.47 * values.reshape(self.size, -1), bytes=True)
        extent = (across[0], across[-1], up[0], up[-1])
        self.drawn.append(axes.imshow(colours, origin="lower", extent=extent, zorder=1))
        if sums is not None and sums.min() < 0 < sums.max():
            field = sums.reshape(self.size, -1)
            self.drawn.append(axes.contour(across, up, field, [0], colors=INK, linewidths=0.7))

    def _draw_edges(self, params: Params) -> None:
        along = np.linspace(0, 1, 16)
        bend = np.column_stack([along, along**2 * (3 - 2 * along)])  # a smoothstep
        for i, (left, right) in enumerate(pairwise([*self.tiers, self.last])):
            weights = weights_between(params, left, right)
            if weights is None:
                continue
            if right is not self.last:
                stops = self.corners[i + 1] + np.array([0, self.side / 2])
            elif isinstance(self.model.head, Softmax):  # every unit has a part in the picture
                stops = self.inlet + np.outer(np.linspace(1, -1, len(right.units)), [0, PANEL / 3])
            else:
                stops = self.inlet
                weights = np.asarray(params["layers"][-1]["weights"])[left.units, self.output.index]
            starts = self.corners[i] + np.array([self.side, self.side / 2])
            lines = np.array([start + (stop - start) * bend for start in starts for stop in stops])
            self.drawn.append(self.sheet.edges(lines, weights.ravel(), np.abs(weights).max()))
