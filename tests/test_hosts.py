"""Two real processes on the loopback address train as one."""

import os
import pickle
import signal
import socket
import sys
from functools import partial
from pathlib import Path

import compiling
import jax
import numpy as np
import pytest
from processes import ended, python, wait_for

import jaxffn as ffn
from jaxffn.cli.main import main, parser
from jaxffn.cli.runtime import joined
from jaxffn.workflows import archives

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(203, 3)).astype(np.float32).round(3)
Y = X.argmax(1)
WEIGHT = RANDOM.uniform(0.1, 3, len(X))
SPEC = ffn.load_spec(
    {
        "task": "classification",
        "hidden": [{"units": 7, "activation": "tanh"}],
        "train": {
            "optimizer": {"name": "sgd", "learning_rate": 0.3},
            "steps": 20,
            "batch_size": 37,
        },
    }
)
# Every step takes all the rows, so the result cannot depend on which host holds which.
WHOLE = ffn.override(SPEC, {"train.batch_size": 1000, "train.validation": 0})
FILES = ffn.override(
    SPEC, {"data": {"source": "rows", "target": "y", "stream": True}, "train.steps": 200}
)
SPLIT = ffn.override(FILES, {"train.batch_size": 1000, "train.steps": 20})
PATIENT = ffn.override(FILES, {"train.steps": 100_000, "train.patience": 1})
VARIANTS = [{"train.linear_start": True}, {"train.average": 0.5}]
RACE = ffn.override(SPEC, {"train.ensemble": {"folds": 3, "budget": 80, "variants": VARIANTS}})


def halfway(record):
    return record["step"] == 10


def two(*arguments, folders):
    """Start both hosts, each in its own folder."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        job = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2]
    return [
        python(*arguments, *job, "--process-index", index, cwd=folder)
        for index, folder in enumerate(folders)
    ]


def as_a_host():
    """All that needs no fresh start happens in one job, since starting is slow."""
    compiling.optimise(False)
    with joined(parser().parse_args(["train", "-", *sys.argv[1:]])):
        host, results = jax.process_index(), {}

        def fit(name, *arguments, **options):
            try:
                model = ffn.fit(*arguments, **options)
                results[name] = jax.device_get(model.params), model.history, model.classes
            except (ffn.SpecError, ffn.DataError) as error:
                results[name] = str(error)

        fit("rows", SPEC, X, Y, sample_weight=WEIGHT)
        mine = (Y == 2) == host
        fit("unequal", WHOLE, [(X[mine], Y[mine], WEIGHT[mine])])
        fit("empty", WHOLE, iter([(X, Y, WEIGHT)] * host))
        fit("race", RACE, iter([(X, Y)] * host))
        fit("patience", PATIENT)
        fit("callback", SPEC, X, Y, callback=lambda record: host == 1 and record["epoch"] == 2)
        fit("other rows", SPEC, X + host, Y)
        fit("other spec", ffn.override(SPEC, {"train.steps": 20 + host}), X, Y)
        fit("unbroken", FILES)
        try:
            stop = lambda record: host and record["epoch"] == 3 and signal.raise_signal(15)  # noqa: E731
            fit("stopped", FILES, checkpoint="checkpoint", callback=stop)
        except SystemExit as exit:
            results["stopped"] = exit.code
        fit("resumed", FILES, checkpoint="checkpoint")
        fit("from one", SPLIT, checkpoint="from-one")
        fit("halfway", SPLIT, checkpoint="from-two", callback=halfway)
        fit("split", SPLIT)
        Path("results").write_bytes(pickle.dumps(results))


def folders_in(root):
    """One for each host. The second host's file is the smaller, and alone has the last class."""
    for name in "01":
        (root / name / "rows").mkdir(parents=True)
        for part, rows in enumerate([Y < 2, Y == 2]):
            lines = [
                f"{a},{b},{c},{'pqr'[y]}" for (a, b, c), y in zip(X[rows], Y[rows], strict=True)
            ]
            (root / name / "rows" / f"{part}.csv").write_text("\n".join(["a,b,c,y", *lines]))
        ffn.save_spec(FILES, root / name / "spec.yaml")
    return root / "0", root / "1"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = folders_in(tmp_path_factory.mktemp("hosts"))
    ffn.fit(SPLIT, folders[0] / "rows", checkpoint=folders[0] / "from-one", callback=halfway)
    for status, output in ended(*two(__file__, folders=folders)):
        assert status == 0, output
    return folders


