"""Counts, skewed amounts, spreads, and losses of the user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fitted import fitted
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn import linear_model, metrics

import jaxffn as ffn

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2000, 3))
MEAN = 40 * np.exp(0.6 * X[:, 0] - 0.3 * X[:, 1])
COUNTS, SIZES = RANDOM.poisson(MEAN / 20), RANDOM.gamma(3, MEAN / 3)
WEIGHT = RANDOM.integers(3, size=2000)
LINEAR = {"linear_start": True, "steps": 1, "optimizer": {"learning_rate": 0}}
QUICK = {"epochs": 15, "batch_size": 128, "optimizer": {"learning_rate": 0.03}}


def regression(loss=None, scale=None, train=QUICK, **more):
    data = {"target_scale": scale}
    return {"task": "regression", "loss": loss, "data": data, "train": train, **more}


@pytest.mark.parametrize("scale", ["none", None])
@pytest.mark.parametrize(
    ("loss", "y", "deviance"),
    [
        ("poisson", COUNTS, metrics.mean_poisson_deviance),
        ("gamma", SIZES, metrics.mean_gamma_deviance),
    ],
)
def test_deviances_match_scikit_learns(loss, y, deviance, scale):
    model = fitted(regression(loss, scale), X, y)
    expected = deviance(y, ffn.predict(model, X), sample_weight=WEIGHT)
    assert ffn.evaluate(model, X, y, sample_weight=WEIGHT)["loss"] == pytest.approx(expected)
    if scale == "none":
        own = jax.jit(ffn.loss)(model.spec, model.params, ffn.encode(model, X), y, None, WEIGHT)
        assert own == pytest.approx(expected, rel=1e-5)


def test_the_gaussian_loss_and_its_intervals_match_scipys():
    model = fitted(regression("gaussian"), X, SIZES)
    mean, log_deviation = np.array(ffn.apply(model.spec, model.params, ffn.encode(model, X))).T
    normal = stats.norm(mean * SIZES.std() + SIZES.mean(), np.exp(log_deviation) * SIZES.std())
    assert_allclose(ffn.predict(model, X), normal.mean(), atol=1e-4)
    assert ffn.evaluate(model, X, SIZES)["loss"] == pytest.approx(
        -normal.logpdf(SIZES).mean(), 1e-5
    )
    assert_allclose(ffn.predict_interval(model, X, 0.8), normal.interval(0.8), 1e-4, 1e-3)


@pytest.mark.parametrize(
    ("loss", "y", "peer"),
    [
        ("poisson", COUNTS, linear_model.PoissonRegressor),
        ("gamma", SIZES, linear_model.GammaRegressor),
    ],
)
def test_a_linear_start_is_the_generalised_linear_model(loss, y, peer):
    model = ffn.fit(regression(loss, train=LINEAR | {"validation": 0}, hidden=[4]), X, y)
    assert_allclose(ffn.predict(model, X), peer(alpha=0).fit(X, y).predict(X), rtol=0.03)


@pytest.mark.parametrize("loss", ["squared", "gaussian"])
def test_a_logarithm_predicts_the_mean(loss):
    y = MEAN * np.exp(0.8 * np.random.default_rng(1).normal(size=2000))
    model = ffn.fit(regression(loss, "log", output={"init": "zeros"}), X, y)
    assert np.median(ffn.predict(model, X) / MEAN) == pytest.approx(np.exp(0.32), rel=0.08)
    assert_allclose(model(X), ffn.predict(model, X), rtol=1e-4)
    rmse = metrics.root_mean_squared_error(y, ffn.predict(model, X))
    assert ffn.evaluate(model, X, y)["rmse"] == pytest.approx(rmse)


def test_a_logarithm_predicts_a_quantile_as_it_is():
    y = MEAN * np.exp(0.8 * np.random.default_rng(1).normal(size=2000))
    model = ffn.fit(regression("absolute", "log"), X, y)
    assert np.median(ffn.predict(model, X) / MEAN) == pytest.approx(1, rel=0.08)


@pytest.mark.parametrize(
    ("spec", "wrong", "message"),
    [
        (regression("poisson"), -1, "is -1 in row 8.*0 or more"),
        (regression("gamma"), 0, "is 0 in row 8.*above 0"),
        (regression(scale="log"), 0, "is 0 in row 8.*`loss: poisson`"),
    ],
)
def test_targets_out_of_range_are_named(spec, wrong, message):
    with pytest.raises(ffn.DataError, match=message):
        ffn.fit(spec, X, np.where(np.arange(2000) == 7, wrong, SIZES))


@pytest.mark.parametrize(
    "spec",
    [
        regression("poisson", output={"activation": "linear"}),
        regression("gamma", "log"),
        regression("gaussian", output={"units": 3}),
        regression(scale="log", output={"activation": "relu"}),
    ],
)
def test_outputs_that_do_not_suit_the_loss_are_refused(spec):
    with pytest.raises(ffn.SpecError, match="Leave it out"):
        ffn.load_spec(spec)


@pytest.mark.parametrize(
    ("loss", "cost"),
    [
        ("absolute", abs),
        ({"name": "quantile", "quantile": 0.9}, lambda error: error * (0.9 - (error < 0))),
        (
            {"name": "huber", "delta": 5},
            lambda e: np.where(abs(e) < 5, e**2 / 2, 5 * abs(e) - 12.5),
        ),
    ],
)
def test_the_baseline_is_the_best_constant_for_the_loss(loss, cost):
    model = ffn.fit(regression(loss, "none", {"steps": 1}), X, SIZES, validation=(X, SIZES))
    best = optimize.minimize_scalar(lambda constant: cost(SIZES - constant).mean())
    assert model.scores["validation_baseline"]["loss"] == pytest.approx(best.fun, rel=1e-5)


def log_link(log_mean, y):
    return jnp.exp(log_mean) - y * log_mean


def test_a_loss_of_the_users_gets_plain_targets_and_scores_the_model(tmp_path):
    model = ffn.fit(regression(), X, COUNTS, loss=log_link, validation=(X, COUNTS))
    outputs = ffn.predict(model, X)
    assert np.abs(outputs - np.log(MEAN / 20)).mean() < 0.1
    assert model.spec.loss.name == "own_loss"
    expected = float(log_link(outputs, COUNTS).mean())
    assert ffn.evaluate(model, X, COUNTS)["loss"] == pytest.approx(expected, rel=1e-5)
    assert model.scores["validation"]["loss"] == pytest.approx(expected, rel=1e-5)
    constant = float(log_link(np.log(COUNTS.mean()), COUNTS).mean())
    assert model.scores["validation_baseline"]["loss"] == pytest.approx(constant, rel=1e-4)

    path = tmp_path / "model.safetensors"
    ffn.save(model, path)
    assert "loss" not in ffn.evaluate(ffn.load(path), X, COUNTS)
    assert ffn.evaluate(ffn.load(path, loss=log_link), X, COUNTS) == ffn.evaluate(model, X, COUNTS)
    with pytest.raises(ffn.SpecError, match="Pass it again as loss="):
        ffn.fit(ffn.load(path).spec, X, COUNTS)


def test_a_search_compares_losses_by_its_own():
    search = {"space": {"loss": ["squared", "poisson", "gaussian"]}, "folds": 2}
    ranking = ffn.search(regression("poisson", search=search), X, COUNTS)
    assert ranking[0].changes == {"loss": "poisson"}
    assert ranking[0].mean == pytest.approx(metrics.mean_poisson_deviance(COUNTS, MEAN / 20), 0.04)
