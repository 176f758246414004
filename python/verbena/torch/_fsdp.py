"""Has FSDP2 take the buffers of its collectives from the pool."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._patching import wraps
from .._plugin import own_devices

MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def allocate_in_pool(module: ModuleType) -> None:
    """Turns on FSDP2's own switch for each new group of parameters, so a program can turn it off.

    Only on the CPU: FSDP2 frees a buffer for each layer, and freeing one in a GPU's pool waits for
    all streams.
    """

    @wraps(module.FSDPParamGroup, "__init__")
    def _(initialize: Callable[..., None], parameters: Any, *rest: Any, **named: Any) -> None:
        initialize(parameters, *rest, **named)
        group = getattr(parameters.mesh_info, "shard_process_group", None)
        if group is None or parameters.device.type != "cpu" or "cpu" not in own_devices(group):
            return
        if hasattr(parameters, "set_allocate_memory_from_process_group"):
            parameters.set_allocate_memory_from_process_group(True)
        else:  # PyTorch 2.8
            parameters.allocate_memory_from_process_group = True