@pytest.fixture(scope="module")
def results(folders):
    """The first host's results, which must be the second's to the bit."""
    first, second = (pickle.loads((folder / "results").read_bytes()) for folder in folders)
    np.testing.assert_equal(first, second)
    return first


@pytest.mark.parametrize(("name", "spec"), [("rows", SPEC), ("unequal", WHOLE), ("empty", WHOLE)])
def test_two_hosts_take_the_steps_of_one(results, name, spec):
    one = ffn.fit(spec, X, Y, sample_weight=WEIGHT)
    expected = one.params, one.history, one.classes
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-5), results[name], expected)


def test_hosts_agree_on_the_classes_and_on_when_to_stop(results):
    _, history, classes = results["patience"]
    assert classes == ("p", "q", "r")
    assert np.argmin(history["validation_loss"]) == len(history["step"]) - 2
    assert results["callback"][1]["epoch"] == [1, 2]


def test_hosts_agree_on_a_linear_start_and_on_who_wins_a_race(results):
    _, history, _ = results["race"]  # which is the same on both
    assert {0, 1} <= set(history["fold"])


def test_hosts_that_differ_are_refused(results):
    assert "Host 1 has other rows than host 0" in results["other rows"]
    assert "train.steps was 20 and is now 21" in results["other spec"]


def test_a_signal_to_one_host_stops_both_and_they_resume_from_the_firsts_file(results, folders):
    assert results["stopped"] == 128 + signal.SIGTERM
    np.testing.assert_equal(results["resumed"], results["unbroken"])
    assert [(folder / "checkpoint").exists() for folder in folders] == [True, False]


def test_a_streamed_run_resumes_on_more_hosts_and_on_fewer(results, folders):
    rows = folders[0] / "rows"
    fewer = ffn.fit(SPLIT, rows, checkpoint=folders[0] / "from-two")
    for model, expected in [(fewer, results["split"]), (ffn.fit(SPLIT, rows), results["from one"])]:
        close = partial(np.testing.assert_allclose, atol=1e-5)
        jax.tree.map(close, (model.params, model.history), expected[:2])


def test_when_one_host_dies_the_other_says_so_and_both_resume(tmp_path):
    first, second = folders = folders_in(tmp_path)
    train = ["-m", "jaxffn", "train", "spec.yaml", "--data", "rows", "--out", "model", "--resume"]
    endless = ["--set", "train.steps=1000000", "--set", "train.validate_every=1"]
    hosts = two(*train, *endless, "--checkpoint-every", 0, folders=folders)
    try:
        wait_for((first / "model.checkpoint").exists, *hosts)
    finally:
        hosts[1].kill()
        (status, output), _ = ended(*hosts)
    assert status == 1, output
    assert "has failed. Start them all again with --resume." in output

    steps = archives.read(first / "model.checkpoint", "checkpoint")[0]["steps"][0] + 10
    hosts = two(*train, *endless, "--set", f"train.steps={steps}", folders=folders)
    (status, output), (other_status, other_output) = ended(*hosts)
    assert (status, other_status) == (0, 0), output + other_output
    assert "Resuming" in output and "Wrote model" in output and "Wrote" not in other_output
    assert ffn.load(first / "model").history["step"] == list(range(1, steps + 1))
    assert sorted(os.listdir(second)) == ["rows", "spec.yaml"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--distributed"], "--distributed found no cluster (no address). Give --coordinator"),
        (["--processes", "2"], "Give --coordinator"),
        (["--coordinator", "127.0.0.1:1", "--processes", "2", "--process-index", "2"], "below"),
    ],
)
def test_a_job_that_cannot_be_joined(options, message, tmp_path, monkeypatch, capsys):
    def initialize():
        raise ValueError("no address")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    assert main(["train", str(folders_in(tmp_path)[0] / "spec.yaml"), *options]) == 2
    assert message in capsys.readouterr().err


if __name__ == "__main__":
    as_a_host()
