"""Training on rows that are not held in memory."""

import errno
import io
import itertools
import logging
import tempfile
from typing import NamedTuple

import fsspec
import jax
import numpy as np
import pyarrow as pa
import pytest
from fitted import fitted
from pyarrow import csv, parquet

import jaxffn as ffn
from jaxffn.cli.main import main

ROWS = 3001
NUMBERS = np.arange(ROWS, dtype=np.float32)


def spec_of(data=None, **train):
    train = {
        "epochs": 2,
        "batch_size": 64,
        "optimizer": {"name": "adam", "learning_rate": 0.02},
    } | train
    data = {} if data is None else {"data": {"stream": True, "target": "label"} | data}
    return ffn.load_spec({"task": "classification", "hidden": [8], "train": train} | data)


def blobs(rows=ROWS):
    """Three classes that barely overlap, sorted by label."""
    y = np.arange(rows) * 3 // rows
    x = np.array([[0, 4], [4, -2], [-4, -2]])[y] + np.random.default_rng(0).normal(size=(rows, 2))
    return x.astype(np.float32), y


def table(**more):
    x, y = blobs()
    return pa.table({"a": x[:, 0], "b": x[:, 1], "label": np.array(["p", "q", "r"])[y], **more})


def batches(*columns, size=250):
    return [tuple(c[i : i + size] for c in columns) for i in range(0, len(columns[0]), size)]


def tables(whole, size=250):
    return [whole.slice(i, size) for i in range(0, len(whole), size)]


class Seen(NamedTuple):
    """What a loss saw of a run. A row is known by its one encoded input."""

    model: ffn.Model
    trained: np.ndarray  # sorted
    targets: np.ndarray  # of the trained rows
    shares: np.ndarray  # of the trained rows, in the weight of their batches
    held: np.ndarray  # sorted


TRAINED, HELD = [], []


@jax.custom_vjp
def spy(logits, y):
    """A loss of 0 that notes its rows: as trained on if its gradient is taken, else as held."""
    jax.debug.callback(lambda logits: HELD.extend(np.asarray(logits)[:, 0]), logits)
    return logits[:, 0] * 0


def spy_forward(logits, y):
    return logits[:, 0] * 0, (logits, y)


def spy_backward(rows, shares):
    def note(*columns):
        TRAINED.append(np.column_stack(columns))

    logits, y = rows
    jax.debug.callback(note, logits[:, 0], y, shares)
    return logits * 0, None


spy.defvjp(spy_forward, spy_backward)


def watch(spec, x, units=1):
    """One epoch of a perceptron that passes its one input on to the loss."""
    changes = {"hidden": [], "train.epochs": 1, "output.weights": np.ones((1, units))}
    spec = ffn.override(spec, changes | ({"data.scale": spec.data.scale} if spec.data else {}))
    TRAINED.clear()
    HELD.clear()
    seen = []

    def keep(*_):  # The loss is called again once training is over, to score.
        jax.effects_barrier()
        seen[:] = np.concatenate(TRAINED or [np.zeros((0, 3))]), np.unique(HELD)

    model = ffn.fit(spec, x, loss=spy, progress=keep)
    rows, held = seen
    rows = rows[rows[:, 2] > 0]  # Rows without weight fill up the batches.
    return Seen(model, *rows[rows[:, 0].argsort()].T, held)


@pytest.fixture
def block_bytes():
    return 4096


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch, block_bytes):
    """Make a few thousand rows span many chunks and blocks, and overflow the sample."""
    monkeypatch.setattr("jaxffn.tables.request.CHUNK_BYTES", 4000)
    monkeypatch.setattr("jaxffn.training.batches.SHUFFLED_BYTES", block_bytes)
    monkeypatch.setattr("jaxffn.data.sampling.SAMPLE_ROWS", 0)


@pytest.fixture
def bucket(tmp_path):
    yield f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").store.clear()


