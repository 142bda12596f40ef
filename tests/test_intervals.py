"""Prediction intervals."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxffn as ffn

TRAIN = {"epochs": 10, "optimizer": {"learning_rate": 0.02}, "ensemble": {"folds": 3}}
SPEC = {"data": {"target": "y"}, "train": TRAIN}


def rows(count, seed):
    """The noise follows a column and a category that have no bearing on the mean."""
    random = np.random.default_rng(seed)
    a, b, noise = random.normal(size=(3, count))
    shop = random.choice(["calm", "wild"], count)
    spread = (0.3 + abs(b)) * np.where(shop == "wild", 3, 1)
    return {"a": a, "b": b, "shop": shop, "y": 1000 + 20 * a + spread * noise}, spread


@pytest.fixture(scope="module")
def model():
    return ffn.fit(SPEC, rows(2000, 0)[0])


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.98])
def test_they_cover_and_follow_the_noise(model, coverage):
    new, spread = rows(5000, 1)
    low, high = ffn.predict_interval(model, new, coverage)
    inside = (low <= new["y"]) & (new["y"] <= high)
    assert inside.mean() == pytest.approx(coverage, abs=0.03)
    assert inside[spread > 3].mean() == pytest.approx(coverage, abs=0.06)
    assert np.corrcoef(high - low, spread)[0, 1] > 0.9


def test_evaluate_reports_them_and_a_file_keeps_them(model, tmp_path):
    new, _ = rows(500, 2)
    low, high = ffn.predict_interval(model, new)
    scores = ffn.evaluate(model, new)
    assert scores["coverage"] == pytest.approx(np.mean((low <= new["y"]) & (new["y"] <= high)))
    assert scores["interval_width"] == pytest.approx(np.mean(high - low))
    ffn.save(model, tmp_path / "model")
    assert_allclose(ffn.predict_interval(ffn.load(tmp_path / "model"), new), [low, high], rtol=0)


def test_each_target_has_its_own():
    x, noise = np.random.default_rng(0).normal(size=(2, 600, 2))
    model = ffn.fit({"data": {}, "train": TRAIN}, x, x + noise * [1, 10])
    low, high = ffn.predict_interval(model, x)
    assert_allclose((high - low).mean(0), [3.29, 32.9], rtol=0.12)


def test_counts_have_no_end_below_zero():
    x = np.random.default_rng(0).normal(size=(300, 2))
    y = np.random.default_rng(1).poisson(np.exp(x[:, 0] - 1))
    low, high = ffn.predict_interval(ffn.fit({"data": {}, "loss": "poisson"}, x, y), x)
    assert low.min() == 0 < high.min()


def test_what_has_none_says_why(model):
    few, _ = rows(30, 0)
    with pytest.raises(ffn.DataError, match="need 99 held-out rows, but the model has 30"):
        ffn.predict_interval(ffn.fit(SPEC, few), few, 0.99)
    with pytest.raises(ffn.SpecError, match=r"such as 0\.9, not 90"):
        ffn.predict_interval(model, few, 90)
    with pytest.raises(ffn.SpecError, match="those weights alone"):
        ffn.predict_interval(jax.tree.map(lambda leaf: 2 * leaf, model), few)
    with pytest.raises(ffn.SpecError, match="for amounts"):
        ffn.predict_interval(ffn.build("xor"), [[0, 1]])


def test_a_gammas_stay_in_proportion_past_the_training_range():
    x, noise = np.random.default_rng(0).normal(size=(2, 500, 1))
    model = ffn.fit({"data": {}, "loss": "gamma", "train": TRAIN}, x, np.exp(4 + x + 0.3 * noise))
    far = np.array([[0.0], [5.0]])
    low, high = ffn.predict_interval(model, far)
    assert_allclose((high - low) / ffn.predict(model, far), 1, atol=0.25)


def test_one_wild_target_spoils_neither_a_median_nor_its_intervals():
    x, noise = np.random.default_rng(0).normal(size=(2, 500))
    y = np.append(x[1:] + noise[1:], 1e5)
    model = ffn.fit({"data": {}, "loss": "absolute", "train": TRAIN}, np.roll(x, -1)[:, None], y)
    assert_allclose(ffn.predict_interval(model, [[1.0]]), [[-0.64], [2.64]], atol=0.35)


def test_after_a_shift_in_time_they_are_as_wide_as_the_backtests_errors():
    (a, noise), day = np.random.default_rng(0).normal(size=(2, 500)), np.arange(500)
    table = {"day": day, "a": a, "y": 5 * a + noise + 20 * (day > 450)}
    model = ffn.fit(SPEC | {"data": {"target": "y", "time": "day"}}, table)
    low, high = ffn.predict_interval(model, {"day": 500 + day, "a": a})
    assert 20 < (high - low).min() < (high - low).max() < 80
