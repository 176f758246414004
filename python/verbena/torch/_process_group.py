"""What PyTorch gets when it asks for the backend of a new process group."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import (
    Backend,
    DebugLevel,
    ProcessGroup,
    _DistributedBackendOptions,
    get_debug_level,
)

from .._plugin import WholeGroup
from . import _native
from ._groups import create_backend


def create(group: _DistributedBackendOptions, options: object) -> Backend | ProcessGroup:
    """A group with no other backend is of our own class (native/process_group.h).

    PyTorch takes that as it is, so this does what it would do for a group of its own.
    """
    if not isinstance(options, WholeGroup):
        return create_backend(group, "undefined")
    rank, size = group.group_rank, group.group_size
    backend: Backend = create_backend(group, options.description)
    whole = _native.make_process_group(group.store, rank, size)
    if backend.supports_splitting:  # which PyTorch expects of a group with a device
        whole.bound_device_id = options.device_id
    if get_debug_level() == DebugLevel.DETAIL and dist.is_gloo_available():
        backend = dist.distributed_c10d._create_process_group_wrapper(
            backend, group.group_id, group.store, rank, size, group.timeout
        )
    for device in options.devices:
        whole._register_backend(torch.device(device), ProcessGroup.BackendType.CUSTOM, backend)
    whole._set_default_backend(ProcessGroup.BackendType.CUSTOM)
    return whole
