"""Feedforward neural networks as pure JAX functions, described in YAML or JSON.

Every public name is listed here. Each is imported on first use, so that the command line answers
`--help` and `check` without loading JAX.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"

_HOMES = {
    "errors": ("DataError", "DivergenceError", "ModelFileError", "SpecError"),
    "spec.schema": ("Spec",),
    "spec.loader": ("dump_spec", "json_schema", "load_spec", "override", "save_spec"),
    "network.params": ("Params", "from_matrices", "init", "to_matrices"),
    "network.forward": ("apply", "logits", "trace"),
    "network.heads": ("loss",),
    "training.optimizers": ("optimizer",),
    "training.step": ("State", "init_state", "train_step"),
    "tables.datasets": ("dataset",),
    "workflows.model": ("Model", "member"),
    "workflows.preparing": ("build", "resolve"),
    "workflows.fitting": ("fit",),
    "workflows.checkpoints": ("Checkpoint",),
    "workflows.predicting": ("arrays", "encode", "predict", "predict_interval", "predict_proba"),
    "workflows.scoring": ("evaluate",),
    "workflows.searching": ("cross_validate", "search"),
    "workflows.model_files": ("load", "save", "save_history"),
    "explain.neurons": ("Neuron", "findings", "neurons"),
    "explain.pruning": ("prune",),
    "explain.attribution": ("attribute",),
    "explain.backpropagation": ("backward",),
    "explain.importance": ("importance",),
    "plots.report": ("report",),
    "export.onnx": ("to_onnx",),
    "export.stablehlo": ("to_stablehlo",),
}
__all__ = [name for names in _HOMES.values() for name in names]

if TYPE_CHECKING:
    from jaxffn.errors import (
        DataError as DataError,
        DivergenceError as DivergenceError,
        ModelFileError as ModelFileError,
        SpecError as SpecError,
    )
    from jaxffn.explain.attribution import attribute as attribute
    from jaxffn.explain.backpropagation import backward as backward
    from jaxffn.explain.importance import importance as importance
    from jaxffn.explain.neurons import Neuron as Neuron, findings as findings, neurons as neurons
    from jaxffn.explain.pruning import prune as prune
    from jaxffn.export.onnx import to_onnx as to_onnx
    from jaxffn.export.stablehlo import to_stablehlo as to_stablehlo
    from jaxffn.network.forward import apply as apply, logits as logits, trace as trace
    from jaxffn.network.heads import loss as loss
    from jaxffn.network.params import (
        Params as Params,
        from_matrices as from_matrices,
        init as init,
        to_matrices as to_matrices,
    )
    from jaxffn.plots.report import report as report
    from jaxffn.spec.loader import (
        dump_spec as dump_spec,
        json_schema as json_schema,
        load_spec as load_spec,
        override as override,
        save_spec as save_spec,
    )
    from jaxffn.spec.schema import Spec as Spec
    from jaxffn.tables.datasets import dataset as dataset
    from jaxffn.training.optimizers import optimizer as optimizer
    from jaxffn.training.step import (
        State as State,
        init_state as init_state,
        train_step as train_step,
    )
    from jaxffn.workflows.checkpoints import Checkpoint as Checkpoint
    from jaxffn.workflows.fitting import fit as fit
    from jaxffn.workflows.model import Model as Model, member as member
    from jaxffn.workflows.model_files import (
        load as load,
        save as save,
        save_history as save_history,
    )
    from jaxffn.workflows.predicting import (
        arrays as arrays,
        encode as encode,
        predict as predict,
        predict_interval as predict_interval,
        predict_proba as predict_proba,
    )
    from jaxffn.workflows.preparing import build as build, resolve as resolve
    from jaxffn.workflows.scoring import evaluate as evaluate
    from jaxffn.workflows.searching import cross_validate as cross_validate, search as search
else:  # so that a type checker refuses a misspelt name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"jaxffn.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'jaxffn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
