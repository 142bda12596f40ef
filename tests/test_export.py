import json
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import safetensors.numpy
import yaml
from fitted import STORED, answers, fitted, random_params, rewrite
from processes import ROOT, output_of
from test_expression import FUNCTIONS

import jaxffn as ffn
from jaxffn.cli.main import main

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


def raw_function(model):
    return jax.export.deserialize(bytearray(ffn.to_stablehlo(model, raw=True)))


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
    scale = {"sin": 30, "exp": 2}.get(activation["name"], 1000)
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
    for_training = {"init", "bias_init", "frozen", "l1", "l2", "dropout"}
    layer = {"units", "activation", "weights", "bias", "layer_norm"}
    assert set(fields_of("Output")) - for_training == layer
    assert set(fields_of("Layer")) - for_training == layer | {"gated", "residual"}
    for_training = {
        "std",
        "scale",
        "scale_l1",
        "learning_rate_factor",
        "scale_learning_rate_factor",
        *("frequency", "weight_decay", "category_l2", "frozen"),
    }
    sizes = {"numbers", "bins", "units", "categories", "category_units"}
    assert set(fields_of("Embedding")) - for_training == sizes
    unread = {"$schema", "name", "train", "search"}
    exported = {"task", "data", "inputs", "hidden", "output", "dtype", "embedding"}
    exported |= {"loss", "positive_class", "threshold"}
    assert set(SCHEMA["properties"]) - unread == exported


def test_no_part_of_a_saved_encoding_lacks_an_export(tmp_path):
    """Before adding a name here, export what it does to the rows, and test that."""
    path = tmp_path / "model.safetensors"
    ffn.save(encoded(X, X[:, 0], scale="rank", components=3), path)
    with safetensors.safe_open(path, "np") as file:
        described = json.loads(file.metadata()["jaxffn"])["encoding"]
    arrays = [name.split("/") for name in safetensors.numpy.load_file(path)]
    assert set(described) == {
        *("columns", "numbers", "one_hots", "soft_clip", "components", "identity", "array_width"),
        *("task", "target_names", "classes", "flat", "embedded", "coded", "threshold", "rows"),
    }
    assert {name[1] for name in arrays if name[0] == "encoding"} == {
        *("origin", "center", "scale", "knots", "mean", "basis", "target_center", "target_scale"),
        *("deciles", "shares", "novel"),  # for notices alone
    }


