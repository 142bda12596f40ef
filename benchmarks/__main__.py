"""Prints every speed target with its measured ratio."""

import argparse
import importlib
import logging
import os
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax

from benchmarks import accuracy
from benchmarks.timing import table

ANYWHERE = ("training", "bfloat16", "members", "blocks")
ON_A_CPU = ("prediction", "recipe", "startup", "reading", "memory", "streaming", "playground")

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(ANYWHERE + ON_A_CPU))
parser.add_argument(
    "--tables", type=Path, nargs="+", default=[], metavar="FOLDER", help="see benchmarks.accuracy"
)
arguments = parser.parse_args()
logging.getLogger("jaxffn").setLevel(logging.ERROR)

on_cpu = jax.default_backend() == "cpu"
print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
for part in arguments.parts or (ANYWHERE + ON_A_CPU if on_cpu else ANYWHERE):
    print(f"\n{table(importlib.import_module(f'benchmarks.{part}').measure())}", flush=True)
for folder in arguments.tables:
    print(f"\n{accuracy.report(accuracy.scored(folder, {}, alone=False))}", flush=True)
if not arguments.tables:
    print("\nNot measured: the recipe's training, which needs --tables.")
if on_cpu:
    print("\nNot measured: the three GPU targets, since JAX sees no GPU.")
