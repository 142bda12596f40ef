"""`fit`, against scikit-learn, optax driven by hand, and mathematics.

Each new architecture is compiled, so the tests share a few.
"""

import logging
from functools import partial

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose
from reference import assert_close, random_params
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor

import jaxffn as ffn

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(50, 3))
AMOUNTS = X @ [1, -2, 0.5] + 3 + 0.3 * RANDOM.normal(size=50)
CLASSES = np.digitize(AMOUNTS + RANDOM.normal(size=50), [2, 4.5])
BINARY = (AMOUNTS + 2 * RANDOM.normal(size=50) > 4).astype(int)
NETWORK = {
    "inputs": 3,
    "hidden": [{"units": 4, "activation": "tanh"}],
    "output": {"units": 1, "activation": "linear"},
    "loss": "squared",
}
START = random_params(NETWORK)
TRAIN_FIELDS = ffn.json_schema()["$defs"]["Train"]["properties"]
OPTIMIZERS = next(form["enum"] for form in TRAIN_FIELDS["optimizer"]["anyOf"] if "enum" in form)
SCORES = [name for name in TRAIN_FIELDS["monitor"]["enum"] if name != "loss"]


def sgd(raw=NETWORK, rate=0.05, **train):
    """Twenty full-batch steps on every row, unless `train` says otherwise."""
    optimizer = {"name": "sgd", "learning_rate": rate}
    plain = {"optimizer": optimizer, "batch_size": "full", "validation": 0, "epochs": 20}
    return ffn.load_spec(raw | {"train": plain | train})


def descend(raw, params, y, rates, weight=None, clip=np.inf):
    for rate in rates:
        slopes = reference.gradient(raw, params, X, y, weight)
        norm = np.sqrt(sum((leaf**2).sum() for leaf in jax.tree.leaves(slopes)))
        size = rate * min(1, clip / norm)
        params = jax.tree.map(lambda p, g, size=size: p - size * g, params, slopes)
    return params


@pytest.mark.parametrize(
    ("y", "units", "activation"),
    [(AMOUNTS, 1, "linear"), (BINARY, 1, "sigmoid"), (CLASSES, 3, "softmax")],
    ids=["regression", "binary", "multiclass"],
)
def test_full_batch_sgd_follows_scikit_learn(y, units, activation):
    regression = activation == "linear"
    raw = NETWORK | {"output": {"units": units, "activation": activation}, "loss": None}
    start = random_params(raw)
    model = ffn.fit(sgd(raw), X, y, params=start)
    rate = 0.05 * (1 + regression)  # scikit-learn halves the squared error
    peer = (MLPRegressor if regression else MLPClassifier)(
        hidden_layer_sizes=[4], activation="tanh", solver="sgd", learning_rate_init=rate, alpha=0
    )
    classes = {} if regression else {"classes": np.unique(y)}
    peer.set_params(momentum=0).partial_fit(X, y, **classes)
    peer.coefs_ = [layer["weights"].copy() for layer in start["layers"]]
    peer.intercepts_ = [layer["bias"].copy() for layer in start["layers"]]
    for _ in range(20):
        peer.partial_fit(X, y)
    layers = zip(peer.coefs_, peer.intercepts_, strict=True)
    assert_close(model.params, {"layers": [{"weights": w, "bias": b} for w, b in layers]})
    assert_allclose(model.history["loss"], np.multiply(peer.loss_curve_[1:], 1 + regression), 1e-5)
    assert_allclose(ffn.predict(model, X), peer.predict(X), 1e-4, 1e-4)


