"""Fitting an encoding: which columns become inputs, and how each is scaled or counted."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from jaxffn.data import statistics
from jaxffn.data.drift import profile_of
from jaxffn.data.encoding import (
    AS_GIVEN,
    PERIODS,
    Category,
    CodedNumber,
    Encoding,
    Number,
    Part,
    identity_encoding,
    raw_values,
)
from jaxffn.data.leaks import note_leaks
from jaxffn.data.statistics import RANKS, Moments, TrainingRows
from jaxffn.data.targets import Targets
from jaxffn.errors import DataError, SpecError, log
from jaxffn.spec.data import Data, Kind
from jaxffn.spec.expression import columns_of
from jaxffn.spec.schema import Spec
from jaxffn.tables.table import Column, Selection, Table, by_value, canonical, numbered
from jaxffn.text import listed, sentences

_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|key|uid)|no|nr|idx|index|rows?|row.?(names?|n[or]|num(ber)?)|unnamed.*|"
    r"__index_level_\d+__|#|)\.?|.*[a-z](Id|ID)"
)
_NUMBER_NAME = re.compile(r"(?i).*[\W_](no|nr)\.?")
_AXIS_NAME = re.compile(
    r"(?i)[xtn]|(.*[\W_])?(age|time|step|hour|day|week|month|year|size)s?([\W_](no|nr|num|number))?"
)
_INDEX = "row numbers or names, under no heading"
MOST_ONE_HOT = 20
"""The categories of a column that is not embedded, though it could be."""
MOST_EMBEDDED = 100_000
"""The categories of one column that get learned values. Any rarer ones count as "other"."""
TEXT_BYTES = 20_000_000
"""For the texts of all of them, so that they fit in the header of a model's file."""


class Counts(Counter[str | None]):
    """How many rows hold each category, by its canonical text. None counts the missing."""

    @classmethod
    def of(cls, column: Column) -> "Counts":
        column = column.as_category()
        counts = zip(map(canonical, column.labels), column.counts().tolist(), strict=True)
        found = cls({text: count for text, count in counts if count})
        missing = len(column.values) - found.total()
        if missing:
            found[None] = missing
        return found

    def __iadd__(self, other: Any) -> "Counts":  # type: ignore[misc, override]
        self.update(other)
        return Counts(dict(self.most_common(MOST_EMBEDDED))) if len(self) > 1_000_000 else self


class _Scaling(NamedTuple):
    origin: float = 0.0
    center: float = 0.0
    scale: float = 1.0
    knots: np.ndarray = RANKS
    spread: float = 2.0


