"""Loading, checking, changing and writing specs."""

import json
import re

import jsonschema
import pytest
import yaml
from hypothesis import given, settings, strategies as st
from processes import ROOT, output_of

import jaxffn as ffn
from jaxffn.cli.main import main

SHIPPED = sorted((ROOT / "specs").iterdir())


@pytest.fixture
def load(tmp_path):
    def load(content, name="spec.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return ffn.load_spec(tmp_path / name)

    return load


@pytest.fixture
def with_setting(tmp_path):
    """A spec, as `--set` changes it."""

    def with_setting(spec, setting):
        before, after = tmp_path / "before.yaml", tmp_path / "after.yaml"
        ffn.save_spec(spec, before)
        assert main(["new", str(before), "--set", setting, "--out", str(after)]) == 0
        return ffn.load_spec(after)

    return with_setting


def mistakes(load, content):
    with pytest.raises(ffn.SpecError) as caught:
        load(content)
    return str(caught.value).splitlines()


def test_yaml_and_json_give_one_frozen_spec():
    one, other = ffn.load_spec(ROOT / "specs/xor.yaml"), ffn.load_spec(ROOT / "specs/xor.json")
    assert one == other == ffn.load_spec("xor")
    assert hash(one) == hash(other)
    with pytest.raises(ValueError, match="frozen"):
        one.name = "changed"


def test_short_forms_and_defaults():
    short = ffn.load_spec({"hidden": [16], "train": {"optimizer": "sgd", "schedule": "cosine"}})
    train = {"optimizer": {"name": "sgd"}, "schedule": {"name": "cosine"}, "validation": 0.2}
    layer = {"units": 16, "activation": {"name": "relu"}}
    assert short == ffn.load_spec({"hidden": [layer], "train": train})


TRAPS = ["no", "null", "1e-3", "010", "1_000", "", " a", "a: b", "#", "<<", "~", "\\ud83d\\ude00"]
TEXTS = st.sampled_from([*TRAPS, "\x85", "\u2028", "\x7f", "\ufffe", "😀"]) | st.text(max_size=8)
AMOUNTS = st.floats(0, 1e30)
LAYERS = st.integers(1, 999) | st.fixed_dictionaries(
    {"units": st.integers(1, 999)},
    optional={
        "activation": st.just("mish") | st.builds(dict, name=st.just("elu"), alpha=AMOUNTS),
        "dropout": st.floats(0, 0.99),
        "bias": st.booleans(),
        "l2": AMOUNTS,
    },
)
DATA = {
    "target": TEXTS,
    "missing": st.lists(TEXTS | st.integers(-999, 0), max_size=2),
    "columns": st.dictionaries(TEXTS, st.sampled_from(["number", "date"]), max_size=3),
}
TRAIN = {
    "optimizer": st.builds(dict, name=st.sampled_from(["sgd", "lion"]), learning_rate=AMOUNTS),
    "batch_size": st.just("full") | st.integers(1, 999),
    "class_weight": st.just("balanced") | st.dictionaries(TEXTS, AMOUNTS, max_size=2),
    "seed": st.integers(0, 2**32 - 1),
}
SPECS = st.fixed_dictionaries(
    {"name": TEXTS},
    optional={
        "hidden": st.lists(LAYERS, max_size=3),
        "data": st.fixed_dictionaries({}, optional=DATA),
        "train": st.fixed_dictionaries({}, optional=TRAIN),
    },
)


@settings(max_examples=60)
@given(raw=SPECS)
def test_a_spec_survives_being_written(tmp_path_factory, raw):
    spec = ffn.load_spec(raw)
    for name in ("round.yaml", "round.json"):
        ffn.save_spec(spec, path := tmp_path_factory.getbasetemp() / name)
        assert ffn.load_spec(path) == spec
    assert ffn.load_spec(json.loads(ffn.dump_spec(spec, "json"))) == spec


@pytest.mark.parametrize("text", [*TRAPS, "\x85", "\u2028", "\x7f", "\ufffe", "😀"])
def test_awkward_text_survives_as_a_key_and_as_a_value(load, text):
    spec = ffn.load_spec({"name": text, "data": {"columns": {text: "number"}}})
    assert load(ffn.dump_spec(spec)) == spec
    assert load(ffn.dump_spec(spec, "json"), "spec.json") == spec
    assert load(json.dumps(json.loads(ffn.dump_spec(spec, "json"))), "spec.json") == spec


def test_every_mistake_is_reported_at_once(load):
    text = (
        "hidden:\n"
        "  - {units: 4, activaton: tanh}\n"
        "  - {units: true}\n"
        "  - {units: 4, activation: rleu, dropout: 1}\n"
        "train:\n"
        "  optimizer: adamm\n"
        "  epochs: 5\n"
        "  epochs: 6\n"
        "seed: 3\n"
    )
    wanted = [
        ("spec.yaml:2: hidden.0.activaton:", "'activation'"),
        ("spec.yaml:3: hidden.1.units:", "whole number"),
        ("spec.yaml:4: hidden.2.activation:", "'relu'"),
        ("spec.yaml:4: hidden.2.dropout:", "less than 1"),
        ("spec.yaml:6: train.optimizer:", "'adam'"),
        ("spec.yaml:8: train.epochs:", "first on line 7"),
        ("spec.yaml:9: seed:", "train.seed"),
    ]
    for line, (place, hint) in zip(mistakes(load, text), wanted, strict=True):
        assert place in line
        assert hint in line


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("inputs: 3\noutput: {weights: [[1], [2]]}", "2: output.weights: expected 3 rows"),
        ("output: {weights: [[1], [2, 3]]}", "output.weights: expected"),
        ("output: {units: 2, bias: [1]}", "output.bias: expected 2"),
        ("inputs: 2\nhidden: [{units: 3, residual: true}]", "hidden.0.residual"),
        ("output: {units: 1, activation: softmax}", "always 1"),
        ("task: regression\nloss: cross_entropy", "2: loss:"),
        ("data: {}\noutput: {weights: [[1]]}", "data.scale"),
        ("train: {validation: 0, patience: 3}", "train.patience"),
        ("train: {optimizer: lbfgs, batch_size: 8}", "train.batch_size: .*`full`"),
        ("train: {optimizer: lbfgs}\nhidden: [{units: 2, dropout: 0.1}]", "dropout: lbfgs"),
        ("train: {optimizer: {name: sgd, b1: 0.9}}", "unknown key for sgd"),
        ("train: {optimizer: {learning_rate: .nan}}", "finite"),
        ("output: {activation: {name: elu, built in: 1}}", "unknown key"),
        ("train: {seed: -1}", "train.seed"),
        ("name: !!python/object/apply:os.getcwd []", "plain data"),
        ("hidden: [1, 2\nname: x", "brackets"),
        ("```yaml\nhidden: [1]\n```", "Markdown fence on line 1"),
        ("name: a\nloss:\xa0squared\nhidden: [1]", "Line 2 has a no-break space"),
        ("name: a\n---\nname: b", "one spec"),
        ("hidden: *layers", "no anchor"),
        ("- 1", "expected a spec"),
        ("", "expected a spec"),
        (b"name: a\n# caf\xe9", "2: not UTF-8"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(ffn.SpecError, match=message):
        load(text)


def test_numbers_and_words_are_read_as_in_yaml_1_2(load):
    spec = load("name: no\nhidden: [010]\ntrain: {optimizer: {learning_rate: 1e-3}}")
    assert (spec.name, spec.hidden[0].units, spec.train.optimizer.learning_rate) == ("no", 10, 1e-3)
    assert load('{"output": {"l2": 1e-05}}', "spec.json").output.l2 == 0.00001


@pytest.mark.parametrize("name", ["007", "1.10", "1e3", "TRUE", "2015"])
def test_a_name_that_looks_like_a_number_keeps_its_spelling(load, with_setting, name):
    spec = load(f"name: {name}\ndata: {{target: {name}, columns: {{{name}: number}}}}")
    assert (spec.name, spec.data.target, list(spec.data.columns)) == (name, (name,), [name])
    untargeted = ffn.override(spec, {"data.target": "other"})
    for value in (name, f"[{name}]"):
        assert with_setting(untargeted, f"data.target={value}") == spec


@pytest.mark.parametrize("path", [ROOT / "specs/xor.yaml", ROOT / "specs/xor.json"], ids=str)
def test_files_as_editors_save_them(load, path):
    text = path.read_text()
    saved = ["\ufeff" + text, text.replace("\n", "\r\n"), text.replace("\n", "  \n\n"), text[:-1]]
    saved += [text.replace("\n", "\r"), text.replace("  ", "\t") if text[0] == "{" else text]
    assert {load(content, path.name) for content in saved} == {ffn.load_spec("xor")}


def test_an_alias_is_a_copy(load):
    spec = load("hidden:\n  - &wide {units: 8, l2: 0.1}\n  - *wide\n  - {<<: *wide, units: 2}")
    changed = ffn.override(spec, {"hidden.0.units": 3})
    assert [(layer.units, layer.l2) for layer in changed.hidden] == [(3, 0.1), (8, 0.1), (2, 0.1)]


BOMB = "a0: &a0 [0]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "aliases expanded"),
        ("hidden: " + "[" * 100_000, "deep|depth"),
        ("hidden: &loop [*loop]", "no anchor"),
        ("#" * 4_000_001, "4,000,000 bytes"),
        (f"hidden: {[1] * 1001}", "at most 1000"),
        ("inputs: " + "9" * 5000, "inputs"),
    ],
    ids=["aliases", "depth", "cycle", "bytes", "layers", "digits"],
)
def test_limits(load, text, message):
    with pytest.raises(ffn.SpecError, match=message):
        load(text)


