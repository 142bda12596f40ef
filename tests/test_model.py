"""A Model is a pytree and a pure function of rows in the user's own units."""

import csv
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from fitted import STORED, answers, fitted, random_params
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_close

import jaxffn as ffn

each_stored = pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
call = jax.jit(lambda model, x: model(x))


def stored_rows(model):
    lines = (STORED[0].parent / "new-rows.csv").read_text().splitlines()
    rows = list(csv.DictReader(lines))
    return rows if model.spec.data else np.array([[row["a"], row["b"]] for row in rows], float)


def table(rows=120, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "area": random.uniform(30, 200, rows),
            "rooms": np.where(random.random(rows) < 0.2, np.nan, random.integers(1, 6, rows)),
            "town": random.choice(np.array(["Oslo", "Rome", None]), rows),
            "sold": np.datetime64("2022-01-01") + random.integers(0, 900, rows).astype("m8[D]"),
        }
    )
    return frame.assign(price=3000 * frame.area + 50_000 * (frame.town == "Oslo") + 0.5)


HOUSES = {"data": {"target": "price"}, "hidden": [{"units": 6, "activation": "tanh"}]}


@each_stored
def test_a_call_under_jit_gives_what_predict_gives(path):
    model = ffn.load(path)
    rows = stored_rows(model)
    assert_allclose(call(model, ffn.arrays(model, rows)), answers(model, rows), 1e-5, 1e-6)


@each_stored
def test_its_gradient_matches_finite_differences_in_the_users_units(path):
    model = ffn.load(path)
    x = ffn.arrays(model, stored_rows(model))
    numbers = {name: x[name] for name in x if x[name].dtype.kind == "f"}

    def last_output(model, numbers):
        return model(x | numbers).reshape(len(x[next(iter(x))]), -1)[:, -1]

    slopes = jax.jit(jax.grad(lambda *given: last_output(*given).sum(), 1))(model, numbers)
    with jax.enable_x64():
        exact = jax.tree.map(lambda leaf: np.asarray(leaf, float), (model, numbers))
        for name, values in exact[1].items():
            up, down = (
                jax.jit(last_output)(exact[0], exact[1] | {name: values + h}) for h in (1e-6, -1e-6)
            )
            assert_allclose(slopes[name], (up - down) / 2e-6, 2e-3, 1e-4)


@pytest.mark.parametrize("scale", ["none", "standard", "robust", "rank"])
@pytest.mark.parametrize(
    "more", [{}, {"features": ["log(area - 60)/rooms"], "soft_clip": 2}, {"components": 4}], ids=str
)
def test_every_kind_of_encoding(scale, more):
    data = {"target": "price", "scale": scale, **more}
    data |= {"exclude": ["sold"]} if scale == "none" else {}  # unscaled, float32 blurs its days
    model = fitted(HOUSES | {"data": data}, table(), member_weights=(0.25, 0.75))
    rows = table(30, seed=1).assign(town=["Oslo", "Lima", None] * 10)
    assert_allclose(call(model, ffn.arrays(model, rows)), ffn.predict(model, rows), 1e-4)


def test_arrays_hold_numbers_days_and_codes():
    model = fitted(HOUSES, table())
    rows = {
        "sold": ["1970-01-03", None],
        "area": [50, 60],
        "rooms": [2, None],
        "town": ["Rome", "Lima"],
    }
    x = ffn.arrays(model, rows)
    assert list(x) == ["area", "rooms", "town", "sold"]
    jax.tree.map(
        assert_array_equal,
        list(x.values()),
        [*map(np.array, ([50, 60], [2, np.nan], [1, -1], [2, np.nan]))],
    )


def test_arrays_warn_where_float32_loses_differences(caplog):
    rows = {"serial": 1e9 + np.arange(20.0), "plain": np.arange(20) % 7 / 3}
    ffn.arrays(fitted({"data": {"columns": {"serial": "number"}}}, rows, np.arange(20) / 7), rows)
    assert ["'serial'" in message for message in caplog.messages] == [True]


def test_an_array_of_any_shape_or_columns_that_broadcast():
    x = np.random.default_rng(0).normal(5, 3, (24, 2))
    model = fitted({"data": {}, "hidden": [3]}, x, x.sum(1))
    wanted = ffn.predict(model, x)
    assert_allclose(model(x.reshape(4, 6, 2)), wanted.reshape(4, 6), 1e-5)
    assert_allclose(jax.vmap(model)(x), wanted, 1e-5)
    assert_allclose(model({"x1": x[:, :1], "x2": x[None, :, 1]}).diagonal(), wanted, 1e-5)
    with pytest.raises(ffn.DataError, match=r"\(\.\.\., 2\) for x1, x2"):
        model(np.ones(3))
    with pytest.raises(ffn.DataError, match="no column 'x2'"):
        model({"x1": 1})
    with pytest.raises(ffn.DataError, match=r"'town' holds categories.*ffn\.arrays"):
        fitted(HOUSES, table())(np.ones(4))


def test_the_leaves_are_the_params_and_the_past_is_no_part_of_equality(compilations):
    model, again = ffn.load(STORED[0]), ffn.load(STORED[0])
    jax.tree.map(assert_array_equal, jax.tree.leaves(model), jax.tree.leaves(model.params))
    forgetful = replace(again, history={}, scores={"test": {"loss": 1.0}})
    assert jax.tree.structure(model) == jax.tree.structure(forgetful)
    assert jax.device_get(model).history == model.history != {}
    assert jax.tree.map(jnp.zeros_like, forgetful).scores == {}
    same = jax.jit(lambda model: model)
    same(model)
    compilations.clear()
    assert same(forgetful).history == {}
    assert not compilations


