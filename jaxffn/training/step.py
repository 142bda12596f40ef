"""The one training step."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxffn.errors import SpecError
from jaxffn.network.forward import Product, matmul
from jaxffn.network.heads import data_loss, output_shape, with_class_weights
from jaxffn.network.params import Params, check_key, check_spec, init, penalty
from jaxffn.spec.loader import with_own_loss
from jaxffn.spec.schema import Spec
from jaxffn.training.optimizers import freezing, on_frozen

LossFunction: TypeAlias = Callable[[Array, Array], Array]
"""From a batch's logits and targets to a loss for each row, as optax's losses go."""
Objective: TypeAlias = Callable[[Params, Array, Array, Array], Array]
"""From the params, a batch's encoded inputs, its targets and a key, to a loss for each row."""


class State(NamedTuple):
    """Everything that one step hands to the next. Dropout depends on `seed` and `step` alone."""

    params: Params
    optimizer_state: optax.OptState
    step: Array
    seed: Array


def init_state(
    spec: Spec,
    optimizer: optax.GradientTransformation,
    params: Params | None = None,
    *,
    key: Array | None = None,
) -> State:
    """The state before the first step.

    Args:
        optimizer: From `ffn.optimizer`, or any optax transformation.
        params: Where to start; drawn from the key if left out.
        key: Decides the first params and the dropout masks, and may be mapped by `vmap`.
            `jax.random.key(spec.train.seed)` if left out.
    """
    check_spec(spec)
    key = jax.random.key(jnp.uint32(spec.train.seed)) if key is None else key
    check_key(key)
    params = init(spec, key) if params is None else params
    seed = jax.random.key_data(key)[-1]
    return State(params, optimizer.init(params), jnp.uint32(0), seed)


def train_step(
    spec: Spec,
    optimizer: optax.GradientTransformation,
    state: State,
    x: ArrayLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    loss: LossFunction | None = None,
    objective: Objective | None = None,
) -> tuple[State, Array]:
    """One update on one batch, as `fit` takes it: the new state, and the loss before it.

    Under `shard_map`, rows that are split over devices which share the params count as one batch.

    Args:
        x: Encoded rows, (rows, inputs).
        y: A class number for each row (rows,), or a value for each output (rows, units).
        sample_weight: (rows,). The spec's class weights multiply it.
        loss: Replaces the spec's. From logits and `y` to a loss for each row.
        objective: Replaces it too. From the params, `x`, `y` and a key to a loss for each row.
    """
    weight = with_class_weights(spec, y, sample_weight, output_shape(spec, state.params, x))
    return update(with_own_loss(spec, loss, objective), optimizer, state, x, y, weight)


def update(
    spec: Spec,
    optimizer: optax.GradientTransformation,
    state: State,
    x: ArrayLike,
    y: ArrayLike,
    weight: ArrayLike | None,
    product: Product = matmul,
) -> tuple[State, Array]:
    """`train_step`, for rows whose weights include their classes'."""
    for i, layer in enumerate(spec.hidden):
        if layer.activation.name == "step":
            raise SpecError(f"hidden.{i}.activation: step has no gradient. Train with sigmoid.")
    key = jax.random.wrap_key_data(jnp.stack([state.seed, state.step]), impl="threefry2x32")

    def total(params: Params) -> Array:
        params = on_frozen(spec, jax.lax.stop_gradient, params)
        mean = data_loss(spec, params, x, y, key, weight, product)
        return _over_devices(mean, weight, params) + penalty(spec, params)

    value, grads = jax.value_and_grad(total)(state.params)
    updates, optimizer_state = freezing(spec, optimizer).update(
        grads, state.optimizer_state, state.params, value=value, grad=grads, value_fn=total
    )
    params = optax.apply_updates(state.params, updates)
    return State(params, optimizer_state, state.step + 1, state.seed), value


def _over_devices(mean: Array, weight: ArrayLike | None, params: Params) -> Array:
    """The mean over all the rows, where `shard_map` has split them but not the params."""
    weights = params["layers"][0]["weights"]
    axes = tuple(jax.typeof(mean).mat.varying - jax.typeof(weights).mat.varying)
    if not axes:
        return mean
    if weight is None:
        return jax.lax.pmean(mean, axes)
    own = jnp.sum(jnp.asarray(weight, mean.dtype))
    total = jax.lax.psum(own, axes)
    return jax.lax.psum(mean * own, axes) / jnp.where(total == 0, 1, total)