def test_a_mapping_that_holds_itself_is_refused():
    raw = {}
    raw["train"] = raw
    with pytest.raises(ffn.SpecError, match="deep"):
        ffn.load_spec(raw)


def test_what_no_file_could_hold_is_refused():
    with pytest.raises(ffn.SpecError, match="plain data"):
        ffn.load_spec({"search": {"space": {"hidden.0.activation": [abs]}}})
    with pytest.raises(ffn.SpecError, match="not valid Unicode"):
        ffn.dump_spec(ffn.load_spec({"name": "caf\udce9"}), "json")


def test_a_misspelt_shipped_name_gets_the_nearest():
    with pytest.raises(ffn.SpecError, match="Did you mean 'penguins'"):
        ffn.load_spec("pengiuns")


def test_override_validates_a_copy():
    spec = ffn.load_spec("penguins")
    changes = {"hidden.*.l2": 0.5, "hidden.-1.activation": "elu", "hidden.1.activation.alpha": 2}
    changed = ffn.override(spec, changes)
    assert [layer.l2 for layer in changed.hidden] == [0.5, 0.5]
    assert changed.hidden[1].activation.alpha == 2
    assert spec == ffn.load_spec("penguins") == ffn.override(spec, {})
    for key, value in [("train.epochs", 0), ("train.epoch", 1), ("hidden.2.units", 1), ("", 1)]:
        with pytest.raises(ffn.SpecError, match=key[:8] or "not a key"):
            ffn.override(spec, {key: value})


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("train.epochs=5", 5),
        ("output.l2=1e-3", 0.001),
        ("hidden=[8, {units: 4}]", [8, {"units": 4}]),
        ("name=a=b", "a=b"),
        ("name=no", "no"),
        ("data.separator=;", ";"),
        ("data.thousands= ", " "),
        ("train.patience=null", None),
    ],
)
def test_settings(with_setting, setting, value):
    spec = ffn.load_spec({"name": "plain", "train": {"patience": 3}})
    key = setting.partition("=")[0]
    assert with_setting(spec, setting) == ffn.override(spec, {key: value}) != spec


