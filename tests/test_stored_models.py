"""Files that format version 1 wrote, which every later release must read to the same answers.

Never write them again. For a new kind of file, add a recipe and run this module: it writes only
the files that are missing.
"""

import csv
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors

import jaxffn as ffn

pytestmark = pytest.mark.optimised

FOLDER = Path(__file__).parent / "models"
NUMBERS = {"a": "number", "b": "number"}
MIXED = NUMBERS | {"size": "number", "colour": "category", "day": "date", "open": "boolean"}
SMOOTH = [{"units": 3, "activation": "tanh"}]
TRAIN = {"epochs": 4, "batch_size": 8, "optimizer": {"name": "adam", "learning_rate": 0.05}}


def recipe(target, columns, train=None, data=None, **fields):
    data = {"target": target, "columns": columns, "other_columns": "ignore", **(data or {})}
    return {"data": data, "hidden": [3], "train": TRAIN | (train or {}), **fields}


RECIPES = {
    "binary": recipe("answer", NUMBERS, hidden=[{"units": 3, "layer_norm": True}]),
    "multiclass": recipe("kind", MIXED, data={"features": ["a*b", "log(size)"]}),
    "multilabel": recipe(["high", "wide"], NUMBERS, data={"scale": "robust", "soft_clip": 3}),
    "regression": recipe(["price", "cost"], MIXED, data={"components": 3}, hidden=SMOOTH),
    "ensemble": recipe(
        "price",
        NUMBERS | {"colour": "category"},
        train={"ensemble": {"folds": 2}},
        data={"scale": "rank"},
        embedding={"bins": 4, "units": 2},
    ),
    "snapshots": recipe("answer", NUMBERS, train={"snapshots": 3}),
    "hand-written": {
        "inputs": 2,
        "hidden": [{"units": 2, "weights": [[1, -1], [-1, 1]], "bias": [0, 0]}],
        "output": {"units": 1, "activation": "linear", "weights": [[1], [1]], "bias": [-0.5]},
    },
}
RUN = {"task": "classification", "hidden": [{"units": 3, "dropout": 0.1}], "train": TRAIN}
CHECKPOINT = FOLDER / "halfway.checkpoint"


def table(name):
    """The columns of a file. A model that is trained on them holds no path."""
    rows = list(csv.DictReader((FOLDER / name).read_text().splitlines()))
    return {column: [row[column] for row in rows] for column in rows[0]}


def plane(rows):
    return np.array([rows["a"], rows["b"]], np.float32).T


def resumed(checkpoint, callback=None):
    rows = table("rows.csv")
    return ffn.fit(RUN, plane(rows), rows["answer"], checkpoint=checkpoint, callback=callback)


# `tabular-classification` as release 0.1.0 shipped it, but for `hidden` and the run's length.
TUNED = {
    "name": "tabular-classification",
    "task": "classification",
    "data": {
        "scale": "rank",
        "min_category_count": 3,
        "target": "kind",
        "exclude": ["answer", "high", "wide", "price", "cost"],
    },
    "embedding": {"bins": 32, "units": 4},
    "hidden": [{"units": 8, "activation": "silu", "init": "lecun_normal"}] * 2,
    "output": {"init": "lecun_normal"},
    "loss": {"name": "cross_entropy", "label_smoothing": 0.01},
    "train": {
        "optimizer": {"name": "adam", "learning_rate": 0.015, "b2": 0.99},
        "schedule": {"name": "linear", "warmup": 0.05},
        "batch_size": 128,
        "epochs": 4,
        "min_steps": 6,
        "max_steps": 20000,
        "monitor": "brier",
        "ensemble": {
            "folds": 5,
            "variants": [
                {
                    "embedding.std": 0,
                    "embedding.learning_rate_factor": 0.1,
                    "embedding.scale": 0.1,
                    "embedding.scale_learning_rate_factor": 6,
                    "embedding.scale_l1": 3e-4,
                },
                {
                    "embedding.std": 0.1,
                    "embedding.learning_rate_factor": 0.3,
                    "embedding.scale": 3,
                    "embedding.scale_learning_rate_factor": 25,
                    "train.keep": "last",
                },
                {
                    "embedding.std": 0.4,
                    "embedding.learning_rate_factor": 2,
                    "embedding.scale": 1,
                    "embedding.scale_learning_rate_factor": 40,
                },
            ],
        },
    },
}


