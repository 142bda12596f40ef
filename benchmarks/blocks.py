"""Eight residual blocks, `x + W2 gelu(W1 LN(x))`, beside the same network written by hand."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

import jaxffn as ffn
from benchmarks.peers import scanned
from benchmarks.timing import Result, figures, per_unit
from benchmarks.workloads import Workload

BLOCKS = 8
SIZES = (Workload("narrow", (20, 32, 3), 8192, 64), Workload("wide", (54, 128, 7), 8192, 256))
"""The middle width is that of the residual stream. A block is four times as wide inside."""


def measure() -> Iterator[Result]:
    for work in SIZES:
        x, y = work.data()
        loops = {name: scanned(work, x, y, *_by_hand(work, name)) for name in ("unrolled", "scan")}
        times = per_unit({"jaxffn": _ours(work, x, y), **loops})
        ratio = min(times[name] for name in loops) / times["jaxffn"]
        detail = figures(times, 1e6 / work.steps, "µs a step")
        yield Result(f"{BLOCKS} residual blocks, {work.name}, against scan", detail, ratio, 1)


def _ours(work: Workload, x, y):
    width = work.widths[1]
    block = [
        {"units": 4 * width, "activation": "gelu", "layer_norm": "before"},
        {"units": width, "activation": "linear", "residual": 2},
    ]
    changes = {"hidden": [{"units": width, "activation": "linear"}, *block * BLOCKS]}
    return lambda epochs: ffn.fit(ffn.override(work.spec(epochs=epochs), changes), x, y)


def _by_hand(work: Workload, over_blocks: str):
    """The first params and the network, whose blocks are a Python loop or a `scan` themselves."""
    inputs, width, classes = work.widths
    keys = iter(jax.random.split(jax.random.key(0), 2 * BLOCKS + 2))

    def dense(*shape):
        return jax.nn.initializers.glorot_uniform()(next(keys), shape), jnp.zeros(shape[1])

    def block(x, params):
        (scale, offset), (w1, b1), (w2, b2) = params
        inner = (jax.nn.standardize(x) * scale + offset) @ w1 + b1
        return x + jax.nn.gelu(inner, approximate=False) @ w2 + b2, None

    def network(params, x):
        (w_in, b_in), blocks, (w_out, b_out) = params
        x = x @ w_in + b_in
        if over_blocks == "scan":
            return jax.lax.scan(block, x, blocks)[0] @ w_out + b_out
        for own in blocks:
            x, _ = block(x, own)
        return x @ w_out + b_out

    norm = jnp.ones(width), jnp.zeros(width)
    blocks = [(norm, dense(width, 4 * width), dense(4 * width, width)) for _ in range(BLOCKS)]
    if over_blocks == "scan":
        blocks = jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)
    return (dense(inputs, width), blocks, dense(width, classes)), network
