"""The report: one HTML page that needs no network and no other file."""

import base64
import io
import json
import os
from collections.abc import Iterator
from html import escape
from string import Template
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.text import Text

from jaxffn import files
from jaxffn.errors import each_notice_once
from jaxffn.explain.neurons import Neurons, findings
from jaxffn.network.params import count, unstack
from jaxffn.plots import charts
from jaxffn.plots.diagram import network
from jaxffn.plots.samples import Output, Sample, held_out, sample_if_any
from jaxffn.plots.scene import PageScene, Scene, asset, remarks_of, surveyed
from jaxffn.plots.style import NOTE
from jaxffn.plots.surfaces import Plane, draw_regions, is_flat, plane_of
from jaxffn.spec.data import BUILT_IN
from jaxffn.spec.document import plain
from jaxffn.spec.loader import file_fields, raw_text
from jaxffn.tables.sources import Rows
from jaxffn.text import html_table, sentences
from jaxffn.workflows import summaries
from jaxffn.workflows.model import Model
from jaxffn.workflows.scoring import has_loss

MOST_OUTPUTS, MOST_FRAMES, MOST_MAPS = 4, 20, 16
CSS_DPI, SHARP_DPI = 96, 192


class Page(str):
    """HTML, which a notebook shows in a frame of its own."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        look = "width: 100%; height: 45rem; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{look}" srcdoc="{escape(self)}"></iframe>'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(f"<report, {len(self):,} characters of HTML>")


def report(
    model: Model, x: Rows | None = None, y: Rows | None = None, *, rows: bool = True
) -> Page:
    """An HTML page of the pictures that fit the model, its scores, its redundancy and its spec.

    Args:
        x, y: As for `evaluate`. If None, the spec's own data, if that can be read.
        rows: If False, the page shows only summaries of the rows.
    """
    if isinstance(x, tuple) and y is None and len(x) == 2:
        x, y = x
    with each_notice_once():
        sample = sample_if_any(model, x, y)
        held = held_out(sample) if sample else None
        judged_on, found = surveyed(sample)
        maps = _maps(model, sample, rows, remarks_of(found))
        sections = {
            "What it learned" if model.history else "What it does": [*maps],
            "Scores": [*_scores(model, sample, held), *_charts(model, sample, held, rows)],
            "The network": [*_network(model)],
            "Redundancy": [*_redundancy(model, judged_on, found)],
            "The spec": [_spec(model)],
        }
    body = [*_header(model), *_notice(model, sample, rows)]
    for title, parts in sections.items():
        if parts:
            body += [f"<h2>{title}</h2>", *parts]
    shared = {"scene_style": asset("scene.css"), "scene_script": asset("scene.js")}
    page = Template(asset("page.html"))
    return Page(page.substitute(shared, title=escape(model.spec.name), body="\n".join(body)))


def _header(model: Model) -> Iterator[str]:
    spec, names = model.spec, model.encoding.targets.names
    if len(names) > 5:
        names = (*names[:5], "…")
    task = f"{spec.task} of {', '.join(names)}" if names else spec.task
    layers = f"{'-'.join(map(str, spec.sizes))} network"
    what = f"An ensemble of {model.members}, each a {layers}" if model.members else f"A {layers}"
    yield f"<h1>{escape(spec.name)}</h1>"
    yield _paragraph(f"{what} with {count(spec):,} parameters, for {task}.")


def _notice(model: Model, sample: Sample | None, rows: bool) -> Iterator[str]:
    """Whether the page can be shared without sharing the data. Built-in data is anyone's."""
    if sample and rows:
        if sample.table.name not in BUILT_IN:
            yield (
                '<p class="notice rows">This page holds rows of the data, as dots in its pictures. '
                "To share it without them, use <code>--no-rows</code> or <code>rows=False</code>."
                "</p>"
            )
        return
    notes = ["This page holds no rows of the data."]
    if model.history:
        notes.append("It does name columns and categories, and shows summaries such as scores.")
    if not sample:
        notes.append("For more pictures, pass some with <code>--data FILE</code> or in Python.")
    yield f'<p class="notice">{sentences(*notes)}</p>'


def _scores(model: Model, sample: Sample | None, held: Sample | None) -> Iterator[str]:
    scores, notes = dict(model.scores), list(summaries.notes(model.spec, model.scores))
    if not scores and model.history:
        notes.append("No rows were held out in training.")
    if sample and not held:
        scores["these rows"] = sample.scores()
        notes.append(f"“These rows” are the {sample}.")
    if scores:
        notes += summaries.class_notes(model.spec, model.threshold)
        yield _div("wide", html_table(summaries.score_rows(scores)))
    if summaries.class_rows(scores):
        yield _div("wide", html_table(summaries.class_rows(scores)))
    for warning in summaries.warnings(model.spec, model.encoding.targets, model.scores):
        yield f'<p class="notice rows">{escape(warning)}</p>'
    if notes:
        yield _paragraph(sentences(*notes))


def _charts(model: Model, sample: Sample | None, held: Sample | None, rows: bool) -> Iterator[str]:
    pictures = []
    if model.history.get("loss"):
        pictures.append(_picture(charts.history(model), "Learning curves"))
    if sample:
        pictures += _error_charts(held or sample, rows)
    if sample and len(model.encoding.columns) > 1 and has_loss(model.spec):
        shuffled = held if held and not held.out_of_fold else sample
        pictures.append(_picture(charts.draw_importance(shuffled), "Importance of each column"))
    if pictures:
        yield _div("pictures", *pictures)


