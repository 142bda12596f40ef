"""How training went, and how good the answers are."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter, MaxNLocator, PercentFormatter, StrMethodFormatter

from jaxffn.errors import SpecError
from jaxffn.explain.importance import affordable_rows, permutation_importance
from jaxffn.network.metrics import as_cost
from jaxffn.plots.samples import Output, Sample, sample_of, scored_sample
from jaxffn.plots.style import BLUE, GREY, INK, ORANGE, chart, legend, name_axes, plain, short
from jaxffn.spec.schema import Task
from jaxffn.spec.variations import variants
from jaxffn.tables.sources import Rows
from jaxffn.text import sentences
from jaxffn.workflows.model import Model, check_model

MOST_CLASSES, MOST_COLUMNS, MOST_DOTS = 30, 15, 3000
BINS = 10


def history(model: Model, *, ax: Axes | None = None) -> Figure:
    """The training and validation loss over the epochs; for an ensemble, each member's."""
    check_model(model)
    log = {name: np.array(values) for name, values in model.history.items()}
    if not len(log.get("loss", ())):
        raise SpecError("This model was not trained by ffn.fit, so it has no learning curves.")
    members = log.get("member", np.zeros(len(log["loss"])))
    runs = [members == number for number in np.unique(members)]
    clock = "epoch" if (np.diff(log["epoch"][runs[0]]) > 0).all() else "step"
    losses, colours = {"training": log["loss"]}, {"training": BLUE, "validation": ORANGE}
    if "validation_loss" in log:
        losses["validation"] = log["validation_loss"]

    figure, axes = chart("Learning curves", _history_note(model, len(runs)), ax)
    width, monitor = max(0.7, 1.6 / len(runs) ** 0.3), model.spec.train.monitor
    for run in runs:
        times = log[clock][run]
        marker = "." if len(times) < 10 else ""
        for name, values in losses.items():
            axes.plot(times, values[run], linewidth=width, marker=marker, color=colours[name])
        if "validation" in losses:
            costs = as_cost(monitor, log[f"validation_{monitor}"][run])
            best = np.nan_to_num(costs, nan=np.inf).argmin()
            axes.plot(times[best], losses["validation"][run][best], "o", color=INK, ms=4, zorder=3)
    drawn = np.concatenate(list(losses.values()))
    if 0 < 30 * np.nanmin(drawn) < np.nanmax(drawn):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(0, 0)))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    name_axes(axes, clock, "loss")
    legend(axes, [Line2D([], [], color=colours[name]) for name in losses], list(losses))
    return figure


def _history_note(model: Model, members: int) -> str:
    notes = [f"One line for each of {members} members."] if members > 1 else []
    if "validation_loss" in model.history:
        dot = f"A dot marks the best validation {model.spec.train.monitor}"
        was_kept = all(spec.train.keep == "best" for spec in variants(model.spec))
        notes.append(f"{dot}, which was kept." if was_kept else f"{dot}.")
    if model.spec.task == "regression" and model.encoding.targets.is_scaled:
        notes.append("The loss is of the scaled target.")
    return sentences(*notes)


def _require(model: Model, picture: str, *tasks: Task) -> None:
    check_model(model)
    if model.spec.task not in tasks:
        raise SpecError(f"{picture} is for {' or '.join(tasks)}; this task is {model.spec.task}.")


def confusion(
    model: Model, x: Rows | None = None, y: Rows | None = None, *, ax: Axes | None = None
) -> Figure:
    """How many rows of each class were taken for each class.

    Args:
        x, y: As for `ffn.evaluate`. If None, the rows of the spec's data that were held out.
    """
    _require(model, "A confusion matrix", "classification")
    return draw_confusion(scored_sample(model, x, y), ax)


def draw_confusion(sample: Sample, ax: Axes | None = None) -> Figure:
    output, outcome = Output(sample.model), sample.outcome
    names, note = [short(label, 18) for label in output.classes], f"On {sample}."
    actual, chosen = output.actual(outcome.y), output.head.decide(outcome.estimate, output.terms)
    if len(names) > MOST_CLASSES:
        kept = np.sort(np.argsort(-np.bincount(actual, minlength=len(names)))[: MOST_CLASSES - 1])
        place = np.full(len(names), len(kept))
        place[kept] = np.arange(len(kept))
        names = [*(names[k] for k in kept), f"{len(names) - len(kept)} others"]
        actual, chosen = place[actual], place[chosen]
        note += " The rarest classes are merged, so their cell counts mistakes among them too."
    size = len(names)
    counts = np.bincount(actual * size + chosen, minlength=size**2).reshape(size, size)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)

    side = max(5, 0.24 * size)
    note += " Darker is a larger share of the actual class."
    figure, axes = chart("Confusion matrix", note, ax, (side, side - 0.8 if size < 12 else side))
    blues = LinearSegmentedColormap.from_list("blues", ["#f7f9fb", BLUE])
    axes.imshow(shares, blues, vmin=0, vmax=1, aspect="auto")
    font_size = min(11, side * 85 / size / len(f"{counts.max():,}"), side * 40 / size)
    for (row, column), count in np.ndenumerate(counts):
        if count or size <= 6:
            look = plain(font_size, "white" if shares[row, column] > 0.6 else INK)
            axes.text(column, row, f"{count:,}", ha="center", va="center", in_layout=False, **look)
    look = plain(9)
    if max(map(len, names)) * size > 8 * side:  # the names would run into each other
        look = plain(9, rotation=40 if size < 16 else 60, ha="right", rotation_mode="anchor")
    axes.set_xticks(range(size), names, **look)
    axes.set_yticks(range(size), names, **plain(9))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    name_axes(axes, f"predicted {output.name}", f"actual {output.name}")
    return figure


