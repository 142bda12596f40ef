"""Which devices take a job, how arrays get there, and how the hosts of a job agree."""

import math
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.typing import DTypeLike

from jaxffn.errors import SpecError
from jaxffn.training.kernels import wait_for_hosts

P = ParamSpec("P")
T = TypeVar("T")

WORTH_A_DEVICE = 1e9
"""Arithmetic in a step, for each accelerator, below which exchanging gradients costs more."""
WORTH_AN_ACCELERATOR = 3e6
"""Arithmetic in a step or a call, which a CPU's core ends before an accelerator has begun."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def mesh_of(devices: Sequence[Any]) -> Mesh:
    """Devices that split each batch's rows."""
    return Mesh(np.array(devices), ("rows",), axis_types=(AxisType.Auto,))


def is_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def host_cpu() -> Any:
    """Or the first accelerator, if JAX_PLATFORMS leaves the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def local_devices(wanted: int | None) -> list[Any]:
    """As many devices as the user asks for, or else all the accelerators, or else one CPU."""
    present = jax.local_devices()
    if wanted is not None and not 1 <= wanted <= len(present):
        raise SpecError(f"{wanted} devices were asked for, but JAX sees {len(present)}.")
    if wanted is None and present[0].platform == "cpu":
        return present[:1]
    return present[:wanted]


def meshes(wanted: int | None, members: int, flops: float) -> list[Mesh]:
    """One mesh that splits the rows, or several single devices that share out the members."""
    if jax.process_count() > 1:
        if wanted not in (None, jax.device_count()):
            raise SpecError(f"A job on several hosts uses all {jax.device_count()} devices.")
        return [mesh_of(sorted(jax.devices(), key=lambda d: (d.process_index, d.id)))]
    devices = local_devices(wanted)
    is_small = flops * math.ceil(members / cores()) < WORTH_AN_ACCELERATOR
    if wanted is None and is_small and devices[0].platform != "cpu":
        devices = [host_cpu()]
    if members >= len(devices) or (members > 1 and not wanted):
        return [mesh_of([device]) for device in devices[:members]]
    return [mesh_of(devices[: wanted or max(1, int(flops / WORTH_A_DEVICE))])]


def place(tree: T, mesh: Mesh) -> T:
    """Give each device of the mesh a copy of its own host's arrays."""
    sharding = NamedSharding(mesh, PartitionSpec())
    if jax.process_count() == 1:
        return jax.device_put(tree, sharding)
    return jax.tree.map(
        lambda a: jax.make_array_from_callback(np.shape(a), sharding, lambda _: np.asarray(a)), tree
    )


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array that a CPU device can use in place, with no copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def bucket(count: int) -> int:
    """The next of a few sizes, at most a quarter larger, so that near sizes share compiled code."""
    if count <= 16:
        return round_up(count, 16)
    eighth = 2 ** count.bit_length() // 8
    return round_up(count, max(eighth, 64))


def portable(function: Callable[P, T]) -> Callable[P, T]:
    """The function for another thread, which would not see a `with jax.enable_x64()`."""
    x64 = jax.enable_x64.value

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.enable_x64(x64):
            return function(*args, **kwargs)

    return call


def is_first_host() -> bool:
    """Whether this is the host that writes the files."""
    return jax.process_index() == 0


def max_over_hosts(*values: float) -> list[float]:
    """Each value's maximum over the hosts."""
    if jax.process_count() == 1:
        return list(values)
    return _gathered(np.array(values, np.float32)).max(0).tolist()


def from_each_host(value: T) -> list[T]:
    """Every host's value, in the hosts' order."""
    if jax.process_count() == 1:
        return [value]
    return [pickle.loads(message.tobytes()) for message in _gathered(_message(value))]


def from_first_host(value: T) -> T:
    """The first host's value. Unlike `from_each_host`, it takes no more room on more hosts."""
    if jax.process_count() == 1:
        return value
    from jax.experimental.multihost_utils import broadcast_one_to_all

    return pickle.loads(np.asarray(broadcast_one_to_all(_message(value))).tobytes())


def _message(value: object) -> np.ndarray:
    """The value as words, padded to one length on all hosts."""
    content = pickle.dumps(value)
    words = int(_gathered(np.array(len(content) // 4 + 1, np.uint32)).max())
    words = max(bucket(words), 2**14)  # each length is a compilation
    return np.frombuffer(content.ljust(4 * words, b"\0"), np.uint32)


def _gathered(array: np.ndarray) -> np.ndarray:
    from jax.experimental.multihost_utils import process_allgather

    wait_for_hosts()
    return np.asarray(process_allgather(array))
