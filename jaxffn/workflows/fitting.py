"""`fit`: from a spec and rows to a Model."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, TypeAlias

import jax
import optax
from numpy.typing import ArrayLike

from jaxffn import files
from jaxffn.errors import SpecError, log
from jaxffn.network.params import Params, shapes
from jaxffn.spec.data import ENCODING_FIELDS, MEANING_FIELDS, Data
from jaxffn.spec.loader import SpecSource, load_spec, override, own_activations, with_own_loss
from jaxffn.spec.schema import Spec, Task
from jaxffn.tables.sources import Rows, Source
from jaxffn.text import listed
from jaxffn.training.devices import max_over_hosts
from jaxffn.training.step import LossFunction, Objective
from jaxffn.workflows.assembling import assemble
from jaxffn.workflows.checkpoints import Checkpoint, Identity, SavedRun
from jaxffn.workflows.dividing import divide, open_examples
from jaxffn.workflows.members import (
    Team,
    history_of,
    is_extra_alone,
    outcome_on,
    starts_of,
    team_of,
)
from jaxffn.workflows.model import Model, check_model
from jaxffn.workflows.model_files import read_start
from jaxffn.workflows.predicting import predictor
from jaxffn.workflows.preparing import (
    Problem,
    auto_units,
    for_objective,
    own_validation,
    prepare,
    prepare_backtest,
    settle,
    with_source,
)
from jaxffn.workflows.racing import race, share_done
from jaxffn.workflows.scoring import scores, scores_by_class

Record: TypeAlias = dict[str, float]
"""A row of the history."""


def fit(
    spec: SpecSource,
    x: Rows | None = None,
    y: Rows | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    validation: Rows | None = None,
    start: Model | files.Location | None = None,
    params: Params | Mapping[str, Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: LossFunction | None = None,
    objective: Objective | None = None,
    callback: Callable[[Record], object] | None = None,
    progress: Callable[[float, Record], object] | None = None,
    devices: int | None = None,
    checkpoint: files.Location | Checkpoint | None = None,
) -> Model:
    """Train a network.

    Args:
        spec: A Spec, a file, a shipped spec's name or a mapping.
        x: A table that holds the target, inputs (rows, columns) beside `y`, or an iterable of
            batches. The spec's own data if None.
        y: Labels or amounts, (rows,) or (rows, targets).
        sample_weight: (rows,).
        validation: Your own validation rows: a table, `(x, y)` or `(x, y, sample_weight)`.
        start: A model or its file to go on from, with its encoding and classes. Or a checkpoint,
            for its weights alone.
        params: Weights to start from, for a spec that fits no encoding. `params["extra"]` is any
            pytree for an objective to learn, and may be given alone.
        optimizer: Replaces the spec's optimizer, schedule and clipping.
        loss: From a batch's logits and targets to a loss for each row.
        objective: From the params, a batch's encoded inputs, its targets and a key, to a loss
            for each row. With an array `x`, it needs no `y`.
        callback: Gets each row of the history as it is made. Returning True ends training.
        progress: Gets the share done and the latest row, a few times a second.
        devices: How many devices to use; chosen from the size of the job if None.
        checkpoint: A file to save the run in as it goes, and to continue from if it exists.

    >>> model = ffn.fit({"data": {"target": "price"}, "hidden": [64, 64]}, "houses.csv")
    """
    if isinstance(optimizer, str | dict):
        raise SpecError(
            "`optimizer` takes an optax transformation. Put a name in the spec instead."
        )
    if start is not None and params is not None and not is_extra_alone(params):
        raise SpecError("`start` brings its own params. Pass one or the other.")
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint(checkpoint)
    functions = optimizer, loss, objective, callback, progress
    job = Job(validation, start, params, *functions, devices, checkpoint)
    spec, source = with_source(load_spec(spec), x), Source(x, y, sample_weight)
    return run(*for_objective(spec, source, objective), job).model


class Job(NamedTuple):
    """The arguments of `fit`, and one of the command line's."""

    validation: Any = None
    start: Any = None
    params: Any = None
    optimizer: optax.GradientTransformation | None = None
    loss: LossFunction | None = None
    objective: Objective | None = None
    callback: Callable[[Record], object] | None = None
    progress: Callable[[float, Record], object] | None = None
    devices: int | None = None
    checkpoint: Checkpoint | None = None
    spec_for: Callable[[Task], Spec] | None = None
    """Gives the spec to train once the rows have shown their task. It must read them alike."""


class Fitted(NamedTuple):
    model: Model
    problem: Problem

    def training_scores(self) -> dict[str, float]:
        """Of a run in memory, from the rows that it has encoded."""
        model, rows = self.model, self.problem.splits[0].train
        outcome = outcome_on(predictor(model), self.problem.dataset, rows)
        scored = model.spec, model.encoding.targets, outcome
        return scores(*scored) | scores_by_class(*scored, model.terms)


