"""The network as nodes and edges: which layers and neurons there is room for, and their joins."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle
from matplotlib.text import Text
from matplotlib.typing import ColorType

from jaxffn.errors import DataError
from jaxffn.explain.neurons import traces
from jaxffn.network.heads import Binary, Normal
from jaxffn.network.params import Params
from jaxffn.plots import style
from jaxffn.plots.samples import Output
from jaxffn.plots.style import BLUE, GREY, INK, ORANGE, PALE, plain, short
from jaxffn.spec.layers import Layer
from jaxffn.spec.schema import Spec
from jaxffn.tables.sources import Rows
from jaxffn.text import counted, sentences
from jaxffn.workflows.model import Model, member
from jaxffn.workflows.predicting import encode

MOST_LAYERS, MOST_NODES, MOST_NUMBERED_EDGES = 6, 12, 9
LETTER = 0.085  # inches


@dataclass(frozen=True, eq=False)
class Tier:
    """One column of a picture: the inputs, or a layer."""

    depth: int
    """0 for the inputs, and then each layer's number, counted from 1."""
    units: np.ndarray
    """Those that are shown."""
    size: int
    title: str
    detail: str

    @property
    def left_out(self) -> int:
        return self.size - len(self.units)


def tiers_of(model: Model, most: int) -> list[Tier]:
    """Of one network. A wide layer shows the `most` neurons with the largest weights."""
    sizes = model.spec.sizes
    depths = list(range(len(sizes)))
    if len(model.spec.hidden) > MOST_LAYERS:
        depths = depths[: MOST_LAYERS - 1] + depths[-3:]
    tiers = []
    for depth in depths:
        units = np.sort(np.argsort(-_strengths(model, depth), kind="stable")[:most])
        tiers.append(Tier(depth, units, sizes[depth], *_title_and_detail(model.spec, depth)))
    return tiers


def _strengths(model: Model, depth: int) -> np.ndarray:
    """For each unit, the size of its weights in times that of its weights out."""
    layers, size = model.params["layers"], model.spec.sizes[depth]
    if depth == len(layers):
        return np.ones(size)
    outgoing = np.linalg.norm(layers[depth]["weights"], axis=1)
    if depth:
        return outgoing * np.linalg.norm(layers[depth - 1]["weights"], axis=0)
    stage = model.spec.embedding
    if not stage:
        return outgoing
    outgoing = outgoing * np.abs(np.asarray(model.params["embedding"]["scale"]))
    # An embedding passes the inputs on first, and the values of the codes last.
    of_codes = outgoing[len(outgoing) - stage.looked_up :]
    of_codes = of_codes.reshape(len(stage.categories), stage.category_units)
    return np.append(outgoing[: size - len(of_codes)], np.linalg.norm(of_codes, axis=1))


def _title_and_detail(spec: Spec, depth: int) -> tuple[str, str]:
    size = f"{spec.sizes[depth]:,}"
    if not depth:
        return "inputs", size
    layer = spec.layers[depth - 1]
    norm = {False: [], True: ["layer norm"], "before": ["inputs normalised"]}[layer.layer_norm]
    if not isinstance(layer, Layer):
        return "output", "\n".join([f"{size} × {spec.output_activation.name}", *norm])
    lines = [f"{size} × {'gated ' if layer.gated else ''}{layer.activation.name}", *norm]
    if layer.residual:
        first = depth - layer.residual
        lines.append(f"residual: + hidden {first}" if first else "residual: + inputs")
    return f"hidden {depth}", "\n".join(lines)


def weights_between(params: Params, left: Tier, right: Tier) -> np.ndarray | None:
    """(left, right) weights, or None where something stands between the two."""
    if right.depth != left.depth + 1 or (not left.depth and "embedding" in params):
        return None
    return np.asarray(params["layers"][left.depth]["weights"])[np.ix_(left.units, right.units)]


def which_member(model: Model) -> str:
    return f"This is the first of {model.members} members." if model.members else ""