LINE = {"inputs": 3, "output": {"units": 1, "activation": "linear"}, "loss": "squared"}
SETTINGS = {
    "adam": {"b1": 0.8, "b2": 0.9, "eps": 1e-3},
    "adamw": {"weight_decay": 0.3},
    "lamb": {"weight_decay": 0.1},
    "lion": {"b2": 0.9, "weight_decay": 0.2},
    "sgd": {"momentum": 0.7, "nesterov": True},
    "rmsprop": {"decay": 0.8, "momentum": 0.5},
    "adagrad": {"initial_accumulator_value": 0.5},
}


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name not in ("lbfgs", "muon")])
def test_each_optimizer_follows_optax_driven_by_hand(name):
    settings, start = {"learning_rate": 0.02, **SETTINGS.get(name, {})}, random_params(LINE)
    model = ffn.fit(sgd(LINE, optimizer={"name": name, **settings}), X, AMOUNTS, params=start)
    optimizer = getattr(optax, name)(**settings)

    def error(params):
        (layer,) = params["layers"]
        return (((X @ layer["weights"])[:, 0] + layer["bias"] - AMOUNTS) ** 2).mean()

    def step(_, carry):
        updates, state = optimizer.update(jax.grad(error)(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    by_hand = jax.jit(lambda p: jax.lax.fori_loop(0, 20, step, (p, optimizer.init(p)))[0])
    assert_close(model.params, by_hand(start), 1e-4)


@pytest.mark.parametrize("warmup", [4, 0.2], ids=["steps", "share"])
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"name": "constant"}, optax.constant_schedule(1)),
        ({"name": "linear", "final": 0.1}, optax.linear_schedule(1, 0.1, 16)),
        ({"name": "cosine", "final": 0.1}, optax.cosine_decay_schedule(1, 16, 0.1)),
        ({"name": "exponential", "final": 0.1}, optax.exponential_decay(1, 16, 0.1)),
    ],
    ids=["constant", "linear", "cosine", "exponential"],
)
def test_schedules_with_warm_up(schedule, expected, warmup):
    optimizer = ffn.optimizer(sgd(rate=1, schedule=schedule | {"warmup": warmup}), 20)

    def step(state, _):
        return optimizer.update(np.float32(-1), state)[::-1]

    rates = jax.jit(lambda: jax.lax.scan(step, optimizer.init(0.0), length=20)[1])()
    decay = jax.jit(jax.vmap(lambda step: 1.0 * expected(step)))(np.arange(16))
    assert_allclose(rates, [0.25, 0.5, 0.75, 1, *np.asarray(decay)], 1e-5)


def test_a_schedule_clipping_and_penalties_inside_fit():
    raw = NETWORK | {"hidden": [{"units": 4, "activation": "tanh", "l1": 0.02, "l2": 0.03}]}
    model = ffn.fit(sgd(raw, 0.1, schedule="linear", clip_norm=2), X, AMOUNTS, params=START)
    assert_close(model.params, descend(raw, START, AMOUNTS, 0.1 - np.arange(20) / 200, clip=2))


@pytest.mark.parametrize(
    ("activation", "loss", "y"),
    [
        ("sigmoid", {"name": "cross_entropy", "label_smoothing": 0.1}, 1 * (X[:, :2] > 0)),
        ("linear", {"name": "huber", "delta": 0.5}, X[:, :2] ** 2),
    ],
    ids=["multilabel", "two amounts"],
)
def test_several_targets_with_layer_norm_and_a_residual(activation, loss, y):
    layer = {"units": 3, "activation": "gelu", "layer_norm": True, "residual": True}
    output = {"units": 2, "activation": activation}
    raw = {"inputs": 3, "hidden": [layer], "output": output, "loss": loss}
    model = ffn.fit(sgd(raw, epochs=5), X, y, params=random_params(raw))
    assert_close(model.params, descend(raw, random_params(raw), y, [0.05] * 5))
    assert ffn.predict(model, X).shape == y.shape


def test_the_embedding_learns_at_its_own_rates():
    stage = {"numbers": 3, "bins": 4, "units": 2, "scale_l1": 0.1}
    raw = LINE | {"embedding": stage | {"learning_rate_factor": 3, "scale_learning_rate_factor": 7}}
    start = random_params(raw)
    model = ffn.fit(sgd(raw, 0.001, epochs=1), X, AMOUNTS, params=start)
    rates = {"layers": [{"weights": 1, "bias": 1}], "embedding": {"weights": 3, "scale": 7}}
    slopes = reference.gradient(raw, start, X, AMOUNTS)
    assert_close(model.params, jax.tree.map(lambda p, r, g: p - r * g / 1000, start, rates, slopes))


def test_sample_weights_at_any_scale():
    weight = np.arange(50.0) % 4
    wanted = descend(NETWORK, START, AMOUNTS, [0.05] * 20, weight)
    for scale in (1, 1e-50, 1e50):
        model = ffn.fit(sgd(), X, AMOUNTS, sample_weight=weight * scale, params=START)
        assert_close(model.params, wanted)


