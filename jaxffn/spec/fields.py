"""The building blocks of the schema."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    Strict,
)

T = TypeVar("T")
Path: TypeAlias = tuple[str | int, ...]
"""The way to a field, such as ("hidden", 0, "units")."""


class Node(BaseModel):
    """A frozen, hashable section of a spec."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class FrozenMap(Mapping[str, T]):
    """A hashable mapping whose order counts, as the order of columns does."""

    def __init__(self, items: Mapping[str, T] | None = None) -> None:
        self._items = dict(items or {})

    def __getitem__(self, key: str) -> T:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and list(self.items()) == list(other.items())

    def __hash__(self) -> int:
        return hash(tuple(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def freeze(value: Any) -> Any:
    if isinstance(value, Mapping):
        return FrozenMap({key: freeze(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return tuple(map(freeze, value))
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"a spec is plain data, and cannot hold a {type(value).__name__}")
    return value


def thaw(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: thaw(item) for key, item in value.items()}
    return list(map(thaw, value)) if isinstance(value, list | tuple) else value


def named(value: Any) -> Any:
    """`relu` is short for `{name: relu}`."""
    return {"name": value} if isinstance(value, str) else value


def names_in(sections: Any) -> list[str]:
    """Every value that `name` may take, in a section or a union of them."""
    fields = [section.model_fields.get("name") for section in get_args(sections) or [sections]]
    return [name for field in fields if field for name in get_args(field.annotation)]


def _text(value: Any) -> Any:
    """A column may be called 2015, and a class may be true."""
    return str(value) if isinstance(value, int | float) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


Flag = Annotated[bool, Strict()]
Whole = Annotated[int, Strict(), Field(ge=0, lt=2**31)]
Count = Annotated[int, Strict(), Field(ge=1, lt=2**31)]
Number = Annotated[float, Strict()]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Name = Annotated[str, BeforeValidator(_text, json_schema_input_type=str | float | bool)]
Names = Annotated[
    tuple[Name, ...], BeforeValidator(_listed, json_schema_input_type=tuple[Name, ...] | Name)
]
"""A list of names, or one name alone."""
Map = Annotated[Mapping[str, T], AfterValidator(freeze), PlainSerializer(thaw)]
