"""Inputs that give the target away."""

from collections.abc import Iterable

import numpy as np

from jaxffn.data.statistics import TrainingRows
from jaxffn.data.targets import targets_of
from jaxffn.errors import log
from jaxffn.spec.data import BUILT_IN
from jaxffn.tables.table import Column
from jaxffn.text import listed

ROWS, VALUES = 2000, 400_000  # the most to look at
NEAR = 0.02  # the share of the rows within which two amounts rank alike
OF_CHANCE = 0.07


def note_leaks(training: TrainingRows, names: Iterable[str], is_amount: bool) -> None:
    """Name the columns that, each on its own, leave next to nothing of a target unexplained."""
    names, targets = list(names), training.table.targets
    if targets is None or len(names) < 2 or training.table.name in BUILT_IN:
        return
    most = min(ROWS, max(VALUES // len(names), 256))
    rows = np.random.default_rng(0).choice(training.rows, min(most, len(training.rows)), False)
    sample = training.table.take(rows)
    for target, column in list(targets_of(sample).columns.items())[:10]:
        _, codes, counts = np.unique(column.values, return_inverse=True, return_counts=True)
        ranks = (np.cumsum(counts) - counts / 2)[codes]
        near = max(NEAR * len(ranks), 1) if is_amount else 0
        found = [name for name in names if _gives_away(sample.column(name), ranks, near)]
        if found and target not in found:  # an autoencoder is meant to read its targets
            names_found = listed(map(repr, found), 5)
            log.warning(
                "%s all but gives the target on its own. If it will not be known when you "
                "predict, the scores are too good to be true: add it to `data.exclude`.",
                f"Each of {names_found}" if found[1:] else f"The column {names_found}",
            )


def _gives_away(column: Column, ranks: np.ndarray, near: float) -> bool:
    """Whether the target's ranks hardly ever jump between rows that are neighbours in the column.

    The rows come in random order, which shows how often they jump by chance.
    """
    order = np.argsort(column.values)
    pairs = np.diff(column.values[order]) == 0 if column.is_coded else np.ones(len(order) - 1, bool)

    def jumps(values: np.ndarray) -> int:
        return int(np.count_nonzero((np.abs(np.diff(values)) > near) & pairs))

    chance, least = jumps(ranks), 0 if column.is_coded else jumps(np.sort(ranks))
    is_enough = chance >= max(20, 2 * least) and pairs.mean() > 0.5
    return bool(is_enough and jumps(ranks[order]) - least < OF_CHANCE * chance)
