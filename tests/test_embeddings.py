"""Categories of any number, whole numbers that are codes, and trends: through every interface."""

import jax
import numpy as np
import pandas as pd
import pytest
import reference
from fitted import fitted
from numpy.testing import assert_allclose, assert_array_equal
from test_export import assert_exports

import jaxffn as ffn
from jaxffn.plots.surfaces import plane_of

STAGE = {"bins": 8, "units": 2, "category_units": 3}
SPEC = {
    "task": "regression",
    "data": {"scale": "rank", "trends": True, "min_category_count": 2, "max_categories": 5},
    "embedding": STAGE,
    "hidden": [{"units": 16, "activation": "silu"}],
}
POSTCODES = np.random.default_rng(0).choice(np.arange(10_000, 99_999), 120, replace=False)
EFFECTS = np.random.default_rng(1).normal(size=(2, 120))


def table(rows=1500, seed=0):
    random = np.random.default_rng(seed)
    shop, place = random.integers(120, size=(2, rows))
    x = pd.DataFrame(
        {
            "shop": [f"shop {number}" for number in shop],
            "place": POSTCODES[place],
            "day": random.integers(60, size=rows),
            "size": random.normal(size=rows),
            "colour": random.choice(["red", "blue"], rows),
        }
    )
    return x, (EFFECTS[0, shop] + EFFECTS[1, place] + x["size"] + x["day"] / 30).to_numpy()


X, Y = table()
ODD = X[:6].assign(
    shop=["shop 3", "new", None, " shop 4 ", "shop 5", "shop 6"],
    place=[POSTCODES[0], 5, np.nan, POSTCODES[1] + 0.5, 1e30, POSTCODES.max()],
    size=[0, 1e6, -1e6, np.nan, 3, 4],
)


@pytest.fixture(scope="module")
def model():
    return fitted(SPEC, X, Y, member_weights=(0.7, 0.3))


def trained(changes=(), **options):
    train = {"optimizer": {"name": "muon", "learning_rate": 0.03}, "batch_size": 128, "epochs": 30}
    spec = ffn.load_spec(SPEC | {"train": train | {"schedule": "linear", "average": 0.8}})
    return ffn.fit(ffn.override(spec, dict(changes)), X, Y, **options)


def test_outputs_and_gradients_match_the_reference():
    stage = STAGE | {"numbers": 1, "categories": [3, 2], "scale_l1": 0.1, "category_l2": 0.2}
    output = {"units": 1, "activation": "linear"}
    raw = {"inputs": 4, "embedding": stage, "output": output, "loss": "squared"}
    codes = [[0, 1], [2, 0], [-1, 2], [3, -7], [np.nan, 1], [0, 0]]
    x, y = np.c_[np.random.default_rng(0).uniform(-1, 1, (6, 2)), codes], np.arange(6.0)
    spec, params = ffn.load_spec(raw), reference.random_params(raw)
    assert_allclose(jax.jit(ffn.apply)(spec, params, x), reference.apply(raw, params, x), 1e-4)
    slopes = jax.jit(jax.grad(ffn.loss, 1))(spec, params, x, y)
    reference.assert_close(slopes, reference.gradient(raw, params, x, y), 1e-3)


def test_codes_come_last_in_the_encoded_rows(model):
    assert model.encoding.names == (
        *("place", "day", "size", "place (trend)", "day (trend)", "size (trend)"),
        *("colour=blue", "colour=red", "shop (code)", "place (code)", "day (code)"),
    )
    assert model.spec.embedding.categories == (120, 120, 60)
    shop, place = ffn.encode(model, ODD)[:, -3:-1].T
    shops = sorted(set(X["shop"]))
    assert_array_equal(shop[:4], [shops.index("shop 3"), -1, -1, shops.index("shop 4")])
    assert_array_equal(place, [sorted(POSTCODES).index(POSTCODES[0]), -1, -1, -1, -1, 119])


def test_a_trend_is_in_proportion_up_to_its_limit_whatever_one_value_does():
    size = np.r_[np.linspace(0, 100, 999), 1e9]
    model = fitted(SPEC, {"size": size}, np.arange(1000.0))
    trend = ffn.encode(model, {"size": [50, 150, 250, 1e9, -1e9]})[:, 1]
    assert_allclose(trend, np.r_[np.array([0, 100, 200]) / (200 / 12**0.5), 5, -5], atol=0.02)


def test_amounts_that_are_whole_get_no_codes():
    ages = np.random.default_rng(0).normal(50, 12, 1500).round()
    assert fitted(SPEC, {"age": ages}, Y).encoding.names == ("age", "age (trend)")


def test_without_category_units_a_column_keeps_its_commonest():
    model = fitted(SPEC | {"embedding": {}}, X, Y)
    assert sum(name.startswith("shop") for name in model.encoding.names) == 5


