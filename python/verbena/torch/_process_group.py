"""What PyTorch gets when it asks for the backend of a new process group."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import (
    Backend,
    DebugLevel,
    ProcessGroup,
    Store,
    _DistributedBackendOptions,
    get_debug_level,
)

from .._plugin import DEVICES, WholeGroup
from . import _native
from ._groups import create_backend, create_separate_backend


def _register(whole: ProcessGroup, backend: Backend, devices: list[str]) -> ProcessGroup:
    for device in devices:
        whole._register_backend(torch.device(device), ProcessGroup.BackendType.CUSTOM, backend)
    whole._set_default_backend(ProcessGroup.BackendType.CUSTOM)
    return whole


def create(group: _DistributedBackendOptions, options: object) -> Backend | ProcessGroup:
    """A group with no other backend is of our own class (native/process_group.h).

    PyTorch takes that as it is, so this does what it would do for a group of its own.
    """
    if not isinstance(options, WholeGroup):
        return create_backend(group, "undefined")
    rank, size = group.group_rank, group.group_size
    backend: Backend = create_backend(group, options.description)
    store: Any = group.store  # which has a prefix for the first device
    whole = _native.make_process_group(store.underlying_store, rank, size)
    if backend.supports_splitting:  # which PyTorch expects of a group with a device
        whole.bound_device_id = options.device_id
    if get_debug_level() == DebugLevel.DETAIL and dist.is_gloo_available():
        backend = dist.distributed_c10d._create_process_group_wrapper(
            backend, group.group_id, group.store, rank, size, group.timeout
        )
    return _register(whole, backend, options.devices)


def create_separate(
    store: Store, rank: int, size: int, timeout: timedelta, device: torch.device
) -> ProcessGroup:
    """For torch.distributed._dist2, whose groups are independent of each other."""
    if device.type not in DEVICES:
        raise ValueError(f"verbena: the device must be the CPU or a CUDA GPU, and is {device}")
    backend = create_separate_backend(store, rank, size, timeout, "")
    return _register(_native.make_process_group(store, rank, size), backend, DEVICES)
