import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import safetensors
import yaml
from fitted import fitted, random_params
from test_expression import FUNCTIONS
from test_model_files import rewrite

import jaxffn as ffn
from jaxffn.cli.main import main

ROOT = Path(__file__).parents[1]
X = np.random.default_rng(0).normal(size=(37, 3))
SCHEMA = ffn.json_schema()


def built(classes=None, activations=None, **spec):
    spec = {"inputs": 3, "task": "regression", "output": {"units": 2}} | spec
    spec = ffn.load_spec(spec, activations=activations)
    return ffn.build(spec, random_params(spec), classes=classes)


def encoded(x, y, task="regression", weights=None, **data):
    return fitted({"task": task, "data": data, "hidden": [5]}, x, y, member_weights=weights)


def start(content):
    onnx.checker.check_model(content, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options)


def feed(session, rows):
    if isinstance(rows, np.ndarray):
        return {"x": rows}

    def column(values, kind):
        if kind == "tensor(string)":
            return np.array(["" if pd.isna(value) else str(value) for value in values], object)
        if kind == "tensor(int64)":
            return values.to_numpy(np.int64, na_value=-(2**63))
        if values.dtype.kind == "M":
            values = (values - pd.Timestamp(0)) / pd.Timedelta(days=1)
        return values.to_numpy(float, na_value=np.nan)

    return {given.name: column(rows[given.name], given.type) for given in session.get_inputs()}


def assert_exports(model, *batches, rtol=1e-5, atol=1e-5):
    session = start(ffn.to_onnx(model))
    for rows in batches:
        prediction, *probabilities = session.run(None, feed(session, rows))
        expected = ffn.predict(model, rows)
        if model.classes:
            np.testing.assert_array_equal(prediction, expected, strict=True)
            prediction, expected = probabilities[0], ffn.predict_proba(model, rows)
        np.testing.assert_allclose(prediction, expected, rtol, atol, equal_nan=False, strict=True)
    return session


def table(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": rng.lognormal(size=rows),
            "serial": 1e12 + rng.normal(size=rows),
            "colour": rng.choice(["dark red", "café", "NA"], rows),
            "code": pd.Categorical(rng.choice([1, 2, 30], rows)),
            "flag": pd.array(rng.random(rows) > 0.5, "boolean"),
            "when": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(rng.integers(9000, size=rows), "h"),
        }
    )
    blank = rng.random(frame.shape) < [0.1, 0, 0.1, 0, 0.1, 0.1]
    return frame.mask(blank)


TABLE = table()
NEW = table(41, seed=1).assign(
    colour=np.resize(["unseen", " dark red  ", "cafe\u0301", "?", None, "NA", "dark", " "], 41),
    code=np.resize(["1", "2.0", "030", None, "7"], 41),
    serial=lambda frame: frame.serial.mask(frame.index % 5 == 0),
)
AMOUNT = np.arange(200.0)


def fields_of(section):
    return SCHEMA["$defs"][section]["properties"]


def every_activation():
    """Each with its defaults, and again with each of its fields changed."""
    names, *kinds = fields_of("Layer")["activation"]["anyOf"]
    for name in names["enum"]:
        yield {"name": name}
    for kind in kinds:
        fields = fields_of(kind["$ref"].rpartition("/")[2])
        for key in sorted(fields.keys() - {"name"}):
            changed = not fields[key]["default"] if fields[key]["type"] == "boolean" else 1.7
            yield {"name": fields["name"]["const"], key: changed}


@pytest.mark.parametrize("activation", [*every_activation()], ids=str)
def test_every_activation(activation):
    scale = 30 if activation["name"] == "sin" else 1000
    model = built(hidden=[{"units": 6, "activation": activation}])
    assert_exports(model, X)
    assert_exports(model, X * scale, rtol=1e-4, atol=1e-4)


def test_every_activation_in_float64():
    hidden = [{"units": 3, "activation": a, "residual": True} for a in every_activation()]
    with jax.enable_x64():
        assert_exports(
            built(dtype="float64", hidden=[*hidden, {"units": 4, "layer_norm": True}]), X
        )


@pytest.mark.parametrize(
    "option", [{"bias": False}, {"layer_norm": True}, {"residual": True}, {"dropout": 0.5}], ids=str
)
def test_every_layer_option(option):
    output = {"units": 2, "bias": "bias" not in option}
    assert_exports(built(hidden=[{"units": 3, **option}] * 2, output=output), X, X[:1], X[:0])


@pytest.mark.parametrize("embedding", [{}, {"numbers": 0}, {"numbers": 2, "bins": 1, "units": 3}])
def test_embeddings(embedding):
    assert_exports(built(embedding=embedding, hidden=[4]), X, np.round(X * 16) / 16, X[:0])


