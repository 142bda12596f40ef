"""A model file gives back the same model, or a clear error."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from fitted import rewrite
from numpy.testing import assert_array_equal
from reference import assert_close, random_params

import jaxffn as ffn

PENGUINS = ffn.dataset("penguins")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(scope="module")
def trained():
    train = {"epochs": 2, "ensemble": {"folds": 2}, "snapshots": 3}
    return ffn.fit({"data": {"source": "penguins", "test": 0.1}, "train": train})


def test_a_trained_model_comes_back_whole(trained, path):
    ffn.save(trained, path)
    loaded, content = ffn.load(path), path.read_bytes()
    for field in ("spec", "classes", "history", "scores", "member_weights"):
        assert getattr(loaded, field) == getattr(trained, field)
    assert loaded.snapshots.steps == trained.snapshots.steps
    assert_close(loaded.snapshots.params, trained.snapshots.params, 0)
    assert_array_equal(ffn.predict_proba(loaded, PENGUINS), ffn.predict_proba(trained, PENGUINS))
    ffn.save(loaded, path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("seed", range(20))
def test_random_models_come_back_equal(seed, path):
    random = np.random.default_rng(seed)
    options = [{}, {"bias": False}, {"layer_norm": True}, {"activation": "gelu", "l2": 1e-7}]
    hidden = [{"units": random.integers(1, 5), **random.choice(options)} for _ in range(seed % 13)]
    classes = [None, ("a", "é\n"), (False, True), (-1, 2**40), (0.5, 1.5)][seed % 5]
    output = {"units": 1, "activation": "sigmoid" if classes else "linear"}
    raw = {"inputs": random.integers(1, 5), "hidden": hidden, "output": output}
    model = ffn.build(raw, random_params(raw, seed), classes=classes)
    ffn.save(model, path)
    loaded = ffn.load(path)
    assert (loaded.spec, repr(loaded.classes)) == (model.spec, repr(classes))
    assert_close(loaded.params, model.params, 0)


def test_a_transposed_array_comes_back_equal(path):
    params = {"layers": [{"weights": np.arange(6, dtype=np.float32).reshape(2, 3).T}]}
    model = ffn.build({"output": {"bias": False}}, params)
    ffn.save(dataclasses.replace(model, params=params), path)
    assert_close(ffn.load(path).params, params, 0)


def test_an_activation_of_your_own_is_passed_again(path):
    raw = {"output": {"activation": "mine", "weights": [[1]]}}
    ffn.save(ffn.build(ffn.load_spec(raw, activations={"mine": jnp.square})), path)
    assert ffn.predict(ffn.load(path, activations={"mine": jnp.square}), [[3]]) == 9
    with pytest.raises(ffn.ModelFileError, match="activations="):
        ffn.load(path)


def test_a_file_cut_anywhere_is_called_truncated(trained, path):
    ffn.save(trained, path)
    content = path.read_bytes()
    for length in [0, 1, 8, 9, *range(10, len(content), 499), len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(ffn.ModelFileError, match=r"model\.safetensors is truncated"):
            ffn.load(path)


@pytest.mark.parametrize(
    "content",
    [b"a,b\n1,2\n3,4\n", b"PK\x03\x04" * 9, safetensors.numpy.save({"w": np.ones(2)})],
    ids=["table", "archive", "other safetensors"],
)
def test_a_foreign_file_is_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(ffn.ModelFileError, match="not a jaxffn model"):
        ffn.load(path)


def test_a_missing_file_a_folder_and_a_huge_header_are_refused(path):
    for place in (path, path.parent):
        with pytest.raises(ffn.ModelFileError, match="Cannot read"):
            ffn.load(place)
    path.write_bytes((2**60).to_bytes(8, "little") + b"{}")
    with pytest.raises(ffn.ModelFileError, match="header is over"):
        ffn.load(path)


WEIGHTS = "params/layers/0/weights"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, a: d.update(format_version=99), "newer"),
        (lambda d, a: d.update(kind="checkpoint"), "checkpoint, not a model"),
        (lambda d, a: d.update(member_weights=[2, -1]), "damaged"),
        (lambda d, a: d["encoding"].update(classes=["a", "b"]), "damaged"),
        (lambda d, a: d["spec"].update(inputs=10**9), "damaged"),
        (lambda d, a: a.pop(WEIGHTS), "damaged"),
        (lambda d, a: a.update({WEIGHTS: a[WEIGHTS] * np.nan}), "damaged"),
        (lambda d, a: a.update({"encoding/scale": a["encoding/scale"] * 0}), "damaged"),
    ],
)
def test_a_file_whose_parts_are_wrong_is_refused(trained, path, change, message):
    ffn.save(trained, path)
    rewrite(path, change)
    with pytest.raises(ffn.ModelFileError, match=message):
        ffn.load(path)


def test_a_failed_save_leaves_the_old_file_and_no_litter(trained, path, fill_disk):
    path.write_bytes(b"the old model")
    fill_disk()
    with pytest.raises(ffn.ModelFileError, match="No space left"):
        ffn.save(trained, path)
    with pytest.raises(ffn.ModelFileError, match=r"ffn\.save\(model, path\)"):
        ffn.save(path, trained)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"the old model"
