"""A model's scores as tables and sentences, for a terminal, a notebook and the report."""

import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from jaxffn.data.targets import Targets
from jaxffn.spec.losses import Gaussian, Huber, Own, Quantile
from jaxffn.spec.schema import Spec
from jaxffn.text import listed

Scores: TypeAlias = Mapping[str, Mapping[str, float]]
"""By their rows, such as `validation`, and then by name."""

AMOUNTS = ("rmse", "mae", "interval_width")
BY_CLASS = ("precision_", "recall_")
ERRORS = "_standard_error"
MOST_CLASSES = 20


def score_rows(scores: Scores) -> list[tuple[str, ...]]:
    """Sets of scores side by side, as cells of text."""
    kinds = [kind for kind in scores if not kind.endswith(ERRORS)]
    names = dict.fromkeys(n for kind in kinds for n in scores[kind] if not n.startswith(BY_CLASS))
    return [
        ("", *(kind.replace("_", " ") for kind in kinds)),
        *((name, *(figure(scores, kind, name) for kind in kinds)) for name in names),
    ]


def class_rows(scores: Scores) -> list[tuple[str, ...]]:
    """Each class's precision and recall; of many, those with the lowest recall. Empty if none."""
    kinds = [kind for kind in scores if _recalls(scores[kind])]
    if not kinds:
        return []
    recalls = _recalls(scores[kinds[0]])
    shown = sorted(recalls, key=recalls.__getitem__)[:MOST_CLASSES]
    columns = [(kind, prefix) for kind in kinds for prefix in BY_CLASS]
    rows = [("class", *(f"{kind} {prefix[:-1]}".strip() for kind, prefix in columns))]
    for label in filter(shown.__contains__, recalls):
        rows.append((label, *(figure(scores, kind, prefix + label) for kind, prefix in columns)))
    if len(recalls) > len(shown):
        rows.append((f"{len(recalls) - len(shown):,} with more recall", *("" for _ in columns)))
    return rows


def _recalls(values: Mapping[str, float]) -> dict[str, float]:
    prefix = "recall_"
    return {name.removeprefix(prefix): v for name, v in values.items() if name.startswith(prefix)}


def figure(scores: Scores, kind: str, name: str) -> str:
    """One score, with its standard error if it has one."""
    if name not in scores[kind]:
        return ""
    value, error = scores[kind][name], scores.get(kind + ERRORS, {}).get(name)
    has_unit = name in AMOUNTS or (name == "loss" and "accuracy" not in scores[kind])
    digits = 4
    if has_unit and 0 < abs(value) < math.inf and not 0.01 <= abs(value) < 10:  # five that count
        digits = max(4 - math.floor(math.log10(abs(value))), 0)
    numbers = (value,) if error is None else (value, error)
    if digits > 9 or not abs(value) < 1e12:
        return " ± ".join(f"{number:.4e}" for number in numbers)
    return " ± ".join(f"{round(number, digits) + 0.0:.{digits}f}" for number in numbers)  # not -0


def headline(spec: Spec, scores: Mapping[str, float]) -> str:
    """The score to judge the model by."""
    if isinstance(spec.loss, Own) and spec.task == "regression" and "loss" in scores:
        return "loss"
    if spec.task != "regression":
        return spec.threshold if isinstance(spec.threshold, str) else "accuracy"
    if isinstance(spec.loss, Quantile | Huber | Gaussian):
        return "loss"
    return "mae" if spec.loss_function.name == "absolute" else "rmse"


def notes(spec: Spec, scores: Scores) -> Iterator[str]:
    """Where the scores that `fit` recorded come from."""
    if "validation" in scores and spec.has_backtest and not isinstance(spec.train.validation, str):
        yield "Validation is a backtest: the same run, on the older rows, answered the newest."
    elif "validation_standard_error" in scores:
        yield "No validation row had a say in the weights or the blend that answered it."
    elif "validation" in scores:
        yield "The validation rows were not trained on, but they chose the best epoch."
    if "test" in scores:
        yield "The test rows had no part in training."
    if any(kind.endswith(ERRORS) for kind in scores):
        yield "± is the standard error."
    if any(kind.endswith("_baseline") for kind in scores):
        yield "The baseline is the best constant answer, whatever the inputs."


def class_notes(spec: Spec, threshold: float | None) -> Iterator[str]:
    if spec.positive_class is not None:
        yield f"Precision, recall, F1 and AUC are for the class {spec.positive_class!r}."
    if threshold is not None:
        what = "A label" if spec.positive_class is None else "It"
        yield f"{what} is predicted from a probability of {threshold:.4g}."


def warnings(spec: Spec, targets: Targets, scores: Scores) -> Iterator[str]:
    """What a user must not overlook."""
    for kind in [kind for kind in ("test", "validation") if f"{kind}_baseline" in scores][:1]:
        own, name = scores[kind], headline(spec, scores[kind])
        if name not in own or name not in scores[f"{kind}_baseline"]:
            return
        lead = own[name] - scores[f"{kind}_baseline"][name]
        lead = -lead if name in ("loss", "rmse", "mae") else lead
        if lead <= 0:
            yield f"The model does not beat the baseline's {name}."
        elif lead <= scores.get(kind + ERRORS, {}).get(name, 0):
            yield f"The model does not beat the baseline's {name} by more than its standard error."
        missed = [repr(label) for label, recall in _recalls(own).items() if not recall]
        if missed:
            remedy = "train.class_weight=balanced"
            if spec.threshold is None and (targets.is_two_classes or targets.task == "multilabel"):
                rare = f" and positive_class={missed[0]}" if targets.is_two_classes else ""
                remedy = f"threshold=f1{rare}"
            yield f"It found no row of {listed(missed, 5)}. If those matter, set {remedy}."
