"""Wide layers with `dtype: bfloat16`: beside PyTorch's autocast, or an accelerator's own limit."""

from collections.abc import Iterator
from itertools import pairwise

import jax
import jax.numpy as jnp

import jaxffn as ffn
from benchmarks import peers
from benchmarks.timing import Result, figures, per_unit, repeated
from benchmarks.workloads import Workload

WIDE = Workload("wide", (256, 1024, 1024, 1024, 10), 16_384, 1024)
HUGE = Workload("4 layers of 4,096", (4096,) * 5 + (10,), 65_536, 8192)


def measure() -> Iterator[Result]:
    work = WIDE if jax.default_backend() == "cpu" else HUGE
    x, y = work.data()

    def ours(epochs: int) -> ffn.Model:
        return ffn.fit(ffn.override(work.spec(epochs=epochs), {"dtype": "bfloat16"}), x, y)

    if work is WIDE:
        times = per_unit({"jaxffn": ours, "PyTorch": peers.pytorch(work, x, y, autocast=True)})
        detail = figures(times, 1e3 / work.steps, "ms a step")
        yield Result("fit, wide, bfloat16", detail, times["PyTorch"] / times["jaxffn"], 1)
        return
    square = jax.random.normal(jax.random.key(0), (8192, 8192), jnp.bfloat16)
    product = repeated(lambda: (square @ square).block_until_ready())
    times, sizes = per_unit({"jaxffn": ours, "product": product}), [*pairwise(work.widths)]
    needed = 2 * (3 * sum(a * b for a, b in sizes) - sizes[0][0] * sizes[0][1]) * work.rows
    rates = {"jaxffn": needed / times["jaxffn"], "one product": 2 * 8192**3 / times["product"]}
    share = rates["jaxffn"] / rates["one product"]
    yield Result(f"fit, {work.name}, bfloat16", figures(rates, 1e-12, "TFLOP/s"), share, 0.5)
