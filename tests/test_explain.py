"""Neurons, importances, attributions and pruning, against planted answers and NumPy."""

import tracemalloc
from dataclasses import replace

import jax
import numpy as np
import pytest
from fitted import fitted, shapes
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LinearRegression

import jaxffn as ffn

X = np.random.default_rng(0).normal(size=(300, 5))


def randomised(spec, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: rng.normal(0, 0.5, a.shape).astype(a.dtype), shapes(spec))


def network(hidden=(8, 6), seed=0, output=None):
    spec = {"inputs": 5, "hidden": list(hidden), "output": {"units": 1, **(output or {})}}
    return (spec := ffn.load_spec(spec)), randomised(spec, seed)


def planted(hidden=(8, 6), seed=0, output=None):
    """In the first layer, unit 2 is dead, 5 is twice 1, and 7 follows x4. In the next, 3 is 0."""
    spec, params = network(hidden, seed, output)
    first, second = params["layers"][:2]
    first["bias"][2] = -100
    first["weights"][:, 5], first["bias"][5] = 2 * first["weights"][:, 1], 2 * first["bias"][1]
    first["weights"][:, 7], first["bias"][7] = [0, 0, 0, 0.5, 0], 3
    if len(hidden) > 1 and "bias" in second:
        second["bias"][:] = 1
        second["weights"][:, 3] = second["weights"][:, 0]
    return ffn.build(spec, params)


def ensemble(*models):
    params = jax.tree.map(lambda *a: np.stack(a), *(model.params for model in models))
    return replace(models[0], params=params, member_weights=(0.25, 0.75))


def untrained(table, **spec):
    model = fitted(spec, table)
    return replace(model, params=randomised(model.spec))


def flags(found):
    return {
        (n.layer, n.unit): "dead" if n.dead else n.copy_of or n.duplicate_of
        for n in found
        if n.dead or n.copy_of or n.duplicate_of is not None
    }


@pytest.mark.parametrize("seed", range(4))
def test_planted_redundancy_is_found_and_pruned_exactly(seed):
    model = planted(seed=seed)
    assert flags(ffn.neurons(model, X)) == {(0, 2): "dead", (0, 5): 1, (0, 7): "x4", (1, 3): 0}
    pruned = ffn.prune(model, X, X[:, 0])
    assert pruned.removed == ((0, 2), (0, 5), (1, 3))
    assert [layer.units for layer in pruned.model.spec.hidden] == [6, 5]
    np.testing.assert_allclose(ffn.predict(pruned.model, X), ffn.predict(model, X), atol=1e-5)
    assert pruned.after == pytest.approx(pruned.before, rel=1e-5)
    assert pruned.before == ffn.evaluate(model, X, X[:, 0])


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_nothing_is_invented(activation):
    outlier = np.vstack([X, np.full(5, 1e6)])
    for seed in range(8):
        spec, params = network([{"units": 8, "activation": activation}], seed)
        params["layers"][1]["weights"][:] = 0.5
        model = ffn.build(spec, params)
        assert not flags(ffn.neurons(model, X))
        assert not flags(ffn.neurons(model, outlier))
        assert ffn.prune(model, X).model is model


def test_a_neuron_that_fires_on_one_row_of_many_is_neither_dead_nor_a_duplicate():
    spec, params = network([8])
    params["layers"][0]["weights"][:, :2], params["layers"][0]["bias"][:2] = np.eye(5, 2), -50
    x = np.random.default_rng(1).normal(size=(20_001, 5))
    x[-1, :2] = 60
    assert not flags(ffn.neurons(ffn.build(spec, params), x))


def test_mirrored_and_saturated_tanh_neurons():
    spec, params = network([{"units": 8, "activation": "tanh"}])
    layer = params["layers"][0]
    layer["weights"][:, 4], layer["bias"][4] = -layer["weights"][:, 0], -layer["bias"][0]
    layer["weights"][:, 1] *= 1000
    layer["bias"][6], params["layers"][1]["weights"][3] = 100, 0.5
    model = ffn.build(spec, params)
    found = ffn.neurons(model, X)
    assert flags(found) == {(0, 4): 0, (0, 6): "dead"}
    assert [n.unit for n in found if n.saturated] == [1, 6]
    smaller = ffn.prune(model, X).model
    assert smaller.spec.hidden[0].units == 6
    np.testing.assert_allclose(ffn.predict(smaller, X), ffn.predict(model, X), atol=1e-5)

    del params["layers"][1]["bias"]  # nothing can now take the place of the constant neuron
    model = ffn.build(ffn.override(spec, {"output.bias": False}), params)
    pruned = ffn.prune(model, X)
    assert pruned.removed == ((0, 4),)
    np.testing.assert_allclose(ffn.predict(pruned.model, X), ffn.predict(model, X), atol=1e-5)


