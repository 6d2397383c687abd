"""Making sure that Ctrl-C stops a run.

Python raises KeyboardInterrupt wherever it happens to be. Inside a destructor that is lost, and
inside a library's callback it becomes some other error. So the signal is also remembered.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_received = False


def check() -> None:
    """Raise the interrupt again, if there was one. Long loops call this."""
    if _received and threading.current_thread() is threading.main_thread():
        raise KeyboardInterrupt


@contextmanager
def catch_interrupts(*also: signal.Signals) -> Iterator[None]:
    """After Ctrl-C or one of these signals, the block ends in KeyboardInterrupt.

    A program's own handler of Ctrl-C is left in place.
    """
    global _received
    numbers = [*also]
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        numbers.append(signal.SIGINT)
    if not numbers or threading.current_thread() is not threading.main_thread():
        yield
        return
    hook = sys.unraisablehook

    def unless_interrupt(lost: Any) -> None:
        if not issubclass(lost.exc_type, KeyboardInterrupt):
            hook(lost)

    handlers = {number: signal.signal(number, _stop) for number in numbers}
    sys.unraisablehook = unless_interrupt
    try:
        yield
        check()
    except Exception:
        check()
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        sys.unraisablehook, _received = hook, False


def _stop(number: int, frame: object) -> None:
    global _received
    _received = True
    raise KeyboardInterrupt
