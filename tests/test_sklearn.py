import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import jaxffn as ffn
from jaxffn.sklearn import FFNClassifier, FFNRegressor, from_sklearn

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

SMALL = {"data": {}, "train": {"optimizer": {"learning_rate": 0.1}, "steps": 100, "validation": 0}}
STOCHASTIC = {
    "check_sample_weight_equivalence_on_dense_data": "Repeated rows fall into different batches, "
    "so they give the same gradient as a weight only on average."
}
X = np.random.default_rng(0).normal(size=(60, 3))
TARGETS = {
    "binary": np.where(X[:, 0] > 0, "yes", "no"),
    "multiclass": np.array([30, 10, 20])[X.argmax(1)],
    "multilabel": (X > 0).astype(int),
    "amount": X @ [1, 2, 3],
    "amounts": X[:, :2] * [1, -2],
}


def table(rows=60):
    colour = np.array(["red", "green", None])[np.arange(rows) % 3]
    size = np.where(np.arange(rows) % 7, X[:rows, 0], np.nan)
    frame = pd.DataFrame({"same": 1.0, "colour": pd.Categorical(colour), "size": size})
    return frame, np.where(colour == "red", "stop", "go")


CHECKS = parametrize_with_checks(
    [FFNClassifier(SMALL), FFNRegressor(SMALL)], expected_failed_checks=lambda _: STOCHASTIC
)


# scikit-learn 1.7 gives a generator, which pytest refuses.
@pytest.mark.parametrize(CHECKS.args[0], list(CHECKS.args[1]), **CHECKS.kwargs)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_column_names_are_checked():
    check_dataframe_column_names_consistency("FFNRegressor", FFNRegressor(SMALL))


