"""`open_table`: the one way from any source of rows to typed chunks. Only it asks what one is."""

import os
import pickle
import shutil
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import IO, Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxffn import files
from jaxffn.errors import DataError, host_memory, without_notices
from jaxffn.spec.data import BUILT_IN, Data
from jaxffn.tables import datasets, extra_rows
from jaxffn.tables.cells import Survey, note_codes
from jaxffn.tables.frames import is_batches, read_frame, with_given
from jaxffn.tables.request import SHARE_ROWS, Request, Share, rows_per_chunk
from jaxffn.tables.table import Table

STREAMED_BYTES = 2e9
"""Files whose rows would take more memory than this are streamed."""


class Frame(Protocol):
    """A pandas, Polars or Arrow table."""

    @property
    def columns(self) -> Any: ...


Rows: TypeAlias = files.Location | Frame | Mapping[str, Any] | ArrayLike | Iterable[Any] | Table
"""A file, a folder, a URL or a built-in data set; a frame or an array; a mapping of columns; one
row as a mapping; a list of rows; or an iterable of batches."""


class Source(NamedTuple):
    """Rows, and the targets and weights that were passed beside them."""

    x: Any
    y: Any = None
    weight: Any = None

    @classmethod
    def of(cls, rows: Any) -> "Source":
        """From one argument: a table, `(x, y)` or `(x, y, weight)`."""
        return cls(*rows) if isinstance(rows, tuple) else cls(rows)


class Streaming(NamedTuple):
    """How a source may be read in chunks."""

    wanted: bool | None
    """None leaves it to the source's kind and size."""
    shares: Sequence[Share]
    """This host's."""
    from_each_host: Callable[[Any], list[Any]]
    enough: float
    """How many rows to take from batches that may never end."""


@dataclass(frozen=True)
class Chunks:
    """The typed rows of a source, which can be gone over again and again."""

    read: Callable[[], Iterator[Table]]
    streamed: bool
    """If not, there is one chunk."""

    def __iter__(self) -> Iterator[Table]:
        return self.read()


@contextmanager
def open_table(
    source: Source, request: Request, streaming: Streaming | None = None
) -> Iterator[Chunks]:
    """Read the source once. Its rows are kept in memory or, if they are streamed, on a disk."""
    if isinstance(source.x, Table):
        yield Chunks(lambda: iter([source.x]), False)
        return
    with ExitStack() as stack:
        reading = _Reading(stack, source, request)
        streamed = streaming is not None and reading.is_streamed(streaming.wanted)
        store = _Store(stack, reading.room(streaming, streamed))
        survey = reading.survey(store, streaming if streamed else None)
        streamed = streamed or store.file is not None

        def raw() -> Iterator[Table]:
            return (replace(chunk, origin=reading.origin) for chunk in store)

        parts = [] if streamed else [survey.typed(chunk) for chunk in raw()]
        extra = _totals(raw(), parts or map(survey.typed, raw()), request)
        extra_rows.report(extra, reading.origin, request)
        if streamed:
            chunks = Chunks(
                lambda: (extra_rows.without(survey.typed(chunk), extra) for chunk in raw()),
                streamed=True,
            )
        else:
            if not parts:
                raise DataError("The source gave no batches, so there are no rows.")
            store.clear()
            table = extra_rows.without(replace(Table.concatenate(parts), name=reading.name), extra)
            table = with_given(table, *source) if reading.is_file else table
            parts.clear()
            if reading.is_file and len(table) > 100_000:
                import pyarrow

                pyarrow.default_memory_pool().release_unused()  # it would keep the text's room
            chunks = Chunks(lambda: iter([table]), False)
        for first in islice(chunks, 1):
            note_codes(first)
        yield chunks


def read_table(source: Source, request: Request) -> Table:
    """All the rows, in memory."""
    with open_table(source, request) as chunks:
        (table,) = chunks
    return table


