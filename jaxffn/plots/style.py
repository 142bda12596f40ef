"""Colours that colour-blind readers can tell apart, and text that stays text."""

import io
import math
import textwrap
from collections.abc import Sequence
from functools import cache
from typing import Any

from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from jaxffn.errors import SpecError

BLUE, ORANGE, INK, GREY, PALE = "#0072b2", "#e08a00", "#1f2933", "#616e7c", "#d5dae0"
DARK_ORANGE = "#a35f00"  # for text
SIGNED = LinearSegmentedColormap.from_list("signed", [ORANGE, "white", BLUE])
CLASS_COLOURS = (
    *(ORANGE, BLUE, "#009e73", "#cc79a7", "#56b4e9"),
    *("#d55e00", "#332288", "#999933", "#882255", "#555555"),
)
MARKERS = "os^DvPX"
NOTE = "note"
"""The id of the text at the foot of a figure."""

_WIDER_FONTS = ("Noto Sans CJK JP", "Hiragino Sans", "Arial Unicode MS", "Microsoft YaHei")


@cache
def _families() -> list[str]:
    installed = set(font_manager.get_font_names())
    return ["DejaVu Sans", *(name for name in _WIDER_FONTS if name in installed)]


def plain(size: float = 10, colour: str = INK, **more: object) -> dict[str, Any]:
    """Text properties under which a name such as `$x$` is drawn as it is written."""
    literal = {"parse_math": False, "usetex": False}
    return literal | {"fontfamily": _families(), "fontsize": size, "color": colour} | more


def backing(pad: float, alpha: float | None = None) -> dict[str, Any]:
    """A white box behind text that lies on a drawing."""
    return {"facecolor": "white", "linewidth": 0, "pad": pad, "alpha": alpha}


def short(name: object, most: int = 30) -> str:
    """One line that keeps both ends of a long name, since either may tell it from the next."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def wrapped(note: str, inches: float) -> str:
    return textwrap.fill(note, int(inches * 14.5), break_on_hyphens=False)


class Picture(Figure):
    """A figure that a notebook shows whatever its backend is."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def chart(
    title: str, note: str, ax: Axes | None, size: tuple[float, float] = (5, 4.2)
) -> tuple[Figure, Axes]:
    """A figure with one pair of axes, a title, and a note on what is drawn; or the user's axes."""
    if ax is not None:
        figure, axes = figure_of(ax), ax
        axes.set_title(title, loc="left", **plain(10, weight="bold"))
    else:
        figure = Picture(size, layout="constrained", facecolor="white")
        axes = figure.add_subplot(facecolor="white")
        figure.suptitle(title, x=0.02, ha="left", weight="bold", **plain(11.5))
        if note:
            figure.supxlabel(
                wrapped(note, size[0]), x=0.02, ha="left", gid=NOTE, **plain(8.5, GREY)
            )
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(GREY)
    axes.tick_params(colors=GREY, labelsize=9)
    return figure, axes


def figure_of(ax: Axes) -> Figure:
    if not isinstance(ax, Axes):
        raise SpecError(f"`ax` takes a matplotlib Axes, not a {type(ax).__name__}.")
    return ax.figure.figure  # which is the whole one, if that is a subfigure


def name_axes(axes: Axes, across: str, up: str) -> None:
    axes.set_xlabel(short(across, 50), **plain())
    axes.set_ylabel(short(up, 44), **plain())


def legend(axes: Axes, handles: Sequence[Artist], names: Sequence[object], title: str = "") -> None:
    """A legend above the axes, where it hides nothing."""
    labels = [short(name) for name in names]
    across = max(1, 44 // (max(map(len, labels)) + 5))
    order = sorted(range(len(labels)), key=lambda i: i % across)  # to be read along the rows
    labels = [labels[i] for i in order]
    box = axes.legend(
        [handles[i] for i in order],
        ["?"] * len(labels),  # matplotlib would drop a name that starts with an underscore
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=across,
        alignment="left",
        frameon=False,
        borderaxespad=0,
        handlelength=1.2,
        handletextpad=0.4,
        columnspacing=1.2,
    )
    box.set_title(short(title, 44))
    box.get_title().set(**plain(9, GREY))
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, **plain(9))
    heading = axes.get_title("left")
    if heading:  # on a user's axes, where it must make room
        lines = math.ceil(len(labels) / across) + bool(title)
        axes.set_title(heading, loc="left", pad=8 + 14 * lines, **plain(10, weight="bold"))