class Sheet:
    """A figure of tiers, whose coordinates are inches from its lower left corner."""

    def __init__(
        self, tiers: Sequence[Tier], width: float, body: float, note: str, ax: Axes | None
    ) -> None:
        """`body` is the height between `floor`, which is above the note, and the headings."""
        note = style.wrapped(note, width)
        self.floor = 0.25 + 0.15 * (note.count("\n") + 1)
        headings = 0.5 + 0.14 * max(tier.detail.count("\n") for tier in tiers)
        self.height = self.floor + body + headings
        self._is_own = ax is None
        if ax is None:
            ax = style.Picture((width, self.height), facecolor="white").add_axes((0, 0, 1, 1))
        self.figure, self.axes = style.figure_of(ax), ax
        ax.set(xlim=(0, width), ylim=(0, self.height), autoscale_on=False, aspect="equal")
        self.axes.set_axis_off()
        self.axes.text(0.12, 0.1, note, va="bottom", gid=style.NOTE, **plain(8.5, GREY))

    def finished(self, *insets: Axes) -> Figure:
        """On a user's axes, the text shrinks with the drawing, and has no say in the layout."""
        if not self._is_own:
            self.axes.apply_aspect()
            scale = min(self.axes.bbox.height / self.figure.dpi / self.height, 1)
            for axes in (self.axes, *insets):
                for text in axes.findobj(Text):
                    text.set(fontsize=float(text.get_fontsize()) * scale, in_layout=False)
            for inset in insets:
                inset.tick_params(labelsize=8.5 * scale)
                inset.set_in_layout(False)
        return self.figure

    def heading(self, tier: Tier, across: float) -> None:
        up = self.height - 0.27
        self.axes.text(
            across, up, tier.title, ha="center", va="bottom", **plain(9.5, weight="bold")
        )
        self.axes.text(across, up - 0.03, tier.detail, ha="center", va="top", **plain(8.5, GREY))

    def edges(self, lines: np.ndarray, weights: np.ndarray, largest: float) -> LineCollection:
        """Lines (n, points, 2): blue if positive and orange if not, and thickest at `largest`."""
        order = np.argsort(np.abs(weights))
        order = order[weights[order] != 0]
        size = np.minimum(np.abs(weights[order]) / (largest or 1), 1)
        thinning = min(1, 6 / max(len(order), 1) ** 0.5)
        colours = [BLUE if weight > 0 else ORANGE for weight in weights[order]]
        widths = 0.2 + (0.4 + 2.1 * size) * thinning
        drawn = LineCollection(
            list(lines[order]), colors=colours or PALE, linewidths=widths, zorder=0.5
        )
        if len(order):
            faintest = 0.55 if len(order) < 12 else 0.15
            drawn.set_alpha(faintest + (0.85 - faintest) * size)
        self.axes.add_collection(drawn, autolim=False)
        return drawn

    def bar(self, left: Tier, right: Tier, across: float, up: float, height: float) -> None:
        """It stands for the embedding, or for the layers that there is no room for."""
        skipped = right.depth - left.depth - 1
        name = counted(skipped, "more layer") if skipped else "scale and embed"
        reach, sides = max(height / 2, 0.62), [across - 0.12, across + 0.12]
        self.axes.fill_between(sides, up - reach, up + reach, color="#e9ecef")
        self.axes.text(across, up, name, rotation=90, ha="center", va="center", **plain(9))


def network(model: Model, x: Rows | None = None, *, ax: Axes | None = None) -> Figure:
    """The diagram: edges are blue if positive and orange if negative, and thicker if larger.

    Args:
        x: One row, as `ffn.predict` takes it. Each node then shows its value for that row.
    """
    first = member(model, 0)
    tiers = tiers_of(first, MOST_NODES)
    values = None if x is None else _values(first, x)
    inputs = [short(model.encoding.names[unit]) for unit in tiers[0].units]
    outputs = [short(_output_name(model, unit)) for unit in tiers[-1].units.tolist()]

    left, right = (max(0.6, 0.42 + LETTER * max(map(len, names))) for names in (inputs, outputs))
    gap = max(1.25, min(2.2, 4.4 / (len(tiers) - 1)))
    width = max(4.6, left + right + gap * (len(tiers) - 1))
    slots = [min(tier.size, MOST_NODES + 1) for tier in tiers]  # the last may say how many more
    pitch, radius = 0.8, 0.21
    if max(slots) > 4:
        pitch, radius = 0.42, 0.18 if values else 0.16
    sheet = Sheet(tiers, width, (max(slots) + 1) * pitch, _note(model, tiers, bool(values)), ax)

    middle, nodes = sheet.floor + (max(slots) / 2 + 1) * pitch, []
    for i, across in enumerate(np.linspace(left, width - right, len(tiers))):
        tier, ups = tiers[i], middle + pitch * ((slots[i] - 1) / 2 - np.arange(slots[i]))
        nodes.append(np.array([(across, up) for up in ups[: len(tier.units)]]))
        sheet.heading(tier, across)
        _draw_nodes(sheet, tier, nodes[i], radius, values[tier.depth] if values else None)
        if tier.left_out:
            more = f"+ {tier.left_out:,} more"
            sheet.axes.text(across, ups[-1], more, ha="center", va="center", **plain(8.5, GREY))
    for pair, ends in zip(pairwise(tiers), pairwise(nodes), strict=True):
        _join(sheet, first.params, pair, ends, sheet.floor + pitch / 2, radius)
    for name, (across, up) in zip(inputs, nodes[0], strict=True):
        sheet.axes.text(across - radius - 0.07, up, name, ha="right", va="center", **plain(9.5))
    for name, (across, up) in zip(outputs, nodes[-1], strict=True):
        sheet.axes.text(across + radius + 0.07, up, name, ha="left", va="center", **plain(9.5))
    return sheet.finished()