def test_long_texts_are_cut_to_what_a_file_can_hold(monkeypatch, caplog):
    monkeypatch.setattr("jaxffn.data.columns.TEXT_BYTES", 1000)
    (column,) = fitted(SPEC, X[["shop"]], Y).encoding.embedded
    counts = X["shop"].value_counts()
    assert 50 < len(column.categories) < 100 and "most frequent are embedded" in caplog.text
    assert counts[list(column.categories)].min() >= counts.drop(list(column.categories)).max()


def test_the_function_the_export_and_the_file_answer_as_predict(model, tmp_path):
    rows = pd.concat([X[:30], ODD])
    expected = ffn.predict(model, rows)
    assert_allclose(jax.jit(lambda m, x: m(x))(model, ffn.arrays(model, rows)), expected, atol=1e-4)
    assert_exports(model, rows, rows[:0], atol=1e-4)
    ffn.save(model, tmp_path / "model.safetensors")
    assert_array_equal(ffn.predict(ffn.load(tmp_path / "model.safetensors"), rows), expected)


def test_codes_in_an_array():
    x = X[["place", "size"]].to_numpy()
    model = fitted(SPEC, x, Y)
    assert model.spec.embedding.categories == (120,)
    assert_allclose(jax.jit(model.__call__)(x[:50]), ffn.predict(model, x[:50]), atol=1e-4)
    assert_exports(model, x[:50], atol=1e-4)


def test_a_table_of_one_embedded_column():
    assert_exports(fitted(SPEC, X[["shop"]], Y), ODD)


@pytest.mark.parametrize("member_weights", [None, (0.7, 0.3)])
def test_a_linear_networks_attributions_are_the_changes_that_each_column_makes(member_weights):
    model = fitted(SPEC | {"hidden": []}, X, Y, member_weights=member_weights)
    row, others = X[:1], X[["shop", "colour"]][1:40]
    baseline = others.assign(place=X["place"][1], day=X["day"][1], size=X["size"][1])
    found = ffn.attribute(model, row, baseline=baseline)
    before = ffn.predict(model, baseline).mean()
    for name in X:
        after = ffn.predict(model, baseline.assign(**{name: row[name][0]})).mean()
        assert found.contributions[name] == pytest.approx(after - before, abs=0.02)
    assert found.baseline_logit == pytest.approx(before, abs=1e-4)


def test_the_default_baseline_has_no_category(model):
    found = ffn.attribute(model, X[:1].assign(shop="new"))
    assert found.contributions["shop"] == 0
    total = found.baseline_logit + sum(found.contributions.values())
    assert total == pytest.approx(ffn.predict(model, X[:1].assign(shop="new"))[0], abs=0.01)


def test_the_report_draws_a_model_with_codes(model):
    assert "shop" in ffn.report(model, X[:200], Y[:200])


def test_a_model_of_embedded_columns_alone_has_a_report_but_no_plane():
    model = fitted(SPEC, X[["shop"]], Y)
    assert "shop" in ffn.report(model, X[["shop"]][:200], Y[:200])
    with pytest.raises(ffn.DataError, match="no axes to draw on"):
        plane_of(model, None)


@pytest.mark.parametrize("stream", [False, True])
def test_categories_and_postcodes_are_learned_but_an_amounts_values_are_not(stream):
    model = trained({"data.stream": stream})
    assert ffn.evaluate(model, *table(seed=1))["r2"] > 0.9  # without either column, below 0.75
    of_place, of_day = np.split(model.params["embedding"]["categories"][121:], [121])
    assert of_place[1:].all() and not of_day.any()
    assert list(ffn.importance(model, X, Y))[-1] == "colour"
    unseen = ffn.predict(model, X.assign(shop="new")).mean()
    assert unseen == pytest.approx(Y.mean(), abs=0.3)


def test_resuming_keeps_the_bits(tmp_path):
    path = tmp_path / "checkpoint"
    trained(checkpoint=path, callback=lambda record: record["epoch"] == 7)
    reference.assert_close(trained(checkpoint=path).params, trained().params, 0)


def test_a_linear_start_needs_no_data_section_and_keeps_codes_out():
    x = np.c_[X["size"], X["day"]]
    stage = STAGE | {"categories": [60]}
    train = {"linear_start": True, "steps": 1, "optimizer": {"learning_rate": 0}}
    model = ffn.fit({"task": "regression", "embedding": stage, "train": train}, x, 3 * x[:, 0])
    assert_allclose(ffn.predict(model, x), 3 * x[:, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("stage", "words"),
    [({"categories": [3]}, "needs `category_units`"), (STAGE | {"categories": [3] * 3}, "more")],
)
def test_codes_that_do_not_fit_are_refused(stage, words):
    with pytest.raises(ffn.SpecError, match=f"embedding.categories.*{words}"):
        ffn.load_spec({"inputs": 2, "embedding": stage})