def calibration(
    model: Model, x: Rows | None = None, y: Rows | None = None, *, ax: Axes | None = None
) -> Figure:
    """How often what was given each probability came true. Arguments are as for `confusion`."""
    _require(model, "Calibration", "classification", "multilabel")
    return draw_calibration(scored_sample(model, x, y), ax)


def draw_calibration(sample: Sample, ax: Axes | None = None) -> Figure:
    output, outcome = Output(sample.model), sample.outcome
    probabilities, weight = output.head.answer(outcome.estimate.astype(float)), outcome.weight
    if output.targets.task == "multilabel":
        p, came_true, event = probabilities.ravel(), outcome.y.ravel() > 0.5, "a label"
        weight = np.repeat(weight, output.count)
    elif output.targets.is_two_classes:
        k = output.terms.positive
        p, came_true = probabilities[:, k], outcome.y == k
        event = short(f"{output.name} = {output.classes[k]}")
    else:
        p, came_true = probabilities.max(1), probabilities.argmax(1) == outcome.y
        event = "the chosen class"
    bins = np.minimum(p * BINS, BINS - 1).astype(int)
    totals = np.bincount(bins, weight, BINS)
    used = totals > 0
    mean = np.bincount(bins, weight * p, BINS)[used] / totals[used]
    share = np.bincount(bins, weight * came_true, BINS)[used] / totals[used]

    note = f"On {sample}. Dots on the diagonal are honest; larger ones stand for more rows."
    figure, axes = chart("Calibration", note, ax)
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle="--")
    axes.plot(mean, share, color=BLUE, linewidth=0.8, alpha=0.4)
    axes.scatter(mean, share, 10 + 220 * totals[used] / totals.max(), BLUE, edgecolors="white")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    name_axes(axes, f"predicted probability of {event}", "how often it was true")
    return figure


def predicted(
    model: Model,
    x: Rows | None = None,
    y: Rows | None = None,
    *,
    output: int = 0,
    ax: Axes | None = None,
) -> Figure:
    """Predicted against actual amounts.

    Args:
        x, y: As for `confusion`.
        output: Which of several targets.
    """
    _require(model, "Predicted against actual", "regression")
    return draw_predicted(scored_sample(model, x, y), output, ax)


def draw_predicted(sample: Sample, index: int = 0, ax: Axes | None = None) -> Figure:
    output, outcome = Output(sample.model, index), sample.outcome
    rows = np.random.default_rng(0).permutation(len(outcome.y))[:MOST_DOTS]
    actual, answers = output.actual(outcome.y[rows]), output.predicted(outcome.estimate[rows])
    shown = f"{len(rows):,} of the {sample}" if len(rows) < len(outcome.y) else sample
    note = f"On {shown}. Exact predictions lie on the diagonal."
    figure, axes = chart("Predicted against actual", note, ax)
    ends = min(actual.min(), answers.min()), max(actual.max(), answers.max())
    axes.plot(ends, ends, color=GREY, linewidth=0.8, linestyle="--")
    axes.scatter(actual, answers, 14, BLUE, alpha=0.7 if len(rows) < 500 else 0.3, linewidths=0)
    axes.locator_params(nbins=6)
    name_axes(axes, f"actual {output.name}", f"predicted {output.name}")
    return figure


def importance(
    model: Model, x: Rows | None = None, y: Rows | None = None, *, ax: Axes | None = None
) -> Figure:
    """How much worse the loss gets when each column is shuffled. Arguments are `confusion`'s."""
    sample = scored_sample(model, x, y)
    return draw_importance(sample_of(model, x, y) if sample.out_of_fold else sample, ax)


def draw_importance(sample: Sample, ax: Axes | None = None) -> Figure:
    sample = sample.at_most(affordable_rows(sample.model))
    found = permutation_importance(sample.model, sample.table)
    shown, note = list(found)[:MOST_COLUMNS], f"On {sample}."
    if len(shown) < len(found):
        note += f" These are the first {len(shown)} of {len(found):,} columns."
    figure, axes = chart(
        "What each column is worth", note, ax, (5, 1.5 + 0.22 * max(len(shown), 4))
    )
    axes.barh(range(len(shown)), [found[name] for name in shown], 0.7, color=BLUE)
    axes.set_yticks(range(len(shown)), [short(name) for name in shown], **plain(9))
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.locator_params(axis="x", nbins=5)
    name_axes(axes, "rise in the loss when shuffled", "")
    return figure
