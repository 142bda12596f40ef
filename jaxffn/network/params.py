"""Params: their shapes, their first values, their penalties, and their form as matrices."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxffn.errors import SpecError, host_memory
from jaxffn.spec.hyperparameters import is_on
from jaxffn.spec.layers import Dense, Embedding, Initializer, Scaled, Sin
from jaxffn.spec.schema import Spec


class Params(TypedDict):
    """A network's numbers, as a plain dict. An ensemble's have a leading axis of members."""

    layers: list[dict[str, Array]]
    """`weights` (inputs, units) and `bias` (units,). Layer norm adds `scale` and `offset`, and a
    gate `gate_weights` and `gate_bias`."""
    embedding: NotRequired[dict[str, Array]]
    """`weights` (numbers, bins, units), any `categories` (rows, category_units), and a `scale`
    for each value that the first layer receives."""
    extra: NotRequired[Any]
    """Any pytree of the user's, for an objective to learn beside the network."""


MATRICES, _BIASES = ("weights", "gate_weights"), ("bias", "gate_bias")


def dtype_of(spec: Spec) -> np.dtype[Any]:
    """The type of the params."""
    if spec.dtype == "float64" and not jax.enable_x64.value:
        raise SpecError(
            "dtype: float64 needs JAX's 64-bit mode. Set JAX_ENABLE_X64=1, or call "
            'jax.config.update("jax_enable_x64", True) first.'
        )
    return np.dtype(np.float64 if spec.dtype == "float64" else np.float32)


def shapes(spec: Spec) -> Any:
    """The params' tree, with a shape and a type in place of each array."""
    sizes, dtype = spec.sizes, dtype_of(spec)
    tree: dict[str, Any] = {"layers": []}
    if spec.embedding:
        stage = spec.embedding.shapes(sizes[0]).items()
        tree["embedding"] = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in stage}
        sizes[0] = spec.embedding.width(sizes[0])
    for layer, fan_in, units in zip(spec.layers, sizes, sizes[1:], strict=False):
        own = layer.shapes(fan_in, units).items()
        tree["layers"].append({name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in own})
    return tree


def extra_of(params: Mapping[str, Any] | None) -> dict[str, Any]:
    """The user's part, to join to other params with `|`."""
    return {"extra": params["extra"]} if params and "extra" in params else {}


def count(spec: Spec) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes(spec)))


def count_in_use(spec: Spec) -> int:
    """How many params one row meets. Of the categories' values, that is next to none."""
    table = shapes(spec).get("embedding", {}).get("categories")
    return count(spec) - (math.prod(table.shape) if table else 0)


def row_values(spec: Spec) -> list[int]:
    """How many values each stage computes for one row."""
    stage = shapes(spec).get("embedding")
    return [math.prod(stage["weights"].shape[:2]) if stage else 0, *spec.sizes[1:]]


def inputs_of(spec: Spec, params: Params) -> int:
    """How many inputs these params take."""
    received = np.shape(params["layers"][0]["weights"])[-2]
    if not (spec.embedding and "embedding" in params):
        return received
    *_, numbers, _, units = np.shape(params["embedding"]["weights"])
    return received - numbers * units - spec.embedding.looked_up + len(spec.code_sizes)


