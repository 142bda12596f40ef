"""The one forward pass."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxffn.batch import Values
from jaxffn.errors import DataError
from jaxffn.network.params import Params, check_key, check_layers, inputs_of
from jaxffn.spec.hyperparameters import is_on
from jaxffn.spec.layers import Activation, CustomActivation, Embedding, Layer
from jaxffn.spec.schema import Spec
from jaxffn.text import Listing

Product: TypeAlias = Callable[[Array, Array], Array]
Tap: TypeAlias = Callable[[int, str, Array], Array]
"""Gets a layer's number and its "sums", "gates" or "activations", and gives what goes on."""

LAYER_NORM_EPSILON = 1e-5


def _gelu(x: Array, approximate: bool) -> Array:
    """JAX's exact form takes `erfc`, which costs a CPU several times what `erf` does."""
    return jax.nn.gelu(x) if approximate else x * (1 + jax.lax.erf(x * 0.5**0.5)) / 2


ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "linear": lambda x: x,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "softmax": jax.nn.softmax,
    "hard_sigmoid": lambda x, slope: jnp.clip(slope * x + 0.5, 0, 1),
    "step": lambda x: jnp.heaviside(jax.lax.stop_gradient(x), 0),
    "leaky_relu": lambda x, slope: jax.nn.leaky_relu(x, slope),
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "gelu": _gelu,
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "exp": jnp.exp,
    "softplus": lambda x, beta: jax.nn.softplus(beta * x) / beta,
    "sin": lambda x, frequency: jnp.sin(frequency * x),
}
"""Each takes the sums, and then its fields in the spec by name."""


class LayerTrace(NamedTuple):
    """One layer's values: `X W + b`, and what the next layer receives."""

    sums: Array
    activations: Array


@jax.tree_util.register_pytree_node_class
class Trace(Listing[LayerTrace]):
    """Each layer's values, in order."""

    def rows(self) -> list[tuple[str, ...]]:
        names = [*(f"hidden {i + 1}" for i in range(len(self) - 1)), "output"]
        show = partial(np.array2string, precision=4, threshold=40, suppress_small=True)
        each = zip(names, jax.device_get(self), strict=True)
        return [("layer", *LayerTrace._fields), *((n, *map(show, layer)) for n, layer in each)]

    def tree_flatten(self) -> tuple[list[LayerTrace], None]:
        return list(self), None

    @classmethod
    def tree_unflatten(cls, _: None, layers: Iterable[LayerTrace]) -> "Trace":
        return cls(layers)


def matmul(x: Array, weights: Array) -> Array:
    """A product in the precision of its operands, on every platform.

    Left to themselves, TPUs multiply float32 in bfloat16 and recent GPUs in TF32.
    """
    return jnp.matmul(x, weights, precision=None if x.dtype == jnp.bfloat16 else "highest")


def apply(spec: Spec, params: Params, x: ArrayLike, key: Array | None = None) -> Array:
    """The network's outputs, (..., units).

    Args:
        spec: Static under `jit`.
        params: One network's, as from `init`. Use `jax.vmap` for stacked ones.
        x: Encoded rows, (..., inputs). For rows in their own units, call the Model.
        key: Switches dropout on.
    """
    return forward(spec, params, x, key)[-1].activations


def logits(spec: Spec, params: Params, x: ArrayLike, key: Array | None = None) -> Array:
    """The last layer's sums (..., units), before its activation. Arguments are as for `apply`."""
    return forward(spec, params, x, key)[-1].sums


def trace(spec: Spec, params: Params, x: ArrayLike, key: Array | None = None) -> Trace:
    """Each layer's sums and activations (..., units), in order. Arguments are as for `apply`."""
    return Trace(forward(spec, params, x, key))


