"""What the figures draw is compared with what the model says, and with scikit-learn."""

import io
from functools import partial

import jax
import matplotlib
import numpy as np
import pytest
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import to_rgb
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from matplotlib.text import Text
from processes import output_of
from sklearn.calibration import calibration_curve
from sklearn.decomposition import PCA
from sklearn.metrics import confusion_matrix

import jaxffn as ffn
from jaxffn import plots
from jaxffn.plots.style import BLUE, ORANGE

QUICK = {"epochs": 20, "optimizer": {"name": "adam", "learning_rate": 0.02}}


def words(figure):
    return " ".join(" ".join(text.get_text() for text in figure.findobj(Text)).split())


def dots(axes):
    return np.concatenate([c.get_offsets() for c in axes.findobj(PathCollection)])


def boundaries(axes):
    return [c.get_paths()[0].vertices for c in axes.collections if isinstance(c, ContourSet)]


def counts(figure):
    cells = {text.get_position()[::-1]: int(text.get_text()) for text in figure.axes[0].texts}
    return np.reshape([cells[place] for place in sorted(cells)], (round(len(cells) ** 0.5), -1))


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    a, b = rng.normal(1000, 50, 300), rng.normal(-3, 0.01, 300)
    odd = (a - 1000) / 50 + (b + 3) / 0.01 + rng.normal(size=300) > 0
    return {"$x^$": a, "_a": b, "y": np.where(odd, "$\\no$", "_yes")}


@pytest.fixture(scope="module")
def classifier(table):
    return ffn.fit({"data": {"target": "y"}, "hidden": [4], "train": QUICK}, table)


@pytest.fixture(scope="module")
def penguins():
    return ffn.fit({"data": {"source": "penguins"}, "hidden": [20], "train": QUICK})


def test_the_boundary_lies_where_the_model_is_undecided_in_the_users_units(classifier, table):
    axes = plots.regions(classifier, table).axes[0]
    (line,) = boundaries(axes)
    np.testing.assert_allclose(ffn.predict_proba(classifier, line), 0.5, atol=0.01)
    assert sorted(dots(axes)[:, 0]) == sorted(table["$x^$"])
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("$x^$", "_a")


def test_regions_take_the_colour_of_the_predicted_class():
    (image,) = plots.regions(ffn.build("implies")).axes[0].images
    pixels, (left, right, bottom, top) = image.get_array(), image.get_extent()
    across, up = np.meshgrid(
        *(np.linspace(*e, len(pixels)) for e in [(left, right), (bottom, top)])
    )
    said = ffn.predict(ffn.build("implies"), np.column_stack([across.ravel(), up.ravel()]))
    assert image.origin == "lower"
    assert ((pixels[..., 2] > pixels[..., 0]).ravel() == said).all()


def test_a_slice_holds_the_other_columns_at_typical_values(penguins):
    axes = plots.regions(penguins, columns=["bill_length_mm"]).axes[0]
    typical = {"bill_depth_mm": 17.3, "flipper_length_mm": 197, "body_mass_g": 4050}
    typical |= {"island": "Biscoe", "sex": "male", "year": 2008}
    rows = [typical | {"bill_length_mm": value} for value in axes.lines[0].get_xdata().tolist()]
    drawn = np.column_stack([line.get_ydata() for line in axes.lines])
    np.testing.assert_allclose(drawn, ffn.predict_proba(penguins, rows), atol=1e-4)


def test_many_columns_are_drawn_on_principal_components(penguins):
    expected = PCA(2).fit_transform(ffn.encode(penguins, ffn.dataset("penguins")))
    drawn = dots(plots.regions(penguins).axes[0])
    np.testing.assert_allclose(np.sort(abs(drawn), 0), np.sort(abs(expected), 0), atol=1e-3)


def test_each_neuron_has_its_own_boundary():
    hidden = {"units": 2, "weights": [[1, 0], [0, 2]], "bias": [-1, 1]}
    model = ffn.build({"inputs": 2, "hidden": [hidden], "output": {"weights": [[1], [1]]}})
    sheet, panel = plots.neuron_maps(model).axes[:2]
    for axis, line, image, zero in zip(
        (0, 1), boundaries(sheet), sheet.images[2:], (1, -0.5), strict=True
    ):
        limits = (panel.get_xlim(), panel.get_ylim())[axis]
        place = np.interp(line[:, axis], image.get_extent()[2 * axis : 2 * axis + 2], limits)
        np.testing.assert_allclose(place, zero, atol=1e-4)


def test_the_diagram_shows_signs_sizes_and_values():
    figure = plots.network(ffn.build("propagation"), [2, 1])
    first, last = figure.findobj(LineCollection)
    assert [tuple(c[:3]) for c in first.get_colors()] == [to_rgb(ORANGE)] * 4 + [to_rgb(BLUE)] * 2
    assert first.get_linewidths()[-1] > 2 * first.get_linewidths()[0]
    assert len(last.get_segments()) == 4  # three weights and the bias
    assert {"12", "0.88", "−22"} <= set(words(figure).split())


def test_a_wide_and_deep_network_is_summarised():
    spec = ffn.load_spec({"inputs": 2, "hidden": [300] + [3] * 9, "output": {"units": 1}})
    params = jax.tree.map(np.array, ffn.init(spec, jax.random.key(0)))
    params["layers"][1]["weights"][249] = 100
    model = ffn.build(spec, params)
    for expected in ("#250", "+ 288 more", "4 more layers", "hidden 10"):
        assert expected in words(plots.network(model))
    assert "+ 292 more" in words(plots.neuron_maps(model))


