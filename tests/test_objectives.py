"""Outputs of any width under `loss=`, and objectives that see the params."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxffn as ffn

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(240, 2))
Y = 50 + 3 * X[:, 0] + 0.5 * RANDOM.normal(size=240)
RATE = "train.optimizer.learning_rate"
LINE = ffn.load_spec(
    {
        "task": "regression",
        "inputs": 2,
        "output": {"units": 1, "bias": False},
        "train": {"optimizer": {"name": "adamw", "learning_rate": 0.1}, "epochs": 30},
    }
)
EXTRA = {"extra": {"offset": 49, "log_noise": [jnp.zeros(())]}}


def likelihood(params, x, y, key):
    extra = params["extra"]
    misses = y[:, 0] - extra["offset"] - ffn.apply(LINE, params, x)[:, 0]
    return (misses / jnp.exp(extra["log_noise"][0])) ** 2 / 2 + extra["log_noise"][0]


def fit(changes=None, **more):
    return ffn.fit(
        ffn.override(LINE, changes or {}), X, Y, objective=likelihood, **{"params": EXTRA} | more
    )


def test_extra_params_are_learned_and_the_objective_scores_the_model():
    model = fit({"train.optimizer.weight_decay": 0.01}, validation=(X, Y))
    extra = model.params["extra"]
    assert (extra["offset"], np.exp(extra["log_noise"][0])) == pytest.approx((50, 0.5), abs=0.07)
    expected = float(likelihood(model.params, X, Y[:, None], None).mean())
    assert model.spec.loss.name == "own_objective"
    for found in (model.scores["validation"], ffn.evaluate(model, X, Y)):
        assert found["loss"] == pytest.approx(expected, abs=1e-5)
    assert min(model.history["validation_loss"]) == pytest.approx(expected, abs=1e-5)
    assert ffn.loss(model.spec, model.params, X, Y[:, None]) == pytest.approx(expected, abs=1e-5)
    assert next(iter(ffn.importance(model, X, Y))) == "x1"


def test_fit_is_the_public_step():
    changes = {"train.steps": 5, "train.batch_size": "full", "train.validation": 0}
    spec = ffn.override(LINE, changes)
    optimizer = ffn.optimizer(spec)
    params = ffn.init(spec, jax.random.key(0)) | jax.tree.map(jnp.float32, EXTRA)
    state = ffn.init_state(spec, optimizer, params)
    step = jax.jit(
        lambda s: ffn.train_step(spec, optimizer, s, X, Y[:, None], objective=likelihood)
    )
    for _ in range(5):
        state, _ = step(state)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-5), fit(changes).params, state.params)


def test_ensembles_and_restarts_are_judged_by_it():
    variants = [{RATE: 0}, {RATE: 0.1}]
    model = fit({"train.ensemble": {"folds": 3, "variants": variants}})
    assert model.members == 3
    assert_allclose(model.params["extra"]["offset"], 50, atol=0.15)
    assert model.scores["validation"]["loss"] == pytest.approx(0.5 + np.log(0.5), abs=0.12)
    each = [ffn.evaluate(ffn.member(model, i), X, Y)["loss"] for i in range(3)]
    assert ffn.evaluate(model, X, Y)["loss"] == pytest.approx(np.mean(each), abs=1e-5)
    few = {"train.epochs": 1, "train.seed": 1}
    one, best = (fit(few | {"train.restarts": n}).scores["validation"]["loss"] for n in (1, 6))
    assert best < one


def test_cross_validation_and_search():
    own = {"objective": likelihood, "params": EXTRA}
    scores = ffn.cross_validate(LINE, X, Y, folds=2, **own)
    assert_allclose(scores["loss"], 0.5 + np.log(0.5), atol=0.2)
    spec = ffn.override(LINE, {"search": {"space": {RATE: [1e-4, 0.1]}, "folds": 2}})
    best, _ = ffn.search(spec, X, Y, **own)
    assert (best.changes, best.mean) == ({RATE: 0.1}, pytest.approx(np.mean(scores["loss"])))


def test_a_run_resumes_and_goes_on(tmp_path):
    path, changes = tmp_path / "run", {"train.epochs": 4, "train.snapshots": 3}
    fit(changes, checkpoint=path, callback=lambda record: record["epoch"] == 2)
    resumed = fit(changes, checkpoint=path)
    jax.tree.map(assert_array_equal, resumed.params, fit(changes).params)
    still = fit({RATE: 0, "train.epochs": 1}, start=path, params=None)
    jax.tree.map(assert_array_equal, still.params, resumed.params)


class Physics(NamedTuple):
    mass: float
    drag: object


@pytest.mark.parametrize("members", [None, {"folds": 2}])
def test_any_tree_of_extras_is_saved(members, tmp_path):
    extra = {"a/b": 1.0, "a": {"b": np.arange(3), "none": None}, "c": Physics(2.0, (3.0, [4.0]))}

    def objective(params, x, y, key):
        return ffn.apply(LINE, params, x)[:, 0] ** 2 + params["extra"]["c"].mass ** 2

    spec = ffn.override(LINE, {"train.epochs": 1, "train.ensemble": members, "train.snapshots": 2})
    model = ffn.fit(spec, X, objective=objective, params={"extra": extra})
    ffn.save(model, tmp_path / "model")
    loaded = ffn.load(tmp_path / "model", objective=objective)
    assert repr(loaded.params) == repr(model.params)
    assert ffn.evaluate(loaded, X, 0 * Y) == ffn.evaluate(model, X, 0 * Y)
    assert "<h1>" in ffn.report(ffn.load(tmp_path / "model"), X, 0 * Y)


def two_bumps(outputs, y):
    """A mixture of two unit normals."""
    return -jax.nn.logsumexp(-((y - outputs) ** 2) / 2, axis=1)


def test_under_a_loss_the_outputs_may_have_any_width():
    y = 5 + np.where(np.arange(240) % 2, 4, -4) + X[:, 1] / 10
    output = {"units": 2, "init": "zeros", "bias_init": "he_normal"}
    spec = {"data": {}, "output": output, "train": {"optimizer": "lbfgs"}}
    model = ffn.fit(spec, X, y, loss=two_bumps)
    assert_allclose(np.sort(ffn.predict(model, X).mean(0)), [1, 9], atol=0.05)
    assert_allclose(model(X), ffn.predict(model, X), atol=1e-5)
    assert set(ffn.evaluate(model, X, y)) == {"loss"}
    assert "<h1>" in ffn.report(model, X, y)
    with pytest.raises(ffn.SpecError, match="target_scale: none"):
        ffn.fit(spec | {"data": {"target_scale": "standard"}}, X, y, loss=two_bumps)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objective": lambda params, x, y, key: jnp.sum(y)}, "a loss for each row"),
        ({"objective": likelihood, "loss": two_bumps}, "one of them"),
        ({"objective": "squared"}, "takes a function"),
        ({"objective": likelihood, "params": {"extra": {"k": "1"}}}, "real numbers"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ffn.SpecError, match=message):
        ffn.fit(LINE, X, Y, **arguments)


def test_each_members_answer_is_in_the_targets_units():
    spec = {"data": {}, "train": {"epochs": 2, "ensemble": {"folds": 3}}}
    model = ffn.fit(spec, X, Y)
    each = ffn.predict(model, X, members=True)
    assert_allclose(each, [ffn.member(model, i)(X) for i in range(3)], rtol=1e-5)
    assert_allclose(each.mean(0), ffn.predict(model, X), rtol=1e-6)
    model = ffn.fit(spec, X, np.where(Y > 50, "high", "low"))
    chances = ffn.predict_proba(model, X, members=True)
    assert_allclose(chances.mean(0), ffn.predict_proba(model, X), atol=1e-6)
    assert_array_equal(ffn.predict(model, X, members=True) == "low", chances[..., 1] > 0.5)


def test_an_objective_runs_its_own_spec_in_a_search_and_is_dropped_by_pruning():
    x = np.linspace(-1, 1, 40)[:, None]
    spec = ffn.load_spec({"hidden": [{"units": "auto"}], "train": {"steps": 3}})

    def small(params, x, y, key):
        return ffn.apply(spec, params, x) ** 2

    def search(**space):
        space = {f"hidden.0.{key}": values for key, values in space.items()}
        searched = ffn.override(spec, {"search": {"space": space, "folds": 2}})
        return ffn.search(searched, x, objective=small)

    assert {one.changes["hidden.0.units"] for one in search(units=[2, 3]) if one.scores} == {2, 3}
    with pytest.raises(ffn.SpecError, match="would ignore a change of activation"):
        search(activation=["relu", "tanh"])
    model = ffn.fit(spec, x, objective=small)
    assert set(model.scores["validation"]) == {"loss"}
    spec = model.spec
    pruned = ffn.prune(model, x, x)
    assert pruned.removed
    assert pruned.after["rmse"] == pytest.approx(pruned.before["rmse"], rel=0.02)
