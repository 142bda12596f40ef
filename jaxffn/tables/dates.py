"""Dates from text. A cell is read by itself, and by the order of day and month in its column."""

import calendar
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from jaxffn.tables.numerals import UnfitError
from jaxffn.tables.request import setting

ISO = "%Y-%m-%d"
ORDERS = ("%d/%m/%Y", "%m/%d/%Y", "%y/%m/%d")
"""The layouts that one cell may fit at once. Each stands for all spellings in its order."""
UNCLEAR_YEARS = range(40, 69)
"""Two digits below these are of this century, and above them of the last."""

_MONTH, _YEAR = r"(?P<m>[a-z]{3,9})\.?", r"(?P<y>\d{4}|\d\d)"
_NOT_A_VERSION = r"(?=.*(?:/|\d{4})|.{8})"  # such as 1.2.10
_LAYOUTS = [
    (order, re.compile(pattern, re.IGNORECASE | re.ASCII))
    for order, pattern in (
        (ISO, r"(?P<y>\d{4})(?P<s>[-/.])(?P<m>\d\d?|[a-z]{3,9})(?P=s)(?P<d>\d\d?)"),
        (ISO, r"(?P<y>(?:19|20)\d\d)[-/](?P<m>\d\d|[a-z]{3,9})"),
        (ISO, r"(?P<m>\d\d|[a-z]{3,9})[ /-](?P<y>(?:19|20)\d\d)"),
        (ISO, rf"(?P<d>\d\d?)[ /-]?{_MONTH}[ /-]?{_YEAR}"),
        (ISO, rf"{_MONTH} (?P<d>\d\d?),? (?P<y>\d{{4}})"),
        (ORDERS[0], rf"{_NOT_A_VERSION}(?P<d>\d\d?)(?P<s>[-/.])(?P<m>\d\d?)(?P=s){_YEAR}"),
        (ORDERS[1], rf"{_NOT_A_VERSION}(?P<m>\d\d?)(?P<s>[-/])(?P<d>\d\d?)(?P=s){_YEAR}"),
        (ORDERS[2], rf"{_NOT_A_VERSION}(?P<y>\d\d)(?P<s>[-/])(?P<m>\d\d?)(?P=s)(?P<d>\d\d?)"),
    )
]
_MONTHS = {
    name.lower(): number
    for names in (calendar.month_name, calendar.month_abbr)
    for number, name in enumerate(names)
} | {"sept": 9}
_TIME = re.compile(
    r"[ T:](\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?[ \xa0\u202f]?([AP]M)?"
    r" ?(?:Z|UTC|([+-]\d\d):?(\d\d)?)?$",
    re.IGNORECASE | re.ASCII,
)
_EPOCH = datetime(1970, 1, 1)


class Reading(NamedTuple):
    moment: datetime
    short_year: bool


def order_of(format: str) -> str:
    """The one of ORDERS that a format follows, or ISO if it starts with a whole year or a word."""
    first = re.search("%[dmyYbB]", format)
    return next((order for order in ORDERS if first and order.startswith(first[0])), ISO)


def are_seasons(cells: Collection[str]) -> bool:
    """Whether each is a pair of years, as 2005-06 is, which would pass for a month."""
    pairs = (re.fullmatch(r"\d\d(\d\d)[-/](\d\d)", cell) for cell in cells)
    return len(cells) > 1 and all(one and (int(one[1]) + 1) % 100 == int(one[2]) for one in pairs)


def readings(cell: str, stated: str | None) -> Mapping[str, Reading]:
    """Each way to read a cell, by its order; under ISO if the cell or `stated` leaves no doubt."""
    if stated and stated not in ORDERS:
        whole = _by_format(cell, stated)
        if whole:
            return whole
    time = _TIME.search(cell)
    day = cell[: time.start()] if time else cell
    found = (stated not in (None, *ORDERS) and _by_format(day, stated)) or _by_layout(day)
    if time is None or int(time[1]) > 24:
        return {} if time else found
    hours, minutes, seconds, half, zone_hours, zone_minutes = time.groups()
    hour = int(hours) % 12 + (12 if half.upper() == "PM" else 0) if half else int(hours)
    second = float((seconds or "0").replace(",", "."))
    since = timedelta(hours=hour, minutes=int(minutes), seconds=second)
    if zone_hours:
        sign = zone_hours[0]
        since -= timedelta(hours=int(zone_hours), minutes=int(sign + (zone_minutes or "0")))
    with suppress(OverflowError):
        return {order: one._replace(moment=one.moment + since) for order, one in found.items()}
    return {}


@lru_cache(maxsize=2**15)
def _by_format(text: str, format: str) -> Mapping[str, Reading]:
    try:
        moment = datetime.strptime(text, format)
    except ValueError:
        return {}
    if moment.tzinfo:
        moment = moment.astimezone(UTC).replace(tzinfo=None)
    return {ISO: Reading(moment, "%y" in format)}


@lru_cache(maxsize=2**15)
def _by_layout(day: str) -> Mapping[str, Reading]:
    def fits() -> Iterator[tuple[str, Reading]]:
        for order, pattern in _LAYOUTS:
            match = pattern.fullmatch(day)
            if match is None:
                continue
            parts, short = match.groupdict(), len(match["y"]) == 2
            with suppress(ValueError):
                month = _MONTHS.get(parts["m"].lower()) or int(parts["m"])
                year = int(parts["y"]) + (2000 if short else 0)
                yield order, Reading(datetime(year, month, int(parts.get("d", 1))), short)

    return dict(fits())


def microseconds(
    cell: str, stated: str | None, orders: Collection[str], first_year: int | None
) -> int:
    """Since 1970, in UTC. Raises UnfitError unless `orders` leave the cell one meaning."""
    found = {o: one for o, one in readings(cell, stated).items() if o == ISO or o in orders}
    if not found:
        like = f" like {stated or next(iter(orders))}" if stated or len(orders) == 1 else ""
        other = next(iter(readings(cell, None)), ORDERS[0])
        raise UnfitError(f"is not a date{like}. Correct it, or {setting('date_format', other)}.")
    (order, reading), *others = found.items()
    for other, alternative in others:
        if alternative != reading:
            advice = f"To say which, {setting('date_format', order)}."
            raise UnfitError(f"can be read as {order} or as {other}. {advice}")
    moment = _in_century(reading.moment, first_year) if reading.short_year else reading.moment
    return (moment - _EPOCH) // timedelta(microseconds=1)


def _in_century(moment: datetime, first_year: int | None) -> datetime:
    digits = moment.year % 100
    if first_year is None and digits in UNCLEAR_YEARS:
        raise UnfitError(
            f"has a year of two digits, whose century is unclear. Write all four, or give the "
            f"earliest year that they can mean: {setting('first_year', 1930)}."
        )
    first_year = first_year or 1900 + UNCLEAR_YEARS.stop
    try:
        return moment.replace(year=first_year + (digits - first_year) % 100)
    except ValueError:  # 29 February 1900
        raise UnfitError("is not a date in that century.") from None
