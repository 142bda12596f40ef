"""A fitted encoding: how a table's columns become the numbers that a network sees.

It has two halves. The host's turns categories into codes, and subtracts large offsets exactly. The
other is arithmetic over an array namespace `xp`, which NumPy, JAX and ONNX all run.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from jaxffn.batch import Categories, Values, dense
from jaxffn.data.statistics import RANKS
from jaxffn.data.targets import Targets
from jaxffn.errors import DataError, log
from jaxffn.spec.data import Kind
from jaxffn.spec.expression import Call, Expression, columns_of, parse
from jaxffn.tables.table import ALL, Column, Selection, Table, Vocabulary
from jaxffn.text import listed

Part: TypeAlias = Literal[
    "value", "feature", "days", "year_sin", "year_cos", "week_sin", "week_cos", "day_sin", "day_cos"
]
PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}
"""In days. A date's `year_sin` is `sin(2π days / 365.2425)`, with days counted from 1970."""
TREND_LIMIT = 5.0
"""In spreads, which are two standard deviations. Past it a value is more likely a slip."""
AS_GIVEN = (
    "With no `data` section, the network gets exactly the numbers passed in. "
    "Training with `data: {}` in the spec turns on the encoding of text and missing values."
)
_OPERATORS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "^": "power"}

SetAside: TypeAlias = Counter[tuple[str, str]]
"""How many values of each column were set aside, for each reason."""


@dataclass(frozen=True)
class Number:
    """One continuous output: a column's value, a part of a date, or a feature."""

    source: str
    """The column's name, or the feature's text."""
    part: Part = "value"
    flagged: bool = False
    """Whether a further output says that it is missing."""

    @cached_property
    def tree(self) -> Expression:
        return parse(self.source) if self.part == "feature" else self.source

    @property
    def is_cycle(self) -> bool:
        return self.part.endswith(("_sin", "_cos"))

    @property
    def period(self) -> float:
        return PERIODS[self.part.partition("_")[0]]

    @property
    def name(self) -> str:
        return self.source if self.part in ("value", "feature") else f"{self.source} ({self.part})"

    def raw(self, xp: Any, columns: Mapping[str, Values], in_jax: bool = False) -> Values:
        """Its value (rows,) before scaling, from columns of floats. Missing is NaN in both."""
        if not self.is_cycle:
            return _evaluate(xp, self.tree, columns, in_jax)
        days, wave = columns[self.source], self.part.partition("_")[2]
        if in_jax:  # in float32, the angle of thousands of turns would be too coarse
            days = days % self.period
        angle = Call("*", (2 * math.pi / self.period, self.source))
        return _evaluate(xp, Call(wave, (angle,)), {self.source: days}, in_jax)


def _evaluate(xp: Any, tree: Expression, columns: Mapping[str, Values], in_jax: bool) -> Values:
    """A result that is not finite is missing, and so is all that is made from one."""
    if isinstance(tree, str):
        return columns[tree]
    if isinstance(tree, float):
        return xp.asarray(tree)
    function = getattr(xp, _OPERATORS.get(tree.function, tree.function))
    arguments = [_evaluate(xp, argument, columns, in_jax) for argument in tree.arguments]
    values = function(*arguments)
    defined = xp.isfinite(values)
    if tree.function == "^":  # NaN^0 and 1^NaN are 1.
        defined = defined & ~xp.isnan(arguments[0] + arguments[1])
    if in_jax:  # or the NaN in one column would reach the gradients of the others
        values = function(*(xp.where(defined, argument, 1) for argument in arguments))
    return xp.where(defined, values, np.nan)


