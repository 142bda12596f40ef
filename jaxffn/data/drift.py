"""How new rows differ from those that a model was trained on."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxffn.data.encoding import Category, Encoding, Number, Profile, SetAside, note_kept, phrase
from jaxffn.data.statistics import GOLDEN, Moments, TrainingRows
from jaxffn.errors import DataError, log
from jaxffn.tables.table import Table
from jaxffn.text import listed, nearest

DECILES = 11
PROFILED, SAMPLE = 1000, 256  # rows of the training table, and of each chunk of new ones
FEWEST = 4  # new rows whose shares could show a change
MOST_WATCHED = 1000  # categories of a column whose shares are compared, and a near one looked for
MARGIN, FAR = 0.05, 10  # beyond the training range, as multiples of it
SHIFT = 0.5
"""The least change of a share that counts, as Cohen's h: from 50% to 26%, or from 6% to none."""


class _Events(NamedTuple):
    """What is counted of the rows."""

    missing: np.ndarray  # (numbers,)
    outside: np.ndarray  # (numbers,): by a margin
    below: np.ndarray  # (numbers, DECILES)
    above: np.ndarray
    uncoded: np.ndarray  # (whole numbers that may be codes,)
    categories: np.ndarray  # of each column that is watched, one after another

    @classmethod
    def of(
        cls, encoding: Encoding, deciles: np.ndarray, raw: np.ndarray, codes: np.ndarray
    ) -> "_Events":
        values, edges = np.ascontiguousarray(raw.T)[:, None], deciles[..., None]  # rows go last
        low, high = edges[:, :1], edges[:, -1:]
        outside = np.fmax(low - values, values - high) > MARGIN * (high - low)
        masks = np.isnan(values[:, 0]), outside[:, 0], values < edges, values > edges
        missing, outside, below, above = (mask.sum(-1, np.uint16) for mask in masks)
        uncoded = codes[:, len(encoding.category_columns) :] < 0
        sizes = {i: len(column.categories) for i, column in _watched(encoding)}
        each = [np.bincount(codes[:, i] + 1, minlength=size + 1)[1:] for i, size in sizes.items()]
        categories = np.concatenate([np.zeros(0), *each])
        return cls(missing, outside, below, above, uncoded.sum(0), categories)

    @classmethod
    def of_flat(cls, encoding: Encoding, flat: np.ndarray) -> "_Events":
        count = len(encoding.numbers)
        sizes = [count, count, count * DECILES, count * DECILES, len(encoding.coded)]
        missing, outside, below, above, uncoded, categories = np.split(flat, np.cumsum(sizes))
        sides = below.reshape(count, DECILES), above.reshape(count, DECILES)
        return cls(missing, outside, *sides, uncoded, categories)

    def flat(self) -> np.ndarray:
        return np.concatenate([counts.ravel() for counts in self])


def _watched(encoding: Encoding) -> list[tuple[int, Category]]:
    """Every one-hot column, and the smaller embedded ones, with their places among the codes."""
    each, hot = enumerate(encoding.category_columns), len(encoding.one_hots)
    return [(i, column) for i, column in each if i < hot or len(column.categories) <= MOST_WATCHED]


def event_count(encoding: Encoding) -> int:
    categories = sum(len(column.categories) for _, column in _watched(encoding))
    return len(encoding.numbers) * (2 + 2 * DECILES) + len(encoding.coded) + categories


def one_hot_shares(encoding: Encoding, profile: Profile) -> np.ndarray:
    count = sum(len(column.categories) for column in encoding.one_hots)
    return _Events.of_flat(encoding, profile.shares).categories[:count]


def profile_of(
    encoding: Encoding,
    training: TrainingRows,
    extents: Mapping[Number, Moments],
    novel: Sequence[float],
) -> Profile:
    """The extremes are of all the rows, and the rest of a sample. Numbers without any are free."""
    count = min(len(training.rows), PROFILED)
    sample = training.table.take(np.random.default_rng(0).choice(training.rows, count, False))
    raw = encoding.raw(sample, slice(0, count))
    last = np.maximum(np.count_nonzero(~np.isnan(raw), axis=0) - 1, 0)
    places = np.rint(np.linspace(0, 1, DECILES)[:, None] * last[None]).astype(int)
    deciles = np.take_along_axis(np.sort(raw, axis=0), places, 0).T
    for own, number in zip(deciles, encoding.numbers, strict=True):
        moments = extents.get(number, Moments())
        own[[0, -1]] = moments.low, moments.high
        if not moments.count:
            own[:] = np.nan
    codes = [one.codes(sample.column(one.source), Counter()) for one in encoding.category_columns]
    codes += [column.codes(np, raw) for column in encoding.coded]
    events = _Events.of(encoding, deciles, raw, np.array(codes, int).reshape(-1, count).T)
    return Profile(len(training.rows), deciles, events.flat() / count, np.array(novel, float))


