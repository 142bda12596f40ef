"""The neurons' records, told in plain sentences."""

from collections.abc import Sequence

import numpy as np

from jaxffn.workflows.explain.redundancy import Neuron

LISTED = 5
MOST = 0.8


def findings(neurons: Sequence[Neuron]) -> list[str]:
    """A few sentences for each layer. As in the pictures, layers and neurons count from 1."""
    if not neurons:
        return ["The network has no hidden neurons."]
    sentences = []
    for layer in sorted({neuron.layer for neuron in neurons}):
        own = [neuron for neuron in neurons if neuron.layer == layer]
        found = _redundancy(own) or ["no neuron is dead, saturated, a duplicate or a copy"]
        sentences += [f"In hidden layer {layer + 1}, {text}." for text in found + _leaders(own)]
    return sentences


def _redundancy(layer: Sequence[Neuron]) -> list[str]:
    kinds = {
        ("is dead", "are dead", ", with the same value on every row"): [
            f"{n.unit + 1}" for n in layer if n.dead
        ],
        ("is saturated", "are saturated", ", nearly always at an end of the activation's range"): [
            f"{n.unit + 1}" for n in layer if n.saturated and not n.dead
        ],
        ("duplicates", "duplicate", " another"): [
            f"{n.unit + 1} (like {n.duplicate_of + 1})" for n in layer if n.duplicate_of is not None
        ],
        ("copies", "copy", " an input"): [
            f"{n.unit + 1} ({n.copy_of})" for n in layer if n.copy_of is not None
        ],
    }
    return [
        f"{_some(units, layer)} {one if len(units) == 1 else many}{rest}: {_listed(units)}"
        for (one, many, rest), units in kinds.items()
        if units
    ]


def _leaders(layer: Sequence[Neuron]) -> list[str]:
    """The few neurons that carry most of the output, if a third of the layer is enough."""
    ranked = sorted(layer, key=lambda neuron: -neuron.importance)
    totals = np.cumsum([neuron.importance for neuron in ranked])
    needed = int(np.searchsorted(totals, MOST * totals[-1])) + 1
    if not totals[-1] or 3 * needed > len(layer):
        return []
    units = [f"{neuron.unit + 1}" for neuron in ranked[:needed]]
    verb, share = "carries" if needed == 1 else "carry", totals[needed - 1] / totals[-1]
    part = "over 99%" if share > 0.99 else f"{share:.0%}"
    return [f"{_some(units, layer)} {verb} {part} of the layer's effect: {_listed(units)}"]


def _some(units: Sequence[str], layer: Sequence[Neuron]) -> str:
    return f"{len(units)} of {len(layer)} neuron{'s' * (len(layer) > 1)}"


def _listed(units: Sequence[str]) -> str:
    if len(units) > LISTED + 1:
        units = [*units[:LISTED], f"{len(units) - LISTED} more"]
    *first, last = units
    return f"neurons {', '.join(first)} and {last}" if first else f"neuron {last}"
