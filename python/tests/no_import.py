"""A program that never imports verbena, in a group of one. Prints who ran each allreduce."""

import os
import sys

import torch
import torch.distributed as dist


def show(backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1))
    ours = sys.modules.get("verbena.torch")
    operations = ours.counters()["operations"] if dist.group.WORLD.name() == "verbena" else 0
    print(backend, dist.get_backend(), dist.group.WORLD.name(), operations, ours is not None)
    dist.destroy_process_group()


assert dist.is_backend_available("verbena")
for name in ("gloo", "cpu:gloo", "verbena"):
    show(name)
os.environ["VERBENA_TORCH_DEFAULT"] = " True\r"
for name in ("GLOO", "cpu:gloo", *([] if torch.accelerator.current_accelerator() else [None])):
    show(name)
os.environ["VERBENA_TORCH_DEFAULT"] = "maybe"
try:
    show("gloo")
except ValueError as error:
    print(error)
