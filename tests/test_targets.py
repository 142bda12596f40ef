"""Targets and weights: the task, the labels, and rows that cannot be learned from."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from fitted import fitted
from processes import output_of
from reference import assert_close

import jaxffn as ffn

X = np.arange(8.0).reshape(4, 2)
ONE_STEP = {"optimizer": {"name": "sgd", "learning_rate": 1}, "steps": 1, "validation": 0}


def one_step(x, y=None, sample_weight=None, train=None, output=None, **spec):
    """A perceptron without a bias, after one step from zero."""
    output = {"init": "zeros", "bias": False, **(output or {})}
    spec |= {"output": output, "train": ONE_STEP | (train or {})}
    return ffn.fit(spec, x, y, sample_weight=sample_weight)


def weights_of(model):
    return np.asarray(model.params["layers"][0]["weights"]).ravel()


def own_inputs(y):
    """An input for each row, so that one step learns every row's label."""
    return np.eye(len(y), 3)


def resolved(y, **spec):
    return ffn.resolve(spec | {"train": ONE_STEP}, np.arange(len(y)), y)


def test_arrays_need_no_pyarrow():
    script = """
import sys
import jaxffn as ffn
model = ffn.fit({"data": {"source": "moons", "features": ["x1*x2"]}, "train": {"steps": 1}})
ffn.encode(model, [1, 2])
assert not {"pyarrow", "pandas"} & set(sys.modules)
"""
    output_of("-c", script)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None,), "data.source"),
        ((X,), "No target is named"),
        ((X, [0, 1]), "4 rows, but y has 2"),
        ((X[:0], []), "no rows"),
        ((X[None], [0]), r"shape \(rows, inputs\)"),
        ((X, "price"), "data.target"),
        ((X, [None] * 4), "missing in every row"),
        ((X, [0, 1, np.inf, 1]), "infinite in row 3"),
        ((X, [[0], [1, 2], [0], [1]]), "as many for every row"),
        (([[1, 2], [3, np.nan]], [0, 1]), r"Row 2, column 'x2'.*`data: \{\}`"),
        (([[1, 2], [np.inf, 1]], [0, 1]), "Row 2, column 'x1': the value is infinite"),
        (({"a": ["u", "v"]}, [0, 1]), r"'a' holds text.*`data: \{\}`"),
        ((X, [0, 1, 0, 1], [1, 1]), "each of the 4 rows"),
        ((X, [0, 1, 0, 1], [1, -1, 1, 1]), "Row 2: the weight is -1"),
        ((X, [0, 1, 0, 1], [1, 1, np.nan, 1]), "Row 3: the weight is nan"),
        ((X, [0, 1, 0, 1], [0, 0, 0, 0]), "zero"),
    ],
)
def test_bad_rows_are_refused(arguments, message):
    with pytest.raises(ffn.DataError, match=message):
        one_step(*arguments)


@pytest.mark.parametrize(
    "y",
    [
        ["a", None, "b", " "],
        ["a", np.nan, "b", np.nan],
        [1, None, 2, None],
        np.array([1, np.nan, 2, np.nan]),
        pd.Series([True, None, False, None], dtype="boolean"),
    ],
)
def test_rows_without_a_target_are_counted_and_skipped(y, caplog):
    model = one_step(X, y, [1, 2, 3, 4])
    # The two rows that are left have different classes, and an error of a half each.
    np.testing.assert_allclose(abs(weights_of(model)), (3 * X[2] - 1 * X[0]) / 2 / 4, 1e-6)
    assert "Skipped 2 row(s)" in caplog.text