def scan_table(x: Any, request: Request) -> Iterator[Table]:
    """Chunks as they are read, for a request that names the kinds of its columns."""
    with ExitStack() as stack:
        if request.format.extra_rows == "skip":  # a total shows only once all rows are read
            streaming = Streaming(True, [Share()], lambda own: [own], np.inf)
            yield from stack.enter_context(open_table(Source(x), request, streaming))
            return
        reading, survey = _Reading(stack, Source(x), request), Survey(request)
        totals, latest = extra_rows.Totals(request), list[Table]()
        for chunk in reading.chunks(request, [Share()], chunked=True):
            yield from latest
            survey.add(chunk)
            survey.settle(reading.name)
            latest = [survey.typed(chunk)]
            totals.add(latest[0], chunk)
        extra_rows.report(totals.found(), reading.origin, request)
        yield from latest  # so a small file is refused before any of it is answered


def is_streamed(source: str, request: Request, wanted: bool | None) -> bool:
    """Whether training would read a source in chunks, as far as that shows beforehand."""
    with ExitStack() as stack:
        return _Reading(stack, Source(source), request).is_streamed(wanted)


def _totals(raw: Iterable[Table], typed: Iterable[Table], request: Request) -> dict[int, str]:
    totals = extra_rows.Totals(request)
    for before, chunk in zip(raw, typed, strict=True):
        if chunk.array_width is not None:
            break
        totals.add(chunk, before)
    return totals.found()


class _Reading:
    """One source's untyped chunks, numbered through, and the way back from a row to its place."""

    def __init__(self, stack: ExitStack, source: Source, request: Request) -> None:
        x, self.request, self.name = source.x, request, "the batches"
        self.built_in = x if isinstance(x, str) and x in BUILT_IN else None
        if self.built_in == "penguins":
            x = datasets.PENGUINS
        self.is_file = isinstance(x, str | os.PathLike) and x not in BUILT_IN
        if self.is_file:
            x, self.name = os.fspath(x), self.built_in or files.public(x)
            if files.is_pipe(x):  # it can be read only once
                copy = stack.enter_context(tempfile.NamedTemporaryFile(suffix=os.path.basename(x)))
                with files.reading(x) as pipe, _scratch(copy):
                    shutil.copyfileobj(pipe, copy)
                x = copy.name
        self.is_batches = is_batches(x)
        if self.is_batches and (source.y is not None or source.weight is not None):
            raise DataError(
                "Batches carry their own targets and weights. Make each one (x, y), "
                "(x, y, weight) or a table, and leave y and sample_weight out."
            )
        self.is_held = isinstance(x, list | tuple) or not (self.is_file or self.is_batches)
        """Whether the rows are in memory or mapped already, so that a copy would be wasted."""
        self.source = source._replace(x=x)
        self._starts: list[int] = []
        self._chunks: list[Table] = []  # without their columns

    def is_streamed(self, wanted: bool | None) -> bool:
        x, y, weight = self.source
        if self.is_file and (y is not None or weight is not None):
            if wanted:
                raise DataError("A file is streamed with its target. Set data.stream: false.")
            return False
        if self.is_batches or wanted is not None:
            return self.is_batches or bool(wanted)
        return self._least_size > STREAMED_BYTES if self.is_file else isinstance(x, np.memmap)

    def room(self, streaming: Streaming | None, streamed: bool) -> float:
        """How many bytes of chunks may stay in memory."""
        if streamed:
            return np.inf if self.is_held else 0
        # A compressed file's size shows only as it is read. Hosts must agree beforehand.
        may_stream = streaming and streaming.wanted is None and streaming.shares[0].hosts == 1
        alone = self.source.y is None and self.source.weight is None
        return STREAMED_BYTES if may_stream and self.is_file and alone else np.inf

    @cached_property
    def _least_size(self) -> int:
        from jaxffn.tables.formats import least_size

        with without_notices():
            return least_size(self.source.x, self.request)

    def survey(self, store: "_Store", streaming: Streaming | None) -> Survey:
        """Read every chunk into the store, and settle how its columns are typed."""
        if self.is_file and not streaming and self._least_size > host_memory() / 2:
            gigabytes = self._least_size / 1e9
            raise DataError(
                f"{self.name} would take {gigabytes:,.0f} GB, over half of this machine's "
                "memory. Pass a part of it; fit (data.stream) and jaxffn predict can take it all."
            )
        request, shares = self.request, streaming.shares if streaming else [Share()]
        while True:
            survey, rows = Survey(request), 0
            endless = streaming and self.is_batches and not hasattr(self.source.x, "__len__")
            for chunk in self.chunks(request, shares, chunked=bool(streaming)):
                survey.add(chunk)
                store.append(chunk)
                rows += len(chunk)
                if streaming and endless and rows >= streaming.enough:
                    break
            everyone = streaming.from_each_host(dict(survey.tallies)) if streaming else ()
            survey.settle(self.name, everyone)
            if not (self.is_file and survey.miscast):
                return survey
            request = replace(request, kinds={**request.kinds, **survey.miscast})
            store.clear()

    def chunks(self, request: Request, shares: Sequence[Share], chunked: bool) -> Iterator[Table]:
        self._starts, self._chunks = [], []
        for share in shares[:1] if self.is_batches else shares:  # batches are each host's own
            yield from self._numbered(request, share, chunked)

    def _numbered(self, request: Request, share: Share, chunked: bool) -> Iterator[Table]:
        start = share.host * SHARE_ROWS
        for chunk in self._read(request, share, chunked):
            previous = self._chunks[-1].name if self._chunks else None
            self._starts.append(start)
            self._chunks.append(Table(chunk.name, {}, chunk.positions, chunk.origin))
            positions, start = range(start, start + len(chunk)), start + len(chunk)
            chunk = replace(chunk, positions=positions, origin=self.origin)
            if request.format.extra_rows != "keep" and chunk.matrix is None:
                at_top = previous is None or (self.is_file and chunk.name != previous)
                extra = extra_rows.out_of_place(chunk, request, at_top)
                extra_rows.report(extra, self.origin, request)
                chunk = extra_rows.without(chunk, extra)
            yield chunk

    def origin(self, position: int) -> str:
        at = bisect_right(self._starts, position) - 1
        return self._chunks[at].where(position - self._starts[at])

    def _read(self, request: Request, share: Share, chunked: bool) -> Iterator[Table]:
        x, y, weight = self.source
        if self.is_file:
            from jaxffn.tables.formats import read_files  # arrays need no pyarrow

            if self.built_in:
                request = replace(request, format=Data())
            yield from read_files(x, self.name, request, share)
        elif self.is_batches:
            request = replace(request, read_once=True)
            for number, batch in enumerate(x, 1):
                is_pair = isinstance(batch, tuple | list) and len(batch) in (2, 3)
                parts = Source(*batch) if is_pair else Source(batch)
                chunk = with_given(read_frame(parts.x, request, f"batch {number}"), *parts)
                request = request.like(chunk) if chunk.matrix is None else request
                yield chunk
        else:
            table = datasets.table(x, request) if self.built_in else read_frame(x, request)
            table, self.name = with_given(table, x, y, weight), table.name
            table = table.take(share.of(len(table)))
            size = rows_per_chunk(len(table.columns)) if chunked else len(table)
            if len(table) <= size:
                yield table
            else:
                yield from (table.take(slice(at, at + size)) for at in range(0, len(table), size))


