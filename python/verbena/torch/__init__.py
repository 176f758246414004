"""The backend for torch.distributed.init_process_group("verbena"), and what it adds."""

import os
from typing import TYPE_CHECKING

import torch

from .. import _patching, _plugin

try:
    from . import _native
except ImportError as error:
    raise ImportError(
        f"verbena.torch cannot load its extension: {error}. It needs the system's libibverbs, "
        "libprotobuf-c, libhwloc, libnuma, libjansson and libsodium, and the PyTorch that it was "
        "built against."
    ) from error

from . import _flight_recorder, _fsdp, _hooks, _sharded_tensor
from ._groups import monitored_barrier
from ._memory import dump_memory, empty, is_in_pool, memory_dump
from ._replicated import Elastic, train_elastic
from ._statistics import counters, step, step_stats

__all__ = [
    "Elastic",
    "ShardedElastic",
    "counters",
    "dump_memory",
    "empty",
    "is_in_pool",
    "memory_dump",
    "monitored_barrier",
    "step",
    "step_stats",
    "train_elastic",
]

if _native.BUILT_FOR_TORCH != str(torch.__version__):
    raise ImportError(
        f"verbena.torch was built against PyTorch {_native.BUILT_FOR_TORCH}, and this is "
        f"{torch.__version__}: install it again, with pip's --force-reinstall --no-deps "
        "--no-cache-dir --no-build-isolation"
    )

_plugin.register()
_flight_recorder.install()
_patching.after_import(_fsdp.MODULE, _fsdp.allocate_in_pool)
_patching.after_import(_sharded_tensor.MODULE, _sharded_tensor.keep_on_cpu)
_hooks.report_waits()
_native.receive_lazy_views()

# Otherwise DDP never asks the backend for its buckets' memory.
os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")

if TYPE_CHECKING:
    from ._sharded import ShardedElastic
else:

    def __getattr__(name: str) -> object:
        """PyTorch's modules for sharding take a second to import."""
        if name != "ShardedElastic":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._sharded import ShardedElastic

        return ShardedElastic
