"""Activations, and the slopes that backpropagation multiplies by."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxffn.errors import SpecError
from jaxffn.network.forward import activate
from jaxffn.plots.style import (
    BLUE,
    CLASS_COLOURS,
    GREY,
    ORANGE,
    PALE,
    Picture,
    chart,
    legend,
    plain,
)
from jaxffn.spec.layers import Activation
from jaxffn.spec.loader import load_spec

USUAL = ("relu", "leaky_relu", "gelu", "silu", "sigmoid", "tanh", "softplus", "sin")
SUMS = np.linspace(-4, 4, 400, dtype=np.float32)


def activations(
    names: Sequence[str | Mapping[str, Any]] | str = USUAL, *, ax: Axes | None = None
) -> Figure:
    """Each activation as a line, and its slope as a dashed one.

    Args:
        names: As a spec writes them, such as `tanh` or `{"name": "elu", "alpha": 0.5}`.
        ax: Draw them all on these axes. Otherwise each gets its own.
    """
    names = [names] if isinstance(names, str | Mapping) else names
    chosen = [load_spec({"output": {"activation": name}}).output_activation for name in names]
    if not chosen or any(one.name == "softmax" for one in chosen):
        raise SpecError("Name one activation or more, but not softmax, which takes a whole layer.")
    if ax is not None:
        figure, _ = chart("Activations, and dashed their slopes", "", ax)
        colours = [CLASS_COLOURS[i % len(CLASS_COLOURS)] for i in range(len(chosen))]
        for one, colour in zip(chosen, colours, strict=True):
            _draw(ax, one, colour, colour)
        legend(ax, [Line2D([], [], color=c) for c in colours], [one.name for one in chosen])
        return figure
    across = min(len(chosen), 4)
    down = math.ceil(len(chosen) / across)
    figure = Picture(
        (max(2.2 * across, 4), 0.4 + 2 * down), layout="constrained", facecolor="white"
    )
    figure.suptitle(
        "Activations, and dashed their slopes", x=0.02, ha="left", **plain(11.5, weight="bold")
    )
    for place, one in enumerate(chosen, 1):
        axes = figure.add_subplot(down, across, place)
        axes.set_title(one.name, **plain(10))
        axes.spines[:].set_color(PALE)
        axes.tick_params(colors=GREY, labelsize=8)
        _draw(axes, one, BLUE, ORANGE)
    return figure


def _draw(axes: Axes, activation: Activation, colour: str, slope_colour: str) -> None:
    values, slopes = jax.jvp(lambda z: activate(activation, z), [SUMS], [np.ones_like(SUMS)])
    axes.plot(SUMS, values, color=colour, linewidth=1.8)
    axes.plot(SUMS, slopes, color=slope_colour, linewidth=1.3, linestyle="--")
    axes.grid(color=PALE, linewidth=0.5)
