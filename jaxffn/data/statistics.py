"""What is measured of the training rows, in forms that add up over the chunks of a stream."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import starmap
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from jaxffn.tables.table import Selection, Table

K = TypeVar("K")
RANKS = np.linspace(-1, 1, 65)
GOLDEN = (5**0.5 - 1) / 2
"""The fractions of its multiples spread evenly over [0, 1), and follow no period of a table's."""


class TrainingRows(NamedTuple):
    """The only rows that an encoding may depend on."""

    table: Table
    rows: np.ndarray
    """Those of `table`: all that there are, or a uniform sample of a stream's."""
    stream: Callable[[], Iterable[tuple[Table, np.ndarray]]] | None = None
    """This host's chunks, each with its training rows, if the sample does not hold them all."""
    from_each_host: Callable[[Any], list[Any]] = lambda own: [own]

    @property
    def chosen(self) -> Selection:
        """`rows`, in a form that copies nothing if they are all of `table`."""
        return _selection(self.table, self.rows)

    def total(self, measure: Callable[[Table, Selection], Mapping[K, Any]]) -> dict[K, Any]:
        """Measures of all the rows, each added up over the chunks and the hosts."""
        if self.stream is None:
            return dict(measure(self.table, self.chosen))
        parts = ((chunk, _selection(chunk, rows)) for chunk, rows in self.stream() if len(rows))
        return _summed(self.from_each_host(_summed(starmap(measure, parts))))


def _selection(table: Table, rows: np.ndarray) -> Selection:
    return slice(None) if len(rows) == len(table) else rows


def _summed(parts: Iterable[Mapping[K, Any]]) -> dict[K, Any]:
    total: dict[K, Any] = {}
    for part in parts:
        for key, value in part.items():
            if key in total:
                total[key] += value
            else:
                total[key] = value
    return total


@dataclass(frozen=True)
class Moments:
    """Of one column of numbers."""

    count: int = 0
    missing: int = 0
    mean: float = 0.0
    spread: float = 0.0
    low: float = math.inf
    high: float = -math.inf

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """From float64 values, with NaN for missing."""
        gaps = np.isnan(values)
        missing = int(np.count_nonzero(gaps))
        values = values[~gaps] if missing else values
        if not len(values):
            return cls(missing=missing)
        low, high = float(values.min()), float(values.max())
        if low == high:
            return cls(len(values), missing, low, 0.0, low, high)
        half_range = high / 2 - low / 2
        unit = 1.0 if 1e-100 < half_range < 1e100 else half_range  # Keeps the squares in range.
        values = values if unit == 1 else values / unit
        mean = values.mean()
        offsets = values - mean
        spread = np.sqrt(np.square(offsets, out=offsets).mean())
        return cls(len(values), missing, float(mean * unit), float(spread * unit), low, high)

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        share = other.count / max(count, 1)
        gap = other.mean - self.mean
        within = (self.spread * math.sqrt(1 - share), other.spread * math.sqrt(share))
        spread = math.hypot(*within, gap * math.sqrt(share * (1 - share)))
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Moments(
            count, self.missing + other.missing, self.mean + share * gap, spread, low, high
        )

    def center_and_scale(
        self,
        method: Literal["none", "standard", "robust", "rank"],
        sample: np.ndarray | None = None,
    ) -> tuple[float, float]:
        """A constant column gets the scale 1. Quartiles come from the sample."""
        if method == "none" or not self.count:
            return 0.0, 1.0
        if self.low == self.high:
            return self.low, 1.0
        if sample is None or method == "standard":
            return self.mean, self.spread
        places = np.array([0.25, 0.5, 0.75]) * (len(sample) - 1)
        ordered, below, part = np.sort(sample), places.astype(np.intp), places % 1
        first, median, third = ordered[below] + part * (ordered[below + 1] - ordered[below])
        return float(median), float(third - first or self.high / 2 - self.low / 2)

    def reaching(self, sample: np.ndarray) -> np.ndarray:
        """A sample without its gaps, and with the column's extremes if it missed them."""
        sample = sample[~np.isnan(sample)]
        ends = {self.low, self.high} - {sample.min(initial=np.inf), sample.max(initial=-np.inf)}
        return np.append(sample, sorted(ends)) if ends else sample


def rank_knots(scaled: np.ndarray) -> np.ndarray:
    """The rising values that map to `RANKS`.

    Half of the range is shared out by rows and half by distinct values, so that a common value
    such as zero cannot take most of it. Values that differ by rounding alone count as one.
    """
    distinct, counts = np.unique(scaled.clip(-1e30, 1e30).astype(np.float32), return_counts=True)
    if len(distinct) < 2:
        return RANKS
    shares = counts / len(scaled) + 1 / len(distinct)
    middles = np.cumsum(shares) - shares / 2
    return np.interp(np.linspace(middles[0], middles[-1], len(RANKS)), middles, distinct)


def trend_spread(scaled: np.ndarray) -> float:
    """Two standard deviations, which spreads a column as ranks do. Wild values play no part."""
    return 2 * (Moments.of(tamed(scaled)).spread or Moments.of(scaled).spread or 1.0)


def tamed(values: np.ndarray) -> np.ndarray:
    """With the outer half percent at each end clipped."""
    return values.clip(*np.quantile(values, [0.005, 0.995], method="nearest"))


def frequency_follows_order(counts: np.ndarray) -> bool:
    """As it does for the sorted values of an amount, which thin out at the ends, and not codes'."""
    sizes = np.log(counts)
    within = sum(part.var() * len(part) for part in np.array_split(sizes, 8))
    return sizes.var() > 0.1 and within < 0.7 * sizes.var() * len(sizes)


def sums_of_products(blocks: Iterable[np.ndarray], shift: np.ndarray) -> dict[str, Any]:
    """What `principal_components` needs of some rows. `shift` guards against cancellation."""
    shifted = (block - shift for block in blocks)
    return _summed({"rows": len(x), "sums": x.sum(0), "products": x.T @ x} for x in shifted)


def principal_components(
    total: Mapping[str, Any], shift: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean (width,) and the leading directions (width, count)."""
    scatter = total["products"] - np.outer(total["sums"], total["sums"]) / total["rows"]
    directions = np.linalg.eigh(scatter)[1][:, ::-1][:, :count]
    return total["sums"] / total["rows"] + shift, _upright(directions)


def principal_components_of(x: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The same for rows at hand, which is quicker where they are fewer than their columns."""
    mean = x.mean(axis=0)
    return mean, _upright(np.linalg.svd(x - mean, full_matrices=False)[2][:count].T)


def _upright(directions: np.ndarray) -> np.ndarray:
    """A direction's sign is arbitrary, so make its largest entry positive."""
    largest = directions[np.abs(directions).argmax(axis=0), np.arange(directions.shape[1])]
    return np.ascontiguousarray(directions * np.sign(largest))
