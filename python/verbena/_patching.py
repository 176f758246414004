"""Ways to wrap PyTorch's functions, also in modules that it has yet to import."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _ImportWatcher:
    """A finder for sys.meta_path, which runs an action once its module has been imported."""

    def __init__(self) -> None:
        self.actions: dict[str, Callable[[ModuleType], None]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self.actions else None
        if spec and spec.loader:

            @wraps(spec.loader, "exec_module")
            def _(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
                execute(module)
                self.actions[name](module)

        return spec


_watcher = _ImportWatcher()


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """For parts of PyTorch that take long to import, and that most programs never use."""
    if module := sys.modules.get(name):
        action(module)
        return
    _watcher.actions[name] = action
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def wraps(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces that attribute with the decorated function, which gets the original first.

    A later PyTorch may have dropped it, and must still import.
    """

    def replace(wrapper: Callable[..., Any]) -> None:
        if (original := getattr(owner, name, None)) is None:
            return

        @functools.wraps(original)
        def replacement(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        setattr(owner, name, replacement)

    return replace
