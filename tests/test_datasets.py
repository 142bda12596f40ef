import numpy as np
import pytest
from fitted import fitted

import jaxffn as ffn

GATES = ["and", "or", "implies", "xor"]
GENERATED = ["moons", "quadrants", "circles", "spirals", "blobs", "plane", "bumps"]
BUILT_IN = [*GATES, *GENERATED, "penguins"]


def test_gates_are_their_truth_tables():
    a, b = ffn.dataset("and")["x1"] == 1, ffn.dataset("and")["x2"] == 1
    assert (2 * a + b).tolist() == [0, 1, 2, 3]
    for name, truth in {"and": a & b, "or": a | b, "implies": ~a | b, "xor": a ^ b}.items():
        np.testing.assert_array_equal(ffn.dataset(name)["y"], truth)


@pytest.mark.parametrize("name", GENERATED)
def test_generated_sets_are_seeded_and_learnable(name):
    data = ffn.dataset(name, 501)
    np.testing.assert_equal(data, ffn.dataset(name, 501))
    assert not np.array_equal(data["x1"], ffn.dataset(name, 501, seed=1)["x1"])
    points, y = data["x1"] + 1j * data["x2"], data["y"]
    nearest = y[np.abs(points[:, None] - points).argsort(axis=1)[:, 1]]
    if y.dtype.kind == "f":
        assert np.mean((nearest - y) ** 2) < 0.1 * y.var()
    else:
        assert np.mean(nearest == y) > 0.95


def test_features_separate_quadrants_and_circles():
    for seed in range(10):
        x1, x2, y = ffn.dataset("quadrants", seed=seed).values()
        assert np.mean((x1 * x2 > 0) == y) >= 0.98
        x1, x2, y = ffn.dataset("circles", seed=seed).values()
        assert np.mean((x1**2 + x2**2 < 1.15**2) == y) >= 0.98


def test_penguins_keep_their_missing_values():
    data = ffn.dataset("penguins")
    assert np.unique(data["species"], return_counts=True)[1].tolist() == [152, 68, 124]
    assert (np.isnan(data["body_mass_g"]).sum(), list(data["sex"]).count(None)) == (2, 11)
    from_source = fitted({"data": {"source": "penguins"}})
    from_columns = fitted({"data": {"target": "species"}}, data)
    encoded = ffn.encode(from_source, data)
    np.testing.assert_array_equal(encoded, ffn.encode(from_columns, data))
    totals = dict(zip(from_source.encoding.names, encoded.sum(axis=0), strict=True))
    assert (totals["body_mass_g is missing"], totals["sex is missing"]) == (2, 11)


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_sets_know_their_task(name):
    spec = {"data": {"source": name}, "train": {"validation": 0}}
    expected = "regression" if name in ("plane", "bumps") else "classification"
    assert ffn.resolve(spec).task == expected


def test_every_set_on_offer_is_tested():
    with pytest.raises(ffn.DataError, match="Choose from") as caught:
        ffn.dataset("???")
    offered = str(caught.value).partition("Choose from: ")[2].removesuffix(".")
    assert sorted(offered.split(", ")) == sorted(BUILT_IN)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["moon"], "Did you mean 'moons'"), (["moons", 0], "`rows`"), (["moons", 9, -1], "`noise`")],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ffn.DataError, match=message):
        ffn.dataset(*arguments)
