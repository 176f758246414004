"""Tells native/completions.h when a hook waits for a future, and so may need a later one's turn."""

from collections.abc import Callable
from typing import Any

import torch

from .._patching import wraps
from . import _native


def report_waits() -> None:
    @wraps(torch._C.Future, "wait")
    def _(wait: Callable[[Any], Any], future: Any) -> Any:
        if _native.in_hook():
            _native.suspend_hook()
            # On the completing thread, so the hook never counts as stuck while it wakes up.
            future.add_done_callback(lambda _: _native.resume_hook())
        return wait(future)