class Drift:
    """Encodes rows for a model, in any number of chunks, and then says what has changed."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._set_aside: SetAside = Counter()
        self._unseen: dict[str, Counter[str]] = defaultdict(Counter)
        self._rows = self._watched = self._looked_at = 0
        self._events: Any = 0  # flat, and scaled up from each block's sample
        self._low: Any = np.nan
        self._high: Any = np.nan

    def encode(self, table: Table, dtype: np.dtype[Any]) -> tuple[np.ndarray, np.ndarray]:
        """A Batch's numbers and codes."""
        encoding, profile = self._encoding, self._encoding.profile
        blocks: list[tuple[int, int, np.ndarray, np.ndarray]] = []

        def watch(raw: np.ndarray, ends: np.ndarray, codes: np.ndarray) -> None:
            assert profile
            for i in np.flatnonzero(np.isnan(ends[0])):
                ends[:, i] = np.fmin.reduce(raw[:, i]), np.fmax.reduce(raw[:, i])
            is_beyond = (ends[0] < profile.deciles[:, 0]) | (ends[1] > profile.deciles[:, -1])
            if len(table) < FEWEST and not is_beyond.any():
                return
            count = min(len(raw), max(SAMPLE * len(raw) // len(table), 32))
            some = np.arange(count)
            if count < len(raw):
                some = (some * GOLDEN % 1 * len(raw)).astype(int)
            events = _Events.of(encoding, profile.deciles, raw[some], codes[some]).flat()
            blocks.append((len(raw), count, events * len(raw) / count, ends))

        numbers, codes = encoding.empty(len(table), dtype)
        found = encoding.write(table, numbers, codes, watch if profile else None)
        for rows, count, events, (low, high) in blocks:
            self._watched, self._looked_at = self._watched + rows, self._looked_at + count
            self._events = self._events + events
            self._low, self._high = np.fmin(self._low, low), np.fmax(self._high, high)
        for column in encoding.category_columns:
            if found[column.source, column.if_unknown]:
                self._keep_examples(column, table)
        self._rows += len(table)
        self._set_aside += found
        return numbers, codes

    def _keep_examples(self, category: Category, table: Table) -> None:
        column, kept = table.column(category.source).as_category(), self._unseen[category.source]
        counts = column.take(np.flatnonzero(category.codes(column, Counter()) < 0)).counts()
        for code in np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), 20)]:
            kept[str(column.labels[code])] += int(counts[code])

    def report(self, strict: bool = False) -> None:
        """In notices or, if `strict`, as an error."""
        shifts, kept = list(self._shifts()), dict(self._set_aside_phrases())
        changes = shifts + [text for text, is_new in kept.items() if is_new]
        if strict and changes:
            raise DataError(
                f"The rows differ from training: {'; '.join(changes[:20])}. Correct them or "
                "retrain, or leave out --strict to answer them as they are."
            )
        note_kept(list(kept))
        if shifts:
            more = f"; and {len(shifts) - 10:,} more" if len(shifts) > 10 else ""
            log.warning("The rows differ from training: %s%s.", "; ".join(shifts[:10]), more)

    def _set_aside_phrases(self) -> Iterator[tuple[str, bool]]:
        """Each with whether it is a change. A column of many rare categories gets new ones."""
        profile, columns = self._encoding.profile, self._encoding.category_columns
        places = {(column.source, column.if_unknown): i for i, column in enumerate(columns)}
        for (name, reason), count in self._set_aside.items():
            text, is_change = phrase(name, reason, count), reason != "undefined"
            if (name, reason) in places:
                novel = profile.novel[places[name, reason]] if profile else 0
                labels = [label for label, _ in self._unseen[name].most_common(3)]
                known = columns[places[name, reason]].categories if novel < MARGIN else ()
                text += f" ({listed((_example(label, known) for label in labels), 3)})"
                is_change = _is_unlikely(count, self._rows, 1.5 * novel)
            yield text, is_change

    def _shifts(self) -> Iterator[str]:
        """A phrase for each column that has moved."""
        encoding, profile = self._encoding, self._encoding.profile
        if not (profile and self._watched):
            return
        shares = self._events / self._watched
        now, found = _Events.of_flat(encoding, shares), {}
        excess = _excess(shares, self._looked_at, profile.shares, min(profile.rows, PROFILED))
        if excess.max(initial=0) > 0:
            then = _Events.of_flat(encoding, profile.shares)
            found = _moves(encoding, profile, now, then, _Events.of_flat(encoding, excess))
        found |= self._ranges(profile, now.outside)
        yield from (f"{name!r} is {change}" for name, change in found.items())

    def _ranges(self, profile: Profile, outside: np.ndarray) -> dict[str, str]:
        """Numbers that often lie outside the training range, or once very far."""
        low, high, seen = profile.deciles[:, 0], profile.deciles[:, -1], self._looked_at
        is_far = np.fmax(low - self._low, self._high - high) > FAR * (high - low)
        is_often = (outside > MARGIN) & _is_unlikely(outside * seen, seen, 2 / (profile.rows + 1))
        found = {}
        for i in np.flatnonzero(is_far | is_often).tolist():
            origin = self._encoding.origin[i]
            now, then = _span(self._low[i], self._high[i], origin), _span(low[i], high[i], origin)
            found[self._encoding.numbers[i].source] = f"{now}, where training had {then}"
        return found


