"""The page, as text and in a browser."""

import base64
import html
import json
import re

import numpy as np
import pytest
from browser import needs_chromium, visit
from matplotlib.collections import PathCollection
from playwright.sync_api import expect

import jaxffn as ffn
from jaxffn.cli.main import main
from jaxffn.plots import report

QUICK = {"epochs": 10, "optimizer": {"name": "adam", "learning_rate": 0.02}}
NAME = "</script><img src=x onerror=alert(1)> $body"


def text(page):
    return html.unescape(re.sub(r"<[^>]+>", " ", page.partition("<main>")[2]))


def pictures(page):
    return re.findall(r'<img alt="([^"]*)"', page)


def scene_of(page):
    return json.loads(re.search('id="scene-data">(.*?)</script>', page)[1])


def write_rows(path, seed=0):
    x = np.random.default_rng(seed).normal(size=(200, 2))
    rows = np.column_stack([x, 3 * x[:, 0] - x[:, 1]])
    np.savetxt(path, rows, delimiter=",", header="a,b,price", comments="")


@pytest.fixture(autouse=True)
def figures(monkeypatch):
    """Every figure that goes into a page. They are drawn small, to be quick."""
    seen, draw = [], report._img

    def note(figure, description, dpi, *rest):
        seen.append(figure)
        return draw(figure, description, 48, *rest)

    monkeypatch.setattr(report, "_img", note)
    return seen


@pytest.fixture
def source(tmp_path):
    (tmp_path / "private-folder").mkdir()
    write_rows(path := tmp_path / "private-folder" / "houses.csv")
    return path


@pytest.fixture
def regressor(source):
    data = {"source": str(source), "target": "price"}
    return ffn.fit({"data": data, "hidden": [4], "train": QUICK})


def test_the_page_names_its_rows_and_no_folder(regressor, source):
    page = ffn.report(regressor)
    assert "This page holds rows of the data" in page
    assert "On 40 validation rows." in page
    assert f"{regressor.scores['validation']['rmse']:.4f}" in page
    assert "In hidden layer 1" in page
    assert "source: houses.csv" in page
    assert source.parent.name not in page


def test_without_rows_no_figure_has_a_dot(regressor, figures):
    page = ffn.report(regressor, rows=False)
    assert "This page holds no rows" in page
    assert len(figures) == 3
    assert scene_of(page)["layout"]["dots"] == []
    assert not any(figure.findobj(PathCollection) for figure in figures)


def test_rows_of_a_changed_file_do_not_pass_for_held_out_ones(regressor, source):
    write_rows(source, seed=1)
    page = text(ffn.report(regressor))
    assert "40 validation rows" not in page
    assert "“These rows” are the 200 rows of the spec's data, training rows included" in page
    assert f"{ffn.evaluate(regressor)['rmse']:.4f}" in page


def test_a_source_that_is_gone_leaves_what_needs_no_rows(regressor, source, caplog):
    source.unlink()
    page = ffn.report(regressor)
    assert "Drawing without the spec's data" in caplog.text
    assert "This page holds no rows" in page
    assert len(pictures(page)) == 2
    assert scene_of(page)["frames"]
    assert source.parent.name not in page
    with pytest.raises((ffn.DataError, OSError), match=r"houses\.csv"):
        ffn.report(regressor, source)


def test_an_embedded_ensemble_of_several_labels(figures):
    x = np.random.default_rng(0).normal(size=(90, 3))
    spec = {"data": {}, "embedding": {}, "hidden": [4], "train": QUICK | {"ensemble": {"folds": 2}}}
    model = ffn.fit(spec, x, y := (x[:, :2] > 0).astype(int))
    page = ffn.report(model, x, y)
    assert "An ensemble of 2" in page and "of the inputs (first member)" in page
    assert "scale and embed" in [label.get_text() for label in figures[-1].axes[0].texts]
    assert "90 rows, each answered by the members that did not train on it" in page
    assert "Calibration" in pictures(page)
    assert "Confusion matrix" not in pictures(page)
    assert pictures(ffn.report(model)) == ["Learning curves", "Diagram of the network"]


def test_the_command_replaces_no_file_unasked(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "xor.html").write_text("mine")
    assert main(["report", "xor", "--data", "xor", "--no-rows"]) == 0
    assert (tmp_path / "xor.html").read_text() == "mine"
    page = (tmp_path / "xor-2.html").read_text(encoding="utf-8")
    assert "This page holds no rows" in page
    assert re.search(r"accuracy\s+1\.0000", text(page))
    assert main(["report", "xor", "--data", str(source), "--out", str(source)]) == 2
    assert source.read_text().startswith("a,b,price")


def test_a_gate_has_its_four_points_sharp_regions_and_no_banner():
    page = ffn.report(ffn.build("xor"))
    layout, (frame,) = scene_of(page).values()
    assert len(layout["dots"]) == 4
    assert len(set(base64.b64decode(frame["output"]["pixels"]))) == 2
    assert 'class="notice' not in page


def test_a_slice_says_so_and_rings_the_rows_that_are_really_wrong():
    model = ffn.fit({"data": {"source": "penguins"}, "hidden": [4], "train": {"epochs": 20}})
    table, (layout, (frame,)) = ffn.dataset("penguins"), scene_of(ffn.report(model)).values()
    assert "slice" in layout["title"]
    assert frame["wrong"]
    assert frame["wrong"] == np.flatnonzero(ffn.predict(model, table) != table["species"]).tolist()


def test_a_notebook_shows_tables_and_a_frame_in_which_text_stays_text():
    model = ffn.build(ffn.override(ffn.load_spec("xor"), {"name": NAME}))
    layers = ffn.trace(model.spec, model.params, [1.0, 0.0])
    assert "<td>hidden 1</td><td>[ 1. -1.]</td><td>[1. 0.]</td>" in layers._repr_html_()
    assert ffn.neurons(model, "xor")._repr_html_().count("<tr>") == 3
    page = ffn.report(model)
    assert html.unescape(re.search('srcdoc="([^"]*)"', page._repr_html_())[1]) == page


@needs_chromium
def test_the_slider_replays_training_offline_in_a_browser(tmp_path):
    moons = ffn.dataset("moons", rows=200)
    table = {NAME: moons["x1"], "b": moons["x2"], "y": np.where(moons["y"], NAME, "plain")}
    spec = {"name": NAME, "data": {"target": "y"}, "hidden": [4], "train": QUICK | {"snapshots": 3}}
    path = tmp_path / "page.html"
    path.write_text(ffn.report(ffn.fit(spec, table), table), encoding="utf-8")
    with visit(path.as_uri(), 375) as (page, requests):
        assert page.title() == page.inner_text("h1") == NAME
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375

        shown, moments = set(), []
        for position in range(4):
            page.get_by_role("slider").fill(str(position))
            shown.add(page.locator(".plot canvas").evaluate("canvas => canvas.toDataURL()"))
            moments.append(page.inner_text("output"))
        assert len(shown) >= 3  # the last step may also be the best
        assert moments[:3] == ["before training", "step 12 of 50", "step 50 of 50"]

        page.get_by_role("slider").fill("0")
        page.get_by_role("button", name="Play").click()
        expect(page.locator("output")).to_have_text("the weights that were kept")
        expect(page.locator(".slider button")).to_have_text("Play")
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