def fit_encoding(spec: Spec, training: TrainingRows, targets: Targets) -> Encoding:
    """Take every choice and every statistic from the training rows alone."""
    table, data = training.table, spec.data
    if data is None:
        return _identity(table, targets)
    kinds = _candidates(data, table, targets)
    optional = {name for name in kinds if name not in (*data.columns, *data.feature_columns)}
    optional = optional if table.array_width is None else set()  # An array is taken as it is.
    reasons = useless_by_sample(training, [name for name in kinds if name in optional])
    features = [_feature(text, kinds, table) for text in dict.fromkeys(data.features)]
    numbers = [Number(name) for name in kinds if kinds[name] != "category"] + features
    origins = {number: _origin(number, training) for number in numbers}
    counted = [name for name in kinds if kinds[name] == "category" and name not in reasons]

    def measure(chunk: Table, rows: Selection) -> dict[Number | str, Any]:
        found: dict[Number | str, Any] = {}
        for number, origin in origins.items():
            found[number] = Moments.of(raw_values(number, chunk, rows, origin))
        return found | {name: Counts.of(chunk.column(name).take(rows)) for name in counted}

    measured = training.total(measure)
    for name in optional - reasons.keys():
        reasons[name] = _if_useless(measured.get(name) or measured.get(Number(name)))
    kinds = _without(kinds, reasons, table)

    inputs = {name: kind for name, kind in kinds.items() if name not in data.exclude}
    scalings: dict[Number, _Scaling] = {}
    extents: dict[Number, Moments] = {}
    for number in (*(Number(n) for n, kind in inputs.items() if kind != "category"), *features):
        moments, origin = measured[number], origins[number]
        if number.part == "feature" and not moments.count:
            raise DataError(f"The feature {number.source!r} has no value in any training row.")
        is_date = number.part == "value" and inputs[number.source] == "date"
        own = Number(number.source, "days" if is_date else number.part, moments.missing > 0)
        scalings[own] = _scaling(data, training, number, moments, origin)
        if not is_date and number.source != data.time:  # which move on
            extents[own] = moments
        if is_date:
            scalings |= dict.fromkeys(_cycles(training, number, moments), _Scaling())
    stage = spec.embedding if not data.components else None
    texts = [name for name in inputs if inputs[name] == "category"]
    room = TEXT_BYTES // max(len(texts), 1) if stage and stage.category_units else 0
    widest = min(data.max_categories, MOST_ONE_HOT) if room else data.max_categories
    columns = [_category(data, training, name, measured[name], room) for name in texts]
    encoding = Encoding(
        pinned=tuple(kinds.items()),
        numbers=tuple(scalings),
        origin=np.array([one.origin for one in scalings.values()]),
        center=np.array([one.center for one in scalings.values()]),
        scale=np.array([one.scale for one in scalings.values()]),
        targets=targets,
        one_hots=tuple(one for one in columns if len(one.categories) <= widest),
        embedded=tuple(one for one in columns if len(one.categories) > widest),
        coded=tuple(_coded(data, training, scalings, stage.bins)) if stage and room else (),
        soft_clip=data.soft_clip,
        array_width=_array_width(table, kinds),
    )
    if not encoding.width:
        raise DataError(
            "No input is left. Check `data.columns`, `data.exclude` and `data.min_category_count`."
        )
    novel = [_novel(data, column, measured[column.source]) for column in encoding.category_columns]
    encoding = replace(encoding, profile=profile_of(encoding, training, extents, novel))
    note_leaks(training, encoding.columns, targets.task == "regression")
    if data.scale == "rank":
        knots = np.array([one.knots for one in scalings.values()]).reshape(-1, len(RANKS))
        encoding = replace(encoding, knots=knots)
        if data.trends and scalings and not data.components:
            encoding = replace(encoding, spreads=np.array([s.spread for s in scalings.values()]))
    return _with_components(encoding, training, data.components) if data.components else encoding


def _identity(table: Table, targets: Targets) -> Encoding:
    kinds: dict[str, Kind] = {}
    for name, column in table.columns.items():
        if name in table.index:
            log.warning("Left out %r (%s).", name, _INDEX)
        elif column.kind in ("number", "boolean"):
            kinds[name] = cast(Kind, column.kind)
        else:
            held = "dates" if column.kind == "date" else "text"
            raise DataError(f"The column {name!r} holds {held}. {AS_GIVEN}")
    return identity_encoding(kinds, targets, _array_width(table, kinds))


def _array_width(table: Table, kinds: Mapping[str, Kind]) -> int | None:
    """None if the rows were no array, or if the spec has named its columns."""
    width = table.array_width
    return width if width and set(kinds) <= set(numbered(width)) else None


def _candidates(data: Data, table: Table, targets: Targets) -> dict[str, Kind]:
    """The kind of each column that may be used, in order. It may serve features alone."""
    others = {*targets.names, data.weight} - set(table.columns) | {data.group}
    clash = others.intersection(data.feature_columns)
    if clash:
        raise SpecError(f"A feature may not use {clash.pop()!r}: it is a target, weight or group.")
    unused = set(data.exclude).difference(data.feature_columns)
    pinned = {name: kind for name, kind in data.columns.items() if name not in unused | others}
    for name in (*pinned, *data.feature_columns):
        table.column(name)
    if table.matrix is not None and not pinned:  # A reader checks a table's names, but not these.
        for name in unused:
            table.column(name)
    if data.other_columns == "ignore":
        return pinned
    names = [name for name in table.columns if name not in unused and name != data.group]
    return {name: pinned.get(name) or cast(Kind, table.columns[name].kind) for name in names}


def useless_by_sample(training: TrainingRows, names: list[str]) -> dict[str, str]:
    """Why columns are of no use, as far as a sample of the rows can show it."""
    table, reasons = training.table, {}
    for name in names:
        column = table.columns[name]
        if name in table.index:
            reasons[name] = _INDEX
        elif column.kind == "category":
            reasons[name] = _if_unique_text(column.take(training.chosen))
        elif column.kind == "number":
            reasons[name] = _if_numbering(training, name)
    namesakes = [name for name in names if table.targets and name in table.targets.columns]
    copies = [name for name in namesakes if _is_target(table.take(training.rows[:2000]), name)]
    if len(copies) < len(table.columns):  # An autoencoder has no other inputs.
        reasons |= dict.fromkeys(copies, "the target")
    return {name: reason for name, reason in reasons.items() if reason}


