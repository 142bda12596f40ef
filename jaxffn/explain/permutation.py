"""How much each of the user's columns matters to the score."""

from typing import Any

import numpy as np

from jaxffn.data.examples import Examples, load_examples
from jaxffn.data.inputs import match_columns
from jaxffn.data.targets import encode_targets
from jaxffn.data.transform import Counts, write
from jaxffn.data.values import Columns
from jaxffn.errors import DataError, SpecError, suggest
from jaxffn.network.params import count
from jaxffn.network.scores import HIGHER_IS_BETTER
from jaxffn.spec.rules import SCORES
from jaxffn.workflows.explain.probes import rotate, unrotated
from jaxffn.workflows.model import Model
from jaxffn.workflows.prediction import predictor, reading_spec
from jaxffn.workflows.scoring import scores

ARITHMETIC, FEWEST_ROWS, MOST_ROWS = 1e11, 128, 4096


class _Shuffled(Columns):
    """Rows that take one column from other rows."""

    def __init__(self, rows: Columns, name: str, donors: Columns) -> None:
        super().__init__(rows.rows, rows.names)
        self._name, self._donors = name, donors

    def column(self, name: str) -> Any:
        return self._donors.column(name) if name == self._name else super().column(name)


def importance(
    model: Model,
    x: Any = None,
    y: Any = None,
    *,
    score: str = "loss",
    rows: int | None = None,
    seed: int = 0,
) -> dict[str, float]:
    """How much worse `score` gets when each column is shuffled, the most important first.

    It is measured on `rows` rows: a sample of a long table, or a short one shuffled many times.
    If None, they are 4,096, or fewer where the model is large and the columns are many.
    """
    run, encoding, plain = predictor(model), model.encoding, unrotated(model.encoding)
    if score not in (known := ("loss", *SCORES[encoding.targets.task])):
        raise SpecError(f"This model has no score {score!r}. {suggest(score, known)}")
    rows = affordable_rows(model) if rows is None else rows
    if rows < 2:
        raise SpecError(f"`rows` must be 2 or more, not {rows}.")
    loaded = isinstance(x, Examples)
    examples = x if loaded else load_examples(reading_spec(model, x), x, y, encoding=encoding)
    weight = np.ones(len(examples)) if examples.weights is None else examples.weights
    chosen, donors = _draw(np.flatnonzero(weight), rows, seed)
    sample = examples.take(chosen)
    truth, weight = encode_targets(encoding.targets, sample), weight[chosen]
    own, other = (match_columns(encoding, part.inputs) for part in (sample, examples.take(donors)))

    def expanded(columns: Columns) -> np.ndarray:
        write(plain, columns, out := np.empty((len(columns), plain.width), run.dtype), Counts())
        return out

    def scored(inputs: np.ndarray) -> float:
        estimate = run(rotate(encoding, inputs).astype(run.dtype, copy=False), "estimates")
        found = scores(model.spec, encoding.targets, estimate, truth, weight, [score])
        if score not in found:
            raise DataError(f"These rows leave {score} undefined. Use more rows or another score.")
        return -found[score] if score in HIGHER_IS_BETTER else found[score]

    places: dict[str, list[int]] = {name: [] for name in encoding.columns}
    for place, sources in enumerate(plain.sources):
        for name in sources:
            places[name].append(place)
    joint = {name for sources in plain.sources if len(set(sources)) > 1 for name in sources}
    inputs, shuffled = expanded(own), expanded(other)
    before, losses = scored(inputs), dict.fromkeys(places, 0.0)
    for name, at in places.items():
        if name in joint:  # a feature of several columns must be worked out again
            losses[name] = scored(expanded(_Shuffled(own, name, other))) - before
        elif ((kept := inputs[:, at]) != shuffled[:, at]).any():
            inputs[:, at] = shuffled[:, at]
            losses[name], inputs[:, at] = scored(inputs) - before, kept
    return dict(sorted(losses.items(), key=lambda item: -item[1]))


def affordable_rows(model: Model) -> int:
    each = 2 * count(model.spec) * (model.members or 1) * len(model.encoding.columns)
    return int(np.clip(ARITHMETIC / each, FEWEST_ROWS, MOST_ROWS))


def _draw(pool: np.ndarray, rows: int, seed: int) -> np.ndarray:
    """(2, rows): rows to score, and for each, the row that lends it a value."""
    rng, rounds = np.random.default_rng(seed), max(1, rows // len(pool))
    draws = [np.concatenate([rng.permutation(pool) for _ in range(rounds)]) for _ in range(2)]
    return np.array(draws)[:, :rows]
