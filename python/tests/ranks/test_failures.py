"""Timeouts, aborts, mismatches and Ctrl-C. Each test has a job of its own."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import verbena.torch
from torch.nn.parallel import DistributedDataParallel

PAST_THE_GRACE = 2 * verbena.torch._interrupts._GRACE_SECONDS


@pytest.fixture(autouse=True)
def default_handler():
    """A job in a shell's background starts with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def test_a_group_has_its_own_timeout(fresh_rank, meet):
    group = dist.new_group(timeout=timedelta(milliseconds=400))
    meet()
    if fresh_rank == 0:
        with pytest.raises(dist.DistBackendError, match="waited 400 ms.*VB_ERR_TIMEOUT") as caught:
            dist.all_reduce(torch.ones(1), group=group)
        assert "VERBENA_TIMEOUT_MS" not in str(caught.value)
    meet()
    with pytest.raises(dist.DistBackendError, match="Timed out waiting 400ms.*group's timeout"):
        for _ in range(2):
            dist.barrier()


@pytest.mark.parametrize("ends_in", ["wait", "future"])
def test_a_messages_timeout_counts_from_the_wait(fresh_rank, meet, ends_in):
    group = dist.new_group(timeout=timedelta(milliseconds=100))
    if fresh_rank == 0:
        works = [dist.irecv(torch.ones(1), group=group), dist.isend(torch.ones(999), 1, group, 7)]
        with pytest.raises(dist.DistBackendError, match="Timed out waiting 400ms.*goes on"):
            works[0].wait(timedelta(milliseconds=400))
        assert works[0]._source_rank() == -1
    dist.barrier()
    meet()
    if fresh_rank == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 100ms.*no rank has sent it"):
            (works[0] if ends_in == "wait" else works[0].get_future()).wait()
    meet()


def test_a_collectives_timeout_counts_from_its_turn(fresh_rank, meet):
    group = dist.new_group(timeout=timedelta(seconds=2))
    meet()
    for _ in range(22):
        time.sleep(0.1 if fresh_rank else 0)
        dist.barrier(group, async_op=True)
    dist.all_reduce(tensor := torch.ones(1), group=group)
    assert tensor.item() == 3


def test_separate_groups_fail_alone(fresh_rank, meet, monkeypatch):
    monkeypatch.setenv("VERBENA_TORCH_SEPARATE_GROUPS", " On ")
    failing, pair = dist.new_group(), dist.new_group([0, 2])
    meet()
    if fresh_rank == 0:
        with pytest.raises(dist.DistBackendError, match="Rank 1 failed to pass"):
            dist.monitored_barrier(failing, timedelta(milliseconds=100))
    for group in [None] if fresh_rank == 1 else [None, pair]:
        dist.all_reduce(tensor := torch.ones(1), group=group)
        assert tensor.item() == dist.get_world_size(group)
    meet()
    if fresh_rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"rank 1 .*global ranks \[0, 2\]"):
            dist.monitored_barrier(pair, timedelta(milliseconds=100))
    meet()


def test_a_monitored_barrier_names_the_absent(fresh_rank, meet):
    verbena.torch.monitored_barrier(timeout=timedelta(seconds=100))
    with pytest.raises(TypeError, match="timedelta"):
        verbena.torch.monitored_barrier(timeout=3)
    meet()
    if fresh_rank == 0:
        with pytest.raises(dist.DistBackendError, match="(?=.*rank 1 )(?=.*rank 2 )"):
            verbena.torch.monitored_barrier(timeout=timedelta(seconds=2), wait_all_ranks=True)
    meet()


@pytest.mark.parametrize("absent, named", [([1], "Rank 1"), ([1, 2], "Ranks 1, 2")])
def test_pytorchs_monitored_barrier_fails_in_gloos_words(fresh_rank, meet, absent, named):
    dist.monitored_barrier()
    meet()
    if fresh_rank == 0:
        words = rf"\[Rank 0\]: {named} failed to pass monitoredBarrier in 1000 ms"
        with pytest.raises(RuntimeError, match=words):
            dist.monitored_barrier(timeout=timedelta(seconds=1), wait_all_ranks=len(absent) > 1)
    elif fresh_rank not in absent:
        with pytest.raises(RuntimeError, match="Rank 2 successfully reached .* from rank 0"):
            dist.monitored_barrier()
    meet()


