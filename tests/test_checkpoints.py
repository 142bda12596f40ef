"""A run that is stopped, however rudely, resumes to the bits of one that was not."""

import faulthandler
import gc
import glob
import importlib
import os
import signal
import sys
import time
import types
from contextlib import contextmanager, nullcontext

import compiling
import numpy as np
import optax
import pytest
from processes import output_of, python

import jaxffn as ffn
from jaxffn import files
from jaxffn.cli.main import main
from jaxffn.training import driver
from jaxffn.workflows import archives

X = np.random.default_rng(0).normal(size=(301, 3)).astype(np.float32)
Y = (X[:, 0] * X[:, 1] > 0).astype(int)
SPEC = ffn.load_spec(
    {
        "task": "classification",
        "hidden": [{"units": 8, "dropout": 0.1}],
        "train": {
            "epochs": 6,
            "batch_size": 16,
            "optimizer": {"name": "adam", "learning_rate": 0.03},
        },
    }
)


def saved(model, folder):
    """The model's file: its params, history, scores and snapshots, to the bit."""
    ffn.save(model, folder / "model")
    return (folder / "model").read_bytes()


def after(count, action=lambda: True):
    """A callback that acts on its `count`th call."""
    calls = iter(range(1, 10**9))
    return lambda *_: next(calls) == count and action()


def steps_in(path):
    return archives.read(path, "checkpoint")[0]["steps"]


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


@pytest.fixture
def short_strides(monkeypatch):
    """Return to the host after every step or two, so that runs stop in the middle of an epoch."""
    monkeypatch.setattr(driver, "SECONDS_A_CALL", 1e-9)


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("rows.csv", np.c_[X, Y], "%.4f", ",", header="a,b,c,y", comments="")
    ffn.save_spec(ffn.override(SPEC, {"data": {"source": "rows.csv", "target": "y"}}), "spec.yaml")
    monkeypatch.setattr("jaxffn.cli.runtime.prepare_jax", lambda _: None)
    return lambda *options: main(["train", "spec.yaml", "--out", "out", *options])


@pytest.mark.usefixtures("short_strides")
@pytest.mark.parametrize(
    ("changes", "data"),
    [
        ({"train.snapshots": 5}, (X, Y)),
        ({"train.schedule": "cosine"}, (X, Y)),
        ({"train.patience": 2, "train.epochs": 200}, (X, Y)),
        ({"train.ensemble": {"folds": 3}}, (X, Y)),
        ({"train.ensemble": {"folds": 10}, "train.patience": 2}, (X, Y)),
        ({"train.validate_every": 7}, ([(X[:100], Y[:100]), (X[100:], Y[100:])],)),
    ],
    ids=["snapshots", "schedule", "patience", "ensemble", "stacked", "stream"],
)
def test_the_same_bits_after_many_stops(changes, data, path, tmp_path):
    spec, stops = ffn.override(SPEC, changes), 0
    while True:
        try:
            model = ffn.fit(spec, *data, checkpoint=path, progress=after(4 + stops * 7, terminate))
            break
        except SystemExit as stop:
            assert stop.code == 128 + signal.SIGTERM
            stops += 1
    assert stops >= 2
    unbroken = saved(ffn.fit(spec, *data), tmp_path)
    assert saved(model, tmp_path) == unbroken
    again = ffn.fit(spec, *data, checkpoint=path, progress=lambda *_: pytest.fail("It trained."))
    assert saved(again, tmp_path) == unbroken


def test_a_callback_that_ends_the_run_leaves_it_saved(path, tmp_path):
    ffn.fit(SPEC, X, Y, checkpoint=path, callback=lambda record: record["epoch"] == 2)
    assert steps_in(path) == [32]
    epochs = []
    model = ffn.fit(SPEC, X, Y, checkpoint=path, callback=lambda r: epochs.append(r["epoch"]))
    assert epochs == [3, 4, 5, 6]
    assert saved(model, tmp_path) == saved(ffn.fit(SPEC, X, Y), tmp_path)