def test_optax_trains_a_model_directly(tmp_path):
    rows = table()
    model, adam = fitted(HOUSES, rows), optax.adam(0.03)
    x, y = ffn.arrays(model, rows), rows.price.to_numpy()

    def step(_, carry):
        model, state = carry
        grads = jax.grad(lambda model: jnp.mean(((model(x) - y) / y.std()) ** 2))(model)
        updates, state = adam.update(grads, state, model)
        return optax.apply_updates(model, updates), state

    trained, _ = jax.lax.fori_loop(0, 400, step, (model, adam.init(model)))
    ffn.save(trained, tmp_path / "m")
    assert (
        ffn.evaluate(model, rows)["r2"]
        < 0.5
        < 0.98
        < ffn.evaluate(ffn.load(tmp_path / "m"), rows)["r2"]
    )


@pytest.mark.parametrize("convert", [jnp.asarray, np.array])
def test_an_edit_of_the_params_reaches_every_answer(convert):
    model = jax.tree.map(convert, ffn.build({"output": {"weights": [[1]], "bias": [0]}}))
    assert ffn.predict(model, [[1]]) == 1
    if convert is np.array:
        model.params["layers"][0]["bias"][:] = 5
    else:
        model.params["layers"][0]["bias"] = jnp.array([5.0])
    assert ffn.predict(model, [[1]]) == model(np.ones(1)) == 6


QUICK = HOUSES | {"train": {"epochs": 3}}


def test_start_keeps_the_encoding_and_the_classes(tmp_path):
    rows = table().dropna()
    model = ffn.fit(QUICK | {"data": {"target": "town"}}, rows)
    ffn.save(model, tmp_path / "m")
    later = rows[(rows.town == "Rome") & (rows.area > 100)]
    still = ffn.override(model.spec, {"train.optimizer.learning_rate": 0})
    for spec, start in [
        (still, model),
        ({"hidden": HOUSES["hidden"], "train": still.train}, tmp_path / "m"),
    ]:
        again = ffn.fit(spec, later, start=start)
        assert again.classes == ("Oslo", "Rome")
        assert_array_equal(ffn.predict_proba(again, rows), ffn.predict_proba(model, rows))
    with pytest.raises(ffn.SpecError, match=r"start=model.*build\(spec, params, rows=table\)"):
        ffn.fit(still, rows, params=model.params)
    with pytest.raises(ffn.SpecError, match="the spec expects"):
        ffn.fit(ffn.override(still, {"hidden.0.units": 9}), rows, start=model)


def test_each_member_of_an_ensemble_goes_on_from_its_own_params():
    model = ffn.fit(HOUSES | {"train": {"epochs": 3, "ensemble": {"folds": 3}}}, table())
    still = ffn.override(model.spec, {"train.optimizer.learning_rate": 0})
    assert_close(ffn.fit(still, table(seed=1), start=model).params, model.params, 0)
    with pytest.raises(ffn.SpecError, match=r"ffn\.member"):
        ffn.fit(QUICK, table(), start=model)


def test_a_checkpoints_weights_open_for_start(tmp_path):
    last = ffn.override(ffn.load_spec(QUICK), {"train.keep": "last"})
    model = ffn.fit(last, table(), checkpoint=tmp_path / "run")
    still = ffn.override(last, {"train.optimizer.learning_rate": 0})
    assert_close(ffn.fit(still, table(seed=1), start=tmp_path / "run").params, model.params, 0)


def test_build_fits_the_encoding_as_fit_does():
    model = ffn.fit(QUICK, table())
    built = ffn.build(QUICK, model.params, rows=table())
    assert built.spec == model.spec
    assert_array_equal(ffn.predict(built, table(seed=1)), ffn.predict(model, table(seed=1)))


def test_build_takes_stacked_params_and_rows_without_targets():
    x = np.random.default_rng(0).normal(5, 3, (24, 2))
    spec = ffn.load_spec({"data": {}, "inputs": 2, "hidden": [3], "output": {"units": 1}})
    params = random_params(spec, 4)
    each = jax.vmap(ffn.apply, (None, 0, None))(spec, params, (x - x.mean(0)) / x.std(0))
    assert_allclose(ffn.predict(ffn.build(spec, params, rows=x), x), each.mean(0)[:, 0], 1e-4, 1e-6)


def test_start_keeps_what_cells_mean_and_refuses_other_columns():
    rows = table().fillna({"rooms": -1})
    model = ffn.fit(QUICK | {"data": {"target": "price", "missing": [-1]}}, rows)
    again = ffn.fit(QUICK, rows, start=model)
    assert_array_equal(ffn.encode(again, rows), ffn.encode(model, table()))
    for data, message in [({"target": "area"}, "predicts price"), ({"exclude": "area"}, "reads")]:
        with pytest.raises(ffn.SpecError, match=message):
            ffn.fit(QUICK | {"data": data}, rows, start=model)


def test_a_table_is_not_taken_for_arrays():
    rows = pd.DataFrame({"a": np.arange(9) / 8, "size": [10, 20, 30] * 3, "y": np.arange(9) / 4})
    model = fitted({"data": {"target": "y", "columns": {"size": "category"}}}, rows)
    for x in (rows, rows.iloc[0], "t.csv", None, dict(rows)):
        with pytest.raises(ffn.DataError, match=r"ffn\.arrays"):
            model(x)


def test_build_takes_traced_params():
    model, rows = ffn.fit(QUICK, table()), table(seed=1)
    built = jax.jit(lambda params, x: ffn.build(QUICK, params, rows=table())(x))
    assert_allclose(built(model.params, ffn.arrays(model, rows)), ffn.predict(model, rows), 1e-5)