def test_a_monitored_barrier_waits_for_a_late_rank_0(fresh_rank, meet):
    meet()
    time.sleep(0 if fresh_rank else 0.3)
    dist.monitored_barrier(timeout=timedelta(seconds=0.1 if fresh_rank else 100))


@pytest.mark.parametrize("other_call", [dist.barrier, lambda: dist.all_reduce(torch.ones(1))])
def test_a_monitored_barrier_names_a_rank_in_another_call_and_no_late_one(
    fresh_rank, meet, other_call
):
    meet()
    time.sleep(0.2 if fresh_rank == 1 else 0)
    words = [r"\[Rank 0\]: Ranks 2 failed", "verbena", "verbena"][fresh_rank]
    with pytest.raises(dist.DistBackendError, match=words):
        if fresh_rank == 2:
            other_call()
        else:
            dist.monitored_barrier(timeout=timedelta(seconds=2), wait_all_ranks=True)
        dist.barrier()
    meet()


def test_a_job_that_fails_during_a_monitored_barrier_blames_no_late_rank(
    fresh_rank, meet, once_blocked
):
    meet()
    if fresh_rank == 0:
        once_blocked(meet)
        with pytest.raises(dist.DistBackendError, match="rank 2 .* was aborted") as caught:
            dist.monitored_barrier()
        assert "failed to pass" not in str(caught.value)
    else:
        meet()
    if fresh_rank == 2:
        dist.group.WORLD.abort()
    meet()


def test_rank_0_is_the_first_to_give_up_a_monitored_barrier(fresh_rank, meet):
    """It comes after rank 1, and both have only the group's timeout."""
    group = dist.new_group(timeout=timedelta(seconds=1.5))
    meet()
    time.sleep(0 if fresh_rank else 0.3)
    if fresh_rank != 2:
        with pytest.raises(
            RuntimeError, match=["Rank 2 failed to pass", "Rank 1 succ"][fresh_rank]
        ):
            dist.monitored_barrier(group)
    meet()


def test_a_monitored_barrier_may_outlast_its_groups_timeout(fresh_rank, meet):
    group = dist.new_group(timeout=timedelta(milliseconds=50))
    meet()
    time.sleep(0.5 if fresh_rank == 2 else 0)
    dist.monitored_barrier(group, timedelta(seconds=100))


def test_a_monitored_barrier_names_a_rank_that_has_destroyed_the_group(fresh_rank, meet):
    group = dist.new_group()
    meet()
    if fresh_rank == 2:
        dist.destroy_process_group(group)
    else:
        with pytest.raises(
            RuntimeError, match=["Rank 2 failed to pass", "Rank 1 succ"][fresh_rank]
        ):
            dist.monitored_barrier(group)
    meet()


def test_a_send_times_out_in_gloos_words(fresh_rank, meet):
    group = dist.new_group(timeout=timedelta(milliseconds=50))
    meet()
    if fresh_rank == 0:
        with pytest.raises(dist.DistBackendError, match="Timed out waiting 50ms for send"):
            dist.send(torch.ones(999), 1, group)
    meet()


def test_a_monitored_barrier_with_a_timeout_of_0(fresh_rank):
    for barrier in (dist.monitored_barrier, verbena.torch.monitored_barrier):
        if fresh_rank == 0:
            with pytest.raises(RuntimeError, match="Rank 0 timed out in monitoredBarrier after 0"):
                barrier(timeout=timedelta(0))
    if fresh_rank == 0:
        with pytest.raises(RuntimeError, match="Rank 0 timed out in monitoredBarrier"):
            dist.group.WORLD.monitored_barrier(timedelta(0))
    dist.new_group(timeout=timedelta(days=10000)).monitored_barrier()  # as Lightning does


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_groups_timeout_can_be_changed(fresh_rank, meet):
    dist.distributed_c10d._set_pg_timeout(timedelta(milliseconds=150))
    meet()
    if fresh_rank == 0:
        with pytest.raises(dist.DistBackendError, match="Timed out waiting 150ms"):
            dist.recv(torch.ones(1), 1)
    meet()