def test_it_trains_what_fit_trains():
    frame, y = table()
    weight = np.arange(60) % 4
    fitted = FFNClassifier(SMALL, random_state=3).fit(frame, y, sample_weight=weight)
    spec = ffn.override(ffn.load_spec(SMALL), {"train.seed": 3})
    expected = ffn.predict_proba(ffn.fit(spec, frame, y, sample_weight=weight), frame)
    for copy in (fitted, pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(copy.predict_proba(frame), expected)
    assert (fitted.predict(frame) == y).all()
    assert (fitted.predict(pl.from_pandas(frame)) == y).all()
    assert from_sklearn(fitted) is fitted.model_
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_array_equal(fitted.predict_proba(frame.to_numpy()), expected)


def test_columns_without_names_count_by_place():
    frame, y = table()
    numbered = frame.set_axis([2, 0, 1], axis=1)
    for rows in (numbered, frame.to_numpy()):
        fitted = FFNClassifier(SMALL).fit(rows, y)
        assert fitted.score(numbered, y) == fitted.score(frame.to_numpy(), y) == 1


def test_an_array_may_hold_a_column_that_the_frame_left_out():
    rows, y = np.column_stack([np.ones(60), X]), pd.Series(X[:, 0] > 0, dtype="Int64")
    fitted = FFNClassifier(SMALL).fit(pd.DataFrame(rows), y)
    assert fitted.score(rows, y) > 0.9
    assert fitted.classes_.dtype == np.int64


def test_a_memory_map_gives_the_same_model(tmp_path):
    """joblib hands large arrays to its workers as memory maps."""
    np.save(tmp_path / "x.npy", X)
    mapped, y = np.load(tmp_path / "x.npy", mmap_mode="r"), TARGETS["amount"]
    one, other = (FFNRegressor(SMALL).fit(rows, y).predict(X) for rows in (X, mapped))
    np.testing.assert_array_equal(one, other)


def test_settings_reach_the_spec():
    spec = {"hidden": [{"units": 9, "layer_norm": True}], "train": {"min_steps": 500}}
    settings = {"activation": "tanh", "dropout": 0.1, "l2": 0.01, "learning_rate": 0.02}
    estimator = FFNRegressor(spec, hidden=(4, np.int64(5)), epochs=2, batch_size=16, **settings)
    estimator.set_params(overrides={"loss": "huber"}, random_state=7)
    got = clone(estimator).fit(X, TARGETS["amount"]).model_
    assert [
        (h.units, h.activation.name, h.dropout, h.l2, h.layer_norm) for h in got.spec.hidden
    ] == [(units, "tanh", 0.1, 0.01, True) for units in (4, 5)]
    train = got.spec.train
    assert (train.optimizer.learning_rate, train.batch_size, train.seed) == (0.02, 16, 7)
    assert (got.spec.loss.name, got.spec.output.l2, got.history["epoch"][-1]) == ("huber", 0.01, 2)


def test_pipelines_and_searches():
    y = TARGETS["binary"]
    pipeline = make_pipeline(StandardScaler(), FFNClassifier(SMALL))
    search = GridSearchCV(pipeline, {"ffnclassifier__learning_rate": [0, 0.1]}, cv=2).fit(X, y)
    assert search.best_params_ == {"ffnclassifier__learning_rate": 0.1}
    scores = cross_val_score(pipeline, X, y, cv=2, scoring="roc_auc")
    assert scores.min() > 0.95


def test_the_recipe_takes_fewer_rows_than_folds():
    fitted = FFNClassifier(hidden=16).fit(X[:3], [5, 7, 9])
    assert fitted.predict(X[:3]).tolist() == [5, 7, 9]


def test_whole_numbers_are_amounts_to_a_regressor():
    y = X.argmax(1)
    assert len(np.unique(FFNRegressor(SMALL).fit(X, y).predict(X))) == len(X)


def test_labels_come_back_as_written():
    y = np.where(X[:, 0] > 0, " b", "a")
    fitted = FFNClassifier(SMALL).fit(X, y)
    assert fitted.classes_.tolist() == [" b", "a"]
    assert fitted.score(X, y) > 0.9
    with pytest.raises(ffn.DataError, match="one spelling"):
        fitted.fit(X, np.array(["a", "a ", "b"] * 20))


def test_a_spec_for_the_other_task_is_refused():
    with pytest.raises(ffn.SpecError, match="FFNClassifier cannot train a spec for regression"):
        FFNClassifier("tabular-regression").fit(X, TARGETS["binary"])


@pytest.mark.parametrize(
    ("target", "activation"),
    list(zip(TARGETS, ["relu", "tanh", "logistic", "identity", "relu"], strict=True)),
)
def test_an_imported_mlp_predicts_as_the_original(target, activation):
    kind = MLPRegressor if target.startswith("amount") else MLPClassifier
    mlp = kind(hidden_layer_sizes=(7, 5), activation=activation, max_iter=30, random_state=0)
    model = from_sklearn(mlp.fit(X, TARGETS[target]))
    if kind is MLPRegressor:
        np.testing.assert_allclose(ffn.predict(model, X), mlp.predict(X), atol=1e-5, strict=True)
    else:
        np.testing.assert_allclose(ffn.predict_proba(model, X), mlp.predict_proba(X), atol=1e-5)
        assert ffn.predict(model, X).tolist() == mlp.predict(X).tolist()


def test_an_imported_mlp_trains_on_with_its_names_and_classes():
    frame, y = pd.DataFrame(X * 3 + 1, columns=["c", "a.b", "id"]), TARGETS["multiclass"]
    mlp = MLPClassifier((6,), max_iter=5, random_state=0).fit(frame, y)
    model, shuffled = from_sklearn(mlp), frame[["id", "c", "a.b"]].assign(extra="x")
    still = ffn.override(model.spec, {"train.optimizer.learning_rate": 0})
    for same in (model, ffn.fit(still, shuffled, y, params=model.params)):
        got = ffn.predict_proba(same, shuffled)
        np.testing.assert_allclose(got, mlp.predict_proba(frame), atol=1e-5)
    better = ffn.fit(model.spec, shuffled, y, params=model.params)
    assert (better.classes, better.encoding.names) == ((10, 20, 30), ("c", "a.b", "id"))
    assert ffn.evaluate(better, frame, y)["loss"] < ffn.evaluate(model, frame, y)["loss"]


def test_what_cannot_be_imported_is_refused():
    with pytest.raises(NotFittedError):
        from_sklearn(MLPRegressor())
    with pytest.raises(ffn.SpecError, match="pass the last step"):
        from_sklearn(make_pipeline(MLPRegressor()))


def test_an_mlp_for_counts_is_imported():
    mlp = MLPRegressor(loss="poisson", max_iter=3, random_state=0).fit(X, np.arange(60) % 4)
    np.testing.assert_allclose(ffn.predict(from_sklearn(mlp), X), mlp.predict(X), rtol=1e-5)


@pytest.mark.parametrize("positive", ["no", "yes"])
def test_the_classifier_honours_a_threshold(positive):
    changes = {"threshold": 0.3, "positive_class": positive}
    y = np.where(X[:, 0] > 0, "yes", "no")
    classifier = FFNClassifier({"train": {"epochs": 1}}, overrides=changes).fit(X, y)
    chances = classifier.predict_proba(X)[:, list(classifier.classes_).index(positive)]
    assert ((classifier.predict(X) == positive) == (chances >= 0.3)).all()
    assert ((chances >= 0.3) & (chances < 0.5)).any()


def test_pytorch_weights_predict_as_the_original():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 4))
    linear = jax.tree.map(lambda t: t.detach().numpy(), [(m.weight.T, m.bias) for m in net[::2]])
    params = {"layers": [{"weights": weights, "bias": bias} for weights, bias in linear]}
    spec = {"task": "classification", "hidden": [{"units": 8, "activation": "gelu"}]}
    expected = net(torch.tensor(X).float()).softmax(1).detach().numpy()
    np.testing.assert_allclose(ffn.predict_proba(ffn.build(spec, params), X), expected, atol=1e-5)
