"""How much each of the user's columns matters to a score."""

from dataclasses import replace

import numpy as np

from jaxffn.errors import DataError, SpecError
from jaxffn.network.metrics import as_cost
from jaxffn.network.params import count_in_use
from jaxffn.spec.schema import SCORES
from jaxffn.tables.sources import Rows
from jaxffn.tables.table import Table
from jaxffn.text import suggest
from jaxffn.workflows.model import Model, check_model
from jaxffn.workflows.predicting import predictor
from jaxffn.workflows.scoring import examples_for, has_loss, scores

FLOPS = 1e11  # to spend on the importances of all the columns
FEWEST_ROWS, MOST_ROWS = 128, 4096


def importance(
    model: Model,
    x: Rows | None = None,
    y: Rows | None = None,
    *,
    score: str = "loss",
    rows: int | None = None,
    seed: int = 0,
) -> dict[str, float]:
    """How much worse a score gets when each column is shuffled, the most important first.

    Args:
        x, y: As for `evaluate`.
        score: Any that `evaluate` gives.
        rows: How many to score: a sample of a long table, or a short one shuffled many times.
            If None, 4,096, or fewer where the model is large and the columns are many.
        seed: Decides the sample and the shuffles.
    """
    check_model(model)
    known = ("loss", *SCORES[model.encoding.targets.task])
    if score not in known:
        raise SpecError(f"This model has no score {score!r}. {suggest(score, known)}")
    if score == "loss" and not has_loss(model.spec):
        raise SpecError(
            "The model's loss is not saved. Pass it to ffn.load, or name another score."
        )
    if rows is not None and rows < 2:
        raise SpecError(f"`rows` must be 2 or more, not {rows}.")
    return permutation_importance(model, examples_for(model, x, y), score, rows, seed)


def permutation_importance(
    model: Model, table: Table, score: str = "loss", rows: int | None = None, seed: int = 0
) -> dict[str, float]:
    """`importance`, of rows that have been read."""
    run, encoding, plain = predictor(model), model.encoding, model.encoding.unrotated()
    rng, rows = np.random.default_rng(seed), rows or affordable_rows(model)
    sample, donors = _drawn(table, rows, rng), _drawn(table, rows, rng)
    truth = encoding.targets.encode(sample)

    def cost(inputs: np.ndarray) -> float:
        x = encoding.rotated(inputs).astype(run.dtype, copy=False)
        outcome = run.outcome(x, None, truth, sample.row_weights)
        found = scores(model.spec, encoding.targets, outcome, [score])
        if score not in found:
            raise DataError(f"These rows leave {score} undefined. Use more rows or another score.")
        return as_cost(score, found[score])

    places: dict[str, list[int]] = {name: [] for name in encoding.columns}
    for place, sources in enumerate(plain.sources):
        for name in sources:
            places[name].append(place)
    combined = {name for sources in plain.sources if len(set(sources)) > 1 for name in sources}
    inputs, shuffled = plain.inputs(sample, run.dtype), plain.inputs(donors, run.dtype)
    before, rises = cost(inputs), dict.fromkeys(places, 0.0)
    for name, at in places.items():
        own = inputs[:, at]
        if name in combined:  # a feature of several columns must be worked out again
            mixed = replace(sample, columns={**sample.columns, name: donors.column(name)})
            rises[name] = cost(plain.inputs(mixed, run.dtype)) - before
        elif (own != shuffled[:, at]).any():
            inputs[:, at] = shuffled[:, at]
            rises[name] = cost(inputs) - before
            inputs[:, at] = own
    return dict(sorted(rises.items(), key=lambda item: -item[1]))


def affordable_rows(model: Model) -> int:
    flops_a_row = 2 * count_in_use(model.spec) * (model.members or 1) * len(model.encoding.columns)
    return int(np.clip(FLOPS / flops_a_row, FEWEST_ROWS, MOST_ROWS))


def _drawn(table: Table, rows: int, rng: np.random.Generator) -> Table:
    """At most so many of the rows that have a weight, in random order and equally often."""
    pool = np.flatnonzero(table.row_weights)
    shuffles = [rng.permutation(pool) for _ in range(max(1, rows // len(pool)))]
    return table.take(np.concatenate(shuffles)[:rows])
