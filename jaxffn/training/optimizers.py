"""From a spec to an optax transformation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxffn.errors import SpecError
from jaxffn.network.params import MATRICES, Params, check_spec
from jaxffn.spec.hyperparameters import is_on
from jaxffn.spec.layers import Embedding
from jaxffn.spec.optimizers import Schedule
from jaxffn.spec.schema import Spec


def optimizer(spec: Spec, steps: ArrayLike | None = None) -> optax.GradientTransformation:
    """The spec's optimizer, with its schedule and clipping. It leaves frozen layers as they are.

    Args:
        steps: The length of the run, which a decay needs. `train.steps` if left out.
    """
    check_spec(spec)
    train = spec.train
    settings = dict(train.optimizer)
    name = settings.pop("name")
    if "momentum" in settings and not is_on(settings["momentum"]):
        settings["momentum"] = None
    steps = train.steps if steps is None else steps
    if steps is None and (train.schedule.depends_on_length or train.decay_steps):
        what = "train.decay_steps" if train.decay_steps else "This schedule"
        raise SpecError(f"{what} needs the run's length: pass `steps`, or set train.steps.")
    spread: Any = 1
    if is_on(train.decay_steps):  # among candidates that share a compilation, one may have it off
        longer = jnp.maximum(jnp.asarray(steps), train.decay_steps)
        spread = jnp.where(train.decay_steps > 0, train.decay_steps / longer, 1)
    if "weight_decay" in settings:
        settings["weight_decay"] *= spread
        if name != "muon":  # which decays the hidden layers alone
            settings["mask"] = partial(_map_params, _all_but_extra)
    if train.schedule.name != "constant" or is_on(train.schedule.warmup):
        peak = settings["learning_rate"]
        settings["learning_rate"] = lambda step: peak * _share(train.schedule, step, steps)
    core = _muon(spec, settings) if name == "muon" else getattr(optax, name)(**settings)
    if name == "lbfgs":
        core = optax.chain(core, _resting_at_a_minimum())
    elif spec.embedding:
        core = optax.chain(core, optax.stateless(partial(_with_factors, spec.embedding)))
        if is_on(spec.embedding.weight_decay):
            decay = _decay(spec.embedding.weight_decay * spread, settings["learning_rate"])
            core = optax.chain(core, decay)
    if is_on(train.clip_norm):
        core = optax.chain(_clip(train.clip_norm), core)
    return freezing(spec, core)


def freezing(spec: Spec, core: optax.GradientTransformation) -> optax.GradientTransformation:
    """`core`, with the same state, but blind to frozen layers and unable to decay them."""
    core = optax.with_extra_args_support(core)
    if not any(part and part.frozen for part in (spec.embedding, *spec.layers)):
        return core
    zeroed = partial(on_frozen, spec, jnp.zeros_like)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        updates, state = core.update(zeroed(grads), state, params, **extra)
        return zeroed(updates), state

    return optax.GradientTransformationExtraArgs(core.init, update)


def on_frozen(spec: Spec, change: Callable[[Array], Array], tree: Any) -> Any:
    """The tree, with each array of its frozen parts changed."""

    def in_params(params: Params) -> Params:
        layers = [
            jax.tree.map(change, p) if layer.frozen else p
            for layer, p in zip(spec.layers, params["layers"], strict=True)
        ]
        if spec.embedding and spec.embedding.frozen:
            params = params | {"embedding": jax.tree.map(change, params["embedding"])}
        return params | {"layers": layers}

    return _map_params(in_params, tree)


def _map_params(change: Callable[[Params], Params], tree: Any) -> Any:
    """Change params, or the params within a tree such as a Model."""
    return jax.tree.map(change, tree, is_leaf=lambda node: isinstance(node, dict))


def _all_but_extra(params: Any) -> Any:
    """Decay would bias a coefficient that an objective is to find."""
    return {
        name: jax.tree.map(lambda _, on=name != "extra": on, part) for name, part in params.items()
    }


def _muon(spec: Spec, settings: dict[str, Any]) -> optax.GradientTransformation:
    def matrices(params: Params) -> Any:
        marks = jax.tree.map(lambda _: None, params)
        for layer in marks["layers"][: len(spec.hidden)]:
            layer |= dict.fromkeys(layer.keys() & MATRICES, optax.contrib.MuonDimensionNumbers())
        return marks

    return optax.contrib.muon(
        **settings, muon_weight_dimension_numbers=partial(_map_params, matrices)
    )


def _decay(decay: Any, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """Follows an optimizer, whose updates already have their sign and their learning rate."""

    def ramps(params: Params) -> Any:
        marks = jax.tree.map(lambda _: False, params)
        marks["embedding"]["weights"] = True
        return marks

    def share(step: Any) -> Any:
        return -decay * (rate(step) if callable(rate) else rate)

    return optax.add_decayed_weights(share, partial(_map_params, ramps))


def _resting_at_a_minimum() -> optax.GradientTransformation:
    """There L-BFGS divides by a curvature that underflows. A NaN gradient is not hidden so."""

    def update(updates: Any, state: Any, params: Any = None, *, grad: Any, **_: Any) -> Any:
        instead = jnp.where(jnp.isfinite(optax.tree.norm(grad)), 0, jnp.nan)
        usable = jnp.isfinite(optax.tree.norm(updates))
        return jax.tree.map(lambda one: jnp.where(usable, one, instead), updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def _with_factors(stage: Embedding, updates: Any, _: Any) -> Any:
    def scaled(params: Params) -> Params:
        own = params["embedding"]
        factors = dict.fromkeys(own, stage.learning_rate_factor)
        factors["scale"] = stage.scale_learning_rate_factor
        return params | {"embedding": jax.tree.map(jnp.multiply, own, factors)}

    return _map_params(scaled, updates)


def _clip(norm: float) -> optax.GradientTransformation:
    # Among candidates that share a compilation, one may have clipping off.
    return optax.clip_by_global_norm(jnp.where(norm > 0, norm, 1e30))


def _share(schedule: Schedule, step: Array, steps: ArrayLike | None) -> Array:
    """The share of the learning rate at a step. optax's schedules cannot take traced lengths."""
    warmup = schedule.warmup * jnp.where(schedule.warmup < 1, 0 if steps is None else steps, 1)
    rise = jnp.minimum((step + 1) / jnp.maximum(warmup, 1), 1)
    if steps is None or schedule.name == "constant":
        return rise
    done = jnp.clip((step - warmup) / jnp.maximum(steps - warmup, 1), 0, 1)
    if schedule.name == "exponential":
        return rise * schedule.final**done
    left = 1 - done if schedule.name == "linear" else (1 + jnp.cos(jnp.pi * done)) / 2
    return rise * (schedule.final + (1 - schedule.final) * left)