def _is_target(head: Table, name: str) -> bool:
    """As in `fit(spec, table, table["price"])`. A name alone does not tell: it may be shifted."""

    def texts(column: Column) -> list[str]:
        column = column.as_category()
        known = [*map(by_value, column.labels), ""]
        return [known[code] for code in column.values]

    assert head.targets is not None
    return texts(head.columns[name]) == texts(head.targets.columns[name])


def _if_unique_text(column: Column) -> str:
    rows, singles = len(column.values), np.count_nonzero(column.counts() == 1)
    if singles == rows >= 10 or singles > max(20, rows / 2):
        words = np.mean([len(str(label).split()) for label in column.labels[:100]])
        return "free text" if words >= 2 else "identifiers"
    return ""


def _if_numbering(training: TrainingRows, name: str) -> str:
    table = training.table
    is_first, is_id = name == table.names[0], _ID_NAME.fullmatch(name)
    if _AXIS_NAME.fullmatch(name) or not (is_first or is_id or _NUMBER_NAME.fullmatch(name)):
        return ""
    column = table.columns[name].take(training.chosen)
    values = column.values[~column.missing]
    positions = table.row_numbers[training.chosen][~column.missing]
    if len(values) < 5 or (values != np.rint(values)).any():
        return ""
    # Rows are counted by their place in the source, since some are held out or lack a target.
    steps = np.diff(values.astype(np.float64))
    counts = (steps > 0).all() and (steps == np.diff(positions)).mean() > 0.7
    if is_id or _NUMBER_NAME.fullmatch(name):
        if counts:
            return "row numbers" if is_id or is_first else ""
        return "identifiers" if len(np.unique(values)) > 0.9 * len(values) else ""
    from_the_top = 0 <= values[0] <= positions[0] + 2
    return "row numbers" if counts and from_the_top and len(table) >= 20 else ""


def _if_useless(measured: Moments | Counts | None) -> str:
    if isinstance(measured, Moments):
        if measured.count and not measured.missing and measured.low == measured.high:
            return "constant"
        return "" if measured.count else "empty"
    if not measured or list(measured) == [None]:
        return "empty"
    return "constant" if len(measured) == 1 else ""


def _without(kinds: dict[str, Kind], reasons: dict[str, str], table: Table) -> dict[str, Kind]:
    """The columns that have no reason against them. The others get a notice."""
    if all(reasons.get(name) for name in kinds):  # A count that stands alone is the input.
        reasons = {name: reason for name, reason in reasons.items() if reason != "row numbers"}
    by_reason = defaultdict(list)
    for name in kinds:
        if reasons.get(name):
            by_reason[reasons[name]].append(name)
    if not by_reason:
        return kinds
    found = "; ".join(f"{listed(map(repr, names), 10)} ({why})" for why, names in by_reason.items())
    texts = (str(table.columns[name].labels[:1]) for name in kinds if reasons.get(name))
    dated = any(re.search(r"(19|20)\d\d|\d\d?([/.-])\d\d?\2\d\d", text) for text in texts)
    notice = sentences(
        f"Left out {found}. To use a column, give its kind in `data.columns`.",
        "If it holds dates, say how they are written in `data.date_format`." if dated else "",
    )
    kept = {name: kind for name, kind in kinds.items() if not reasons.get(name)}
    if not kept:
        raise DataError(f"No input is left. {notice}")
    log.warning("%s", notice)
    return kept


def _feature(text: str, kinds: Mapping[str, Kind], table: Table) -> Number:
    number = Number(text, "feature")
    for name in columns_of(number.tree):
        kind = kinds.get(name) or table.column(name).kind
        if kind == "category":
            raise DataError(f"The feature {text!r} needs numbers, but {name!r} is a {kind}.")
        if kind == "date" and name not in kinds:
            raise DataError(f"The feature {text!r} uses a date. Add {name!r} to `data.columns`.")
    return number


def _origin(number: Number, training: TrainingRows) -> float:
    """A column's first value, if that is a whole number too large for a float64's precision."""
    if number.part != "value":
        return 0.0
    for rows in (training.rows[:1], training.rows):
        values = raw_values(number, training.table, rows)
        for first in values[~np.isnan(values)][:1]:
            return float(first) if 2**52 < abs(first) <= 2**64 else 0.0
    return 0.0