def init(spec: Spec, key: Array) -> Params:
    """Fresh params. Weights and biases that the spec writes out are used as they are.

    Args:
        spec: With its sizes settled, by hand or by `resolve`.
        key: As from `jax.random.key(0)`.
    """
    check_spec(spec)
    check_key(key)
    check_fits(count(spec) * 8, f"A network of {count(spec):,} parameters", "Use fewer units.")
    params = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes(spec))
    parts = [*params["layers"], params["embedding"]] if spec.embedding else params["layers"]
    drawn = [(part, name) for part in parts for name in (*MATRICES, "categories") if name in part]
    for layer, p in zip(spec.layers, params["layers"], strict=True):
        if isinstance(_bias_init(layer), str | Scaled):
            drawn += [(p, name) for name in _BIASES if name in p]
    dtype = dtype_of(spec)
    # One draw for the whole network compiles several times sooner than one for each layer.
    ends = np.cumsum([part[name].size for part, name in drawn])
    noise = jax.random.uniform(key, (ends[-1],), dtype, minval=-1 + np.finfo(dtype).eps)
    for (part, name), uniform in zip(drawn, jnp.split(noise, ends[:-1]), strict=True):
        part[name] = uniform.reshape(part[name].shape)
    for i, (layer, p) in enumerate(zip(spec.layers, params["layers"], strict=True)):
        shape, bias = p["weights"].shape, _bias_init(layer)
        for name in filter(p.__contains__, MATRICES):
            p[name] = _drawn(layer.init, p[name], shape, _siren_bound(spec, i, shape[0]))
        for name in filter(p.__contains__, _BIASES):
            if isinstance(bias, str | Scaled):
                p[name] = _drawn(bias, p[name], shape, shape[0] ** -0.5)
            elif is_on(bias):
                p[name] += bias
        if "scale" in p:
            p["scale"] += 1
    if spec.embedding:
        p = params["embedding"]
        p["weights"] = _curves(spec.embedding, p["weights"])
        p["scale"] += spec.embedding.scale
        if spec.embedding.categories:  # at zero, a table of nothing else would have no gradient
            p["categories"] *= 0.02
    return merge(params, jax.tree.map(jnp.asarray, written(spec)))


def _normal(uniform: Array) -> Array:
    return jax.lax.erf_inv(uniform) * 2**0.5


def _curves(stage: Embedding, uniform: Array) -> Array:
    """Turn noise that is uniform on (-1, 1) into the weights of each number's ramps."""
    normal = _normal(uniform)
    if not is_on(stage.frequency):
        return normal * stage.std
    frequency, phase = stage.frequency * normal[:, :1], np.pi * uniform[:, -1:]
    edges = np.linspace(-1, 1, stage.bins + 1, dtype=uniform.dtype)[None, :, None]
    return normal * stage.std + jnp.diff(jnp.cos(frequency * edges + phase), axis=1) / 2


def _bias_init(layer: Dense) -> Initializer | float:
    if layer.bias_init is not None:
        return layer.bias_init
    return "uniform" if getattr(layer.init, "name", layer.init) == "siren" else 0.0


def _siren_bound(spec: Spec, layer: int, fan_in: int) -> Any:
    """Sitzmann et al., 2020. A layer that is no sine takes the frequency of the last that was."""
    if not layer:
        return 1 / fan_in
    sines = [one.activation for one in spec.hidden[: layer + 1] if isinstance(one.activation, Sin)]
    frequency = sines[-1].frequency if sines and is_on(sines[-1].frequency) else 1
    return (6 / fan_in) ** 0.5 / frequency


def _drawn(initializer: Initializer, uniform: Array, shape: tuple[int, ...], siren: Any) -> Array:
    """Turn noise that is uniform on (-1, 1) into first values for a layer of this shape."""
    if isinstance(initializer, Scaled):
        return initializer.scale * _drawn(initializer.name, uniform, shape, siren)
    fan_in, units = shape
    family, _, distribution = initializer.partition("_")
    if family == "zeros":
        return jnp.zeros_like(uniform)
    if family in ("uniform", "siren"):
        return uniform * (siren if family == "siren" else fan_in**-0.5)
    unit = uniform * 3**0.5 if distribution == "uniform" else _normal(uniform)
    if family == "orthogonal":
        q, r = jnp.linalg.qr(unit if fan_in >= units else unit.T)
        q = q * jnp.sign(jnp.diagonal(r))[None]
        return q if fan_in >= units else q.T
    variance = {"glorot": 2 / (fan_in + units), "he": 2 / fan_in, "lecun": 1 / fan_in}
    return unit * variance[family] ** 0.5


def written(spec: Spec) -> Params:
    """The part of the params that the spec writes out by hand."""
    layers: list[dict[str, Any]] = []
    for layer in spec.layers:
        fields = {"weights": layer.weights, "bias": layer.bias}
        arrays = {name: values for name, values in fields.items() if isinstance(values, tuple)}
        layers.append({name: np.array(values, dtype_of(spec)) for name, values in arrays.items()})
    return {"layers": layers}


