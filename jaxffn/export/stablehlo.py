"""A Model as StableHLO, through `jax.export`."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np
from jax import Array
from jax.extend import mlir
from jax.extend.mlir.dialects import stablehlo
from jax.extend.mlir.passmanager import PassManager
from jax.interpreters.mlir import make_ir_context

from jaxffn.errors import require
from jaxffn.network.heads import estimates
from jaxffn.network.params import dtype_of
from jaxffn.workflows.model import Model, check_model

PLATFORMS = ("cpu", "cuda", "tpu")


def to_stablehlo(model: Model, *, raw: bool = False) -> bytes:
    """A function for `jax.export.deserialize`, with the weights inside and any number of rows.

    Args:
        model: One network or an ensemble.
        raw: Export `model(x)`, which takes the mapping of arrays (rows,) that `ffn.arrays` gives.
            Otherwise the function takes the matrix (rows, inputs) that `ffn.encode` gives.

    Returns:
        The file's contents. The function gives probabilities (rows, classes), or amounts in the
        target's units, (rows,) or (rows, targets).
    """
    require("flatbuffers", "stablehlo")
    check_model(model)
    dtype = dtype_of(model.spec)
    # Or 64-bit mode would widen the answer.
    terms = jax.tree.map(lambda a: a.astype(dtype) if np.ndim(a) else a, model.terms)
    shares = np.array(model.member_weights, dtype) if model.members else None

    def answer(x: Array | Mapping[str, Array]) -> Array:
        if isinstance(x, Mapping):
            return model(x)
        estimate = estimates(model.spec, model.params, shares, x)
        return model.answer(estimate, terms)

    (rows,) = jax.export.symbolic_shape("rows")
    floats = jax.dtypes.canonicalize_dtype(float)
    columns = {
        name: jax.ShapeDtypeStruct((rows,), np.int32 if kind == "category" else floats)
        for name, kind in model.encoding.columns.items()
    }
    matrix = jax.ShapeDtypeStruct((rows, model.spec.inputs), dtype)
    exported = jax.export.export(jax.jit(answer), platforms=PLATFORMS)(columns if raw else matrix)
    return bytes(_without_locations(exported).serialize())


def _without_locations(exported: jax.export.Exported) -> jax.export.Exported:
    """JAX notes the Python stack at each operation, with the full path of every file."""
    age = stablehlo.StablehloCompatibilityRequirement.WEEK_4  # as jax.export writes
    version = stablehlo.get_version_from_compatibility_requirement(age)
    with make_ir_context():
        module = mlir.deserialize_portable_artifact(exported.mlir_module_serialized)
        PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        stripped = mlir.serialize_portable_artifact(module, version, use_mixed_serialization=True)
    return replace(exported, mlir_module_serialized=stripped)