def test_a_last_neurons_importance_is_its_deviation_times_its_weight():
    spec, params = network([8])
    first, last = params["layers"]
    expected = np.maximum(X @ first["weights"] + first["bias"], 0).std(0) * abs(
        last["weights"].T[0]
    )
    found = [n.importance for n in ffn.neurons(ffn.build(spec, params), X)]
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "hidden",
    [
        [{"units": 8, "layer_norm": True}],
        [{"units": 8, "activation": "softmax"}],
        [{"units": 8, "frozen": True}],
        [8, {"units": 8, "residual": True}],
    ],
)
def test_pruning_leaves_alone_the_layers_that_it_would_change(hidden):
    assert not ffn.prune(planted(hidden), X).removed


def test_pruning_folds_into_a_normalised_layer():
    model = planted([8, {"units": 6, "layer_norm": True}])
    pruned = ffn.prune(model, X)
    assert pruned.removed == ((0, 2), (0, 5))
    np.testing.assert_allclose(ffn.predict(pruned.model, X), ffn.predict(model, X), atol=1e-5)


def test_a_pruned_model_is_an_ordinary_one_with_nothing_stale(tmp_path):
    rows = [[2, 1], [1, 1], [-3, 1], [0, -1], [4, 2]]
    model = replace(ffn.build("propagation"), history={"loss": [1.0]}, scores={"test": {"f1": 1}})
    smaller = ffn.prune(model, rows).model
    assert (smaller.history, smaller.scores) == ({}, {})
    assert smaller.spec.output.weights == ((2,), (2,))
    ffn.save(smaller, tmp_path / "m.safetensors")
    for same in (ffn.load(tmp_path / "m.safetensors"), ffn.build(smaller.spec)):
        np.testing.assert_allclose(
            ffn.predict_proba(same, rows), ffn.predict_proba(model, rows), atol=1e-6
        )
    assert ffn.prune(model, [[0, 0], [0, 0]]).model.spec.hidden[0].units == 1


def test_an_ensembles_members_keep_one_shape():
    spec, params = network(seed=1)
    params["layers"][0]["bias"][4], params["layers"][1]["bias"][:] = -100, 1
    model = ensemble(planted(), ffn.build(spec, params))
    assert flags(ffn.neurons(model, X, member=1)) == {(0, 4): "dead"}
    smaller = ffn.prune(model, X).model
    assert (smaller.members, [layer.units for layer in smaller.spec.hidden]) == (2, [7, 6])
    each = [ffn.predict(ffn.member(model, i), X) for i in range(2)]
    np.testing.assert_allclose(ffn.predict(smaller, X), 0.25 * each[0] + 0.75 * each[1], atol=1e-5)
    with pytest.raises(ffn.SpecError, match="no member 2"):
        ffn.member(model, 2)


def test_findings_are_short_sentences():
    sentences = ffn.findings(ffn.neurons(planted(), X))
    assert "In hidden layer 1, 1 of 8 neurons duplicates another: neuron 6 (like 2)." in sentences
    assert "In hidden layer 1, 1 of 8 neurons copies an input: neuron 8 (x4)." in sentences
    many = [ffn.Neuron(0, unit, 0, True, False, None, None) for unit in range(768)]
    assert ffn.findings(many) == [
        "In hidden layer 1, 768 of 768 neurons are dead, with the same value on every row: "
        "neurons 1, 2, 3, 4, 5 and 763 more."
    ]


def linear(weights):
    layer = {"weights": np.array(weights)[:, None], "bias": [1.0]}
    return ffn.build({"hidden": []}, {"layers": [layer]})