def forward(
    spec: Spec,
    params: Params,
    x: ArrayLike,
    key: Array | None,
    product: Product = matmul,
    tap: Tap = lambda layer, stage, values: values,
) -> list[LayerTrace]:
    check_layers(spec, params)
    if key is not None:
        check_key(key)
    x = _inputs(spec, params, x)
    dtype, compute = x.dtype, jnp.bfloat16 if spec.dtype == "bfloat16" else x.dtype
    if spec.embedding:
        x = embed(spec.embedding, params["embedding"], x, product)

    def summed(x: Array, weights: Array, bias: Array | None) -> Array:
        sums = product(x.astype(compute), weights.astype(compute)).astype(dtype)
        return sums if bias is None else sums + _for_each_row(bias, sums)

    traces, received = [], []
    for i, (layer, p) in enumerate(zip(spec.layers, params["layers"], strict=True)):
        received.append(x)
        if layer.layer_norm == "before":
            x = normalize(p, x)
        sums = tap(i, "sums", summed(x, p["weights"], p["bias"] if layer.bias else None))
        if not isinstance(layer, Layer):
            y = activate(spec.output_activation, sums)
        elif layer.gated:
            gates = summed(x, p["gate_weights"], p["gate_bias"] if layer.bias else None)
            y = activate(layer.activation, tap(i, "gates", gates)) * sums
        else:
            y = activate(layer.activation, normalize(p, sums) if layer.layer_norm is True else sums)
        if isinstance(layer, Layer) and key is not None and is_on(layer.dropout):
            y = jnp.where(_keep(key, i, y.shape, layer.dropout), y / (1 - layer.dropout), 0)
        if isinstance(layer, Layer) and layer.residual:
            y = received[-layer.residual] + y
        x = tap(i, "activations", y)
        traces.append(LayerTrace(sums, x))
    return traces


def activate(activation: Activation, sums: Array) -> Array:
    if isinstance(activation, CustomActivation):
        return activation.function(sums)
    return ACTIVATIONS[activation.name](sums, **{k: v for k, v in activation if k != "name"})


def embed(stage: Embedding, p: dict[str, Array], x: Array, product: Product = matmul) -> Array:
    """(..., inputs) to what the first layer receives, each value with its learned scale.

    That is the inputs but for the codes, then each number's units, and then each code's.

    Ramp k rises from -1 to 1 across the k-th of `bins` equal parts of [-1, 1], so each unit is a
    learned piecewise-linear function of its number.
    """
    numbers, bins, units = p["weights"].shape
    rows, plain = x.reshape(-1, x.shape[-1]), x.shape[-1] - len(stage.categories)
    centres = np.arange(1 - bins, bins, 2, dtype=x.dtype)[None, :, None]
    # Rows go last, which makes a few wide products out of many narrow ones.
    ramps = jnp.clip(rows[:, :numbers].T[:, None] * bins - centres, -1, 1)  # (numbers, bins, rows)
    curves = product(p["weights"].mT, ramps).reshape(numbers * units, rows.shape[0]).T
    parts = [rows[:, :plain], curves]
    if stage.categories:
        places = category_rows(jnp, stage, rows[:, plain:]).astype(jnp.int32)
        values = jnp.take(p["categories"], places, axis=0, mode="clip")
        parts.append(values.reshape(rows.shape[0], math.prod(values.shape[1:])))
    joined = jnp.concatenate(parts, axis=1) * p["scale"][None]
    return joined.reshape(*x.shape[:-1], len(p["scale"]))


def category_rows(xp: Any, stage: Embedding, codes: Values) -> Values:
    """The row of `categories` for each code (rows, columns). An unknown one gets "other"."""
    sizes = np.array(stage.categories, np.float32)[None]
    others = np.cumsum(sizes + 1, axis=1) - (sizes + 1)
    return xp.where((codes >= 0) & (codes < sizes), codes + 1, 0) + others


def _inputs(spec: Spec, params: Params, x: ArrayLike) -> Array:
    dtype = jnp.result_type(params["layers"][0]["weights"], 1.0)  # whole weights must not round x
    x, inputs = jnp.asarray(x, dtype), inputs_of(spec, params)
    if x.shape[-1:] != (inputs,):
        raise DataError(f"Expected rows of shape (..., {inputs}), but got {x.shape}.")
    return x


def _for_each_row(vector: Array, rows: Array) -> Array:
    return jnp.expand_dims(vector, range(rows.ndim - 1))


def normalize(p: dict[str, Array], sums: Array) -> Array:
    variance = sums.var(-1, keepdims=True)
    unit = jax.nn.standardize(sums, variance=variance, epsilon=LAYER_NORM_EPSILON)
    return unit * _for_each_row(p["scale"], sums) + _for_each_row(p["offset"], sums)


def _keep(key: Array, layer: int, shape: tuple[int, ...], rate: ArrayLike) -> Array:
    """A dropout mask from a hash of each position: on a CPU, threefry would dwarf the products."""
    salt = jnp.uint32(layer + 1)
    for word in jax.random.key_data(key):
        salt = _scramble(salt) ^ word
    position = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    bits = _scramble(position * jnp.uint32(0x9E3779B9) + _scramble(salt))
    return (bits >> 8).astype(jnp.int32) >= jnp.int32(rate * 2**24)


def _scramble(x: Array) -> Array:
    """MurmurHash3's finaliser: each bit of `x` flips each bit of the result half the time."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
