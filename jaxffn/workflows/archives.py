"""The container of models and checkpoints: one safetensors file with a JSON description."""

import json
import os
from collections import namedtuple
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from jaxffn import files
from jaxffn.errors import ModelFileError

FORMAT_VERSION = 2
MAX_HEADER_BYTES = 32_000_000


def named_leaves(tree: Any, prefix: str) -> dict[str, Any]:
    """A tree's leaves under names such as `params/layers/0/weights`."""

    found: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}"
        while name in found:  # a key of the user's may hold the separator
            name += "_"
        found[name] = leaf
    return found


def tree_like(template: Any, arrays: Mapping[str, np.ndarray], prefix: str, *lead: int) -> Any:
    """The arrays under `prefix` as a tree, if they have the template's shapes and types."""
    leaves = []
    for name, like in named_leaves(template, prefix).items():
        array = arrays[name]
        if (array.shape, array.dtype) != ((*lead, *like.shape), like.dtype):
            raise ValueError(f"{name} is {array.dtype}{array.shape}, which does not fit the spec")
        leaves.append(array)
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def skeleton(tree: Any) -> Any:
    """The containers of a tree of the user's and the shapes of its arrays, for JSON."""
    if tree is None or hasattr(tree, "shape"):
        return None if tree is None else {"shape": list(tree.shape)}
    if type(tree) is dict and all(isinstance(key, str | int) for key in tree):
        return {"dict": [[key, skeleton(child)] for key, child in tree.items()]}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [skeleton(child) for child in tree]}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        names = [type(tree).__name__, tree._fields]
        return {"tuple": [skeleton(child) for child in tree], "names": names}
    raise ModelFileError(
        f'A file holds no code, so params["extra"] cannot be saved with a {type(tree).__name__} '
        "in it. Make it of dicts, lists, tuples and arrays; jax.tree.leaves gives a list."
    )


def layout_of(skeleton: Any, dtype: np.dtype[Any]) -> Any:
    """The tree again, with a shape and a type in place of each array."""
    if skeleton is None:
        return None
    if "shape" in skeleton:
        return jax.ShapeDtypeStruct(tuple(skeleton["shape"]), dtype)
    if "dict" in skeleton:
        return {key: layout_of(child, dtype) for key, child in skeleton["dict"]}
    if "list" in skeleton:
        return [layout_of(child, dtype) for child in skeleton["list"]]
    children = [layout_of(child, dtype) for child in skeleton["tuple"]]
    if "names" not in skeleton:
        return tuple(children)
    name, fields = skeleton["names"]
    return _named_tuple(name, tuple(fields))(*children)


@cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)


def write(
    path: files.Location, kind: str, description: Mapping[str, Any], arrays: Mapping[str, Any]
) -> None:
    # One key, since safetensors orders several at random: the same run gives the same bytes.
    text = json.dumps({"kind": kind, "format_version": FORMAT_VERSION, **description})
    contiguous = {name: np.array(array, order="C", copy=None) for name, array in arrays.items()}
    content = safetensors.numpy.save(contiguous, {"jaxffn": text})
    if int.from_bytes(content[:8], "little") > MAX_HEADER_BYTES:
        raise ModelFileError(f"A {kind}'s description may take at most {MAX_HEADER_BYTES:,} bytes.")
    try:
        with files.writing(path) as file:
            file.write(content)
    except OSError as error:
        raise ModelFileError(str(error)) from error


def read(path: files.Location, *kinds: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The description and the arrays of a file of one of these kinds."""
    if not isinstance(path, str | os.PathLike):
        raise ModelFileError(f"Expected the path of a {kinds[0]}, not a {type(path).__name__}.")
    name = files.public(path)
    foreign = ModelFileError(f"{name} is not a jaxffn {kinds[0]}.")
    try:
        with files.reading(path) as file:
            start = file.read(9)
            if len(start) == 9 and start[8:] != b"{":
                raise foreign
            size = int.from_bytes(start[:8], "little")
            if size > MAX_HEADER_BYTES:
                raise ModelFileError(f"{name}: the header is over {MAX_HEADER_BYTES:,} bytes long.")
            with damage(name):
                head = start + file.read(max(size - 1, 0))
                text = (json.loads(head[8:]).get("__metadata__") or {}).get("jaxffn")
                description = json.loads(text) if text else None
                if description is None:
                    raise foreign
                _check_version(name, kinds, description)
                _migrate(description)
                return description, safetensors.numpy.load(head + file.read())
    except OSError as error:
        raise ModelFileError(f"Cannot read {name}: {error.strerror or error}.") from None


def _check_version(name: str, kinds: tuple[str, ...], description: dict[str, Any]) -> None:
    if description["format_version"] > FORMAT_VERSION:
        raise ModelFileError(
            f"{name} has format version {description['format_version']}, which is newer than "
            f"the {FORMAT_VERSION} that this jaxffn reads. Upgrade jaxffn."
        )
    if description["kind"] not in kinds:
        raise ModelFileError(f"{name} is a jaxffn {description['kind']}, not a {kinds[0]}.")


def _migrate(description: dict[str, Any]) -> None:
    """Format 1 had no backtest, allowed a lone `nesterov`, and noted `loss=` beside the spec."""
    if description["format_version"] > 1:
        return
    if description.get("spec", {}).get("fit", {}).pop("loss", None) == "your own":
        description["spec"]["loss"] = {"name": "own_loss"}
    for key in ("spec", "spec_as_written"):
        data = description.get(key, {}).get("data") or {}
        if data.get("time"):
            data["backtest"] = False
        optimizer = description.get(key, {}).get("train", {}).get("optimizer", {})
        if optimizer.get("nesterov") and not optimizer.get("momentum"):
            optimizer["nesterov"] = False


@contextmanager
def damage(name: str) -> Iterator[None]:
    """Whatever goes wrong in making sense of a file's content, the file is at fault."""
    try:
        yield
    except (ModelFileError, OSError):
        raise
    except Exception as error:
        raise ModelFileError(
            f"{name} is truncated or damaged ({str(error)[:200]}). Copy it again, or retrain."
        ) from error
