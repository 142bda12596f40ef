"""The signals that end a run, and a way to put them off until it is saved."""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


def endings() -> list[int]:
    """A preemption's and a lost terminal's, unless they are ignored, as `nohup` has it."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Note those and Ctrl-C, to act on later. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    # JAX's preemption service sets its handler in C++, where `signal` cannot see it.
    address, number_type = ctypes.c_void_p, ctypes.c_int
    get_handler = ctypes.PYFUNCTYPE(address, number_type)(("PyOS_getsig", ctypes.pythonapi))
    set_handler = ctypes.PYFUNCTYPE(address, number_type, address)(
        ("PyOS_setsig", ctypes.pythonapi)
    )
    is_main = threading.current_thread() is threading.main_thread()
    with ExitStack() as undo:
        for number in [signal.SIGINT, *endings()] if is_main else []:
            undo.callback(set_handler, number, get_handler(number))
            undo.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield received
