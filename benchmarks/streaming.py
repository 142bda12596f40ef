"""Streaming against training in memory: its speed, and its memory on a table ten times the cap.

The cap is on how far the process's peak resident memory rises above that of a process which has
trained the same network on a small file. So it covers the readers, the sample, the validation rows
and the blocks. It leaves out Python, JAX and the compiler, and the system's file cache.
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import jaxffn as ffn
from benchmarks.timing import Result

INPUTS, CLASSES = 54, 7
CAP = 250_000_000
FILES = 20
FILE_ROWS = -(-10 * CAP // (4 * INPUTS * FILES))
TIMED_ROWS, TIMED_EPOCHS = 196_608, 5


def spec_of(hidden: list[int], stream: bool, **train: Any) -> ffn.Spec:
    data = {"target": "label", "stream": stream}
    return ffn.load_spec({"task": "classification", "data": data, "hidden": hidden, "train": train})


def write_table(path: Path, rows: int) -> None:
    x = np.random.default_rng(0).standard_normal((INPUTS, rows), np.float32)
    columns = {f"x{i}": column for i, column in enumerate(x)} | {"label": x[:CLASSES].argmax(0)}
    parquet.write_table(pa.table(columns), path, use_dictionary=False)


def speed(folder: Path) -> float:
    """The whole of `fit` on the medium workload, from one file: in memory over streamed."""
    write_table(path := folder / "timed.parquet", TIMED_ROWS)

    def seconds(stream: bool, **length: int) -> float:
        spec = spec_of([256, 256], stream, batch_size=256, validation=0, **length)
        began = time.perf_counter()
        ffn.fit(spec, path)
        return time.perf_counter() - began

    for stream in (False, True):
        seconds(stream, steps=1)  # compiles
    return statistics.median(
        seconds(False, epochs=TIMED_EPOCHS) / seconds(True, epochs=TIMED_EPOCHS) for _ in range(3)
    )


def peaks(small: Path, table: Path) -> tuple[int, int]:
    """This process's peak memory after an epoch on each, with a network that is quick."""
    import jax

    jax.config.update("jax_platforms", "cpu")  # there, the blocks on the device count too
    spec = spec_of([16], True, epochs=1, batch_size=256)
    ffn.fit(spec, small)
    base = peak()
    ffn.fit(spec, table)
    return base, peak()


def peak() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux starts a child's ru_maxrss at its parent's.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def memory(folder: Path, files: int) -> tuple[int, int]:
    """The `peaks` of a fresh process, on a table of that many links to one file."""
    (table := folder / str(files)).mkdir()
    for i in range(files):
        (table / f"{i}.parquet").hardlink_to(folder / "part.parquet")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(peaks, folder / "small.parquet", table).result()


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_table(folder / "small.parquet", 5000)
        write_table(folder / "part.parquet", FILE_ROWS)
        (_, fifth), (base, whole) = memory(folder, FILES // 5), memory(folder, FILES)
        share = speed(folder)
    size = 4 * INPUTS * FILE_ROWS * FILES
    rise = f"{size / 1e9:.1f} GB table, {(whole - base) / 1e6:.0f} MB above {base / 1e6:.0f} MB"
    yield Result("streaming: table over memory used", rise, size / (whole - base), 10)
    yield Result("streaming: flat memory", "peak on a fifth of it over all", fifth / whole, 0.9)
    yield Result("streaming: speed", f"medium, {TIMED_EPOCHS} epochs, to in memory", share, 0.8)