def tuned_run(**options):
    return ffn.fit(TUNED, table("rows.csv"), **options)


def grouped_run(**options):
    data = {"group": "owner", "features": ["a*b", "log(size)"], "components": 4}
    spec = recipe("kind", MIXED, {"class_weight": "balanced"}, data)
    owners = [f"owner {row % 13}" for row in range(40)]
    return ffn.fit(spec, table("rows.csv") | {"owner": owners}, **options)


def scattered(rows, factor):
    """Whole numbers below 1,000, by integer arithmetic that no library's version can change."""
    row = np.arange(rows, dtype=np.int64)
    return (row * row * factor + row * 7919) % 1_000_003 % 1000


def write_long_table(path, rows=120_000):
    """More rows than the sample that a stream's encoding is fitted on."""
    a, b, noise = (scattered(rows, factor) for factor in (31, 577, 4099))
    colour = scattered(rows, 89) % 4
    kind = np.digitize(a - b + 200 * colour + noise // 4, [250, 600])
    columns = {
        "a": (a - 500) / 250,
        "b": np.where(noise % 11 == 0, "", ((b - 500) / 250).astype(str)),
        "colour": np.array(["red", "green", "blue", ""])[colour],
        "trust": noise % 17 / 4,
        "kind": np.array(["ash", "elm", "oak"])[kind],
    }
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(zip(*(column.tolist() for column in columns.values()), strict=True))


def streamed_file_run(**options):
    data = {"target": "kind", "weight": "trust", "test": 0.1, "stream": True}
    train = TRAIN | {"epochs": 2, "batch_size": 4096, "validation": 0.1, "validate_every": 10}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "long.csv")
        write_long_table(path)
        return ffn.fit({"data": data, "hidden": SMOOTH, "train": train}, path, **options)


def streamed_batches_run(**options):
    x = (np.column_stack([scattered(900, 31), scattered(900, 577)]) - 500) / 250
    y = x[:, 0] * x[:, 1] + 0.5
    batches = ((x[start : start + 70], y[start : start + 70]) for start in range(0, 900, 70))
    return ffn.fit({"hidden": SMOOTH, "train": TRAIN | {"batch_size": 64}}, batches, **options)


# For each run, the (member, step) of the records at which it was stopped, one after another.
STOPS = {
    # Members 0 and 1 are finished, 2 is half way, 3 and 4 have begun, and ten have not.
    tuned_run: [
        *((0, step) for step in range(1, 7)),
        *((1, step) for step in range(1, 7)),
        *[(2, 1), (2, 2), (4, 1)],
    ],
    grouped_run: [(0, 8)],
    streamed_file_run: [(0, 30)],  # within the second epoch
    streamed_batches_run: [(0, 24)],
}


def name_of(run):
    return run.__name__.removesuffix("_run").replace("_", "-")


def place_of(record):
    return record.get("member", 0), record["step"]


def answers(model):
    rows = table("new-rows.csv")
    rows = rows if model.spec.data else plane(rows)
    found = {"predictions": ffn.predict(model, rows).tolist()}
    if model.classes:
        found["probabilities"] = ffn.predict_proba(model, rows).tolist()
    found |= {"loss": model.history["loss"]} if model.history else {}
    return found


def run_answers(model):
    """The answers, and what shows which rows were held out and how the members were weighed."""
    found = answers(model) | {"validation_loss": model.history["validation_loss"]}
    if not model.members:  # An ensemble's is of other blends than its own.
        kinds = model.scores.keys() & {"validation", "test"}
        found |= {f"{kind} score": [model.scores[kind]["loss"]] for kind in kinds}
    if model.members:
        found["member_weights"] = list(model.member_weights)
    return found