@pytest.mark.parametrize("data", [(X, Y), ([(X, Y)],)], ids=["arrays", "stream"])
def test_more_epochs_equal_a_longer_run(data, path, tmp_path):
    ffn.fit(ffn.override(SPEC, {"train.epochs": 2}), *data, checkpoint=path)
    longer = ffn.fit(SPEC, *data, checkpoint=path)
    assert saved(longer, tmp_path) == saved(ffn.fit(SPEC, *data), tmp_path)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"train.seed": 1}, {}, "train.seed was 0 and is now 1"),
        ({"hidden.0.units": 9}, {}, "hidden.0.units was 8 and is now 9"),
        ({"train.optimizer.learning_rate": 0.5}, {}, "learning_rate was 0.03 and is now 0.5"),
        ({"train.epochs": 2}, {}, "train.epochs was 6 and is now 2. A run's length can only grow"),
        ({}, {"optimizer": optax.sgd(0.1)}, "fit.optimizer was the spec's and is now your own"),
        ({}, {"x": X[1:], "y": Y[1:]}, "training rows was 241 and is now 240"),
        ({}, {"y": Y + 1}, r"was 1 and is now 2"),
        ({}, {"x": np.where(X[7, 1] == X, 0, X)}, "values or their order differ"),
        ({}, {"sample_weight": 1 + Y}, "values or their order differ"),
        ({}, {"x": [(X, Y)], "y": None}, "hosts that stream was 0 and is now 1"),
    ],
)
def test_any_other_change_is_refused_by_name(changes, arguments, message, path):
    ffn.fit(SPEC, X, Y, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises((ffn.SpecError, ffn.DataError), match=message):
        ffn.fit(ffn.override(SPEC, changes), **{"x": X, "y": Y} | arguments, checkpoint=path)
    assert path.read_bytes() == before


def test_a_decay_fixes_the_length(path):
    spec = ffn.override(SPEC, {"train.schedule": "cosine"})
    ffn.fit(spec, X, Y, checkpoint=path)
    with pytest.raises(ffn.SpecError, match=r"epochs was 6 and is now 9.*schedule is constant"):
        ffn.fit(ffn.override(spec, {"train.epochs": 9}), X, Y, checkpoint=path)


def test_a_changed_stream_is_refused(path):
    ffn.fit(SPEC, [(X, Y)], checkpoint=path)
    with pytest.raises(ffn.DataError, match="other data"):
        ffn.fit(SPEC, [(np.where(X[7, 1] == X, 0, X), Y)], checkpoint=path)


def test_a_damaged_checkpoint_is_named_and_kept(path):
    ffn.fit(SPEC, X, Y, checkpoint=path)
    path.write_bytes(cut := path.read_bytes()[:-9])
    with pytest.raises(ffn.ModelFileError, match=r"run\.checkpoint is truncated"):
        ffn.fit(SPEC, X, Y, checkpoint=path)
    assert path.read_bytes() == cut


def test_a_full_disk_leaves_the_last_good_checkpoint(
    path, tmp_path, fill_disk, monkeypatch, caplog
):
    fill = after(2, fill_disk)
    model = ffn.fit(SPEC, X, Y, checkpoint=ffn.Checkpoint(path, every=0), callback=fill)
    monkeypatch.undo()
    assert "No space left on device. The last good checkpoint" in caplog.text
    assert (steps_in(path), list(tmp_path.iterdir())) == ([32], [path])
    assert saved(ffn.fit(SPEC, X, Y, checkpoint=path), tmp_path) == saved(model, tmp_path)


def test_a_short_run_writes_no_checkpoint(train):
    assert train() == 0
    assert sorted(os.listdir()) == ["out", "rows.csv", "spec.yaml"]


@pytest.mark.usefixtures("short_strides")
def test_ctrl_c_then_afresh_then_resumed_then_done(train, tmp_path, monkeypatch, capsys):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert train() == 0
    unbroken = (tmp_path / "out").read_bytes()
    os.remove("out")
    with monkeypatch.context() as patch:
        ctrl_c = after(5, lambda: signal.raise_signal(signal.SIGINT))
        patch.setattr("jaxffn.cli.runtime._lines", lambda: ctrl_c)
        assert train() == 130
    assert "Stopped. The run is saved in out.checkpoint." in capsys.readouterr().err
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers

    steps = steps_in("out.checkpoint")
    assert train() == 2
    assert "unfinished run. Continue it with --resume" in capsys.readouterr().err
    assert steps_in("out.checkpoint") == steps

    for said in (f"Resuming from out.checkpoint at step {steps[0]}", "is finished"):
        assert train("--resume") == 0
        assert said in capsys.readouterr().err
        assert (tmp_path / "out").read_bytes() == unbroken
    assert train("--set", "train.seed=1") == 0  # a finished run stands in nobody's way


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs SIGHUP")
@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_hangup_saves_the_run_unless_nohup_ignores_it(is_ignored, path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if is_ignored else signal.SIG_DFL)
    hang_up = after(2, lambda: signal.raise_signal(signal.SIGHUP))
    with nullcontext() if is_ignored else pytest.raises(SystemExit, match="129"):
        ffn.fit(SPEC, X, Y, checkpoint=path, callback=hang_up)
    signal.signal(signal.SIGHUP, before)
    assert archives.read(path, "checkpoint")[0]["finished"] == is_ignored


def test_a_handler_that_python_cannot_see_comes_back(path, tmp_path):
    with open(tmp_path / "handled", "w") as file:
        faulthandler.register(signal.SIGTERM, file)
        ffn.fit(SPEC, X, Y, checkpoint=path)
        terminate()
        faulthandler.unregister(signal.SIGTERM)
    assert "terminate" in (tmp_path / "handled").read_text()


def test_training_goes_on_without_its_log(train, tmp_path):
    process = python("-m", "jaxffn", "train", "spec.yaml", "--out", "out")
    process.stdout.close()
    assert process.wait(240) == 0
    assert ffn.load(tmp_path / "out").history


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and SIGKILL")
def test_ten_kills(train, tmp_path):
    output_of(__file__)
    assert (tmp_path / "killed").read_bytes() == (tmp_path / "unbroken").read_bytes()
    assert not list(tmp_path.glob("*.partial"))


def kill_again_and_again():
    """Each run is a fork, made before JAX starts, so that only one of them pays for the imports."""
    for module in ("cli.commands", "cli.runtime", "tables.formats", "workflows.fitting"):
        importlib.import_module(f"jaxffn.{module}")
    compiling.optimise(False)
    gc.freeze()

    def start(out, cut=None, seconds_a_call=0.2):
        if child := os.fork():
            return child
        driver.SECONDS_A_CALL = seconds_a_call
        if cut is not None:
            die_while_writing(*cut)
        options = ["--resume", "--checkpoint-every", "0"] * (out == "killed")
        os._exit(main(["train", "spec.yaml", "--set", "train.epochs=1000", "--out", out, *options]))

    def step():
        return steps_in("killed.checkpoint")[0] if os.path.exists("killed.checkpoint") else 0

    assert os.waitpid(start("unbroken"), 0)[1] == 0
    random = np.random.default_rng(0)
    for kill in range(10):
        before, cut = step(), (random.integers(2, 9), random.random()) if kill % 3 == 1 else None
        child, goal = start("killed", cut, 1e-9), before + random.integers(1, 20)
        if not cut:
            while step() < goal:
                assert os.waitpid(child, os.WNOHANG) == (0, 0)
                time.sleep(0.003)
            time.sleep(random.random() * 0.003)
            os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert step() > before
        assert not cut or glob.glob("killed.checkpoint.*.partial")
    assert os.waitpid(start("killed"), 0)[1] == 0


def die_while_writing(count, share):
    """Be killed when that share of the `count`th checkpoint has reached its file."""
    due, writing = after(count), files.writing

    @contextmanager
    def cut_short(location):
        def write(content):
            if not due():
                return file.write(content)
            file.write(content[: int(share * len(content))])
            file.flush()
            return os.kill(os.getpid(), signal.SIGKILL)

        with writing(location) as file:
            yield types.SimpleNamespace(write=write)

    files.writing = cut_short


if __name__ == "__main__":
    kill_again_and_again()
