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


def note_leaks(training: TrainingRows, names: Iterable[str], is_amount: bool) -> None:
    """Name the columns that, each on its own, leave next to nothing of a target unexplained."""
    names, targets = list(names), training.table.targets
    if targets is None or len(names) < 2 or training.table.name in BUILT_IN:
        return
    most = min(ROWS, max(VALUES // len(names), 256))
    rows = np.random.default_rng(0).choice(training.rows, min(most, len(training.rows)), False)
    sample = training.table.take(rows)
    orders = np.stack([np.argsort(sample.column(name).values, kind="stable") for name in names])
    for target, column in list(targets_of(sample).columns.items())[:10]:
        found = [names[i] for i in np.flatnonzero(_is_in_order(column, orders, is_amount))]
        if found and target not in found:  # an autoencoder is meant to read its targets
            log.warning(
                "%s all but gives the target on its own. If it will not be known when you "
                "predict, the scores are too good to be true: add it to `data.exclude`.",
                f"Each of {listed(map(repr, found), 5)}"
                if found[1:]
                else f"The column {found[0]!r}",
            )


def _is_in_order(target: Column, orders: np.ndarray, is_amount: bool) -> np.ndarray:
    """For each order of the rows, whether neighbours differ far less than by chance."""
    _, codes, counts = np.unique(target.values, return_inverse=True, return_counts=True)
    chance = len(codes) - np.square(counts).sum() / len(codes)
    if chance < max(20, 2 * len(counts)) and not (is_amount and chance >= 20):
        return np.zeros(len(orders), bool)
    if is_amount and len(counts) > len(codes) / 20:
        ranks = (np.cumsum(counts) - counts / 2)[codes]
        steps = np.square(np.diff(ranks[orders])).sum(1) - np.square(np.diff(np.sort(ranks))).sum()
        return steps < 0.001 * 2 * len(codes) * ranks.var()
    changes = np.count_nonzero(np.diff(codes[orders]), axis=1) - (len(counts) - 1)
    return changes < 0.03 * chance
