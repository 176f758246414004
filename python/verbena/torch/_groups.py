"""Which job of the library stands behind each process group."""

import atexit
import os
import reprlib
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, _DistributedBackendOptions

from .._plugin import is_switched_on
from . import _interrupts, _native, _rendezvous


@dataclass
class _Share:
    job: _native.Job
    ranks: dict[int, int]  # from PyTorch's global ranks to the job's; empty in a separate job
    subgroups: Counter[tuple[int, ...]] = field(default_factory=Counter)


# The default group and its subgroups have one, unless it has another backend and no Verbena group
# holds all others. A group with no global ranks, such as a merged one, has a separate job.
_shares: list[_Share] = []


def _open_shares() -> list[_Share]:
    return [share for share in _shares if not share.job.is_closed()]


def _unfinished_shares() -> list[_Share]:
    """Also those that are still closing in the background."""
    return [
        share
        for share in _shares
        if not (
            share.job.is_finalized() if share.job.closes_in_background else share.job.is_closed()
        )
    ]


def _shares_of_world() -> list[_Share]:
    return [share for share in _open_shares() if share.ranks]


def current_job() -> _native.Job:
    for share in _shares_of_world() or _open_shares():
        return share.job
    raise RuntimeError('verbena: there is no process group: call init_process_group("verbena")')


def adopt(job: _native.Job, ranks: list[int]) -> _Share:
    """Makes later process groups of those ranks use the job, in its present generation."""
    share = _Share(job, {rank: index for index, rank in enumerate(ranks)})
    _shares[:] = [other for other in _unfinished_shares() if other.job is not job] + [share]
    _interrupts.start_watching(lambda: _abort_all("interrupted by Ctrl-C"))
    return share


def _abort_all(reason: str) -> None:
    for share in _open_shares():
        share.job.abort(reason)


def _share_for_world() -> _Share | None:
    for share in _shares_of_world():
        if share.job.kept:
            return share
        share.job.close()  # its process groups were aborted, and never destroyed
    return None


def _share_holding(ranks: list[int]) -> _Share | None:
    return next((share for share in _open_shares() if share.ranks.keys() >= set(ranks)), None)


def _join_anew(
    store: Store, uuid: int, rank: int, size: int, timeout: timedelta, check: Callable[[], None]
) -> _native.Job:
    """The old job ends only once the new members have come, and so have finished with it."""
    try:
        store, settings = _rendezvous.meet(
            PrefixStore(str(uuid), store), rank, size, timeout, check
        )
    finally:
        for share in _shares_of_world():
            share.job.abort("its process group was reconfigured")
            share.job.close()
    return adopt(_native.Job.from_store(store, rank, size, settings, ""), list(range(size))).job


def _require_positive(timeout: timedelta) -> None:
    if timeout <= timedelta(0):
        raise ValueError(f"verbena: the timeout must be positive, and is {timeout}")


def _start_partial_job(
    store: Store, rank: int, size: int, settings: dict[str, str], ranks: Sequence[int]
) -> _native.Job:
    """For a group other than the world, to which the launcher's limits and ranks do not apply."""
    members = f"of the global ranks {reprlib.repr(ranks)}" if ranks else f"of {size} ranks"
    note = f". Ranks are counted within the process group {members}"
    unbounded = {
        "VERBENA_MIN_REPLICAS": "0",
        "VERBENA_MAX_REPLICAS": "0",
        "VERBENA_MAX_RESTARTS": "-1",
    }
    return _native.Job.from_store(store, rank, size, settings | unbounded, note)


def create_separate_backend(
    store: Store, rank: int, size: int, timeout: timedelta, name: str, ranks: Sequence[int] = ()
) -> _native.Backend:
    """With a job that no other group shares, but for its splits. `ranks` are global, if any."""
    _require_positive(timeout)
    store, settings = _rendezvous.meet(store, rank, size, timeout)
    # Launchers give their jobs different ids, and all ranks of a job must have one.
    if rank == 0:
        own = os.environ.get("VERBENA_JOB_ID", "").strip()
        store.set("job id", f"{own:.24} group {name:.24}".strip())
    settings["VERBENA_JOB_ID"] = store.get("job id").decode()
    if _open_shares():  # its steps are not marked, and a folder of statistics is for one job
        settings["VERBENA_STEP_STATS"] = ""
    job = adopt(_start_partial_job(store, rank, size, settings, ranks), []).job
    job.closes_in_background = True
    backend = job.make_backend((), 0, rank, size, _milliseconds(timeout), _gpu_buckets())
    backend.describe(name, "", range(size))
    return backend