def test_data_files_are_relative_to_the_spec_and_move_with_it(load, tmp_path):
    spec = load("data: {source: rows.csv}")
    assert spec.data.source == str(tmp_path / "rows.csv")
    (tmp_path / "below").mkdir()
    ffn.save_spec(spec, tmp_path / "below/copy.yaml")
    assert "../rows.csv" in (tmp_path / "below/copy.yaml").read_text()
    assert ffn.load_spec(tmp_path / "below/copy.yaml") == spec


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft202012Validator(ffn.json_schema())


class Yaml12(yaml.SafeLoader):
    """PyYAML, taught that 1e-3 is a number."""


Yaml12.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+e-?\d+$"), None)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_specs_fit_the_schema_and_name_it(validator, path):
    raw = yaml.load(path.read_text(), Yaml12)
    validator.validate(raw)
    assert ffn.load_spec(path.stem) == ffn.load_spec(raw)
    line = "# yaml-language-server: $schema=../docs/spec.schema.json\n"
    assert path.read_text().startswith(line) or raw["$schema"] == "../docs/spec.schema.json"


def test_the_schema_refuses_mistakes_too(validator):
    for raw in [{"hiden": []}, {"hidden": [0]}, {"output": {"activation": "rleu"}}]:
        assert not validator.is_valid(raw)


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "docs/spec.schema.json").read_text())
    assert published == ffn.json_schema(), "Run: jaxffn schema > docs/spec.schema.json"


def test_loading_and_checking_import_no_jax():
    program = (
        "import sys, jaxffn; from jaxffn.cli.main import main; jaxffn.load_spec('xor');"
        "assert main(['check', 'penguins']) == 0;"
        "assert not {'jax', 'numpy', 'pyarrow'} & set(sys.modules)"
    )
    output_of("-c", program)


@pytest.mark.parametrize("key", ["learning_rate_factor", "scale_learning_rate_factor"])
def test_the_remedy_for_a_factor_under_lbfgs_is_valid(key):
    def spec(factor):
        return ffn.load_spec({"embedding": {key: factor}, "train": {"optimizer": "lbfgs"}})

    with pytest.raises(ffn.SpecError, match="set it to `1`"):
        spec(2)
    assert getattr(spec(1).embedding, key) == 1
