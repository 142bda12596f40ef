"""Other Python processes for the tests of imports, devices, hosts and kills."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    """Start Python on the CPU, where it can import jaxffn and the tests."""
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths, "JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def ended(*processes):
    """Each one's exit status and output. None outlives the call."""
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
        return [(p.returncode, output) for p, output in zip(processes, outputs, strict=True)]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def output_of(*arguments):
    """What a Python that must succeed prints."""
    ((status, output),) = ended(python(*arguments))
    assert status == 0, output
    return output


def wait_for(condition, *processes):
    """Return once the condition holds, or one of the processes has ended."""
    deadline = time.monotonic() + 240
    while not condition() and all(process.poll() is None for process in processes):
        assert time.monotonic() < deadline
        time.sleep(0.002)