@pytest.mark.parametrize("weights", [None, (0.25, 0.75)])
@pytest.mark.parametrize(
    ("loss", "scale"),
    [("poisson", None), ("gaussian", None), ("gaussian", "log"), ("squared", "log")],
)
def test_counts_spreads_and_logarithms(loss, scale, weights):
    spec = {"data": {"target_scale": scale}, "hidden": [5], "loss": loss}
    model = fitted(spec, X, np.exp(X[:, :2] / 3), member_weights=weights)
    assert_exports(model, X)
    function = jax.export.deserialize(bytearray(ffn.to_stablehlo(model)))
    for answer in (function.call(ffn.encode(model, X)), model(X)):
        np.testing.assert_allclose(answer, ffn.predict(model, X), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("weights", [None, (0.25, 0.75)])
def test_outputs_of_the_users_own(weights):
    output = {"units": 3, "activation": "softplus"}
    spec = {"task": "regression", "output": output, "loss": "own_loss"}
    assert_exports(fitted(spec, X, X[:, 0], member_weights=weights), X)


@pytest.mark.parametrize(
    "spec",
    [
        {"task": "classification", "output": {"units": 1}},
        {"task": "classification", "output": {"units": 2}, "positive_class": 0},
        {"task": "multilabel", "output": {"units": 3}},
    ],
)
def test_thresholds(spec):
    model = built(threshold=0.3, **spec)
    assert (ffn.predict(model, X) != ffn.predict(built(**spec), X)).any()
    assert_exports(model, X)


@pytest.mark.parametrize("activation", ["softplus", "step"])
def test_output_activations(activation):
    assert_exports(built(output={"units": 1, "activation": activation}), X)


def test_a_regression_with_a_step_answers_0_or_1():
    output = {"units": 1, "activation": "step", "weights": [[1], [0], [0]], "bias": [0]}
    model = ffn.build({"task": "regression", "inputs": 3, "output": output})
    [got] = assert_exports(model, X, np.zeros((1, 3))).run(None, {"x": X})
    np.testing.assert_array_equal(got, X[:, 0] > 0)


def test_an_ensemble_of_steps_rounds_the_mean_of_its_sigmoids():
    spec = {"task": "regression", "output": {"activation": "step"}}
    model = fitted(spec, X, (X[:, 0] > 0) * 1.0, member_weights=(0.7, 0.3))
    weights = np.array([[[0.2], [0], [0]], [[0], [9], [0]]], np.float32)
    layer = {"weights": weights, "bias": np.zeros((2, 1), np.float32)}
    model = replace(model, params={"layers": [layer]})
    expected = 0.7 / (1 + np.exp(-0.2 * X[:, 0])) + 0.3 / (1 + np.exp(-9 * X[:, 1])) > 0.5
    assert (expected != (X[:, 0] > 0)).any()  # a vote of steps would follow the heavier member
    [got] = assert_exports(model, X).run(None, {"x": X})
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(raw_function(model).call(ffn.arrays(model, X)), expected)


@pytest.mark.parametrize(
    ("trained", "meanings"),
    [
        (["3.1", "3.10"], {"3.1": "3.1", "3.10": "3.10", " 3.10 ": "3.10", "3.2": None}),
        (["3.10", "3.100"], {"3.10": "3.10", "3.100": "3.100"}),
        (["3.10", "2.5"], {"3.1": "3.10", "3.100": "3.10", "2.50": "2.5"}),
        (["1", "1.0", "10"], {"1": "1", "1.0": "1", "1.00": "1", "10.0": "10", "01": None}),
        (["true", "false"], {"True": "true", "FALSE": "false", "true0": None}),
        (["red", "Red"], {"red": "red", "Red": "Red", "RED": None}),
    ],
    ids=str,
)
def test_a_category_is_found_by_its_spelling_and_then_by_its_value(trained, meanings):
    data = {"columns": {"version": "category"}, "target_scale": "none"}
    rows = pd.DataFrame({"version": np.resize(trained, 12)})
    model = fitted({"task": "regression", "data": data}, rows, np.arange(12) / 10)
    categories = model.encoding.one_hots[0].categories
    assert set(categories) == set(meanings.values()) - {None}
    numbers = {label: place + 1 for place, label in enumerate(categories)}
    layer = {"weights": np.float32([*numbers.values()])[:, None], "bias": np.zeros(1, np.float32)}
    new = pd.DataFrame({"version": list(meanings)})
    session = assert_exports(replace(model, params={"layers": [layer]}), new)
    [got] = session.run(None, feed(session, new))
    assert got.tolist() == [numbers.get(label, 0) for label in meanings.values()]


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
    assert_exports(model, TABLE[:60], NEW, blank, NEW[:0], rtol=0, atol=2e-4 if large else 1e-5)
    function = jax.export.deserialize(bytearray(ffn.to_stablehlo(model)))
    expected = answers(model, NEW)
    np.testing.assert_allclose(function.call(ffn.encode(model, NEW)), expected, 1e-6, 1e-5)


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


@pytest.mark.parametrize("data", [{}, {"exclude": ["x2"]}, {"features": ["x1*x3"]}], ids=str)
def test_an_array_honours_the_codes_for_missing(data):
    coded = np.select([X > 1, X < -1], [-999, -9.5], X)
    blank = np.where(abs(X) > 1, np.nan, X)
    session = assert_exports(encoded(coded, X[:, 0], missing=[-999, -9.5, "NA"], **data), coded)
    np.testing.assert_array_equal(session.run(None, {"x": coded}), session.run(None, {"x": blank}))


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


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_raw_stablehlo_answers_as_predict_does(path):
    model = ffn.load(path)
    new = pd.read_csv(path.with_name("new-rows.csv"), keep_default_na=False, dtype=str)
    new = new if model.spec.data else new[["a", "b"]].to_numpy(float)
    function = raw_function(model)
    for rows in (new, new[:1]):
        got = function.call(ffn.arrays(model, rows))
        np.testing.assert_allclose(got, answers(model, rows), 1e-5, 1e-5)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_stablehlo_suits_a_tpu(path, raw):
    function = jax.export.deserialize(bytearray(ffn.to_stablehlo(ffn.load(path), raw=raw)))
    shapes = [jax.ShapeDtypeStruct((5, *x.shape[1:]), x.dtype) for x in function.in_avals]
    arguments, _ = jax.tree.unflatten(function.in_tree, shapes)
    lowered = jax.jit(function.call).trace(*arguments).lower(lowering_platforms=("tpu",))
    text = lowered.as_text()
    assert not re.search(r"[<x]f64>", text)
    products = [line for line in text.splitlines() if "stablehlo.dot" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_stablehlo_in_64_bit_mode():
    with jax.enable_x64():
        model = encoded(TABLE, AMOUNT)
        function = jax.export.deserialize(bytearray(ffn.to_stablehlo(model)))
        assert function.call(ffn.encode(model, NEW)).dtype == np.float32
        got = raw_function(model).call(ffn.arrays(model, NEW))
        np.testing.assert_allclose(got, ffn.predict(model, NEW), 1e-5, 1e-4)


def test_no_export_holds_a_path(tmp_path):
    path = tmp_path / "merger-plans" / "layoffs.csv"
    path.parent.mkdir()
    TABLE.assign(amount=AMOUNT / 7).to_csv(path, index=False)
    data = {"source": str(path), "target": "amount"}
    model = ffn.fit({"name": path.stem, "data": data, "hidden": [3], "train": {"steps": 2}})
    settings = dict(jax.config.values)
    contents = [ffn.to_onnx(model), ffn.to_stablehlo(model), ffn.to_stablehlo(model, raw=True)]
    assert jax.config.values == settings
    modules = [jax.export.deserialize(bytearray(one)).mlir_module() for one in contents[1:]]
    for content in [*contents, *map(str.encode, modules)]:
        for part in ("merger-plans", "layoffs", tmp_path, ROOT, sys.prefix, ".py"):
            assert str(part).encode() not in content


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
    assert re.search(r"pip install .*onnx", output_of("-c", program))


def test_the_pre_commit_hook_checks_specs(tmp_path):
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    wrong = tmp_path / "wrong.yaml"
    wrong.write_text("hiden: [3]")
    command = shlex.split(hook["entry"])[1:]
    assert main([*command, *map(str, (ROOT / "specs").iterdir())]) == 0
    assert main([*command, str(wrong)]) == 2
