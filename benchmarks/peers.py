"""The same training in other libraries. Each returns a function that trains for some epochs."""

import os
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.workloads import Workload

Trainer = Callable[[int], object]
Held = tuple[np.ndarray, np.ndarray] | None
"""Rows whose loss is taken after each epoch."""


def scikit_learn(work: Workload, x: np.ndarray, y: np.ndarray) -> Trainer:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    warnings.simplefilter("ignore", ConvergenceWarning)
    settings = {"alpha": 0, "batch_size": work.batch, "n_iter_no_change": 10**9}
    return lambda epochs: MLPClassifier(work.widths[1:-1], max_iter=epochs, **settings).fit(x, y)


def _torch_network(work: Workload):
    import torch

    layers = [m for n in pairwise(work.widths) for m in (torch.nn.Linear(*n), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers[:-1])


def pytorch(work: Workload, x: np.ndarray, y: np.ndarray, autocast: bool = False) -> Trainer:
    """On the CPU, with fused Adam."""
    import torch

    network, rows, labels = _torch_network(work), torch.from_numpy(x), torch.from_numpy(y)
    adam = torch.optim.Adam(network.parameters(), fused=True)
    precision = partial(torch.autocast, "cpu", torch.bfloat16) if autocast else nullcontext

    def train(epochs: int) -> None:
        for _ in range(epochs):
            for batch in torch.randperm(len(rows)).split(work.batch):
                adam.zero_grad()
                with precision():
                    loss = torch.nn.functional.cross_entropy(network(rows[batch]), labels[batch])
                loss.backward()
                adam.step()

    return train


def pytorch_graph(work: Workload, x: np.ndarray, y: np.ndarray, held: Held = None) -> Trainer:
    """On a GPU, with the whole step in one CUDA graph: taking the batch, both passes and Adam."""
    import torch

    network, cross_entropy = _torch_network(work).cuda(), torch.nn.functional.cross_entropy
    adam = torch.optim.Adam(network.parameters(), fused=True, capturable=True)
    rows, labels = torch.from_numpy(x).cuda(), torch.from_numpy(y).cuda()
    held = held and [torch.from_numpy(part).cuda() for part in held]
    order = torch.arange(work.rows, device="cuda").reshape(-1, work.batch)
    number = torch.zeros(1, dtype=torch.long, device="cuda")

    def step() -> None:
        batch = order.index_select(0, number)[0]
        cross_entropy(network(rows[batch]), labels[batch]).backward()
        adam.step()
        number.add_(1)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # a capture must follow some steps on another stream
        for _ in range(3):
            adam.zero_grad()
            step()
    torch.cuda.current_stream().wait_stream(side)
    adam.zero_grad()
    with torch.cuda.graph(graph):
        step()

    def train(epochs: int) -> None:
        rows.copy_(torch.from_numpy(x))  # as the others' rows are copied in each call
        for _ in range(epochs):
            order.copy_(torch.randperm(work.rows, device="cuda").reshape(order.shape))
            number.zero_()
            for _ in range(work.steps):
                graph.replay()
            if held:
                with torch.no_grad():
                    cross_entropy(network(held[0]), held[1])
        torch.cuda.synchronize()

    return train


def keras(work: Workload, x: np.ndarray, y: np.ndarray, steps_a_call: int = 1) -> Trainer:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    hidden = [keras.layers.Dense(units, "relu") for units in work.widths[1:-1]]
    model = keras.Sequential([*hidden, keras.layers.Dense(work.widths[-1])])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(), loss, steps_per_execution=steps_a_call)
    return lambda epochs: model.fit(x, y, work.batch, epochs, verbose=0)


def scan_by_hand(work: Workload, x: np.ndarray, y: np.ndarray, held: Held = None) -> Trainer:
    draw = jax.nn.initializers.glorot_uniform()
    first = [(draw(jax.random.key(0), n), jnp.zeros(n[1])) for n in pairwise(work.widths)]

    def network(params, x):
        for weights, bias in params[:-1]:
            x = jax.nn.relu(x @ weights + bias)
        return x @ params[-1][0] + params[-1][1]

    return scanned(work, x, y, first, network, held)


def scanned(
    work: Workload, x: np.ndarray, y: np.ndarray, first, network: Callable, held: Held = None
) -> Trainer:
    """What a JAX programmer would write: one jitted `scan` for each epoch."""
    adam = optax.adam(1e-3)

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(network(params, x), y).mean()

    @jax.jit
    def epoch(state, number, x, y, held):
        def step(state, batch):
            params, moments = state
            updates, moments = adam.update(jax.grad(loss)(params, x[batch], y[batch]), moments)
            return (optax.apply_updates(params, updates), moments), None

        order = jax.random.permutation(jax.random.key(number), len(x))
        state, _ = jax.lax.scan(step, state, order.reshape(-1, work.batch))
        return state, held and loss(state[0], *held)

    def train(epochs: int) -> object:
        state, data = (first, adam.init(first)), jax.device_put((x, y, held))
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            for number in range(epochs):
                state, _ = epoch(state, number, *data)
        return jax.block_until_ready(state)

    return train
