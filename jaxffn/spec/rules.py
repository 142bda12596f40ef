"""What must hold between the fields of a spec."""

from collections.abc import Iterator

from pydantic import ValidationError

from jaxffn.spec.document import Problem
from jaxffn.spec.fields import Path, thaw
from jaxffn.spec.layers import ACTIVATIONS
from jaxffn.spec.losses import Gamma, Gaussian, Own, Poisson
from jaxffn.spec.optimizers import Sgd
from jaxffn.spec.schema import SCORES, Range, Spec


def problems(spec: Spec) -> Iterator[Problem]:
    of_the_network = _shapes, _layers, _starts, _scaling, _task, _amounts, _threshold
    for rule in (*of_the_network, _training, _lbfgs, _search):
        yield from rule(spec)


def _shapes(spec: Spec) -> Iterator[Problem]:
    sizes = spec.layer_widths
    if spec.embedding and spec.layers[0].weights is not None:
        yield ("embedding",), "cannot feed a first layer that is written by hand. Remove one."
        return
    stage = spec.embedding
    if stage and spec.inputs and (stage.numbers or 0) + len(stage.categories) > spec.inputs:
        key = "categories" if stage.categories else "numbers"
        yield ("embedding", key), f"asks for more than the {spec.inputs} inputs."
    if stage and stage.categories and not stage.category_units:
        yield ("embedding", "categories"), "needs `category_units`, such as 8."
    for path, layer, fan_in, units in zip(
        spec.layer_paths, spec.layers, sizes, sizes[1:], strict=False
    ):
        rows = layer.weights
        if rows is not None and (len(rows) != fan_in or {len(row) for row in rows} != {units}):
            lengths = " or ".join(str(n) for n in sorted({len(row) for row in rows} or {0}))
            yield (
                (*path, "weights"),
                f"expected {fan_in or 'some'} rows (one for each input) of {units or 'some'} "
                f"numbers (one for each unit), but got {len(rows)} rows of {lengths}.",
            )
        if isinstance(layer.bias, tuple) and len(layer.bias) != units:
            yield (*path, "bias"), f"expected {units} numbers, but got {len(layer.bias)}."


def _layers(spec: Spec) -> Iterator[Problem]:
    sizes = spec.layer_widths
    for i, layer in enumerate(spec.hidden):
        at, first, units = ("hidden", i), i + 1 - layer.residual, sizes[i + 1]
        if first < 0:
            yield (*at, "residual"), f"spans more layers than the {i + 1} that end here."
        elif units and sizes[first] not in (None, units):
            whose = "inputs" if first == i else f"hidden.{first} has inputs"
            yield (*at, "residual"), f"needs as many units ({units}) as {whose} ({sizes[first]})."
        if layer.gated and layer.layer_norm is True:
            yield (*at, "layer_norm"), "a gated layer has two sums. Set `before`, or remove it."
        if layer.gated and layer.weights is not None:
            yield (*at, "gated"), "a gate cannot be written by hand. Pass its params to ffn.build."
    if spec.output.layer_norm is True:
        yield ("output", "layer_norm"), "the outputs cannot be normalised. Set `before`."


def _starts(spec: Spec) -> Iterator[Problem]:
    for path, layer in zip(spec.layer_paths, spec.layers, strict=True):
        if getattr(layer.bias_init, "name", layer.bias_init) == "orthogonal":
            yield (*path, "bias_init"), "is for matrices. Try lecun_normal, or a number."
        if layer.bias_init is not None and layer.bias is not True:
            yield (*path, "bias_init"), "needs `bias: true`. Remove one."


def _scaling(spec: Spec) -> Iterator[Problem]:
    if not (spec.data and any(layer.is_written for layer in spec.layers)):
        return
    problem = (
        "the spec has weights written by hand, so say which numbers they are for: "
        "`none` for the numbers as they are, or `standard` for standardised ones."
    )
    if "scale" not in spec.data.model_fields_set:
        yield ("data", "scale"), problem
    if spec.task == "regression" and spec.data.target_scale is None:
        yield ("data", "target_scale"), problem


def _task(spec: Spec) -> Iterator[Problem]:
    task, units = spec.task, spec.widths[-1]
    activation = spec.output.activation.name if spec.output.activation else None
    at = ("output", "activation")
    loss = None if isinstance(spec.loss, Own) else spec.loss
    if task and loss and (loss.name == "cross_entropy") == (task == "regression"):
        yield ("loss",), f"{loss.name} does not fit {task}. Leave `loss` out, or set `task`."
    if activation == "softmax" and units == 1:
        yield at, "a softmax of one unit is always 1. Use sigmoid, or one unit for each class."
    elif activation and task in ("classification", "multilabel"):
        if task == "multilabel" or units == 1:
            allowed = ["sigmoid", "step"]
        else:
            allowed = ["softmax"] if units else ["softmax", "sigmoid", "step"]
        if activation not in allowed:
            yield at, f"{task} with {units or 'these'} output units needs {' or '.join(allowed)}."
    if task and task != "classification":
        if spec.train.class_weight is not None:
            yield ("train", "class_weight"), f"is for classification, not {task}."
        if spec.positive_class is not None:
            yield ("positive_class",), f"is for classification, not {task}."
    scores: dict[Path, str] = {("train", "monitor"): spec.train.monitor}
    scores["search", "score"] = spec.search.score if spec.search else "loss"
    for path, score in scores.items():
        if task and score not in ("loss", *SCORES[task]):
            yield path, f"{task} has no {score}. Choose from: loss, {', '.join(SCORES[task])}."


