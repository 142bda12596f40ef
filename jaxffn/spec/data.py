"""The `data` section: where the rows come from, and how they become numbers."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from jaxffn.spec.expression import columns_of, parse
from jaxffn.spec.fields import (
    Count,
    Flag,
    Fraction,
    Map,
    Name,
    Names,
    Node,
    NonNegative,
    Positive,
    Whole,
)

Kind: TypeAlias = Literal["number", "category", "boolean", "date"]

GATES = ("and", "or", "implies", "xor")
GENERATED = ("moons", "quadrants", "circles", "blobs", "spirals", "plane", "bumps")
BUILT_IN = (*GATES, *GENERATED, "penguins")
ENCODING_FIELDS = (
    *("columns", "other_columns", "exclude", "features", "scale", "trends", "soft_clip"),
    *("components", "min_category_count", "max_categories", "target_scale"),
)
"""The fields that decide what an encoding is fitted to, and so are fixed in a trained model."""
MEANING_FIELDS = ("decimal", "thousands", "date_format", "first_year", "formats", "missing")
"""The fields that decide what a cell means, wherever its table comes from."""


def _feature(text: str) -> str:
    parse(text)
    return text


Features = Annotated[
    tuple[Annotated[str, AfterValidator(_feature)], ...],
    BeforeValidator(
        lambda value: (value,) if isinstance(value, str) else value,
        json_schema_input_type=tuple[str, ...] | str,
    ),
]


class FileFormat(Node):
    """How to read a table: the part of the `data` section that readers need."""

    header: Flag | tuple[Name, ...] | None = Field(
        default=None,
        description="`true` if the first line holds the column names, `false` if no line does, "
        "or the names for a file that has none. Found from the file if left out.",
    )
    encoding: str = Field(default="utf-8", description="The text encoding, such as `cp1252`.")
    separator: str | None = Field(
        default=None,
        description="One character, `tab` or `whitespace`. Found from the file if left out.",
    )
    decimal: Literal[".", ","] | None = Field(
        default=None, description="The decimal mark. Found from the file if left out."
    )
    thousands: Literal[",", ".", " ", "'"] | None = Field(
        default=None, description="The thousands mark."
    )
    date_format: str | None = Field(
        default=None, description="How dates are written, such as `%d/%m/%Y`."
    )
    first_year: Annotated[Count, Field(le=9900)] | None = Field(
        default=None, description="The earliest year that a year of two digits can mean."
    )
    formats: Map[str] = Field(
        default={},
        validate_default=True,
        description="How training found columns written: dates such as `%d/%m/%Y`, and numbers "
        "such as `0,0`, `$0` or `0%`. The settings above overrule them.",
    )
    extra_rows: Literal["refuse", "skip", "keep"] = Field(
        default="refuse", description="What to do with totals, units and repeated headers."
    )
    skip: Whole = Field(default=0, description="Lines to skip at the start of the file.")
    skip_footer: Whole = Field(default=0, description="Lines to skip at the end of the file.")
    sheet: Name | None = Field(default=None, description="The sheet of a workbook.")
    missing: Names = Field(
        default=(), description="Further codes for a missing value, such as -999."
    )

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark, if the settings state or imply one."""
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")

    @property
    def missing_numbers(self) -> list[float]:
        """The codes in `missing` that are numbers: -200 also stands for -200.0."""
        numbers = []
        for code in self.missing:
            with suppress(ValueError):
                numbers.append(float(code.replace(self.decimal_mark or ",", ".")))
        return numbers

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        with suppress(LookupError, ValueError):
            if "a".encode(encoding) and "escape" not in encoding.lower():
                return encoding
        raise ValueError(f"{encoding!r} is not a text encoding. Try utf-8, cp1252 or utf-16.")

    @field_validator("separator")
    @classmethod
    def _one_character(cls, separator: str | None) -> str | None:
        names = {"\t": "tab", "\\t": "tab", " ": "whitespace"}
        separator = names.get(separator or "", separator)
        if separator is None or re.fullmatch(r'tab|whitespace|(?![\r\n"])[\x01-\x7f]', separator):
            return separator
        raise ValueError("Give one ASCII character other than a quote, or `tab` or `whitespace`.")

    @field_validator("date_format")
    @classmethod
    def _readable_date(cls, format: str | None) -> str | None:
        if format is None:
            return None
        with suppress(ValueError, re.error):
            if re.search("%[YyGcx]", format):
                datetime.strptime(datetime(2001, 2, 3, tzinfo=UTC).strftime(format), format)
                return format
        raise ValueError(f"{format!r} is not a date format with a year, such as %d/%m/%Y.")

    @model_validator(mode="after")
    def _distinct_marks(self) -> Self:
        if self.decimal and self.decimal == self.thousands:
            raise ValueError("`decimal` and `thousands` must be different marks.")
        return self


class Data(FileFormat):
    """Where the rows come from, and how they become numbers."""

    source: str | None = Field(
        None, description="A built-in data set, or a file, folder or URL, relative to this spec."
    )
    target: Names = Field((), description="The column to predict, or several.")
    columns: Map[Kind] = Field(
        default={},
        validate_default=True,
        description="Input columns and their kinds, overruling inference.",
    )
    other_columns: Literal["infer", "ignore"] = Field(
        "infer", description="What to do with columns that `columns` does not name."
    )
    exclude: Names = Field((), description="Columns that the network must not see.")
    features: Features = Field((), description="Derived inputs, such as `x1*x2` or `log(income)`.")
    scale: Literal["none", "standard", "robust", "rank"] = Field(
        "standard", description="How numeric inputs are scaled."
    )
    trends: Flag = Field(
        False,
        description="Under `scale: rank`, give each number a second input that is in proportion "
        "to it, so that a trend can go on past the training range.",
    )
    soft_clip: Positive | None = Field(None, description="Squeeze scaled numbers into ± this.")
    components: Count | None = Field(
        None, description="Replace the inputs by this many principal components."
    )
    min_category_count: Count = Field(1, description="Rarer categories get no input of their own.")
    max_categories: Count = Field(
        100,
        description="The most inputs that one column may take. One with more categories keeps "
        "the commonest or, under `embedding.category_units`, is embedded.",
    )
    target_scale: Literal["none", "standard", "log"] | None = Field(
        None,
        description="How regression targets are scaled; `log` standardises their logarithms. If "
        "left out, `standard` under a linear output, `poisson` or `gamma`, and else `none`.",
    )
    weight: Name | None = Field(None, description="A column of sample weights.")
    group: Name | None = Field(
        None, description="A column whose equal values stay on one side of every split."
    )
    time: Name | None = Field(
        None, description="A column that orders the rows; scores are then of the newest."
    )
    backtest: Flag = Field(
        True,
        description="With `time`: score a second run that stops short of the newest rows, and "
        "train the model through the last. If false, it validates on them and never learns them.",
    )
    test: Fraction | str = Field(
        0.0, description="A share of the rows, or a file, that is scored once after training."
    )
    stream: Flag | None = Field(
        None,
        description="Train without holding the rows in memory. If left out, memory-mapped "
        "arrays, iterables of batches and files that would take over 2 GB are streamed.",
    )
    rows: Count = Field(500, description="The size of a generated data set.")
    noise: NonNegative = Field(0.1, description="The noise of a generated data set.")

    @property
    def feature_columns(self) -> list[str]:
        """The columns that the features read."""
        names = (name for text in self.features for name in columns_of(parse(text)))
        return list(dict.fromkeys(names))

    @property
    def roles(self) -> list[str]:
        """The columns of weights, groups and times."""
        return [name for name in (self.weight, self.group, self.time) if name]
