"""Where a command writes: only an explicit `--out` replaces a file, and never an input."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from jaxffn import files
from jaxffn.errors import SpecError
from jaxffn.spec.document import plain
from jaxffn.spec.loader import file_fields
from jaxffn.spec.schema import Spec


def checkpoint_of(out: str) -> str:
    return files.public(out) + ".checkpoint"


@contextmanager
def chosen(out: str | None, stem: str, suffix: str, resume: bool = False) -> Iterator[str]:
    """`out`, or a free name in the current folder, which a lock keeps from any other command."""
    if out:
        yield out
        return
    stem = re.sub(r"[^\w.-]+", "-", stem).strip(".-")[:100] or "network"
    numbered = (f"{stem}-{number}{suffix}" for number in itertools.count(2))
    for name in itertools.chain([stem + suffix], numbered):
        if os.path.exists(checkpoint_of(name)):
            if resume:
                break
        elif not os.path.lexists(name):
            with suppress(FileExistsError), files.named(name), open(f"{name}.lock", "x"):
                break
    try:
        yield name
    finally:
        files.remove(f"{name}.lock")


def check(path: str, inputs: Iterable[str | None]) -> None:
    """Refuse now what is not safe or not possible to write."""
    for given in inputs:
        if given and _holds(given, path):
            raise SpecError(f"{files.public(path)} is an input of this command. Write elsewhere.")
    files.check_writable(path)


def data_files(spec: Spec) -> list[str]:
    return [section[key] for section, key in file_fields(plain(spec))]


def _holds(given: str, path: str) -> bool:
    """Whether `path` is the given file, or an existing file in the given folder."""
    given, path = files.local(given), files.local(path)
    if files.is_url(given) or not (os.path.exists(given) and os.path.exists(path)):
        return given == path or (path.startswith(given.rstrip("/") + "/") and files.exists(path))
    below = os.path.realpath(path).startswith(os.path.realpath(given) + os.sep)
    return below or os.path.samefile(given, path)
