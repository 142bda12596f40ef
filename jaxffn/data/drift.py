"""How new rows differ from those that a model was trained on."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxffn.data.encoding import Category, Encoding, Profile, SetAside, note_kept, phrase
from jaxffn.data.statistics import GOLDEN
from jaxffn.errors import DataError, log
from jaxffn.tables.table import Table
from jaxffn.text import listed, nearest

LEVELS = np.linspace(0, 1, 11)
SAMPLE = 256  # rows of each block
MARGIN, FAR = 0.05, 10  # beyond the training range, as multiples of it
SHIFT = 0.25  # the least change in a share of the rows that counts, over what chance explains
MOST_MATCHED = 2000  # categories among which a near one is looked for


class _Tally(NamedTuple):
    """Counts of rows. Those that come from a sample are scaled up."""

    rows: Any = 0
    looked_at: Any = 0
    missing: Any = 0  # (numbers,)
    outside: Any = 0  # (numbers,)
    below: Any = 0  # (numbers, deciles)
    above: Any = 0
    hot: Any = 0  # (one-hot categories,)


class Drift:
    """Encodes rows for a model, in any number of chunks, and then says what has changed."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding, self._tally = encoding, _Tally()
        self._set_aside: SetAside = Counter()
        self._unseen: dict[str, Counter[str]] = defaultdict(Counter)
        self._low: Any = np.nan
        self._high: Any = np.nan

    def encode(self, table: Table, dtype: np.dtype[Any]) -> tuple[np.ndarray, np.ndarray]:
        """A Batch's numbers and codes."""
        encoding, profile = self._encoding, self._encoding.profile
        blocks: list[tuple[_Tally, np.ndarray, np.ndarray]] = []

        def watch(raw: np.ndarray, codes: np.ndarray) -> None:
            assert profile
            tally = _tally(encoding, profile, raw, codes)
            blocks.append((tally, np.fmin.reduce(raw), np.fmax.reduce(raw)))

        numbers, codes = encoding.empty(len(table), dtype)
        found = encoding.write(table, numbers, codes, watch if profile else None)
        for tally, low, high in blocks:
            self._tally = _Tally(*(a + b for a, b in zip(self._tally, tally, strict=True)))
            self._low, self._high = np.fmin(self._low, low), np.fmax(self._high, high)
        for column in encoding.category_columns:
            if found[column.source, column.if_unknown]:
                self._keep_examples(column, table)
        self._set_aside += found
        return numbers, codes

    def _keep_examples(self, category: Category, table: Table) -> None:
        column, kept = table.column(category.source).as_category(), self._unseen[category.source]
        counts = column.take(np.flatnonzero(category.codes(column, Counter()) < 0)).counts()
        for code in np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), 20)]:
            kept[str(column.labels[code])] += int(counts[code])

    def report(self, strict: bool = False) -> None:
        """In notices or, if `strict`, as an error. Rare categories that training had too pass."""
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
        """Each with whether training makes it unexpected."""
        profile, columns = self._encoding.profile, self._encoding.category_columns
        for (name, reason), count in self._set_aside.items():
            text, is_new = phrase(name, reason, count), reason != "undefined"
            for i, column in enumerate(columns):
                if (column.source, column.if_unknown) != (name, reason):
                    continue
                examples = (
                    _example(column, label) for label, _ in self._unseen[name].most_common(3)
                )
                text += f" ({listed(examples, 3)})"
                if profile and column.has_rare:
                    is_new = _is_unlikely(count, self._tally.rows, 1.5 * profile.uncoded[i])
            yield text, is_new

    def _shifts(self) -> Iterator[str]:
        """A phrase for each column that has moved."""
        profile, numbers = self._encoding.profile, self._encoding.numbers
        if not (profile and self._tally.rows):
            return
        found = self._gaps(profile) | self._moves(profile) | self._ranges(profile)
        yield from (f"{numbers[place].source!r} {found[place]}" for place in sorted(found))
        yield from self._mixes(profile)

    def _ranges(self, profile: Profile) -> dict[int, str]:
        """Numbers that often lie outside the training range, or once very far."""
        low, high, tally = profile.deciles[:, 0], profile.deciles[:, -1], self._tally
        is_far = np.fmax(low - self._low, self._high - high) > FAR * (high - low)
        share = tally.outside / tally.rows
        is_often = _is_unlikely(share * tally.looked_at, tally.looked_at, 2 / (profile.rows + 1))
        found = {}
        for i in np.flatnonzero(is_far | (is_often & (share > MARGIN))).tolist():
            origin = self._encoding.origin[i]
            now, then = _span(self._low[i], self._high[i], origin), _span(low[i], high[i], origin)
            found[i] = f"is {now}, where training had {then}"
        return found

    def _moves(self, profile: Profile) -> dict[int, str]:
        """Numbers with too many rows on one side of a training decile."""
        tally, found = self._tally, {}
        present = np.maximum(tally.rows - tally.missing, 1e-9)[:, None]
        known = profile.rows * (1 - profile.missing[:, None]) + 1
        leeway = _leeway(present / tally.rows * tally.looked_at, known)
        for side, counts, then in (
            ("below", tally.below, LEVELS),
            ("above", tally.above, 1 - LEVELS),
        ):
            excess = counts / present - then[None] - leeway
            for i in np.flatnonzero(excess.max(1) > 0).tolist():
                k = excess[i].argmax()
                decile = profile.deciles[i, k] + self._encoding.origin[i]
                found[i] = _change(f"{side} {decile:.6g}", counts[i, k] / present[i, 0], then[k])
        return found

    def _gaps(self, profile: Profile) -> dict[int, str]:
        """Numbers that are missing more or less often. Those that never were are set aside."""
        now, then = self._tally.missing / self._tally.rows, profile.missing
        changed = (abs(now - then) > _leeway(self._tally.looked_at, profile.rows)) & (then > 0)
        return {i: _change("missing", now[i], then[i]) for i in np.flatnonzero(changed).tolist()}

    def _mixes(self, profile: Profile) -> Iterator[str]:
        """One-hot columns with a category that has grown much commoner."""
        leeway, start = _leeway(self._tally.looked_at, profile.rows), 0
        for column in self._encoding.one_hots if leeway < 1 else ():
            own = slice(start, start + len(column.categories))
            now, then, start = (
                self._tally.hot[own] / self._tally.rows,
                profile.shares[own],
                own.stop,
            )
            if (now - then).max(initial=0) > leeway:
                k = int((now - then).argmax())
                label = column.categories[k]
                what = "missing" if label is None else repr(label[:60])
                yield f"{column.source!r} {_change(what, now[k], then[k])}"


