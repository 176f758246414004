"""Work, futures and hooks. Rank 0 starts early and looks, while `meet` holds the others back."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.multiprocessing.reductions import StorageWeakRef

pytestmark = pytest.mark.usefixtures("default_device")


def start_early(rank, meet, start, look):
    if rank == 0:
        look(started := start())
    meet()
    return started if rank == 0 else start()


def sum_later(tensor):
    return dist.all_reduce(tensor, async_op=True).get_future()


def test_a_future_gives_the_outputs(rank, meet):
    tensor = torch.ones(4)[::2]

    def look(work):
        assert not work.is_completed() and not work.get_future().done()

    work = start_early(rank, meet, lambda: dist.all_reduce(tensor, async_op=True), look)
    future = work.get_future()
    work.wait()
    assert work.is_completed() and future.done()
    assert future.value()[0] is tensor and tensor.tolist() == [3, 3]


def test_work_advances_with_nobody_waiting(rank):
    work = dist.all_reduce(tensor := torch.ones(1 << 20)[::2], async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert tensor.eq(3).all()


def test_a_tensor_lives_until_its_work_ends_and_no_longer(rank, meet):
    def start():
        tensor = torch.ones(1 << 18)
        dist.all_reduce(tensor, async_op=True)
        return StorageWeakRef(tensor.untyped_storage())

    def look(storage):
        gc.collect()
        assert not storage.expired()

    storage = start_early(rank, meet, start, look)
    while not storage.expired():
        time.sleep(0.001)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_result_goes_to_the_memory_that_the_call_named(rank, stride):
    memory = torch.ones(2 * stride)
    work = dist.all_reduce(tensor := memory[::stride], async_op=True)
    tensor.data = torch.zeros(2)
    work.wait()
    assert memory[::stride].tolist() == [3, 3] and tensor.tolist() == [0, 0]


@pytest.mark.parametrize("count", [1, 1 << 20])
def test_other_threads_run_during_a_wait(rank, meet, once_blocked, count):
    tensor = torch.ones(count)
    if rank == 0:
        once_blocked(meet)
    else:
        meet()
    dist.all_reduce(tensor)
    assert tensor.eq(3).all()


def test_a_wait_that_times_out_harms_nothing(rank, meet):
    tensor = torch.ones(1)

    def look(work):
        with pytest.raises(
            dist.DistBackendError,
            match="Operation timed out! Timed out waiting 20ms.*ALLREDUCE timed out",
        ):
            work.wait(timedelta(milliseconds=20))

    start_early(rank, meet, lambda: dist.all_reduce(tensor, async_op=True), look).wait()
    assert tensor.item() == 3


def test_a_wait_ends_after_the_futures_callbacks(rank, meet):
    ran = []

    def look(work):
        work.get_future().add_done_callback(lambda _: (time.sleep(0.1), ran.append(rank)))

    start_early(rank, meet, lambda: dist.all_reduce(torch.ones(1), async_op=True), look).wait()
    assert rank or ran == [0]


def test_a_wait_gives_up_on_a_callback_that_waits_for_it(rank, meet):
    lock = threading.Lock()

    def look(work):
        work.get_future().add_done_callback(lambda _: lock.acquire())

    def start():
        return dist.all_reduce(torch.ones(1), async_op=True)

    with lock:
        work = start_early(rank, meet, start, look)
        while not work.is_completed():
            time.sleep(0.001)
        assert work.wait(timedelta(milliseconds=50))


@pytest.mark.parametrize("keeps_work", [False, True])
def test_a_barrier_fills_the_outputs_that_travel_as_copies(rank, keeps_work):
    for _ in range(50):
        columns = torch.zeros(2, 3)
        work = dist.all_gather(list(columns.unbind(1)), torch.ones(2) * rank, async_op=True)
        if not keeps_work:
            del work
        dist.barrier()
        assert columns.tolist() == [[0, 1, 2]] * 2


def test_a_wait_leaves_the_functional_collectives_registry(rank):
    with functional.allow_inflight_collective_as_graph_input_ctx():
        work = dist.all_reduce(torch.ones(1), async_op=True)
        assert torch._C._distributed_c10d._get_work_registry_size() == 1
        work.wait()
        assert torch._C._distributed_c10d._get_work_registry_size() == 0
    assert torch.__version__ < "2.14" or work.timeout == timedelta(seconds=100)


def test_hooks_may_wait_for_collectives_of_their_own(rank, meet):
    def nest(depth):
        def hook(done):
            dist.all_reduce(tensor := done.value()[0])
            return sum_later(tensor).then(nest(depth - 1)).wait() if depth else tensor

        return hook

    future = start_early(rank, meet, lambda: sum_later(torch.ones(1)).then(nest(2)), id)
    assert future.wait().item() == 3**6


def test_a_hook_may_wait_for_a_later_future(rank, meet):
    def start():
        first, second = sum_later(torch.ones(1)), sum_later(torch.ones(1))
        return first.then(lambda done: done.value()[0] + second.wait()[0])

    assert start_early(rank, meet, start, id).wait().item() == 6


@pytest.mark.parametrize("slow_in", ["sleep", "collective"])
def test_hooks_keep_their_order_behind_a_slow_one(rank, meet, slow_in):
    order = []

    def slow(_):
        if rank == (0 if slow_in == "sleep" else 1):
            time.sleep(0.7)
        sum_later(torch.ones(1)).wait()
        order.append("first")

    def start():
        first = sum_later(torch.ones(1)).then(slow)
        return first, sum_later(torch.ones(1)).then(lambda _: order.append("second"))

    torch.futures.wait_all(start_early(rank, meet, start, id))
    assert rank or order == ["first", "second"]


def test_coalescing_takes_only_its_own_threads_operations(rank):
    backend, received = dist.group.WORLD._get_backend(torch.device("cpu")), torch.zeros(1)
    backend._start_coalescing()
    with ThreadPoolExecutor() as other:
        pending = other.submit(dist.irecv, received, (rank - 1) % 3).result()
    assert backend._end_coalescing().is_completed()
    dist.barrier()
    dist.send(torch.ones(1), (rank + 1) % 3)
    assert pending.wait() and received.item() == 1


def test_a_hook_that_raises_fails_only_its_future(rank, meet):
    future = start_early(rank, meet, lambda: sum_later(torch.ones(1)).then(lambda _: 1 / 0), id)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        future.wait()
    assert sum_later(torch.ones(1)).wait()[0].item() == 3