def _error_charts(sample: Sample, rows: bool) -> Iterator[str]:
    model = sample.model
    if model.spec.task == "classification":
        yield _picture(charts.draw_confusion(sample), "Confusion matrix")
    if model.classes:
        yield _picture(charts.draw_calibration(sample), "Calibration")
    elif rows and Output(model).has_targets:
        for i in _outputs(model):
            about = f"Predicted against actual {Output(model, i).name}"
            yield _picture(charts.draw_predicted(sample, i), about)


def _outputs(model: Model) -> range:
    return range(min(Output(model).count, MOST_OUTPUTS))


def _maps(
    model: Model, sample: Sample | None, rows: bool, remarks: dict[tuple[int, int], str]
) -> Iterator[str]:
    if not is_flat(model) and (sample is None or len(sample.table) < 2):
        return  # principal components need rows
    if model.encoding.width == len(model.encoding.code_sizes):
        return  # codes make no axes
    plane, outputs = plane_of(model, sample, dots=rows), _outputs(model)
    axes = " and ".join(plane.names)
    has_maps = is_flat(model) or bool(model.spec.hidden)
    if has_maps:
        yield _scene(model, plane, remarks)
    if has_maps and not model.members:  # the maps end in the first one's picture
        outputs = outputs[1:]
    if outputs:
        about = f"The model's answers over {axes}"
        yield _div("pictures", *(_picture(draw_regions(model, plane, i), about) for i in outputs))


def _network(model: Model) -> Iterator[str]:
    layers = model.spec.summary()
    has_options = any(row[-1] for row in layers[1:])
    yield _div("diagram", _picture(network(model), "Diagram of the network"))
    yield _div("wide", html_table(layers if has_options else [row[:-1] for row in layers]))


def _redundancy(model: Model, sample: Sample | None, found: Neurons) -> Iterator[str]:
    if not sample:
        return
    items = [f"<li>{escape(text)}</li>" for text in findings(found)]
    which = f", for the first of {model.members} members" if model.members else ""
    yield _paragraph(f"Found on {sample}{which}.")
    yield f"<ul>{''.join(items)}</ul>"


def _spec(model: Model) -> str:
    """Files go by their last name alone, since a folder's name may say who or where one is."""
    raw = plain(model.spec)
    for section, key in file_fields(raw):
        path = files.public(section[key]).replace("\\", "/")
        section[key] = os.path.basename(path.rstrip("/"))
    return f"<pre>{escape(raw_text(raw, 'yaml'))}</pre>"


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _div(css_class: str, *parts: str) -> str:
    return f'<div class="{css_class}">{"".join(parts)}</div>'


def _scene(model: Model, plane: Plane, remarks: dict[tuple[int, int], str]) -> str:
    """With snapshots it has a slider, which ends on the model's own weights: maybe earlier ones."""
    scene = Scene(model, plane, 0, MOST_MAPS)
    page, frames, slider = PageScene(scene, 3 if model.snapshots else 2), [], ""
    if model.snapshots:
        steps = model.snapshots.steps
        shown = np.linspace(0, len(steps) - 1, MOST_FRAMES).round().astype(int)
        for i in np.unique(shown).tolist():
            moment = f"step {steps[i]:,} of {steps[-1]:,}" if steps[i] else "before training"
            frames.append(page.frame(unstack(model.snapshots.params, i), {}) | {"moment": moment})
        slider = (
            '<div class="slider"><button type="button">Play</button>'
            f'<input type="range" aria-label="Moment of training" min="0" max="{len(frames)}" '
            f'value="{len(frames)}"><output></output></div>'
        )
    last = page.frame(scene.model.params, remarks)
    frames.append(last | {"moment": "the weights that were kept"})
    data = json.dumps({"layout": page.layout(), "frames": frames}, separators=(",", ":"))
    data = data.replace("<", "\\u003c")  # or a name could end the script
    return (
        f'{slider}<div id="scene"><noscript>This picture needs JavaScript.</noscript></div>'
        f'<script type="application/json" id="scene-data">{data}</script>'
    )


def _notes(figure: Figure) -> list[Text]:
    return [text for text in (*figure.texts, *figure.axes[0].texts) if text.get_gid() == NOTE]


def _picture(figure: Figure, description: str) -> str:
    image = _img(figure, description, SHARP_DPI)
    caption = " ".join(word for note in _notes(figure) for word in note.get_text().split())
    return (
        f'<figure class="drawn" style="--width: {figure.get_figwidth() * CSS_DPI:.0f}px">'
        f"<div>{image}</div><figcaption>{escape(caption)}</figcaption></figure>"
    )


def _img(figure: Figure, description: str, dpi: int) -> str:
    """An image that holds its own pixels, but for the note: as text, that is legible on a phone."""
    figure.set_dpi(dpi)
    canvas: Any = FigureCanvasAgg(figure)  # whose methods have no types
    canvas.draw()
    foot = max((note.get_window_extent().y1 + 1 for note in _notes(figure)), default=0)
    pixels, file = np.asarray(canvas.buffer_rgba()), io.BytesIO()
    pixels = pixels[: len(pixels) - int(foot)]
    imsave(file, pixels, format="webp", pil_kwargs={"quality": 82, "method": 1})
    height, width = (round(size * CSS_DPI / dpi) for size in pixels.shape[:2])
    return (
        f'<img alt="{escape(description)}" width="{width}" height="{height}" '
        f'src="data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}">'
    )
