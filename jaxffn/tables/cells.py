"""Gives each column its kind, and turns its text into numbers, booleans, dates or categories.

A survey counts what the cells of all chunks look like, so no choice depends on where chunks end.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from jaxffn.errors import DataError, log
from jaxffn.spec.data import FileFormat, Kind
from jaxffn.tables import dates
from jaxffn.tables.numerals import (
    CONTENT,
    CURRENCY,
    TEXT_MARKS,
    UnfitError,
    amount,
    marks_of,
)
from jaxffn.tables.request import MARGIN, VERBATIM, Request, setting
from jaxffn.tables.table import MICROSECONDS_A_DAY, Column, Matrix, Table, by_value
from jaxffn.text import listed, sentences

FEW = 20  # different values; more make a column one of amounts
_BOOLEANS = dict.fromkeys(("true", "yes", "t", "y", "1", "1.0"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "f", "n", "0", "0.0"), False)
_USUAL_CODES = (-99, -200, -999, -9999, -99999, -999999, -999.9, -999.25, -9999.9)


@dataclass
class Tally:
    """What has been seen of one column."""

    kinds: Counter[str] = field(default_factory=Counter)
    """Cells that look like each kind, or like a `word` or a number with a `unit`."""
    traits: Counter[str] = field(default_factory=Counter)
    """Decimal marks, orders of dates, `code`, `fraction`, `cast` and `declared`."""
    signs: Counter[str] = field(default_factory=Counter)
    cells: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)

    def merge(self, other: "Tally") -> None:
        self.kinds += other.kinds
        self.traits += other.traits
        self.signs += other.signs
        self.cells |= other.cells
        self.words |= other.words

    def add(self, column: Column, format: FileFormat) -> None:
        if column.kind == "text":
            self._add_text(column, format)
            return
        self.kinds[column.kind] += len(column.values) - int(np.count_nonzero(column.missing))
        self.traits["declared"] += column.kind == "category"
        self.traits["cast"] += bool(column.written)
        if column.kind == "number":
            self._add_cast(column.written)

    def _add_cast(self, cells: Sequence[str]) -> None:
        """Plain numbers, whose decimal marks are all alike."""
        if len(self.cells) < 1000:
            self.cells.update(cells)
        fractions = [cell for cell in cells if not cell.lstrip("-").isdigit()]
        marks = (number.decimal for number in map(amount, fractions) if number)
        self.traits[next(filter(None, marks), "")] += len(fractions)
        self.traits["fraction"] += len(fractions)

    def _add_text(self, column: Column, format: FileFormat) -> None:
        marks = marks_of(format)
        cells = zip(map(str.strip, column.labels), column.counts().tolist(), strict=True)
        known = ((cell, count) for cell, count in cells if count and cell not in marks)
        for cell, count in islice(known, 200):
            self._note(cell, count, format)
        if self.kinds.total() == self.kinds["word"]:  # free text need not be read cell by cell
            self.kinds["word"] += sum(count for _, count in known)
        for cell, count in known:
            self._note(cell, count, format)

    def _note(self, cell: str, count: int, format: FileFormat) -> None:
        if len(self.cells) < 1000:
            self.cells.add(cell)
        number = amount(cell)
        orders = {} if number and not number.has_unit else dates.readings(cell, format.date_format)
        if orders:
            kind = "date"
            self.traits.update([*orders, "ordered"] if dates.ISO not in orders else ())
        elif number:
            kind = "unit" if number.has_unit else "number"
            self.signs[number.sign] += count
            self.traits[number.decimal or ""] += 1
            self.traits["code"] += number.is_code
            self.traits["fraction"] += not number.digits.isdigit() or bool(number.sign)
        else:
            kind = "boolean" if cell.lower() in ("true", "false") else "word"
        self.kinds[kind] += count
        if kind in ("word", "unit") and len(self.words) < 2:
            self.words.add(cell)


class Style(NamedTuple):
    """How a column is written."""

    kind: Kind
    decimal: str = "."
    sure: bool = False
    """Whether a setting or the column itself shows its decimal mark."""
    sign: str = ""
    orders: tuple[str, ...] = dates.ORDERS

    @property
    def plain_too(self) -> bool:
        """Whether its numbers may lack the sign. Among percentages, 15 could mean two things."""
        return self.sign != "%"

    @property
    def format(self) -> str | None:
        """What `data.formats` keeps of it."""
        if self.kind == "date":
            return self.orders[0] if len(self.orders) == 1 else dates.ISO
        digits = "0,0" if self.decimal == "," and self.sure else "0"
        if self.kind != "number" or (digits == "0" and not self.sign):
            return None
        return self.sign + digits if CURRENCY.fullmatch(self.sign) else digits + self.sign


class Survey:
    """Looks at the chunks of one source, and then types them."""

    def __init__(self, request: Request) -> None:
        self.request, self.format = request, request.format
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.styles: dict[str, Style] = {}
        self.formats: dict[str, str] = {}

    def add(self, chunk: Table) -> None:
        if chunk.matrix is None:
            for name, column in chunk.columns.items():
                if self.request.kind(name) not in ("text", "category"):
                    self.tallies[name].add(column, self.format)

    def settle(self, name: str, everyone: Iterable[Mapping[str, Tally]] = ()) -> None:
        """Decide from what has been seen, here or by `everyone`: the hosts that share a source."""
        tallies = defaultdict[str, Tally](Tally)
        for own in everyone or [self.tallies]:
            for key, tally in own.items():
                tallies[key].merge(tally)
        self.tallies = tallies
        kinds = {key: self._kind(name, key) for key in tallies}
        numbers = [tallies[key].traits for key in tallies if kinds[key] == "number"]
        trained_on_commas = any("0,0" in format for format in self.format.formats.values())
        commas = any(traits[","] > traits["."] for traits in numbers)
        commas |= trained_on_commas and not any(traits["."] for traits in numbers)
        self.styles = {key: self._style(key, kind, commas) for key, kind in kinds.items()}
        self.formats = {key: style.format for key, style in self.styles.items() if style.format}

    @property
    def miscast(self) -> dict[str, Kind]:
        """The columns of categories that lost their spelling in a chunk that looked numeric."""
        categories = (key for key, style in self.styles.items() if style.kind == "category")
        return {key: "category" for key in categories if self.tallies[key].traits["cast"]}

    def _kind(self, source: str, name: str) -> Kind:
        """The kind of nearly all cells. The few that differ then fail, with their line."""
        if name in self.request.kinds:
            return self.request.kinds[name]
        tally = self.tallies[name]
        total, varied = tally.kinds.total(), len(tally.cells) > FEW
        if tally.traits["declared"] or dates.are_seasons(tally.cells):
            return "category"
        if not total:
            return "number"
        if tally.kinds["unit"] > total / 2:
            if varied and len(+tally.signs) == 1 and name != self.request.classes:
                return "number"
            if varied:
                units = ", ".join(repr(sign) for sign, _ in tally.signs.most_common(3))
                log.warning(
                    "%s: column %r is read as categories: it mixes %s.", source, name, units
                )
            return "category"
        kinds: tuple[Kind, ...] = ("number", "boolean", "date")
        kind = max(kinds, key=tally.kinds.__getitem__)
        others = total - tally.kinds[kind]
        if 2 * others >= total or (kind == "boolean" and others):
            return "category"
        if others > max(1, total // 20) and not (len(tally.words) == 1 and varied):
            example = f" such as {min(tally.words)[:80]!r}" if tally.words else ""
            log.warning(
                f"{source}: column {name!r} mixes {kind}s with text{example}, so it is read as "
                "categories. If that text means a missing value, set data.missing."
            )
            return "category"
        return "category" if kind == "number" and self._holds_codes(name) else kind

    def _holds_codes(self, name: str) -> bool:
        """Whether its numbers would lose something, as 00123 does, or 3.10 beside a class 3.1."""
        tally = self.tallies[name]
        if tally.traits["code"] and not (tally.traits["fraction"] or tally.kinds["word"]):
            return True
        grades = any(cell.endswith(("-", ")")) for cell in tally.cells)  # 2- is below 2
        if grades and len(tally.cells) <= FEW and not tally.traits["fraction"]:
            return True
        if name != self.request.classes:
            return False
        values = [by_value(cell) for cell in tally.cells]
        fractions = [value for value in values if "." in value]
        return len(set(fractions)) < len(fractions) or any(+tally.signs)

    def _style(self, name: str, kind: Kind, commas: bool) -> Style:
        tally, pinned = self.tallies[name], self.format.formats.get(name)
        if kind == "date":
            return Style(kind, orders=_orders(tally, self.format.date_format or pinned))
        decimal = self.format.decimal_mark
        if decimal is None and (tally.traits[","] or tally.traits["."]):
            decimal = "," if tally.traits[","] > tally.traits["."] else "."
        signs = [sign for sign, count in tally.signs.most_common() if sign and count]
        units = tally.kinds["unit"] > tally.kinds["number"]
        sign = next((s for s in signs if units or s == "%" or CURRENCY.fullmatch(s)), "")
        if pinned and "0" in pinned:
            sign = re.sub("0(,0)?", "", pinned)
        elif self.request.purpose == "model" and not CURRENCY.fullmatch(sign):
            sign = ""
        return Style(kind, decimal or ("," if commas else "."), decimal is not None or commas, sign)

    def typed(self, chunk: Table) -> Table:
        """The chunk with each column in its kind, and without those that hold nothing at all."""
        if chunk.matrix is not None:
            if not self.format.missing:
                return chunk
            gaps = _is_code(chunk.matrix, self.format)
            return replace(chunk, columns=Matrix(np.where(gaps, np.nan, chunk.matrix)))
        columns = {}
        for name, column in chunk.columns.items():
            optional = name in chunk.unnamed and name not in self.request.names
            if name == VERBATIM:
                columns[name] = column
            elif name != MARGIN and not (optional and self._is_empty(name)):
                style = self.styles.get(name) or Style(self.request.kinds.get(name, "number"))
                columns[name] = self._typed(chunk, name, style)
        return replace(chunk, columns=columns, formats=self.formats)

    def _is_empty(self, name: str) -> bool:
        tally = self.tallies.get(name)
        if tally is None:
            return False
        return tally.kinds.total() == tally.kinds["word"] and not any(
            map(CONTENT.search, tally.cells)
        )

    def _typed(self, chunk: Table, name: str, style: Style) -> Column:
        column = without_codes(chunk.columns[name], self.format)
        if style.kind == "category":
            return _categories(column, self.format)
        if style.kind == "number" and column.kind == "boolean":
            return replace(column, kind="number", values=column.values.astype(np.int64))
        if style.kind == column.kind and _was_cast_rightly(column, style):
            return column
        if column.written:
            column = _as_written(column)
        column = column.as_category()
        parse = _parser(style, self.format)
        marks = marks_of(self.format)
        values: list[Any] = []
        for code, (label, count) in enumerate(zip(column.labels, column.counts(), strict=True)):
            cell = (label if isinstance(label, str) else by_value(label)).strip()
            try:
                values.append(parse(cell) if count and cell not in marks else None)
            except UnfitError as error:
                row = int(np.argmax(column.values == code))
                problem = f"{chunk.where(row)}: {cell[:80]!r} in column {name!r} {error}"
                is_last, is_trained = row == len(chunk) - 1, self.request.purpose == "model"
                remedies = _remedies(name, cell, style, is_last, is_trained)
                raise DataError(sentences(problem, *remedies)) from None
        return without_codes(_of_values(style.kind, values).take(column.values), self.format)


def _orders(tally: Tally, known: str | None) -> tuple[str, ...]:
    """The orders of day and month that a cell may have. A known ISO leaves each cell to itself."""
    if known:
        order = dates.order_of(known)
        return dates.ORDERS if order == dates.ISO else (order,)
    best = max(tally.traits[order] for order in dates.ORDERS)
    return tuple(order for order in dates.ORDERS if tally.traits[order] == best)


def _was_cast_rightly(column: Column, style: Style) -> bool:
    """A reader casts 1.234 before anyone knows whether the file has decimal commas."""
    other = "," if style.decimal == "." else "."
    if column.kind != "number" or not column.written:
        return True
    return style.plain_too and not any(other in cell for cell in column.written)


def _as_written(column: Column) -> Column:
    """Numbers that were cast, as text again, so that a message can quote the cell at fault."""
    text = column.as_category()
    mark = "," if any("," in cell for cell in column.written) else "."
    spellings = {float(cell.replace(",", ".")): cell for cell in column.written}
    labels = [spellings.get(float(one), by_value(one).replace(".", mark)) for one in text.labels]
    return replace(text, labels=labels)


def _parser(style: Style, format: FileFormat) -> Callable[[str], Any]:
    if style.kind == "date":
        stated, orders, first_year = format.date_format, style.orders, format.first_year
        return partial(dates.microseconds, stated=stated, orders=orders, first_year=first_year)
    return _boolean if style.kind == "boolean" else partial(_number, style, format.thousands)


def _boolean(cell: str) -> bool:
    if cell.lower() not in _BOOLEANS:
        raise UnfitError("is not true or false.")
    return _BOOLEANS[cell.lower()]


def _number(style: Style, thousands: str | None, cell: str) -> int | float:
    number = amount(cell)
    if number is None:
        raise UnfitError("is not a number.")
    value = number.value(style.decimal, thousands, style.sure)
    if number.sign and number.sign != style.sign:
        usual = f"the sign {style.sign!r}" if style.sign else "none"
        raise UnfitError(f"has the sign {number.sign!r}, where its numbers have {usual}.")
    if value and not (number.sign or style.plain_too):
        raise UnfitError(f"lacks the sign {style.sign!r} that its other numbers have.")
    return value


def _of_values(kind: Kind, values: list[Any]) -> Column:
    """One row for each value, and a last one that is missing, which the code -1 takes."""
    gaps = np.array([value is None for value in [*values, None]])
    filled = np.array([False if value is None else value for value in [*values, None]])
    if kind == "date":
        filled = filled / MICROSECONDS_A_DAY
    elif kind == "number" and filled.dtype == bool:
        filled = filled.astype(np.int64)
    return Column(kind, filled).without(gaps)


def _categories(column: Column, format: FileFormat) -> Column:
    column = column.as_category()
    marks = marks_of(format, TEXT_MARKS)

    def cleaned(label: Any) -> Any:
        if not isinstance(label, str):
            return label
        text = label.strip()
        if text in marks:
            return None
        return text if text.isascii() else unicodedata.normalize("NFC", text)  # as macOS does not

    return Column.of_labels(column.values, [cleaned(label) for label in column.labels])


def without_codes(column: Column, format: FileFormat) -> Column:
    """The column with what `data.missing` lists as missing."""
    if format.missing and column.kind == "category":
        labels = [None if str(one).strip() in format.missing else one for one in column.labels]
        return Column.of_labels(column.values, labels)
    if column.kind != "number" or not format.missing:
        return column
    return column.without(_is_code(column.values, format))


def _is_code(values: np.ndarray, format: FileFormat) -> np.ndarray:
    dtype = values.dtype if values.dtype.kind == "f" else np.float64  # -999.9 rounds in float32
    return np.isin(values, np.array(format.missing_numbers, dtype))


def _remedies(name: str, cell: str, style: Style, last: bool, is_trained: bool) -> Iterator[str]:
    number = amount(cell)
    if number and style.kind == "number" and number.sign != style.sign and is_trained:
        own = setting(f"formats.{name}", style._replace(sign=number.sign).format or "0")
        yield f"To take such numbers as they are, {own}."
    if not number and not dates.readings(cell, None):
        yield f"If it means a missing value, {setting('missing', cell[:80])}."
        if last:
            yield f"If that row is a file's footer, {setting('skip_footer', 1)}."
    if not is_trained:
        yield f"If the column holds categories, {setting(f'columns.{name}', 'category')}."


def note_codes(table: Table) -> None:
    """Point out a usual code for missing that lies far below all other values of a column."""
    if table.array_width is not None or len(table) < 2:
        return
    found = defaultdict(list)
    for name, column in table.columns.items():
        if column.kind != "number":
            continue
        least = np.fmin.reduce(column.values)
        code = round(float(least), 2)
        if code in _USUAL_CODES and (column.gaps is None or least in column.values[~column.gaps]):
            rest = column.values[column.values > least]
            if len(rest) and rest.min() > code / 2:
                found[code].append(repr(name))
    for code, names in found.items():
        log.warning(
            f"{table.name}: {code:g} stands far below the other values of {listed(names, 3)}. "
            f"If it means a missing value, {setting('missing', f'{code:g}')}."
        )
