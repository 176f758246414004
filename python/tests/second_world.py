"""A second world beside the default group, made as trainers make one for their inference server."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

dist.init_process_group("verbena", store=dist.HashStore(), rank=0, world_size=1)
second, _ = c10d._new_process_group_helper(
    1, 0, [], "verbena", dist.HashStore(), group_name="second", timeout=timedelta(minutes=1)
)
c10d._world.pg_group_ranks[second] = {0: 0}
for group in (second, None, dist.new_group()):
    dist.all_reduce(torch.ones(1), group=group)
dist.destroy_process_group(second)
dist.barrier()
print("both work")
