"""Tests are stricter than use: warnings fail, and arrays never broadcast across ranks."""

import errno
import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers already fill the cores

import compiling
import jax
import pytest
from hypothesis import settings
from jax.experimental.compilation_cache import compilation_cache

compiling.optimise(False)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _optimised(request):
    if is_marked := request.node.get_closest_marker("optimised"):
        compiling.optimise(True)
    yield
    if is_marked:
        compiling.optimise(False)


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    """The command line keeps compiled code; the tests must not touch the user's."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


_SET_BY_THE_COMMAND_LINE = (
    "jax_enable_x64",
    "jax_compilation_cache_dir",
    "jax_persistent_cache_min_compile_time_secs",
)


@pytest.fixture(autouse=True)
def _own_jax_settings():
    """A command that is run in process must not change JAX for the tests after it."""
    before = {name: jax.config.values[name] for name in _SET_BY_THE_COMMAND_LINE}
    yield
    if changed := [name for name in before if jax.config.values[name] != before[name]]:
        for name in changed:
            jax.config.update(name, before[name])
        compilation_cache.reset_cache()


@pytest.fixture
def fill_disk(monkeypatch):
    """A function after which no write can be finished."""

    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    return lambda: monkeypatch.setattr(os, "fsync", fail)


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles."""
    seen = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)
