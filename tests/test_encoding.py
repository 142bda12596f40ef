"""From the user's columns to the numbers that the network sees."""

import pickle
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from fitted import fitted, random_params, rewrite

import jaxffn as ffn


def labels(x):
    count = len(next(iter(x.values())) if isinstance(x, dict) else x)
    return np.arange(count) % 2


def fit(x, **data):
    return fitted({"data": data}, x, labels(x))


def fit_on_first(count, table, **data):
    """A model that validates on all the rows after the first `count`."""
    table = pa.table(table)
    table = table.append_column("order", [np.arange(len(table))])
    data |= {"time": "order", "backtest": False, "exclude": "order"}
    return fitted({"data": data}, table, labels(table), validation=1 - count / len(table))


def columns_used(x, **data):
    return list(ffn.resolve({"data": data, "train": {"validation": 0}}, x, labels(x)).data.columns)


def mixed(rows=60):
    rng = np.random.default_rng(0)
    return {
        "colour": rng.choice(np.array(["red", "blue", None]), rows).tolist(),
        "size": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(5, 2, rows)),
        "income": rng.uniform(1, 9, rows),
        "member": rng.random(rows) < 0.5,
        "day": [datetime(2020, 1, 1) + timedelta(days) for days in range(rows)],
    }


def test_a_chunked_table_matches_pandas():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.normal(1e9, 3, (9001, 19))).add_prefix("n")
    frame.loc[rng.random(9001) < 0.1, "n17"] = np.nan
    frame["flag"], frame["kind"] = rng.random(9001) < 0.3, rng.choice(list("cab"), 9001)
    table = pa.table(frame)
    table = pa.concat_tables([table[:13], table[13:13], table[13:8500], table[8500:]])
    numbers = frame.drop(columns="kind").astype(float)
    scaled = (numbers - numbers[:7000].mean()) / numbers[:7000].std(ddof=0)
    expected = np.c_[scaled.fillna(0), frame.n17.isna(), pd.get_dummies(frame.kind)]
    model = fit_on_first(7000, table)
    np.testing.assert_allclose(ffn.encode(model, table), expected.astype(float), atol=1e-5)
    assert ffn.resolve({"data": {}, "embedding": {}}, table, labels(table)).embedding.numbers == 20
    assert model.encoding.names[19:] == ("flag", "n17 is missing", "kind=a", "kind=b", "kind=c")


@pytest.mark.parametrize(
    ("values", "data", "expected"),
    [
        ([0, 2], {}, 99),
        ([0, 2], {"scale": "none"}, 100),
        ([0, 2], {"soft_clip": 3}, 99 / np.sqrt(1 + 33**2)),
        ([0, 1, 2, 11], {"scale": "robust"}, 98.5 / 3.5),
        ([0, 0, 0, 0, 8], {"scale": "robust"}, 25),
        ([0.1] * 7, {}, 99.9),
    ],
)
def test_scaling_never_sees_held_out_rows(values, data, expected):
    model = fit_on_first(len(values), {"x": [*values, 100]}, columns={"x": "number"}, **data)
    assert ffn.encode(model, [100]).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    "values", [np.array([0, 2]) + 2**62 + 1, np.array([1e15, 1e15 + 2]), np.array([1e200, 3e200])]
)
def test_large_values_keep_their_differences(values):
    for rows in (values, {"a": values}):
        np.testing.assert_allclose(ffn.encode(fit(rows), rows), [[-1], [1]])


def test_columns_are_matched_by_name_and_arrays_by_place():
    for spec in ({}, {"data": {"scale": "none"}}):
        model = fitted(spec, {"x2": [1, 2], "x1": [3, 5]}, [0, 1])
        assert ffn.encode(model, {"x1": [7], "c": ["u"], "x2": [9]}).tolist() == [[9, 7]]
        assert ffn.encode(model, [9, 7]).tolist() == [[9, 7]]
        with pytest.raises(ffn.DataError, match="x1"):
            ffn.encode(model, {"x2": [1], "c": [2]})
        with pytest.raises(ffn.DataError, match=r"takes 2 value.*have 3"):
            ffn.encode(model, [1, 2, 3])


def test_unseen_and_newly_missing_values_are_counted_in_one_notice(caplog):
    model = fit({"a": [0, 2], "c": ["u", "v"]})
    rows = {"a": [None, 2, 0], "c": ["w", None, "w"]}
    assert ffn.encode(model, rows).tolist() == [[0, 0, 0], [1, 0, 0], [-1, 0, 0]]
    (notice,) = caplog.messages
    for count in ("2 unseen value(s) of 'c'", "1 newly missing value(s) of 'c'", "(s) of 'a'"):
        assert count in notice


