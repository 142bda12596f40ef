"""Training and prediction on whichever device JAX finds: a TPU, a GPU, or else the CPU.

Products in TF32 or bfloat16 are off by about 1e-3, so the tolerances here would show them.
"""

import signal

import jax
import numpy as np
import pytest

import jaxffn as ffn

pytestmark = pytest.mark.optimised

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4099, 67)).astype(np.float32)
Y = (X @ RANDOM.normal(size=(67, 3))).argmax(1)
WEIGHT = RANDOM.uniform(0.1, 3, len(X))
START = {
    "layers": [
        {
            "weights": RANDOM.normal(0, rows**-0.5, (rows, columns)).astype(np.float32),
            "bias": RANDOM.normal(0, 0.1, columns).astype(np.float32),
        }
        for rows, columns in ((67, 129), (129, 3))
    ]
}
PLAIN = ffn.load_spec(
    {
        "task": "classification",
        "hidden": [{"units": 129, "activation": "tanh"}],
        "train": {
            "optimizer": {"name": "sgd", "learning_rate": 0.5},
            "steps": 20,
            "batch_size": "full",
            "validation": 0,
        },
    }
)
USUAL = ffn.load_spec(
    {
        "task": "classification",
        "hidden": [{"units": 64, "dropout": 0.1}],
        "train": {
            "optimizer": {"name": "adam", "learning_rate": 0.01},
            "epochs": 6,
            "batch_size": 100,
        },
    }
)


def exact(params, x):
    """The hidden layer's values and the probabilities, in float64."""
    first, last = jax.tree.map(lambda a: np.asarray(a, float), params["layers"])
    hidden = np.tanh(x @ first["weights"] + first["bias"])
    odds = np.exp(hidden @ last["weights"] + last["bias"])
    return hidden, odds / odds.sum(1, keepdims=True)


@pytest.fixture(scope="module")
def descended():
    """The params after 20 steps of gradient descent, by backpropagation in float64."""
    params = jax.tree.map(lambda a: a.astype(float), START)
    for _ in range(20):
        hidden, probabilities = exact(params, X)
        late = (probabilities - np.eye(3)[Y]) * (WEIGHT / WEIGHT.sum())[:, None]
        early = late @ params["layers"][1]["weights"].T * (1 - hidden**2)
        for layer, inputs, error in zip(params["layers"], (X, hidden), (early, late), strict=True):
            layer["weights"] -= 0.5 * inputs.T @ error
            layer["bias"] -= 0.5 * error.sum(0)
    return params


def largest_difference(a, b):
    differences = jax.tree.map(lambda a, b: np.abs(np.asarray(a) - np.asarray(b)).max(), a, b)
    return max(jax.tree.leaves(differences))


@pytest.mark.parametrize("rows", [1, 77, 32_769, 300_001])
def test_predictions_equal_float64_numpy(rows):
    x = np.random.default_rng(rows).standard_normal((rows, 67), np.float32)
    sample = slice(None, None, 1 + rows // 40_000)
    found = ffn.predict_proba(ffn.build(PLAIN, START), x)
    np.testing.assert_allclose(found[sample], exact(START, x[sample])[1], 0, 5e-6)


@pytest.mark.parametrize("devices", sorted({1, jax.local_device_count()}))
def test_steps_equal_float64_numpy(descended, devices):
    model = ffn.fit(PLAIN, X, Y, sample_weight=WEIGHT, params=START, devices=devices)
    assert largest_difference(model.params, descended) < 5e-6
    assert model.params["layers"][0]["weights"].devices() == {jax.local_devices()[0]}


def test_streamed_steps_equal_float64_numpy(descended):
    batches = ((X[i::3], Y[i::3], WEIGHT[i::3]) for i in range(3))
    model = ffn.fit(ffn.override(PLAIN, {"train.batch_size": len(X)}), batches, params=START)
    assert largest_difference(model.params, descended) < 5e-6


def test_bfloat16_computes_in_it_and_keeps_float32(descended):
    spec = ffn.override(PLAIN, {"dtype": "bfloat16"})
    model = ffn.fit(spec, X, Y, sample_weight=WEIGHT, params=START)
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(model.params)} == {"float32"}
    assert 1e-5 < largest_difference(model.params, descended) < 1e-2
    assert 1e-4 < largest_difference(ffn.predict_proba(model, X), exact(model.params, X)[1]) < 5e-2


@pytest.mark.parametrize(
    ("changes", "data"),
    [({}, (X, Y)), ({"train.ensemble": {"folds": 3}}, (X, Y)), ({}, ([(X, Y)],))],
    ids=["one", "ensemble", "stream"],
)
def test_a_seed_gives_the_same_bits_with_or_without_a_stop(changes, data, tmp_path):
    def stop(record):
        if record["epoch"] == 2:
            signal.raise_signal(signal.SIGTERM)

    spec, path = ffn.override(USUAL, changes), tmp_path / "checkpoint"
    first = ffn.fit(spec, *data)
    assert first.scores["validation"]["accuracy"] > 0.88
    with pytest.raises(SystemExit):
        ffn.fit(spec, *data, checkpoint=path, callback=stop)
    for again in (ffn.fit(spec, *data), ffn.fit(spec, *data, checkpoint=path)):
        assert (largest_difference(again.params, first.params), again.history) == (0, first.history)
    other = ffn.fit(ffn.override(spec, {"train.seed": 7}), *data)
    assert largest_difference(other.params, first.params) > 0.01


def test_members_train_as_they_would_alone(descended):
    spec = ffn.override(PLAIN, {"train.ensemble": {"folds": 3}})
    model = ffn.fit(spec, X, Y, sample_weight=WEIGHT, params=START)
    assert model.members == 3
    assert largest_difference(model.params, descended) < 5e-6
    np.testing.assert_allclose(ffn.predict_proba(model, X), exact(descended, X)[1], 0, 2e-5)