def _values(model: Model, row: Rows) -> list[np.ndarray]:
    """The values (units,) at each depth."""
    x = encode(model, row)
    if len(x) != 1:
        raise DataError(f"The diagram shows the values of one row, but got {len(x):,} rows.")
    return [x[0], *(layer.activations[0] for layer in next(traces(model, x)))]


def _output_name(model: Model, unit: int) -> str:
    if isinstance(model.head, Normal) and unit >= model.head.width:
        return f"log deviation of {Output(model, unit - model.head.width).name}"
    if model.spec.task != "classification":
        return Output(model, unit).name
    output = Output(model)
    label = output.classes[1 if isinstance(model.head, Binary) else unit]
    return label if isinstance(label, str) else f"{output.name} = {label}"


def _note(model: Model, tiers: Sequence[Tier], has_values: bool) -> str:
    notes = ["Blue weights are positive and orange ones negative; thicker is larger."]
    if any(layer.bias for layer in model.spec.layers):
        notes.append("A square is the constant 1, whose weights are the biases.")
    if any(tier.left_out for tier in tiers[:-1]):
        notes.append("A wide layer shows the nodes with the largest weights.")
    if any(layer.gated for layer in model.spec.hidden):
        notes.append("The weights of gates are not drawn.")
    if has_values and not model.encoding.identity:
        notes.append("Values are the network's own, after scaling.")
    return sentences(which_member(model), *notes)


def _rounded(value: float) -> str:
    digits = 3 if 1 <= abs(value) < 1000 else 2
    text = f"{value + 0.0:.{digits}g}"  # not -0
    return text.replace("e+0", "e").replace("e-0", "e-").replace("-", "−")


def _draw_nodes(
    sheet: Sheet, tier: Tier, points: np.ndarray, radius: float, values: np.ndarray | None
) -> None:
    for unit, (across, up) in zip(tier.units, points, strict=True):
        fill: ColorType = "white"
        label = f"#{unit + 1}" if tier.title.startswith("hidden") else ""
        if values is not None:
            fill = style.SIGNED(0.5 + 0.25 * values[unit] / max(np.abs(values).max(), 1))
            label = _rounded(round(float(values[unit]), 2))
        node = Circle((across, up), radius, facecolor=fill, edgecolor=INK, linewidth=0.9)
        size = min(9.5, 175 * radius / max(len(label), 3.3))
        sheet.axes.add_patch(node)
        sheet.axes.text(across, up, label, ha="center", va="center_baseline", **plain(size))


def _join(
    sheet: Sheet,
    params: Params,
    tiers: tuple[Tier, Tier],
    nodes: tuple[np.ndarray, np.ndarray],
    floor: float,
    radius: float,
) -> None:
    """The edges between two tiers' nodes (units, 2), and those from a bias node at `floor`."""
    (left, right), (starts, stops) = tiers, nodes
    axes, layer = sheet.axes, params["layers"][right.depth - 1]
    weights = weights_between(params, left, right)
    is_direct, across, largest = weights is not None, starts[0, 0], 0.0
    if weights is None:
        across = (starts[0, 0] + stops[0, 0]) / 2
        ups = np.concatenate([starts[:, 1], stops[:, 1]])
        sheet.bar(left, right, across, (ups.max() + ups.min()) / 2, np.ptp(ups) + 0.2)
        for start, up in (*starts, *stops):
            axes.plot([start, across], [up, up], color=PALE, zorder=0)
        starts, weights = starts[:0], np.zeros((0, len(stops)))
        largest = np.abs(np.asarray(layer["weights"])).max()  # lest the biases alone look large
    if "bias" in layer:
        side = 1.5 * radius
        corner = (across - side / 2, floor - side / 2)
        axes.add_patch(Rectangle(corner, side, side, facecolor="#f1f3f5", edgecolor=GREY))
        axes.text(across, floor, "1", ha="center", va="center_baseline", **plain(9, GREY))
        starts = np.vstack([starts, [across, floor]])
        weights = np.vstack([weights, np.asarray(layer["bias"])[right.units]])
    lines = np.array([(start, stop) for start in starts for stop in stops]).reshape(-1, 2, 2)
    sheet.edges(lines, weights.ravel(), np.abs(weights).max(initial=largest))
    if is_direct and weights.size <= MOST_NUMBERED_EDGES:
        for line, weight in zip(lines, weights.ravel().tolist(), strict=True):
            _number_edge(sheet, line, weight)


def _number_edge(sheet: Sheet, line: np.ndarray, weight: float) -> None:
    if weight:
        colour = BLUE if weight > 0 else style.DARK_ORANGE
    else:
        colour = GREY
        sheet.axes.plot(*line.T, ":", color=PALE, linewidth=1, zorder=0)
    across, up = 0.78 * line[0] + 0.22 * line[1]
    look = plain(9, colour, ha="center", va="center", bbox=style.backing(1))
    sheet.axes.text(across, up, _rounded(weight), **look)
