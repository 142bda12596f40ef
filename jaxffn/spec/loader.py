"""From a file, a shipped name or a mapping to a validated Spec, and back to text."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import yaml
from pydantic import ValidationError

from jaxffn import files
from jaxffn.errors import SpecError
from jaxffn.spec import rules
from jaxffn.spec.data import BUILT_IN
from jaxffn.spec.document import MAX_BYTES, Document, Problem, change, parse, plain, scalar
from jaxffn.spec.layers import ACTIVATIONS, CustomActivation
from jaxffn.spec.losses import Own
from jaxffn.spec.messages import explain
from jaxffn.spec.schema import Spec, Task
from jaxffn.text import suggest

Activations: TypeAlias = Mapping[str, Callable[[Any], Any]]
SpecSource: TypeAlias = Spec | files.Location | Mapping[str, Any]

SUFFIXES = (".yaml", ".yml", ".json")


def load_spec(source: SpecSource, *, activations: Activations | None = None) -> Spec:
    """Read and validate a spec.

    Args:
        source: A YAML or JSON file, a shipped spec's name, or a mapping.
        activations: Functions of your own, by the names that the spec uses for them.

    Raises:
        SpecError: With every mistake, each by its line.
    """
    return source if isinstance(source, Spec) else load_with(source, {}, activations)


def override(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    """A validated copy with some fields changed.

    Args:
        spec: The spec, which stays as it is.
        changes: Values by dotted key, such as `{"hidden.0.units": 8, "hidden.*.dropout": 0.1}`.
    """
    if not isinstance(spec, Spec):
        raise SpecError(f"Expected a Spec, from ffn.load_spec, not a {type(spec).__name__}.")
    if spec.train.weight_by_class and any(key.startswith("train.class_weight") for key in changes):
        changes = {"train.weight_by_class": None, **changes}  # it follows from the old value
    changed = load_with(spec, changes, own_activations(spec))
    if isinstance(spec.loss, Own) and changed.loss and changed.loss.name == spec.loss.name:
        return changed.model_copy(update={"loss": spec.loss})  # with its function
    return changed


def with_own_loss(spec: Spec, loss: Any = None, objective: Any = None) -> Spec:
    """The spec with a function of the user's as its loss, if one is given."""
    if loss is None and objective is None:
        return spec
    if loss is not None and objective is not None:
        raise SpecError("`loss` and `objective` each replace the spec's loss. Pass one of them.")
    own = Own.model_construct(name="own_objective", function=objective)
    if loss is not None:
        own = Own.model_construct(name="own_loss", function=loss)
    if not callable(own.function):
        raise SpecError(f"`{own.keyword}` takes a function. Put a name in the spec instead.")
    task = spec.implied_task if spec.loss else spec.task  # the old loss may have implied it
    return spec.model_copy(update={"loss": own, "task": task} if task else {"loss": own})


def recipe(task: Task, changes: Mapping[str, Any]) -> Spec:
    """The tuned recipe for a task."""
    name = "tabular-regression" if task == "regression" else "tabular-classification"
    return load_with(name, {"task": task, **changes})


def settled(spec: Spec) -> Spec:
    """The spec with its sizes, task, output activation, loss and target scale written out."""
    changes: dict[str, Any] = {
        "task": spec.implied_task or "regression",
        "inputs": spec.sizes[0],
        "output.units": spec.sizes[-1],
        "output.activation": spec.output_activation,
        "loss": spec.loss_function,
    }
    if spec.data:
        changes["data.target_scale"] = spec.target_scale
    if spec.train.optimizer.name == "lbfgs":
        changes["train.batch_size"] = "full"
    return override(spec, changes)


def own_activations(spec: Spec) -> Activations:
    """The user's functions in a spec, by name."""
    used = [*(layer.activation for layer in spec.hidden), spec.output.activation]
    return {a.name: a.function for a in used if isinstance(a, CustomActivation)}


def load_with(
    source: SpecSource, changes: Mapping[str, Any], activations: Activations | None = None
) -> Spec:
    """Load and change in one go, so that a change can mend the file."""
    # Models of format 1 may have an `exp` of the user's own.
    taken = sorted(set(activations or ()) & set(ACTIVATIONS) - {"exp"})
    if taken:
        raise SpecError(f"{taken[0]!r} is a built-in activation. Give yours another name.")
    document = Document("", plain(source)) if isinstance(source, Spec | Mapping) else _read(source)
    if not isinstance(document.value, dict):
        raise document.error([((), "expected a spec: keys and values such as `hidden: [16]`.")])
    document.value.pop("$schema", None)
    change(document, changes)
    spec, problems = _validate(document.value, {"activations": activations or {}})
    if problems or document.problems or spec is None:
        raise document.error(document.problems + problems)
    return spec


