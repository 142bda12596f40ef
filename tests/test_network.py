"""The pure functions, against an independent float64 reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_close, random_params

import jaxffn as ffn

KEY = jax.random.key(0)
SMOOTH = [name for name in reference.ACTIVATIONS if name != "step"]
TUNED = [
    {"name": "hard_sigmoid", "slope": 1 / 6},
    {"name": "leaky_relu", "slope": 0.3},
    {"name": "elu", "alpha": 0.4},
    {"name": "gelu", "approximate": True},
    {"name": "softplus", "beta": 3.0},
    {"name": "sin", "frequency": 2.5},
]
HEADS = [
    (1, "sigmoid", "cross_entropy"),
    (1, "step", "cross_entropy"),
    (3, "sigmoid", {"name": "cross_entropy", "label_smoothing": 0.2}),
    (3, "softmax", "cross_entropy"),
    (4, "softmax", {"name": "cross_entropy", "label_smoothing": 0.1}),
    (1, "linear", "squared"),
    (2, "softplus", "absolute"),
    (2, "linear", {"name": "huber", "delta": 0.7}),
    (1, "linear", {"name": "quantile", "quantile": 0.9}),
]
SMALL = {
    "inputs": 3,
    "hidden": [{"units": 3, "activation": "tanh"}],
    "output": {"units": 2, "activation": "linear"},
    "loss": "squared",
}


def rows_for(raw, rows, seed=0):
    random, units = np.random.default_rng(seed), raw["output"]["units"]
    x, weight = random.normal(size=(rows, raw["inputs"])), random.uniform(size=rows)
    if raw["output"]["activation"] == "softmax":
        return x, random.integers(units, size=rows), weight
    y = random.normal(size=(rows, units))
    return x, (y > 0) * 1.0 if "cross_entropy" in str(raw["loss"]) else y, weight


@jax.jit
def everything(spec, params, x, y, weight):
    loss = jax.value_and_grad(ffn.loss, 1)(spec, params, x, y, sample_weight=weight)
    return ffn.apply(spec, params, x), ffn.logits(spec, params, x), *loss


def check_against_reference(raw, rows=7, seed=0, tolerance=1e-4):
    params, (x, y, weight) = random_params(raw, seed), rows_for(raw, rows, seed + 1)
    outputs, logits, loss, gradient = everything(ffn.load_spec(raw), params, x, y, weight)
    assert outputs.dtype == loss.dtype == raw.get("dtype", "float32")
    assert_allclose(outputs, reference.apply(raw, params, x), tolerance, tolerance)
    assert_allclose(logits, reference.logits(raw, params, x), tolerance, tolerance)
    assert_allclose(loss, reference.loss(raw, params, x, y, weight), tolerance)
    assert_close(gradient, reference.gradient(raw, params, x, y, weight), tolerance)


def test_every_activation_and_its_slope():
    activations = [*reference.ACTIVATIONS, *TUNED]
    assert set(reference.ACTIVATIONS) == set(ffn.spec.layers.ACTIVATIONS)
    specs = [ffn.load_spec({"output": {"activation": a, "bias": False}}) for a in activations]
    params = {"layers": [{"weights": np.eye(9)}]}
    x, direction = np.array([-80, -7, -2.2, -0.4, 1e-3, 0.3, 1.7, 6, 80]), np.arange(9.0)

    @jax.jit
    def each(x):
        return [jax.jvp(lambda x, s=s: ffn.apply(s, params, x), [x], [direction]) for s in specs]

    for activation, (value, slope) in zip(activations, each(x), strict=True):
        up, down = (reference.activate(activation, x + h * direction) for h in (1e-6, -1e-6))
        assert_allclose(value, reference.activate(activation, x), 1e-5, 1e-5, err_msg=activation)
        assert_allclose(slope, (up - down) / 2e-6, 1e-4, 1e-4, err_msg=activation)


@pytest.mark.parametrize("seed", range(len(HEADS)))
def test_random_networks_with_every_loss_match_the_reference(seed):
    random, (units, output, loss) = np.random.default_rng(seed), HEADS[seed]
    options = {"bias": False, "layer_norm": True, "residual": True, "l1": 0.03, "l2": 0.02}
    width = inputs = int(random.integers(3, 6))
    hidden = []
    for _ in range(seed % 4):
        layer = {key: value for key, value in options.items() if random.random() < 0.5}
        width = width if "residual" in layer else int(random.integers(3, 6))
        hidden.append({"units": width, "activation": random.choice([*SMOOTH, *TUNED]), **layer})
    output = {"units": units, "activation": output, "l2": 0.01, "bias": seed % 3 > 0}
    raw = {"inputs": inputs, "hidden": hidden, "output": output, "loss": loss}
    check_against_reference(raw, seed=seed)


def test_float64_with_every_layer_option_at_once():
    layer = {"units": 3, "activation": "gelu", "layer_norm": True, "residual": True}
    raw = SMALL | {"dtype": "float64", "hidden": [layer | {"l1": 0.1, "l2": 0.2, "dropout": 0.5}]}
    with pytest.raises(ffn.SpecError, match="x64"):
        ffn.init(ffn.load_spec(raw), KEY)
    with jax.enable_x64():
        check_against_reference(raw, tolerance=1e-8)


@pytest.mark.parametrize("numbers", [0, 2])
def test_the_embedding(numbers):
    stage = {"numbers": numbers, "bins": 4, "units": 2, "scale_l1": 0.1}
    check_against_reference(SMALL | {"embedding": stage})


def test_a_large_odd_number_of_rows():
    check_against_reference(SMALL, rows=32_769)
    params, (x, y, _) = random_params(SMALL), rows_for(SMALL, 32_769)
    each = jax.jit(jax.vmap(ffn.loss, (None, None, 0, 0)))(ffn.load_spec(SMALL), params, x, y)
    assert_allclose(each, reference.row_losses(SMALL, params, x, y), 1e-4, 1e-4)
    predicted = ffn.predict(ffn.build(SMALL, params), x)
    assert_allclose(predicted, reference.apply(SMALL, params, x), 1e-4, 1e-4)


def test_bfloat16_computes_coarsely_and_answers_in_float32():
    params, (x, _, _) = random_params(SMALL), rows_for(SMALL, 20)
    outputs = jax.jit(ffn.apply)(ffn.load_spec(SMALL | {"dtype": "bfloat16"}), params, x)
    assert outputs.dtype == np.float32
    assert 1e-4 < abs(outputs - reference.apply(SMALL, params, x)).max() < 0.1


@pytest.mark.parametrize("shape", [(), (0,), (2, 1, 4)])
def test_any_batch_shape(shape):
    params, x = random_params(SMALL), np.random.default_rng(0).normal(size=(*shape, 3))
    outputs = jax.jit(ffn.apply)(ffn.load_spec(SMALL), params, x)
    assert outputs.shape == (*shape, 2)
    assert_allclose(outputs, reference.apply(SMALL, params, x), 1e-5, 1e-5)


def test_jacobian_hessian_and_stacked_params():
    spec, params, x = ffn.load_spec(SMALL), random_params(SMALL), np.array([0.3, -0.5, 0.8])
    first, last = params["layers"]
    h = np.tanh(x @ first["weights"] + first["bias"])
    w, v = first["weights"], last["weights"]
    jacobian = jax.jit(jax.jacfwd(ffn.apply, 2))(spec, params, x)
    hessian = jax.jit(jax.hessian(ffn.apply, 2))(spec, params, x)
    assert_allclose(jacobian, np.einsum("ij,j,jk->ki", w, 1 - h**2, v), 1e-4, 1e-6)
    assert_allclose(hessian, np.einsum("ij,lj,j,jk->kil", w, w, 2 * h**3 - 2 * h, v), 1e-4, 1e-6)
    members = [random_params(SMALL, seed) for seed in range(3)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    outputs = jax.jit(jax.vmap(ffn.apply, (None, 0, None)))(spec, stacked, x)
    assert_allclose(outputs, [reference.apply(SMALL, member, x) for member in members], 1e-4)
    with pytest.raises(ffn.SpecError, match="vmap"):
        ffn.apply(spec, stacked, x)


def test_products_ask_for_full_precision_on_accelerators():
    traced = jax.jit(ffn.apply).trace(ffn.load_spec(SMALL), random_params(SMALL), np.ones(3))
    assert "HIGHEST" in traced.lower(lowering_platforms=("tpu",)).as_text()


def identity(units, **output):
    spec = ffn.load_spec({"output": {"units": units, "bias": False, **output}})
    return spec, {"layers": [{"weights": np.eye(units, dtype=np.float32)}]}


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber", "quantile"])
def test_flat_targets_are_not_broadcast(loss):
    spec, params = identity(1)
    spec, y = ffn.override(spec, {"loss": loss}), np.array([1.0, 2, 3])
    assert jax.jit(ffn.loss)(spec, params, y[:, None], y) == 0


def test_the_loss_is_divided_by_the_sum_of_the_weights():
    loss, x = jax.jit(ffn.loss), np.ones((2, 1))
    assert loss(*identity(1), x, np.zeros(2), sample_weight=np.array([0.0, 1])) == 1
    assert loss(*identity(1), x, np.zeros(2), sample_weight=np.zeros(2)) == 0
    masked = everything(*identity(1), x, np.array([np.nan, 0]), np.array([0.0, 1]))
    assert masked[3]["layers"][0]["weights"].tolist() == [[2]]


def test_losses_work_on_the_sums():
    network, y, weight = identity(2, activation="softmax"), np.array([0]), np.ones(1)
    assert_allclose(everything(*network, np.array([[10.0, 0]]), y, weight)[2], 4.54e-5, 2e-3)
    *_, loss, gradient = everything(*network, np.array([[-1e4, 1e4]]), y, weight)
    assert loss == 2e4
    assert np.isfinite(gradient["layers"][0]["weights"]).all()
    far = np.array([[1e4], [-1e4]]), np.array([0, 1]), np.ones(2)
    assert everything(*identity(1, activation="sigmoid"), *far)[2] == 1e4


def test_wrong_shapes_and_unknown_classes_are_refused():
    network, x = identity(4, activation="softmax"), np.ones((2, 4))
    for label in (4, -1):
        with pytest.raises(ffn.DataError, match=f"target {label} is not a class"):
            ffn.loss(*network, x, np.array([0, label]))
        assert np.isnan(jax.jit(ffn.loss)(*network, x, np.array([0, label])))
    for arguments in [(np.ones((2, 3)), [0, 1]), (x, [0, 1, 2]), (x, [0, 1], None, np.ones(3))]:
        with pytest.raises(ffn.DataError, match="shape"):
            ffn.loss(*network, *arguments)


def test_dropout_keeps_the_mean_and_its_masks_are_independent():
    layer = {"units": 64, "activation": "linear", "dropout": 0.3}
    spec = ffn.load_spec({"inputs": 1, "hidden": [layer, layer], "output": {"units": 1}})
    shapes = [(1, 64), (64, 64), (64, 1)]
    params = {"layers": [{"weights": np.zeros(s), "bias": np.ones(s[1])} for s in shapes]}
    x, trace = np.zeros((2000, 1)), jax.jit(ffn.trace)
    first, second, _ = (np.asarray(t.activations) for t in trace(spec, params, x, KEY))
    other = np.asarray(trace(spec, params, x, jax.random.key(1))[0].activations)
    assert_allclose(np.unique(first), [0, 1 / 0.7], 1e-6)
    assert abs(first.mean() - 1) < 0.01
    assert abs((first == 0).mean(0) - 0.3).max() < 0.05
    assert_allclose((first > 0).sum(1).var(), 64 * 0.3 * 0.7, 0.15)
    for neighbour in (second, other, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), neighbour.ravel())[0, 1]) < 0.015
    assert_array_equal(trace(spec, params, x, KEY)[0].activations, first)
    assert_array_equal(trace(spec, params, x)[0].activations, 1)


def test_initialisers():
    names = [f"{f}_{d}" for f in ("glorot", "he", "lecun") for d in ("uniform", "normal")]
    names += ["orthogonal", "orthogonal", "zeros"]
    hidden = [{"units": (200, 100)[i % 2], "init": name} for i, name in enumerate(names)]
    spec = ffn.load_spec({"inputs": 100, "hidden": hidden, "output": {"units": 1}})
    layers = jax.device_get(jax.jit(ffn.init)(spec, KEY))["layers"]
    assert not any(layer["bias"].any() for layer in layers)
    for name, layer in zip(names[:6], layers, strict=False):
        w = layer["weights"]
        variance = {"glorot": 2 / sum(w.shape), "he": 2 / len(w), "lecun": 1 / len(w)}
        assert_allclose(w.var(), variance[name.partition("_")[0]], 0.05)
        assert abs(w.mean()) < 0.03 * w.std()
        assert_allclose((w**4).mean() / w.var() ** 2, 1.8 if "uniform" in name else 3, 0.06)
    wide, tall, zeros = (layer["weights"] for layer in layers[6:9])
    assert_allclose([wide @ wide.T, tall.T @ tall], [np.eye(100)] * 2, atol=1e-5)
    assert not zeros.any()


def test_init_says_what_it_lacks_and_refuses_what_cannot_fit():
    with pytest.raises(ffn.SpecError, match="resolve"):
        ffn.init(ffn.load_spec({"hidden": [4]}), KEY)
    with pytest.raises(ffn.SpecError, match="GB"):
        ffn.init(ffn.load_spec({"inputs": 10**7, "output": {"units": 10**7}}), KEY)


GATE_INPUTS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
GATES = {"and": [0, 0, 0, 1], "or": [0, 1, 1, 1], "implies": [1, 1, 0, 1], "xor": [0, 1, 1, 0]}


@pytest.mark.parametrize("name", GATES)
def test_the_gates(name):
    assert ffn.predict(ffn.build(name), GATE_INPUTS).tolist() == GATES[name]


def test_whole_weights_do_not_round_the_inputs():
    params = {"layers": [{"weights": np.array([[2], [2]]), "bias": np.array([-3])}]}
    assert jax.jit(ffn.logits)(ffn.load_spec("and"), params, np.array([0.75, 0.5])) == -0.5


def test_bias_first_matrices():
    matrices, spec = [[[0, 0], [1, -1], [-1, 1]], [[-0.5], [1], [1]]], ffn.load_spec("xor")
    params = ffn.from_matrices(matrices, spec)
    assert np.ravel(jax.jit(ffn.apply)(spec, params, GATE_INPUTS)).tolist() == GATES["xor"]
    assert [matrix.tolist() for matrix in ffn.to_matrices(params)] == matrices
    with pytest.raises(ffn.SpecError, match=r"expects \(1,\), but got \(2,\)"):
        ffn.from_matrices([matrices[0], matrices[0]], ffn.override(spec, {"output.bias": True}))


def test_weights_are_inputs_by_units_and_eleven_layers_keep_their_order():
    matrices = np.random.default_rng(0).normal(size=(11, 2, 2))
    *hidden, output = ({"units": 2, "activation": "linear", "weights": w} for w in matrices)
    model = ffn.build({"hidden": hidden, "output": output})
    assert_allclose(ffn.predict(model, np.eye(2)), np.linalg.multi_dot(matrices), 1e-4)


def test_an_activation_of_your_own():
    raw = SMALL | {"hidden": [{"units": 3, "activation": "mine"}]}
    params, x = random_params(SMALL), rows_for(SMALL, 4)[0]
    for function, twin in [(jnp.sin, "sin"), (jnp.tanh, "tanh")]:  # one name, and no mix-up
        spec = ffn.override(ffn.load_spec(raw, activations={"mine": function}), {"name": "other"})
        wanted = reference.apply(SMALL | {"hidden": [{"activation": twin}]}, params, x)
        assert_allclose(jax.jit(ffn.apply)(spec, params, x), wanted, 1e-4, 1e-5)
    with pytest.raises(ffn.SpecError, match="unknown activation 'mine'"):
        ffn.load_spec(raw)
    with pytest.raises(ffn.SpecError, match="built-in"):
        ffn.load_spec(raw, activations={"relu": jnp.sin})
