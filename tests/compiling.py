"""Compiling is most of the tests' time, so XLA does not optimise unless a module asks it to."""

import gc

import jax

from jaxffn.training import kernels, loop, predictor

gc.set_threshold(100_000, 50, 100)  # tracing makes many objects and little garbage

SHIPPED = kernels.OPTIONS["cpu"]
HASTY = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
}


def forget():
    for cached in (kernels.options, loop.compiled, predictor._compiled):
        cached.cache_clear()


def optimise(is_on):
    jax.config.update("jax_disable_most_optimizations", not is_on)
    kernels.OPTIONS["cpu"] = {mode: own | ({} if is_on else HASTY) for mode, own in SHIPPED.items()}
    forget()
