"""First params that depend on a member's training rows: a linear model, and which codes count."""

from typing import Any

import numpy as np

from jaxffn.batch import Batch
from jaxffn.network.heads import head_of
from jaxffn.network.params import shapes
from jaxffn.spec.schema import Spec
from jaxffn.training.baselines import Linear, ridge


def linear_layers(spec: Spec, inputs: slice, line: Linear) -> list[dict[str, Any]]:
    """Layers that compute a linear model of some of the inputs.

    `f(a) - f(-a)` is `a` for relu, silu, gelu and softplus, so two units carry one value through
    a layer. Where the outputs outnumber a layer's pairs, they share the strongest directions.
    """
    slopes, intercepts = line
    layers = [
        {name: np.full(like.shape, float(name == "scale")) for name, like in layer.items()}
        for layer in shapes(spec)["layers"]
    ]
    incoming = np.zeros((len(layers[0]["weights"]), len(intercepts)))
    incoming[inputs] = slopes / (spec.embedding.scale if spec.embedding else 1)
    if spec.hidden:
        pairs = min(spec.sizes[1:-1]) // 2
        directions = np.linalg.svd(slopes, full_matrices=False)[2][:pairs]
        incoming = incoming @ directions.T
        for layer in layers[:-1]:
            both_signs = np.hstack([incoming, -incoming])
            layer["weights"][: len(incoming), : 2 * len(directions)] = both_signs
            incoming = np.vstack([np.eye(len(directions)), -np.eye(len(directions))])
        incoming = incoming @ directions
    layers[-1]["weights"][: len(incoming)] = incoming
    if spec.output.bias:
        layers[-1]["bias"] = intercepts
    return layers


def unused_codes(spec: Spec, inputs: slice, rows: Batch, columns: int) -> dict[str, np.ndarray]:
    """Embedding params that are zero for numbers that prove to be no codes, and otherwise NaN.

    With both its values and their scales at zero, a column gets no gradient, and stays out.

    Args:
        inputs: Those whose linear effect is taken out of the target first.
        columns: How many of the last columns of codes are numbers.
    """
    head, stage, x = head_of(spec), spec.embedding, rows.numbers[:, inputs].astype(float)
    assert stage
    truth = head.truth(rows.y).astype(float)
    misses = truth - ridge(x, truth, rows.weight)(x)
    marks = [np.nan if _are_codes(codes, misses) else 0 for codes in rows.codes[:, -columns:].T]
    found = {name: np.full(shape, np.nan) for name, shape in stage.shapes(spec.sizes[0]).items()}
    lengths = np.add(stage.categories[-columns:], 1)
    found["scale"][-columns * stage.category_units :] = np.repeat(marks, stage.category_units)
    found["categories"][-lengths.sum() :] = np.repeat(marks, lengths)[:, None]
    return found


def _are_codes(codes: np.ndarray, truth: np.ndarray) -> bool:
    """Whether the target's mean jumps from one value to the next, alike in two halves of the rows.

    For an amount it moves smoothly, and values of its own would only learn the noise.
    """
    truth, codes = truth[codes >= 0], codes[codes >= 0]
    order = np.argsort(codes, kind="stable")
    cells, size = 2 * codes[order] + np.arange(len(codes)) % 2, 2 * codes.max(initial=0) + 2
    counts = np.bincount(cells, minlength=size).reshape(-1, 2)
    sums = np.stack([np.bincount(cells, own, size) for own in truth[order].T], 1)
    seen = counts.all(1)
    if seen.sum() < 3:
        return False
    means = sums.reshape(len(counts), 2, -1)[seen] / counts[seen, :, None]
    jumps = means[1:-1] - (means[:-2] + means[2:]) / 2
    precision = 1 / np.convolve((1 / counts[seen]).sum(1), [0.25, 1, 0.25], "valid")
    agreement = precision * (jumps[:, 0] * jumps[:, 1]).sum(1)
    # The halves differ by noise alone. This is the standard error that such noise would give.
    error = 0.4 * np.linalg.norm(precision * np.square(jumps[:, 0] - jumps[:, 1]).sum(1))
    is_clear = agreement.sum() > 2 * error
    return is_clear and agreement.sum() / precision.sum() > 0.01 * truth.var(0).sum()
