"""The specs that one spec stands for: an ensemble's variants and a search's candidates."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import islice
from typing import Any

from jaxffn.errors import SpecError
from jaxffn.spec.hyperparameters import for_prediction
from jaxffn.spec.loader import override
from jaxffn.spec.schema import Spec


def variants(spec: Spec) -> list[Spec]:
    """The ensemble's variants, or the spec alone."""
    if not (spec.train.ensemble and spec.train.ensemble.variants):
        return [spec]
    found = []
    for changes in spec.train.ensemble.variants:
        variant = _changed(spec, changes, "train.ensemble.variants")
        if _shared(variant) != _shared(spec):
            raise SpecError(
                f"train.ensemble.variants: {changes} changes what a member computes or which "
                "rows it sees. Variants may differ only in how they start and train."
            )
        found.append(variant)
    if spec.objective:
        check_one_forward_pass(found)
    return found


def check_one_forward_pass(specs: Iterable[Spec]) -> None:
    """An objective runs the network by a spec of its own, and would ignore such differences."""

    def passes(spec: Spec) -> Hashable:
        hidden = {(layer.activation, layer.dropout, layer.residual) for layer in spec.hidden}
        return frozenset(hidden), spec.output.activation, spec.dtype

    if len(set(map(passes, specs))) > 1:
        raise SpecError(
            "An objective runs the network itself, so it would ignore a change of activation, "
            "dropout, residual or dtype. Train each of those with an objective of its own."
        )


def _shared(spec: Spec) -> Any:
    same = ("validation", "validation_rows", "copies", "class_weight", "ensemble")
    return for_prediction(spec), spec.data, [getattr(spec.train, key) for key in same]


def candidate(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    found = override(_changed(spec, changes, "search.space"), {"search": None})
    if _rows(found) != _rows(spec):
        raise SpecError(
            f"search.space: {changes} would not be scored on the same rows as the rest."
        )
    return found


def _rows(spec: Spec) -> Any:
    fixed = ("source", "target", "weight", "group", "time", "test", "rows", "noise")
    return spec.task, spec.data and [getattr(spec.data, key) for key in fixed]


def _changed(spec: Spec, changes: Mapping[str, Any], where: str) -> Spec:
    try:
        return override(spec, changes)
    except SpecError as error:
        raise SpecError(f"{where}: {changes} is not valid: {error}") from None


def check_variations(spec: Spec, name: str) -> None:
    """Try each variant, and each value of the search beside the other fields' first values."""
    space = spec.search.space.items() if spec.search else ()
    ends = {key: v if isinstance(v, tuple) else (v["low"], v["high"]) for key, v in space}
    first = {key: values[0] for key, values in ends.items()}
    points = (first | {key: value} for key, values in ends.items() for value in values)
    try:
        variants(spec)
        for point in islice(points, 200):
            candidate(spec, point)
    except SpecError as error:
        raise SpecError(f"{name}: {error}") from None
