"""Two ranks on hosts made of network namespaces. Run it under `unshare --net`.

Each host has an interface that looks better than eth0, and leads nowhere. Rank 0 knows the store
only as localhost, as under Kubeflow.
"""

import os
import subprocess
from datetime import timedelta

import torch
import torch.distributed as dist


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


first, (reader, writer) = os.getpid(), os.pipe()
rank = 0 if (child := os.fork()) else 1
if rank == 1:
    os.unshare(os.CLONE_NEWNET)
    ip(f"link add eth0 type veth peer name eth0 netns {first}")
    os.close(writer)
else:
    os.close(writer)
    os.read(reader, 1)
ip(
    "link add ib0 type veth peer name stub0",
    f"address add 198.51.100.{rank + 1}/32 dev ib0",
    f"address add 192.0.2.{rank + 1}/24 dev eth0",
    *(f"link set {link} up" for link in ("lo", "eth0", "ib0", "stub0")),
)

os.environ.update(VERBENA_HOST_ID=str(rank), VERBENA_JOIN_TIMEOUT_MS="30000")
del os.environ["GLOO_SOCKET_IFNAME"]
dist.init_process_group(
    "verbena",
    f"tcp://{'192.0.2.1' if rank else 'localhost'}:29500",
    timedelta(seconds=100),
    world_size=2,
    rank=rank,
)
dist.all_reduce(total := torch.ones(1))
dist.destroy_process_group()
if child:
    print(f"sum {total.item()}, status {os.waitpid(child, 0)[1]}")
