"""Which of the first rows of a text file or a sheet holds the column names."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxffn.errors import DataError, log
from jaxffn.tables.numerals import CONTENT, MARKS, NUMERAL
from jaxffn.tables.request import Request, fold, setting
from jaxffn.text import sentences


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def is_blank(self) -> bool:
        return not any(map(CONTENT.search, self.cells))


class Header(NamedTuple):
    names: list[str]
    """Empty for a column that has no name."""
    line: int
    """The data are the rows that start below this line."""
    advice: str = ""
    """What to say if it lacks a column."""


def head(rows: Iterable[Row]) -> list[Row]:
    """Enough rows that are not blank to find the header in, and no more of a wide table."""
    taken, cells = [], 0
    for row in rows:
        if not row.is_blank:
            taken.append(row)
            cells += len(row.cells)
        if len(taken) >= 100 or (len(taken) >= 12 and cells > 20_000):
            break
    return taken


def usual(counts: Iterable[int]) -> int:
    """The most frequent count, and the larger at a tie."""
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count), default=0)


def matches(rows: Sequence[Row], request: Request) -> list[int]:
    """How many of the wanted names each row holds."""
    wanted = set(map(fold, request.names))
    return [len(wanted.intersection(map(fold, cells))) for _, cells in rows]


def find_header(name: str, rows: Sequence[Row], request: Request) -> Header:
    """The header, given the `head` of the rows."""
    if not rows:
        raise DataError(f"{name} is empty.")
    stated, skip, found = request.format.header, request.format.skip, matches(rows, request)
    if stated is False or isinstance(stated, tuple):
        # A model trained on a file without a header may be given a file that has one.
        named = found[0] == len(set(request.names)) > 0 and not _is_data(rows)
        if not named and list(map(fold, rows[0].cells)) != list(map(fold, stated or ())):
            return Header(list(stated or [""] * usual(len(row.cells) for row in rows)), skip)
        at = 0
    else:
        at = _position(rows, found)
    line, cells = rows[at]
    skipped = (
        f"Its header was looked for on line {line}, since data.skip is {skip}." if skip else ""
    )
    if stated is None and not found[at] and _is_data(rows[at:]):
        problem = (
            f"{name} seems to have no header: line {line} looks like data. If so, "
            f"{setting('header', 'false')} and the columns are called x1 to x{len(cells)}; or give "
            "their names as data.header. If that line does hold the names, set it to true."
        )
        raise DataError(sentences(problem, skipped))
    advice = "" if found[at] else skipped
    if any(found[at + 1 :]) and not found[at]:
        later = next(row.line for row, count in zip(rows, found, strict=True) if count)
        advice = f"If the names are on line {later}, {setting('skip', later - 1)}."
    elif len(cells) == 1 and request.format.separator:
        advice = f"With data.separator {request.format.separator!r}, it has one column."
    if at:
        log.warning("%s: the header is on line %d; what stands above it is left out.", name, line)
    names = [cell.strip() if CONTENT.search(cell) else "" for cell in cells]
    return Header(names, line, advice)


def _position(rows: Sequence[Row], found: list[int]) -> int:
    """The row with the most wanted names, or else the first that is not a title or a note."""
    filled = [sum(1 for cell in cells if CONTENT.search(cell)) for _, cells in rows]
    width = usual(filled[len(rows) // 2 :])
    full = [at for at, count in enumerate(filled) if count > width / 2]

    def plausible(at: int) -> bool:
        """A lone name below other rows may be a value that happens to equal it."""
        if at == full[0] or found[at] > 1:
            return True
        words = not any(NUMERAL.fullmatch(cell.strip()) for cell in rows[at].cells)
        above = sum(count >= filled[at] for count in filled[:at])
        return words and at in full and (not above or _tops_numbers(rows[at:]))

    named = [at for at, count in enumerate(found) if count and plausible(at)]
    if named:
        return max(named, key=lambda at: (found[at], at in full, -at))
    # Without names to go by, a row as long as the data is a title only if it is nearly empty.
    length = usual(len(cells) for _, cells in rows[len(rows) // 2 :])
    for at, (_, cells) in enumerate(rows):
        if at in full or (len(cells) == length and (filled[at] > 1 or found[at])):
            sparse_header = at and len(rows[at - 1].cells) == length and _is_data(rows[at:])
            return at - 1 if sparse_header else at
    return 0


def _over_numbers(rows: Sequence[Row]) -> list[str]:
    """The cells of the first row that stand above columns of numbers."""
    above = []
    for position, top in enumerate(rows[0].cells):
        cells = [row[position].strip() for _, row in rows[1:12] if position < len(row)]
        cells = [cell for cell in cells if cell not in MARKS]
        if cells and all(map(NUMERAL.fullmatch, cells)) and top.strip() not in MARKS:
            above.append(top.strip())
    return above


def _tops_numbers(rows: Sequence[Row]) -> bool:
    return not all(map(NUMERAL.fullmatch, _over_numbers(rows)))


def _is_data(rows: Sequence[Row]) -> bool:
    above = _over_numbers(rows) if len(rows) > 1 else [cell.strip() for cell in rows[0].cells]
    return bool(above) and all(map(NUMERAL.fullmatch, above))