def _amounts(spec: Spec) -> Iterator[Problem]:
    activation, units, at = spec.output_activation, spec.widths[-1], ("output", "activation")
    is_log = spec.implied_task == "regression" and spec.target_scale == "log"
    if isinstance(spec.loss, Poisson | Gamma):
        name = spec.loss.name
        if activation.name in ACTIVATIONS and activation.name not in ("exp", "softplus", "sigmoid"):
            yield at, f"{name} needs outputs above 0. Leave it out, or set exp or softplus."
        if is_log:
            yield ("data", "target_scale"), f"{name} works on the amounts themselves. Leave it out."
    elif (is_log or isinstance(spec.loss, Gaussian)) and activation.name != "linear":
        yield at, "must be linear, since outputs are logarithms here. Leave it out."
    if isinstance(spec.loss, Gaussian) and units and units % 2:
        yield ("output", "units"), "gaussian needs two for each target. Leave it out."


def _threshold(spec: Spec) -> Iterator[Problem]:
    if spec.threshold is None:
        return
    task, at = spec.implied_task, ("threshold",)
    if task == "regression":
        yield at, "is for two classes or for labels, not regression."
    if spec.task == "classification" and (spec.widths[-1] or 1) > 2:
        yield at, f"is for two classes, not {spec.widths[-1]}. Use train.class_weight for more."
    if task == "multilabel" and isinstance(spec.threshold, str) and spec.threshold != "f1":
        yield at, "for several labels, give a number or f1."


def _training(spec: Spec) -> Iterator[Problem]:
    train = spec.train
    if not train.validation:
        if train.patience:
            yield ("train", "patience"), "needs validation rows. Remove it or set train.validation."
        if train.monitor != "loss":
            yield ("train", "monitor"), "needs validation rows. Remove it or set train.validation."
    if train.patience and train.keep == "last":
        yield ("train", "patience"), "stops past the best weights, so it needs `keep: best`."
    if train.ensemble and train.restarts > 1:
        yield ("train", "restarts"), "cannot go with train.ensemble. Choose one."
    if train.min_steps and train.max_steps and train.min_steps > train.max_steps:
        yield ("train", "min_steps"), "is above train.max_steps."
    sgd = train.optimizer
    if isinstance(sgd, Sgd) and sgd.nesterov and not sgd.momentum:
        yield ("train", "optimizer", "nesterov"), "needs a momentum, such as 0.9. Or remove it."
    if train.schedule.name == "exponential" and not train.schedule.final:
        yield ("train", "schedule", "final"), "an exponential decay needs an end, such as 0.01."


def _lbfgs(spec: Spec) -> Iterator[Problem]:
    train = spec.train
    if train.optimizer.name != "lbfgs":
        return
    clashes: dict[Path, object] = {}  # each with the value that would do
    if "batch_size" in train.model_fields_set and train.batch_size != "full":
        clashes["train", "batch_size"] = "full"
    if train.schedule.name != "constant" or train.schedule.warmup:
        clashes["train", "schedule"] = "constant"
    if train.clip_norm:
        clashes["train", "clip_norm"] = 0
    if spec.data and spec.data.stream:
        clashes["data", "stream"] = "false"
    if spec.dtype == "bfloat16":
        clashes[("dtype",)] = "float32"
    for key in ("learning_rate_factor", "scale_learning_rate_factor"):
        if spec.embedding and getattr(spec.embedding, key) != 1:
            clashes["embedding", key] = 1
    if spec.embedding and spec.embedding.weight_decay:
        clashes["embedding", "weight_decay"] = 0
    for i, layer in enumerate(spec.hidden):
        if layer.dropout:
            clashes["hidden", i, "dropout"] = 0
    for path, value in clashes.items():
        remedy = f"Remove it, or set it to `{value}`."
        yield path, f"lbfgs needs the exact loss on all rows and sets its own steps. {remedy}"


def _search(spec: Spec) -> Iterator[Problem]:
    for key, values in spec.search.space.items() if spec.search else ():
        path = ("search", "space", key)
        if isinstance(values, tuple) and values:
            continue
        try:
            span = Range.model_validate(thaw(values))
        except ValidationError:
            yield path, "expected a list of values, or a range such as {low: 1, high: 9}."
            continue
        if span.low > span.high or (span.log and span.low <= 0):
            yield path, "`low` must not be above `high`, and must be above 0 on a log scale."
        if spec.search and not spec.search.trials:
            yield path, "a range is drawn from at random, so set search.trials."
