"""The backward pass: against a worked example, finite differences, and its own printed sums."""

import math
import re

import jax
import numpy as np
import pytest
import reference

import jaxffn as ffn
from jaxffn.cli.main import main
from jaxffn.spec.layers import ACTIVATIONS

ROW = [0.3, -1.2, 0.7]
SOFTMAX = {"units": 3, "activation": "softmax"}
BLOCK = [
    {"units": 4, "activation": "silu", "gated": True, "layer_norm": "before", "l2": 0.1},
    {"units": 3, "activation": "tanh", "residual": 2, "layer_norm": True, "l1": 0.02},
]


def network(hidden, output=SOFTMAX, loss="cross_entropy"):
    raw = {"inputs": 3, "hidden": hidden, "output": output, "loss": loss}
    model = ffn.build(raw, reference.random_params(raw))
    return raw, model, jax.tree.map(lambda leaf: np.array(leaf, float), model.params)


def test_the_worked_example():
    found = ffn.backward(ffn.build("propagation"), [2, 1], 1, learning_rate=0.1)
    (hidden, output), (new_hidden, new_output) = found.gradients["layers"], found.updated["layers"]
    for actual, expected in [
        (found.loss, 0.126928),
        (found.deltas[1], [-0.119203]),
        (found.deltas[0], [0, -0.238406, 0]),
        (output["weights"][1], [-1.430435]),
        (hidden["weights"][:, 1], [-0.476812, -0.238406]),
        (new_output["weights"][1], [2.143044]),
        (new_hidden["weights"][:, 1], [4.047681, 4.023841]),
        (new_output["bias"], [-21.988080]),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)
        assert all(f"= {value:.6f}" in str(found) for value in np.ravel(expected) if value)


def test_the_command_prints_the_same_with_its_options_anywhere(capsys):
    arguments = ["--target", "1", "2", "--set", "name=a", "1", "--learning-rate", "0.1"]
    assert main(["trace", "propagation", *arguments]) == 0
    expected = ffn.backward(ffn.build("propagation"), [2, 1], 1, learning_rate=0.1)
    assert capsys.readouterr().out == f"{expected}\n"


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name != "step"])
def test_gradients_match_finite_differences(name):
    raw, model, params = network([{"units": 4, "activation": name}])
    found, x = ffn.backward(model, ROW, 2), [ROW]
    expected = reference.gradient(raw, params, x, [2])
    assert found.loss == pytest.approx(reference.loss(raw, params, x, [2]), abs=1e-7)
    reference.assert_close(found.gradients, expected, 1e-7)
    for delta, layer in zip(found.deltas, expected["layers"], strict=True):
        np.testing.assert_allclose(delta, layer["bias"], atol=1e-7)


@pytest.mark.parametrize(
    ("hidden", "output", "loss", "target"),
    [
        ([{"units": 3, "activation": "tanh"}] * 2, SOFTMAX, "cross_entropy", 1),
        (BLOCK, {"units": 2, "activation": "sigmoid"}, "cross_entropy", [1, 0]),
        (BLOCK[:1], {"units": 2, "activation": "tanh"}, "squared", [0.5, -2]),
        ([], {"units": 1, "activation": "linear"}, "huber", 3),
    ],
)
def test_every_printed_line_is_true(hidden, output, loss, target):
    raw, model, params = network(hidden, output, loss)
    found = ffn.backward(model, ROW, target, learning_rate=0.5)
    reference.assert_close(found.gradients, reference.gradient(raw, params, [ROW], [target]))
    backwards = re.sub(r"\[.*?\]", "", found.text.partition("Loss: ")[2])
    equations = re.findall(r"(?:: +|  )((?:-ln|[-\d(])[^=\n:]*?) += (\S+)", backwards)
    assert len(equations) >= 2 * sum(layer["weights"].size for layer in params["layers"])
    for left, right in equations:
        expression = left.replace("×", "*").replace("²", "**2")
        value = eval(expression, {"ln": math.log, **reference.ACTIVATIONS})
        assert value == pytest.approx(float(right), rel=5e-3, abs=3e-3), left


def test_fit_takes_the_same_step_on_one_row():
    train = {"steps": 1, "validation": 0, "optimizer": {"name": "sgd", "learning_rate": 0.1}}
    model = ffn.fit(ffn.override(ffn.load_spec("propagation"), {"train": train}), [[2, 1]], [1])
    expected = ffn.backward(ffn.build("propagation"), [2, 1], 1, learning_rate=0.1).updated
    reference.assert_close(model.params, expected, 1e-6)


def test_a_target_is_given_as_the_table_holds_it():
    x = np.random.default_rng(0).normal(size=(50, 2))
    spec, y = {"data": {}, "train": {"epochs": 1, "validation": 0}}, 1000 + 50 * x[:, 0]
    model = ffn.fit(spec, x, y)
    miss = (ffn.predict(model, x[0])[0] - 1100) / y.std()
    assert ffn.backward(model, x[0], 1100).loss == pytest.approx(miss**2, rel=1e-4)
    model = ffn.fit(spec, x, np.where(x[:, 0] > 0, "<up>", "down"))
    found = ffn.backward(model, x[0], "<up>")
    assert found.loss == pytest.approx(-np.log(ffn.predict_proba(model, x[0])[0, 0]), rel=1e-5)
    assert "&lt;up&gt;" in found._repr_html_()


@pytest.mark.parametrize(
    ("row", "target", "rate", "message"),
    [
        ([[1, 2], [3, 4]], 1, None, "one row, but got 2"),
        ([2, 1], 5, None, "5"),
        ([2, 1], [1, 0], None, "1 target"),
        ([2, 1], 1, -0.1, "0 or more"),
    ],
)
def test_mistakes_are_named(row, target, rate, message):
    with pytest.raises((ffn.DataError, ffn.SpecError), match=message):
        ffn.backward(ffn.build("propagation"), row, target, rate)
