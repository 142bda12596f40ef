"""All that leans on XLA's options or internals: how code is compiled, and its products.

None of that is promised to last, so losing any of it must cost speed alone.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxffn.network import forward
from jaxffn.network.forward import Product

Mode: TypeAlias = Literal["once", "tiny kernel", "kernel", "serial", "parallel"]
"""On a CPU: code that runs once, a whole loop as one kernel, operations on one core, or on all."""

_CPU: dict[str, Any] = {
    # JAX 0.10.2 can return a wrong row when it fuses a product with a reduction (jax#39103).
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
}
_SERIAL = {"xla_cpu_multi_thread_eigen": False}
_KERNEL = _CPU | _SERIAL | {"xla_cpu_experimental_ynn_fusion_type": ""}
_QUICK = {"xla_backend_optimization_level": 2}  # half the time to compile; only wide loops suffer
_KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}  # see `product`
_GPU: dict[str, Any] = {
    # Loops become CUDA graphs, so that the host is not asked after each step whether to go on.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",  # a small kernel cannot fill the card
    # Kernels that are chosen by timing them round differently from one process to the next.
    "xla_gpu_autotune_level": 0,
    # The gradient of a look-up is a scatter, whose sums would otherwise come in any order.
    "xla_gpu_exclude_nondeterministic_ops": True,
    "xla_gpu_enable_scatter_determinism_expander": True,
}
OPTIONS: dict[str, dict[Mode, dict[str, Any]]] = {
    "cpu": {
        "once": _CPU | _QUICK,
        "tiny kernel": _KERNEL | _QUICK,
        "kernel": _KERNEL,
        "serial": _CPU | _KEEP_BARRIERS | _SERIAL,
        "parallel": _CPU | _KEEP_BARRIERS,
    },
    "gpu": dict.fromkeys(get_args(Mode), _GPU),
}

SMALL = 128 * 128  # weights that are cheaper to transpose than to read across
TILE, KERNEL_SIZE = 32, 128  # a kernel holds products of so many rows, and of such other sizes
WIDE = 256  # inputs past which the slower kernel costs less than the transpose


@cache
def options(platform: str, mode: Mode) -> dict[str, Any]:
    """Those that this XLA knows."""
    wanted = OPTIONS.get(platform, {}).get(mode, {})
    if _are_known(wanted):
        return wanted
    return {name: value for name, value in wanted.items() if _are_known({name: value})}


def _are_known(options: dict[str, Any]) -> bool:
    try:
        jax.jit(lambda: (), compiler_options=options).lower().compile()
    except Exception:
        return False
    return True


def compiled_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jit` for code that runs a few times, and so should compile soon."""
    return jax.jit(function, compiler_options=options(jax.default_backend(), "once"))


def compiled(function: Callable[..., Any], mesh: Mesh, mode: Mode) -> Any:
    return jax.jit(
        one_kernel(function, mode),
        out_shardings=NamedSharding(mesh, PartitionSpec()),
        compiler_options=options(mesh.devices.flat[0].platform, mode),
    )


def one_kernel(function: Callable[..., Any], mode: Mode) -> Callable[..., Any]:
    """In a mode of that name, have XLA emit a whole function as one native kernel.

    Its runtime otherwise dispatches each operation, which costs more than a small layer does.
    JAX 0.12 declines a loop whose body has parallel work, so mark such a body too.
    """
    if "kernel" not in mode:
        return function
    try:
        from jax.experimental.xla_metadata import set_xla_metadata
    except ImportError:
        return function
    call = jax.jit(function)

    def marked(*args: Any) -> Any:
        (first, *rest), tree = jax.tree.flatten(call(*args))
        first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.unflatten(tree, [first, *rest])

    return marked


@cache
def blocking_cpu() -> Any:
    """A CPU device that computes on the calling thread, or None.

    JAX's own hands each call to a worker, which takes four times as long as predicting a row.
    The setting that stops that is global, and not a library's to change.
    """
    try:
        from jaxlib.xla_client import make_cpu_client

        client: Any = make_cpu_client(asynchronous=False, num_devices=1)
        return client.devices()[0]
    except Exception:
        return None


@cache
def wait_for_hosts() -> None:
    """Before their first exchange, which gives up after half a minute. This waits for a day."""
    with suppress(ImportError, AttributeError):
        from jax._src.distributed import global_state

        client: Any = global_state.client
        client.wait_at_barrier("jaxffn", 24 * 3600 * 1000)


@jax.jit
def matmul(x: Array, weights: Array) -> Array:
    """`forward.matmul`, in float32 at least.

    CPUs are exact anyway, and naming a precision turns their best code off. Their fast bfloat16
    kernel is the one that gives float32.
    """
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return jax.lax.platform_dependent(
        x,
        weights,
        cpu=partial(jnp.matmul, preferred_element_type=wide),
        default=lambda x, weights: forward.matmul(x, weights).astype(wide),
    )


def _tiled(x: Array, weights: Array) -> Array:
    """`matmul`, in pieces that one kernel can hold."""
    if min(len(x), weights.shape[-1]) <= TILE:
        return matmul(x, weights)
    starts = range(0, len(x), TILE)
    return jnp.concatenate([matmul(_apart(x[at : at + TILE]), weights) for at in starts])


def product(mode: Mode, x: Array, weights: Array) -> Array:
    """`matmul`, with its gradient laid out for XLA's fastest CPU kernels.

    Those take no transposed left operand. A barrier makes a transpose happen on its own, once and
    vectorised, where XLA would fold it into the product and pick a slower kernel.
    """
    if weights.ndim != 2:
        return matmul(x, weights)
    return _layer_product(_tiled if "kernel" in mode else matmul, x, weights)


@partial(jax.custom_vjp, nondiff_argnums=[0])
def _layer_product(times: Product, x: Array, weights: Array) -> Array:
    return times(x, weights)


def _backward(times: Product, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, weights = saved
    (inputs, units), is_half = weights.shape, x.dtype == jnp.bfloat16
    g = g.astype(x.dtype)
    dx = times(g, _transposed(weights) if weights.size <= SMALL or is_half else weights.T)
    x, g = x.reshape(-1, inputs), g.reshape(-1, units)
    if 4 * units < inputs:  # transpose the narrow side
        dw = _apart(times(_transposed(g), x)).T
    else:
        dw = times(_transposed(x) if inputs <= WIDE or is_half else x.T, g)
    return dx.astype(x.dtype), dw.astype(x.dtype)


def _transposed(matrix: Array) -> Array:
    if matrix.dtype != jnp.bfloat16:
        return _apart(_apart(matrix).T)
    try:  # XLA widens a bfloat16 operand unless it knows early that it lies row by row
        from jax.experimental.layout import Layout, with_layout_constraint
    except ImportError:
        return matrix.T
    by_rows = partial(with_layout_constraint, layouts=Layout((0, 1)))
    return jax.lax.platform_dependent(matrix.T, cpu=by_rows, default=lambda a: a)


def _apart(array: Array) -> Array:
    return jax.lax.platform_dependent(array, cpu=jax.lax.optimization_barrier, default=lambda a: a)


_layer_product.defvjp(lambda times, *saved: (times(*saved), saved), _backward)
