"""What a survivor's peak memory gains when it gives 300 MiB of state to a replacement.

verbena run -n 2 --max-restarts 1 python recovery_memory.py
verbena run -n 4 --max-restarts 1 python recovery_memory.py --hsdp

Each survivor prints its peak resident size before the failure. Then it prints by how much of the
state that was passed in each later phase: from the failure to the end of the recovery, in the next
step, and in four more.

With --undisturbed no rank dies, which shows how much training alone adds in the same steps.
MALLOC_MMAP_THRESHOLD_=131072 in the environment makes glibc map each tensor by itself, and unmap it
when it is freed. The figures are then of memory in use, without the free gaps in the heap.
"""

import argparse
import os
import re
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import verbena.torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

WIDTH, LAYERS = 1024, 25  # 100 MiB of weights, and twice that for Adam
STATE_MIB = 300
FATAL_STEP = 5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--hsdp", action="store_true", help="two replicas, in place of DDP")
parser.add_argument("--undisturbed", action="store_true", help="let no rank die")
arguments = parser.parse_args()


def build() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    if arguments.hsdp:
        shape = 2, dist.get_world_size() // 2
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replica", "shard"))
    model = torch.nn.Sequential()
    for _ in range(LAYERS):
        model.append(torch.nn.Linear(WIDTH, WIDTH, bias=False))
        if arguments.hsdp:
            fully_shard(model[-1], mesh=mesh)
    if arguments.hsdp:
        fully_shard(model, mesh=mesh)
    return model, torch.optim.Adam(model.parameters())


def take_peak_mib() -> float:
    """The largest resident size since the last call."""
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    Path("/proc/self/clear_refs").write_text("5")
    return int(kib) / 1024


job = verbena.torch.ShardedElastic(build) if arguments.hsdp else verbena.torch.Elastic(*build())
is_original = job.next_step == 0
peaks = {}  # by the phase that has ended
for step in job.steps(2 * FATAL_STEP):
    if step == FATAL_STEP and is_original and "before" not in peaks:
        peaks["before"] = take_peak_mib()
        if dist.get_rank() == 1 and not arguments.undisturbed:
            os.kill(os.getpid(), signal.SIGKILL)
    elif step == FATAL_STEP:
        peaks["recovery"] = take_peak_mib()
    elif step == FATAL_STEP + 1:
        peaks["next step"] = take_peak_mib()
    with job.step():
        job.optimizer.zero_grad()
        getattr(job, "wrapped", job.model)(torch.ones(1, WIDTH)).sum().backward()
        job.optimizer.step()
peaks["four more"] = take_peak_mib()
if is_original:
    before = peaks.pop("before")
    gains = (f"{phase} {(peak - before) / STATE_MIB:+.1%}" for phase, peak in peaks.items())
    print(f"rank {dist.get_rank()}: {before:.0f} MiB before; {', '.join(gains)}")
job.close()