def check(found, name):
    stored = json.loads((FOLDER / f"{name}.json").read_text())
    stored = {key: stored[key] for key in stored if key in found or not key.endswith(" score")}
    assert found.keys() == stored.keys()
    for key, values in stored.items():
        if np.array(values).dtype.kind == "f":
            np.testing.assert_allclose(found[key], values, rtol=1e-4, atol=1e-5)
        else:
            assert found[key] == values


@pytest.mark.parametrize("name", RECIPES)
def test_a_stored_model_gives_its_stored_answers(name):
    path = FOLDER / f"{name}.safetensors"
    with safetensors.safe_open(path, "np") as file:
        assert json.loads(file.metadata()["jaxffn"])["format_version"] == 1
    check(answers(ffn.load(path)), name)


def test_the_hand_written_model_follows_its_formula():
    model = ffn.load(FOLDER / "hand-written.safetensors")
    assert ffn.predict(model, [[3, 1], [1, 4]]).ravel().tolist() == [1.5, 2.5]  # |a - b| - 0.5


def test_stored_snapshots_and_members_come_back():
    model = ffn.load(FOLDER / "snapshots.safetensors")
    assert model.snapshots.params["layers"][0]["weights"].shape == (3, 2, 3)
    assert model.snapshots.steps[-1] == model.history["step"][-1]
    assert ffn.load(FOLDER / "ensemble.safetensors").members == 2


def test_a_stored_checkpoint_resumes_to_the_unbroken_run(tmp_path):
    records = []
    model = resumed(shutil.copy(CHECKPOINT, tmp_path), records.append)
    assert [record["epoch"] for record in records] == [3, 4]
    check(answers(model), "unbroken")


@pytest.mark.parametrize(
    ("run", "steps_left"),
    [
        (tuned_run, [[], [], [4, 5, 6], *[[2, 3, 4, 5, 6]] * 2, *[[1, 2, 3, 4, 5, 6]] * 10]),
        (grouped_run, [[12, 16]]),
        (streamed_file_run, [[40, 46]]),
        (streamed_batches_run, [[36, 48]]),
    ],
    ids=["tuned", "grouped", "streamed-file", "streamed-batches"],
)
def test_each_kind_of_stored_run_resumes_to_the_unbroken_run(run, steps_left, tmp_path):
    records = []
    checkpoint = shutil.copy(FOLDER / f"{name_of(run)}.checkpoint", tmp_path)
    model = run(checkpoint=checkpoint, callback=records.append)
    expected = [(member, step) for member, steps in enumerate(steps_left) for step in steps]
    assert sorted(map(place_of, records)) == expected
    check(run_answers(model), f"{name_of(run)}-unbroken")


def test_a_run_of_the_earlier_recipe_resumes_under_todays(tmp_path):
    checkpoint = shutil.copy(FOLDER / "tuned.checkpoint", tmp_path)
    changes = {f"data.{key}": TUNED["data"][key] for key in ("target", "exclude")}
    today = ffn.override(ffn.load_spec("tabular-classification"), changes)
    check(run_answers(ffn.fit(today, table("rows.csv"), checkpoint=checkpoint)), "tuned-unbroken")


def write_missing():
    def write_answers(found, name):
        (FOLDER / f"{name}.json").write_text(json.dumps(found) + "\n")

    for name, spec in RECIPES.items():
        if not (path := FOLDER / f"{name}.safetensors").exists():
            model = ffn.fit(spec, table("rows.csv")) if "data" in spec else ffn.build(spec)
            ffn.save(model, path)
            write_answers(answers(model), name)
    if not CHECKPOINT.exists():
        resumed(CHECKPOINT, lambda record: record["epoch"] == 2)
        write_answers(answers(resumed(None)), "unbroken")
    for run, stops in STOPS.items():
        if not (path := FOLDER / f"{name_of(run)}.checkpoint").exists():
            for stop in stops:
                run(checkpoint=path, callback=lambda record, stop=stop: place_of(record) == stop)
            write_answers(run_answers(run()), f"{name_of(run)}-unbroken")


if __name__ == "__main__":
    write_missing()
