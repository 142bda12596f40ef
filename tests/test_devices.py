"""Several devices give one device's results, and everything lowers for accelerators."""

import pickle
import re
import sys
from types import SimpleNamespace

import compiling
import jax
import numpy as np
import optax
import pytest
from processes import output_of

import jaxffn as ffn
from jaxffn.training import devices, driver, kernels, predictor
from jaxffn.training.loop import Compiled

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(203, 5)).astype(np.float32)
Y = X[:, :3].argmax(1)
WEIGHT = RANDOM.uniform(0, 3, len(X)) * (RANDOM.random(len(X)) > 0.1)
MANY = RANDOM.normal(size=(40_003, 5)).astype(np.float32)
SPEC = ffn.load_spec(
    {
        "task": "classification",
        "hidden": [{"units": 7, "activation": "tanh", "dropout": 0.2}],
        # Adam would hide a gradient of the wrong scale.
        "train": {
            "optimizer": {"name": "sgd", "learning_rate": 0.3},
            "steps": 20,
            "batch_size": 37,
        },
    }
)


CODES = {"embedding": {"bins": 4, "categories": [9], "category_units": 2}, "train.average": 0.5}


def tempered(params, x, y, key):
    logits = params["extra"] * ffn.logits(SPEC, params, x, key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y)


def on_eight_devices(folder):
    """Runs in a process of its own, since the number of devices is fixed when JAX starts."""
    jax.config.update("jax_num_cpu_devices", 8)
    compiling.optimise(False)
    results, used, stacks = {}, [], driver._stacks

    def arrange(*arguments):
        arranged = stacks(*arguments)
        used[:] = [[device.id for device in one.program.mesh.devices.flat] for one in arranged]
        return arranged

    def fit(name, count, changes, *data, **options):
        model = ffn.fit(ffn.override(SPEC, changes), *data, devices=count, **options)
        results[name, count] = jax.device_get(model.params), model.history, list(used)
        return model

    driver._stacks = arrange
    for count in (None, 1, 2, 8):
        model = fit("rows", count, {}, X, Y, sample_weight=WEIGHT)
        results["predict", count] = [
            ffn.predict_proba(model, rows, devices=count) for rows in (MANY, MANY[:3], MANY[:0])
        ]
    for count in (1, 8):
        fit("stream", count, {}, [(X, Y, WEIGHT)])
        fit("codes", count, CODES, np.c_[X, np.arange(len(X)) % 9], Y)
        fit("bfloat16", count, {"dtype": "bfloat16"}, X, Y)
        fit("objective", count, {}, X, Y, objective=tempered, params={"extra": 1.0})
    for count in (1, 2):
        fit("members", count, {"train.ensemble": {"folds": 3}}, X, Y)
    for count, steps in ((8, 8), (2, 20)):
        path = f"{folder}/checkpoint"
        fit("resumed", count, {"train.steps": steps}, X, Y, sample_weight=WEIGHT, checkpoint=path)
    with open(f"{folder}/results", "wb") as file:
        pickle.dump(results, file)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    output_of(__file__, folder)
    return pickle.loads((folder / "results").read_bytes())


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-5), actual, expected)


@pytest.mark.parametrize(
    ("name", "count"), [("rows", 2), ("rows", 8), ("stream", 8), ("codes", 8), ("objective", 8)]
)
def test_rows_split_over_devices_give_one_devices_steps(results, name, count):
    params, history, used = results[name, count]
    assert used == [list(range(count))]
    assert history["step"][-1] == 20 and history["loss"][-1] < 0.8 * history["loss"][0]
    assert_close((params, history), results[name, 1][:2])


def test_bfloat16_splits_over_devices_up_to_its_rounding(results):
    losses = [results["bfloat16", count][1]["loss"] for count in (1, 8)]
    np.testing.assert_allclose(*losses, rtol=0.01)


def test_members_spread_over_devices(results):
    assert results["members", 2][2] == [[0], [1], [0]]
    assert_close(results["members", 2][:2], results["members", 1][:2])


def test_a_run_resumes_on_another_number_of_devices(results):
    assert_close(results["resumed", 2][:2], results["rows", 1][:2])


@pytest.mark.parametrize("count", [2, 8])
def test_predictions_do_not_depend_on_the_devices(results, count):
    assert [part.shape for part in results["predict", count]] == [(40_003, 3), (3, 3), (0, 3)]
    assert_close(results["predict", count], results["predict", 1])


def test_cpu_devices_are_used_only_when_asked_for(results):
    assert results["rows", None][2] == [[0]]