@dataclass(frozen=True)
class Category:
    """A column's categories. Each has a code, and any other value has -1."""

    source: str
    categories: tuple[str | None, ...]
    """None stands for a missing value, and comes last."""
    has_rare: bool = False
    """Whether training saw categories that got no code."""

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.categories)

    @property
    def missing_code(self) -> int:
        return len(self.categories) - 1 if self.categories[-1:] == (None,) else -1

    @property
    def if_unknown(self) -> str:
        """What a value without a code may be."""
        return "rare or unseen" if self.has_rare else "unseen"

    def codes(self, column: Column, set_aside: SetAside) -> np.ndarray:
        """For each row, the place of its category, or -1."""
        column = column.as_category()
        places = [*map(self.vocabulary.find, column.labels), self.missing_code]
        codes = np.array(places, np.int32)[column.values]
        missing = int(np.count_nonzero(column.missing)) if self.missing_code < 0 else 0
        set_aside[self.source, "newly missing"] += missing
        set_aside[self.source, self.if_unknown] += int(np.count_nonzero(codes < 0)) - missing
        return codes


@dataclass(frozen=True)
class CodedNumber:
    """A column of whole numbers that may be codes, such as postcodes. It stays a number too."""

    place: int
    """Among the encoding's numbers."""
    values: tuple[int, ...]
    """In rising order. Each has its place here as its code, and any other value has -1."""

    @cached_property
    def array(self) -> np.ndarray:
        return np.array(self.values, np.float64)

    def codes(self, xp: Any, raw: Values) -> Values:
        """(rows,) from the raw numbers (rows, numbers), in NumPy or JAX."""
        known, given = xp.asarray(self.array, raw.dtype), raw[:, self.place]
        nearest = xp.minimum(xp.searchsorted(known, given), len(known) - 1)
        return xp.where(known[nearest] == given, nearest, -1)


@dataclass(frozen=True, eq=False)
class Profile:
    """What the training rows were like, for new ones to be compared with."""

    rows: int
    deciles: np.ndarray
    """(numbers, 11), less their origins, from the least to the greatest. NaN for times."""
    shares: np.ndarray
    """Of a sample of the rows, for each event that `drift` counts."""
    novel: np.ndarray
    """For each column of categories, the share of new rows that should find no code."""


