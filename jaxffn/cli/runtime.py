"""What only the command line may do: change JAX's global settings, and show progress."""

import os
import sys
import threading
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import jax

from jaxffn.errors import BAD_INPUT, SpecError

_BY_HAND = "Give --coordinator, --processes, and a --process-index below that number."
_LOST = "this host or another has failed. Start them all again with --resume."


def prepare_jax(dtype: str) -> None:
    if dtype == "float64":
        jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with suppress(OSError, RuntimeError):  # with no home to write in, there is no cache
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxffn"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # Whoever can write to the cache can run code as this user.
        status = folder.stat()
        if os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022):
            jax.config.update("jax_compilation_cache_dir", str(folder))


@contextmanager
def joined(arguments: Namespace) -> Iterator[None]:
    """Run as one of several hosts, if the arguments say so."""
    address, count, index = arguments.coordinator, arguments.processes, arguments.process_index
    if not arguments.distributed and (address, count, index) == (None, None, None):
        yield
        return
    # That service would swallow SIGTERM, on which a checkpoint saves the run and stops.
    jax.config.update("jax_enable_preemption_service", False)
    if (address, count, index) == (None, None, None):
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise SpecError(f"--distributed found no cluster ({error}). {_BY_HAND}") from None
    elif address is None or count is None or index not in range(count):
        raise SpecError(_BY_HAND)
    else:
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", address),
            heartbeat_timeout_seconds=30,
        )
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:
        status = stop.code if isinstance(stop, SystemExit) else 130
        timer = threading.Timer(5, _leave, (status, "Stopped without the other hosts."))
        timer.daemon = True
        timer.start()
        raise
    except BAD_INPUT as error:
        _leave(2, f"error: {error}")
    except Exception:
        _leave(1, f"{traceback.format_exc(-1)}error: {_LOST}")


def _leave(status: int, message: str) -> None:
    """An ordinary exit would wait for the other hosts, which are waiting for this one."""
    print(message, file=sys.stderr, flush=True)
    os._exit(status)


def _described(record: Mapping[str, float]) -> str:
    def figure(value: float) -> str:
        return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"

    names = [name for name in record if name != "step"]
    return "  ".join(f"{name.replace('_', ' ')} {figure(record[name])}" for name in names)


@contextmanager
def progress() -> Iterator[Callable[..., None]]:
    """A function to call with the share that is done and, if there is one, the latest record.

    It draws a bar on a terminal, and writes plain lines to a log.
    """
    if not sys.stderr.isatty():
        yield _lines()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = BarColumn(20), TaskProgressColumn(), TimeRemainingColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("preparing", total=1)
        yield lambda share, record={}: bar.update(
            task, completed=share, description=_described(record)
        )


def _lines() -> Callable[..., None]:
    """A line for each tenth of the work, and at least one every half minute."""
    tenths, printed = 0, time.monotonic()

    def show(share: float, record: Mapping[str, float] | None = None) -> None:
        nonlocal tenths, printed
        if int(share * 10) > tenths or time.monotonic() - printed > 30:
            tenths, printed = int(share * 10), time.monotonic()
            print(f"{share:4.0%}  {_described(record or {})}".rstrip(), file=sys.stderr)

    return show
