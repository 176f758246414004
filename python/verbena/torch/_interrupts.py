"""Ctrl-C for the waits during which Python cannot run its signal handlers."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from . import _native

_GRACE_SECONDS = 0.25
_watched_process = 0


def _raises_keyboard_interrupt() -> bool:
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


def _watch(pipe: int, abort: Callable[[], None]) -> None:
    previous = None
    while True:
        mark = int.from_bytes(os.read(pipe, 8), sys.byteorder)
        time.sleep(_GRACE_SECONDS)
        # The program's own handler may mean to go on, so that takes a second Ctrl-C.
        if _native.no_wait_ended_since(mark) and (_raises_keyboard_interrupt() or mark == previous):
            abort()
        previous = mark


def start_watching(abort: Callable[[], None]) -> None:
    """Has `abort` called when Ctrl-C finds a stuck UninterruptibleWait (native/interrupts.h)."""
    global _watched_process
    if _watched_process != os.getpid():
        _watched_process = os.getpid()
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        _native.report_interrupts_to(writer)
        threading.Thread(target=_watch, args=(reader, abort), name="verbena", daemon=True).start()


@contextlib.contextmanager
def ending_the_process() -> Iterator[None]:
    """For waits that no abort can end: in here, Ctrl-C ends the process."""
    applies = threading.current_thread() is threading.main_thread() and _raises_keyboard_interrupt()
    if applies:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if applies:
            signal.signal(signal.SIGINT, signal.default_int_handler)
