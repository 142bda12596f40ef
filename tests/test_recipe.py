"""The parts of the tuned recipe: Muon, averaging, linear starts and the race."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from reference import assert_close, random_params
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss

import jaxffn as ffn

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 4))
Y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2]
NETWORK = {
    "inputs": 4,
    "hidden": [{"units": 6, "activation": "silu"}],
    "output": {"units": 1, "activation": "linear"},
    "loss": "squared",
}
RATE = "train.optimizer.learning_rate"
LINEAR = {"train.linear_start": True, "train.steps": 1, RATE: 0}


def spec_with(raw=NETWORK, **train):
    return ffn.load_spec(raw | {"train": {"batch_size": "full", "validation": 0} | train})


def first_update(spec, params, grads, steps=None):
    optimizer = ffn.optimizer(spec, steps)
    return jax.jit(optimizer.update)(grads, optimizer.init(params), params)[0]


def test_muon_orthogonalises_the_hidden_weights_and_gives_the_rest_to_adam():
    params, grads = random_params(NETWORK), random_params(NETWORK, 1)
    settings = {"learning_rate": 0.1, "beta": 0.8, "ns_steps": 3, "weight_decay": 0.5}
    updates = first_update(spec_with(optimizer={"name": "muon", **settings}), params, grads)

    left, values, right = np.linalg.svd(grads["layers"][0]["weights"], full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    step = (6 / 4) ** 0.5 * (left * values) @ right + 0.5 * params["layers"][0]["weights"]
    adam = optax.nadam(0.1)
    expected = adam.update(grads, adam.init(params))[0]
    expected["layers"][0]["weights"] = -0.1 * step
    assert_close(updates, expected, 1e-4)


@pytest.mark.parametrize(("steps", "share"), [(400, 0.25), (5, 1)])
def test_weight_decays_scale_with_the_runs_length(steps, share):
    raw = NETWORK | {"embedding": {"numbers": 2, "bins": 3, "units": 2, "weight_decay": 3}}
    optimizer = {"name": "adamw", "learning_rate": 0.1, "weight_decay": 0.5}
    spec, params = spec_with(raw, optimizer=optimizer, decay_steps=100), random_params(raw)
    updates = first_update(spec, params, jax.tree.map(np.zeros_like, params), steps)
    expected = jax.tree.map(lambda p: -0.1 * 0.5 * share * p, params)
    expected["embedding"]["weights"] = -0.1 * 3.5 * share * params["embedding"]["weights"]
    assert_close(updates, expected)
    with pytest.raises(ffn.SpecError, match="decay_steps needs the run's length"):
        ffn.optimizer(spec)


def test_a_frequency_starts_each_function_as_a_cosine():
    stage = {"bins": 64, "units": 50, "std": 0, "frequency": 5}
    spec = ffn.load_spec(NETWORK | {"embedding": stage})
    slopes = np.asarray(ffn.init(spec, jax.random.key(0))["embedding"]["weights"], float)
    # The steps of a cosine of frequency f have d[k-1] + d[k+1] = 2 cos(f h) d[k].
    middle, around = slopes[:, 1:-1], slopes[:, :-2] + slopes[:, 2:]
    factor = (middle * around).sum(1, keepdims=True) / (middle**2).sum(1, keepdims=True)
    assert_allclose(around, factor * middle, atol=1e-5)
    assert np.mean((np.arccos(factor.clip(max=2) / 2) * 32) ** 2) ** 0.5 == pytest.approx(5, 0.15)


def test_the_model_is_the_moving_average_of_the_steps():
    start = random_params(NETWORK)
    steps = [ffn.fit(spec_with(steps=n), X, Y, params=start).params for n in (1, 2, 3)]
    expected = jax.tree.map(lambda *each: np.average(each, 0, [0.25, 0.5, 1]), *steps)
    assert_close(ffn.fit(spec_with(steps=3, average=0.5), X, Y, params=start).params, expected)


def test_validation_at_shares_of_the_run():
    model = ffn.fit(spec_with(steps=10, validation=0.2, validate_every=0.25), X, Y)
    assert model.history["step"] == [3, 6, 9, 10]


@pytest.mark.parametrize(("rows", "units"), [(200, 64), (9216, 96), (50_000, 128)])
def test_auto_units_follow_the_rows(rows, units):
    x = np.resize(X, (rows, 4))
    spec = ffn.resolve(spec_with({"hidden": [{"units": "auto"}, 5]}), x, x[:, 0])
    assert spec.sizes == [4, units, 5, 1]


def test_auto_units_follow_given_params():
    spec = ffn.load_spec(NETWORK | {"hidden": [{"units": "auto"}]})
    with pytest.raises(ffn.SpecError, match=r"hidden\.0\.units"):
        ffn.init(spec, jax.random.key(0))
    assert ffn.build(spec, random_params(NETWORK)).spec.sizes == [4, 6, 1]


def linear(x, y, activation="silu", **options):
    spec = spec_with({"hidden": [{"units": 8, "activation": activation}] * 2})
    return ffn.fit(ffn.override(spec, LINEAR), x, y, **options)


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu", "softplus"])
def test_a_linear_start_is_the_weighted_least_squares_fit(activation):
    y = X @ RANDOM.normal(size=(4, 2)) + [5, -5] + 0.01 * RANDOM.normal(size=(200, 2))
    weight, ones = RANDOM.uniform(0, 2, 200), np.c_[X, np.ones(200)]
    solution = np.linalg.lstsq(ones * weight[:, None] ** 0.5, y * weight[:, None] ** 0.5)[0]
    model = linear(X, y, activation, sample_weight=weight)
    assert_allclose(ffn.predict(model, 10 * X), np.c_[10 * X, np.ones(200)] @ solution, atol=5e-3)


def spectra(rows, columns, seed):
    """Smooth curves that nearly all look alike. The target lies in a faint band."""
    random, band = np.random.default_rng(seed), np.linspace(0, 1, columns)
    shapes = np.exp(-(((band - np.linspace(0, 1, 8)[:, None]) / 0.3) ** 2))
    amounts = random.normal(size=(rows, 8)) * 0.4 ** np.arange(8)
    x = amounts @ shapes + 1e-4 * random.normal(size=(rows, columns))
    return x, amounts[:, 5] / 0.4**5 + 0.1 * random.normal(size=rows)


def test_with_more_columns_than_rows_it_is_as_good_as_ridge():
    (x, y), (new, truth) = spectra(40, 100, 0), spectra(500, 100, 1)
    ridge = RidgeCV(np.logspace(-8, 3, 50)).fit(x, y).predict(new)
    assert np.std(ffn.predict(linear(x, y), new) - truth) < 1.1 * np.std(ridge - truth)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("classes", [2, 4])
def test_for_classes_it_is_as_good_as_logistic_regression(classes):
    random = np.random.default_rng(0)
    x = random.normal(size=(3400, 10))
    y = (x @ random.normal(size=(10, classes)) + random.gumbel(size=(3400, classes))).argmax(1)
    peer = LogisticRegressionCV(scoring="neg_log_loss").fit(x[:400], y[:400])
    labels = np.array(list("abcd"))[y]
    ours = ffn.evaluate(linear(x[:400], labels[:400]), x[400:], labels[400:])["log_loss"]
    assert ours < 1.03 * log_loss(y[400:], peer.predict_proba(x[400:]))


def racing(budget=700, **train):
    """A variant that learns, and one that does not."""
    variants = [{RATE: 0.05}, {RATE: 0, "output.bias": [9]}]
    ensemble = {"folds": 6, "budget": budget, "variants": variants}
    settings = {"validation": 0.2, "steps": 100, "validate_every": 10, "ensemble": ensemble}
    return spec_with(
        NETWORK | {"hidden": [{"units": 16, "activation": "silu"}]}, **settings | train
    )


def test_a_losing_variant_is_dropped_and_the_winner_gets_the_budget():
    records, shares = [], []
    model = ffn.fit(
        racing(), X, Y, callback=records.append, progress=lambda done, _: shares.append(done)
    )
    last = {record["member"]: record["step"] for record in records}
    assert sorted(last) == [0, 1, 2, 3, 4, 6, 7]  # two folds of heats, and 700 steps in all
    assert last[6] == last[7] == 40  # its first score stays its best, so it stops
    assert sorted(set(model.history["fold"])) == [0, 1, 2, 3, 4]
    assert model.member_weights == pytest.approx([0.2] * 5)
    assert shares == sorted(shares) and shares[-1] == 1


def test_a_variant_that_diverges_in_the_heats_is_reported(caplog):
    changes = {"train.optimizer": "sgd", "train.ensemble.variants": [{RATE: 1e6}, LINEAR]}
    assert ffn.fit(ffn.override(racing(), changes), X, Y).members == 6
    assert "Left out 1 variant(s). Training diverged" in caplog.text


def test_a_large_ensemble_answers_each_row_of_a_long_table_as_it_does_alone():
    spec = ffn.load_spec(NETWORK | {"hidden": [{"units": 256}] * 2})
    each = [ffn.init(spec, jax.random.key(seed)) for seed in range(2)]
    model = ffn.build(spec, jax.tree.map(lambda *leaves: np.stack(leaves), *each))
    x = RANDOM.normal(size=(600, 4))
    assert_allclose(ffn.predict(model, x), jax.jit(model.__call__)(x), atol=1e-5)


@pytest.mark.parametrize("member", [8, 3], ids=["in the heats", "after them"])
def test_a_race_resumes_to_the_same_bits(member, tmp_path):
    path, whole = tmp_path / "checkpoint", ffn.fit(racing(), X, Y)
    ffn.fit(racing(), X, Y, checkpoint=path, callback=lambda record: record["member"] == member)
    for _ in ("unfinished", "finished"):
        assert_close(ffn.fit(racing(), X, Y, checkpoint=path).params, whole.params, 0)


def test_variants_that_differ_in_their_state_resume(tmp_path):
    variants = {"train.ensemble.variants": [{"train.average": 0.5}, {RATE: 0.01}]}
    spec, path = ffn.override(racing(), variants), tmp_path / "checkpoint"
    ffn.fit(spec, X, Y, checkpoint=path, callback=lambda record: record["member"] == 9)
    assert_close(ffn.fit(spec, X, Y, checkpoint=path).params, ffn.fit(spec, X, Y).params, 0)


def test_under_a_budget_a_few_groups_get_as_many_folds_as_they_can():
    rows = {f"x{i}": X[:, i] for i in range(4)} | {"y": Y, "site": np.arange(200) % 3}
    data = {"target": "y", "group": "site", "scale": "none", "target_scale": "none"}
    model = ffn.fit(ffn.override(racing(), {"data": data}), rows)
    assert set(model.history["fold"]) == {0, 1, 2}


def test_without_validation_a_linear_variant_gets_no_share():
    changes = {"train.ensemble.variants": [{RATE: 0.05}, LINEAR]}
    model = ffn.fit(ffn.override(racing(validation=0), changes), X, Y)
    assert set(model.history["step"][9::10]) == {100}


def test_variants_are_weighed_by_the_models_own_loss():
    noise = RANDOM.normal(size=200)
    changes = {"train.ensemble.variants": [{RATE: 0.05}, LINEAR]}
    changes["loss"] = {"name": "quantile", "quantile": 0.9}
    model = ffn.fit(ffn.override(racing(), changes), X, noise)
    assert np.mean(noise < ffn.predict(model, X)) > 0.8  # the linear model's mean would give 0.5