def test_importance_agrees_with_scikit_learn():
    y = X @ (weights := [1, 0, -3, 2, 0]) + 1
    theirs = permutation_importance(
        LinearRegression().fit(X, y), X, y, scoring="r2", n_repeats=20, random_state=0
    )
    ours = ffn.importance(linear(weights), X, y, score="r2")
    assert list(ours)[:3] == ["x3", "x4", "x1"]
    assert [ours[f"x{i + 1}"] for i in range(5)] == pytest.approx(theirs.importances_mean, rel=0.08)
    assert ours == ffn.importance(linear(weights), X, y, score="r2")
    assert ours != ffn.importance(linear(weights), X, y, score="r2", seed=1)
    with pytest.raises(ffn.SpecError, match="no score 'accuracy'"):
        ffn.importance(linear(weights), X, y, score="accuracy")


def mixed_table():
    rng = np.random.default_rng(2)
    table = {"a": X[:, 0], "b": X[:, 1] + 2, "c": np.where(X[:, 2] > 1, np.nan, X[:, 2])}
    table["colour"] = rng.choice(["red", "green", "blue"], len(X))
    table["day"] = np.datetime64("2020-01-01") + rng.integers(0, 800, len(X)).astype("m8[D]")
    return table | {"y": 100 + 10 * X[:, 3]}


@pytest.mark.parametrize("components", [None, 4])
def test_importance_is_that_of_shuffling_the_users_own_column(components):
    table, rng = mixed_table(), np.random.default_rng(3)
    data = {"target": "y", "features": ["a*b", "c^2"], "components": components}
    model = untrained(table, task="regression", data=data)
    table["y"] = ffn.predict(model, table)

    def shuffled(name):
        errors = [
            ffn.predict(model, table | {name: rng.permutation(table[name])}) - table["y"]
            for _ in range(12)
        ]
        return np.sqrt(np.mean(np.square(errors)))

    expected = {name: shuffled(name) for name in table if name != "y"}
    assert ffn.importance(model, table, score="rmse") == pytest.approx(expected, rel=0.1)


def test_a_linear_models_attributions_are_its_terms():
    found = ffn.attribute(linear([1, 0, -3, 2, 0]), [2, 5, 1, -2, 7], baseline=[[1] * 5, [-1] * 5])
    assert found.contributions == pytest.approx({"x4": -4, "x3": -3, "x1": 2, "x2": 0, "x5": 0})
    assert list(found.contributions)[:3] == ["x4", "x3", "x1"]
    assert (found.baseline_logit, found.logit) == (1, -4)


@pytest.mark.parametrize("hidden", [(8, 6), [{"units": 8, "layer_norm": True, "bias": False}]])
def test_attributions_add_up_to_the_change_in_the_logit(hidden):
    spec, params = network(hidden, output={"units": 3, "activation": "softmax"})
    model, logits = ffn.build(spec, params), np.asarray(jax.jit(ffn.logits)(spec, params, 30 * X))
    for row, z in zip(30 * X[:20], logits, strict=False):
        found = ffn.attribute(model, row)
        assert (found.output, found.logit) == (z.argmax(), pytest.approx(z.max(), abs=1e-4))
        change = found.logit - found.baseline_logit
        assert sum(found.contributions.values()) == pytest.approx(change, rel=0.01)


def test_an_ensembles_attributions_are_of_its_log_odds():
    model = ensemble(*(ffn.build(*network([8], s, {"activation": "sigmoid"})) for s in (0, 1)))
    no, yes = ffn.predict_proba(model, [X[0], np.zeros(5)]).T
    odds = np.log(yes / no)
    for output, sign in ((None, 1), (0, -1)):
        found = ffn.attribute(model, X[0], output=output)
        assert [found.logit, found.baseline_logit] == pytest.approx(sign * odds, abs=1e-5)
        total = sum(found.contributions.values())
        assert total == pytest.approx(sign * (odds[0] - odds[1]), rel=0.01)


@pytest.mark.parametrize("components", [None, 4])
def test_attributions_are_by_column_and_in_the_targets_units(components):
    table = mixed_table()
    model = untrained(table, task="regression", data={"target": "y", "components": components})
    start = {name: values[:1] for name, values in table.items()}
    row = start | {"colour": [next(c for c in table["colour"] if c != table["colour"][0])]}
    found = ffn.attribute(model, row, baseline=start)
    ends = [ffn.predict(model, rows)[0] for rows in (start, row)]
    assert [found.baseline_logit, found.logit] == pytest.approx(ends)
    expected = dict.fromkeys(["a", "b", "c", "day"], 0) | {"colour": ends[1] - ends[0]}
    assert found.contributions == pytest.approx(expected, rel=1e-3)