def test_class_weights():
    raw = NETWORK | {"output": {"units": 1, "activation": "sigmoid"}, "loss": "cross_entropy"}
    labels, balanced = np.array(["no", "yes"])[BINARY], 1 / np.bincount(BINARY)
    for chosen, weights in [("balanced", balanced), ({"yes": 3}, np.array([1, 3]))]:
        model = ffn.fit(sgd(raw, class_weight=chosen), X, labels, params=START)
        assert_close(model.params, descend(raw, START, BINARY, [0.05] * 20, weights[BINARY]))
    with pytest.raises(ffn.SpecError, match="Did you mean 'yes'"):
        ffn.fit(sgd(raw, class_weight={"yess": 3}), X, labels)


def test_every_row_counts_once_though_the_last_batch_is_short():
    model = ffn.fit(sgd(rate=0, batch_size=16, epochs=3), X, AMOUNTS, params=START)
    assert_allclose(model.history["loss"], [reference.loss(NETWORK, START, X, AMOUNTS)] * 3, 1e-6)
    assert (model.history["epoch"], model.history["step"]) == ([1, 2, 3], [4, 8, 12])


@pytest.mark.parametrize(
    ("length", "steps"),
    [
        ({"steps": 6}, [4, 6]),
        ({"max_steps": 6}, [4, 6]),
        ({"epochs": 1, "min_steps": 6}, [4, 8]),
        ({"epochs": 2, "validate_every": 3}, [3, 6, 8]),
    ],
)
def test_the_length_of_a_run(length, steps):
    assert ffn.fit(sgd(batch_size=16, **length), X, AMOUNTS).history["step"] == steps


def test_the_same_seed_gives_the_same_bits_with_or_without_a_callback():
    raw = NETWORK | {"hidden": [{"units": 4, "activation": "tanh", "dropout": 0.2}]}
    spec, told = sgd(raw, batch_size=16, validation=0.2), []
    first, again = ffn.fit(spec, X, AMOUNTS), ffn.fit(spec, X, AMOUNTS, callback=told.append)
    assert_close(again.params, first.params, 0)
    assert first.history == again.history == {key: [row[key] for row in told] for key in told[0]}
    assert {type(value) for row in told for value in row.values()} == {int, float}
    assert ffn.fit(ffn.override(spec, {"train.seed": 1}), X, AMOUNTS).history != first.history


def test_a_callback_can_end_the_run():
    model = ffn.fit(sgd(), X, AMOUNTS, callback=lambda row: row["epoch"] == 3)
    assert_close(model.params, ffn.fit(sgd(epochs=3), X, AMOUNTS).params, 0)


def test_an_optimizer_and_a_loss_of_your_own():
    own = {"optimizer": optax.sgd(0.2), "loss": optax.l2_loss}
    model = ffn.fit(sgd(), X, AMOUNTS, params=START, **own)
    assert_close(model.params, descend(NETWORK, START, AMOUNTS, [0.1] * 20))
    with pytest.raises(ffn.SpecError, match="a loss for each row"):
        ffn.fit(sgd(), X, AMOUNTS, loss=lambda z, y: ((z - y) ** 2).mean())


def test_frozen_layers_and_the_params_passed_in_stay_as_they_are():
    raw = NETWORK | {"hidden": [{"units": 4, "activation": "tanh", "frozen": True}]}
    start = jax.device_put(START)
    decay = {"name": "adamw", "weight_decay": 0.5}
    model = ffn.fit(sgd(raw, optimizer=decay), X, AMOUNTS, params=start)
    assert_close({"layers": model.params["layers"][:1]}, {"layers": start["layers"][:1]}, 0)
    assert not np.allclose(model.params["layers"][1]["weights"], start["layers"][1]["weights"])
    assert_close(start, START, 1e-7)


def test_the_best_weights_are_kept_and_patience_ends_the_run():
    # The bias halves its way to 8 (4, 6, 7, ...), and the validation rows want 6.
    start, x = {"layers": [{"weights": np.zeros((3, 1)), "bias": np.zeros(1)}]}, np.zeros((4, 3))
    fit = partial(ffn.fit, x=x, y=np.full(4, 8.0), params=start, validation=(x, np.full(4, 6.0)))
    model = fit(sgd(LINE, 0.25, epochs=3, validation=0.2))
    assert model.history["validation_loss"] == [4, 0, 1]
    assert ffn.predict(model, x).tolist() == [6] * 4
    assert model.scores["validation"]["loss"] == 0
    last = fit(sgd(LINE, 0.25, epochs=3, validation=0.2, keep="last"))
    assert (ffn.predict(last, x)[0], last.scores["validation"]["loss"]) == (7, 1)
    assert fit(sgd(LINE, 0.25, patience=3, validation=0.2)).history["epoch"] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("score", SCORES)
