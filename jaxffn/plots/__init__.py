"""Pictures of a model. Each is a matplotlib Figure, made without pyplot or any global setting."""

from jaxffn.plots.charts import calibration, confusion, history, importance, predicted
from jaxffn.plots.diagram import network
from jaxffn.plots.maps import neuron_maps
from jaxffn.plots.slopes import activations
from jaxffn.plots.surfaces import regions

__all__ = [
    "activations",
    "calibration",
    "confusion",
    "history",
    "importance",
    "network",
    "neuron_maps",
    "predicted",
    "regions",
]
