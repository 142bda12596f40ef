"""Models with random weights, and model files, for tests of what does not depend on training."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

import jaxffn as ffn

STORED = sorted((Path(__file__).parent / "models").glob("*.safetensors"))


def shapes(spec):
    """The spec's params, as shapes and types alone."""
    return jax.eval_shape(lambda: ffn.init(spec, jax.random.key(0)))


def random_params(spec, *lead):
    """Params with nothing at zero or one. `lead` is the number of an ensemble's members."""
    rng = np.random.default_rng(1)

    def draw(like):
        return rng.normal(size=(*lead, *like.shape)).astype(like.dtype) / like.shape[0] ** 0.5

    return jax.tree.map(draw, shapes(spec))


def fitted(spec, x=None, y=None, *, validation=0, seed=0, member_weights=None):
    """A model with random params, a settled spec, and an encoding that is fitted on these rows.

    `validation` is the share of the rows that is held out from the encoding.
    """
    spec = ffn.override(ffn.load_spec(spec), {"train": {"validation": validation, "seed": seed}})
    lead = [len(member_weights)] if member_weights else []
    params = random_params(ffn.resolve(spec, x, y), *lead)
    return replace(ffn.build(spec, params, rows=(x, y)), member_weights=member_weights)


def answers(model, rows):
    return (ffn.predict_proba if model.classes else ffn.predict)(model, rows)


def rewrite(path, change):
    """Edit a model file's description and arrays in place."""
    with safetensors.safe_open(path, "np") as file:
        description = json.loads(file.metadata()["jaxffn"])
    arrays = safetensors.numpy.load_file(path)
    change(description, arrays)
    safetensors.numpy.save_file(arrays, path, {"jaxffn": json.dumps(description)})
