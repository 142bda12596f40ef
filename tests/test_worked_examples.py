"""Runs each script in examples/ and tests its claim."""

import contextlib
import io
import itertools
import re
import runpy
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression

import jaxffn as ffn

EXAMPLES = Path(__file__).parents[1] / "examples"
BITS = [[0, 0], [0, 1], [1, 0], [1, 1]]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Runs a script once, and gives its variables, what it printed and its pictures."""

    @cache
    def run(name):
        folder, printed = tmp_path_factory.mktemp(name), io.StringIO()
        with contextlib.chdir(folder), contextlib.redirect_stdout(printed):
            names = runpy.run_path(str(EXAMPLES / f"{name}.py"))
        return SimpleNamespace(**names, printed=printed.getvalue(), pictures=[*folder.iterdir()])

    return run


def points(name):
    data = ffn.dataset(name)
    return np.column_stack([data["x1"], data["x2"]]), data["y"]


def unpenalised(x, y):
    """On inputs 1,000 times as large, the penalty vanishes, whatever a version calls it."""
    other = LogisticRegression(tol=1e-9, max_iter=1000).fit(1000 * x, y)
    return [*other.intercept_, *1000 * other.coef_[0]]


def held_out(model):
    return model.scores["test"]["accuracy"]


def coefficients(model):
    return np.asarray(ffn.to_matrices(model.params)[-1])[:, 0]


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_each_example_prints_a_claim_and_draws_a_picture(example, name):
    run = example(name)
    assert run.printed.strip()
    assert run.pictures
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in run.pictures)


def test_propagation(example):
    run = example("propagation")
    assert run.hidden.sums.tolist() == [-3, 12, -3]
    assert run.hidden.activations.tolist() == [0, 12, 0]
    assert run.output.sums.tolist() == [2]
    assert "0.880797" in run.printed


def test_gates_by_hand(example):
    gates = example("gates").gates
    tables = {name: ffn.predict(gate, BITS).tolist() for name, gate in gates.items()}
    assert tables == {
        "and": [a & b for a, b in BITS],
        "or": [a | b for a, b in BITS],
        "implies": [int(a <= b) for a, b in BITS],
        "xor": [a ^ b for a, b in BITS],
    }
    sums = ffn.logits(gates["and"].spec, gates["and"].params, BITS)
    assert sums.ravel().tolist() == [-3, -1, -1, 1]
    matrices = [matrix.tolist() for matrix in ffn.to_matrices(gates["xor"].params)]
    assert matrices == [[[0, 0], [1, -1], [-1, 1]], [[-0.5], [1], [1]]]


def test_xor_needs_a_hidden_layer(example):
    run = example("gates")
    assert ffn.predict(run.perceptron, BITS).tolist() != [0, 1, 1, 0]
    assert ffn.predict(run.network, BITS).tolist() == [0, 1, 1, 0]


def test_linear_regression_is_least_squares(example):
    x, y = points("plane")
    expected = np.linalg.lstsq(np.column_stack([np.ones(len(x)), x]), y)[0]
    np.testing.assert_allclose(coefficients(example("regression").linear), expected, atol=1e-4)


def test_logistic_regression_is_scikit_learns(example):
    expected = unpenalised(*points("moons"))
    np.testing.assert_allclose(coefficients(example("regression").logistic), expected, rtol=2e-3)


def test_a_line_without_a_bias_passes_through_the_origin(example):
    run = example("regression")
    assert ffn.predict_proba(run.unbiased, [0, 0]).tolist() == [[0.5, 0.5]]
    assert ffn.evaluate(run.unbiased, run.x, run.y)["accuracy"] < 0.75
    assert ffn.evaluate(run.biased, run.x, run.y)["accuracy"] > 0.98


def test_moons_need_a_curve(example):
    run = example("moons")
    assert 0.8 < held_out(run.line) < 0.93
    assert held_out(run.network) >= 0.98


def test_each_neuron_is_a_classifier_that_the_next_layer_combines(example):
    model, (x, y) = example("moons").network, points("moons")
    hidden, output = ffn.trace(model.spec, model.params, ffn.encode(model, x))
    sides = np.asarray(hidden.sums) > 0
    for side in sides.T:  # a straight line parts its two sides, and errs on the moons
        bias, *weights = unpenalised(x, side)
        assert ((x @ weights + bias > 0) == side).mean() > 0.99
        assert 0.07 < (side == y).mean() < 0.93
    combined = np.asarray(hidden.activations) @ coefficients(model)[1:]
    combined += coefficients(model)[0]
    np.testing.assert_allclose(combined, output.sums[:, 0], atol=1e-4)
    assert ((combined > 0) == y).mean() > 0.98


def test_penguins_on_principal_components(example):
    run, data = example("penguins"), ffn.dataset("penguins")
    x = np.column_stack([data[name] for name in run.network.encoding.columns])
    whole = ~np.isnan(x).any(1)
    assert x.shape[1] == 4
    theirs = PCA(2).fit_transform((x[whole] - x[whole].mean(0)) / x[whole].std(0))
    ours = ffn.encode(run.network, x[whole])
    assert all(abs(np.corrcoef(a, b)[0, 1]) > 0.99 for a, b in zip(ours.T, theirs.T, strict=True))
    species = data["species"][whole]
    expected = LogisticRegression().fit(theirs, species).score(theirs, species)
    assert [held_out(run.logistic), held_out(run.network)] == pytest.approx(
        [expected] * 2, abs=0.06
    )
    assert len(run.pictures) == 2


def test_three_neurons_often_fail_but_the_best_of_many_starts_does_not(example):
    run = example("quadrants")
    assert [layer.units for layer in run.minimal.spec.hidden] == [3]
    assert 1 <= run.solved <= 13
    assert held_out(run.minimal) >= 0.97


def test_an_oversized_network_scores_the_same_and_holds_redundancy(example):
    run = example("quadrants")
    assert held_out(run.oversized) == pytest.approx(held_out(run.minimal), abs=0.03)
    for claim in (" dead,", " unused,", " another"):
        assert claim in re.sub("no neuron is .*", "", run.printed)
    assert run.pruned.model.spec.sizes[1] <= 6
    assert ffn.evaluate(run.by_hand)["accuracy"] >= 0.95
    assert run.after == pytest.approx(run.before, abs=0.01)


@pytest.mark.parametrize("name", ["quadrants", "circles"])
def test_features_replace_depth(example, name):
    run = example("features")
    assert not run.featured[name].spec.hidden
    assert held_out(run.plain[name]) < 0.75
    assert held_out(run.featured[name]) >= 0.98


def test_spirals(example):
    assert held_out(example("spirals").model) >= 0.97


def test_the_oscillator_is_a_sine(example):
    run = example("oscillator")
    assert run.solution.dtype == np.float64
    np.testing.assert_allclose(run.solution, np.sin(run.t), atol=1e-3)


def test_the_surrogate_finds_the_peak(example):
    best = example("surrogate").best
    assert [best["temperature"], best["pressure"]] == pytest.approx([182, 3.5], 0.03)


def test_the_heat_equation_gives_up_its_coefficient(example):
    assert example("heat").k == pytest.approx(0.3, rel=1e-3)


def test_a_siren_matches_one_written_by_hand(example):
    run = example("siren")
    random, widths = np.random.default_rng(0), [2, 64, 64, 64, 1]
    params = []
    for i, (fan_in, units) in enumerate(itertools.pairwise(widths)):
        bound = (6 / fan_in) ** 0.5 / 30 if i else 1 / fan_in
        weights, bias = random.uniform(-1, 1, (fan_in, units)), random.uniform(-1, 1, (1, units))
        params.append(jax.tree.map(jnp.float32, (bound * weights, bias / fan_in**0.5)))

    def loss(params):
        x = run.places
        for weights, bias in params[:-1]:
            x = jnp.sin(30 * (x @ weights + bias))
        return jnp.mean((x @ params[-1][0] + params[-1][1] - run.brightness[:, None]) ** 2)

    def step(state, _):
        value, grads = jax.value_and_grad(loss)(state[0])
        updates, moments = adam.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    adam = optax.adam(3e-4)
    _, by_hand = jax.lax.scan(step, (params, adam.init(params)), length=60)
    ours = np.array(run.models["SIREN"].history["loss"])
    np.testing.assert_allclose(np.log(ours[:60:10]), np.log(by_hand[::10]), atol=0.5)
    assert ours[-1] < 1e-3 * run.models["ReLU"].history["loss"][-1]


def test_a_gaussian_finds_the_noise_and_members_part_far_from_the_data(example):
    run = example("spread")
    inside = abs(run.grid) < 1.8
    np.testing.assert_allclose(run.noise[inside], run.noise_at(run.grid[inside]), rtol=0.12)
    assert run.disagreement[[0, -1]].min() > 5 * run.disagreement[inside].max()
