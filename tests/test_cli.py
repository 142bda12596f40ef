"""The command line, run in process."""

import csv
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from processes import ROOT

import jaxffn as ffn
from jaxffn.cli.main import main

SPEC = """
name: fruit
data: {source: rows.csv, target: kind, exclude: id}
train: {optimizer: {learning_rate: 0.1}, epochs: 20}
"""
INPUTS = {"rows.csv", "spec.yaml"}


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds a table and its spec."""
    monkeypatch.chdir(tmp_path)
    sizes = np.random.default_rng(0).uniform(1, 2, 60)
    lines = [
        f"{i:03},{size + 3 * (i % 2):.3f},{('red', 'green', '')[i % 3]},{('plum', 'melon')[i % 2]}"
        for i, size in enumerate(sizes)
    ]
    Path("rows.csv").write_text("\n".join(["id,size,colour,kind", *lines, ""]))
    Path("spec.yaml").write_text(SPEC)
    return lambda command: Result(main(command.split()), *capsys.readouterr())


@pytest.fixture
def model(run):
    assert run("train spec.yaml").status == 0
    return "fruit.safetensors"


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def amounts(run):
    assert run("train spec.yaml --target size --out size.model --out-of-fold held.csv").status == 0
    return "size.model"


def test_predict_adds_intervals_and_reasons(run):
    found = table(run(f"predict {amounts(run)} rows.csv --interval 0.8 --explain 1").out)
    assert list(found[0]) == ["prediction", "low", "high", "reason_1", "contribution_1"]
    model = ffn.load("size.model")
    low, _ = ffn.predict_interval(model, "rows.csv", 0.8)
    assert [float(row["low"]) for row in found] == pytest.approx(low)
    assert {row["reason_1"] for row in found} == {"kind"}
    why = ffn.attribute(model, "rows.csv").contributions["kind"]
    assert [float(row["contribution_1"]) for row in found] == pytest.approx(why, rel=1e-5)


def test_train_writes_the_held_out_answers(run):
    amounts(run)
    answers = [row["prediction"] for row in table(Path("held.csv").read_text())]
    held = np.flatnonzero(answers)
    assert (len(answers), len(held)) == (60, 12)
    expected = ffn.predict(ffn.load("size.model"), "rows.csv")[held]
    assert [float(answers[row]) for row in held] == pytest.approx(expected, rel=1e-5)


def test_strict_refuses_drift_and_writes_nothing(run, model):
    assert run(f"predict {model} rows.csv --strict").status == 0
    Path("new.csv").write_text("size,colour\n1500,red\n2,gren\n")
    status, out, err = run(f"predict {model} new.csv --strict")
    assert (status, out) == (2, "")
    assert "'size' is 2 to 1500" in err and "did you mean 'green'" in err
    assert run(f"predict {model} new.csv --strict --out refused.csv").status == 2
    assert not Path("refused.csv").exists()


def test_predict_takes_another_threshold(run, model):
    for threshold in (1e-9, 0.999999):
        for row in table(run(f"predict {model} rows.csv --set threshold={threshold}").out):
            assert (row["prediction"] == "plum") == (float(row["probability_plum"]) >= threshold)


def test_a_rare_class_that_is_never_found_is_not_hidden(run):
    x = np.random.default_rng(0).normal(size=200)
    lines = (f"{i},{x[i]},{'good' if i % 20 else 'bad'}" for i in range(200))
    Path("rows.csv").write_text("\n".join(["id,x,kind", *lines]))
    out = run("train spec.yaml").out
    assert re.search(r"\nbad +0.0000 +0.0000\ngood +0.9500 +1.0000\n", out)
    assert "does not beat the baseline's accuracy" in out
    assert "found no row of 'bad'" in out


def test_penguins(run):
    status, out, err = run("train penguins")
    assert status == 0
    assert float(re.search(r"validation accuracy: (\S+)", out)[1]) >= 0.95
    assert "100%" in err
    assert "\x1b" not in out + err
    assert ffn.load("penguins.safetensors").classes == ("Adelie", "Chinstrap", "Gentoo")


def test_train_writes_what_fit_gives(run):
    assert run("train spec.yaml --set train.epochs=3 --out m --history h.csv").status == 0
    wanted = ffn.fit(ffn.override(ffn.load_spec("spec.yaml"), {"train.epochs": 3})).history
    assert ffn.load("m").history == wanted
    assert [float(row["loss"]) for row in table(Path("h.csv").read_text())] == wanted["loss"]
    assert set(os.listdir()) == {*INPUTS, "m", "h.csv"}


def test_predict_gives_a_row_for_each_row(run, model):
    status, out, _ = run(f"predict {model} rows.csv --id id")
    rows, given = table(out), table(Path("rows.csv").read_text())
    assert status == 0
    assert list(rows[0]) == ["id", "prediction", "probability_melon", "probability_plum"]
    assert [(r["id"], r["prediction"]) for r in rows] == [(r["id"], r["kind"]) for r in given]
    wanted = ffn.predict_proba(ffn.load(model), "rows.csv")[:, 1]
    assert [float(row["probability_plum"]) for row in rows] == pytest.approx(wanted)
    assert run(f"predict {model} rows.csv --id id --out p.csv").out == ""
    assert Path("p.csv").read_text() == out


def test_predict_reports_unseen_categories_beside_its_results(run, model):
    Path("new.csv").write_text("colour;size\nblue;4,5\n")
    _, out, err = run(f"predict {model} new.csv")
    assert table(out)[0]["prediction"] == "melon"
    assert "colour" in err


def test_evaluate(run, model):
    scores = json.loads(run(f"evaluate {model} rows.csv --json").out)
    assert scores == ffn.evaluate(ffn.load(model), "rows.csv")
    _, out, err = run(f"evaluate {model} rows.csv --set positive_class=melon")
    assert re.search(r"^accuracy +1\.0000$", out, re.MULTILINE)
    assert "'melon'" in err


def test_a_spec_with_all_its_weights_serves_as_a_model(run):
    Path("gate.csv").write_text("a,b\n0,0\n0,1\n1,0\n1,1\n")
    for rows in ("gate.csv", "xor"):
        assert [row["prediction"] for row in table(run(f"predict xor {rows}").out)] == list("0110")
    assert json.loads(run("evaluate and or --json").out)["accuracy"] == 0.5


def test_new_pins_the_columns_and_trains_as_the_table_does(run):
    os.mkdir("specs")
    quick = "--set train.min_steps=1 --set train.epochs=2 --set hidden=[4]"
    assert run(f"new rows.csv --target size --out specs/size.yaml {quick}").status == 0
    spec = ffn.load_spec("specs/size.yaml")
    assert spec.task == "regression"
    assert dict(spec.data.columns) == {"colour": "category", "kind": "category"}
    assert spec.data.other_columns == "ignore"
    from_table = run(f"train rows.csv --target size {quick}")
    assert "baseline" in from_table.out
    assert run("train specs/size.yaml").out == from_table.out


def test_new_settles_a_streamed_table_as_it_does_a_loaded_one(run):
    for stream in ("true", "false"):
        run(f"new rows.csv --target kind --set data.stream={stream} --out {stream}.yaml")
    streamed = ffn.override(ffn.load_spec("true.yaml"), {"data.stream": False})
    assert streamed == ffn.load_spec("false.yaml")


def test_new_copies_a_shipped_spec(run):
    Path("mine.yaml").write_text(run("new xor").out)
    assert ffn.load_spec("mine.yaml") == ffn.load_spec("xor")


def test_check_goes_through_every_spec(run):
    Path("bad.yaml").write_text("hidden: [4]\ntrain: {epoch: 3}\n")
    Path("worse.yaml").write_text("search: {space: {train.epochs: [1, 0]}}\n")
    status, out, err = run("check bad.yaml xor worse.yaml")
    assert status == 2
    assert re.search(r"hidden 1 +2 +relu +6 ", out)
    assert "bad.yaml:2: train.epoch: unknown key. Did you mean 'epochs'?" in err
    assert "worse.yaml: search.space" in err


def test_search_prints_a_ranking_and_writes_the_best_spec(run):
    search = "search: {space: {train.optimizer.learning_rate: [1e-6, 0.1]}, folds: 2}"
    Path("spec.yaml").write_text(SPEC + search)
    _, first, second = run("search spec.yaml --out best.yaml").out.splitlines()
    assert (first.split()[-1], second.split()[-1]) == ("0.1", "1e-06")
    assert "±" in first
    assert ffn.load_spec("best.yaml") == ffn.override(ffn.load_spec("spec.yaml"), {"search": None})


def test_only_an_explicit_out_replaces_a_file(run):
    Path("fruit.safetensors").write_text("mine")
    assert "fruit-2.safetensors" in run("train spec.yaml").err
    assert Path("fruit.safetensors").read_text() == "mine"
    assert run("train spec.yaml --out fruit.safetensors").status == 0
    assert Path("fruit.safetensors").read_bytes() == Path("fruit-2.safetensors").read_bytes()


def test_a_name_cannot_send_the_model_to_another_folder(run):
    assert run("train spec.yaml --set name=../up").status == 0
    assert set(os.listdir()) == {*INPUTS, "up.safetensors"}


def test_a_failed_command_leaves_every_file_as_it_was(run, model):
    os.symlink("rows.csv", "link.csv")
    Path("narrow.csv").write_text("colour\nred\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    diverging = "--target size --set train.optimizer=sgd --set train.optimizer.learning_rate=1e6"
    for command, message in [
        ("train spec.yaml --out spec.yaml", "is an input"),
        ("train spec.yaml --out ./link.csv", "is an input"),
        ("train spec.yaml --history rows.csv", "is an input"),
        ("new rows.csv --target kind --out rows.csv", "is an input"),
        (f"predict {model} rows.csv --out {model}", "is an input"),
        (f"predict {model} rows.csv --out link.csv", "is an input"),
        (f"predict {model} narrow.csv --out spec.yaml", "'size'"),
        (f"train spec.yaml --out {model} {diverging}", "diverged"),
    ]:
        status, _, err = run(command)
        assert (status, message in err) == (2, True), command
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train pengiuns", "Did you mean 'penguins'"),
        ("train missing.csv --target y", "missing.csv"),
        ("train rows.csv", "--target"),
        ("train rows.csv --target knd", "Did you mean 'kind'"),
        ("train xor", "--data"),
        ("train spec.yaml --out nowhere/m", "Cannot write nowhere/m"),
        ("train spec.yaml --out .", "folder"),
        ("train spec.yaml --set train.epochs", "KEY=VALUE"),
        ("train spec.yaml --set train.epochs=many", "train.epochs: expected a whole number"),
        ("train spec.yaml --devices 99", "99 devices"),
        ("train spec.yaml --set train.batch_size=8 --set train.optimizer=lbfgs", "to `full`"),
        ("predict rows.csv rows.csv", "not a jaxffn model"),
        ("predict missing.safetensors rows.csv", "Cannot read missing.safetensors"),
        ("predict spec.yaml rows.csv", "Train it first"),
        ("predict penguins rows.csv", "Train it first"),
        ("predict xor rows.csv", "column"),
        ("search spec.yaml", "no `search` section"),
    ],
)
def test_bad_input_exits_2_with_a_message_before_any_training(run, command, message):
    status, out, err = run(command)
    assert (status, out) == (2, "")
    assert message in err.partition("error: ")[2]
    assert "100%" not in err
    assert set(os.listdir()) == INPUTS


def test_as_a_program():
    def program(*arguments):
        command = [sys.executable, "-m", "jaxffn", *arguments]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert program("--version").stdout == f"jaxffn {ffn.__version__}\n"
    failed = program("check", "nothing.yaml")
    assert failed.returncode == 2
    assert failed.stderr.startswith("error: nothing.yaml is neither")


def test_a_trained_models_kinds_of_column_are_fixed(run, model):
    status, _, err = run(f"predict {model} rows.csv --set data.columns.size=category")
    assert status == 2
    assert "encoding is fixed" in err
