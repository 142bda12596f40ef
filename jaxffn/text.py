"""Words and tables for people to read."""

import difflib
import html
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def listed(names: Iterable[str], most: int) -> str:
    """The first few names, for a message."""
    names = list(names)
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return ", ".join(names)


def counted(count: int, noun: str, plural: str = "") -> str:
    """As in `1 row` and `1,200 rows`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def sentences(*parts: str | None) -> str:
    """The parts that say something, joined by spaces."""
    return " ".join(filter(None, parts))


def nearest(name: object, valid: Iterable[str]) -> str:
    """A question that offers a valid name, if one is near."""
    by_folded = {choice.casefold(): choice for choice in valid}
    near = difflib.get_close_matches(str(name)[:100].casefold(), by_folded, n=1)
    return f"Did you mean {by_folded[near[0]]!r}?" if near else ""


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or lists the names if none is near."""
    names = list(dict.fromkeys(valid))
    if not names:
        return "There are none to choose from."
    return nearest(name, names) or f"Choose from: {listed(names, 30)}."


def aligned(rows: Sequence[Sequence[str]], gap: str = "  ") -> str:
    """Rows of cells as lines of text, in columns."""
    sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(gap.join(map(str.ljust, row, sizes)).rstrip() for row in rows)


class Listing(list[T]):
    """A list that a notebook shows as a table."""

    def rows(self) -> Sequence[Sequence[str]]:
        """Of cells, under their headings."""
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return html_table(self.rows())


def html_table(rows: Sequence[Sequence[str]], caption: str = "") -> str:
    """Rows of cells, the first of them headings."""

    def line(row: Sequence[str], tag: str) -> str:
        cells = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
        return f"<tr>{cells}</tr>"

    body = line(rows[0], "th") + "".join(line(row, "td") for row in rows[1:])
    return f"<table><caption>{html.escape(caption)}</caption>{body}</table>"
