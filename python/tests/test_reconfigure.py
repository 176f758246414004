"""PyTorch 2.14's _reconfigure. conftest.py leaves this out under an older one."""

import multiprocessing
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

SECONDS = 200


def be_member(name, path):
    store = dist.FileStore(path)
    dist.init_process_group("verbena", store=store, rank=0, world_size=1, enable_reconfigure=True)
    store.set(name, dist._get_reconfigure_handle())

    def total(uuid, names, kind=list):
        dist._reconfigure(uuid, kind(store.get(other).decode() for other in names)).wait()
        assert dist.get_world_size() == len(names)
        assert kind is set or dist.get_rank() == names.index(name)
        dist.all_reduce(value := torch.tensor(ord(name)))
        return value.item()

    with pytest.raises(RuntimeError, match="no members: call _reconfigure"):
        dist.barrier()
    with pytest.raises(RuntimeError, match="must include this rank's"):
        dist._reconfigure(9, ["another"])
    if name != "d":
        assert total(1, "cab") == sum(b"abc")
        store.set(f"{name} has summed", "")
        store.wait([f"{other} has summed" for other in "abc"])
        if name == "c":
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 0"):
            dist.barrier()
        assert total(2, "ab") == sum(b"ab")
    assert total(3, "abd", set) == sum(b"abd")
    dist.barrier()
    if name == "a":
        with pytest.raises(dist.DistStoreError, match="absent ranks: 1"):
            handles = [store.get(other).decode() for other in "ac"]
            dist._reconfigure(4, handles, timeout=timedelta(milliseconds=100))
        assert total(5, "a") == ord("a")
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_group_loses_a_rank_and_takes_another(tmp_path):
    fork = multiprocessing.get_context("fork").Process
    members = [
        fork(target=be_member, args=(n, str(tmp_path / "store")), daemon=True) for n in "abcd"
    ]
    for member in members:
        member.start()
    for member in members:
        member.join(SECONDS)
    assert [member.exitcode for member in members] == [0, 0, -signal.SIGKILL, 0]
