"""jaxffn trace: every line of arithmetic that it prints must be true."""

import re

import numpy as np
import pytest
from test_explain import ensemble, mixed_table, network, randomised, untrained

import jaxffn as ffn
from jaxffn.cli.main import main


@pytest.fixture
def trace(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxffn.cli.runtime.prepare_jax", lambda *_: None)

    def run(model, *arguments, code=0):
        if isinstance(model, ffn.Model):
            ffn.save(model, model := tmp_path / "model.safetensors")
        assert main(["trace", str(model), *map(str, arguments)]) == code
        return capsys.readouterr()[bool(code)]

    return run


def checked_equations(text):
    """Work out each printed sum and activation again, and count them."""
    pairs = re.findall(r"(?:: +|   )([\d(][^=\n:]*?|relu[^=]*?) += (\S+)", text)
    for left, right in pairs:
        expression = re.sub(r"\[.*?\]", "", left).replace("×", "*")
        value = eval(expression, {"relu": lambda z: max(z, 0)})
        assert value == pytest.approx(float(right), rel=5e-3, abs=5e-3), left
    return len(pairs)


def test_the_worked_example(trace):
    assert trace("propagation", 2, 1).splitlines()[4:] == [
        "Hidden layer 1: 3 neurons, relu",
        "  neuron 1: 2×(-1) + 1×(-1) = -3   relu(-3) = 0",
        "  neuron 2: 2×4 + 1×4       = 12   relu(12) = 12",
        "  neuron 3: 2×(-1) + 1×(-1) = -3   relu(-3) = 0",
        "",
        "Output layer: 1 neuron, sigmoid",
        "  output: 0×1 + 12×2 + 0×1 - 22 = 2   sigmoid(2) = 0.880797",
        "",
        "Prediction: 1, with probability 0.880797",
    ]


def test_negative_values(trace):
    assert "(-0.5)×4 + (-2)×4 " in trace("propagation", "-5e-1", -2)


def test_wide_normalised_and_residual_layers_stay_short_and_true(trace):
    hidden = [{"units": 200, "layer_norm": True}, {"units": 200, "residual": True}]
    model, row = ffn.build(*network(hidden)), [1, -2, 0.5, 0, 1]
    text = trace(model, *row)
    assert checked_equations(text) == 10 * 3 + 10 * 2 + 1
    assert len(text.splitlines()) < 60
    assert max(map(len, text.splitlines())) <= 130
    assert float(text.split()[-1]) == pytest.approx(ffn.predict(model, row)[0], rel=1e-5)


def test_an_ensemble_ends_with_its_blend(trace):
    members = [ffn.build(*network([3], seed)) for seed in (0, 1)]
    text = trace(ensemble(*members), 1, 2, 3, 4, 5)
    one, other = (ffn.predict(model, np.arange(1, 6))[0] for model in members)
    for line in (re.search("total = .*", text)[0], text):
        assert float(line.split()[-1]) == pytest.approx(0.25 * one + 0.75 * other, rel=1e-4)


def test_a_row_of_a_table_is_traced_as_its_values_are(trace, tmp_path):
    model = untrained(mixed_table(), task="regression", data={"target": "y"}, hidden=[3])
    (path := tmp_path / "rows.csv").write_text(
        "day,colour,c,b,a\n2020-01-05,blue,0,0,0\n2021-03-04,red,,2,-1.5\n"
    )
    text = trace(model, "--data", path, "--row", 2)
    assert text == trace(model, -1.5, 2, "", "red", "2021-03-04")
    for line in ("colour = red", "c = (missing)", "day = 2021-03-04", "c is missing = 1"):
        assert line in re.sub(" +", " ", text)
    assert float(text.split()[-1]) == pytest.approx(ffn.predict(model, path)[1], rel=1e-5)
    assert "has 2 rows" in trace(model, "--data", path, "--row", 3, code=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([1], "takes 2 value(s) (x1, x2), but got 1"),
        ([1, "two"], "'two' in column 'x2' is not a number"),
        ([1, 1, "--row", 1], "not both"),
        (["--data", "xor"], "--row N"),
        (["--data", "xor", "--row", 0], "counted from 1"),
    ],
)
def test_mistakes_are_named(trace, arguments, message):
    assert message in trace("xor", *arguments, code=2)


def test_the_first_layer_reads_the_embedding(trace):
    stage = {"bins": 4, "units": 2}
    spec = ffn.override(network([3])[0], {"embedding": stage})
    text = trace(ffn.build(spec, randomised(spec)), 0.1, -0.2, 0.3, 0.4, 2)
    assert "value 15 =" in text
    assert checked_equations(text) == 3 * 2 + 1


def test_a_small_network_is_written_in_full_and_any_other_on_request(trace):
    assert "more" not in trace(ffn.build(*network([6, 6])), 1, 2, 3, 4, 5)
    large = ffn.build(*network([20, 20]))
    assert "[18 more]" in trace(large, 1, 2, 3, 4, 5)
    text = trace(large, 1, 2, "--all", 3, 4, 5)
    assert "more" not in text
    assert checked_equations(text) == 40 * 2 + 1