@dataclass(frozen=True, eq=False)
class Encoding:
    """The outputs are numbers, flags of missing ones, trends, one-hots and codes, in that order.

    A number is `z = (raw - origin - center) / scale`, or 0 if it is missing. With `knots`, it is
    then interpolated from its row of them to even steps over [-1, 1]. Then it is softly clipped.
    With `spreads`, each also has a trend: `z / spread`, within ± TREND_LIMIT.
    With a `basis`, `(outputs - mean) @ basis` then replaces them all.
    """

    pinned: tuple[tuple[str, Kind], ...]
    numbers: tuple[Number, ...]
    origin: np.ndarray
    """Zero, but for integers too large for a float64 to tell apart."""
    center: np.ndarray
    scale: np.ndarray
    targets: Targets = field(repr=False)
    one_hots: tuple[Category, ...] = ()
    soft_clip: float | None = None
    embedded: tuple[Category, ...] = ()
    """The columns of categories that reach the network as codes."""
    coded: tuple[CodedNumber, ...] = ()
    spreads: np.ndarray | None = field(default=None, repr=False)
    mean: np.ndarray | None = field(default=None, repr=False)
    basis: np.ndarray | None = field(default=None, repr=False)
    knots: np.ndarray | None = field(default=None, repr=False)
    identity: bool = False
    """Whether the numbers pass as they are, in which case none may be missing."""
    array_width: int | None = None
    """For a model that has seen no column names, the width of the arrays that it takes."""
    profile: Profile | None = field(default=None, repr=False, compare=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoding) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    @cached_property
    def _fingerprint(self) -> bytes:
        each = ((part, f) for part in (self, self.targets) for f in fields(part))
        values = [getattr(part, f.name) for part, f in each if f.compare]
        parts = (v.tobytes() if isinstance(v, np.ndarray) else repr(v).encode() for v in values)
        return hashlib.blake2b(b"\0".join(parts)).digest()

    @property
    def is_fitted(self) -> bool:
        """Whether the rows that it was fitted on decide what the network's numbers mean."""
        shifts = [self.origin, self.center, self.scale - 1]
        has_parts = self.categories or any(n.flagged or n.is_cycle for n in self.numbers)
        has_tables = self.knots is not None or self.basis is not None
        is_scaled = self.targets.is_scaled or any(shift.any() for shift in shifts)
        return bool(has_parts) or has_tables or is_scaled

    @property
    def kinds(self) -> dict[str, Kind]:
        """What `data.columns` must say for a refit to give this encoding."""
        return dict(self.pinned)

    @cached_property
    def columns(self) -> dict[str, Kind]:
        """Every column that is read, in the order of an array's: `kinds`, and features' sources."""
        kinds = self.kinds
        for number in self.numbers:
            for name in columns_of(number.tree):
                kinds.setdefault(name, "number")
        return kinds

    @cached_property
    def flagged(self) -> np.ndarray:
        """The places in `numbers` of those that have an indicator."""
        return np.flatnonzero([number.flagged for number in self.numbers])

    @cached_property
    def expanded_width(self) -> int:
        """The width before any principal components are taken."""
        hot = sum(len(one_hot.categories) for one_hot in self.one_hots)
        return self._scaled_width + hot + len(self.code_sizes)

    @property
    def _scaled_width(self) -> int:
        return len(self.numbers) + len(self.flagged) + len(self._trends)

    @property
    def _trends(self) -> tuple[Number, ...]:
        return () if self.spreads is None else self.numbers

    @property
    def category_columns(self) -> tuple[Category, ...]:
        return self.one_hots + self.embedded

    @cached_property
    def code_sizes(self) -> tuple[int, ...]:
        """How many categories each of the last outputs has."""
        return (*(len(c.categories) for c in self.embedded), *(len(c.values) for c in self.coded))

    @property
    def linear(self) -> slice:
        """The outputs that a linear model should read: no codes, and trends in place of ranks."""
        return slice(len(self._trends), self.width - len(self.code_sizes))

    @property
    def width(self) -> int:
        return self.expanded_width if self.basis is None else self.basis.shape[1]

    @property
    def numeric(self) -> int:
        """How many of the first outputs are continuous."""
        return len(self.numbers) if self.basis is None else self.width

    @property
    def names(self) -> tuple[str, ...]:
        if self.basis is not None:
            return tuple(f"component {number + 1}" for number in range(self.width))
        return (
            *(number.name for number in self.numbers),
            *(f"{number.source} is missing" for number in self.numbers if number.flagged),
            *(f"{number.name} (trend)" for number in self._trends),
            *(
                f"{one_hot.source} is missing" if label is None else f"{one_hot.source}={label}"
                for one_hot in self.one_hots
                for label in one_hot.categories
            ),
            *(f"{source} (code)" for source in self._code_sources),
        )

    @property
    def sources(self) -> tuple[tuple[str, ...], ...]:
        """For each output, the columns that it depends on."""
        if self.basis is not None:
            return (tuple(self.columns),) * self.width
        return (
            *(columns_of(number.tree) for number in self.numbers),
            *(columns_of(number.tree) for number in self.numbers if number.flagged),
            *(columns_of(number.tree) for number in self._trends),
            *((one_hot.source,) for one_hot in self.one_hots for _ in one_hot.categories),
            *((source,) for source in self._code_sources),
        )

    @property
    def _code_sources(self) -> list[str]:
        numbers = [self.numbers[column.place] for column in self.coded]
        return [column.source for column in self.embedded] + [one.source for one in numbers]

    @cached_property
    def categories(self) -> Categories:
        """Of a Batch's codes. Principal components take their place."""
        sizes = (*(len(h.categories) for h in self.one_hots), *(None for _ in self.code_sizes))
        return sizes if self.basis is None else ()

    @cached_property
    def is_plain(self) -> bool:
        """Whether the numbers are just the columns, in their order."""
        return tuple((n.source, n.part) for n in self.numbers) == tuple(
            (c, "value") for c in self.columns
        )

    def unrotated(self) -> "Encoding":
        """The encoding before its principal components, where each output has its own columns."""
        return self if self.basis is None else replace(self, mean=None, basis=None)

    def scaled(self, xp: Any, raw: Values, ranks: Callable[[Values, np.ndarray], Values]) -> Values:
        """From raw numbers less their origins (rows, numbers), to scaled ones, flags and trends.

        `ranks(z, knots)` is the namespace's way to interpolate each column from its knots to RANKS.
        """
        if self.identity:
            return raw
        missing = xp.isnan(raw)
        z = xp.where(missing, 0, (raw - self.center[None]) / self.scale[None])
        others = [missing[:, self.flagged].astype(z.dtype)] if len(self.flagged) else []
        if self.spreads is not None:
            others.append(xp.clip(z / self.spreads[None], -TREND_LIMIT, TREND_LIMIT))
        if self.knots is not None:
            z = ranks(z, self.knots)
        if self.soft_clip:
            z = z / xp.sqrt(1 + xp.square(z / self.soft_clip))
        return xp.concatenate([z, *others], 1) if others else z

    def expanded(self, xp: Any, numbers: Values, codes: Values) -> Values:
        """From `scaled` numbers and all the codes, to the network's inputs."""
        return self.rotated(dense(xp, numbers, codes, self.unrotated().categories))

    def rotated(self, x: Values) -> Values:
        """From the outputs of the unrotated encoding to this one's."""
        return x if self.mean is None else (x - self.mean[None]) @ self.basis

    def empty(self, rows: int, dtype: DTypeLike, make: Any = np.empty) -> tuple[Any, Any]:
        """Room for a Batch's numbers and codes."""
        numbers = make((rows, self._scaled_width if self.basis is None else self.width), dtype)
        return numbers, make((rows, len(self.categories)), np.int32)

    def write(
        self,
        table: Table,
        numbers: np.ndarray,
        codes: np.ndarray,
        watch: Callable[[np.ndarray, np.ndarray, np.ndarray], None] | None = None,
    ) -> SetAside:
        """Encode a table that has the model's column names, into the arrays of `empty`.

        `watch` gets each block's `raw` numbers, their extremes and its codes, on any thread.
        """
        if self.identity and table.matrix is not None and table.names == tuple(self.columns):
            with np.errstate(over="ignore"):
                numbers[...] = table.matrix
            if all_finite(numbers):  # or else the long way names the value
                return Counter()
        set_aside: SetAside = Counter()
        if self.basis is not None:
            codes = np.empty((len(table), len(self.one_hots)), np.int32)
        for i, column in enumerate(self.category_columns):
            codes[:, i] = column.codes(table.column(column.source), set_aside)

        def write_block(rows: slice) -> SetAside:
            with np.errstate(all="ignore"):
                raw = self.raw(table, rows)
                ends = np.array([raw.min(0), raw.max(0)])
                found = self._check(table, rows, raw, ends, numbers.dtype)
                block = self.scaled(np, raw, interpolated_ranks)
            for i, column in enumerate(self.coded, len(self.category_columns)):
                codes[rows, i] = column.codes(np, raw)
            if watch:
                watch(raw, ends, codes[rows])
            numbers[rows] = block if self.basis is None else self.expanded(np, block, codes[rows])
            return found

        blocks = list(self.blocks(len(table)))
        if len(blocks) <= 2:
            return sum(map(write_block, blocks), set_aside)
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(write_block, blocks), set_aside)

    def inputs(self, table: Table, dtype: DTypeLike = np.float64) -> np.ndarray:
        """The network's inputs (rows, width) as one matrix, with no notice."""
        numbers, codes = self.empty(len(table), dtype)
        self.write(table, numbers, codes)
        return dense(np, numbers, codes, self.categories)

    def blocks(self, rows: int) -> Iterator[slice]:
        """Slices of rows whose float64 outputs take a few megabytes."""
        step = min(8192, max(256, 2**21 // self.expanded_width))
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))

    def raw(self, table: Table, rows: slice) -> np.ndarray:
        """(rows, numbers), less their origins."""
        if self.is_plain and table.matrix is not None and table.names == tuple(self.columns):
            raw = table.matrix[rows].astype(np.float64)
        else:
            raw = np.empty((len(self.numbers), rows.stop - rows.start)).T  # filled column by column
            for place, number in enumerate(self.numbers):
                raw[:, place] = raw_values(number, table, rows)
        for place in np.flatnonzero(self.origin).tolist():
            raw[:, place] = raw_values(self.numbers[place], table, rows, self.origin[place])
        return raw

    def _check(
        self, table: Table, rows: slice, raw: np.ndarray, ends: np.ndarray, dtype: np.dtype[Any]
    ) -> SetAside:
        """Refuse the values that the network cannot take, and count those that are set aside."""
        limit = 1e150 if dtype == np.float64 or self.soft_clip else 3e38
        usual = (np.abs(ends - self.center) / self.scale <= limit).all(0)  # not if any is NaN
        set_aside: SetAside = Counter()
        for place in np.flatnonzero(~usual):
            number, values = self.numbers[place], raw[:, place]
            missing = np.isnan(values)
            large = np.abs(values - self.center[place]) / self.scale[place] > limit
            if large.any():
                where = table.where(rows.start + int(large.argmax()), number.source)
                fault = "infinite" if np.isinf(values).any() else "too large for the network"
                raise DataError(f"{where}: the value is {fault}. Correct or blank it.")
            if self.identity:
                where = table.where(rows.start + int(missing.argmax()), number.source)
                raise DataError(f"{where}: the value is missing (NaN). {AS_GIVEN}")
            if number.part == "feature":
                sources = [
                    table.column(name).take(rows).missing for name in columns_of(number.tree)
                ]
                undefined = missing & ~np.any(sources, axis=0)
                set_aside[number.source, "undefined"] += int(undefined.sum())
                missing &= ~undefined
            if not number.flagged and not number.is_cycle:
                set_aside[number.source, "newly missing"] += int(missing.sum())
        return set_aside