def merge(params: Any, part: Params) -> Params:
    """`params`, with the arrays of the layers of `part` in place of their namesakes."""
    layers = [old | new for old, new in zip(params["layers"], part["layers"], strict=True)]
    return params | {"layers": layers}


def filled(given: Params, drawn: Params) -> Params:
    """`given`, with the drawn value wherever it has NaN."""
    whole = {**drawn, **extra_of(given)}
    return jax.tree.map(lambda own, other: jnp.where(jnp.isnan(own), other, own), given, whole)


def stack(members: Sequence[Any]) -> Any:
    """Trees of one shape as one, with a leading axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *members)


def unstack(stacked: Any, index: int) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], stacked)


def penalty(spec: Spec, params: Params) -> Array | float:
    """The L1 and L2 terms that the spec adds to the loss."""

    def size(values: Array) -> Array:
        # `jnp.abs` has slope 1 at zero, which would push zero weights away.
        return (values * jnp.sign(values)).sum()

    total: Array | float = 0.0
    if spec.embedding and is_on(spec.embedding.scale_l1):
        # The categories' values start small, so their scales would be lost before they had a use.
        scale, spared = params["embedding"]["scale"], spec.embedding.looked_up
        total += spec.embedding.scale_l1 * size(scale[: len(scale) - spared])
    if spec.embedding and spec.embedding.categories and is_on(spec.embedding.category_l2):
        total += spec.embedding.category_l2 * jnp.square(params["embedding"]["categories"]).sum()
    for layer, p in zip(spec.layers, params["layers"], strict=True):
        for name in filter(p.__contains__, MATRICES):
            if is_on(layer.l1):
                total += layer.l1 * size(p[name])
            if is_on(layer.l2):
                total += layer.l2 * jnp.square(p[name]).sum()
    return total


def check_spec(spec: object) -> None:
    if not isinstance(spec, Spec):
        raise SpecError(
            f"Expected a Spec, from ffn.load_spec or a model's `spec`, not a {type(spec).__name__}."
        )


def check_key(key: Any) -> None:
    dtype = getattr(key, "dtype", np.dtype(object))
    if not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32):
        raise SpecError(
            f"`key` takes a key, as from jax.random.key(0), not {key!r:.60}. "
            "Pass weights of rows by name, as sample_weight=."
        )


def check_layers(spec: Spec, params: Any) -> None:
    """Refuse another network's params. It reads shapes alone, so they may be traced."""
    check_spec(spec)
    layers = params.get("layers") if isinstance(params, dict) else None
    if layers is None:
        raise SpecError(f"Expected params, such as model.params, not a {type(params).__name__}.")
    if len(layers) != len(spec.layers):
        raise SpecError(f"The spec has {len(spec.layers)} layers, but the params {len(layers)}.")
    if bool(spec.embedding) != ("embedding" in params):
        raise SpecError("Of the spec and the params, only one has an embedding.")
    widths = spec.layer_widths
    for i, (layer, p) in enumerate(zip(spec.layers, layers, strict=True)):
        found = {name: np.shape(array) for name, array in p.items()}
        fan_in, units = [0, 0, *found.get("weights", ())][-2:]
        fan_in, units = widths[i] or fan_in, widths[i + 1] or units
        wanted = layer.shapes(fan_in, units)
        for name in sorted({*wanted, *found.keys() & MATRICES}):
            if found.get(name) != wanted.get(name):
                raise _misfit(f"['layers'][{i}][{name!r}]", wanted.get(name), found.get(name))


def _misfit(path: str, wanted: tuple[int, ...] | None, found: tuple[int, ...] | None) -> SpecError:
    advice = "Weights are (inputs, units), as in X W + b."
    if wanted and found and len(found) == len(wanted) + 1:
        advice = "Run an ensemble's stacked params with jax.vmap."
    return SpecError(
        f"params{path}: the spec expects {wanted or 'nothing here'}, but got "
        f"{found or 'nothing'}. {advice}"
    )


