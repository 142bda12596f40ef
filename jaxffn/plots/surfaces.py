"""A model's answers over a plane through its inputs, with the rows on top."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxffn.data.encoding import Encoding
from jaxffn.data.statistics import principal_components, principal_components_of, sums_of_products
from jaxffn.errors import DataError
from jaxffn.plots import style
from jaxffn.plots.samples import Output, Sample, sample_if_any
from jaxffn.plots.style import BLUE, CLASS_COLOURS, GREY, INK, MARKERS, ORANGE, plain, short
from jaxffn.tables.sources import Rows
from jaxffn.tables.table import Column, Table
from jaxffn.text import sentences, suggest
from jaxffn.workflows.model import Model
from jaxffn.workflows.predicting import predictor

GRID, SHADES = 160, 25
FEW_ROWS, MOST_DOTS = 20, 1500
REACH = np.array([-2.5, 2.5])  # in deviations from the centre, where no dots decide the axes


def regions(
    model: Model,
    x: Rows | None = None,
    y: Rows | None = None,
    *,
    columns: Sequence[str] | None = None,
    output: int = 0,
    ax: Axes | None = None,
) -> Figure:
    """Decision regions, or the contours of an amount, with the rows on top.

    Args:
        x, y: As for `ffn.evaluate`. Only principal components cannot do without rows.
        columns: The two axes, or one for a curve. If None: the model's one or two columns of
            numbers, or else the first two principal components.
        output: Which of several targets or labels.
        ax: Axes of your own to draw on, as every picture takes.
    """
    return draw_regions(model, plane_of(model, sample_if_any(model, x, y), columns), output, ax)


@dataclass(frozen=True, eq=False)
class Plane:
    """A flat slice through a model's inputs. It has two axes, or one for a curve."""

    names: tuple[str, ...]
    limits: np.ndarray  # (axes, 2)
    inputs_at: Callable[[np.ndarray], np.ndarray]
    """From points (n, axes) to the network's inputs."""
    note: str
    dots: np.ndarray | None
    """Where the sample's rows lie, (rows, axes)."""
    sample: Sample | None = None

    @property
    def caption(self) -> str:
        return sentences(f"Dots: {self.sample}." if self.sample else None, self.note)

    @property
    def is_slice(self) -> bool:
        """Whether rows may lie off it, and so get other answers than it shows."""
        return bool(self.note)

    def ticks(self, size: int) -> list[np.ndarray]:
        """So many even steps along each axis."""
        return [np.linspace(low, high, size) for low, high in self.limits]

    def grid(self, size: int) -> np.ndarray:
        """Points (size ** axes, axes), row by row from the bottom."""
        return np.column_stack([axis.ravel() for axis in np.meshgrid(*self.ticks(size))])


def is_flat(model: Model) -> bool:
    """Whether one picture holds all that the model does."""
    encoding = model.encoding
    return _has_own_axes(encoding) or (encoding.basis is not None and encoding.width <= 2)


def _has_own_axes(encoding: Encoding) -> bool:
    kinds = encoding.columns.values()
    return len(kinds) <= 2 and set(kinds) <= {"number", "boolean"}


def plane_of(
    model: Model, sample: Sample | None, columns: Sequence[str] | None = None, dots: bool = True
) -> Plane:
    """Without `dots`, nothing depends on a single row: not even the limits of the axes."""
    encoding = model.encoding
    sample = sample.at_most(MOST_DOTS) if sample else None
    table = sample.table if sample else None
    if columns is not None:
        plane = column_plane(encoding, _checked(encoding, columns), table)
    elif _has_own_axes(encoding):
        plane = column_plane(encoding, tuple(encoding.columns), table)
    else:
        plane = _component_plane(encoding, table)
    return framed(plane, sample, dots and Output(model).has_targets)


def framed(plane: Plane, sample: Sample | None, dots: bool = True) -> Plane:
    """With limits that suit its rows."""
    if plane.dots is None:
        return plane
    each = zip(plane.dots.T, plane.limits, strict=True)
    limits = np.array([_limits(values, default, dots) for values, default in each])
    if dots:
        return replace(plane, limits=limits, sample=sample)
    return replace(plane, limits=limits, dots=None)


def _limits(values: np.ndarray, default: np.ndarray, dots: bool) -> np.ndarray:
    values = values[~np.isnan(values)]
    are_many = len(values) > FEW_ROWS
    if dots and len(values):
        low, high = values.min(), values.max()
    elif are_many:
        low, high = values.mean() + REACH * values.std()
    else:
        return default
    share = 0.06 if are_many else 0.3
    margin = share * (high - low) or max(abs(low) / 10, 1)
    return np.array([low - margin, high + margin])


