"""A map of each neuron over the inputs, laid out as the network is."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.transforms import Bbox

from jaxffn.network.heads import Softmax
from jaxffn.network.params import Params
from jaxffn.plots.diagram import LETTER, Sheet, Tier, weights_between
from jaxffn.plots.samples import sample_if_any
from jaxffn.plots.scene import Scene, remarks_of, surveyed
from jaxffn.plots.style import GREY, INK, SIGNED, backing, plain, short
from jaxffn.plots.surfaces import Surface, plane_of
from jaxffn.tables.sources import Rows
from jaxffn.text import sentences
from jaxffn.workflows.model import Model

MOST_MAPS = 8
SPACE, GAP, PANEL = 0.07, 0.62, 3.0  # inches: between maps, between layers, and the output's side


def neuron_maps(
    model: Model,
    x: Rows | None = None,
    y: Rows | None = None,
    *,
    columns: Sequence[str] | None = None,
    output: int = 0,
    ax: Axes | None = None,
) -> Figure:
    """Each neuron's value and boundary, and then the output's. Arguments are as for `regions`."""
    sample = sample_if_any(model, x, y)
    scene = Scene(model, plane_of(model, sample, columns), output, MOST_MAPS)
    _, found = surveyed(sample)
    drawn = _NeuronMaps(scene, remarks_of(found), ax)
    return drawn.sheet.finished(drawn.panel)


class _NeuronMaps:
    def __init__(self, scene: Scene, remarks: dict[tuple[int, int], str], ax: Axes | None) -> None:
        self.model, self.plane, self.output = scene.model, scene.plane, scene.output
        self.tiers, self.last = scene.tiers, scene.last
        self.size, self.remarks = scene.size, remarks
        self._lay_out(sentences(scene.maps_note, scene.output_note), ax)
        maps, estimate, wrong = scene.values(self.model.params)
        Surface(self.panel, self.plane, self.output, wrong).paint(estimate)
        for corners, (values, sums) in zip(self.corners, maps, strict=True):
            for i, corner in enumerate(corners):
                self._draw_map(corner, values[:, i], None if sums is None else sums[:, i])
        self._draw_edges(self.model.params)

    def _lay_out(self, note: str, ax: Axes | None) -> None:
        tiers, names = self.tiers, self.model.encoding.names
        inputs = [] if tiers[0].depth else [short(names[unit], 18) for unit in tiers[0].units]
        rows = max(len(tier.units) for tier in tiers)
        self.side = min(0.95, 4.9 / rows - SPACE)
        margin = 0.25 + LETTER * max(map(len, inputs), default=1)
        lefts = margin + (self.side + GAP) * np.arange(len(tiers) + 1)
        body = max(rows * (self.side + SPACE), PANEL + 1.2)
        self.sheet = Sheet(tiers, lefts[-1] + PANEL + 0.95, 0.15 + body, note, ax)
        middle = self.sheet.floor + 0.15 + body / 2

        self.corners = []  # of each tier's maps, (units, 2)
        for tier, across in zip(tiers, lefts, strict=False):
            places = (len(tier.units) - 1) / 2 - np.arange(len(tier.units))
            ups = middle + places * (self.side + SPACE) - self.side / 2
            self.corners.append(np.array([(across, up) for up in ups]))
            self._draw_frames(tier, across, ups, inputs)
        self.inlet = np.array([[lefts[-1], middle]])  # where the edges meet the output
        self.panel = self._panel(lefts[-1], middle - PANEL / 2)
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
            remark = self.remarks.get((tier.depth, int(tier.units[i])))
            if remark:
                veil = Rectangle((across, up), side, side, color="white", alpha=0.7, linewidth=0)
                axes.add_patch(veil).set_zorder(2.5)
                look = plain(7.5, ha="center", va="center", zorder=4)
                axes.text(across + side / 2, up + side / 2, remark, **look)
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
        sheet = self.sheet.axes

        def place(*_: object) -> Bbox:  # it follows the sheet, wherever a layout puts that
            sheet.apply_aspect()
            on_sheet = Bbox.from_bounds(left, bottom, PANEL, PANEL).transformed(sheet.transData)
            return on_sheet.transformed(sheet.figure.transSubfigure.inverted())

        panel = sheet.figure.add_axes(place().bounds, facecolor="white", axes_locator=place)
        panel.tick_params(colors=GREY, labelsize=8.5)
        panel.spines[:].set_color(GREY)
        panel.yaxis.tick_right()
        panel.yaxis.set_label_position("right")
        return panel

    def _draw_map(self, corner: np.ndarray, values: np.ndarray, sums: np.ndarray | None) -> None:
        axes = self.sheet.axes
        across, up = (np.linspace(start, start + self.side, self.size) for start in corner)
        values = values / (np.abs(values).max() or 1)
        if len(self.plane.names) == 1:
            heights = corner[1] + self.side * (0.5 + 0.42 * values)
            axes.plot(across, heights, color=INK, linewidth=1.2)
            return
        colours = SIGNED(0.5 + 0.47 * values.reshape(self.size, -1), bytes=True)
        extent = (across[0], across[-1], up[0], up[-1])
        axes.imshow(colours, origin="lower", extent=extent, zorder=1)
        if sums is not None and sums.min() < 0 < sums.max():
            field = sums.reshape(self.size, -1)
            axes.contour(across, up, field, [0], colors=INK, linewidths=0.7)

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
            self.sheet.edges(lines, weights.ravel(), np.abs(weights).max())
