"""The formulas of `data.features`."""

import math

import numpy as np
import pytest
from fitted import fitted

import jaxffn as ffn

FUNCTIONS = ["abs", "sqrt", "exp", "log", "log10", "log1p", "sin", "cos", "tan", "tanh"]


def with_feature(text, rows):
    """A model whose one input is the feature, unscaled."""
    data = {"features": [text], "exclude": list(rows), "scale": "none"}
    return fitted({"data": data}, rows, [0, 1])


def value(text, x1, x2=0):
    model = with_feature(text, {"x1": [2, 3], "x2": [2, 1]})
    return ffn.encode(model, {"x1": [x1], "x2": [x2]}).item()


def load(*features):
    return ffn.load_spec({"data": {"features": list(features)}})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x1*x2", 6),
        ("x1 + x2 * 4", 14),
        ("(x1 + x2) * 4", 20),
        ("x1 - x2 - 1", -2),
        ("x2 / x1 / 2", 0.75),
        ("-x1^2", -4),
        ("x1^-1 * 3", 1.5),
        ("x1^x2^2", 512),
        ("x1 ** 3", 8),
        ("x1 * -x2 + .5e1", -1),
    ],
)
def test_precedence_is_that_of_mathematics(text, expected):
    assert value(text, 2, 3) == expected


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_match_the_standard_library(name):
    assert value(f"{name}(x1)", 0.7) == pytest.approx(getattr(math, name, abs)(0.7))


def test_every_function_on_offer_is_tested():
    with pytest.raises(ffn.SpecError, match="Choose from") as caught:
        load("qqq(x1)")
    offered = str(caught.value).partition("Choose from: ")[2].removesuffix(".")
    assert sorted(offered.split(", ")) == sorted(FUNCTIONS)


@pytest.mark.parametrize("text", ["log(x1)", "1/(1/x1)", "exp(log(x1))", "sqrt(x1-1)^0"])
def test_a_step_outside_a_domain_stays_undefined(text, caplog):
    assert value(text, 0) == 0
    assert f"1 undefined value(s) of {text!r}" in caplog.text


def test_a_column_may_have_any_name():
    rows = {"net income": [1, math.e]}
    encoded = ffn.encode(with_feature("log(`net income`)", rows), rows)
    np.testing.assert_allclose(encoded, [[0], [1]])
    rows = {"größe": [2, 4], "2015": [30, 50], "log": [7, 1]}
    encoded = ffn.encode(with_feature("größe * `2015` / größe + log", rows), rows)
    assert encoded.tolist() == [[37], [51]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found the end"),
        ("x1 +", "found the end"),
        ("(x1", r"expected '\)'"),
        ("net income", "back quotes.*character 5"),
        ("x1.real", "character 3"),
        ("sine(x1)", "Did you mean 'sin'"),
        ("open(x1)", "unknown function"),
        ("2 * 3", "uses no column"),
        ("x1 * 1e999", "1e999"),
        ("x" * 1001, "1000 characters"),
        ("(" * 400 + "x" + ")" * 400, "at most 50"),
        ("-" * 900 + "x", "at most 50"),
        ("x" + "+x" * 400, "at most 50"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ffn.SpecError, match=message):
        load(text)


def test_one_feature_needs_no_list():
    assert ffn.load_spec({"data": {"features": "x1^2"}}).data.features == ("x1^2",)


def test_the_spec_locates_a_bad_feature():
    with pytest.raises(ffn.SpecError, match=r"data\.features\.1:") as caught:
        load("x1^2", "x1 +")
    assert "data.features.0" not in str(caught.value)
