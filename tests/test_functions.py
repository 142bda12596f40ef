"""The public parts are `fit`'s own, and work wherever the same network in plain JAX does."""

import pickle
import subprocess
import sys
from functools import partial

import compiling
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.jet import jet
from jax.sharding import NamedSharding, PartitionSpec as P
from numpy.testing import assert_allclose
from processes import output_of
from reference import assert_close

import jaxffn as ffn

X = np.random.default_rng(0).normal(size=(48, 2)).astype(np.float32)
Y = np.sin(3 * X[:, 0])
LABELS = np.where(X[:, 0] + X[:, 1] ** 2 > 2, "rare", "usual")
SMALL = {"inputs": 2, "hidden": [{"units": 4, "activation": "tanh"}], "output": {"units": 1}}
SPEC = ffn.load_spec(SMALL)
FULL = {"validation": 0, "batch_size": "full", "steps": 20, "optimizer": "sgd"}


def own_loop(spec, x, y, weight=None):
    optimizer = ffn.optimizer(spec)

    def step(_, state):
        return ffn.train_step(spec, optimizer, state, x, y, weight)[0]

    return jax.lax.fori_loop(0, spec.train.steps, step, ffn.init_state(spec, optimizer)).params


@pytest.mark.parametrize(
    ("target", "train"),
    [
        ("amount", {"schedule": "cosine"}),
        ("label", {"class_weight": "balanced"}),
        ("label", {"class_weight": {"rare": 4}}),
    ],
    ids=["amounts", "balanced", "named weights"],
)
def test_a_loop_of_your_own_equals_fit_on_a_table(target, train):
    rows = {"a": 100 + 9 * X[:, 0], "kind": ["p", "q", "r"] * 16, "w": 1.0 + np.arange(48) % 5}
    rows[target] = {"amount": 50 + 7 * Y, "label": LABELS}[target]
    raw = {"data": {"target": target, "weight": "w"}, "hidden": [4], "train": FULL | train}
    spec = ffn.resolve(raw, rows)
    model = ffn.build(spec, ffn.init(spec, jax.random.key(0)), rows=rows)
    x, y = ffn.encode(model, rows, targets=True)
    trained = ffn.fit(raw, rows)
    assert trained.spec == spec
    assert_close(own_loop(spec, x, y, rows["w"]), trained.params)
    loss = ffn.loss(spec, trained.params, x, y, sample_weight=rows["w"])
    assert_allclose(loss, ffn.evaluate(trained, rows)["loss"], 1e-5)


def test_class_weights_that_depend_on_the_rows_must_be_resolved():
    raw = SMALL | {"task": "classification", "train": {"class_weight": "balanced"}}
    y, params = (LABELS == "rare") * 1, ffn.init(SPEC, jax.random.key(0))
    with pytest.raises(ffn.SpecError, match=r"ffn\.resolve"):
        ffn.loss(ffn.load_spec(raw), params, X, y)
    by_number = ffn.override(ffn.resolve(raw, X, y), {"train.class_weight": {"1": 3}})
    plain = ffn.override(by_number, {"train.class_weight": None})
    assert_allclose(
        ffn.loss(by_number, params, X, y), ffn.loss(plain, params, X, y, None, 1 + 2 * y), 1e-6
    )


def test_the_optimizer_leaves_frozen_layers_alone_in_params_and_in_a_model():
    spec = ffn.override(SPEC, {"hidden.0.frozen": True, "train.optimizer": "adamw"})
    params, optimizer = ffn.init(spec, jax.random.key(0)), ffn.optimizer(spec)
    for tree in (params, ffn.build(spec, params)):
        updates = optimizer.update(jax.tree.map(jnp.ones_like, tree), optimizer.init(tree), tree)[0]
        assert [bool(leaf.any()) for leaf in jax.tree.leaves(updates)] == [False, False, True, True]


def test_mapped_keys_give_each_member_its_own_dropout():
    spec = ffn.override(SPEC, {"hidden.0.dropout": 0.5, "train.seed": 7})
    sgd, params = optax.sgd(0.1), ffn.init(spec, jax.random.key(0))

    def first_loss(key):
        return ffn.train_step(spec, sgd, ffn.init_state(spec, sgd, params, key=key), X, Y)[1]

    assert len(set(jax.vmap(first_loss)(jax.random.split(jax.random.key(0), 5)).tolist())) == 5
    assert_close(
        ffn.init_state(SPEC, sgd, key=jax.random.key(7)).params, ffn.init_state(spec, sgd).params, 0
    )


def test_a_checkpoint_knows_the_params_that_it_started_from(tmp_path):
    fit = partial(ffn.fit, SMALL | {"train": FULL}, X, Y, checkpoint=tmp_path / "run")
    fit(params=ffn.init(SPEC, jax.random.key(0)))
    with pytest.raises(ffn.SpecError, match=r"fit\.start was params of checksum"):
        fit(params=ffn.init(SPEC, jax.random.key(1)))


@pytest.mark.parametrize(
    "optimizer",
    [optax.noisy_sgd(1e-2, key=0), optax.adam(1e-2, mu_dtype=jnp.bfloat16)],
    ids=["a key", "bfloat16"],
)
def test_any_optax_state_resumes_to_the_same_bits(optimizer, tmp_path):
    fit = partial(ffn.fit, SMALL | {"train": {"epochs": 4}}, X, Y, optimizer=optimizer)
    fit(checkpoint=tmp_path / "run", callback=lambda row: row["epoch"] == 2)
    assert_close(fit(checkpoint=tmp_path / "run").params, fit().params, 0)