def test_ranks_with_equal_knots(tmp_path):
    def tie_knots(description, arrays):
        knots = np.random.default_rng(0).integers(-2, 3, arrays["encoding/knots"].shape)
        arrays["encoding/knots"] = np.sort(knots).astype(float)
        arrays["encoding/center"] = np.zeros(3)
        arrays["encoding/scale"] = np.ones(3)

    path = tmp_path / "model.safetensors"
    ffn.save(encoded(X, X[:, 0], scale="rank"), path)
    rewrite(path, tie_knots)
    rows = np.repeat(np.arange(-3, 3.1, 0.25)[:, None], 3, axis=1)
    assert_exports(ffn.load(path), rows, rows[:0])


def test_bfloat16_rounds_as_predict_does():
    assert_exports(built(dtype="bfloat16", hidden=[8]), X, rtol=1e-2, atol=1e-2)


def test_no_field_of_a_spec_lacks_an_export():
    """Before adding a name here, export what it does to the forward pass, and test that."""
    for_training = {"init", "frozen", "l1", "l2", "dropout"}
    layer = {"units", "activation", "weights", "bias"}
    assert set(fields_of("Output")) - for_training == layer
    assert set(fields_of("Layer")) - for_training == layer | {"layer_norm", "residual"}
    for_training = {
        "std",
        "scale",
        "scale_l1",
        "learning_rate_factor",
        "scale_learning_rate_factor",
    }
    assert set(fields_of("Embedding")) - for_training == {"numbers", "bins", "units"}
    unread = {"$schema", "name", "loss", "positive_class", "train", "search"}
    exported = {"task", "data", "inputs", "hidden", "output", "dtype", "embedding"}
    assert set(SCHEMA["properties"]) - unread == exported


def test_no_part_of_a_saved_encoding_lacks_an_export(tmp_path):
    """Before adding a name here, export what it does to the rows, and test that."""
    path = tmp_path / "model.safetensors"
    ffn.save(encoded(X, X[:, 0], scale="rank", components=3), path)
    with safetensors.safe_open(path, "np") as file:
        described = json.loads(file.metadata()["jaxffn"])["encoding"]
        arrays = [name.split("/") for name in file.get_tensors()]
    assert set(described) == {
        *("columns", "numbers", "one_hots", "soft_clip", "components", "identity", "array_width"),
        *("task", "target_names", "classes", "flat"),
    }
    assert {name[1] for name in arrays if name[0] == "encoding"} == {
        *("origin", "center", "scale", "knots", "mean", "basis", "target_center", "target_scale")
    }


@pytest.mark.parametrize("activation", ["softplus", "step"])
def test_output_activations(activation):
    assert_exports(built(output={"units": 1, "activation": activation}), X)


@pytest.mark.parametrize(
    ("units", "classes"),
    [(1, ["no", "sí"]), (2, [False, True]), (3, [-1, 5, 2**60]), (3, [0.5, 1.5, 2.5])],
)
def test_labels_keep_their_type(units, classes):
    model = built(classes, task="classification", output={"units": units})
    session = assert_exports(model, X, X * 1e4, X[:0])
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == classes


@pytest.mark.parametrize(
    ("task", "y"),
    [
        ("classification", AMOUNT % 2 > 0),
        ("classification", np.resize(["a", "b", "c"], 200)),
        ("multilabel", np.column_stack([AMOUNT % 2, AMOUNT % 3 > 0])),
        ("regression", 1e12 + AMOUNT / 100),
        ("regression", np.column_stack([AMOUNT / 100, -AMOUNT / 50])),
    ],
)
def test_ensembles_on_tables(task, y):
    model = encoded(TABLE, y, task, (0.7, 0.1, 0.2), scale="robust", soft_clip=3)
    blank = NEW.assign(colour=None)
    large = np.max(y) > 1e9 if task == "regression" else False
    assert_exports(model, TABLE[:60], NEW, blank, rtol=0, atol=2e-4 if large else 1e-5)
    function = jax.export.deserialize(bytearray(ffn.to_stablehlo(model)))
    expected = (ffn.predict_proba if model.classes else ffn.predict)(model, NEW)
    np.testing.assert_allclose(function.call(ffn.encode(model, NEW)), expected, 1e-6, 1e-5)


def test_no_rows():
    session = start(ffn.to_onnx(encoded(TABLE, AMOUNT)))
    assert session.run(None, feed(session, NEW[:0]))[0].shape == (0,)


