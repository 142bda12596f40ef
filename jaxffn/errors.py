"""How the library reports bad input, and choices that it made for the user."""

import importlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

log = logging.getLogger("jaxffn")
"""Takes notices: INFO for a choice that was made, WARNING for data that was set aside."""


class SpecError(ValueError):
    """A spec is wrong, or does not fit the params or the machine that it is used with."""


class DataError(ValueError):
    """Rows cannot be read, or do not fit the model."""


class ModelFileError(ValueError):
    """A model or checkpoint cannot be read or written."""


class DivergenceError(SpecError):
    """Training blew up."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


BAD_INPUT = (SpecError, DataError, ModelFileError, MissingExtraError, OSError)
"""What the command line reports with a message and no traceback."""


@contextmanager
def each_notice_once() -> Iterator[None]:
    """For work that goes over the same columns again and again."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def without_notices() -> Iterator[None]:
    """For work on parts of the rows, whose counts would only confuse."""

    def never(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(never)
    try:
        yield
    finally:
        log.removeFilter(never)


def host_memory() -> int:
    """The machine's memory in bytes, beyond which a job is refused."""
    if not hasattr(os, "sysconf"):  # Windows
        return 2**40
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'This needs {module}. In the jaxffn folder, run: pip install ".[{extra}]"'
        ) from error