def _is_separate(global_ranks: list[int]) -> bool:
    """A second world, beside the default group, has no global ranks. An elastic job must hear of
    every failure, and so keeps its groups."""
    if not global_ranks:
        return dist.is_initialized()
    is_elastic = any(share.job.kept for share in _open_shares())
    return is_switched_on("VERBENA_TORCH_SEPARATE_GROUPS") and not is_elastic


def _create_in_shared_job(group: _DistributedBackendOptions) -> _native.Backend:
    rank, size, ranks = group.group_rank, group.group_size, group.global_ranks_in_group
    share = _share_holding(ranks) if ranks else _share_for_world()
    members: tuple[int, ...] = ()
    if share is None:
        store, settings = _rendezvous.meet(group.store, rank, size, group.timeout)
        if ranks:
            job = _start_partial_job(store, rank, size, settings, ranks)
        else:
            job = _native.Job.from_store(store, rank, size, settings, "")
        share = adopt(job, ranks or list(range(size)))
    elif ranks or any(theirs != ours for theirs, ours in share.ranks.items()):
        members = tuple(share.ranks[member] for member in ranks or range(size))
    share.subgroups[members] += 1
    return share.job.make_backend(
        members, share.subgroups[members], rank, size, _milliseconds(group.timeout), _gpu_buckets()
    )


def create_backend(group: _DistributedBackendOptions, description: str) -> _native.Backend:
    """PyTorch calls this on the members of each new process group."""
    rank, size, ranks = group.group_rank, group.group_size, group.global_ranks_in_group
    store, timeout = group.store, group.timeout
    _require_positive(timeout)
    if getattr(group, "enable_reconfigure", False):  # from PyTorch 2.14
        join, handle = partial(_join_anew, store), secrets.token_hex(16)
        return _native.Backend.reconfigurable(rank, size, timeout, _gpu_buckets(), handle, join)
    if _is_separate(ranks):
        backend = create_separate_backend(store, rank, size, timeout, group.group_id, ranks)
    else:
        backend = _create_in_shared_job(group)
    backend.describe(group.group_id, description, ranks or range(size))
    return backend


def _gpu_buckets() -> bool:
    """Futures record streams on DDP's buckets, which other allocators refuse on foreign memory."""
    is_built: bool = torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
    return is_built and torch.cuda.get_allocator_backend() == "native"


def _milliseconds(timeout: timedelta) -> int:
    return -(-timeout // timedelta(milliseconds=1))


def monitored_barrier(
    group: dist.ProcessGroup | None = None,
    timeout: timedelta | None = None,
    wait_all_ranks: bool = False,
) -> None:
    """A barrier that fails after `timeout`, or else the group's, naming the ranks that never came.

    Such a failure ends the job. A timeout of 0 fails at once on rank 0, as it does with Gloo.
    """
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"verbena: the timeout must be a datetime.timedelta, and is {timeout!r}")
    if timeout is not None and timeout < timedelta(0):
        raise ValueError(f"verbena: the timeout must not be negative, and is {timeout}")
    if dist.get_rank(group) >= 0:
        rounded = timedelta(milliseconds=-1 if timeout is None else _milliseconds(timeout))
        group = group or dist.group.WORLD
        group.monitored_barrier(rounded, wait_all_ranks)  # type: ignore[union-attr]


@atexit.register
def _close_all() -> None:
    """Hooks and tensors need the interpreter, so no operation may outlive it."""
    if (error := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
        _abort_all(f"it ended with {type(error).__name__}")
    # multiprocessing calls this itself in a forked child, which then skips the C library's exit().
    exits = sys._getframe().f_back is None
    jobs = [share.job for share in _unfinished_shares()]
    if exits:
        _native.close_at_exit(jobs)
    else:
        for job in jobs:
            job.start_closing()
        for job in jobs:
            job.await_closing()
    _native.drain_completions()


os.register_at_fork(after_in_child=_shares.clear)