@pytest.mark.parametrize(
    "data",
    [
        {"components": 4},
        {"scale": "rank", "soft_clip": 1},
        {"min_category_count": 1000},
        {"exclude": ["size", "serial", "flag", "when"]},
        {"missing": ["NA", "2"], "exclude": ["code"]},
        {"features": [f"{name}(size - 1)" for name in FUNCTIONS]},
        {
            "features": [
                "log1p(size * 1e-18)",
                "size^0",
                "(1-size)^3",
                "-2^flag/size",
                "1/flag+when",
            ]
        },
    ],
    ids=lambda data: next(iter(data)),
)
def test_encoding_options(data):
    rows = NEW.assign(size=NEW["size"].mask(NEW.index % 4 == 0, 2))
    assert_exports(encoded(TABLE, AMOUNT / 100, **data), TABLE[:60], rows)


def test_integers_too_large_for_a_float64():
    frame = pd.DataFrame({"tick": pd.array([2**62 + 7 * n for n in range(30)] + [None], "Int64")})
    session = assert_exports(encoded(frame, np.arange(31) / 10), frame)
    assert session.get_inputs()[0].type == "tensor(int64)"


@pytest.mark.parametrize("data", [{}, {"exclude": ["x2"]}, {"features": ["x1*x3"]}], ids=str)
def test_a_model_trained_on_an_array_takes_one(data):
    rows = np.where(X > 1, np.nan, X + 1e9)
    session = assert_exports(encoded(rows, X[:, 0], **data), rows)
    assert [(given.name, given.shape) for given in session.get_inputs()] == [("x", ["rows", 3])]


def test_columns_may_have_any_name():
    names = ["prediction", "prediction_", "probabilities", "rows", "a b/é"]
    names += [f"{kind}{n}" for kind in ("constant", "Unsqueeze") for n in range(40, 60)]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(9, len(names))), columns=names)
    session = assert_exports(encoded(frame, np.arange(9) % 2, "classification"), frame)
    assert [given.name for given in session.get_inputs()] == names
    assert [given.name for given in session.get_outputs()] == ["prediction__", "probabilities_"]


def test_the_tuned_recipe_for_classes():
    spec = ffn.override(ffn.load_spec("tabular-classification"), {"train.steps": 60})
    model = ffn.fit(spec, TABLE, np.where(TABLE["size"] > 1, "big", "small"))
    assert_exports(model, pd.concat([TABLE, NEW]).astype({"code": str}), rtol=0, atol=1e-4)


def test_the_tuned_recipe_for_amounts():
    model = fitted("tabular-regression", TABLE, AMOUNT / 200, member_weights=(0.5, 0.5))
    assert_exports(model, NEW, rtol=1e-4, atol=1e-4)


def test_an_activation_of_ones_own_has_a_stablehlo_form_only():
    hidden, own = [{"units": 4, "activation": "cube"}], {"cube": lambda x: x**3}
    model = built(activations=own, hidden=hidden)
    with pytest.raises(ffn.SpecError, match="'cube' has no ONNX form"):
        ffn.to_onnx(model)
    function = jax.export.deserialize(bytearray(ffn.to_stablehlo(model)))
    assert function.platforms == ("cpu", "cuda", "tpu")
    assert "HIGHEST" in function.mlir_module()
    for rows in (X, X[:1]):
        got = function.call(rows.astype(np.float32))
        np.testing.assert_allclose(got, ffn.predict(model, rows), 1e-5, 1e-5)


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = encoded(TABLE, AMOUNT)
    ffn.save(replace(model, spec=ffn.override(model.spec, {"name": "m"})), "m.safetensors")
    for kind in ("onnx", "onnx", "stablehlo"):
        assert main(["export", "m.safetensors", "--format", kind]) == 0
    assert Path("m.onnx").read_bytes() == Path("m-2.onnx").read_bytes()
    session = start(Path("m.onnx").read_bytes())
    got = session.run(None, feed(session, NEW))[0]
    np.testing.assert_allclose(got, ffn.predict(model, NEW), atol=1e-3)
    assert jax.export.deserialize(bytearray(Path("m.stablehlo").read_bytes())).in_avals
    assert "ffn.encode" in capsys.readouterr().err
    saved = Path("m.safetensors").read_bytes()
    assert main(["export", "m.safetensors", "--format", "onnx", "--out", "m.safetensors"]) == 2
    assert Path("m.safetensors").read_bytes() == saved


def test_a_missing_extra_is_named():
    program = """
import sys
sys.modules["onnx"] = None
import jaxffn as ffn
try:
    ffn.to_onnx(ffn.build("xor"))
except ImportError as error:
    print(error)
"""
    said = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert re.search(r"pip install .*onnx", said)


def test_the_pre_commit_hook_checks_specs(tmp_path):
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    (wrong := tmp_path / "wrong.yaml").write_text("hiden: [3]")
    command = shlex.split(hook["entry"])[1:]
    assert main([*command, *map(str, (ROOT / "specs").iterdir())]) == 0
    assert main([*command, str(wrong)]) == 2
