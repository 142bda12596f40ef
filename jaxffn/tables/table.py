"""A table: named NumPy columns, and where each row came from."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxffn.errors import DataError
from jaxffn.spec.data import Kind
from jaxffn.text import suggest

Label: TypeAlias = str | int | float | bool
Selection: TypeAlias = slice | np.ndarray
"""Some rows: a slice, or their numbers."""

ALL = slice(None)
MICROSECONDS_A_DAY = 86_400e6
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]{0,30})(\.[0-9]*)?|(\.[0-9]+))([eE][-+][0-9]{2,3})?")


def by_value(label: object) -> str:
    """One text for all spellings of a number or a boolean. "01" is a code, and stands apart."""
    if isinstance(label, str):
        text = label.strip()
        number = _NUMBER.fullmatch(text)
        if number:
            return by_value(float(text) if number.lastindex else int(text))
        return text.lower() if text.lower() in ("true", "false") else text
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return str(label).lower() if isinstance(label, bool) else str(label)


def canonical(label: object) -> str:
    """The text by which labels are told apart: 1, 1.0 and "1" agree, but "3.10" is not "3.1"."""
    text = by_value(label)
    return label.strip() if isinstance(label, str) and "." in text else text


class Vocabulary:
    """Finds the place of a label among known ones: by its spelling, or else by its value."""

    def __init__(self, known: Sequence[Label | None]) -> None:
        labels = {place: label for place, label in enumerate(known) if label is not None}
        self._places = {by_value(label): place for place, label in labels.items()}
        self._places |= {canonical(label): place for place, label in labels.items()}

    def find(self, label: Label) -> int:
        """-1 for a label that is not known."""
        place = self._places.get(canonical(label))
        return self._places.get(by_value(label), -1) if place is None else place


@dataclass(frozen=True, eq=False)
class Column:
    kind: Kind | Literal["text"]
    """A reader gives `text` for cells that have yet to be typed."""
    values: np.ndarray
    """Numbers or booleans in their own type, days since 1970, or codes into `labels`.

    A missing float is NaN, and a missing code is -1.
    """
    labels: Sequence[Any] = ()
    gaps: np.ndarray | None = None
    """Where integers or booleans are missing, if any are."""
    written: Sequence[str] = ()
    """Some of the cells, if a reader has cast them from text to numbers."""

    @classmethod
    def of_labels(cls, codes: np.ndarray, labels: Sequence[Label | None]) -> "Column":
        """Categories. Labels of one canonical text get one code; blank ones are missing."""
        places: dict[str, int] = {}
        kept: list[Label] = []
        recode = np.full(len(labels) + 1, -1, np.int32)
        for code, label in enumerate(labels):
            text = "" if label is None or label != label else canonical(label)
            if not text or label is None:
                continue
            if text not in places:
                places[text] = len(kept)
                kept.append(label.strip() if isinstance(label, str) else label)
            recode[code] = places[text]
        return cls("category", codes if len(kept) == len(labels) else recode[codes], kept)

    @classmethod
    def concatenate(cls, parts: Sequence["Column"]) -> "Column":
        parts = [part for part in parts if len(part.values)] or parts[:1]
        if any(part.is_coded for part in parts):
            codes, labels = [], list[Any]()
            for part in map(Column.as_category, parts):
                codes.append(np.where(part.values < 0, -1, part.values + len(labels)))
                labels += part.labels
            return cls.of_labels(np.concatenate(codes), labels)
        values = np.concatenate([part.values for part in parts])
        if all(part.gaps is None for part in parts):
            return cls(parts[0].kind, values)
        return cls(parts[0].kind, values).without(np.concatenate([p.missing for p in parts]))

    @property
    def is_coded(self) -> bool:
        return self.kind in ("category", "text")

    @property
    def missing(self) -> np.ndarray:
        if self.is_coded:
            return self.values < 0
        return np.isnan(self.values) if self.gaps is None else self.gaps

    def without(self, gaps: np.ndarray) -> "Column":
        """The column with these values missing too."""
        if not gaps.any():
            return self
        if self.is_coded or self.values.dtype.kind == "f":
            return replace(
                self, values=np.where(gaps, -1 if self.is_coded else np.nan, self.values)
            )
        return replace(self, gaps=gaps | self.missing)

    def take(self, rows: Selection) -> "Column":
        gaps = None if self.gaps is None else self.gaps[rows]
        return Column(self.kind, self.values[rows], self.labels, gaps, self.written)

    def floats(self, origin: float = 0.0) -> np.ndarray:
        """A copy of the values less `origin`, in float64, with NaN for missing."""
        values = self.values
        if origin and values.dtype.kind in "iu" and values.itemsize == 8:
            low = values & 2047  # Without these 11 bits, a float64 holds the rest exactly.
            numbers = (values - low).astype(np.float64) - origin + low
        else:
            numbers = np.subtract(values, origin, dtype=np.float64)
        if self.gaps is not None:
            numbers[self.gaps] = np.nan
        return numbers

    def as_category(self) -> "Column":
        if self.is_coded:
            return self
        known = ~self.missing
        distinct, places = np.unique(self.values[known], return_inverse=True)
        codes = np.full(len(known), -1, np.int32)
        codes[known] = places
        if self.kind == "date":
            moments = np.rint(distinct * MICROSECONDS_A_DAY).astype("M8[us]").tolist()
            return Column("category", codes, [str(m).removesuffix(" 00:00:00") for m in moments])
        if distinct.dtype.kind == "f" and distinct.itemsize < 8:
            distinct = distinct.astype(str).astype(np.float64)  # 0.1, rather than 0.10000000149
        return Column("category", codes, distinct.tolist())

    def counts(self) -> np.ndarray:
        """How many rows hold each label."""
        return np.bincount(self.values + 1, minlength=len(self.labels) + 1)[1:]

    def cell(self, row: int) -> Label | None:
        one = self.take(slice(row, row + 1)).as_category()
        return None if one.values[0] < 0 else one.labels[one.values[0]]


class Matrix(Mapping[str, Column]):
    """The columns of one array of numbers, which stays in one piece."""

    def __init__(self, array: np.ndarray, names: Sequence[str] = ()) -> None:
        self.array = array
        self._places = {name: i for i, name in enumerate(names or numbered(array.shape[1]))}

    def __getitem__(self, name: str) -> Column:
        return Column("number", self.array[:, self._places[name]])

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def numbered(count: int) -> tuple[str, ...]:
    """The names of columns that have none."""
    return tuple(f"x{number}" for number in range(1, count + 1))


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    """What messages call it."""
    columns: Mapping[str, Column]
    positions: range | np.ndarray
    """Each row's number in its source, from 0."""
    origin: Callable[[int], str] | None = None
    """From a position to a place such as `sales.csv, line 17`."""
    unnamed: frozenset[str] = frozenset()
    """The columns that the source gave no name."""
    formats: Mapping[str, str] = field(default_factory=dict)
    """How its columns were written, as `data.formats` has it."""
    array_width: int | None = None
    """The number of columns, if the rows came as an array of numbers."""
    targets: "Table | None" = None
    weights: np.ndarray | None = None
    flat: bool = True
    """Whether `targets` hold one value for each row, as opposed to one list."""

    @classmethod
    def of_array(cls, array: np.ndarray, name: str = "the array") -> "Table":
        columns = Matrix(array)
        unnamed = frozenset(columns)
        return cls(name, columns, range(len(array)), _in_array, unnamed, {}, array.shape[1])

    @classmethod
    def concatenate(cls, parts: Sequence["Table"]) -> "Table":
        """Parts of one source, with the same columns."""
        first = parts[0]
        if len(parts) == 1:
            return first
        columns: Mapping[str, Column]
        if all(part.matrix is not None for part in parts):
            columns = Matrix(np.concatenate([part.matrix for part in parts]), first.names)
        else:
            columns = {n: Column.concatenate([p.columns[n] for p in parts]) for n in first.columns}
        targets = [part.targets for part in parts if part.targets is not None]
        weighted = any(part.weights is not None for part in parts)
        return replace(
            first,
            columns=columns,
            positions=np.concatenate([part.row_numbers for part in parts]),
            targets=cls.concatenate(targets) if targets else None,
            weights=np.concatenate([part.row_weights for part in parts]) if weighted else None,
        )

    def __len__(self) -> int:
        return len(self.positions)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"origin": None}

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.columns)

    @property
    def matrix(self) -> Any:
        """The array that holds every column, or None."""
        return self.columns.array if isinstance(self.columns, Matrix) else None

    @property
    def row_numbers(self) -> np.ndarray:
        at = self.positions
        return np.arange(at.start, at.stop) if isinstance(at, range) else at

    @property
    def row_weights(self) -> np.ndarray:
        return np.ones(len(self)) if self.weights is None else self.weights

    @cached_property
    def index(self) -> tuple[str, ...]:
        """The columns without a name that stand before the named ones, as pandas and R write."""
        made_up = r"Unnamed: \d+|\.\.\.1" + ("" if "_c1" in self.columns else "|_c0")  # on reading
        for place, name in enumerate(self.columns):
            if name not in self.unnamed and not re.fullmatch(made_up, name):
                return self.names[:place]
        return ()

    def where(self, row: int, column: str | None = None) -> str:
        position = int(self.positions[row])
        place = self.origin(position) if self.origin else f"{self.name}, row {position + 1}"
        return place if column is None else f"{place}, column {column!r}"

    def column(self, name: str) -> Column:
        if name not in self.columns:
            raise DataError(f"There is no column {name!r}. {suggest(name, self.columns)}")
        return self.columns[name]

    def numbers(self, name: str, rows: Selection = ALL, origin: float = 0.0) -> np.ndarray:
        """`Column.floats` of some rows. Text and infinities are refused."""
        column = self.column(name)
        if column.is_coded:
            example = f", such as {column.labels[0]!r}," if column.labels else ","
            raise DataError(f"The column {name!r} holds text{example} where numbers are needed.")
        numbers = column.take(rows).floats(origin)
        if column.values.dtype.kind == "f" and np.isinf(numbers).any():
            place = self.take(rows).where(int(np.isinf(numbers).argmax()), name)
            raise DataError(f"{place}: the value is infinite. Correct or blank it.")
        return numbers

    def take(self, rows: Selection) -> "Table":
        columns: Mapping[str, Column]
        if self.matrix is None:
            columns = {name: column.take(rows) for name, column in self.columns.items()}
        else:
            columns = Matrix(self.matrix[rows], self.names)
        return replace(
            self,
            columns=columns,
            positions=self.positions[rows] if isinstance(rows, slice) else self.row_numbers[rows],
            targets=None if self.targets is None else self.targets.take(rows),
            weights=None if self.weights is None else self.weights[rows],
        )

    def select(self, names: Mapping[str, str]) -> "Table":
        """Some columns, by their new names and their old."""
        if self.matrix is not None and tuple(names.values()) == self.names:
            return replace(self, columns=Matrix(self.matrix, tuple(names)))
        return replace(self, columns={new: self.column(old) for new, old in names.items()})


def _in_array(position: int) -> str:
    return f"Row {position + 1}"
