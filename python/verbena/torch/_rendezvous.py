"""Finds a prefix in PyTorch's store that no earlier start-up has used.

The store may outlive a process group, and under torchrun the workers too, so any fixed key may be
stale. Counters never are: rank 0 draws a round, and tells it to each rank that draws a ticket.
"""

import ipaddress
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore


def _polls(timeout: timedelta, check: Callable[[], None]) -> Iterator[None]:
    deadline, pause = time.monotonic() + timeout.total_seconds(), 0.001
    while True:
        check()
        yield
        if time.monotonic() >= deadline:
            return
        time.sleep(pause)
        pause = min(pause * 1.3, 0.25)


def _post(store: Store, key: str, value: str) -> None:
    """With a counter beside it, since a store that is written in Python may have no check()."""
    store.set(key, value)
    store.add(f"{key}/posted", 1)


def _is_posted(store: Store, key: str) -> bool:
    return store.add(f"{key}/posted", 0) > 0


def _arrive(fresh: Store, rank: int) -> None:
    _post(fresh, f"here/{rank}", _host_of(fresh))
    fresh.add("arrivals", 1)


def _absent(fresh: Store, size: int) -> list[int]:
    return [rank for rank in range(size) if not _is_posted(fresh, f"here/{rank}")]


def _absence(fresh: Store, size: int, timeout: timedelta) -> Exception:
    absent = ", ".join(map(str, _absent(fresh, size)))
    return dist.DistStoreError(
        f"verbena: start-up timed out after {timeout}; absent ranks: {absent}"
    )


def _host_of(store: Store) -> str:
    """Empty unless it is a TCPStore, and "localhost" for any way to say "this host"."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    host = store.host if isinstance(store, TCPStore) else ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower()
    return "localhost" if address.is_loopback or address.is_unspecified else host


def _name_for_all(hosts: list[str]) -> str:
    """The store's host often calls itself localhost, while other hosts must still reach it."""
    return next((host for host in hosts if host != "localhost"), "localhost")


def _lead(store: Store, size: int, timeout: timedelta, check: Callable[[], None]) -> Store:
    name = f"round/{store.add('rounds', 1)}"
    fresh = PrefixStore(name, store)
    _arrive(fresh, 0)
    answered = store.add("answered", 0)
    for _ in _polls(timeout, check):
        for ticket in range(answered + 1, store.add("tickets", 0) + 1):
            _post(store, f"answer/{ticket}", name)
            answered = store.add("answered", 1)
        if fresh.add("arrivals", 0) >= size and not _absent(fresh, size):
            hosts = [fresh.get(f"here/{rank}").decode() for rank in range(size)]
            _post(fresh, "complete", _name_for_all(hosts))
            return fresh
    raise _absence(fresh, size, timeout)


def _follow(
    store: Store, rank: int, size: int, timeout: timedelta, check: Callable[[], None]
) -> Store:
    answer = f"answer/{store.add('tickets', 1)}"
    fresh = None
    for _ in _polls(timeout, check):
        if fresh is None and _is_posted(store, answer):
            fresh = PrefixStore(store.get(answer).decode(), store)
            _arrive(fresh, rank)
        if fresh is not None and _is_posted(fresh, "complete"):
            return fresh
    if fresh is None:
        raise dist.DistStoreError(f"verbena: start-up timed out after {timeout}; rank 0 is absent")
    raise _absence(fresh, size, timeout)


def meet(
    store: Store, rank: int, size: int, timeout: timedelta, check: Callable[[], None] = lambda: None
) -> tuple[Store, dict[str, str]]:
    """Returns once all ranks have come. Unlike the library's own wait, Ctrl-C can end this one,
    as can `check` by raising.

    Gives the store under a fresh prefix, and settings for the library, which finds its address
    from the store's host.
    """
    store = PrefixStore("verbena", store)
    fresh = (
        _lead(store, size, timeout, check)
        if rank == 0
        else _follow(store, rank, size, timeout, check)
    )
    host = _host_of(store)
    if host == "localhost":
        host = fresh.get("complete").decode()
    return fresh, {"VERBENA_STORE_ADDR": host} if host else {}
