"""Many networks at once: ensembles, restarts, cross-validation and search."""

import jax
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import assert_close
from test_splits import folds

import jaxffn as ffn

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 2))
Y = X @ [1, -2] + 0.5 + 0.1 * RANDOM.normal(size=60)
NETWORK = {"hidden": [{"units": 4, "activation": "tanh"}], "output": {"activation": "linear"}}
RATE = "train.optimizer.learning_rate"


def sgd(raw=NETWORK, rate=0.05, **train):
    """Twenty steps on 60 rows, or on as few as 49."""
    plain = {"optimizer": {"name": "sgd", "learning_rate": rate}, "batch_size": 16, "epochs": 5}
    return ffn.load_spec(raw | {"train": plain | train})


def member(model, i):
    return jax.tree.map(lambda leaf: np.asarray(leaf, float)[i], model.params)


def splits(k, seed=0):
    return folds(Y, "regression", k, seed=seed)


def searching(space, spec=None, **plan):
    plan = {"space": space, "folds": 2, **plan}
    return ffn.override(spec or sgd(validation=0), {"search": plan})


@pytest.mark.parametrize("count", [3, 9])
def test_each_member_follows_its_single_fit(count):
    model = ffn.fit(sgd(seed=5, steps=20, ensemble={"folds": count}), X, Y)
    assert model.members == count
    errors = []
    for i, (train, held) in enumerate(splits(count, seed=5)):
        alone = ffn.fit(
            sgd(seed=5 + i, steps=20), X[train], Y[train], validation=(X[held], Y[held])
        )
        assert_close(member(model, i), alone.params)
        own = np.array(model.history["member"]) == i
        for name, values in alone.history.items():
            assert_allclose(np.array(model.history[name])[own], values, 1e-4)
        errors += list(ffn.predict(alone, X[held]) - Y[held])
    assert len(errors) == 60
    assert_allclose(model.scores["validation"]["rmse"], np.mean(np.square(errors)) ** 0.5, 0.05)
    each = [reference.apply(NETWORK, member(model, i), X)[:, 0] for i in range(count)]
    assert_allclose(ffn.predict(model, X), np.mean(each, 0), atol=1e-5)


def test_stacked_members_stop_when_their_single_fits_do():
    train = {"rate": 0.3, "epochs": 60, "patience": 1}
    model = ffn.fit(sgd(**train, ensemble={"folds": 9}), X, Y)
    lengths = np.bincount(model.history["member"])
    assert len(set(lengths)) > 1
    for i, (rows, held) in enumerate(splits(9)):
        alone = ffn.fit(sgd(**train, seed=i), X[rows], Y[rows], validation=(X[held], Y[held]))
        assert lengths[i] == len(alone.history["loss"])
        assert_close(member(model, i), alone.params, 1e-3)


@pytest.mark.parametrize(("activation", "classes"), [("sigmoid", 2), ("softmax", 3)])
def test_an_ensemble_averages_probabilities(activation, classes):
    raw = {"output": {"activation": activation}}
    model = ffn.fit(sgd(raw, ensemble={"folds": 3}), X, np.arange(60) % classes)
    mean = np.mean([reference.apply(raw, member(model, i), X) for i in range(3)], 0)
    probabilities = ffn.predict_proba(model, X)
    assert_allclose(probabilities[:, -mean.shape[1] :], mean, atol=1e-6)
    assert (ffn.predict(model, X) == probabilities.argmax(1)).all()


def test_restarts_keep_the_best_start():
    model = ffn.fit(sgd(restarts=4, validation=0, seed=3), X, Y)
    alone = [ffn.fit(sgd(validation=0, seed=3 + i), X, Y) for i in range(4)]
    assert model.members is None
    assert_close(model.params, min(alone, key=lambda one: one.history["loss"][-1]).params)


def test_variants_are_weighted_by_how_well_they_validate():
    model = ffn.fit(sgd(ensemble={"folds": 2, "variants": [{RATE: 1e-6}, {RATE: 0.1}]}), X, Y)
    assert sum(model.member_weights) == pytest.approx(1)
    assert sum(model.member_weights[-2:]) > 0.9
    assert model.scores["validation"]["r2"] > 0.9
    each = [reference.apply(NETWORK, member(model, i), X)[:, 0] for i in range(model.members)]
    assert_allclose(ffn.predict(model, X), np.average(each, 0, model.member_weights), atol=1e-5)


def test_a_variant_may_not_change_the_network():
    with pytest.raises(ffn.SpecError, match="variants"):
        ffn.fit(sgd(ensemble={"variants": [{"hidden.0.units": 9}]}), X, Y)


def test_a_member_that_diverges_is_left_out(caplog):
    model = ffn.fit(sgd(ensemble={"folds": 2, "variants": [{RATE: 1e6}, {}]}), X, Y)
    assert model.members == 2
    assert "Left out 2 of 4 members. Training diverged" in caplog.text
    assert np.isfinite(ffn.predict(model, X)).all()