def shipped() -> dict[str, Path]:
    """The specs that come with the package: inside it once installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "specs" if (package / "specs").is_dir() else package.parent / "specs"
    return {path.stem: path for path in sorted(folder.iterdir()) if path.suffix in SUFFIXES}


def locate(source: files.Location) -> str:
    """The file that a path or a shipped spec's name stands for."""
    if not isinstance(source, str | os.PathLike):
        raise SpecError(f"Expected a spec, a path or a mapping, but got {type(source).__name__}.")
    name = files.public(source)
    if name in shipped() and not os.path.isfile(name):
        return str(shipped()[name])
    if not os.path.exists(name):
        hint = suggest(Path(name).stem, shipped())
        raise SpecError(f"{name} is neither a file nor a shipped spec. {hint}")
    return name


def file_fields(raw: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each section and key of a raw spec that names a file."""
    for name, key in (("data", "source"), ("data", "test"), ("train", "validation")):
        section = raw.get(name)
        value = section.get(key) if isinstance(section, dict) else None
        if isinstance(section, dict) and isinstance(value, str) and value not in BUILT_IN:
            yield section, key


def anchor_files(raw: dict[str, Any], folder: str) -> None:
    """Give the files of a raw spec, which are named relative to a folder, their full paths."""
    for section, key in file_fields(raw):
        if not files.is_url(section[key]):
            path = os.path.join(folder, os.path.expanduser(section[key]))
            section[key] = os.path.abspath(path)


def relate_files(raw: dict[str, Any], folder: str) -> None:
    """Name the files of a raw spec relative to a folder. From a URL, only their names are left."""
    for section, key in file_fields(raw):
        if files.is_url(section[key]):
            continue
        start = os.path.dirname(section[key]) if files.is_url(folder) else folder
        relative = os.path.relpath(section[key], os.path.abspath(start))
        section[key] = f"./{relative}" if relative in BUILT_IN else relative


def _read(source: files.Location) -> Document:
    name = locate(source)
    try:
        with open(name, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise SpecError(f"{name}: a spec may be at most {MAX_BYTES:,} bytes long.")
        document = parse(content.decode("utf-8-sig"), name)
    except OSError as error:
        raise SpecError(f"{name}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{name}:{line}: not UTF-8 text. Save the spec as UTF-8.") from None
    document.value = plain(document.value)  # parts that an alias shares can now change apart
    if isinstance(document.value, dict):
        anchor_files(document.value, os.path.dirname(name))
    return document


def _validate(raw: dict[str, Any], context: dict[str, Any]) -> tuple[Spec | None, list[Problem]]:
    for section, key in file_fields(raw):
        section[key] = files.public(section[key])
    try:
        spec = Spec.model_validate(raw, context=context)
    except ValidationError as error:
        problems = explain(error, raw)
    else:
        return spec, list(rules.problems(spec))
    # Without its wrong keys the spec may be whole enough to show its other mistakes too.
    for path, _ in problems:
        _discard(raw, path)
    try:
        return None, problems + list(rules.problems(Spec.model_validate(raw, context=context)))
    except ValidationError:
        return None, problems


def _discard(node: Any, path: tuple[str | int, ...]) -> None:
    if path and isinstance(node, dict) and len(path) == 1:
        node.pop(path[0], None)
    elif path and isinstance(node, dict | list):
        _discard(node.get(path[0]) if isinstance(node, dict) else node[int(path[0])], path[1:])


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        quoted = scalar(text) != text or not text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if quoted else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_spec(spec: Spec, format: Literal["yaml", "json"] = "yaml") -> str:
    """The spec as YAML or JSON that loads to an equal spec. Fields that were not set stay out."""
    return raw_text(plain(spec), format)


def save_spec(spec: Spec, path: files.Location) -> None:
    """Write JSON if the name ends in .json, else YAML. Data files are named relative to it."""
    format = "json" if os.fspath(path).endswith(".json") else "yaml"
    with files.writing(path) as file:
        file.write(spec_text(spec, format, os.path.dirname(files.local(path))).encode())


def spec_text(spec: Spec, format: str, folder: str) -> str:
    """The text of a spec file in this folder."""
    raw = plain(spec)
    relate_files(raw, folder)
    return raw_text(raw, format)


def json_schema() -> dict[str, Any]:
    """The JSON Schema that gives editors completion."""
    schema = Spec.model_json_schema()
    schema["properties"]["$schema"] = {"type": "string"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def raw_text(raw: dict[str, Any], format: str) -> str:
    raw = {key: value for key, value in raw.items() if value is not None}
    as_json = json.dumps(raw, indent=2, ensure_ascii=False) + "\n"
    broken = re.search("(?m)^.*[\ud800-\udfff].*", as_json)
    if broken:
        raise SpecError(f"{broken[0].strip()!a} is not valid Unicode, so it cannot be written.")
    if format == "json":
        return as_json
    if format != "yaml":
        raise SpecError(f"A spec is written as yaml or json, not {format!r}.")
    flow = None if any(isinstance(value, dict | list) for value in raw.values()) else False
    return yaml.dump(
        raw, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=flow, width=100
    )