def test_early_stopping_on_each_score(score):
    y = AMOUNTS * 10 if score in ("rmse", "mae", "r2") else BINARY
    raw = {"data": {}, "positive_class": 0 if y is BINARY else None}
    spec = sgd(raw, 0.2, monitor=score, validation=0.2, patience=4, epochs=300)
    weight = 1.0 + np.arange(30) % 3
    model = ffn.fit(spec, X[:20], y[:20], validation=(X[20:], y[20:], weight))
    values = model.history[f"validation_{score}"]
    best = (np.argmin if score in ("log_loss", "brier", "rmse", "mae") else np.argmax)(values)
    assert len(values) == min(best + 5, 300)
    scored = ffn.evaluate(model, X[20:], y[20:], sample_weight=weight)[score]
    assert_allclose([scored, model.scores["validation"][score]], values[best], 1e-5)


def test_your_own_validation_rows_need_no_share():
    assert "validation_loss" in ffn.fit(sgd(LINE), X, AMOUNTS, validation=(X, AMOUNTS)).history


@pytest.mark.parametrize("train", [{}, {"epochs": 2}, {"validation": 0.2}], ids=str)
def test_divergence_is_an_error_that_names_the_epoch(train):
    with pytest.raises(ffn.DivergenceError, match=r"diverged in epoch \d"):
        ffn.fit(sgd(LINE, 1e6, **train), X, AMOUNTS)


def test_lbfgs_finds_least_squares_and_stays_there():
    model = ffn.fit(sgd(LINE, optimizer="lbfgs", epochs=200), X, AMOUNTS)
    wanted = np.linalg.lstsq(np.c_[np.ones(50), X], AMOUNTS)[0]
    assert_allclose(np.ravel(ffn.to_matrices(model.params)[0]), wanted, atol=1e-3)
    assert np.isfinite(model.history["loss"]).all()
    for exact in (X @ [1, 2, 3], np.zeros(50)):
        model = ffn.fit(sgd(LINE, optimizer="lbfgs", epochs=200), X, exact)
        assert_allclose(ffn.predict(model, X), exact, atol=1e-4)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")
def test_logistic_regression_has_scikit_learns_coefficients():
    model = ffn.fit(sgd({}, 1, epochs=2000), X, BINARY)
    peer = LogisticRegression(C=1e12, tol=1e-10).fit(X, BINARY)
    wanted = np.r_[peer.intercept_, peer.coef_[0]]
    assert_allclose(np.ravel(ffn.to_matrices(model.params)[0]), wanted, atol=1e-4)


def test_without_a_bias_the_line_passes_through_the_origin():
    model = ffn.fit(sgd({"output": {"bias": False}}, epochs=500), X, AMOUNTS)
    assert_allclose(ffn.predict(model, X), X @ np.linalg.lstsq(X, AMOUNTS)[0], atol=1e-4)
    assert ffn.evaluate(model, X, AMOUNTS)["rmse"] > 2


def test_arguments_of_the_wrong_kind_say_what_to_do():
    for error, message, argument in [
        (ffn.DataError, "train.validation", {"validation": 0.3}),
        (ffn.SpecError, "in the spec", {"optimizer": "adam"}),
        (ffn.SpecError, "in the spec", {"loss": "huber"}),
        (ffn.SpecError, "model.params", {"params": ffn.build(NETWORK, START)}),
    ]:
        with pytest.raises(error, match=message):
            ffn.fit(sgd(), X, AMOUNTS, **argument)


def test_a_hidden_step_cannot_be_trained():
    with pytest.raises(ffn.SpecError, match="step has no gradient"):
        ffn.fit(sgd({"hidden": [{"units": 2, "activation": "step"}]}), X, AMOUNTS)


def test_float64_training_follows_the_reference_closely():
    with jax.enable_x64():
        model = ffn.fit(sgd(NETWORK | {"dtype": "float64"}), X, AMOUNTS, params=START)
        assert_close(model.params, descend(NETWORK, START, AMOUNTS, [0.05] * 20), 1e-8)


