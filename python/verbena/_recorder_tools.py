"""Shows our flight recorder's entries to the tools that read PyTorch's: its dumps, its analyser and
its debug server. Like _plugin.py, this loads with PyTorch, and without the extension."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ._patching import after_import, wraps

# PyTorch's own handler, fr_trace_json, is in C++ and cannot be replaced.
DEBUG_HANDLER = "verbena_fr_trace_json"
_ANALYSERS_NAMES = {"sparse_all_reduce": "all_reduce", "barrier": "all_reduce_barrier"}

# Each takes one of the flight recorder's dumps, with its arguments, and gives it with more entries.
dump_extenders: list[Callable[..., bytes]] = []


def _extend_dump(dump: Callable[..., bytes], *arguments: Any, **keywords: Any) -> bytes:
    dumped = dump(*arguments, **keywords)
    for extend in dump_extenders:
        dumped = extend(dumped, *arguments, **keywords)
    return dumped


def _teach_analyser(types: ModuleType) -> None:
    """torchfrtrace takes only the backends on its list, so our entries pass as NCCL's."""

    @wraps(types.Op, "__init__")
    def _(initialize: Callable[..., None], op: Any, event: Any, *rest: Any, **named: Any) -> None:
        title = event["profiling_name"]
        if title.startswith("verbena:"):
            operation = title.removeprefix("verbena:")
            operation = _ANALYSERS_NAMES.get(operation, operation)
            event = event | {"profiling_name": f"nccl:{operation}"}
        initialize(op, event, *rest, **named)
        op.profiling_name = title


def _teach_debug_server(frontend: ModuleType) -> None:
    """A rank has our handler only if it uses Verbena. Both are asked at once, so that the page
    waits only once for a rank that has stopped."""
    from concurrent.futures import ThreadPoolExecutor

    @wraps(frontend, "fetch_all")
    def _(fetch_all: Callable[..., Any], endpoint: str, *rest: Any, **named: Any) -> Any:
        if endpoint != "fr_trace_json":
            return fetch_all(endpoint, *rest, **named)
        with ThreadPoolExecutor() as pool:
            (addresses, plain), (_, extended) = pool.map(
                lambda name: fetch_all(name, *rest, **named), (endpoint, DEBUG_HANDLER)
            )
        pairs = zip(plain, extended, strict=True)
        return addresses, [ours if ours.status_code == 200 else theirs for theirs, ours in pairs]


def install() -> None:
    from torch._C import _distributed_c10d as native

    wraps(native, "_dump_fr_trace")(_extend_dump)
    wraps(native, "_dump_fr_trace_json")(_extend_dump)
    after_import("torch.distributed.flight_recorder.components.types", _teach_analyser)
    after_import("torch.distributed.debug._frontend", _teach_debug_server)