def _checked(encoding: Encoding, columns: Sequence[str]) -> tuple[str, ...]:
    names = (columns,) if isinstance(columns, str) else tuple(columns)
    numeric = [name for name, kind in encoding.columns.items() if kind in ("number", "boolean")]
    if len(names) not in (1, 2) or len(set(names)) < len(names):
        raise DataError(f"`columns` takes one name, or two different ones, not {names}.")
    for name in names:
        if name not in numeric:
            hint = suggest(name, numeric)
            raise DataError(f"The model has no column of numbers {name!r}. {hint}")
    return names


def column_plane(encoding: Encoding, names: tuple[str, ...], table: Table | None) -> Plane:
    """Vary some columns, and hold each of the others at a typical value."""
    held = {name: _typical(encoding, name, table) for name in encoding.columns if name not in names}

    def inputs_at(points: np.ndarray) -> np.ndarray:
        columns = {name: column.take(np.zeros(len(points), int)) for name, column in held.items()}
        columns |= {name: Column("number", points[:, i]) for i, name in enumerate(names)}
        return encoding.inputs(Table("the grid", columns, range(len(points))))

    note = ""
    if held:
        how = "their medians or commonest values" if table else "fixed values"
        note = f"The other columns are held at {how}, so a row's own answer may differ."
    scaling = [_center_and_scale(encoding, name) for name in names]
    limits = np.array([center + REACH * scale for center, scale in scaling])
    dots = np.column_stack([table.numbers(name) for name in names]) if table else None
    return Plane(names, limits, inputs_at, note, dots)


def _center_and_scale(encoding: Encoding, name: str) -> tuple[float, float]:
    """A column's, in training. Unscaled, the unit interval is in the middle."""
    for i, number in enumerate(encoding.numbers):
        if number.source == name and number.part in ("value", "days") and not encoding.identity:
            return encoding.origin[i] + encoding.center[i], encoding.scale[i]
    return 0.5, 1.0


def _typical(encoding: Encoding, name: str, table: Table | None) -> Column:
    """One cell: the column's median or commonest value or, without rows, a fixed one."""
    if encoding.columns[name] == "category":
        (known,) = (one.categories for one in encoding.category_columns if one.source == name)
        labels = list(known[:1])
        if table:
            column = table.column(name).as_category()
            counts = column.counts()
            labels = [column.labels[int(counts.argmax())]] if counts.any() else []
        return Column.of_labels(np.zeros(1, np.int32), labels or [None])
    value, _ = _center_and_scale(encoding, name)
    if table and not table.column(name).missing.all():
        value = float(np.nanquantile(table.numbers(name), 0.5, method="lower"))
    return Column("number", np.array([value]))


def _component_plane(encoding: Encoding, table: Table | None) -> Plane:
    """The plane that lies closest to the encoded rows."""
    width = encoding.width - len(encoding.code_sizes)
    if not width:
        raise DataError(
            "Every input is an embedded category, so there are no axes to draw on. "
            "ffn.importance shows what the model uses."
        )
    count, x = min(2, width), encoding.inputs(table)[:, :width] if table else None
    if encoding.basis is not None:
        mean, basis = np.zeros(width), np.eye(width, count)
    elif x is None or len(x) < 2:
        raise DataError(
            f"The model's {width:,} inputs do not fit on two axes. Pass rows, to draw it on their "
            "principal components, or choose one or two `columns`."
        )
    elif len(x) <= width:
        mean, basis = principal_components_of(x, count)
    else:
        mean, basis = principal_components(sums_of_products([x], x.mean(0)), x.mean(0), count)
    dots, share, note = None, "", ""
    if x is not None:
        dots, variance = (x - mean) @ basis, x.var(0).sum()
        if variance:
            share = f", with {dots.var(0).sum() / variance:.0%} of their variance"
    if encoding.width > count:
        inputs = f"{encoding.width:,} inputs{share}"
        note = f"This is a slice through {inputs}, so a row's own answer may differ."
    names = tuple(f"principal component {number + 1}" for number in range(count))
    limits = np.tile(REACH, (count, 1))

    def inputs_at(points: np.ndarray) -> np.ndarray:
        others = np.full((len(points), len(encoding.code_sizes)), -1)
        return np.hstack([points @ basis.T + mean[None], others])

    return Plane(names, limits, inputs_at, note, dots)


