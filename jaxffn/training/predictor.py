"""Runs a network over any number of encoded rows, with a few compiled sizes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from jax import Array

from jaxffn.batch import Categories, dense
from jaxffn.network.heads import Outcome, estimates, head_of, objective_losses
from jaxffn.network.params import Params, count_in_use, dtype_of, row_values
from jaxffn.spec.fields import Path
from jaxffn.spec.hyperparameters import architecture, bind, for_prediction, hyperparameters
from jaxffn.spec.schema import Spec
from jaxffn.training import kernels
from jaxffn.training.devices import (
    WORTH_AN_ACCELERATOR,
    bucket,
    cores,
    host_cpu,
    local_devices,
    portable,
)

Result: TypeAlias = Literal["estimate", "answer", "decision"]
"""What is wanted of each row, in a Head's terms."""

CACHED_VALUES = 2**16  # a chunk's widest layer stays in a core's cache
WORTH_A_THREAD = 2e7  # arithmetic
OBJECTIVE_ROWS = 1024  # in one call


class Predictor:
    """One network, or with `shares` an ensemble's stacked members."""

    def __init__(
        self,
        spec: Spec,
        params: Params,
        shares: Sequence[float] | None = None,
        categories: Categories = (),
    ) -> None:
        network = for_prediction(spec)
        values = {path: value for path, value in hyperparameters(network) if "activation" in path}
        self.dtype = dtype_of(spec)
        self._network, self._paths = architecture(network), tuple(values)
        self._categories, self._objective = categories, None
        if spec.objective and spec.objective.function:
            self._objective = network.model_copy(update={"loss": spec.loss})
        self._arguments = (
            np.array(list(values.values()), self.dtype),
            jax.tree.map(np.asarray, params),
            None if shares is None else np.array(shares, self.dtype),
        )
        self._flops = 2 * count_in_use(spec) * len(shares or [1])
        on_cpu = jax.default_backend() == "cpu"
        room = CACHED_VALUES if on_cpu else 256 * CACHED_VALUES
        rows = max(room // max(32, sum(filter(None, categories)), *row_values(spec)), 64)
        self._chunk = 2 ** (rows.bit_length() - 1)
        self._is_ensemble = shares is not None
        self._calls: dict[tuple[Result, Any, bool], tuple[Callable[..., Array], list[Array]]] = {}
        self._cpu = (jax.process_count() == 1 and kernels.blocking_cpu()) or host_cpu()
        self._devices = [self._cpu] if on_cpu else local_devices(None)
        self._is_float64 = self.dtype == np.float64

    def __call__(
        self, x: np.ndarray, result: Result, codes: Any = None, devices: int | None = None
    ) -> np.ndarray:
        """`x` is the network's inputs or, with `codes`, a Batch's numbers."""
        if self._is_float64:
            dtype_of(self._network)  # 64-bit mode may have been left since
        present = self._devices if devices is None else local_devices(devices)
        if len(x) <= self._chunk:
            is_small = devices is None and len(x) * self._flops < WORTH_AN_ACCELERATOR
            return self._run(x, codes, result, self._cpu if is_small else present[0])
        # Several chunks to a call, so that calling costs little beside the work.
        size = self._chunk * (32 if self._chunk * self._flops < WORTH_A_THREAD / 32 else 8)
        whole = len(x) // size * size
        # An ensemble's chunk is work enough, and each further size would take long to compile.
        one_size = self._is_ensemble and self._chunk * self._flops > WORTH_A_THREAD / 2
        whole = 0 if one_size else whole
        cuts = [*range(0, whole, size), *range(whole, len(x), self._chunk), len(x)]
        parts = [slice(start, stop) for start, stop in pairwise(cuts)]
        repeated = len(parts) * self._chunk - len(x) if one_size else 0
        parts[-1] = slice(parts[-1].start - repeated, len(x))

        def run(number: int, rows: slice) -> np.ndarray:
            own = None if codes is None else codes[rows]
            return self._run(x[rows], own, result, present[number % len(present)])

        workers = devices or (cores() if present[0].platform == "cpu" else len(present))
        is_large = devices or len(x) * self._flops > WORTH_A_THREAD
        each: Any = _threads().map if workers > 1 and is_large else map
        *results, last = each(portable(run), range(len(parts)), parts)
        return np.concatenate([*results, last[repeated:]])

    def outcome(self, x: np.ndarray, codes: Any, y: np.ndarray, weight: np.ndarray) -> Outcome:
        """With each row's loss by the user's objective, if the spec holds one."""
        outcome = Outcome(self(x, "estimate", codes).astype(float), y, weight.astype(float))
        if self._objective is None:
            return outcome
        y, (_, params, shares), parts = head_of(self._objective).as_trained(y), self._arguments, []
        y = y.astype(self.dtype) if y.dtype.kind == "f" else y
        size = min(bucket(len(x)), OBJECTIVE_ROWS)
        for start in range(0, len(x), size):
            rows = np.arange(start, start + size) % len(x)  # real rows fill the last batch
            inputs = x[rows] if codes is None else dense(np, x[rows], codes[rows], self._categories)
            parts.append(_objective_losses()(self._objective, params, shares, inputs, y[rows]))
        return outcome._replace(losses=np.concatenate(parts, dtype=float)[: len(x)])

    def _run(self, x: np.ndarray, codes: Any, result: Result, device: Any) -> np.ndarray:
        if codes is not None:
            x = dense(np, x, codes, self._categories)
        rows = len(x)
        is_short = rows < self._chunk
        key = result, device, is_short
        if key not in self._calls:
            leaves, tree = jax.tree.flatten(jax.device_put(self._arguments, device))
            how = device.platform, "once" if is_short else "serial"
            call = _compiled(self._network, self._paths, tree, result, self._chunk, how)
            self._calls[key] = call, leaves
        call, leaves = self._calls[key]
        if is_short and rows != 1:
            size = 8
            while size < rows:
                size *= 8
            x = np.concatenate([x, np.zeros((min(size, self._chunk) - rows, x.shape[1]), x.dtype)])
        return np.asarray(call(x, *leaves))[:rows]


@lru_cache(maxsize=64)
def _compiled(
    network: Spec, paths: tuple[Path, ...], tree: Any, result: Result, chunk: int, how: Any
) -> Callable[..., Array]:
    def predict(x: Array, *leaves: Array) -> Array:
        values, params, shares = jax.tree.unflatten(tree, leaves)
        spec = bind(network, {path: values[i] for i, path in enumerate(paths)})
        head = head_of(spec)

        def of_chunk(x: Array) -> Array:
            estimate = estimates(spec, params, shares, x, kernels.matmul)
            if result == "estimate":
                return estimate
            return head.answer(estimate) if result == "answer" else head.decide(estimate)

        if len(x) <= chunk:
            return of_chunk(x)
        results = jax.lax.map(of_chunk, x.reshape(-1, chunk, x.shape[1]))
        return results.reshape(len(x), *results.shape[2:])

    return jax.jit(predict, compiler_options=kernels.options(*how))


@cache
def _objective_losses() -> Callable[..., Array]:
    def losses(spec: Spec, params: Params, shares: Array | None, x: Array, y: Array) -> Array:
        """An ensemble's are the mean of its members'."""
        if shares is None:
            return objective_losses(spec, params, x, y)
        each = jax.lax.map(lambda own: objective_losses(spec, own, x, y), params)
        return (each * shares[:, None]).sum(0)

    return kernels.compiled_once(losses)


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(cores(), jax.local_device_count()))
