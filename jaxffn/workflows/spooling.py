"""Which host streams which rows, and the scratch file that it keeps them in."""

import threading
import zlib
from collections import Counter
from collections.abc import Callable
from typing import IO, Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxffn.batch import Batch, Categories, dense
from jaxffn.tables.request import Share
from jaxffn.tables.sources import keep
from jaxffn.training.devices import from_each_host

T = TypeVar("T")


class Sharing(NamedTuple):
    """A source is cut into one share for each host that its run began on.

    The split and the encoding follow from those, so they stay. Fewer hosts then read several
    shares each. Of more, several read one, and each trains on a part of it.
    """

    shares: int

    @property
    def own(self) -> list[Share]:
        numbers = range(jax.process_index() % self.shares, self.shares, jax.process_count())
        return [Share(number, self.shares) for number in numbers]

    def gathered(self, value: T) -> list[T]:
        """From each host that is the first to read its shares."""
        return from_each_host(value)[: self.shares]

    def by_share(self, own: dict[int, T]) -> dict[int, T]:
        """Every host's values for its shares, in order."""
        everyone = {share: value for one in self.gathered(own) for share, value in one.items()}
        return dict(sorted(everyone.items()))

    def trained(self, rows: int) -> range:
        """Which of the rows that it has read this host trains on."""
        reader, share = divmod(jax.process_index(), self.shares)
        readers = len(range(share, jax.process_count(), self.shares))
        return range(rows * reader // readers, rows * (reader + 1) // readers)


class Spool:
    """One host's encoded training rows."""

    def __init__(self, file: IO[bytes], sharing: Sharing) -> None:
        self.sharing = sharing
        self.counts: tuple[int, ...] = ()
        self.shares: tuple[int, ...] = ()
        self.weigh: Callable[[Batch], Batch] = lambda batch: batch
        """Adds the class weights as rows are read."""
        self._file, self._lock = file, threading.Lock()
        self._sizes = Counter({share.host: 0 for share in sharing.own})
        self._record: np.dtype[Any] = np.dtype([(name, bool) for name in Batch._fields])

    def append(self, share: int, batch: Batch) -> None:
        fields = zip(Batch._fields, batch, strict=True)
        self._record = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in fields])
        records = np.empty(len(batch.weight), self._record)
        for name, array in zip(Batch._fields, batch, strict=True):
            records[name] = array
        keep(records.view(np.uint8), self._file)
        self._sizes[share] += len(records)

    def finish(self) -> None:
        """All hosts must call it together, as they must `checksums`."""
        self.shares = tuple(self.sharing.by_share(self._sizes).values())
        self.counts = tuple(from_each_host(len(self.sharing.trained(self._sizes.total()))))

    def read(self, starts: np.ndarray, stops: np.ndarray) -> Batch:
        first = self.sharing.trained(self._sizes.total()).start
        return self.weigh(self._read(first + starts, first + stops))

    def _read(self, starts: np.ndarray, stops: np.ndarray) -> Batch:
        records = np.empty((stops - starts).sum(), self._record)
        parts = np.split(records, np.cumsum(stops - starts))
        with self._lock:
            for start, part in zip(starts.tolist(), parts, strict=False):
                self._file.seek(start * records.itemsize)
                self._file.readinto(part.view(np.uint8))  # type: ignore[attr-defined]
        return Batch(*(records[name] for name in Batch._fields))

    def checksums(self, categories: Categories) -> list[int]:
        """Of each share's rows, as the network sees them."""
        found, end = dict.fromkeys(self._sizes, 0), 0
        for share, size in self._sizes.items():
            end += size
            for start in range(end - size, end, 1024):
                rows = self._read(np.array([start]), np.array([min(start + 1024, end)]))
                x = dense(np, rows.numbers, rows.codes, categories)
                records = np.column_stack([x, rows.y.astype(x.dtype), rows.weight])
                found[share] = zlib.crc32(np.ascontiguousarray(records).data, found[share])
        return list(self.sharing.by_share(found).values())