def draw_regions(model: Model, plane: Plane, index: int = 0, ax: Axes | None = None) -> Figure:
    output, run, grid = Output(model, index), predictor(model), plane.grid(GRID)
    blocks = (plane.inputs_at(grid[rows]) for rows in model.encoding.blocks(len(grid)))
    estimate = np.concatenate([run(x.astype(run.dtype), "estimate") for x in blocks])
    wrong = wrong_rows(output, plane, plane.sample.outcome.estimate if plane.sample else None)
    note = sentences(key_of(output, plane), plane.caption)
    figure, axes = style.chart(title_of(output, plane), note, ax, (5, 4.9))
    Surface(axes, plane, output, wrong).paint(estimate)
    return figure


def title_of(output: Output, plane: Plane) -> str:
    title = "Decision regions" if output.classes and len(plane.names) == 2 else "Predictions"
    return f"{title} on one slice of the inputs" if plane.is_slice else title


def key_of(output: Output, plane: Plane) -> str:
    """How to read the regions."""
    if not output.classes or len(plane.names) == 1:
        return ""
    rings = "A ring marks a row that the model gets wrong." if plane.sample else ""
    if plane.sample and plane.is_slice:
        rings = "Only ringed rows are wrong, whatever colour lies under a dot."
    return sentences("" if output.is_sharp else "Paler is less sure.", rings)


def wrong_rows(output: Output, plane: Plane, estimate: np.ndarray | None) -> np.ndarray:
    """The places of the plane's rows whose own estimates give another class than theirs."""
    if estimate is None or not (plane.sample and output.classes):
        return np.arange(0)
    return np.flatnonzero(output.leaning(estimate).argmax(1) != output.actual(plane.sample.y))


class Surface:
    """One output over a plane. `wrong` are the places of the rows to ring."""

    def __init__(self, axes: Axes, plane: Plane, output: Output, wrong: np.ndarray) -> None:
        self.wrong = wrong
        self.axes, self.plane, self.output = axes, plane, output
        self.actual = output.actual(plane.sample.y) if plane.sample and output.has_targets else None
        self.scale: Normalize | None = None
        axes.set_xlim(*plane.limits[0])
        if len(plane.names) == 2:
            style.name_axes(axes, *plane.names)
            axes.set_ylim(*plane.limits[1])
        elif output.classes:
            style.name_axes(axes, plane.names[0], f"probability of {output.name}")
        else:
            style.name_axes(axes, plane.names[0], output.name)
        if 0 < len(output.classes) <= len(CLASS_COLOURS):
            handles = [
                Line2D([], [], linestyle="", **look_of(k)) for k in range(len(output.classes))
            ]
            style.legend(axes, handles, output.classes, output.name)

    def paint(self, estimate: np.ndarray) -> None:
        """Draw estimates (points, units) on the plane's grid, and the rows."""
        output, size = self.output, round(len(estimate) ** 0.5)
        if len(self.plane.names) == 1:
            self._curves(output.predicted(estimate))
        elif output.classes:
            self._regions(output.leaning(estimate).reshape(size, size, -1))
        else:
            self._contours(output.predicted(estimate).reshape(size, size))

    def _curves(self, predicted: np.ndarray) -> None:
        axes, dots, actual = self.axes, self.plane.dots, self.actual
        (across,) = self.plane.ticks(len(predicted))
        if not self.output.classes:
            axes.plot(across, predicted, color=ORANGE, linewidth=2, zorder=3)
            if dots is not None and actual is not None:
                axes.scatter(dots, actual, 12, BLUE, alpha=0.6, linewidths=0)
            return
        for k, curve in enumerate(np.exp(predicted.T)):
            axes.plot(across, curve, color=look_of(k)["color"], linewidth=2, zorder=3)
        if dots is not None and actual is not None:  # a row for each class, below the curves
            self._dots(np.column_stack([dots, -0.05 * (1 + actual)]))
        axes.set_yticks(np.linspace(0, 1, 5))

    def _contours(self, amounts: np.ndarray) -> None:
        self.scale = scale_of(amounts if self.actual is None else self.actual)
        self._add_colour_bar(self.scale)
        self._image(amounts)
        if np.ptp(amounts) > 0:
            thin: dict[str, Any] = {"linewidths": 0.5, "linestyles": "solid", "alpha": 0.6}
            across, up = self.plane.ticks(len(amounts))
            self.axes.contour(across, up, amounts, 8, colors="white", **thin)
        self._dots(self.plane.dots)

    def _add_colour_bar(self, scale: Normalize) -> None:
        strip = self.axes.inset_axes((0, 1.03, 1, 0.035))
        colours = ScalarMappable(scale, "viridis")
        bar = self.axes.figure.colorbar(colours, strip, location="top", extend="both")
        bar.ax.locator_params(nbins=5)
        bar.set_label(short(self.output.name, 44), **plain(9))
        bar.ax.tick_params(colors=GREY, labelsize=8)
        bar.ax.spines[:].set_visible(False)

    def _regions(self, log_p: np.ndarray) -> None:
        """From log probabilities (size, size, classes)."""
        across, up = self.plane.ticks(len(log_p))
        self._image(region_colours(len(self.output.classes))[shades(log_p, self.output)])
        for lead in leads(log_p):
            self.axes.contour(across, up, lead, [0], colors=INK, linewidths=1.1)
        if len(self.output.classes) > len(CLASS_COLOURS):
            self._region_names(log_p.argmax(-1))
        self._dots(self.plane.dots)
        if self.plane.dots is not None and len(self.wrong):
            ring: dict[str, Any] = {"markerfacecolor": "none", "markeredgewidth": 0.9, "zorder": 3}
            self.axes.plot(*self.plane.dots[self.wrong].T, "o", color=INK, markersize=9, **ring)

    def _region_names(self, winners: np.ndarray) -> None:
        """Where colours repeat, regions carry their names: the largest first, if there is room."""
        across, up = self.plane.ticks(len(winners))
        letter = 0.11 * self.axes.figure.dpi * len(across) / self.axes.bbox.width  # in grid cells
        look = plain(9, ha="center", va="center", bbox=style.backing(1.5, 0.85), clip_on=True)
        areas, free = np.bincount(winners.ravel()), np.ones_like(winners, bool)
        for k in np.argsort(-areas).tolist():
            if areas[k] <= winners.size / 200:
                break
            cells, name = np.argwhere(winners == k), short(self.output.classes[k], 14)
            row, column = cells[np.square(cells - cells.mean(0)).sum(1).argmin()]
            tall, wide = int(letter) + 1, int(0.4 * letter * len(name)) + 1
            room = free[max(row - tall, 0) : row + tall, max(column - wide, 0) : column + wide]
            if room.all():
                room[:] = False
                self.axes.text(across[column], up[row], name, **look)

    def _image(self, pixels: np.ndarray) -> None:
        place: dict[str, Any] = {"origin": "lower", "extent": tuple(self.plane.limits.ravel())}
        self.axes.imshow(
            pixels, "viridis", self.scale, aspect="auto", interpolation="bilinear", **place
        )

    def _dots(self, points: np.ndarray | None) -> None:
        if points is None or self.actual is None:
            return
        size = float(np.clip(400 / len(points) ** 0.5, 9, 70))
        look: dict[str, Any] = {"s": size, "edgecolors": "white", "linewidths": 0.4, "zorder": 2.5}
        across, up = points.T
        if not self.output.classes:
            self.axes.scatter(across, up, c=self.actual, cmap="viridis", norm=self.scale, **look)
            return
        kinds = self.actual % (len(CLASS_COLOURS) * len(MARKERS))
        for k in sorted(np.unique(kinds), key=lambda k: -np.sum(kinds == k)):  # the commonest first
            self.axes.scatter(across[kinds == k], up[kinds == k], **look_of(k), **look)


