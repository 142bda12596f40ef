"""Prints every speed target with its measured ratio: python -m benchmarks [PART ...]"""

import importlib
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax

from benchmarks.timing import table

PARTS = ("training", "members", "blocks", "prediction", "startup", "reading", "memory", "streaming")

on_cpu = jax.default_backend() == "cpu"
print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
for part in sys.argv[1:] or (PARTS if on_cpu else PARTS[:3]):
    print(f"\n{table(importlib.import_module(f'benchmarks.{part}').measure())}", flush=True)