def test_confusion_and_calibration_agree_with_scikit_learn(classifier, table):
    figure = plots.confusion(classifier, table)
    assert (counts(figure) == confusion_matrix(table["y"], ffn.predict(classifier, table))).all()
    assert "300 given rows, which may include training rows" in words(figure)
    p = ffn.predict_proba(classifier, table)[:, 1]
    share, mean = calibration_curve(table["y"] == "_yes", p, n_bins=10, strategy="uniform")
    drawn = dots(plots.calibration(classifier, table).axes[0])
    np.testing.assert_allclose(drawn, np.column_stack([mean, share]), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "kind", "caption"),
    [
        ({}, "validation", "On 100 validation rows."),
        ({"data.test": 0.1}, "test", "On 50 test rows."),
        ({"train.ensemble": {"folds": 3}}, "validation", "members that did not train on it,"),
    ],
)
def test_the_specs_own_data_is_scored_on_what_was_held_out(changes, kind, caption):
    spec = ffn.load_spec({"data": {"source": "moons", "noise": 0.4}, "hidden": [4], "train": QUICK})
    model = ffn.fit(ffn.override(spec, changes))
    figure = plots.confusion(model)
    assert caption in words(figure)
    assert counts(figure).trace() / counts(figure).sum() == pytest.approx(
        model.scores[kind]["accuracy"], abs=0.02 if model.members else 1e-6
    )


def test_several_amounts_are_drawn_in_their_own_units(table):
    x = np.column_stack([table["$x^$"], table["_a"]])
    y = x * [[1, 1e6]]
    model = ffn.fit({"data": {}, "train": QUICK}, x, y)
    drawn = dots(plots.predicted(model, x, y, output=1).axes[0])
    expected = np.column_stack([y[:, 1], ffn.predict(model, x)[:, 1]])
    np.testing.assert_allclose(drawn[drawn[:, 0].argsort()], expected[y[:, 1].argsort()])
    (image,) = plots.regions(model, x, y, output=1).axes[0].images
    corner = ffn.predict(model, [image.get_extent()[::2]])[0, 1]
    assert image.get_array()[0, 0] == pytest.approx(corner)


def test_history_and_importance_draw_the_models_numbers(classifier, table):
    training, validation, best = plots.history(classifier).axes[0].lines
    assert list(training.get_ydata()) == classifier.history["loss"]
    assert list(validation.get_ydata()) == classifier.history["validation_loss"]
    assert best.get_ydata() == pytest.approx(classifier.scores["validation"]["loss"], rel=1e-4)
    axes = plots.importance(classifier, table).axes[0]
    bars = zip(axes.get_yticklabels(), axes.patches, strict=True)
    drawn = {name.get_text(): bar.get_width() for name, bar in bars}
    assert drawn == ffn.importance(classifier, table)


def test_names_stay_text_and_no_setting_changes(classifier, table):
    before = dict(matplotlib.rcParams)
    figures = [plots.network(classifier)] + [
        draw(classifier, table)
        for draw in (plots.regions, plots.neuron_maps, plots.confusion, plots.importance)
    ]
    for figure in figures:
        figure.savefig(io.BytesIO(), dpi=30)  # as formulas, these names would not parse
    for figure in figures[1:3]:
        assert all(name in words(figure).split() for name in ("$x^$", "_a", "$\\no$", "_yes"))
    assert dict(matplotlib.rcParams) == before


def test_every_picture_draws_on_given_axes(classifier, table):
    figure = Figure((12, 6))
    with_rows = [plots.regions, plots.neuron_maps, plots.confusion, plots.calibration]
    calls = [partial(draw, classifier, table) for draw in (*with_rows, plots.importance)]
    calls += [partial(plots.history, classifier), partial(plots.network, classifier)]
    for call, ax in zip([*calls, plots.activations], figure.subplots(2, 4).flat, strict=True):
        assert call(ax=ax) is figure
        assert ax.has_data()
    figure.savefig(io.BytesIO(), dpi=30)


def test_an_activation_is_drawn_with_its_slope():
    figure = plots.activations("tanh")
    (z, value), (_, slope) = (line.get_data() for line in figure.axes[0].lines)
    np.testing.assert_allclose([value, slope], [np.tanh(z), np.cosh(z) ** -2], atol=1e-6)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_pyplot_is_never_imported():
    code = "import sys, jaxffn.plots.report; sys.exit('matplotlib.pyplot' in sys.modules)"
    output_of("-c", code)


def test_a_picture_that_does_not_fit_says_why(classifier, penguins, table):
    with pytest.raises(ffn.SpecError, match="is for regression; this task is classification"):
        plots.predicted(classifier, table)
    with pytest.raises(ffn.SpecError, match="no learning curves"):
        plots.history(ffn.build("xor"))
    with pytest.raises(ffn.DataError, match="Did you mean 'body_mass_g'"):
        plots.regions(penguins, columns=["year", "body_mass"])
    with pytest.raises(ffn.DataError, match="one row, but got 300"):
        plots.network(classifier, table)
    with pytest.raises(ffn.DataError, match="There are no rows"):
        plots.confusion(classifier)


def test_an_amount_from_a_step_is_drawn_as_0_or_1():
    output = {"activation": "step", "weights": [[1], [1]], "bias": [-1]}
    model = ffn.build({"task": "regression", "output": output})
    for axes in (plots.regions(model).axes[0], plots.neuron_maps(model).axes[1]):
        assert set(axes.images[0].get_array().ravel().tolist()) == {0, 1}