@pytest.mark.parametrize(
    ("wanted", "members", "flops", "expected"),
    [
        (None, 1, 1e7, [1]),
        (None, 1, 2.5e9, [2]),
        (None, 1, 1e12, [4]),
        (None, 3, 1e7, [1, 1, 1]),
        (None, 9, 1e12, [1, 1, 1, 1]),
        (3, 1, 1e6, [3]),
        (1, 9, 1e12, [1]),
    ],
)
def test_accelerators_are_used_as_the_job_needs(wanted, members, flops, expected, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(platform="tpu")] * 4)
    monkeypatch.setattr(devices, "mesh_of", len)
    assert devices.meshes(wanted, members, flops) == expected


def test_a_small_job_runs_on_the_cpu_unasked(monkeypatch):
    def local_devices(backend="tpu"):
        return [SimpleNamespace(platform=backend)]

    monkeypatch.setattr(jax, "local_devices", local_devices)
    monkeypatch.setattr(devices, "mesh_of", lambda chosen: chosen[0].platform)
    assert devices.meshes(None, 1, 1e6) == ["cpu"]
    assert devices.meshes(1, 1, 1e6) == devices.meshes(None, 1, 1e8) == ["tpu"]
    assert devices.meshes(None, 10_000, 1e6) == ["tpu"]


@pytest.mark.parametrize("count", [0, -1, 1000])
def test_a_number_of_devices_that_is_not_there_is_refused(count):
    with pytest.raises(ffn.SpecError, match=f"{count} devices were asked for, but JAX sees"):
        ffn.fit(SPEC, X, Y, devices=count)


RICH = ffn.override(
    SPEC,
    {
        "inputs": 5,
        "output.units": 3,
        "hidden": [{"units": 7, "dropout": 0.2, "layer_norm": True}],
        "train.optimizer": "adamw",
        "train.schedule": "cosine",
        "train.clip_norm": 1,
        "train.monitor": "f1",
    },
)


class Reached(Exception):
    """Carries a jitted function and its arguments out of the library, before anything runs."""


def reach(function):
    def raising(*arguments):
        raise Reached(function, *arguments)

    return raising


def step_of(spec, _):
    optimizer = ffn.optimizer(spec)
    state = jax.eval_shape(lambda: ffn.init_state(spec, optimizer))
    return jax.jit(lambda *given: ffn.train_step(spec, optimizer, *given)), state, X, Y, WEIGHT


def loop_of(spec, monkeypatch):
    """The loop as `fit` calls it on an accelerator, with members stacked."""
    compiled = driver.compiled

    def unrun(program):
        code = compiled(program)
        return Compiled(code.start.eval_shape, reach(code.advance), is_new=False)

    monkeypatch.setattr(driver, "compiled", unrun)
    monkeypatch.setattr(driver, "KERNEL_FLOPS", 0)
    with pytest.raises(Reached) as reached:
        ffn.fit(ffn.override(spec, {"train.restarts": 8}), X, Y)
    return reached.value.args


def predictor_of(spec, monkeypatch):
    compiled = predictor._compiled
    monkeypatch.setattr(predictor, "_compiled", lambda *key: reach(compiled(*key)))
    shapes = jax.eval_shape(ffn.init, spec, jax.random.key(0))
    with pytest.raises(Reached) as reached:
        ffn.predict_proba(ffn.build(spec, jax.tree.map(lambda a: np.ones(a.shape), shapes)), X)
    return reached.value.args


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("part", [step_of, loop_of, predictor_of])
def test_lowering_for_accelerators(part, dtype, monkeypatch):
    function, *arguments = part(ffn.override(RICH, {"dtype": dtype}), monkeypatch)
    traced = function.trace(*arguments)
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(traced.out_info)} <= {
        "float32",
        "int32",
        "uint32",
        "bool",
    }
    for platform in ("tpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert not re.findall(r"f64|callback|outfeed|infeed|stablehlo\.send", text)
        products = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
        assert len(products) >= 2
        for product in products:
            types = set(re.findall(r"x(b?f\d+)>", product.rpartition("->")[0]))
            exact = types == {"f32"} and "precision = [HIGHEST, HIGHEST]" in product
            assert exact if dtype == "float32" else types == {"bf16"}, product


def test_unknown_options_and_lost_internals_cost_only_speed(monkeypatch):
    def forget():
        compiling.forget()
        kernels.blocking_cpu.cache_clear()

    expected = ffn.predict_proba(ffn.fit(SPEC, X, Y), MANY)
    known = dict(kernels.options("cpu", "once"))
    for options in kernels.OPTIONS["cpu"].values():
        monkeypatch.setitem(options, "xla_cpu_is_no_more", True)
    monkeypatch.delattr("jaxlib.xla_client.make_cpu_client")
    monkeypatch.setitem(sys.modules, "jax.experimental.xla_metadata", None)
    forget()
    try:
        assert_close(ffn.predict_proba(ffn.fit(SPEC, X, Y), MANY), expected)
        assert kernels.blocking_cpu() is None
        assert kernels.options("cpu", "once") == known
    finally:
        forget()


if __name__ == "__main__":
    on_eight_devices(sys.argv[1])