def run(spec: Spec, source: Source, job: Job) -> Fitted:
    """Read, divide, settle, encode, train and assemble."""
    start = job.start
    if isinstance(start, str | os.PathLike):
        start = read_start(start, own_activations(spec))
    elif start is not None:
        check_model(start)
    kept = start.encoding if isinstance(start, Model) else None
    spec = _going_on_from(spec, start) if isinstance(start, Model) else spec
    saved = SavedRun(job.checkpoint)
    with ExitStack() as stack:
        opened = open_examples(saved.reading(spec), source, kept, saved.shares)
        examples = stack.enter_context(opened)
        if job.spec_for:
            spec = job.spec_for(examples.task(spec))
        spec = saved.as_begun(spec)
        validation = own_validation(spec, job.validation)
        division = divide(saved.reading(spec), examples, validation is not None)
        fitted = kept or saved.encoding(division)
        spec, encoding = settle(
            with_own_loss(division.spec, job.loss, job.objective), division.training, fitted
        )
        problems = [prepare(stack, division, spec, encoding, validation)]
        holds_out = validation is None and bool(spec.train.validation)
        if holds_out and spec.has_backtest:
            problems.append(prepare_backtest(stack, division, problems[0], kept))
        del examples, division  # The encoded rows are all that training needs.

        if holds_out and isinstance(start, Model) and start.history:
            log.warning(
                "If the model to start from was trained on any of these rows, the validation "
                "scores and the intervals are too hopeful. Pass unseen rows as validation=."
            )
        _check_optimizer(spec, job.optimizer)
        teams = [
            team_of(one, starts_of(one, start, job.params), saved.cross_fits) for one in problems
        ]
        identity = Identity(teams, job.optimizer)
        identity.check_hosts_agree()
        saved.restore(identity)
        calls = race(teams, job.optimizer, job.devices, one_round=job.callback is not None)
        calls = stack.enter_context(closing(calls))
        if job.checkpoint:
            calls = stack.enter_context(closing(saved.saving(calls, identity)))
        _watch(calls, teams, job)
        return Fitted(assemble(teams[0], *teams[1:2]), problems[0])


def _going_on_from(spec: Spec, model: Model) -> Spec:
    """The spec with all that the model's encoding was made by."""
    task, data = model.encoding.targets.task, model.spec.data
    if spec.task not in (None, task):
        raise SpecError(f"The spec is for {spec.task}, but the model to start from is for {task}.")
    if spec.data:
        _check_columns(spec.data, model)
    changes: dict[str, Any] = {
        "task": task,
        "output.units": spec.widths[-1] or model.spec.sizes[-1],
        **auto_units(spec, model.spec.sizes[1:-1]),
    }
    if spec.output.activation is None:
        changes["output.activation"] = model.spec.output.activation
    if data and not spec.data:
        changes["data"] = data.model_copy(update={"source": None, "test": 0.0, "skip_footer": 0})
    elif data:
        changes |= {f"data.{key}": getattr(data, key) for key in ENCODING_FIELDS}
        for key in MEANING_FIELDS:
            changes[f"data.{key}"] = getattr(spec.data, key) or getattr(data, key)
    elif spec.data:
        changes |= {"data.scale": "none", "data.target_scale": "none"}
    return override(spec, changes)


def _check_columns(data: Data, model: Model) -> None:
    targets, own = model.encoding.targets.names, model.spec.data or Data()
    afresh = "To use its weights alone, pass start=ffn.build(spec, model.params, rows=table)."
    if targets and data.target and set(targets) != set(data.target):
        raise SpecError(f"The model to start from predicts {listed(targets, 5)}. {afresh}")
    for name in data.exclude:
        if name in model.encoding.columns and name not in own.exclude:
            raise SpecError(f"The model to start from reads {name!r}, so it cannot be excluded.")


def _check_optimizer(spec: Spec, optimizer: optax.GradientTransformation | None) -> None:
    if optimizer is None:
        return
    if not hasattr(optimizer, "update"):
        raise SpecError("`optimizer` takes an optax transformation, such as optax.adam(1e-3).")

    def first_update(params: Params) -> Any:
        extra = {"value": 0.0, "grad": params, "value_fn": optax.tree.norm}
        update = optax.with_extra_args_support(optimizer).update
        return optax.apply_updates(
            params, update(params, optimizer.init(params), params, **extra)[0]
        )

    try:
        jax.eval_shape(first_update, shapes(spec))
    except (AttributeError, TypeError, ValueError) as error:
        raise SpecError(
            f"This optimizer cannot update plain params ({error}). One that needs its own kind, "
            "as optax.lookahead does, needs a training loop of your own."
        ) from error


def _watch(calls: Iterator[None], teams: list[Team], job: Job) -> None:
    """Make the calls to their end, telling the user's functions of the first team's."""
    _, members, runs = teams[0]
    told = [len(run.log) for run in runs]
    latest: Record = {}
    for _ in calls:
        if not (job.callback or job.progress):
            continue
        for i, (member, run) in enumerate(zip(members, runs, strict=True)):
            if told[i] == len(run.log):
                continue
            told[i] = len(run.log)
            latest = {"member": i} if len(members) > 1 else {}
            latest |= {name: row[0] for name, row in history_of(member, run.log[-1][-1:]).items()}
            if job.callback and max_over_hosts(bool(job.callback(latest)))[0]:
                return
        if job.progress:
            job.progress(sum(map(share_done, teams)) / len(teams), latest)