def scale_of(amounts: np.ndarray) -> Normalize:
    low, high = np.nanmin(amounts), np.nanmax(amounts)
    return Normalize(low, high) if low < high else Normalize(low - 1, high + 1)


def look_of(number: int) -> dict[str, Any]:
    """A class's colour and marker."""
    colour = CLASS_COLOURS[number % len(CLASS_COLOURS)]
    return {"color": colour, "marker": MARKERS[number % len(MARKERS)]}


def leads(log_p: np.ndarray) -> Iterator[np.ndarray]:
    """For each class that wins somewhere but the first, a field that is 0 on its boundary."""
    ranked = np.sort(log_p, axis=-1)
    first, second = ranked[..., -1], ranked[..., -2]
    for k in np.unique(log_p.argmax(-1))[1:]:
        yield log_p[..., k] - np.where(log_p[..., k] == first, second, first)


def region_colours(classes: int) -> np.ndarray:
    """(shades, 3): each class's colour in turn, from nearly white to its surest."""
    colours = np.array([to_rgb(colour) for colour in CLASS_COLOURS[:classes]])
    strengths = np.linspace(0.1, 0.34, SHADES)[None, :, None]
    return (1 - strengths * (1 - colours[:, None])).reshape(-1, 3)


def shades(log_p: np.ndarray, output: Output) -> np.ndarray:
    """Places in `region_colours`: the likeliest class's, and paler where the classes are level."""
    classes = log_p.shape[-1]
    sure = 1 if output.is_sharp else (np.exp(log_p.max(-1)) * classes - 1) / (classes - 1)
    shade = np.rint(np.clip(np.nan_to_num(sure), 0, 1) * (SHADES - 1)).astype(int)
    return log_p.argmax(-1) % len(CLASS_COLOURS) * SHADES + shade
