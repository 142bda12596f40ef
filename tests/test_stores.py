"""Buckets, through a fake that fails as gcsfs, s3fs and adlfs do."""

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import jaxffn as ffn
from jaxffn import files
from jaxffn.cli.main import main

X = np.random.default_rng(0).normal(size=(60, 2))
SPEC = {"hidden": [3], "train": {"epochs": 4}}


class HttpError(Exception):
    """As gcsfs's, botocore's ClientError and Azure's HttpResponseError, it is no OSError."""


FAILURES = [
    HttpError("Invalid Credentials, 401"),
    HttpError("Backend Error at https://store.test/b/o?sig=sesame, 503"),
    OSError("Forbidden: b/bucket/o\nThe caller lacks storage.objects.get."),
    PermissionError("Access Denied"),
]


class Store(MemoryFileSystem):
    protocol, cachable = "gs", False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def _fail(self, operation):
        if operation in self.failing:
            raise self.failing[operation]

    def info(self, path, **options):
        self._fail("info")
        return super().info(path, **options)

    def _open(self, path, mode="rb", **options):
        """As with adlfs, a file that is opened to write takes the old one's place at once."""
        if "w" in mode:
            return super()._open(path, mode)
        file = super()._open(path, mode)
        file.readinto = lambda buffer: self._fail("read") or type(file).readinto(file, buffer)
        return file

    def put_file(self, local, path, **options):
        self._fail("put")
        super().put_file(local, path, **options)


@pytest.fixture
def failing(monkeypatch, tmp_path):
    """What each operation is to raise."""
    monkeypatch.setattr(Store, "failing", {}, raising=False)
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (Store(), Store._strip_protocol(url)))
    monkeypatch.chdir(tmp_path)
    yield Store.failing
    Store.store.clear()


@pytest.mark.parametrize("error", FAILURES)
@pytest.mark.parametrize("operation", ["info", "read"])
def test_a_failure_to_read_gives_its_real_cause(operation, error, failing, capsys):
    ffn.save(ffn.build("xor"), "gs://bucket/model")
    with files.writing("gs://bucket/rows.csv") as file:
        file.write(b"x1,x2\n0,1\n")
    failing[operation] = error
    model = "gs://bucket/model" if operation == "read" else "xor"
    for arguments in [model, "gs://bucket/rows.csv"], ["xor", "gs://bucket/rows.csv"]:
        assert main(["predict", *arguments]) == 2
        said = capsys.readouterr().err
        assert "gs://bucket/" in said and str(error)[:9] in said and "sesame" not in said


def test_a_checkpoint_that_cannot_be_reached_is_not_taken_for_none(failing):
    ffn.fit(SPEC, X, X[:, 0], checkpoint="gs://bucket/run")
    failing["info"] = FAILURES[1]
    with pytest.raises(OSError, match="Backend Error"):
        ffn.fit(SPEC, X, X[:, 0], checkpoint="gs://bucket/run")


def test_a_failed_checkpoint_does_not_end_the_run(failing, caplog):
    def fail_from_now(record):
        failing["put"] = FAILURES[1]

    checkpoint = ffn.Checkpoint("gs://bucket/run", every=0)
    model = ffn.fit(SPEC, X, X[:, 0], checkpoint=checkpoint, callback=fail_from_now)
    assert "Backend Error" in caplog.text
    failing.clear()
    assert ffn.fit(SPEC, X, X[:, 0], checkpoint=checkpoint).history == model.history


def test_a_broken_write_leaves_the_good_file(failing):
    ffn.save(ffn.build("xor"), "gs://bucket/model")
    with pytest.raises(KeyboardInterrupt), files.writing("gs://bucket/model") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert ffn.load("gs://bucket/model").spec.name == "xor"


def test_a_model_that_cannot_be_uploaded_is_kept(failing, monkeypatch, capsys):
    monkeypatch.setattr(files, "check_writable", lambda _: None)
    failing["put"] = FAILURES[0]
    assert main(["train", "moons", "--set", "train.steps=2", "--out", "gs://bucket/model"]) == 2
    assert "401. The model is in moons.safetensors" in capsys.readouterr().err
    assert ffn.load("moons.safetensors").history