def test_a_step_on_a_large_odd_batch():
    x = np.random.default_rng(1).normal(size=(32_769, 3))
    model = ffn.fit(sgd(rate=1, epochs=1), x, x.sum(1), params=START)
    slopes = reference.gradient(NETWORK, START, x, x.sum(1))
    assert_close(model.params, jax.tree.map(np.subtract, START, slopes), 1e-4)


def test_a_network_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(ffn.SpecError, match="GB"):
        ffn.fit({"hidden": [10**6, 10**6]}, X, AMOUNTS)


TABLE = {"data": {"target": "y"}}
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


@pytest.mark.parametrize(
    ("column", "classes"),
    [
        (np.array(["a ", " b"])[BINARY], ("a", "b")),
        (BINARY + 1, (1, 2)),
        (BINARY == 1, (False, True)),
        (pd.Categorical(BINARY * 8 + 2), (2, 10)),
        (pd.Categorical(BINARY == 1), (False, True)),
    ],
    ids=["text", "numbers", "booleans", "categorical numbers", "categorical booleans"],
)
def test_predictions_are_the_users_own_labels(column, classes):
    table = FRAME.assign(y=column)
    for rows in [(table,), (FRAME, table["y"])]:
        model = ffn.fit(sgd(TABLE, 1), *rows)
        assert repr(model.classes) == repr(classes)
        right = ffn.predict(model, FRAME) == np.array(classes)[BINARY]
        assert right.mean() == pytest.approx(ffn.evaluate(model, *rows)["accuracy"])
        assert right.mean() > 0.7


def test_declared_categories_are_classes_though_they_are_numbers():
    table = FRAME.assign(y=pd.Categorical(CLASSES))
    assert ffn.resolve(TABLE, table).task == "classification"
    assert ffn.resolve(TABLE | {"task": "regression"}, table).output.units == 1


def test_more_classes_than_output_units_are_refused():
    with pytest.raises(ffn.DataError, match="4 output units, but the data has 5"):
        ffn.fit({"output": {"units": 4, "activation": "softmax"}}, X, np.arange(50) % 5)


def test_validation_rows_do_not_leak_into_the_scaler():
    x, y = np.array([[0.0, 0, 0], [2, 2, 2]]), np.array([0.5, 1.5])
    model = ffn.fit(sgd({"data": {}}), x, y, validation=(x + 100, y + 100))
    assert ffn.encode(model, x).tolist() == [[-1] * 3, [1] * 3]


def test_differences_survive_large_offsets():
    x = np.rint(X * 100).astype(np.int64)
    y = x @ [1, -2, 0.5] + 1e12
    model = ffn.fit(sgd({"data": {}, "task": "regression"}, 0.3, epochs=200), x + 2**60, y)
    assert_allclose(ffn.predict(model, x + 2**60) - y, 0, atol=0.01)


def test_the_choice_of_task_is_announced(caplog):
    with caplog.at_level(logging.INFO, "jaxffn"):
        assert ffn.resolve({}, X, BINARY).output.units == 1
    assert "The task is classification" in caplog.text


def test_values_recompile_nothing(compilations):
    def run(name, seed, rate, epochs, rows):
        hidden = [{"units": 5, "activation": {"name": "elu", "alpha": rate}, "dropout": rate}]
        raw = {"name": name, "hidden": hidden, "output": {"weights": np.full((5, 1), rate)}}
        spec = sgd(raw, rate, seed=seed, epochs=epochs, batch_size=16, validation=0.2)
        model = ffn.fit(spec, X[:rows], AMOUNTS[:rows])
        ffn.evaluate(model, X, AMOUNTS)
        return model

    run("first", 0, 0.01, 3, 50)
    assert compilations
    compilations.clear()
    model = run("second", 1, 0.02, 70, 47)
    assert not compilations
    for rows in range(1, 500):
        assert ffn.predict(model, np.ones((rows, 3))).shape == (rows,)
    assert len(compilations) <= 4


def test_divergence_on_the_very_last_step_is_an_error():
    x = np.random.default_rng(0).normal(size=(20, 3))
    train = {"optimizer": {"name": "sgd", "learning_rate": 1e6}, "epochs": 1, "validation": 0}
    with pytest.raises(ffn.DivergenceError, match="epoch 1"):
        ffn.fit({"train": train}, x, x.sum(1))
