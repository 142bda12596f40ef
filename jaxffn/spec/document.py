"""YAML and JSON as plain values that remember their lines, and changes to them by dotted keys.

Scalars follow YAML 1.2, which agrees with JSON: `1e-3` is a number, `no` is text, `010` is ten.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from os import PathLike, fspath
from typing import Any, TypeAlias

import yaml

from jaxffn.errors import SpecError
from jaxffn.spec.fields import Node, Path

MAX_BYTES = 4_000_000
MAX_DEPTH = 20
MAX_VALUES = 2_000_000  # counted with every alias expanded

Problem: TypeAlias = tuple[Path, str]

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # PyYAML may be built without libyaml
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_WORDS_OF_FLOATS = {".inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}(_[0-9]{3}){0,9}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_RAW_IN_JSON_ONLY = re.compile("[\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_NAMES = re.compile(
    r"name|positive_class|data\.(target|exclude|missing)(\.\d+)?"
    r"|data\.(header\.\d+|formats\..+|weight|group|time|sheet)"
)
_PART = re.compile(r'"([^"]*)"|([^.\[\]]+)')
_MAPPINGS = ("data.columns.", "data.formats.", "train.class_weight.", "search.space.")
"""Sections whose keys may hold dots."""
_VERBATIM = ("separator", "decimal", "thousands", "date_format", "source")


@dataclass
class Document:
    """A spec before validation."""

    name: str
    value: Any = None
    lines: dict[Path, int] = field(default_factory=dict)
    overridden: set[Path] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)

    def line(self, path: Path) -> int:
        """The line of a field or, if it is not written out, of the section that lacks it."""
        ways = [path[:length] for length in range(len(path), -1, -1)]
        if self.overridden.intersection(ways):
            return 0
        return next((self.lines[way] for way in ways if way in self.lines), 0)

    def error(self, problems: list[Problem]) -> SpecError:
        report = []
        for path, message in sorted(problems[:50], key=lambda problem: self.line(problem[0])):
            line = self.line(path)
            place = f"{self.name}:{line}" if line else self.name
            report.append(": ".join(filter(None, [place, dotted(path), message])))
        if len(problems) > len(report):
            report.append(f"... and {len(problems) - len(report)} more.")
        return SpecError("\n".join(report))


def dotted(path: Path) -> str:
    return ".".join(f'"{part}"' if "." in str(part) else str(part) for part in path)


def scalar(text: str) -> Any:
    """The value of an unquoted word."""
    word = text.lower()
    if word in _WORDS:
        return _WORDS[word]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS_OF_FLOATS.get(word, text)


def scalar_at(path: Path, text: str) -> Any:
    """The same, but a name keeps its spelling: the column 007 is not the column 7."""
    value = scalar(text)
    if len(path) >= 4 or not _NAMES.fullmatch(dotted(path)):
        return value
    is_mark = path[:2] == ("data", "missing") and text  # NULL is a usual one
    return text if value is not None or is_mark else None


def parse(text: str, name: str, at: Path = ()) -> Document:
    if text.lstrip().startswith("{"):  # where JSON allows more than YAML does
        text = _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)
        text = _RAW_IN_JSON_ONLY.sub(lambda raw: f"\\u{ord(raw[0]):04x}", text)
    document = Document(name)
    try:
        _Builder(document, yaml.parse(text, _LOADER)).run(at)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        mark = error.context_mark
        started = f" {error.context} from line {mark.line + 1}" if mark else ""
        raise SpecError(f"{name}:{line}: {error.problem}{started}. {_advice(text)}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise SpecError(f"{name}: not YAML or JSON: {error}") from None
    return document


def _advice(text: str) -> str:
    """Text that was pasted from a page has faults that are hard to see."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("```"):
            return f"Remove the Markdown fence on line {number}."
        if re.search(r"(^ *|[:-])\xa0", line):
            return f"Line {number} has a no-break space: type an ordinary one."
    return "Check the brackets and quotes, and indent with spaces."


def _line(event: Any) -> int:
    return event.start_mark.line + 1


class _Builder:
    """Builds values from the parser's events, so that limits hold before anything is expanded."""

    def __init__(self, document: Document, events: Iterator[Any]) -> None:
        self.document, self.events = document, events
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.count = 0

    def run(self, at: Path) -> None:
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                if self.count:
                    raise self.refuse(event, "a file holds one spec; remove the second `---`")
                self.document.value = self.value(next(self.events), at)

    def refuse(self, event: Any, message: str) -> SpecError:
        return SpecError(f"{self.document.name}:{_line(event)}: {message}.")

    def value(self, event: Any, path: Path) -> Any:
        self.document.lines.setdefault(path, _line(event))
        before = self.count
        if len(path) > MAX_DEPTH:
            raise self.refuse(event, f"nested more than {MAX_DEPTH} deep")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.refuse(event, f"the alias *{event.anchor} has no anchor before it")
            value, size = self.anchors[event.anchor]
            self.count += size
        elif event.tag:
            raise self.refuse(event, f"a spec is plain data; remove the tag {event.tag}")
        else:
            self.count += 1
            value = self.content(event, path)
            if event.anchor:
                self.anchors[event.anchor] = value, self.count - before
        if self.count > MAX_VALUES:
            raise self.refuse(event, f"more than {MAX_VALUES:,} values, with aliases expanded")
        return value

    def content(self, event: Any, path: Path) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            return event.value if event.style else scalar_at(path, event.value)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self.value(item, (*path, i)) for i, item in enumerate(self.children())]
        mapping: dict[str, Any] = {}
        for key in self.children():
            if not isinstance(key, yaml.ScalarEvent):
                raise self.refuse(key, "a key must be a plain name")
            way = (*path, key.value)
            if key.value in mapping:
                message = f"given twice, first on line {self.document.lines[way]}. Keep one."
                self.document.problems.append((way, message))
            self.document.lines[way] = _line(key)
            mapping[key.value] = self.value(next(self.events), way)
        if isinstance(mapping.get("<<"), dict):  # YAML's merge key
            return {**mapping.pop("<<"), **mapping}
        return mapping

    def children(self) -> Iterator[Any]:
        return takewhile(lambda event: not isinstance(event, yaml.CollectionEndEvent), self.events)


def plain(value: Any) -> Any:
    """A copy made of dicts, lists and scalars, from mappings, arrays, paths and parts of specs."""
    budget = iter(range(MAX_VALUES))

    def copy(item: Any, depth: int) -> Any:
        if depth > MAX_DEPTH or next(budget, None) is None:
            raise SpecError(f"A spec holds at most {MAX_VALUES:,} values, {MAX_DEPTH} levels deep.")
        if isinstance(item, Node):
            item = item.model_dump(mode="json", exclude_unset=True)
        elif hasattr(item, "tolist"):
            item = item.tolist()
        if isinstance(item, Mapping):
            return {str(key): copy(child, depth + 1) for key, child in item.items()}
        if isinstance(item, list | tuple | range):
            return [copy(child, depth + 1) for child in item]
        return fspath(item) if isinstance(item, PathLike) else item

    return copy(value, 0)


def parse_setting(setting: str) -> tuple[str, Any]:
    """The key and value of `--set KEY=VALUE`. Lists and mappings are written as in YAML."""
    key, equals, text = setting.partition("=")
    if not equals:
        raise SpecError(f"--set {setting}: write KEY=VALUE, such as train.epochs=5.")
    path = tuple(key.strip().split("."))
    if text.startswith(("[", "{")) or re.fullmatch(r"""(["']).*\1""", text):
        return key.strip(), parse(text, f"--set {key}", path).value
    verbatim = key.strip().removeprefix("data.") in _VERBATIM and text != "null"
    return key.strip(), text if verbatim else scalar_at(path, text.strip())


def change(document: Document, changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        parts = [quoted or bare for quoted, bare in _PART.findall(key)]
        if key.startswith(_MAPPINGS) and len(parts) > 3 and '"' not in key:
            parts[2:] = [key.split(".", 2)[2]]
        if not 0 < len(parts) <= MAX_DEPTH:
            raise SpecError(f"{key!r} is not a key such as train.epochs.")
        document.value = _assign(document, document.value, parts, value, ())


def _assign(document: Document, node: Any, parts: list[str], value: Any, path: Path) -> Any:
    if not parts:
        document.overridden.add(path)
        return plain(value)
    part, rest = parts[0], parts[1:]
    if node is None and path == ("hidden",):
        node = []
    if isinstance(node, list):
        for index in _indices(part, len(node), path):
            node[index] = _assign(document, node[index], rest, value, (*path, index))
        return node
    if node is None:
        node = {}
    elif not isinstance(node, dict):  # a short form must be spelled out first
        node = {"name" if isinstance(node, str) else "units": node}
    node[part] = _assign(document, node.get(part), rest, value, (*path, part))
    return node


def _indices(part: str, length: int, path: Path) -> Iterator[int]:
    if part == "*":
        yield from range(length)
    elif re.fullmatch(r"-?[0-9]{1,9}", part) and -length <= int(part) < length:
        yield int(part) % length
    else:
        raise SpecError(
            f"{dotted((*path, part))}: {dotted(path)} is a list of {length}. "
            "Count from 0, or write * for every item."
        )
