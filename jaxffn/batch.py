"""Encoded rows, in the one form in which they reach a training step."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

Values: TypeAlias = Any
"""A NumPy or a JAX array."""


class Batch(NamedTuple):
    """A pytree of rows. Categories stay codes, so memory does not grow with how many there are."""

    numbers: Values
    """(rows, numbers): scaled, and followed by the flags of missing values."""
    codes: Values
    """(rows, columns of categories): each category's place in its column, or -1 for none."""
    y: Values
    """(rows,) class numbers under a softmax, and otherwise (rows, units)."""
    weight: Values
    """(rows,)"""

    def take(self, rows: Values) -> "Batch":
        return Batch(*(field[rows] for field in self))


def dense(xp: Any, numbers: Values, codes: Values, categories: Sequence[int]) -> Values:
    """The network's inputs: the numbers, then a 0 or 1 for each category of each column.

    Args:
        xp: The array namespace.
        numbers, codes: As in a Batch.
        categories: How many each column of codes has.
    """
    if not categories:
        return numbers
    one_hots = [codes[:, i : i + 1] == xp.arange(size)[None] for i, size in enumerate(categories)]
    return xp.concatenate([numbers, xp.concatenate(one_hots, 1).astype(numbers.dtype)], 1)