def test_cross_validation_fits_everything_again_for_each_fold():
    spec = sgd(NETWORK | {"data": {}}, validation=0)
    found = ffn.cross_validate(spec, X, Y, folds=3)
    for fold, (train, held) in enumerate(splits(3)):
        wanted = ffn.evaluate(ffn.fit(spec, X[train], Y[train]), X[held], Y[held])
        assert {name: found[name][fold] for name in found} == pytest.approx(wanted, 1e-5)


def test_a_search_ranks_what_cross_validation_would_score():
    ranking = ffn.search(searching({RATE: [1e6, 1e-4, 0.1, 0.01]}, score="r2"), X, Y)
    assert [one.changes[RATE] for one in ranking] == [0.1, 0.01, 1e-4, 1e6]
    assert "diverged" in ranking[-1].failure
    for one in ranking[:3]:
        assert_allclose(one.scores, ffn.cross_validate(one.spec, X, Y, folds=2)["r2"], 1e-5)
        assert one.spread == pytest.approx(np.std(one.scores, ddof=1))


def test_candidates_of_one_shape_share_a_compilation(compilations):
    spec = sgd({"hidden": [{"units": 3, "activation": "leaky_relu"}]}, validation=0)
    space = {RATE: [0.01, 0.05], "hidden.0.activation.slope": [0, 0.5], "output.l2": [0, 0.1]}
    ranking = ffn.search(searching(space, spec), X, Y)
    assert len({one.mean for one in ranking}) == 8
    assert len(compilations) <= 4  # to start, to train, to predict and to score
    plain = next(one for one in ranking if not any(list(one.changes.values())[1:]))
    assert_allclose(plain.scores, ffn.cross_validate(plain.spec, X, Y, folds=2)["loss"], 1e-4)


def test_a_search_over_the_scaling_of_the_target_compares_like_with_like():
    spec = sgd(NETWORK | {"data": {}}, validation=0)
    ranking = ffn.search(searching({"data.target_scale": ["none", "standard"]}, spec), X, Y / 100)
    errors = [np.mean(ffn.cross_validate(one.spec, X, Y / 100, folds=2)["rmse"]) for one in ranking]
    assert errors[0] < errors[1]


def test_a_random_search_is_seeded_and_stays_in_its_ranges():
    space = {RATE: {"low": 1e-3, "high": 0.1, "log": True}, "train.epochs": {"low": 1, "high": 3}}
    first, again = (ffn.search(searching(space, trials=6), X, Y) for _ in range(2))
    assert first == again
    assert len(first) == 6
    assert all(1e-3 <= one.changes[RATE] <= 0.1 for one in first)
    assert {one.changes["train.epochs"] for one in first} <= {1, 2, 3}


def test_mistakes_in_a_search_are_named():
    with pytest.raises(ffn.SpecError, match="no `search` section"):
        ffn.search(sgd(), X, Y)
    with pytest.raises(ffn.SpecError, match="Did you mean 'epochs'"):
        ffn.search(searching({"train.epoch": [1, 2]}), X, Y)


def table(y, **columns):
    return {"a": X[:, 0], "b": X[:, 1], "y": y, **columns}


def silent(data, **train):
    """A network that always says 0, so that a mean absolute error shows which rows it scored."""
    data = {"target": "y", "target_scale": "none", **data}
    return sgd({"task": "regression", "data": data, "output": {"init": "zeros"}}, 0, **train)


def test_a_group_stays_in_one_fold():
    group = np.arange(60) % 3
    rows = table(10.0**group, who=group)
    errors = ffn.cross_validate(silent({"group": "who"}, validation=0), rows, folds=3)["mae"]
    assert sorted(errors) == pytest.approx([1, 10, 100])


def test_the_newest_rows_test_and_every_member_validates_on_the_next_newest():
    day = np.random.default_rng(1).permutation(60)
    spec = silent({"time": "day", "backtest": False, "test": 1 / 6}, ensemble={"folds": 3})
    model = ffn.fit(spec, table(day, day=day))
    assert model.scores["test"]["mae"] == pytest.approx(np.mean(range(50, 60)))
    assert model.scores["validation"]["mae"] == pytest.approx(np.mean(range(40, 50)))
    assert_allclose(model.history["validation_loss"], np.mean(np.arange(40, 50) ** 2), 1e-6)
    assert model.scores["test_baseline"]["mae"] == pytest.approx(54.5 - 19.5)


def test_test_rows_have_no_effect_on_training():
    spec = sgd(NETWORK | {"data": {"target": "y", "time": "day", "exclude": "day", "test": 0.2}})
    day = np.arange(60)
    model, other = (ffn.fit(spec, table(Y + shift * (day >= 48), day=day)) for shift in (0, 99))
    assert_close(model.params, other.params, 0)
    assert model.scores["test"]["rmse"] < 5 < other.scores["test"]["rmse"]
