"""Finds a prefix in PyTorch's store that no earlier start-up has used.

The store may outlive a process group, and under torchrun the workers too, so any fixed key may be
stale. Counters never are: rank 0 draws a round, and tells it to each rank that draws a ticket.
"""

import time
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store


def _polls(timeout: timedelta) -> Iterator[None]:
    deadline, pause = time.monotonic() + timeout.total_seconds(), 0.001
    while True:
        yield
        if time.monotonic() >= deadline:
            return
        time.sleep(pause)
        pause = min(pause * 1.3, 0.25)


def _absence(store: Store, size: int, timeout: timedelta) -> Exception:
    absent = ", ".join(str(rank) for rank in range(size) if not store.check([f"here/{rank}"]))
    return dist.DistStoreError(
        f"verbena: start-up timed out after {timeout}; absent ranks: {absent}"
    )


def _lead(store: Store, size: int, timeout: timedelta) -> Store:
    name = f"round/{store.add('rounds', 1)}"
    fresh = PrefixStore(name, store)
    fresh.set("here/0", "")
    answered = store.add("answered", 0)
    for _ in _polls(timeout):
        for ticket in range(answered + 1, store.add("tickets", 0) + 1):
            store.set(f"answer/{ticket}", name)
            answered = store.add("answered", 1)
        if fresh.check([f"here/{rank}" for rank in range(size)]):
            fresh.set("complete", "")
            return fresh
    raise _absence(fresh, size, timeout)


def _follow(store: Store, rank: int, size: int, timeout: timedelta) -> Store:
    answer = f"answer/{store.add('tickets', 1)}"
    fresh = None
    for _ in _polls(timeout):
        if fresh is None and store.check([answer]):
            fresh = PrefixStore(store.get(answer).decode(), store)
            fresh.set(f"here/{rank}", "")
        if fresh is not None and fresh.check(["complete"]):
            return fresh
    if fresh is None:
        raise dist.DistStoreError(f"verbena: start-up timed out after {timeout}; rank 0 is absent")
    raise _absence(fresh, size, timeout)


def meet(store: Store, rank: int, size: int, timeout: timedelta) -> Store:
    """Returns once all ranks have come. Unlike the library's own wait, Ctrl-C can end this one."""
    store = PrefixStore("verbena", store)
    return _lead(store, size, timeout) if rank == 0 else _follow(store, rank, size, timeout)
