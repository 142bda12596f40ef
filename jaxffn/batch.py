"""Encoded rows, in the one form in which they reach a training step."""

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


Categories: TypeAlias = tuple[int | None, ...]
"""For each column of codes, the width of its one-hot. The last have None, and stay codes."""


def dense(xp: Any, numbers: Values, codes: Values, categories: Categories) -> Values:
    """The network's inputs: the numbers, a 0 or 1 for each one-hot category, and the other codes.

    Args:
        xp: The array namespace.
        numbers, codes: As in a Batch.
    """
    if not categories:
        return numbers
    sizes, parts = [size for size in categories if size is not None], []
    if sizes:
        one_hots = [codes[:, i : i + 1] == xp.arange(size)[None] for i, size in enumerate(sizes)]
        parts.append(xp.concatenate(one_hots, 1))
    if None in categories:
        parts.append(codes[:, len(sizes) : len(categories)])
    return xp.concatenate([numbers, *(part.astype(numbers.dtype) for part in parts)], 1)
