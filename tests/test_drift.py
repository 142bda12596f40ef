"""Prediction names what has changed since training, and keeps quiet if nothing has."""

from datetime import date

import numpy as np
import pytest
from fitted import fitted

import jaxffn as ffn
from jaxffn.cli.main import main


def rows(count, seed=0, start="2020-01-01"):
    random = np.random.default_rng(seed)
    return {
        "rate": random.uniform(5, 25, count),
        "debt": np.where(random.random(count) < 0.3, 0, random.lognormal(6, 1, count)),
        "age": np.where(random.random(count) < 0.1, np.nan, random.integers(20, 70, count)),
        "plan": random.choice(["Basic", "Premium", "Trial"], count),
        "flag": 1.0 * (random.random(count) < 0.2),
        "zip": 10_000 + 97 * random.integers(50, size=count),
        "day": np.datetime64(start) + random.integers(400, size=count).astype("m8[D]"),
    }


@pytest.fixture(scope="module", params=["standard", "rank"])
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("drift") / "model"
    spec = {"data": {"scale": request.param}, "embedding": {"category_units": 2}}
    ffn.save(fitted(spec, rows(1000), np.arange(1000) / 3), path)
    return ffn.load(path)


@pytest.mark.parametrize("count", [1, 7, 300, 20_000])
def test_rows_like_the_old_ones_pass_in_silence(model, count, caplog):
    for seed in range(1, 2 + 60 // count):
        ffn.predict(model, rows(count, seed, start="2024-01-01"))
    assert not caplog.text


@pytest.mark.parametrize(
    ("count", "column", "change", "notice"),
    [
        (1, "rate", lambda v: 0 * v + 0.15, "'rate' is 0.15, where training had 5.0"),
        (5000, "rate", lambda v: np.append(v[1:], 1e6), "to 1e+06, where training had 5.0"),
        (200, "debt", lambda v: v / 1000, "'debt' is below"),
        (200, "age", lambda v: v * np.nan, "'age' is missing in 100% of the rows, against 1"),
        (
            200,
            "plan",
            lambda v: ["Trial"] * 200,
            "'plan' is 'Trial' in 100% of the rows, against 3",
        ),
        (1000, "debt", lambda v: np.where(np.arange(1000) % 5, v, -9), "'debt' is below 0 in 2"),
        (1000, "flag", lambda v: 0 * v, "'flag' is above 0 in 0% of the rows, against 2"),
        (1000, "plan", lambda v: ["Basic", "Trial"] * 500, "'plan' is 'Premium' in 0%"),
        (1000, "zip", lambda v: v + 1, "'zip' is a new or rare number in 100%"),
        (1, "plan", lambda v: ["Premum"], "'plan' ('Premum': did you mean 'Premium'?)"),
    ],
)
def test_a_change_is_named(model, count, column, change, notice, caplog):
    new = rows(count, 1)
    ffn.predict(model, new | {column: change(new[column])})
    assert notice in caplog.text
    assert not any(repr(other) in caplog.text for other in new if other != column)


def test_strict_lets_pass_as_many_new_categories_as_training_foretold(tmp_path):
    def write(name, first):
        lines = (
            f"{i % 7},{f'c{i}' if i % 5 == 0 else 'none'},{i / 3}"
            for i in range(first, first + 200)
        )
        (tmp_path / name).write_text("\n".join(["a,cabin,y", *lines]))
        return str(tmp_path / name)

    ffn.save(fitted({"data": {"target": "y"}}, write("old.csv", 0)), tmp_path / "model")
    assert main(["predict", str(tmp_path / "model"), write("new.csv", 500), "--strict"]) == 0


@pytest.mark.parametrize("recipe", [{}, {"embedding": {"category_units": 2}}])
def test_one_row_as_a_mapping_is_read_as_a_list_of_one_is(recipe, caplog):
    random = np.random.default_rng(0)
    choices = {
        "amount": [0.5, 2, 7.25, None, float("nan")],
        "count": list(range(40)),
        "flag": [True, False],
        "day": ["2020-02-29", "2021-07-04", "2022-12-31", None],
        "town": ["a", "b", "3.10", "3.1", "7", "NA", None],
        "code": [f"c{i}" for i in range(30)],
    }
    odd = ["NA", " a", "2", "1,5", "", 7, 3.1, -99, True, None, 1e9, 10**40, np.float32(1), "new"]
    odd += [date(2021, 1, 2), "20210102", "2021-02-30", "1950-01-01"]

    def draw(more):
        cells = {name: own + more * (random.random() < 0.2) for name, own in choices.items()}
        return {name: own[random.integers(len(own))] for name, own in cells.items()}

    def outcome(rows):
        caplog.clear()
        try:
            return ffn.encode(model, rows).tolist(), caplog.text
        except ffn.DataError as error:
            return str(error)

    rows = [draw([]) | {"y": random.normal()} for _ in range(400)]
    data = {"target": "y", "scale": "rank", "trends": True}
    model = ffn.fit({"data": data, "train": {"steps": 1}, **recipe}, rows)
    for row in (draw(odd) for _ in range(400)):
        assert outcome(row) == outcome([row]), row
