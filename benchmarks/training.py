"""The whole call `ffn.fit(spec, x, y)`, beside the peers."""

from collections.abc import Iterator

import jax

import jaxffn as ffn
from benchmarks import peers
from benchmarks.timing import Result, figures, per_unit
from benchmarks.workloads import WORKLOADS, Workload

AGAINST_LOOPS = {"toy": 5, "small": 1.7, "medium": 1.25, "large": 1.1}
AGAINST_FRAMEWORKS = {"toy": 50, "small": 12, "medium": 1.5, "large": 1.3}


def measure() -> Iterator[Result]:
    for work in WORKLOADS:
        if jax.default_backend() == "cpu":
            yield from _on_cpu(work)
        else:
            yield from _on_accelerator(work, validates=False)
            yield from _on_accelerator(work, validates=True)


def _result(work: Workload, times: dict, against: str, names: list[str], target: float) -> Result:
    shown = {name: times[name] for name in ("jaxffn", *names)}
    ratio = min(times[name] for name in names) / times["jaxffn"]
    detail = figures(shown, 1e6 / work.steps, "µs a step")
    return Result(f"fit, {work.name}, against {against}", detail, ratio, target)


def _on_cpu(work: Workload) -> Iterator[Result]:
    x, y = work.data()
    usual = {
        "scikit-learn": peers.scikit_learn(work, x, y),
        "PyTorch": peers.pytorch(work, x, y),
        "Keras": peers.keras(work, x, y),
    }
    tuned = {
        "Keras at 32 steps a call": peers.keras(work, x, y, 32),
        "scan": peers.scan_by_hand(work, x, y),
    }
    times = per_unit({"jaxffn": lambda n: ffn.fit(work.spec(epochs=n), x, y), **usual, **tuned})
    yield _result(work, times, "tuned loops", list(tuned), AGAINST_LOOPS[work.name])
    yield _result(work, times, "frameworks", list(usual), AGAINST_FRAMEWORKS[work.name])


def _on_accelerator(work: Workload, validates: bool) -> Iterator[Result]:
    """A small job would go to the CPU unasked, so it is timed on the card too."""
    (x, y), held = work.data(), work.data(work.rows // 4) if validates else None
    runs = {
        "jaxffn": lambda n: ffn.fit(work.spec(epochs=n), x, y, validation=held),
        "on the card": lambda n: ffn.fit(work.spec(epochs=n), x, y, validation=held, devices=1),
        "scan": peers.scan_by_hand(work, x, y, held),
    }
    if jax.default_backend() == "gpu":
        runs["PyTorch's CUDA graph"] = peers.pytorch_graph(work, x, y, held)
    times = per_unit(runs)
    work = work._replace(name=f"{work.name}, validated" if validates else work.name)
    yield _result(work, times, "itself on the card", ["on the card"], 0.9)
    for name in list(runs)[2:]:
        is_doubled = name != "scan" and work.name in ("toy", "small")
        yield _result(work, times, name, [name], 2 if is_doubled else 1)