@pytest.mark.parametrize("source", ["parquet", "folder", "csv", "tables"])
def test_a_table_sorted_by_label_trains_well(source, tmp_path):
    path = tmp_path / f"rows.{source}"
    if source == "folder":
        path.mkdir()
        for i, part in enumerate(tables(table(), 700)):
            parquet.write_table(part, path / f"{i}.parquet")
    elif source == "csv":
        csv.write_csv(table(), path)
    else:
        parquet.write_table(table(), path, row_group_size=400)
    model = ffn.fit(spec_of({}, epochs=1), tables(table()) if source == "tables" else path)
    assert model.classes == ("p", "q", "r")
    assert model.history["step"] == [-(-(ROWS - 600) // 64)]
    assert ffn.evaluate(model, table())["accuracy"] > 0.98


def test_memory_maps_lists_and_generators_give_the_same_model(tmp_path):
    x, y = blobs()
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    first = ffn.fit(spec_of(), mapped, y)
    assert first.scores["validation"]["accuracy"] > 0.98
    for source in (batches(x, y), (batch for batch in batches(x, y, size=77))):
        jax.tree.map(np.testing.assert_array_equal, ffn.fit(spec_of(), source).params, first.params)


def test_endless_batches_need_only_steps():
    x, y = blobs()
    order = np.random.default_rng(0).permutation(ROWS)
    spec = spec_of(steps=50, validate_every=20, validation_rows=300)
    model = ffn.fit(spec, itertools.cycle(batches(x[order], y[order])))
    assert model.history["step"] == [20, 40, 50]
    assert ffn.evaluate(model, x, y)["accuracy"] > 0.98


def test_a_short_run_draws_on_the_whole_of_a_finite_source(caplog):
    caplog.set_level(logging.INFO, "jaxffn")
    source = batches(NUMBERS[:, None], blobs()[1])
    seen = watch(spec_of(steps=2, validation_rows=10), source, units=3)
    assert seen.model.classes == (0, 1, 2)
    assert set(seen.targets) == {0, 1, 2}
    assert len(seen.held) == 10
    assert f"Streaming {ROWS - 10:,} training rows" in caplog.text


def test_every_row_is_seen_once_an_epoch_in_a_new_order():
    seen = []

    def loss(logits, y):
        jax.debug.callback(lambda y: seen.append(np.array(y).ravel()), y)
        return (logits - y) ** 2

    spec = {"task": "regression", "train": {"epochs": 2, "batch_size": 50, "validation": 0}}
    ffn.fit(spec, batches(blobs()[0], NUMBERS + 1), loss=loss)
    first, second = (rows[rows > 0] for rows in np.split(np.concatenate(seen), 2))  # 0 pads
    for epoch in (first, second):
        np.testing.assert_array_equal(np.sort(epoch), NUMBERS + 1)
        assert abs(np.corrcoef(epoch, NUMBERS)[0, 1]) < 0.2
    assert (first != second).mean() > 0.99


@pytest.mark.parametrize("block_bytes", [1])
def test_large_batches_take_many_steps_a_call_and_the_same_rows(monkeypatch):
    calls, spec = [], spec_of(steps=40, validation=0)
    model = ffn.fit(spec, [blobs()], progress=lambda *_: calls.append(None))
    assert len(calls) == 3
    monkeypatch.setattr("jaxffn.training.batches.FEWEST_STEPS", 2)
    assert ffn.fit(spec, [blobs()]).history == model.history


@pytest.mark.parametrize("block_bytes", [4 * 50 * 600])  # an epoch is one step longer
def test_the_last_batches_of_an_epoch_are_as_mixed_as_the_rest():
    seen = []

    def loss(logits, y):
        jax.debug.callback(lambda y: seen.append(np.array(y).mean()), y)
        return (logits - y) ** 2

    x = np.linspace(0, 1, 50 * 601)
    spec = {"task": "regression", "train": {"epochs": 3, "batch_size": 50, "validation": 0}}
    ffn.fit(spec, [(x[:, None], x > 0.5)], loss=loss)
    assert 0.15 < min(seen) < max(seen) < 0.85


@pytest.mark.parametrize("seed", range(6))
def test_a_class_of_one_row_is_known_and_trained_on(seed):
    y = np.where(NUMBERS == 2900, 2, NUMBERS % 2).astype(int)
    seen = watch(spec_of(seed=seed, validation=0.6), batches(NUMBERS[:, None], y), units=3)
    assert seen.model.classes == (0, 1, 2)
    assert seen.trained[seen.targets == 2].tolist() == [2900]


def test_quantiles_come_from_a_seeded_sample_and_all_else_from_every_row():
    n = np.arange(6000.0)
    columns = {"n": n, "rare": n == 4321, "kind": np.where(n == 77, "odd", "even"), "label": n % 2}
    source, ends = tables(pa.table(columns)), pa.table(columns).take([0, 5999])

    def scaled(scale, seed=0):
        data = {"scale": scale, "columns": {"n": "number"}}
        model = fitted(spec_of(data, seed=seed), source, seed=seed)
        assert model.encoding.names == ("n", "rare", "kind=even", "kind=odd")
        return ffn.encode(model, ends)[:, 0].tolist()

    assert scaled("standard") == pytest.approx((n[[0, -1]] - n.mean()) / n.std())
    assert scaled("rank") == [-1, 1]
    assert scaled("robust") == pytest.approx([-1, 1], abs=0.08)
    assert scaled("robust") == scaled("robust") != scaled("robust", seed=1)


def test_held_rows_never_reach_the_encoding_though_the_source_shuffles():
    random = np.random.default_rng(0)

    class Shuffling:
        def __iter__(self):
            order = random.permutation(1000)
            return iter(batches(NUMBERS[order, None] ** 2, order % 2))

    spec = ffn.override(spec_of(), {"data": {}})
    seen = watch(spec, Shuffling())
    assert (len(seen.trained), len(seen.held)) == (800, 200)
    assert len({*seen.trained, *seen.held}) == 1000
    assert (seen.trained.mean(), seen.trained.std()) == pytest.approx((0, 1), abs=1e-5)


def numbered(**more):
    return tables(pa.table({"n": NUMBERS, "label": np.arange(ROWS) % 2, **more}))


def sides_of(role, values):
    """The numbers of the rows that train, validate and test, when `role` has these values."""
    data = {role: "by", "exclude": "by", "scale": "none", "target_scale": "none", "test": 0.1}
    data["backtest"] = False
    spec = ffn.override(spec_of(data), {"task": "regression"})
    seen = watch(spec, numbered(by=values, label=2 * NUMBERS))
    rest = np.setdiff1d(NUMBERS, [*seen.trained, *seen.held])
    scores = seen.model.scores["test"]  # Each row's error is its number.
    assert scores["mae"] == pytest.approx(np.mean(rest, dtype=float))
    assert scores["rmse"] == pytest.approx(np.mean(rest**2, dtype=float) ** 0.5)
    return [seen.trained, seen.held, rest]


def test_groups_stay_on_one_side():
    sides = sides_of("group", np.arange(ROWS) % 101)
    assert list(map(len, sides)) == pytest.approx([2161, 540, 300], abs=35)
    assert sum(map(len, sides)) == ROWS
    assert sum(len(set(side % 101)) for side in sides) == 101


@pytest.mark.parametrize(("period", "ends"), [(1, [2161, 2701]), (1000.5, [1001, 2001])])
def test_the_newest_rows_are_held_out(period, ends):
    sides = sides_of("time", NUMBERS // period)
    jax.tree.map(np.testing.assert_array_equal, sides, np.split(NUMBERS, ends))


def test_a_stream_is_scored_by_a_backtest_and_trained_through_its_newest_rows():
    data = {"time": "n", "scale": "none", "target_scale": "none", "test": 0.1}
    changes = {"task": "regression", "hidden": [], "output.init": "zeros"}
    spec = ffn.override(spec_of(data), changes | {"train.optimizer.learning_rate": 0})
    model = ffn.fit(spec, numbered(label=NUMBERS))  # Each row's error is its number.
    assert model.scores["test"]["mae"] == pytest.approx(NUMBERS[2701:].mean())
    assert model.scores["validation"]["mae"] == pytest.approx(NUMBERS[2161:2701].mean())
    assert model.history["loss"][0] == pytest.approx(np.mean(NUMBERS[:2701] ** 2), rel=0.01)


def test_class_and_sample_weights_multiply():
    y, weight = (NUMBERS < 300).astype(int), NUMBERS % 3
    spec = spec_of(class_weight="balanced", validation=0, batch_size=2000)
    seen = watch(spec, batches(NUMBERS[:, None], y, weight))
    np.testing.assert_array_equal(seen.trained, NUMBERS[weight > 0])
    expected = weight * np.array([3000 / (2 * 2700), 3000 / (2 * 300)])[y]
    np.testing.assert_allclose(seen.shares, expected[weight > 0] / expected.sum(), rtol=1e-6)


def test_an_ensemble_with_a_test_share():
    model = ffn.fit(spec_of({"test": 0.1}, ensemble={"folds": 3}), tables(table()))
    weights = np.asarray(model.params["layers"][0]["weights"])
    assert model.members == len(np.unique(weights[:, 0, 0])) == 3
    assert min(model.scores[kind]["accuracy"] for kind in ("validation", "test")) > 0.97


def test_own_validation_rows_leave_the_whole_stream_for_training():
    x, y = blobs()
    model = ffn.fit(spec_of(epochs=1), batches(x, y), validation=(x[::5], y[::5]))
    assert model.history["step"] == [-(-ROWS // 64)]
    assert model.scores["validation"] == pytest.approx(ffn.evaluate(model, x[::5], y[::5]))


def test_rows_without_a_target_are_counted(caplog):
    source = [{"n": [1, 2, 3], "label": labels} for labels in (["a", None, "b"], [None] * 3)]
    seen = watch(spec_of({"scale": "none"}, validation=0), source)
    assert seen.trained.tolist() == [1, 3]
    assert "Skipped 4 row(s)" in caplog.text


@pytest.mark.parametrize(
    ("spec", "arguments", "message"),
    [
        (spec_of(batch_size="full"), [batches(*blobs())], "cannot be one batch"),
        (spec_of(), [batches(*blobs()), NUMBERS], "carry their own targets"),
        (spec_of(), [iter([])], "no rows"),
        (spec_of(), [batches(*blobs(), NUMBERS * 0)], "no rows"),
        (spec_of({"time": "t"}), [numbered(t=NUMBERS * 0)], "too few"),
        (spec_of({"time": "t"}, validation_rows=9), [numbered(t=NUMBERS // 1501)], "Raise train"),
        (spec_of({}), ["rows.csv", NUMBERS], "data.stream: false"),
    ],
)
def test_refusals(spec, arguments, message):
    with pytest.raises((ffn.SpecError, ffn.DataError), match=message):
        ffn.fit(spec, *arguments)


def test_a_full_scratch_folder_is_named(monkeypatch):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    with pytest.raises(ffn.DataError, match=r"No space left.*TMPDIR"):
        ffn.fit(spec_of(), batches(*blobs()))


@pytest.mark.parametrize("scheme", ["memory", "file"])
def test_urls_work_and_keep_their_secrets(scheme, bucket, tmp_path, capsys, caplog):
    caplog.set_level(logging.DEBUG)
    root = bucket if scheme == "memory" else f"file://{tmp_path}"

    def url(name):
        return f"{root.replace('://', '://someone:hunter2@')}/{name}?token=sesame"

    with fsspec.open(f"{root}/rows.parquet", "wb") as file:
        parquet.write_table(table(), file)
    ffn.save_spec(spec_of({}), tmp_path / "spec.yaml")
    train = ["train", str(tmp_path / "spec.yaml"), "--resume", "--out", url("m"), "--data"]
    assert main([*train, url("rows.parquet")]) == main([*train, url("rows.parquet")]) == 0
    assert main([*train, url("absent.parquet")]) == 2
    assert main(["predict", url("m"), url("rows.parquet"), "--out", url("out.csv")]) == 0
    with fsspec.open(f"{root}/out.csv") as file:
        predicted = csv.read_csv(file)["prediction"].to_pylist()
    assert predicted == ffn.predict(ffn.load(url("m")), table()).tolist()

    system, folder = fsspec.core.url_to_fs(root)
    written = system.find(folder)
    assert len(written) == 4 + (scheme == "file")
    said = "".join([*capsys.readouterr(), caplog.text, *written, repr(ffn.Checkpoint(url("c")))])
    assert "is finished" in said
    for name in written:
        said += system.cat_file(name).decode("latin-1")
    assert not [secret for secret in ("someone", "hunter2", "sesame") if secret in said]


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("memory://key@b/x", "memory://b/x"),
        ("memory://key:se/cr@et@b/x?mail=a@b#c", "memory://b/x"),
        ("memory://key:se?cr#et@b/x", "memory://b/x"),
        ("file:///runs/12:30/a@b.csv", "file:///runs/12:30/a@b.csv"),
        ("plain?.csv", "plain?.csv"),
    ],
)
def test_public_locations(url, public):
    assert repr(public) in repr(ffn.Checkpoint(url))


@pytest.mark.parametrize("url", ["zip://a.csv", "simplecache::memory://a.csv"])
def test_other_schemes_are_refused(url):
    with pytest.raises(ffn.SpecError, match="must start with one of gs, s3"):
        ffn.fit(spec_of({}), url)