class _Store:
    """Chunks in memory until they pass a size, and from then on in a scratch file."""

    def __init__(self, stack: ExitStack, limit: float) -> None:
        self._stack, self._limit = stack, limit
        self.file: IO[bytes] | None = None
        self.clear()

    def clear(self) -> None:
        self._held: list[Table] = []
        self._offsets: list[int] = []
        self._size = 0

    def append(self, chunk: Table) -> None:
        self._held.append(chunk)
        self._size += 8 * len(chunk) * len(chunk.columns)
        if self._size >= self._limit:
            self.file = self.file or self._stack.enter_context(tempfile.TemporaryFile())
            while self._held:
                self._offsets.append(self.file.seek(0, os.SEEK_END))
                keep(pickle.dumps(self._held.pop(0), protocol=5), self.file)

    def __iter__(self) -> Iterator[Table]:
        for offset in self._offsets:
            assert self.file
            self.file.seek(offset)
            yield pickle.load(self.file)
        yield from self._held


def keep(content: Any, scratch: IO[bytes]) -> None:
    with _scratch(scratch):
        scratch.write(content)


@contextmanager
def _scratch(file: IO[bytes]) -> Iterator[None]:
    try:
        yield
        file.flush()
    except OSError as error:
        with suppress(OSError):  # closing it later would try the write again
            file.close()
        raise DataError(
            f"Cannot keep the stream's rows in {tempfile.gettempdir()}: {error.strerror}. Set "
            "TMPDIR to a folder with more room, or train.steps if the batches never end."
        ) from None
