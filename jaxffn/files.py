"""Local paths and URLs behind one small interface."""

import errno
import glob
import io
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeAlias, TypeVar

from jaxffn.errors import MissingExtraError, SpecError, require

T = TypeVar("T")
Location: TypeAlias = str | os.PathLike[str]

SCHEMES = ("gs", "s3", "az", "file", "memory")
# A password may hold any character, and a path may hold a colon and an @.
_CREDENTIALS = r"[^/?#:]*:(?:[^?#]*|[^@]*)@|[^/?#]*@"
_QUERY = r"(?:\?[^/=]*=.*)?"  # any other ? or # is part of a name
_URL = re.compile(rf"(?P<scheme>[A-Za-z][\w+.:-]+)://(?:{_CREDENTIALS})?(?P<path>.*?){_QUERY}$")


def is_url(location: Location) -> bool:
    return bool(_URL.match(os.fspath(location)))


def public(location: Location) -> str:
    """The location without a URL's credentials and query: safe for a message or a saved file."""
    url = _URL.match(os.fspath(location))
    return f"{url['scheme']}://{url['path']}" if url else os.fspath(location)


def local(location: Location) -> str:
    """The public location, but a file:// URL as its path."""
    return public(location).removeprefix("file://")


def anchored(source: Location) -> Location:
    """A local file by its absolute path; a URL or a built-in data set's name as it is."""
    return os.path.abspath(source) if os.path.exists(source) else source


def _remote(location: Location) -> tuple[Any, str]:
    """A URL's fsspec file system and path. Credentials come from the environment alone."""
    url = public(location)
    if url.partition("://")[0] not in SCHEMES or "::" in url:
        raise SpecError(f"{url}: a URL must start with one of {', '.join(SCHEMES)}.")
    fsspec = require("fsspec", "remote")
    try:
        return _asked(fsspec.url_to_fs, url)
    except ImportError as error:
        raise MissingExtraError(f"{url}: {error}") from error


def _asked(call: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """A store's answer. Each client has errors of its own, which become an OSError here."""
    try:
        return call(*arguments, **options)
    except ImportError:
        raise
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "no such file or bucket") from error
    except Exception as error:
        said = re.sub(r"\?\S*=\S*", "", " ".join(str(error).split()))  # a query may hold a token
        cause = f"{type(error).__name__}: {said[:400]}".rstrip(":. ")
        raise OSError(errno.EIO, cause) from error


class _RemoteFile(io.RawIOBase):
    """A store may fail at any read."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return _asked(self._file.seek, offset, whence)

    def readinto(self, buffer: Any) -> int:
        return _asked(self._file.readinto, buffer)

    def readall(self) -> bytes:
        return _asked(self._file.read)


def exists(location: Location) -> bool:
    if not is_url(location):
        return os.path.exists(location)
    system, path = _remote(location)
    try:
        _asked(system.info, path)  # `exists` would take any failure for a no
    except FileNotFoundError:
        return False
    except OSError as error:
        raise OSError(f"Cannot reach {public(location)}: {error.strerror}.") from error
    return True


def sizes(location: Location) -> dict[str, int]:
    """The size in bytes of a file, or of each file below a folder, in order of name."""
    if is_url(location):
        system, path = _remote(location)
        found = _asked(system.find, path, detail=True)
        return {system.unstrip_protocol(name): found[name]["size"] for name in sorted(found)}
    below = _walk(os.fspath(location)) if os.path.isdir(location) else [os.fspath(location)]
    return {name: os.path.getsize(name) for name in sorted(below)}


def _walk(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Follows links, but not in a circle. A folder that cannot be read is an OSError."""
    above |= {os.path.realpath(folder)}
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if not os.path.isdir(path):
            yield path
        elif os.path.realpath(path) not in above and not name.startswith("."):
            yield from _walk(path, above)


def is_pipe(location: Location) -> bool:
    """Whether it is a pipe or a device, which can be neither read twice nor replaced."""
    standard = os.fspath(location).startswith(("/dev/std", "/dev/fd/"))
    return standard or (
        os.path.exists(location) and not (os.path.isfile(location) or os.path.isdir(location))
    )


def remove(location: Location) -> None:
    location = local(location)
    with suppress(FileNotFoundError):
        if is_url(location):
            system, path = _remote(location)
            _asked(system.rm_file, path)
        else:
            os.remove(location)


def reading(location: Location) -> IO[bytes]:
    if not is_url(location):
        return open(location, "rb")
    system, path = _remote(location)
    return io.BufferedReader(_RemoteFile(_asked(system.open, path, "rb")))


@contextmanager
def writing(location: Location) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all; an existing one survives a failure."""
    with named(location), _atomic(location) as file:
        yield file


@contextmanager
def named(location: Location) -> Iterator[None]:
    """Have a failure to write name the file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise type(error)(f"Cannot write {local(location)}: {error.strerror or error}.") from error


@contextmanager
def _atomic(location: Location) -> Iterator[IO[bytes]]:
    location = local(location)  # fsspec would copy a local file into place, which a kill can cut
    if is_url(location):
        system, path = _remote(location)
        with tempfile.TemporaryDirectory() as folder:  # stores agree only on a whole upload
            with open(os.path.join(folder, "upload"), "wb") as file:
                yield file
            _asked(system.put_file, file.name, path)
    elif is_pipe(location):
        with open(location, "wb") as file:
            yield file
    else:
        path = os.path.realpath(location)
        partial = f"{path}.{secrets.token_hex(4)}.partial"
        try:
            with open(partial, "xb") as file:
                if os.path.exists(path):
                    os.chmod(partial, os.stat(path).st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            remove(partial)


def remove_partial(location: Location) -> None:
    """Clear away what killed processes left of their attempts to write this file."""
    for litter in glob.glob(glob.escape(os.path.realpath(local(location))) + ".????????*.partial"):
        remove(litter)


def check_writable(location: Location) -> None:
    """Raise now the OSError that writing would raise later."""
    name = local(location)
    if os.path.isdir(name):
        raise IsADirectoryError(f"Cannot write {name}: it is a folder. Name a file.")
    if is_pipe(name):
        return
    probe = f"{name}.{secrets.token_hex(4)}.partial"
    with named(name):
        with _atomic(probe):
            pass
        remove(probe)
