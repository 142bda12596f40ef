"""How worked arithmetic is written: its digits, how much of it, and its columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxffn.network.params import count
from jaxffn.spec.schema import Spec
from jaxffn.text import aligned

SMALL = 250  # params of a network that is written out in full
MOST_ROWS, MOST_TERMS = 10, 4


@dataclass(frozen=True)
class Board:
    """Calling it writes a number."""

    digits: int
    in_full: bool = True
    decimals: bool = False
    """Whether `digits` counts those after the point, for numbers that are not tiny or round."""

    @classmethod
    def of(cls, spec: Spec, in_full: bool) -> "Board":
        """Weights written by hand get checked by hand. Trained ones only need to fit on a line."""
        digits = 6 if any(layer.is_written for layer in spec.layers) else 4
        return cls(digits, in_full or count(spec) <= SMALL)

    def __call__(self, value: float) -> str:
        value = float(value) + 0.0  # not -0
        if self.decimals and 0.01 <= abs(value) < 1000 and abs(value - round(value, 4)) > 1e-7:
            return f"{value:.{self.digits}f}"
        return f"{value:.{self.digits if abs(value) < 1000 else 7}g}"

    def factor(self, value: float) -> str:
        return f"({self(value)})" if value < 0 else self(value)

    def signed(self, value: float) -> str:
        return f"- {self(-value)}" if value < 0 else f"+ {self(value)}"

    def largest(self, values: np.ndarray, most: int = MOST_ROWS) -> list[int]:
        """The places of the values to show: all, or those furthest from zero, in their order."""
        order = np.argsort(-np.abs(values), kind="stable")
        return sorted(order[: None if self.in_full else most].tolist())

    def terms(self, values: np.ndarray, weights: np.ndarray) -> str:
        """Value × weight for each; of many, the two largest and the total of the others."""
        products = values * weights
        shown = self.largest(products, MOST_TERMS if len(weights) <= MOST_TERMS else 2)
        text = " + ".join(f"{self.factor(values[i])}×{self.factor(weights[i])}" for i in shown)
        others = np.delete(products, shown)
        return f"{text} {self.signed(others.sum())} [{len(others)} more]" if len(others) else text


def columns(rows: Sequence[Sequence[str]], total: int) -> Iterator[str]:
    """Some of `total` rows of cells, aligned."""
    if rows:
        yield aligned([("  " + first, *rest) for first, *rest in rows], gap=" ")
    if total > len(rows):
        yield f"  ... and {total - len(rows):,} more"
