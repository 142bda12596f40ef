"""Residual blocks, gates and starts, in every part that must know of them."""

import re

import jax
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import random_params
from test_export import assert_exports
from test_network import check_against_reference
from test_plots import words

import jaxffn as ffn
from jaxffn import plots
from jaxffn.cli.main import main

SUMS, NOTES = re.compile(r"([^=]+)= (\S+)"), re.compile(r"\[.*?\]")
KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(200, 3))
BLOCKS = {
    "inputs": 3,
    "hidden": [
        {"units": 5, "activation": "gelu", "layer_norm": "before"},
        {"units": 3, "activation": "linear", "residual": 2},
        {"units": 4, "activation": "silu", "layer_norm": "before", "gated": True, "l2": 0.1},
        {"units": 4, "activation": "tanh", "gated": True, "residual": True, "l1": 0.1},
        {"units": 3, "activation": "sigmoid", "gated": True, "bias": False, "residual": 3},
    ],
    "output": {"units": 2, "activation": "linear", "layer_norm": "before"},
    "loss": "squared",
}


@pytest.fixture(scope="module")
def model():
    return ffn.build(BLOCKS, random_params(BLOCKS))


def test_outputs_and_gradients_match_the_reference():
    check_against_reference(BLOCKS, tolerance=2e-4)
    with jax.enable_x64():
        check_against_reference(BLOCKS | {"dtype": "float64"}, tolerance=1e-7)


def test_fit_takes_the_references_step(model):
    train = {"steps": 1, "batch_size": "full", "validation": 0}
    train["optimizer"] = {"name": "sgd", "learning_rate": 1}
    params, x, y = random_params(BLOCKS), X[:9], X[:9, :2]
    moved = ffn.fit(BLOCKS | {"train": train}, x, y, params=params).params
    expected = jax.tree.map(np.subtract, params, reference.gradient(BLOCKS, params, x, y))
    reference.assert_close(moved, expected, 2e-4)


def test_they_are_saved_exported_traced_and_drawn(model, tmp_path, capsys):
    ffn.save(model, tmp_path / "model")
    assert_exports(ffn.load(tmp_path / "model"), X, rtol=1e-4, atol=1e-4)
    assert main(["trace", str(tmp_path / "model"), "1", "-2", "0.5"]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "×" in line and ":" in line]
    checked = 0
    for line in lines:
        for sum_, result in SUMS.findall(line.partition(":")[2]):
            python = NOTES.sub("", sum_).replace("×", "*")
            assert eval(python, dict(reference.ACTIVATIONS)) == pytest.approx(
                float(result), abs=0.01
            )
            checked += 1
    assert checked > 50
    assert "residual: + hidden 2" in words(plots.network(model))
    assert "gated silu" in words(plots.network(model))


def test_a_neurons_importance_follows_the_residual_stream(model):
    params = random_params(BLOCKS)
    first, second = params["layers"][:2]
    inner = reference.gelu(reference.normalize(first, X) @ first["weights"] + first["bias"])
    # To hold a neuron at its mean is to move its outgoing weights into the next bias.
    held = jax.tree.map(np.copy, params)
    held["layers"][1]["bias"] += inner[:, 2].mean() * second["weights"][2]
    held["layers"][1]["weights"][2] = 0
    change = reference.apply(BLOCKS, held, X) - reference.apply(BLOCKS, params, X)
    assert ffn.neurons(model, X)[2].importance == pytest.approx(np.mean(change**2) ** 0.5, 1e-3)


def test_prune_shrinks_the_inside_of_a_block_and_names_what_it_leaves(caplog):
    hidden = [
        {"units": 4, "activation": "relu", "layer_norm": "before"},
        {"units": 4, "activation": "silu", "gated": True},
        {"units": 3, "activation": "linear", "residual": 3},
    ]
    raw = BLOCKS | {"hidden": hidden, "output": {"units": 2, "activation": "linear"}}
    params = random_params(raw)
    for layer in params["layers"][:2]:
        for name in layer.keys() - {"scale", "offset"}:
            layer[name][..., 3] = layer[name][..., 0]
    model = ffn.build(raw, params)
    pruned = ffn.prune(model, X)
    assert {(0, 3), (1, 3)} <= set(pruned.removed)
    assert_allclose(ffn.predict(pruned.model, X), ffn.predict(model, X), atol=1e-3)
    assert "Left hidden layer 3 whole: a residual connection" in caplog.text


@pytest.mark.parametrize(
    ("hidden", "message"),
    [
        ([{"units": 3, "residual": 2}], "more layers than the 1"),
        ([5, {"units": 5, "residual": 2}], r"units \(5\) as hidden.0 has inputs \(3\)"),
        ([{"units": 3, "gated": True, "layer_norm": True}], "two sums"),
        ([{"units": 3, "init": "sirene"}], "siren"),
        ([{"units": 3, "init": {"name": "siren", "scael": 2}}], "Did you mean 'scale'"),
        ([{"units": 3, "layer_norm": "after"}], "before"),
        ([{"units": 3, "bias_init": "orthogonal"}], "for matrices"),
    ],
)
def test_mistakes_are_named(hidden, message):
    with pytest.raises(ffn.SpecError, match=message):
        ffn.load_spec({"inputs": 3, "hidden": hidden})


def first_layer(**layer):
    spec = {"inputs": 200, "hidden": [{"units": 300, **layer}], "output": {"units": 1}}
    return jax.jit(ffn.init)(ffn.load_spec(spec), KEY)["layers"][0]


def test_a_scale_multiplies_the_draws_and_biases_leave_them_alone():
    plain = first_layer(init="orthogonal")
    scaled = first_layer(init={"name": "orthogonal", "scale": 0.01}, bias_init="he_normal")
    assert_allclose(scaled["weights"], 0.01 * plain["weights"], atol=1e-8)
    assert scaled["bias"].std() == pytest.approx(0.1, rel=0.15)
    gated = first_layer(gated=True, bias_init=0.5)
    assert_array_equal([gated["bias"], gated["gate_bias"]], np.full((2, 300), 0.5))
    assert gated["gate_weights"].std() == pytest.approx(float(gated["weights"].std()), rel=0.02)


def test_a_siren_starts_as_in_the_paper():
    layers = jax.jit(ffn.init)(ffn.load_spec("siren"), KEY)["layers"]
    for layer, bound in zip(layers, [1 / 2, *[(6 / 64) ** 0.5 / 30] * 3], strict=True):
        assert 0.9 * bound < abs(layer["weights"]).max() <= bound
    assert 0.9 / 8 < abs(layers[1]["bias"]).max() <= 1 / 8


def test_a_frozen_embedding_stays_as_it_starts():
    train = {"epochs": 2, "optimizer": {"name": "adamw", "weight_decay": 0.5}}
    spec = {"data": {}, "embedding": {"frozen": True, "weight_decay": 1}, "train": train}
    model = ffn.fit(spec, X, X[:, 0] ** 2)
    first = jax.jit(ffn.init)(model.spec, KEY)
    jax.tree.map(assert_allclose, model.params["embedding"], first["embedding"])
    assert (model.params["layers"][0]["weights"] != first["layers"][0]["weights"]).all()
