"""What `import torch` runs through an entry point, in every program of the environment.

It makes the name "verbena" known, and wraps the functions of PyTorch that know only its own
backends. For groups of other backends they do what they did. The extension, and verbena.torch, load
only with the first Verbena group.

PyTorch is imported only inside functions, since its import is what loads this module.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any, NamedTuple

from . import _recorder_tools
from ._patching import after_import, wraps

NAME = "verbena"
DEVICES = ["cpu", "cuda"]
_SWITCH = {"": False, "0": False, "false": False, "off": False, "no": False}
_SWITCH |= {"1": True, "true": True, "on": True, "yes": True}

# An elastic job has destroyed the default process group, and no group has been made since.
was_destroyed_by_job = False

# The backend of each process group that is being made, by its name, once it has one.
_backends_of_new_groups: dict[str, list[object]] = {}


class WholeGroup(NamedTuple):
    """In place of a backend's options: asks for a whole process group, which has no other."""

    devices: list[str]
    device_id: Any
    description: str


def own_devices(group: Any) -> list[str]:
    """The types of device for which that process group, or with None the default one, is ours."""
    from torch.distributed import distributed_c10d as c10d

    group = group or c10d.GroupMember.WORLD
    config = c10d._world.pg_backend_config.get(group, "")
    return [device for device in DEVICES if f"{device}:{NAME}" in config.split(",")]


def is_switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if (choice := _SWITCH.get(value.strip().lower())) is None:
        raise ValueError(f'verbena: {variable} is "{value}", but must be 0 or 1')
    return choice


def _replaces_gloo() -> bool:
    return is_switched_on("VERBENA_TORCH_DEFAULT")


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


def _add_factory(dist2: ModuleType) -> None:
    """PyTorch's experimental interface has a table of backends of its own."""

    def create(*arguments: Any, **keywords: Any) -> Any:
        from .torch import _process_group

        return _process_group.create_separate(*arguments, **keywords)

    def create_for_gloo(*arguments: Any, **keywords: Any) -> Any:
        return (create if _replaces_gloo() else of_gloo)(*arguments, **keywords)

    of_gloo = dist2._BACKENDS["gloo"]
    dist2._BACKENDS.update({NAME: create, "gloo": create_for_gloo})


def register() -> None:
    import torch
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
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
    after_import("torch.distributed._dist2", _add_factory)
    _recorder_tools.install()