def test_many_rows_are_attributed_as_each_is_alone(compilations):
    model, rows = planted(), X[:150]
    found = ffn.attribute(model, rows)
    np.testing.assert_allclose(
        sum(found.contributions.values()), found.logit - found.baseline_logit, atol=1e-5
    )
    for i in (0, 77, 149):
        alone = ffn.attribute(model, rows[i])
        assert alone.output == found.output[i]
        for name, value in alone.contributions.items():
            assert found.contributions[name][i] == pytest.approx(value, abs=1e-4)
    compilations.clear()
    ffn.attribute(model, np.tile(rows, (2, 1))[:200])
    assert not compilations


def test_the_default_baseline_is_an_ordinary_row():
    random = np.random.default_rng(0)
    debt = np.where(random.random(300) < 0.9, 0, random.lognormal(6, 1, 300))
    rows = {"debt": debt, "plan": ["a", "b", "b"] * 100}
    model = fitted({"task": "regression", "data": {"scale": "rank"}}, rows, debt + 0.5)
    ordinary = ffn.predict(model, {"debt": [0] * 3, "plan": ["a", "b", "b"]}).mean()
    found = ffn.attribute(model, {"debt": 0, "plan": "a"})
    assert found.baseline_logit == pytest.approx(ordinary, rel=1e-5)
    assert found.contributions["debt"] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(("loss", "scale"), [("poisson", None), ("gaussian", "log")])
def test_contributions_are_in_the_targets_units(loss, scale):
    spec = {"data": {"target_scale": scale}, "hidden": [5], "loss": loss}
    model = fitted(spec, X[:50], 1000 * np.exp(X[:50, 0] / 3))
    found = ffn.attribute(model, X[:5])
    total = found.baseline_logit + sum(found.contributions.values())
    np.testing.assert_allclose(total, ffn.predict(model, X[:5]), rtol=1e-4)


def test_what_cannot_be_attributed_is_refused():
    with pytest.raises(ffn.DataError, match="no rows"):
        ffn.attribute(planted(), X[:0])
    with pytest.raises(ffn.SpecError, match="no gradient"):
        ffn.attribute(planted([{"units": 8, "activation": "step"}]), X[0])


def test_a_network_with_an_embedding_is_pruned_and_attributed():
    spec = ffn.override(network([8])[0], {"embedding": {"bins": 4, "units": 2}})
    params = randomised(spec)
    params["layers"][0]["bias"][3] = -100
    model = ffn.build(spec, params)
    assert flags(ffn.neurons(model, X)) == {(0, 3): "dead"}
    smaller = ffn.prune(model, X).model
    assert smaller.spec.hidden[0].units == 7
    np.testing.assert_allclose(ffn.predict(smaller, X), ffn.predict(model, X), atol=1e-5)
    start, end = ffn.predict(model, [np.zeros(5), X[0]])
    total = sum(ffn.attribute(model, X[0]).contributions.values())
    assert total == pytest.approx(end - start, rel=0.01)


def test_memory_does_not_grow_with_rows_times_categories():
    rows, categories = 100_000, 400
    table = {"shop": np.arange(rows) % categories, "y": np.arange(rows) / rows}
    data = {"target": "y", "columns": {"shop": "category"}, "max_categories": categories}
    model = untrained(table, task="regression", data=data, hidden=[2])
    assert model.spec.inputs == categories
    tracemalloc.start()
    try:
        ffn.neurons(model, table)
        ffn.importance(model, table)
        ffn.attribute(model, {"shop": 7}, baseline=table)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < rows * categories * 4 / 2  # half of the one-hots in float32


def test_a_neuron_that_nothing_reads_is_named_unused_and_pruned():
    hidden = {"units": 3, "activation": "linear", "weights": [[1, 1, 0], [1, -1, 1]], "bias": False}
    model = ffn.build({"hidden": [hidden], "output": {"weights": [[1], [0.2], [1e-5]]}})
    x = np.random.default_rng(0).normal(size=(200, 2))
    found = ffn.neurons(model, x)
    assert [(one.unused, one.copy_of) for one in found] == [(False, None)] * 2 + [(True, None)]
    assert "1 of 3 neurons is unused" in ffn.findings(found)[0]
    pruned = ffn.prune(model, x)
    assert pruned.removed == ((0, 2),)
    np.testing.assert_allclose(ffn.predict(pruned.model, x), ffn.predict(model, x), atol=1e-4)
