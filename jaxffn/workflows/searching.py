"""Cross-validation, and a search that cross-validates many specs at once."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxffn.data import roles, splits
from jaxffn.data.statistics import TrainingRows
from jaxffn.data.targets import fit_targets
from jaxffn.errors import DivergenceError, SpecError, each_notice_once, log
from jaxffn.network.heads import Outcome, head_of
from jaxffn.network.metrics import as_cost
from jaxffn.network.params import Params
from jaxffn.spec.data import FileFormat
from jaxffn.spec.fields import thaw
from jaxffn.spec.loader import SpecSource, load_spec, override, with_own_loss
from jaxffn.spec.losses import Gaussian
from jaxffn.spec.schema import SCORES, Range, Search, Spec
from jaxffn.spec.variations import candidate, check_one_forward_pass
from jaxffn.tables.sources import Rows, Source
from jaxffn.tables.table import Table
from jaxffn.text import Listing
from jaxffn.training.step import LossFunction, Objective
from jaxffn.workflows.assembling import assemble
from jaxffn.workflows.dividing import InMemory, with_task
from jaxffn.workflows.members import starts_of, team_of
from jaxffn.workflows.model import Model
from jaxffn.workflows.preparing import (
    Problem,
    for_objective,
    own_validation,
    prepare,
    settle,
    sized,
    with_source,
)
from jaxffn.workflows.racing import race
from jaxffn.workflows.scoring import outcome_of, scores, scores_by_class

MAX_CANDIDATES = 10_000
AT_ONCE = 64  # candidates whose states are in memory together


@dataclass(frozen=True)
class Candidate:
    """One point of a search, and how it did."""

    changes: Mapping[str, Any]
    spec: Spec
    scores: tuple[float, ...]
    """One for each fold, or none if it failed."""
    failure: str | None = None

    @property
    def mean(self) -> float:
        return float(np.mean(self.scores)) if self.scores else math.nan

    @property
    def spread(self) -> float:
        """The standard deviation over the folds."""
        return float(np.std(self.scores, ddof=1)) if len(self.scores) > 1 else math.nan


class Ranking(Listing[Candidate]):
    """The best comes first."""

    def __init__(self, candidates: Iterable[Candidate] = (), score: str = "score") -> None:
        super().__init__(candidates)
        self.score = score

    def rows(self) -> list[tuple[str, ...]]:
        rows = [("rank", self.score, "spread", *(self[0].changes if self else ()))]
        for rank, one in enumerate(self, 1):
            figures = (f"{one.mean:.4g}", f"± {one.spread:.2g}") if one.scores else ("diverged", "")
            rows.append((str(rank), *figures, *map(str, one.changes.values())))
        return rows


def cross_validate(
    spec: SpecSource,
    x: Rows | None = None,
    y: Rows | None = None,
    *,
    folds: int = 5,
    sample_weight: ArrayLike | None = None,
    params: Params | Mapping[str, Any] | None = None,
    loss: LossFunction | None = None,
    objective: Objective | None = None,
    devices: int | None = None,
) -> dict[str, list[float]]:
    """Each score on each fold, from a whole fit, encoding included, on the other folds.

    Args:
        x, y: As for `fit`, but the rows must fit in memory.
        sample_weight, params, loss, objective, devices: As for `fit`.
        folds: How many; each score is a list of that length.
    """
    spec, source = for_objective(load_spec(spec), Source(x, y, sample_weight), objective)
    if not 2 <= folds <= 1000:
        raise SpecError(f"folds must be from 2 to 1000, but it is {folds}.")
    (results,) = _cross_validate(
        spec, [spec], source, folds, _Options(params, loss, objective, devices)
    )
    if isinstance(results, DivergenceError):
        raise results
    names = dict.fromkeys(name for fold in results for name in fold)
    return {name: [fold.get(name, math.nan) for fold in results] for name in names}


def search(
    spec: SpecSource,
    x: Rows | None = None,
    y: Rows | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    params: Params | Mapping[str, Any] | None = None,
    loss: LossFunction | None = None,
    objective: Objective | None = None,
    devices: int | None = None,
    progress: Callable[[float], object] | None = None,
) -> Ranking:
    """Cross-validate the candidates of the spec's `search` section. The best comes first.

    Args:
        x, y: As for `fit`, but the rows must fit in memory.
        sample_weight, params, loss, objective, devices: As for `fit`.
        progress: Gets the share that is done.
    """
    spec = with_source(load_spec(spec), x)
    spec, source = for_objective(spec, Source(x, y, sample_weight), objective)
    plan = spec.search
    if plan is None:
        raise SpecError(
            "The spec has no `search` section. Add one, such as "
            "search: {space: {train.optimizer.learning_rate: [0.001, 0.01]}}."
        )
    points = list(_points(plan, spec.train.seed))
    specs = [candidate(spec, changes) for changes in points]
    if objective or spec.objective:
        check_one_forward_pass(specs)
    results = _cross_validate(
        spec, specs, source, plan.folds, _Options(params, loss, objective, devices, progress)
    )
    candidates, specs = [], [with_own_loss(one, loss, objective) for one in specs]
    for changes, tried, result in zip(points, specs, results, strict=True):
        if isinstance(result, DivergenceError):
            log.warning("%s: %s", changes, result)
            candidates.append(Candidate(changes, tried, (), str(result)))
        else:
            found = tuple(fold[plan.score] for fold in result if plan.score in fold)
            candidates.append(Candidate(changes, tried, found))
    scored = [one for one in candidates if one.scores]
    scored.sort(key=lambda one: as_cost(plan.score, one.mean))
    return Ranking(scored + [one for one in candidates if not one.scores], plan.score)


def _points(plan: Search, seed: int) -> Iterator[dict[str, Any]]:
    """The whole grid, or `trials` different random draws."""
    space = {key: thaw(values) for key, values in plan.space.items()}
    size = math.prod(len(v) if isinstance(v, list) else math.inf for v in space.values())
    if size <= (plan.trials or MAX_CANDIDATES):
        yield from (dict(zip(space, point, strict=True)) for point in product(*space.values()))
        return
    if not plan.trials:
        raise SpecError(f"The grid has over {MAX_CANDIDATES:,} points. Set search.trials.")
    random = np.random.default_rng(seed)
    seen: dict[str, dict[str, Any]] = {}
    for _ in range(20 * plan.trials):
        point = {key: _draw(values, random) for key, values in space.items()}
        if len(seen) < plan.trials:
            seen[repr(point)] = point
    yield from seen.values()


def _draw(values: Any, random: np.random.Generator) -> Any:
    if isinstance(values, list):
        return values[random.integers(len(values))]
    span = Range(**values)
    whole = isinstance(span.low, int) and isinstance(span.high, int)
    low, high, share = span.low, span.high + whole, random.random()
    value = low * (high / low) ** share if span.log else low + (high - low) * share
    value = math.floor(value) if whole else float(f"{value:.3g}")
    return min(max(value, low), span.high)


class _Options(NamedTuple):
    params: Any
    loss: LossFunction | None
    objective: Objective | None
    devices: int | None
    progress: Callable[[float], object] | None = None


class _Job(NamedTuple):
    spec: Spec
    table: Table


def _cross_validate(
    base: Spec,
    specs: Sequence[Spec],
    source: Source,
    folds: int,
    options: _Options,
) -> list[list[dict[str, float]] | DivergenceError]:
    """Each spec's scores on each fold. `loss` is the base spec's, so that all compare."""
    tables: dict[str, Table] = {}

    def table_for(spec: Spec) -> Table:
        """Specs that ask the same of the source share one reading of it."""
        request = roles.examples_request(spec, roles.own_source(spec, source), None)
        settings = request.format.model_dump(include=set(FileFormat.model_fields))
        key = repr(vars(request) | {"format": settings})
        if key not in tables:
            tables[key] = roles.read_examples(spec, source)
        return tables[key]

    with each_notice_once():
        table = table_for(base)
        untested = {"data.test": 0} if base.data else {}
        tasked, jobs = with_own_loss(with_task(base, table), options.loss, options.objective), []
        for spec in specs:
            own = override(spec, {"task": tasked.task, **untested})
            jobs.append(_Job(with_own_loss(own, options.loss, options.objective), table_for(spec)))
        splitter = splits.Splitter(tasked, table)
        rows = splitter.tested(np.arange(len(table))).train
        results: list[Any] = [[] for _ in specs]
        for number, fold in enumerate(splitter.folds(rows, folds)):
            for start in range(0, len(jobs), AT_ONCE):
                some = jobs[start : start + AT_ONCE]
                for i, found in enumerate(_fold(tasked, some, fold, options), start):
                    if isinstance(results[i], list):
                        results[i] = [*results[i], found] if isinstance(found, dict) else found
                if options.progress:
                    options.progress((number + (start + len(some)) / len(jobs)) / folds)
        return results


def _fold(
    base: Spec, jobs: Sequence[_Job], fold: splits.Split, options: _Options
) -> Iterator[dict[str, float] | DivergenceError]:
    """Train all the specs together. Those that split and encode alike share their rows."""
    shared: dict[Any, tuple[Problem, int]] = {}
    teams = []
    for spec, table in jobs:
        parts = ("seed", "validation", "validation_rows", "copies", "class_weight", "ensemble")
        outputs = spec.output.units, spec.output_activation, spec.positive_class, spec.threshold
        lookups = spec.embedding and (spec.embedding.category_units > 0, spec.embedding.bins)
        splitting = tuple(getattr(spec.train, part) for part in parts)
        key = spec.data, spec.dtype, spec.target_scale, outputs, lookups, splitting
        if key not in shared:
            validation = own_validation(spec, None)
            division = InMemory(spec, table, fold.train, validation is not None)
            settled = settle(spec, division.training)
            prepared = prepare(ExitStack(), division, *settled, validation)
            shared[key] = prepared, len(division.training.rows)
        problem, rows = shared[key]
        problem = replace(problem, spec=sized(spec, problem.encoding, rows))
        teams.append(team_of(problem, starts_of(problem, None, options.params)))
    for _ in race(teams, None, options.devices):
        pass
    for team, job in zip(teams, jobs, strict=True):
        try:
            yield _judged(base, assemble(team, scored=False), job.table, fold)
        except DivergenceError as error:
            yield error


def _judged(base: Spec, model: Model, table: Table, fold: splits.Split) -> dict[str, float]:
    """A candidate's scores on the fold, by the base spec's loss, class weights and target scale."""
    spec, targets = model.spec, model.encoding.targets
    weighted = spec.train.model_copy(update={"class_weight": base.train.class_weight})
    judge = spec.model_copy(update={"loss": base.loss, "train": weighted})
    outcome = outcome_of(model, table.take(fold.held_out))
    alike = (spec.target_scale, spec.is_positive) == (base.target_scale, base.is_positive)
    if targets.classes or (alike and type(model.head) is type(head_of(judge))):
        return scores(judge, targets, outcome) | scores_by_class(
            spec, targets, outcome, model.terms
        )
    found = scores(spec, targets, outcome, SCORES["regression"])
    if isinstance(base.loss, Gaussian):  # which needs deviations on its own scale
        return found
    common = fit_targets(base, TrainingRows(table, fold.train))
    amounts = model.head.restored(outcome.estimate, model.terms)
    with np.errstate(all="ignore"):
        outcome = Outcome(
            common.scaled(amounts), common.scaled(model.terms.restored(outcome.y)), outcome.weight
        )
    return scores(judge, common, outcome, ["loss"]) | found