def test_an_optimizer_that_needs_its_own_params_is_refused_in_words():
    with pytest.raises(ffn.SpecError, match=r"optax\.lookahead"):
        ffn.fit(SMALL, X, Y, optimizer=optax.lookahead(optax.adam(0.01), 5, 0.5))


def test_lbfgs_does_not_hide_a_nan_gradient():
    spec = {"output": {"init": "zeros"}, "train": FULL | {"optimizer": "lbfgs"}}
    with pytest.raises(ffn.DivergenceError):
        ffn.fit(spec, X, Y, loss=lambda z, y: jnp.sqrt(z**2))


def test_one_rule_settles_the_task():
    three = ffn.load_spec({"inputs": 2, "output": {"units": 3, "activation": "sigmoid"}})
    labels = (X[:, [0, 1, 0]] > [0, 0, 1]) * 1
    assert ffn.resolve(three, X, labels).task == "multilabel"
    assert ffn.build(three, ffn.init(three, jax.random.key(0))).spec.task == "multilabel"
    for spec, y in [(three, labels / 2), ({"output": {"activation": "sigmoid"}}, Y**2)]:
        with pytest.raises(ffn.DataError, match="task: regression"):
            ffn.fit(spec, X, y)


def test_equal_specs_resolve_alike():
    raw = {"task": "regression", "data": {}, "output": {"activation": "sigmoid"}}
    open_, stated = ffn.load_spec(raw), ffn.load_spec(raw | {"data": {"target_scale": "standard"}})
    assert open_ != stated
    assert [ffn.resolve(spec, X, Y).data.target_scale for spec in (open_, stated)] == [
        "none",
        "standard",
    ]


def test_a_step_output_gives_steps_under_any_loss():
    model = ffn.build({"loss": "squared", "output": {"activation": "step", "weights": [[1]]}})
    assert (
        ffn.predict(model, [[1], [-1]]).tolist() == model(np.array([[1], [-1]])).tolist() == [1, 0]
    )
    assert ffn.evaluate(model, [1, -1], [1, 0])["rmse"] == 0


@pytest.mark.parametrize("load", ["ffn.load_spec('xor')", "pickle.loads(sys.stdin.buffer.read())"])
def test_a_spec_is_a_pytree_whenever_jax_is_imported(load):
    program = (
        f"import pickle, sys, jaxffn as ffn; s = {load}; import jax; assert not jax.tree.leaves(s)"
    )
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(SPEC), check=True)


def test_taylor_mode_and_matrices_under_jit():
    params, x, direction = ffn.init(SPEC, jax.random.key(0)), jnp.ones(2), jnp.array([1.0, 0])
    for function in (partial(ffn.apply, SPEC, params), jax.jit(ffn.build(SPEC, params))):
        second = jet(function, (x,), ((direction, 0 * x),))[1][1]
        assert_allclose(second, jax.hessian(function)(x)[..., 0, 0], 1e-5)
    assert_close(jax.jit(ffn.from_matrices)(ffn.to_matrices(params), SPEC), params, 0)


def test_wrong_arguments_get_our_own_errors():
    params = ffn.init(SPEC, jax.random.key(0))
    for call, message in [
        (
            lambda: ffn.apply(ffn.override(SPEC, {"hidden.0.units": 9}), params, X),
            r"expects \(9,\)",
        ),
        (lambda: ffn.apply(ffn.override(SPEC, {"hidden.0.layer_norm": True}), params, X), "offset"),
        (lambda: ffn.apply(SPEC, jax.tree.map(lambda a: a[None], params), X), "vmap"),
        (lambda: ffn.loss(SPEC, params, X, Y, jnp.ones(48)), "sample_weight="),
        (lambda: ffn.init(SMALL, jax.random.key(0)), "not a dict"),
        (lambda: ffn.init(SPEC, 0), r"jax\.random\.key"),
        (
            lambda: ffn.override(SPEC, {"train.optimizer": {"name": "sgd", "nesterov": True}}),
            "momentum",
        ),
    ]:
        with pytest.raises(ffn.SpecError, match=message):
            call()


def test_the_step_on_rows_that_are_split_over_devices():
    output_of(__file__)


def on_two_devices():
    jax.config.update("jax_num_cpu_devices", 2)
    compiling.optimise(False)
    sgd, weight = optax.sgd(0.1), np.arange(48, dtype=np.float32)
    rich = {
        "hidden.0.layer_norm": True,
        "embedding": {},
        "task": "classification",
        "output.units": 3,
    }
    for spec, y in [(SPEC, Y), (ffn.override(SPEC, rich), np.arange(48) % 3)]:
        step, state = partial(ffn.train_step, spec, sgd), ffn.init_state(spec, sgd)
        wanted = jax.jit(step)(state, X, y, weight)
        mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))
        rows = jax.device_put((X, y, weight), NamedSharding(mesh, P("rows")))
        by_hand = jax.shard_map(step, mesh=mesh, in_specs=(P(), *[P("rows")] * 3), out_specs=P())
        with jax.set_mesh(mesh):
            for function in (step, by_hand):
                jax.tree.map(
                    partial(assert_allclose, atol=1e-6), jax.jit(function)(state, *rows), wanted
                )


if __name__ == "__main__":
    on_two_devices()
