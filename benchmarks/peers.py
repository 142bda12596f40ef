"""The same training in other libraries. Each returns a function that trains for some epochs."""

import os
import warnings
from collections.abc import Callable
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.workloads import Workload

Trainer = Callable[[int], object]


def scikit_learn(work: Workload, x: np.ndarray, y: np.ndarray) -> Trainer:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    warnings.simplefilter("ignore", ConvergenceWarning)
    settings = {"alpha": 0, "batch_size": work.batch, "n_iter_no_change": 10**9}
    return lambda epochs: MLPClassifier(work.widths[1:-1], max_iter=epochs, **settings).fit(x, y)


def pytorch(work: Workload, x: np.ndarray, y: np.ndarray, mode: str | None = None) -> Trainer:
    """With fused Adam; eager, or compiled in the given mode."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = [m for n in pairwise(work.widths) for m in (torch.nn.Linear(*n), torch.nn.ReLU())]
    network = torch.nn.Sequential(*layers[:-1]).to(device)
    adam = torch.optim.Adam(network.parameters(), fused=True)

    def loss(x, y):
        return torch.nn.functional.cross_entropy(network(x), y)

    loss = torch.compile(loss, mode=mode, dynamic=False) if mode else loss

    def train(epochs: int) -> float:
        rows, labels = torch.from_numpy(x).to(device), torch.from_numpy(y).to(device)
        for _ in range(epochs):
            for batch in torch.randperm(len(rows), device=device).split(work.batch):
                adam.zero_grad()
                value = loss(rows[batch], labels[batch])
                value.backward()
                adam.step()
        return value.item()

    return train


def keras(work: Workload, x: np.ndarray, y: np.ndarray, steps_a_call: int = 1) -> Trainer:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    hidden = [keras.layers.Dense(units, "relu") for units in work.widths[1:-1]]
    model = keras.Sequential([*hidden, keras.layers.Dense(work.widths[-1])])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(), loss, steps_per_execution=steps_a_call)
    return lambda epochs: model.fit(x, y, work.batch, epochs, verbose=0)


def scan_by_hand(work: Workload, x: np.ndarray, y: np.ndarray) -> Trainer:
    draw = jax.nn.initializers.glorot_uniform()
    first = [(draw(jax.random.key(0), n), jnp.zeros(n[1])) for n in pairwise(work.widths)]

    def network(params, x):
        for weights, bias in params[:-1]:
            x = jax.nn.relu(x @ weights + bias)
        return x @ params[-1][0] + params[-1][1]

    return scanned(work, x, y, first, network)


def scanned(work: Workload, x: np.ndarray, y: np.ndarray, first, network: Callable) -> Trainer:
    """What a JAX programmer would write: one jitted `scan` for each epoch."""
    adam = optax.adam(1e-3)

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(network(params, x), y).mean()

    @jax.jit
    def epoch(state, number, x, y):
        def step(state, batch):
            params, moments = state
            updates, moments = adam.update(jax.grad(loss)(params, x[batch], y[batch]), moments)
            return (optax.apply_updates(params, updates), moments), None

        order = jax.random.permutation(jax.random.key(number), len(x))
        return jax.lax.scan(step, state, order.reshape(-1, work.batch))[0]

    def train(epochs: int) -> object:
        state, data = (first, adam.init(first)), jax.device_put((x, y))
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            for number in range(epochs):
                state = epoch(state, number, *data)
        return jax.block_until_ready(state)

    return train
