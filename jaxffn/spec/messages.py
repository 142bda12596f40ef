"""Pydantic's errors, reworded for the person who wrote the spec."""

import reprlib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from jaxffn.spec.document import Problem
from jaxffn.spec.fields import Node, Path, names_in
from jaxffn.spec.schema import Spec
from jaxffn.text import suggest

_EXPECTED = {
    "tuple_type": "a list",
    "model_type": "a mapping of keys to values",
    "dict_type": "a mapping of keys to values",
    "model_attributes_type": "a name, or a mapping with a `name`",
    "union_tag_not_found": "a name, or a mapping with a `name`",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
}


def explain(error: ValidationError, raw: Any) -> list[Problem]:
    """One problem for each field, however many branches of a union it failed."""
    by_path: dict[Path, list[tuple[ErrorDetails, list[type[Node]]]]] = {}
    for detail in error.errors(include_url=False):
        path, sections = _follow(detail, raw)
        by_path.setdefault(path, []).append((detail, sections))
    parents = {path[:length] for path in by_path for length in range(len(path))}
    return [(path, _word(path, found)) for path, found in by_path.items() if path not in parents]


def _sections(annotation: Any) -> Iterator[type[Node]]:
    if isinstance(annotation, type) and issubclass(annotation, Node):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)


def _follow(detail: ErrorDetails, raw: Any) -> tuple[Path, list[type[Node]]]:
    """An error's path without pydantic's labels for branches, and the section that holds it."""
    path: Path = ()
    sections: list[type[Node]] = [Spec]
    for position, part in enumerate(detail["loc"], 1):
        last = position == len(detail["loc"])
        fields = [s.model_fields[str(part)] for s in sections if part in s.model_fields]
        if last and detail["type"] in ("extra_forbidden", "missing"):
            return (*path, part), sections
        tagged = [section for section in sections if part in names_in(section)]
        if tagged:
            sections = tagged
        elif fields or (isinstance(raw, dict) and part in raw):
            path, raw = (*path, part), raw.get(part) if isinstance(raw, dict) else raw
            sections = [section for field in fields for section in _sections(field.annotation)]
        elif isinstance(raw, list) and isinstance(part, int):
            path, raw = (*path, part), raw[part]
    return path, sections


def _word(path: Path, found: list[tuple[ErrorDetails, list[type[Node]]]]) -> str:
    detail, sections = found[0]
    context, given = detail.get("ctx", {}), detail["input"]
    match detail["type"]:
        case "extra_forbidden":
            names = names_in(sections[0]) if sections else ()
            owner = f" for {'/'.join(names)}" if names else ""
            keys = [k for s in sections for k, f in s.model_fields.items() if not f.exclude]
            home = None if owner else _home(str(path[-1]))
            return f"unknown key{owner}. {home or suggest(path[-1], keys)}"
        case "missing":
            return "this key is required."
        case "union_tag_invalid":
            return f"unknown name {context['tag']!r}. {suggest(context['tag'], _choices(context))}"
        case "literal_error" if len(found) == 1:
            return f"unknown value {reprlib.repr(given)}. {suggest(given, _choices(context))}"
        case "value_error" | "activation":
            return detail["msg"].removeprefix("Value error, ").rstrip(".") + "."
    wanted = [
        _EXPECTED.get(detail["type"]) or detail["msg"].partition(" should ")[2].removeprefix("be ")
        for detail, _ in found
    ]
    got = str(given).lower() if isinstance(given, bool) else reprlib.repr(given)
    return f"expected {' or '.join(dict.fromkeys(wanted))}, but got {got}."


def _choices(context: dict[str, Any]) -> list[str]:
    return (context.get("expected") or context["expected_tags"]).split("'")[1::2]


def _home(key: str) -> str | None:
    """Where a valid key that was put in the wrong section belongs."""
    level: list[tuple[str, type[Node]]] = [("", Spec)]
    while level:
        for prefix, section in level:
            if key in section.model_fields:
                return f"Did you mean {prefix}{key}?"
        level = [
            ("hidden.N." if name == "hidden" else f"{prefix}{name}.", child)
            for prefix, section in level
            for name, field in section.model_fields.items()
            for child in _sections(field.annotation)
        ]
    return None
