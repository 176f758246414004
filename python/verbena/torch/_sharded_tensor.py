"""ShardedTensor takes every backend but Gloo for one of a GPU, even on a host that has none."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from .._patching import wraps
from .._plugin import own_devices

MODULE = "torch.distributed._shard.sharded_tensor.api"


def _stands_for_gloo(group: Any) -> bool:
    if "cpu" not in own_devices(group):
        return False
    return not torch.cuda.is_available() or c10d.get_backend(group) == "gloo"


def keep_on_cpu(module: ModuleType) -> None:
    @wraps(module.ShardedTensor, "_get_preferred_device")
    def _(preferred: Callable[[Any], torch.device], tensor: Any) -> torch.device:
        return torch.device("cpu") if _stands_for_gloo(tensor._process_group) else preferred(tensor)

    # A rank with no shard takes the tensor's device from this name.
    @wraps(c10d.ProcessGroup, "_get_backend_name")
    def _(name_of: Callable[[Any], str], group: Any) -> str:
        return "gloo" if _stands_for_gloo(group) else name_of(group)