def checked(spec: Spec, params: Mapping[str, Any], members: int | None = None) -> Params:
    """A user's params as arrays of the spec's type, or an error that names what does not fit."""

    def by_path(tree: Mapping[str, Any]) -> dict[str, Any]:
        return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list | tuple) and not any(isinstance(n, dict) for n in node)

    if not isinstance(params, dict):
        raise SpecError(f"Expected params, such as model.params, not a {type(params).__name__}.")
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(params))
    xp: Any = jnp if traced else np
    extra = checked_extra(spec, params, members)
    params = {name: part for name, part in params.items() if name != "extra"}
    params = jax.tree.map(lambda a: xp.array(a, dtype_of(spec)), params, is_leaf=is_numbers)
    lead = (members,) if members else ()
    wanted = {path: (*lead, *like.shape) for path, like in by_path(shapes(spec)).items()}
    got = {path: array.shape for path, array in by_path(params).items()}
    for path in wanted | got:
        if wanted.get(path) != got.get(path):
            raise _misfit(path, wanted.get(path), got.get(path))
    for path, array in by_path(params).items():
        if not traced and not np.isfinite(array).all():
            raise SpecError(f"params{path} holds values that are not finite.")
    return jax.tree.unflatten(jax.tree.structure(shapes(spec)), jax.tree.leaves(params)) | extra


def checked_extra(
    spec: Spec, params: Mapping[str, Any], members: int | None = None
) -> dict[str, Any]:
    """`extra_of` a user's params, as arrays of the spec's type."""

    def as_array(path: Any, leaf: Any) -> Any:
        where = f"params{jax.tree_util.keystr(path)}"
        if isinstance(leaf, jax.core.Tracer):
            return leaf.astype(dtype_of(spec))
        if not jnp.issubdtype(np.asarray(leaf).dtype, jnp.number) or np.iscomplexobj(leaf):
            raise SpecError(f"{where} must be real numbers to be trained, not {leaf!r:.60}.")
        array = np.array(leaf, dtype_of(spec))
        if not np.isfinite(array).all():
            raise SpecError(f"{where} holds values that are not finite.")
        if members and array.shape[:1] != (members,):
            raise SpecError(f"{where} needs a leading axis of {members}, as the other params have.")
        return array

    return jax.tree.map_with_path(as_array, extra_of(params))


def to_matrices(params: Params) -> list[Array]:
    """A matrix (1 + inputs, units) for each layer. Its first row is the bias, or zeros if none."""
    if "embedding" in params or any(set(p) - {"weights", "bias"} for p in params["layers"]):
        raise SpecError("Bias-first matrices cannot hold a gate, a layer norm or an embedding.")
    return [
        jnp.vstack([layer.get("bias", jnp.zeros_like(layer["weights"][0])), layer["weights"]])
        for layer in params["layers"]
    ]


def from_matrices(matrices: Sequence[ArrayLike], spec: Spec | None = None) -> Params:
    """Params from matrices whose first row is the bias.

    Args:
        matrices: (1 + inputs, units) for each layer.
        spec: If it is given, they are checked against it and take its type.
    """
    arrays = [jnp.asarray(matrix, dtype_of(spec) if spec else float) for matrix in matrices]
    params: Params = {"layers": [{"weights": matrix[1:], "bias": matrix[0]} for matrix in arrays]}
    if spec is None:
        return params
    check_layers(spec, params)
    for i, (layer, p) in enumerate(zip(spec.layers, params["layers"], strict=True)):
        if not layer.bias:
            unused = p.pop("bias")
            if not isinstance(unused, jax.core.Tracer) and unused.any():
                raise SpecError(f"Layer {i} has its bias off, so its matrix must start with zeros.")
    return params


@cache
def capacity() -> int:
    """The device's memory, in bytes."""
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return stats["bytes_limit"]
    return host_memory()


def check_fits(size: int, what: str, remedy: str) -> None:
    """Refuse what cannot fit, before anything is allocated."""
    if size > capacity():
        raise SpecError(
            f"{what} needs about {size / 1e9:,.1f} GB, but the device has "
            f"{capacity() / 1e9:,.1f} GB. {remedy}"
        )