def test_categories_agree_between_files_and_frames(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("n,b\n1,true\n2.0,FALSE\n0.1,true\n01,true\n")
    frame = {"n": np.array([1, 2, 0.1], np.float32), "b": [True, False, True]}
    model = fit(frame, columns={"n": "category", "b": "category"})
    expected = [[0, 1, 0, 0, 1], [0, 0, 1, 1, 0], [1, 0, 0, 0, 1], [0, 0, 0, 0, 1]]
    assert ffn.encode(model, path).tolist() == expected
    assert ffn.encode(model, frame).tolist() == expected[:3]


def test_the_one_hot_is_bounded(tmp_path, caplog):
    rows = {"c": [*"aaabbc", None]}
    assert fit(rows, min_category_count=2).encoding.names == ("c=a", "c=b", "c is missing")
    assert ffn.encode(fit(rows, max_categories=2), rows).T.tolist() == [
        [1, 1, 1, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 1],
    ]
    model = fit({"c": [f"k{i % 10_000}" for i in range(20_000)]})
    assert model.spec.inputs == 100
    ffn.save(model, path := tmp_path / "model.safetensors")
    assert path.stat().st_size < 6000
    assert "10,000 categories" in caplog.text


@pytest.mark.parametrize(
    ("step", "count", "cycles"),
    [(1 / 24, 48, ["day"]), (1, 30, ["week"]), (1, 365, ["year", "week"]), (30, 30, ["year"])],
)
def test_dates_get_the_cycles_that_vary(step, count, cycles):
    days = 18262 + step * np.arange(count)
    rows = {"d": [datetime(1970, 1, 1) + timedelta(day) for day in days.tolist()]}
    angles = [2 * np.pi * days / {"day": 1, "week": 7, "year": 365.2425}[c] for c in cycles]
    waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
    expected = np.array([(days - days.mean()) / days.std(), *waves]).T
    np.testing.assert_allclose(ffn.encode(fit(rows), rows), expected, atol=1e-6)


def test_features_can_replace_their_columns(caplog):
    data = {"features": ["a*b", "log(a)"], "exclude": ["a"], "scale": "none"}
    model = fit({"a": [1, 2], "b": [3, 4]}, **data)
    assert model.encoding.names == ("b", "a*b", "log(a)")
    expected = np.float32([[2, 2 * np.e, 1], [5, 0, 0]])
    np.testing.assert_array_equal(ffn.encode(model, [[np.e, 2], [0, 5]]), expected)
    assert "1 undefined value(s) of 'log(a)'" in caplog.text


def test_an_array_keeps_its_width_when_a_column_is_excluded():
    model = fit(np.eye(3), exclude="x1", scale="none")
    assert ffn.encode(model, [1, 2, 3]).tolist() == [[2, 3]]
    assert ffn.encode(model, {"a": [1], "b": [2], "c": [3]}).tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"features": ["colour^2"]}, "needs numbers"),
        ({"features": ["log(incom)"]}, "income"),
        ({"features": ["log(-income)"]}, "no value in any training row"),
        ({"exclude": ["incom"]}, "income"),
        ({"other_columns": "ignore"}, "input"),
        ({"components": 50}, "data.components"),
    ],
)
def test_settings_that_do_not_fit_the_rows(data, message):
    with pytest.raises((ffn.DataError, ffn.SpecError), match=message):
        fit(mixed(), **data)


def test_a_feature_may_not_read_the_target():
    spec = {"data": {"target": "member", "features": ["member*income"]}}
    with pytest.raises(ffn.SpecError, match="may not use 'member'"):
        ffn.resolve(spec, mixed())


@pytest.mark.parametrize("shape", [(9000, 5), (6, 40)])
def test_components_match_scikit_learn(shape):
    from sklearn.decomposition import PCA

    x = np.random.default_rng(0).normal(size=shape) * np.arange(1, shape[1] + 1) + 1e6
    expected = PCA(2, svd_solver="full").fit(x[:-1]).transform(x)
    table = pd.DataFrame(x).add_prefix("n")
    model = fit_on_first(len(x) - 1, table, components=2, scale="none")
    np.testing.assert_allclose(ffn.encode(model, x), expected, atol=1e-6)


def test_useless_columns_are_left_out_and_real_ones_are_not(caplog):
    count = np.arange(60)
    shuffled = np.random.default_rng(0).permutation(60)
    useless = {
        "instant": count + 1,
        "CustomerID": shuffled * 7 + 1000,
        "code": [f"A{i}" for i in count],
        "note": [f"left at door {i}" for i in count],
        "same": count * 0,
    }
    real = {"year": count + 1950, "price": shuffled * 13, "grid": shuffled, "shop_id": count % 5}
    assert columns_used(useless | real) == list(real)
    assert all(repr(name) in caplog.text for name in useless)
    assert "same" in columns_used(useless | real, columns={"same": "number"})
    assert columns_used({"position": count, "same": count * 0}) == ["position"]
    assert columns_used({"t": count, "b": shuffled}) == ["t", "b"]
    assert columns_used(np.c_[count, count * 0]) == ["x1", "x2"]


