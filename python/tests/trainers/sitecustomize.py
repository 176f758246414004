"""Prints a rank's counters as its process group ends, so that the scripts need not."""

import atexit
import sys

import torch.distributed as dist

destroy = dist.destroy_process_group


@atexit.register
def show_counters():
    if dist.is_initialized() and (ours := sys.modules.get("verbena.torch")):
        counters = ours.counters()
        sys.stdout.write(f"\ncounters: {counters['operations']} {counters['shm_bytes']}\n")


def show_and_destroy(group=None):
    if group is None:
        show_counters()
    destroy(group)


dist.destroy_process_group = show_and_destroy
