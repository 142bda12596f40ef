"""Numbers as people write them, and the marks that stand for a missing value."""

import re
from typing import NamedTuple

from jaxffn.spec.data import FileFormat
from jaxffn.tables.request import setting

CONTENT = re.compile(r"[^\s,;]")
"""Stray separators, which a file picks up when it is saved twice, are not content."""
TEXT_MARKS = frozenset({"", "?", "#N/A"})
"""Missing in every column."""
_WORDS = ("NA", "N/A", "N.A.", "NaN", "-NaN", "NaT", "Null", "None", "Nil", "<NA>", "#NA", "\\N")
MARKS = frozenset(
    {spell(word) for word in _WORDS for spell in (str, str.lower, str.upper, str.capitalize)}
    | {*TEXT_MARKS, "-", "--", "–", "—", ".", ".."}
)
"""Missing among numbers, dates and booleans. In text, NA may be Namibia."""

_GAP = "[,.' \xa0\u202f’]"
_DIGITS = (
    rf"(?:\d{{1,3}}(?:{_GAP}\d{{2,3}})*{_GAP}\d{{3}}(?:[.,]\d*)?|\d+(?:[.,]\d*)?|[.,]\d+)"
    r"(?:[eE][+-]?\d+)?|(?i:inf(?:inity)?)"
)
NUMERAL = re.compile(rf"[+−-]?(?:{_DIGITS})", re.ASCII)
"""A number, by anybody's choice of marks."""
CURRENCY = re.compile(r"[A-Z]{0,2}\$|[£¥€₹₩₽₺₪₫₴₦฿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD")
_SPACE = "[ \xa0\u202f]"
_AMOUNT = re.compile(
    rf"[(+−-]?(?:(?P<before>{CURRENCY.pattern}){_SPACE}*)?[(+−-]?(?P<digits>{_DIGITS})"
    rf"(?:{_SPACE}?(?P<after>%|{CURRENCY.pattern})|{_SPACE}(?P<unit>[^\d\s()-]{{1,4}}))?[)-]?",
    re.ASCII,
)
_TWO_WAYS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_ONE_MARK = re.compile(r"\d*([.,])\d+(?:[eE][+-]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<mark>\D)(?:\d{2,3}(?P=mark))*\d{3}(?!\d)")


def marks_of(format: FileFormat, usual: frozenset[str] = MARKS) -> frozenset[str]:
    """The usual marks of a missing value, and those of `data.missing`."""
    return usual.union(map(str.strip, format.missing))


class UnfitError(Exception):
    """A cell does not fit its column, for this reason. The caller knows the column and the line."""


class Amount(NamedTuple):
    """A cell such as `-1,5`, `($12.50)` or `7%`, taken apart."""

    digits: str
    negative: bool
    sign: str
    """A currency, `%`, a unit, or nothing."""

    @property
    def has_unit(self) -> bool:
        return self.sign not in ("", "%") and not CURRENCY.fullmatch(self.sign)

    @property
    def decimal(self) -> str | None:
        """Its decimal mark, if it has one that could not be a thousands mark."""
        grouped = _GROUPED.match(self.digits)
        one = _ONE_MARK.fullmatch(self.digits, grouped.end() if grouped else 0)
        return one[1] if one else None

    @property
    def is_code(self) -> bool:
        """Whether it would lose something as a number: 00123, or 20 digits."""
        if not self.digits.isdigit() or self.digits == "0":
            return False
        return self.digits[0] == "0" or len(self.digits) > 19 or int(self.digits) >= 2**63

    def value(self, decimal: str, thousands: str | None, sure: bool) -> int | float:
        """Raises UnfitError. `sure` says that a setting or the column settles `decimal`."""
        digits = re.sub(_SPACE, " ", self.digits).replace("’", "'")
        grouped = _GROUPED.match(digits)
        if grouped and grouped["mark"] == thousands:
            digits = grouped[0].replace(grouped["mark"], "") + digits[grouped.end() :]
        if not sure and CURRENCY.fullmatch(self.sign) and _TWO_WAYS.fullmatch(digits):
            raise UnfitError(_diagnosis(digits, decimal, sure))  # money seldom has three decimals
        if digits.isdigit() and len(digits) < 20 and int(digits) < 2**63:
            value: int | float = int(digits)
        elif digits.count(decimal) > 1 or re.search(_GAP, digits.replace(decimal, "")):
            raise UnfitError(_diagnosis(digits, decimal, sure))
        else:
            value = float(digits.replace(decimal, "."))
        if self.sign == "%":
            value = float(f"{value / 100:.15g}")  # 0.071, as its own text would give
        return -value if self.negative else value


def amount(cell: str) -> Amount | None:
    """Accountants write a negative in brackets or with the minus behind it, and 0 as `$ -`."""
    found = _AMOUNT.fullmatch(cell)
    if found is None:
        rest = cell.strip(" -\xa0")
        return Amount("0", False, rest) if "-" in cell and CURRENCY.fullmatch(rest) else None
    around = cell[: found.start("digits")] + cell[found.end("digits") :]
    marks = "".join(re.findall("[()+−-]", around))
    signs = [sign for sign in found.group("before", "after", "unit") if sign]
    if marks not in ("", "+", "-", "−", "()") or len(signs) > 1:
        return None
    return Amount(found["digits"], marks not in ("", "+"), "".join(signs))


def _diagnosis(digits: str, decimal: str, sure: bool) -> str:
    grouped = _GROUPED.match(digits)
    if grouped is None:
        return f"does not have the decimal mark {decimal!r}. Correct it, or set data.decimal."
    mark = grouped["mark"]
    if _TWO_WAYS.fullmatch(digits) and not (sure and decimal == "."):
        return (
            f"can be read in two ways. If {mark!r} groups thousands, {setting('thousands', mark)}; "
            f"if it is the decimal mark, {setting('decimal', mark)}."
        )
    return f"seems to have a thousands mark. If so, {setting('thousands', mark)}."
