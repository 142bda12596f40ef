"""What a reader is asked for."""

import shlex
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from jaxffn.errors import DataError
from jaxffn.spec.data import FileFormat, Kind
from jaxffn.tables.table import Selection, Table
from jaxffn.text import listed, suggest

CHUNK_BYTES = 2**22
MARGIN = "\0margin"
"""The key of a file's first column if it is not asked for: it may still label a row as a total."""
VERBATIM = "\0verbatim"
"""The key of the column that `Request.verbatim` names."""


SHARE_ROWS = 2**40
"""The positions of each share's rows start at a multiple of this."""


class Share(NamedTuple):
    """One host's part of a source. A run keeps the shares of the hosts that it began on."""

    host: int = 0
    hosts: int = 1

    def of(self, count: int) -> Selection:
        return slice(count * self.host // self.hosts, count * (self.host + 1) // self.hosts)


@dataclass(frozen=True)
class Request:
    format: FileFormat
    names: tuple[str, ...] = ()
    """Columns that must be there, in any letter case. They also show which row is the header."""
    optional: tuple[str, ...] = ()
    """Columns to read if they are there."""
    only: bool = False
    """Whether every other column goes unread."""
    ignore: tuple[str, ...] = ()
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    """These overrule inference."""
    classes: str | None = None
    """A column whose numbers are labels, so that 3.1 is not 3.10."""
    verbatim: str | None = None
    """A column to give as it is written too, under the key `VERBATIM`."""
    purpose: Literal["numbers", "training", "model"] = "training"
    """For a network that takes numbers as they are, to fit an encoding, or for a fitted one."""
    width: int | None = None
    """How many columns the model takes, which tells whether a vector is a row or a column."""
    every_row: bool = False
    """Whether a row of bare separators counts, as it must where each row gets an answer."""
    read_once: bool = False
    """If so, no text is cast early: its spelling could not be had again for a category."""

    def kind(self, key: str) -> Kind | Literal["text"] | None:
        return "text" if key in (MARGIN, VERBATIM) else self.kinds.get(key)

    def like(self, chunk: Table) -> "Request":
        """A request for the same columns from another part of the source."""
        names = tuple(name for name in chunk.columns if name not in (MARGIN, VERBATIM))
        return replace(self, names=names, optional=(), only=True)

    def select(self, source: str, header: Sequence[str], advice: str = "") -> dict[str, int]:
        """The name and position of each column to read. An empty name is no name."""
        needed = (*self.names, self.verbatim) if self.verbatim else self.names
        asked = dict.fromkeys((*needed, *self.optional, *self.kinds, *self.ignore))
        labels, places = _labels(header), dict[str, list[int]]()
        exact, folded = set(labels), {fold(name): name for name in asked}
        for position, label in enumerate(labels):
            wanted = folded.get(fold(label), label)
            if label not in asked and wanted not in exact:
                labels[position] = label = wanted
            places.setdefault(label, []).append(position)
        absent = [name for name in dict.fromkeys(needed) if name not in places]
        if absent:
            nearest = suggest(absent[0], [name for name in labels if name not in asked] or labels)
            what = "column" if len(absent) == 1 else "columns"
            missing = listed(map(repr, absent), 100)
            raise DataError(f"{source} has no {what} {missing}. {advice or nearest}")
        kept = (*self.names, *self.optional) if self.only else labels
        keys = {name: name for name in kept if name in places and name not in self.ignore}
        if self.verbatim:
            keys[VERBATIM] = self.verbatim
        for name in keys.values():
            if len(places[name]) > 1:
                one, other = places[name][:2]
                raise DataError(
                    f"{source}: columns {one + 1} and {other + 1} are both called {name!r}. "
                    f"Rename one, or leave both out: {setting('exclude', name)}."
                )
        return {key: places[name][0] for key, name in keys.items()}


def unnamed(selected: Mapping[str, int], header: Sequence[str]) -> frozenset[str]:
    return frozenset(name for name, at in selected.items() if not header[at].strip())


def _labels(header: Sequence[str]) -> list[str]:
    labels = [name.strip() for name in header]
    taken = set(labels)
    for position, label in enumerate(labels):
        if not label:
            labels[position] = f"x{position + 1}"
            while labels[position] in taken:
                labels[position] += "_"
    return labels


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().casefold())


def setting(name: str, example: object) -> str:
    """How a message offers a setting of the `data` section."""
    assignment = shlex.quote(f"data.{name}={example}")
    return f"set data.{name} (--set {assignment})"


def rows_per_chunk(columns: int) -> int:
    return max(256, CHUNK_BYTES // (8 * max(columns, 1)))
