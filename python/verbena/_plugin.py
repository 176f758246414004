"""What `import torch` runs through an entry point, in every program of the environment.

It makes the name "verbena" known, and wraps the functions of PyTorch that know only its own
backends. For groups of other backends they do what they did. The extension, and verbena.torch, load
only with the first Verbena group.

PyTorch is imported only inside functions, since its import is what loads this module.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple

NAME = "verbena"
DEVICES = ["cpu", "cuda"]
_SWITCH = {"": False, "0": False, "false": False, "off": False, "no": False}
_SWITCH |= {"1": True, "true": True, "on": True, "yes": True}
_ANALYSERS_NAMES = {"sparse_all_reduce": "all_reduce", "barrier": "all_reduce_barrier"}

# Each takes one of the flight recorder's dumps, with its arguments, and gives it with more entries.
dump_extenders: list[Callable[..., bytes]] = []

# An elastic job has destroyed the default process group, and no group has been made since.
was_destroyed_by_job = False

# The backend of each process group that is being made, by its name, once it has one.
_backends_of_new_groups: dict[str, list[object]] = {}


class WholeGroup(NamedTuple):
    """In place of a backend's options: asks for a whole process group, which has no other."""

    devices: list[str]
    device_id: Any
    description: str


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


def own_devices(group: Any) -> list[str]:
    """The types of device for which that process group, or with None the default one, is ours."""
    from torch.distributed import distributed_c10d as c10d

    group = group or c10d.GroupMember.WORLD
    config = c10d._world.pg_backend_config.get(group, "")
    return [device for device in DEVICES if f"{device}:{NAME}" in config.split(",")]


def _replaces_gloo() -> bool:
    value = os.environ.get("VERBENA_TORCH_DEFAULT", "")
    if (choice := _SWITCH.get(value.strip().lower())) is None:
        raise ValueError(f'verbena: VERBENA_TORCH_DEFAULT is "{value}", but must be 0 or 1')
    return choice


def _create(group: Any, options: object) -> object:
    """Beside another backend, PyTorch asks once for each type of device, and keeps one answer."""
    from .torch import _process_group

    made = _backends_of_new_groups.get(group.group_id, [])
    if not made:
        made.append(_process_group.create(group, options))
    return made[0]


def _make_group(
    make: Callable[..., Any],
    group_size: int,
    group_rank: int | None,
    global_ranks_in_group: list[int],
    backend: Any,
    store: object,
    group_name: str,
    backend_options: object = None,
    *rest: Any,
    **named: Any,
) -> Any:
    """Wraps the function through which PyTorch makes every process group."""
    from torch.distributed import distributed_c10d as c10d

    global was_destroyed_by_job
    was_destroyed_by_job = False
    asked, replaces_gloo = backend, _replaces_gloo()
    by_device: dict[str, str] = {}
    if replaces_gloo or NAME in asked:
        for device, name in c10d.BackendConfig(asked).get_device_backend_map().items():
            replaced = replaces_gloo and name == "gloo" and device in DEVICES
            by_device[device] = NAME if replaced else name
    if is_ours := NAME in by_device.values():
        backend = ",".join(f"{device}:{name}" for device, name in by_device.items())
    if set(by_device.values()) == {NAME}:
        description = named.get("group_desc") or "undefined"
        backend_options = WholeGroup([*by_device], named.get("device_id"), description)

    place = (group_size, group_rank, global_ranks_in_group)
    _backends_of_new_groups[group_name] = []
    try:
        made = group, _ = make(*place, backend, store, group_name, backend_options, *rest, **named)
    finally:
        _backends_of_new_groups.pop(group_name, None)
    if group in c10d._world.pg_map:
        # Programs that find "gloo" in get_backend() take it to mean the CPU, so that name stays.
        if is_ours:
            c10d._world.pg_map[group] = (asked, c10d._world.pg_map[group][1])
        # Before 2.14, "cpu:gloo" gets no default backend once any other has been registered.
        if ":gloo" in backend and group.name() == "undefined":
            group._set_default_backend(c10d.ProcessGroup.BackendType.GLOO)
    return made


def _destroy_group(destroy: Callable[..., None], group: Any = None) -> None:
    """A program may keep its last line, whether or not its job has left or closed before."""
    if not was_destroyed_by_job:
        destroy(group)


def _monitored_barrier(
    original: Callable[..., None],
    group: Any = None,
    timeout: Any = None,
    wait_all_ranks: bool = False,
) -> None:
    if "cpu" not in own_devices(group):
        return original(group, timeout, wait_all_ranks)
    from .torch import monitored_barrier

    limit = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
    return monitored_barrier(group, limit, wait_all_ranks)


def _set_timeout(original: Callable[..., None], timeout: timedelta, group: Any = None) -> None:
    import torch

    devices = own_devices(group)
    if devices:
        group = group or torch.distributed.group.WORLD
        backend = group._get_backend(torch.device(devices[0]))
        getattr(backend, "wrapped_pg", backend)._set_default_timeout(timeout)
    if not devices or len(devices) < len(group._device_types):
        original(timeout, group)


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
        if title.startswith(f"{NAME}:"):
            operation = title.removeprefix(f"{NAME}:")
            operation = _ANALYSERS_NAMES.get(operation, operation)
            event = event | {"profiling_name": f"nccl:{operation}"}
        initialize(op, event, *rest, **named)
        op.profiling_name = title


def register() -> None:
    import torch
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    from torch._C import _distributed_c10d as native
    from torch.distributed import distributed_c10d as c10d

    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=DEVICES)
    if torch.__version__ < "2.8.0a0":  # it must still import, and is refused at the first use
        return
    wraps(c10d, "_new_process_group_helper")(_make_group)
    wraps(c10d, "destroy_process_group")(_destroy_group)
    dist.destroy_process_group = c10d.destroy_process_group
    wraps(c10d, "_set_pg_timeout")(_set_timeout)
    wraps(c10d, "monitored_barrier")(_monitored_barrier)
    dist.monitored_barrier = c10d.monitored_barrier
    wraps(native, "_dump_fr_trace")(_extend_dump)
    wraps(native, "_dump_fr_trace_json")(_extend_dump)
    after_import("torch.distributed.flight_recorder.components.types", _teach_analyser)