def _scaling(
    data: Data, training: TrainingRows, number: Number, moments: Moments, origin: float
) -> _Scaling:
    if data.scale == "none":
        return _Scaling()
    if data.scale == "standard":
        return _Scaling(origin, *moments.center_and_scale("standard"))
    sample = moments.reaching(raw_values(number, training.table, training.chosen, origin))
    center, scale = moments.center_and_scale(data.scale, sample)
    if data.scale != "rank":
        return _Scaling(origin, center, scale)
    scaled = (sample - center) / scale
    spread = statistics.trend_spread(scaled) if data.trends and len(scaled) else 1.0
    return _Scaling(origin, center, scale, statistics.rank_knots(scaled), spread)


def _cycles(training: TrainingRows, date: Number, moments: Moments) -> Iterator[Number]:
    """A sine and a cosine for each cycle that the dates both cover and resolve."""
    gaps = np.diff(np.unique(moments.reaching(raw_values(date, training.table, training.chosen))))
    for cycle, period in PERIODS.items():
        if len(gaps) and gaps.min() <= period / 2 and gaps.sum() + gaps.min() >= 0.95 * period:
            yield from (Number(date.source, cast(Part, f"{cycle}_{w}")) for w in ("sin", "cos"))


def _category(data: Data, training: TrainingRows, name: str, counts: Counts, room: int) -> Category:
    """`room` is the bytes that their texts may take if they can be embedded, and else 0."""
    missing = (None,) if None in counts else ()
    # A category is shown as the table first spelled it.
    labels = reversed(training.table.column(name).labels)
    spellings = {canonical(label): label for label in labels if isinstance(label, str)}
    sizes = {spellings.get(text, text): n for text, n in counts.items() if text is not None}
    frequent = [text for text, size in sizes.items() if size >= data.min_category_count]
    frequent.sort(key=lambda text: (-sizes[text], text))
    most, what = data.max_categories, "get an input (`data.max_categories`)"
    if room:
        stored = np.cumsum([len(json.dumps(json.dumps(text))) for text in frequent])
        fitting = int(np.count_nonzero(stored < room)) + len(missing)
        most, what = max(most, min(fitting, MOST_EMBEDDED)), "are embedded"
    kept = frequent[: most - len(missing)]
    if len(kept) < len(frequent):
        log.warning(
            "%s", f"{name!r} has {len(sizes):,} categories; the {len(kept):,} most frequent {what}."
        )
    kept.sort(key=lambda text: (by_value(text), text))
    return Category(name, (*kept, *missing), has_rare=len(kept) < len(sizes))


def _coded(
    data: Data, training: TrainingRows, numbers: Iterable[Number], bins: int
) -> Iterator[CodedNumber]:
    """Whole numbers that repeat, are more than the ramps can tell apart, and lie like codes."""
    for place, number in enumerate(numbers):
        if number.part != "value":
            continue
        values = raw_values(number, training.table, training.chosen)
        values = values[~np.isnan(values)]
        if (values != np.rint(values)).any() or (np.abs(values) > 2**52).any():
            continue
        distinct, counts = np.unique(values, return_counts=True)
        kept = counts >= max(data.min_category_count, 2)
        repeats = bins < kept.sum() <= MOST_EMBEDDED and counts[kept].sum() > len(values) / 2
        if repeats and not statistics.frequency_follows_order(counts):
            yield CodedNumber(place, tuple(distinct[kept].astype(np.int64).tolist()))


def _novel(data: Data, column: Category, counts: Counts) -> float:
    """The share of the rows that would have no code, had each been left out (Good, 1953)."""
    sizes = [counts[text and canonical(text)] for text in column.categories]
    return 1 - sum(size for size in sizes if size > data.min_category_count) / counts.total()


def _with_components(encoding: Encoding, training: TrainingRows, count: int) -> Encoding:
    rows, width = len(training.rows), encoding.width
    if count > min(width, rows):
        raise SpecError(
            f"`data.components` is {count}, but {rows:,} training rows of {width} inputs have at "
            f"most {min(width, rows)}."
        )

    def blocks(table: Table, rows: Selection) -> Iterator[np.ndarray]:
        table = table.take(rows)
        return (encoding.inputs(table.take(block)) for block in encoding.blocks(len(table)))

    if rows <= width:
        x = np.concatenate(list(blocks(training.table, training.rows)))
        mean, basis = statistics.principal_components_of(x, count)
    else:
        shift = next(blocks(training.table, training.rows[:8192])).mean(axis=0)
        total = training.total(lambda *part: statistics.sums_of_products(blocks(*part), shift))
        mean, basis = statistics.principal_components(total, shift, count)
    return replace(encoding, mean=mean, basis=basis)
