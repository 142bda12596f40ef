"""Interleaved timing, and the table of results."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from jaxffn.text import aligned

SECONDS = 0.6  # of work in each timed call


class Result(NamedTuple):
    what: str
    detail: str
    ratio: float
    target: float
    at_most: bool = False
    unit: str = "×"


def seconds(call: Callable[[], object]) -> float:
    time.sleep(0.05)  # the last contender's threads stop spinning
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def interleaved(calls: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """Each call's median seconds. The calls take turns, so that drift hits them all alike."""
    times = [{name: seconds(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(one[name] for one in times) for name in calls}


def per_unit(runs: Mapping[str, Callable[[int], object]]) -> dict[str, float]:
    """Seconds for each unit of work, from warm calls of `run(units)` that last `SECONDS`."""
    units = {}
    for name, run in runs.items():
        run(count := 1)
        while (took := seconds(lambda run=run, count=count: run(count))) < SECONDS:
            count = int(count * min(10, 1.2 * SECONDS / took)) + 1
        units[name] = count
    calls = {name: lambda run=run, name=name: run(units[name]) for name, run in runs.items()}
    return {name: took / units[name] for name, took in interleaved(calls).items()}


def repeated(call: Callable[[], object]) -> Callable[[int], None]:
    def run(count: int) -> None:
        for _ in range(count):
            call()

    return run


def figures(times: Mapping[str, float], factor: float, unit: str) -> str:
    shown = (f"{name} {float(f'{took * factor:.3g}'):,g}" for name, took in times.items())
    return f"{', '.join(shown)} {unit}"


def table(results: Iterable[Result]) -> str:
    rows = [("what", "measured", "target", "met", "detail")]
    for what, detail, ratio, target, at_most, unit in results:
        met = ratio <= target if at_most else ratio >= target
        goal = f"{'≤' if at_most else '≥'} {target:g}{unit}"
        rows.append((what, f"{ratio:.2f}{unit}", goal, "yes" if met else "NO", detail))
    return aligned(rows)
