"""Prediction names what has changed since training, and keeps quiet if nothing has."""

import numpy as np
import pytest
from fitted import fitted

import jaxffn as ffn


def rows(count, seed=0, start="2020-01-01"):
    random = np.random.default_rng(seed)
    return {
        "rate": random.uniform(5, 25, count),
        "debt": np.where(random.random(count) < 0.3, 0, random.lognormal(6, 1, count)),
        "age": np.where(random.random(count) < 0.1, np.nan, random.integers(20, 70, count)),
        "plan": random.choice(["Basic", "Premium", "Trial"], count),
        "day": np.datetime64(start) + random.integers(400, size=count),
    }


@pytest.fixture(scope="module", params=["standard", "rank"])
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("drift") / "model"
    ffn.save(fitted({"data": {"scale": request.param}}, rows(1000), np.arange(1000) / 3), path)
    return ffn.load(path)


@pytest.mark.parametrize("count", [1, 7, 300, 20_000])
def test_rows_like_the_old_ones_pass_in_silence(model, count, caplog):
    for seed in range(1, 2 + 60 // count):
        ffn.predict(model, rows(count, seed, start="2024-01-01"))
    assert not caplog.text


@pytest.mark.parametrize(
    ("count", "column", "change", "notice"),
    [
        (1, "rate", lambda v: 0 * v + 0.15, "'rate' is 0.15, where training had 5.0"),
        (5000, "rate", lambda v: np.append(v[1:], 1e6), "to 1e+06, where training had 5.0"),
        (200, "debt", lambda v: v / 1000, "'debt' is below"),
        (200, "age", lambda v: v * np.nan, "'age' is missing in 100% of the rows, against 1"),
        (
            200,
            "plan",
            lambda v: ["Trial"] * 200,
            "'plan' is 'Trial' in 100% of the rows, against 3",
        ),
        (1, "plan", lambda v: ["Premum"], "'plan' ('Premum': did you mean 'Premium'?)"),
    ],
)
def test_a_change_is_named(model, count, column, change, notice, caplog):
    new = rows(count, 1)
    ffn.predict(model, new | {column: change(new[column])})
    assert notice in caplog.text
    assert not any(repr(other) in caplog.text for other in new if other != column)