def test_weights_groups_and_times_come_from_the_table(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("a,w,g,t,y\n1,2,p,30,u\n2,0,q,10,v\n3,,p,,\n4,1,p,20,v\n")
    data = {"target": "y", "weight": "w", "group": "g", "time": "t", "scale": "none"}
    model = one_step(path, data=data)
    assert model.encoding.names == ("a", "t")
    expected = (1 * np.array([4, 20]) - 2 * np.array([1, 30])) / 2 / 3
    np.testing.assert_allclose(weights_of(model), expected, 1e-6)
    assert ffn.predict(model, path).tolist()[:2] == ["u", "u"]
    assert ffn.evaluate(model, path)["accuracy"] == pytest.approx(2 / 3)
    unweighted = {"a": [1, 2, 4], "t": [30, 10, 20], "y": ["u", "v", "v"]}
    assert ffn.evaluate(model, unweighted)["accuracy"] == pytest.approx(1 / 3)
    untimed = {"a": [1, 2], "w": [1, 1], "g": [1, 2], "t": [None, 1], "y": [0, 1]}
    with pytest.raises(ffn.DataError, match="time is missing"):
        one_step(untimed, data=data, train={"validation": 0.5})


def test_an_array_may_hold_its_own_weights():
    x = np.array([[1.0, 2], [3, 4]])
    model = one_step(x, [0, 1], data={"weight": "x1"})
    assert ffn.encode(model, x).tolist() == [[-1], [1]]
    assert ffn.evaluate(model, x, [1, 1])["accuracy"] == pytest.approx(3 / 4)


def test_the_named_target_is_no_input_when_y_is_given_too():
    spec = {"data": {"target": "y"}, "train": ONE_STEP}
    assert list(ffn.resolve(spec, {"a": [1, 2], "y": [0, 1]}, [0, 1]).data.columns) == ["a"]


def test_chunks_join_into_the_whole():
    data = {"target": "y", "group": "g"}
    batches = [
        {"a": [1, 2], "g": [1, 2], "y": ["v", "u"]},
        {"a": [9], "g": [1], "y": [None]},
        {"a": [0.5, 3], "g": [2, 3], "y": ["w", "v"]},
    ]
    whole = {"a": [1, 2, 0.5, 3], "g": [1, 2, 2, 3], "y": ["v", "u", "w", "v"]}
    streamed, held = one_step(iter(batches), data=data), one_step(whole, data=data)
    assert streamed.classes == ("u", "v", "w")
    np.testing.assert_array_equal(ffn.encode(streamed, whole), ffn.encode(held, whole))
    assert_close(streamed.params, held.params, 1e-6)


@pytest.mark.parametrize(
    ("y", "spec", "task"),
    [
        (["a", "b", "c"], {}, "classification"),
        ([3, 7, 3], {}, "classification"),
        ([0.5, 1, 2], {}, "regression"),
        (range(51), {}, "regression"),
        ([[0, 1], [1, 1]], {}, "multilabel"),
        ([[0, 1], [2, 1]], {}, "regression"),
        ([0, 1, 2], {"task": "regression"}, "regression"),
        ([0, 1, 2], {"loss": "cross_entropy"}, "classification"),
        ([0, 1, 0], {"loss": "huber"}, "regression"),
        ([0, 1, 2], {"output": {"activation": "linear"}}, "regression"),
        ([0, 1, 0], {"output": {"activation": "hard_sigmoid"}}, "regression"),
        (np.eye(3), {"output": {"activation": "softmax"}}, "classification"),
        (np.eye(3), {"output": {"activation": "sigmoid"}}, "multilabel"),
    ],
)
def test_the_task_is_settled(y, spec, task):
    assert resolved(y, **spec).task == task


@pytest.mark.parametrize("y", [[0, 1, 2], np.arange(50.0), np.eye(3)])
def test_an_ambiguous_target_asks_for_the_task(y):
    with pytest.raises(ffn.DataError, match=r"`task: classification`.*--task"):
        resolved(y)


@pytest.mark.parametrize(
    ("y", "classes", "places"),
    [
        (["b", "a ", "a"], ("a", "b"), [1, 0, 0]),
        ([10, 2, 1], (1, 2, 10), [2, 1, 0]),
        ([True, False], (False, True), [1, 0]),
        (np.array([0.2, 0.1], np.float32), (0.1, 0.2), [1, 0]),
        (pd.Series(["big", "small"], dtype="category"), ("big", "small"), [0, 1]),
    ],
)
@pytest.mark.parametrize("output", [{}, {"activation": "softmax"}], ids=["default", "softmax"])
def test_labels_come_back_as_written(y, classes, places, output):
    model = one_step(own_inputs(y), y, output=output, task="classification")
    assert repr(model.classes) == repr(classes)
    expected = [classes[place] for place in places]
    assert repr(ffn.predict(model, own_inputs(y)).tolist()) == repr(expected)


def test_a_class_that_only_held_out_rows_have_is_known():
    rows = {"t": [1, 2, 3, 4], "y": ["a", "b", "a", "c"]}
    spec = {"data": {"target": "y", "time": "t"}, "train": {"validation": 0.25}}
    assert ffn.resolve(spec, rows).output.units == 3


def test_unknown_labels_are_refused_by_name():
    y = [">50K", "<=50K"]
    model = one_step(own_inputs(y), y)
    with pytest.raises(ffn.DataError, match=r"no class '>50K\.'.*Did you mean '>50K'"):
        ffn.evaluate(model, [[1, 0, 0]], [">50K."])
    with pytest.raises(ffn.SpecError, match="Did you mean '>50K'"):
        resolved(y, positive_class=">50")


@pytest.mark.parametrize(
    ("y", "name", "row"), [([True, False], "True", 0), ([5.0, 1.0, 0.0], "1", 1)]
)
def test_a_spec_names_a_class_as_text(y, name, row):
    model = one_step(own_inputs(y), y, train={"class_weight": {name: 0}}, task="classification")
    learned = np.asarray(model.params["layers"][0]["weights"])[: len(y)].any(axis=1)
    assert np.flatnonzero(~learned).tolist() == [row]


@pytest.mark.parametrize(
    ("y", "task", "message"),
    [
        (["a", "a"], "classification", "one class only"),
        ([f"id{i}" for i in range(2000)], "classification", "identifier"),
        (["a", "b"], "regression", "holds text"),
        ([[0, 2], [1, 0]], "multilabel", "holds 2"),
        ([[1, 1], [1, 0]], "classification", "task: multilabel"),
    ],
)
def test_targets_that_do_not_fit_the_task(y, task, message):
    with pytest.raises(ffn.DataError, match=message):
        one_step(np.arange(len(y)), y, task=task)


def passing_on(model):
    """The model, with its one input as its output."""
    layer = {"weights": np.ones((1, 1), np.float32), "bias": np.zeros(1, np.float32)}
    return replace(model, params={"layers": [layer]})


@pytest.mark.parametrize("y", [[0.0, 4, 100], [[0.0], [4], [100]]], ids=["flat", "column"])
def test_amounts_are_scaled_by_training_rows_and_keep_their_shape(y):
    scaled = {"t": [-1, 1, 49]}  # by the mean and the deviation of the two oldest rows
    spec = {"task": "regression", "data": {"time": "t", "backtest": False, "scale": "none"}}
    model = passing_on(fitted(spec, scaled, y, validation=1 / 3))
    assert ffn.predict(model, scaled).tolist() == y
    assert ffn.evaluate(model, scaled, y)["loss"] == 0


def test_amounts_stay_as_they_are_without_a_data_section():
    y = np.array([[0.0], [4], [100]])
    model = passing_on(fitted({"task": "regression"}, y, y))
    assert ffn.predict(model, y).tolist() == y.tolist()
    assert ffn.evaluate(model, y, y)["loss"] == 0


def test_a_frame_of_targets_is_matched_by_name():
    y = pd.DataFrame({"b": [1, 0, 0], "a": [0, 1, 1]})
    x = own_inputs(y)
    multilabel = one_step(x, y, task="multilabel")
    assert ffn.predict(multilabel, x).tolist() == y.values.tolist()
    one_class = one_step(x, y, task="classification")
    assert one_class.classes == ("a", "b")
    assert ffn.predict(one_class, x).tolist() == ["b", "a", "a"]
    for model in (multilabel, one_class):
        assert ffn.evaluate(model, x, y)["accuracy"] == 1
        assert ffn.evaluate(model, x, y[["a", "b"]])["accuracy"] == 1


def test_a_network_without_data_numbers_its_classes():
    spec = {"task": "classification", "output": {"weights": [[1], [1]]}}
    assert ffn.build(spec).classes == (0, 1)
    assert ffn.build(spec, classes=np.array(["no", "yes"])).classes == ("no", "yes")
    with pytest.raises(ffn.SpecError, match="2 different classes"):
        ffn.build(spec, classes=["a", "b", "c"])


def test_an_identifier_as_the_target_is_named_before_any_split():
    with pytest.raises(ffn.DataError, match=r"identifier.*`data\.target`"):
        ffn.fit({}, np.arange(2000), [f"id{i}" for i in range(2000)])
