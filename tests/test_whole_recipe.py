"""The tuned recipe, at its full length."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxffn as ffn
from jaxffn.spec.loader import recipe

pytestmark = pytest.mark.optimised
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("written", [str, int])
def test_the_recipe_learns_from_codes_alone(written):
    codes = RANDOM.integers(40, size=(2, 1000))
    rows = {name: [written(code) for code in own] for name, own in zip("ab", codes, strict=True)}
    rows["y"] = RANDOM.normal(size=(2, 40))[[[0], [1]], codes].sum(0)
    kinds = dict.fromkeys("ab", "category") if written is str else {}
    model = ffn.fit(recipe("regression", {"data.target": "y", "data.columns": kinds}), rows)
    assert model.scores["validation"]["r2"] > 0.98


def test_the_recipe_follows_a_trend_past_the_training_range():
    area = RANDOM.uniform(0, 100, 500)
    rows = {"area": area, "y": 10 * area + RANDOM.normal(size=500)}
    model = ffn.fit(recipe("regression", {"data.target": "y"}), rows)
    assert_allclose(ffn.predict(model, {"area": [50, 150, 300]}), [500, 1500, 3000], rtol=0.05)
