"""Scores that can be believed: on noise, on copies, in time, and beside their rivals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model, metrics

import jaxffn as ffn

RATE = "train.optimizer.learning_rate"
LINEAR = {"train.linear_start": True, "train.steps": 1, RATE: 0}


def ensemble(task="classification", **more):
    """Many epochs and variants to choose from, on few rows."""
    team = {"folds": 10, "variants": [{RATE: 0.1}, {RATE: 0.03}, LINEAR]}
    train = {"epochs": 40, "batch_size": "full", "ensemble": team}
    return {"task": task, "data": {}, "hidden": [16], "train": train, **more}


def plain(task="classification", data=None, **train):
    train = {"epochs": 40, "optimizer": {"learning_rate": 0.03}} | train
    return {"task": task, "data": data or {}, "hidden": [16], "train": train}


def test_noise_scores_as_noise():
    spec, y = ensemble(threshold="balanced_accuracy"), np.arange(40) % 2
    tables = (np.random.default_rng(seed).normal(size=(40, 6)) for seed in range(16))
    scores = [ffn.fit(spec, x, y).scores["validation"] for x in tables]
    for name in ("auc", "balanced_accuracy"):
        assert 0.4 < np.mean([one[name] for one in scores]) < 0.55


def test_the_scores_are_those_of_the_out_of_fold_answers():
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 6))
    y = np.where(np.arange(400) == 5, np.nan, 100 + x[:, 0] + random.normal(size=400))
    model = ffn.fit(ensemble("regression"), x, y)
    known, scores = ~np.isnan(y), model.scores
    assert (np.isnan(model.out_of_fold) == ~known).all()
    errors = (model.out_of_fold - y)[known]
    assert scores["validation"]["rmse"] == pytest.approx(np.mean(errors**2) ** 0.5, rel=1e-5)
    standard_error = abs(errors).std() / 399**0.5
    assert scores["validation_standard_error"]["mae"] == pytest.approx(standard_error, rel=0.4)
    peer = linear_model.RidgeCV(store_cv_results=True).fit(x[known], y[known])
    assert scores["validation_linear"]["rmse"] == pytest.approx((-peer.best_score_) ** 0.5, 0.02)
    assert scores["validation_baseline"]["rmse"] == pytest.approx(y[known].std(), rel=1e-5)


def test_one_network_answers_only_the_rows_that_it_held_out():
    x = np.random.default_rng(0).normal(size=(100, 2))
    model = ffn.fit(plain(), x, x[:, 0] > 0)
    held = ~np.isnan(model.out_of_fold[:, 0])
    assert held.sum() == 20
    assert_allclose(model.out_of_fold[held], ffn.predict_proba(model, x[held]), atol=1e-6)
    assert ffn.fit(plain(validation=0), x, x[:, 0] > 0).out_of_fold is None


@pytest.mark.parametrize("with_ids", [False, True])
def test_copies_stay_on_one_side(with_ids, caplog):
    random = np.random.default_rng(0)
    x, y = np.tile(random.normal(size=(100, 3)), (3, 1)), np.tile(random.integers(2, size=100), 3)
    rows = dict(zip("abc", x.T, strict=True)) | ({"id": np.arange(300)} if with_ids else {})
    held = ~np.isnan(ffn.fit(plain(epochs=1), rows, y).out_of_fold[:, 0]).reshape(3, 100)
    assert held.any() and (held == held[0]).all()
    assert "200 copies of other rows" in caplog.text
    apart = ffn.fit(plain(epochs=1, copies="apart"), rows, y).out_of_fold[:, 0].reshape(3, 100)
    assert (np.isnan(apart) != np.isnan(apart[0])).any()


@pytest.mark.parametrize("kind", ["twice", "oversampled"])
def test_copies_of_coarse_rows_are_found(kind, caplog):
    random = np.random.default_rng(0)
    x, y = random.integers(20, size=(500, 3)), random.random(500) < 0.05
    more = np.arange(500) if kind == "twice" else np.repeat(np.flatnonzero(y), 15)
    ffn.resolve(plain(), np.r_[x, x[more]], np.r_[y, y[more]])
    assert "copies of other rows" in caplog.text


@pytest.mark.parametrize("kind", ["few values", "sparse", "one code", "named code", "products"])
def test_rows_that_repeat_by_nature_are_no_copies(kind, caplog):
    random = np.random.default_rng(0)
    item, sparse = random.integers(200, size=1000), random.integers(25, size=(3, 1000))
    rows, y = {
        "few values": ({"a": item % 3, "b": item % 5, "c": item % 7}, item % 105 < 40),
        "sparse": (dict(zip("abc", sparse, strict=True)), sparse[0] < 9),
        "named code": ({"a": item % 7, "code": item, "name": item.astype(str)}, item % 2),
        "one code": ({"place": item.astype(str)}, item % 2),
        "products": (
            dict(zip("abc", random.normal(size=(3, 200))[:, item], strict=True)),
            random.random(1000) < 0.3,
        ),
    }[kind]
    model = ffn.fit(plain(epochs=1), rows, y)
    assert "copies" not in caplog.text
    assert (~np.isnan(model.out_of_fold[:, 0])).sum() == 200


def stepping(days=500):
    day = np.arange(days)
    return {"day": day, "y": np.where(day < 425, 100, 150) + np.sin(day)}


def test_with_times_a_backtest_scores_and_the_newest_rows_are_learned():
    model = ffn.fit(plain("regression", {"target": "y", "time": "day"}), stepping())
    assert ffn.predict(model, {"day": np.arange(425, 500)}).mean() == pytest.approx(150, abs=10)
    assert np.flatnonzero(~np.isnan(model.out_of_fold)).tolist() == list(range(400, 500))
    assert_allclose(model.out_of_fold[400:], 100, atol=5)
    assert model.scores["validation"]["mae"] == pytest.approx(37.5, abs=3)


def test_a_run_with_a_backtest_resumes(tmp_path):
    spec, path = plain("regression", {"target": "y", "time": "day"}, epochs=4), tmp_path / "run"
    ffn.fit(spec, stepping(), checkpoint=path, callback=lambda record: record["epoch"] == 2)
    resumed, unbroken = ffn.fit(spec, stepping(), checkpoint=path), ffn.fit(spec, stepping())
    assert (resumed.scores, resumed.history) == (unbroken.scores, unbroken.history)


@pytest.mark.parametrize("kind", ["label", "code", "gap", "amount", "none"])
def test_a_column_that_gives_the_target_away_is_named(kind, caplog):
    a, b = np.random.default_rng(0).normal(size=(2, 300))
    y = a + b if kind == "amount" else np.where(a + b > 1, "bad", "good")
    later = {
        "label": np.where(a + b > 1, "closed", "open"),
        "code": np.char.add(np.where(a + b > 1, "x", "y"), (np.arange(300) % 20).astype(str)),
        "gap": np.where(a + b > 1, a, np.nan),
        "amount": np.where(np.arange(300) % 40, np.round(1.2 * (a + b), 2), np.nan),
        "none": a + b / 2,
    }[kind]
    ffn.resolve({"data": {"target": "y"}}, {"a": a, "b": b, "later": later, "y": y})
    assert ("The column 'later' all but gives the target" in caplog.text) == (kind != "none")


@pytest.mark.parametrize("positive", ["a", "b"])
@pytest.mark.parametrize("score", ["f1", "accuracy", "balanced_accuracy"])
def test_a_threshold_maximises_its_score_and_is_saved(score, positive, tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 2))
    y = np.where(x[:, 0] + random.normal(size=300) > 1.5, "b", "a")
    spec = plain(epochs=5) | {"threshold": score, "positive_class": positive}
    ffn.save(ffn.fit(spec, x, y, validation=(x, y)), tmp_path / "model")
    model = ffn.load(tmp_path / "model")
    chances, measure = (
        ffn.predict_proba(model, x)[:, "ab".index(positive)],
        getattr(metrics, f"{score}_score"),
    )
    assert ((ffn.predict(model, x) == positive) == (chances >= model.threshold)).all()
    best = max(measure(y == positive, chances >= tried) for tried in [*chances[::3], 1])
    assert ffn.evaluate(model, x, y)[score] >= best - 1e-9


@pytest.mark.parametrize(
    ("spec", "y"), [({"task": "regression"}, np.arange(30.0)), ({}, list("abc") * 10)]
)
def test_a_threshold_is_for_two_classes(spec, y):
    with pytest.raises(ffn.SpecError, match="for two classes"):
        ffn.fit(spec | {"threshold": 0.3}, np.eye(30), y)