def _moves(
    encoding: Encoding, profile: Profile, now: _Events, then: _Events, excess: _Events
) -> dict[str, str]:
    """For each column, the event whose share has changed most, if it has by more than chance."""
    events: dict[str, list[tuple[float, str, float, float]]] = defaultdict(list)

    def add(name: str, what: str, field: str, at: Any) -> None:
        size, new, old = (getattr(shares, field)[at] for shares in (excess, now, then))
        events[name].append((size, what, new, old))

    for side in ("below", "above"):
        for i, k in np.argwhere(getattr(excess, side) > 0).tolist():
            decile = profile.deciles[i, k] + encoding.origin[i]
            add(encoding.numbers[i].source, f"{side} {decile:.6g}", side, (i, k))
    for i in np.flatnonzero(excess.missing > 0).tolist():  # which would explain any other change
        events[encoding.numbers[i].source].clear()
        add(encoding.numbers[i].source, "missing", "missing", i)
    for i in np.flatnonzero(excess.uncoded > 0).tolist():
        place = encoding.coded[i].place
        if not np.isnan(profile.deciles[place, 0]):
            add(encoding.numbers[place].source, "a new or rare number", "uncoded", i)
    labels = [(one.source, label) for _, one in _watched(encoding) for label in one.categories]
    for i in np.flatnonzero(excess.categories > 0).tolist():
        name, label = labels[i]
        add(name, "missing" if label is None else repr(label[:60]), "categories", i)
    largest = {name: max(own)[1:] for name, own in events.items()}
    return {
        name: f"{what} in {new:.0%} of the rows, against {old:.0%} in training"
        for name, (what, new, old) in largest.items()
    }


def _excess(now: np.ndarray, rows: int, then: np.ndarray, old_rows: int) -> np.ndarray:
    """How far each share has moved beyond SHIFT, and what chance would hardly give."""

    def angle(share: np.ndarray, count: int) -> np.ndarray:  # Anscombe, 1948
        return 2 * np.arcsin(np.sqrt((share * count + 3 / 8) / (count + 3 / 4)))

    change = np.abs(angle(now, rows) - angle(then, old_rows))
    errors = np.sqrt(2 * np.log(10 * len(now) + 200))  # more, where there is more to compare
    return change - SHIFT - errors * (1 / rows + 1 / old_rows) ** 0.5


def _is_unlikely(count: Any, rows: Any, chance: Any) -> Any:
    return count > rows * chance + 4 * np.sqrt(rows * chance)


def _span(low: float, high: float, origin: float) -> str:
    return f"{low + origin:.6g}" if low == high else f"{low + origin:.6g} to {high + origin:.6g}"


def _example(label: str, known: Sequence[str | None]) -> str:
    is_word = any(letter.isalpha() for letter in label)
    near = nearest(label, filter(None, known)) if is_word and len(known) <= MOST_WATCHED else ""
    return f"{label[:60]!r}: {near[0].lower()}{near[1:]}" if near else repr(label[:60])