def _change(what: str, now: float, then: float) -> str:
    return f"is {what} in {now:.0%} of the rows, against {then:.0%} in training"


def _tally(encoding: Encoding, profile: Profile, raw: np.ndarray, codes: np.ndarray) -> _Tally:
    rows = len(raw)
    if rows > SAMPLE:
        some = (np.arange(SAMPLE) * GOLDEN % 1 * rows).astype(int)
        raw, codes = raw[some], codes[some]
    low, high = profile.deciles[None, :, 0], profile.deciles[None, :, -1]
    outside = np.fmax(low - raw, raw - high) > MARGIN * (high - low)
    below, above = raw[:, :, None] < profile.deciles[None], raw[:, :, None] > profile.deciles[None]
    hot = [
        np.bincount(codes[:, i] + 1, minlength=len(column.categories) + 1)[1:]
        for i, column in enumerate(encoding.one_hots)
    ]
    counts = [np.count_nonzero(one, axis=0) for one in (np.isnan(raw), outside, below, above)]
    counts.append(np.concatenate(hot) if hot else np.zeros(0))
    return _Tally(rows, len(raw), *(count * (rows / len(raw)) for count in counts))


def _leeway(new: Any, old: Any) -> Any:
    """Kolmogorov's bound, which chance passes once in a thousand times, and SHIFT on top."""
    return SHIFT + 1.95 * np.sqrt(1 / new + 1 / old)


def _is_unlikely(count: Any, rows: Any, chance: Any) -> Any:
    return count > rows * chance + 4 * np.sqrt(rows * chance)


def _span(low: float, high: float, origin: float) -> str:
    return f"{low + origin:.6g}" if low == high else f"{low + origin:.6g} to {high + origin:.6g}"


def _example(column: Category, label: str) -> str:
    known = [text for text in column.categories[: MOST_MATCHED + 1] if text is not None]
    is_word = any(letter.isalpha() for letter in label)
    near = nearest(label, known) if is_word and len(known) <= MOST_MATCHED else ""
    return f"{label[:60]!r}: {near[0].lower()}{near[1:]}" if near else repr(label[:60])