def test_the_identity_passes_arrays_through():
    model = ffn.build({"task": "regression", "output": {"weights": [[1], [1]]}})
    x = np.ones((3, 2), np.float32)
    assert np.shares_memory(ffn.encode(model, x), x)
    assert ffn.encode(model, {"b": [1], "a": [True]}).tolist() == [[1, 1]]
    assert ffn.encode(model, {"X2": [1], "x1": [2], "y": [0]}).tolist() == [[2, 1]]
    for rows in ({"a": [1], "b": [2], "c": [3]}, {"x2": [1], "b": [2]}):
        with pytest.raises(ffn.DataError, match="no column 'x1'"):
            ffn.encode(model, rows)
    for value, word in ((np.nan, "missing"), (-np.inf, "infinite"), (1e39, "too large")):
        for count in (2, 9000):
            rows = np.r_[np.zeros((count - 1, 2)), [[0, value]]]
            with pytest.raises(
                ffn.DataError, match=f"Row {count}, column 'x2': the value is {word}"
            ):
                ffn.encode(model, rows)


@pytest.mark.parametrize(
    "data",
    [
        {},
        {"features": ["log(income)"], "exclude": ["income", "day"], "scale": "robust"},
        {"components": 3, "soft_clip": 3},
    ],
)
def test_an_encoding_survives_storage_and_a_refit_with_its_spec(data, tmp_path):
    rows = mixed()
    model = fit(rows, **data)
    expected = ffn.encode(model, rows)
    ffn.save(model, path := tmp_path / "model.safetensors")
    grown = {"new": np.arange(60) % 3} | dict(reversed(rows.items()))
    refitted = fitted(model.spec, grown, labels(grown))
    for same in (ffn.load(path), pickle.loads(pickle.dumps(model)), refitted):
        assert same.encoding.names == model.encoding.names
        np.testing.assert_array_equal(ffn.encode(same, rows), expected)
    assert ffn.encode(model, pa.table(rows)[:0]).shape == (0, model.spec.inputs)


STORED = {
    "columns": [["a", "number"], ["c", "category"]],
    "numbers": [["a", "value", True], ["a^2", "feature", False]],
    "one_hots": [["c", ["u", None], False]],
    "soft_clip": None,
    "components": None,
    "identity": False,
    "array_width": None,
    "task": "classification",
    "target_names": ["y"],
    "classes": ["no", "yes"],
    "flat": True,
}
ARRAYS = {"origin": np.zeros(2), "center": np.array([1.0, 0]), "scale": np.array([2.0, 1])}


def load_stored(path, changes):
    """A model whose file holds the encoding above, with some changes."""

    def store(description, arrays):
        description["encoding"] = {key: changes.get(key, value) for key, value in STORED.items()}
        arrays |= {f"encoding/{key}": changes.get(key, value) for key, value in ARRAYS.items()}

    spec = ffn.load_spec({"inputs": 5, "task": "classification", "output": {"units": 1}})
    ffn.save(ffn.build(spec, random_params(spec)), path)
    rewrite(path, store)
    return ffn.load(path)


def test_the_stored_form_keeps_its_meaning(tmp_path):
    model = load_stored(tmp_path / "model.safetensors", {})
    rows = {"a": [3, None], "c": ["u", None]}
    expected = [[1, 9, 0, 1, 0], [0, 0, 1, 0, 1]]
    assert ffn.encode(model, rows).tolist() == expected


@pytest.mark.parametrize(
    "damage",
    [
        {"columns": []},
        {"numbers": [["a", "value", True], ["a^", "feature", False]]},
        {"one_hots": [["c", ["u", "u"], False]]},
        {"components": 2},
        {"identity": True},
        {"classes": ["no"]},
        {"task": "regression"},
        {"scale": np.zeros(2)},
        {"center": np.zeros(3)},
    ],
)
def test_damage_is_found(damage, tmp_path):
    with pytest.raises(ffn.ModelFileError, match="damaged"):
        load_stored(tmp_path / "model.safetensors", damage)


def test_chunks_with_their_own_dictionaries_agree():
    parts = [pa.array(part).dictionary_encode() for part in (["v", None, "u"], ["w", "v"])]
    table = pa.table({"c": pa.chunked_array(parts)})
    model = fit(table, columns={"c": "category"})
    assert model.encoding.names == ("c=u", "c=v", "c=w", "c is missing")
    np.testing.assert_array_equal(ffn.encode(model, table), np.eye(4)[[1, 3, 0, 2, 1]])


def test_an_excluded_column_may_hold_anything(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("a,b,y\n" + "".join(f"{i % 7},{i or 'oops'},{i % 2}\n" for i in range(50)))
    spec = {"data": {"target": "y", "exclude": "b"}}
    assert dict(ffn.resolve(spec, path).data.columns) == {"a": "number"}
