"""Signal handling that makes sure that Ctrl-C stops a long operation, such as a conversion.

Python raises KeyboardInterrupt in whatever code is running. A destructor swallows it, and a
library's callback may turn it into some other error. So `catch_interrupts` also records that the
signal arrived, and long loops call `check` to raise it again.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_received = False


def check() -> None:
    """Raise KeyboardInterrupt if an interrupt has arrived and this is the main thread."""
    if _received and threading.current_thread() is threading.main_thread():
        raise KeyboardInterrupt


@contextmanager
def catch_interrupts(*also: signal.Signals) -> Iterator[None]:
    """Make the block end in KeyboardInterrupt after Ctrl-C, or after any signal in `also`.

    If the program has installed its own handler for Ctrl-C, that handler is left in place.
    """
    global _received
    numbers = [*also]
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        numbers.append(signal.SIGINT)
    if not numbers or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_hook = sys.unraisablehook

    def report_unless_interrupt(unraisable: Any) -> None:
        if not issubclass(unraisable.exc_type, KeyboardInterrupt):
            previous_hook(unraisable)

    previous_handlers = {number: signal.signal(number, _handle_signal) for number in numbers}
    sys.unraisablehook = report_unless_interrupt
    try:
        yield
        check()
    except Exception:
        check()
        raise
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        sys.unraisablehook = previous_hook
        _received = False


def _handle_signal(number: int, frame: object) -> None:
    global _received
    _received = True
    raise KeyboardInterrupt