def test_abort_from_another_thread_ends_all_waits(fresh_rank, meet, once_blocked):
    future = dist.irecv(torch.ones(1)).get_future()
    meet()
    if fresh_rank == 0:
        once_blocked(dist.group.WORLD.abort)
        with pytest.raises(dist.DistBackendError, match="VB_ERR_ABORTED"):
            dist.all_reduce(torch.ones(1))
    with pytest.raises(RuntimeError, match="rank 0 .* its process group was aborted"):
        future.wait()


def test_abort_from_another_thread_ends_the_wait_in_destroy(fresh_rank, meet, once_blocked):
    if fresh_rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        once_blocked(dist.group.WORLD.abort)
        dist.destroy_process_group()
        with pytest.raises(dist.DistBackendError, match="its process group was aborted"):
            work.wait()
    meet()


def test_an_abort_fails_the_hooks_of_a_cuda_future(fresh_rank, meet, gpu):
    tensor = torch.ones(4)[::2]
    future = dist.irecv(tensor).get_future().then(lambda done: done.value())
    meet()
    if fresh_rank == 0:
        dist.group.WORLD.abort()
    with pytest.raises(RuntimeError, match="its process group was aborted"):
        future.wait()
    assert tensor.tolist() == [1, 1]


def test_a_new_group_can_follow_an_aborted_one(fresh_rank, meet):
    meet()
    dist.distributed_c10d._abort_process_group()
    dist.init_process_group("verbena")
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor.item() == 3


@pytest.mark.skipif(torch.__version__ < "2.12", reason="record_comm came later")
def test_a_mismatch_shows_both_calls_by_name(fresh_rank):
    with pytest.raises(dist.DistBackendError, match='disagree.*"loss" .count [12].*count [12]'):
        with dist.record_comm("loss"):
            dist.all_reduce(torch.ones(2 if fresh_rank else 1))


def test_ctrl_c_ends_a_wait_and_the_work_goes_on(fresh_rank, meet, once_blocked):
    tensor = torch.ones(1)
    if fresh_rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        work.get_future()  # while one is pending, a Ctrl-C that is not heard aborts the job
        with pytest.raises(KeyboardInterrupt):
            once_blocked(press_ctrl_c)
            work.wait()
        time.sleep(PAST_THE_GRACE)
    meet()
    (work if fresh_rank == 0 else dist.all_reduce(tensor, async_op=True)).wait()
    assert tensor.item() == 3


@pytest.mark.parametrize("stuck_in", ["all_reduce", "backward"])
def test_ctrl_c_aborts_a_wait_that_python_cannot_leave(fresh_rank, meet, once_blocked, stuck_in):
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    loss = model(torch.ones(2))
    ending = dist.irecv(torch.ones(1))
    meet()
    if fresh_rank == 0:
        with pytest.raises(KeyboardInterrupt):
            once_blocked(press_ctrl_c)
            try:
                loss.backward() if stuck_in == "backward" else dist.all_reduce(loss)
            finally:
                time.sleep(0)  # Python runs the handler at the next call that it makes
    with pytest.raises(dist.DistBackendError, match="interrupted by Ctrl-C"):
        ending.wait()


def test_a_programs_own_handler_gets_the_first_ctrl_c(fresh_rank, meet, once_blocked):
    def press_and_outwait_the_grace():
        press_ctrl_c()
        time.sleep(PAST_THE_GRACE)
        meet()

    presses, tensor = [], torch.ones(1)
    signal.signal(signal.SIGINT, lambda *_: presses.append(1))
    if fresh_rank == 0:
        once_blocked(press_and_outwait_the_grace)
    else:
        meet()
    dist.all_reduce(tensor)
    assert tensor.item() == 3 and len(presses) == (fresh_rank == 0)

    meet()
    if fresh_rank == 0:
        once_blocked(lambda: (press_ctrl_c(), time.sleep(0.1), press_ctrl_c()))
        with pytest.raises(dist.DistBackendError, match="interrupted by Ctrl-C"):
            dist.all_reduce(tensor)
    meet()