def raw_values(
    number: Number, table: Table, rows: Selection = ALL, origin: float = 0.0
) -> np.ndarray:
    """`Number.raw` of some rows of a table, in float64, less `origin`."""
    columns = {name: table.numbers(name, rows, origin) for name in columns_of(number.tree)}
    with np.errstate(all="ignore"):
        return number.raw(np, columns)


def interpolated_ranks(z: np.ndarray, knots: np.ndarray) -> np.ndarray:
    for values, own in zip(z.T, knots, strict=True):
        values[:] = np.interp(values, own, RANKS)
    return z


def identity_encoding(kinds: Mapping[str, Kind], targets: Targets, width: int | None) -> Encoding:
    """The encoding of a network that takes its inputs as they are."""
    zeros, numbers = np.zeros(len(kinds)), tuple(map(Number, kinds))
    pinned = tuple(kinds.items())
    return Encoding(
        pinned, numbers, zeros, zeros, zeros + 1, targets, identity=True, array_width=width
    )


def all_finite(array: np.ndarray) -> bool:
    if array.size <= 32:  # NumPy's overhead would be most of the time for one row.
        return math.isfinite(sum(array.ravel().tolist())) or bool(np.isfinite(array).all())
    step = max(1, 2**17 // array.shape[1])
    return all(np.isfinite(array[row : row + step]).all() for row in range(0, len(array), step))


def note_set_aside(set_aside: SetAside, reasons: Sequence[str] | None = None) -> None:
    each = ((key, count) for key, count in set_aside.items() if count)
    note_kept([phrase(*key, count) for key, count in each if reasons is None or key[1] in reasons])


def phrase(column: str, reason: str, count: int) -> str:
    return f"{count:,} {reason} value(s) of {column!r}"


def note_kept(found: Sequence[str]) -> None:
    if found:
        log.warning(
            "Found %s. Their rows are kept: such a value counts as no category, or as the centre "
            "of a column of numbers.",
            listed(found, 20),
        )
