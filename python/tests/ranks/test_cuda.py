"""Streams, futures and the caching allocator. A stream is stalled wherever a race is possible, so
that a missing dependency gives a wrong result."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import verbena.torch

STALL_CYCLES = 200_000_000  # about 0.1 s
COUNT = 8


def stall():
    torch.cuda._sleep(STALL_CYCLES)


def filled(value, stride=1, count=COUNT):
    """Complete for every stream."""
    tensor = torch.full((count * stride,), float(value))[::stride]
    torch.cuda.synchronize()
    return tensor


def in_new_thread(action):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(action).result()


@pytest.fixture(autouse=True)
def kernels_loaded(rank, gpu):
    """A kernel's first launch, like the library's first use of the GPU, may wait for all streams,
    which would hide a race."""
    torch.cuda._sleep(1)
    dist.all_reduce(filled(0, 2).copy_(filled(0)))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("form", ["blocking", "async", "coalesced"])
def test_an_operation_follows_the_current_stream(stride, form):
    tensor, fresh = filled(100, stride), filled(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        tensor.copy_(fresh)
        if form == "coalesced":
            with dist._coalescing_manager(device=tensor.device):
                dist.all_reduce(tensor)
        else:
            work = dist.all_reduce(tensor, async_op=form == "async")
    if form == "async":
        work.wait()
    assert tensor.tolist() == [3] * COUNT


def test_messages_follow_the_current_stream(rank):
    """The sender has yet to write its tensor, and the receiver has yet to read its own."""
    tensor, other = filled(100), filled(rank)
    with torch.cuda.stream(torch.cuda.Stream()):
        if rank == 0:
            stall()
            dist.send(tensor.copy_(other), 1)
        if rank == 1:
            stall(), stall()
            other.copy_(tensor)
            dist.recv(tensor, 0)
    if rank == 1:
        assert tensor.tolist() == [0] * COUNT and other.tolist() == [100] * COUNT


@pytest.mark.parametrize("end", ["wait", "is_completed", "future", "block_current_stream"])
def test_any_stream_may_read_a_copied_output_once_the_work_ends(end):
    if end == "block_current_stream" and torch.__version__ < "2.9":
        pytest.skip("that came later")
    tensor = filled(1, 2)
    whole = tensor._base
    urgent = {torch.cuda.Stream(priority=-100) for _ in range(32)}  # all that PyTorch has
    for stream in urgent:
        with torch.cuda.stream(stream):
            stall()
    work = dist.all_reduce(tensor, async_op=True)
    if end == "future":
        work.get_future().wait()
    elif end == "is_completed":
        while not work.is_completed():
            time.sleep(0.001)
    else:
        getattr(work, end)()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert whole.tolist() == [3, 1] * COUNT


@pytest.mark.parametrize("stride", [1, 2])
def test_a_dropped_input_is_not_reused_while_the_operation_needs_it(rank, stride):
    output, junk, source = (
        filled(0, count=3 * COUNT),
        filled(100, stride)._base,
        filled(rank, stride),
    )
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        work = dist.all_gather_single(output, source, async_op=True)
    del source
    takers = [junk.clone() for _ in range(100)]
    work.wait()
    assert output.tolist() == [0] * COUNT + [1] * COUNT + [2] * COUNT
    del takers


def test_a_dropped_output_is_not_reused_while_the_operation_needs_it():
    junk, dropped = filled(100), filled(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        dist.all_reduce(dropped, async_op=True)
    del dropped
    takers = [junk.clone() for _ in range(100)]
    dist.all_reduce(filled(0))
    assert torch.cat(takers).eq(100).all()


@pytest.mark.parametrize("ended_already", [False, True])
def test_whoever_waits_for_a_hook_follows_its_stream(gpu, ended_already):
    tensor, result, seen = filled(1), filled(0), []

    def hook(done):
        seen.append((torch.cuda.current_device(), torch.cuda.current_stream()))
        stall()
        return result.copy_(done.value()[0])

    if ended_already:
        work = dist.group.WORLD.allreduce([tensor])
        work.wait()
    else:
        stall()
        work = dist.all_reduce(tensor, async_op=True)
    future = work.get_future().then(hook)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert future.wait().tolist() == [3] * COUNT
    assert seen[0][0] == gpu.index and seen[0][1] != torch.cuda.default_stream()


def test_a_barrier_that_names_the_gpu_waits_for_its_stream(gpu):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stall()
        dist.barrier(device_ids=[gpu.index])
    assert stream.query()


def test_a_thread_that_has_not_used_cuda(gpu):
    tensor = filled(1, 2)
    in_new_thread(lambda: dist.all_reduce(tensor))
    assert tensor.tolist() == [3] * COUNT
    assert in_new_thread(lambda: verbena.torch.empty(1, device=gpu)).device == gpu


def test_ranks_with_and_without_a_gpu_get_the_same_bits(rank, gpu):
    for dtype in (torch.float32, torch.bfloat16):
        generator = torch.Generator().manual_seed(rank)
        on_cpu = torch.randn(100_000, generator=generator, device="cpu").to(dtype)
        mixed = on_cpu.to(gpu if rank else "cpu", copy=True)
        dist.all_reduce(mixed)
        dist.all_gather(everyones := [torch.empty_like(mixed) for _ in range(3)], mixed)
        assert all(torch.equal(mixed, other) for other in everyones)
        dist.all_reduce(on_cpu)
        torch.testing.assert_close(mixed.cpu(), on_cpu)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_is_refused_and_harms_nothing():
    tensor = filled(1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="CUDA graph"):
            dist.all_reduce(tensor)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [3] * COUNT


def test_pool_tensors(gpu):
    def in_use():
        return verbena.torch.counters()["device_pool_bytes_in_use"]

    before = in_use()
    tensor = verbena.torch.empty(3, 1 << 16, dtype=torch.float16, device="cuda").fill_(1)
    assert tensor.device == gpu and verbena.torch.is_in_pool(tensor[1])
    assert in_use() >= before + tensor.nbytes
    dist.all_reduce(tensor, async_op=True).get_future().wait()
    assert tensor.eq(3).all()
    del tensor
    while in_use() != before:  # the future's thread may hold it a little longer
        time.sleep(0.001)

    assert verbena.torch.empty(0, device=gpu).shape == (0,)
    assert verbena.torch.empty(1, device=gpu).fill_(7).resize_(1 << 16)[0] == 7
    with pytest.raises(torch.OutOfMemoryError):
        verbena.torch.empty(1 << 44, device=gpu)


def test_a_pool_tensor_is_not_reused_while_a_stream_needs_it(gpu):
    junk, result = filled(100), filled(0)
    tensor = verbena.torch.empty(COUNT, device=gpu).copy_(filled(1))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        result.copy_(tensor)
    address = tensor.data_ptr()
    del tensor
    assert verbena.torch.empty(COUNT, device=gpu).copy_(junk).data_ptr() == address
    torch.cuda.synchronize()
    assert result.tolist() == [1] * COUNT


def test_no_other_gpu_gets_a_context(gpu):
    stall()
    dist.all_reduce(filled(1, 2), async_op=True).get_future().then(lambda done: None).wait()
    used = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    assert list(used) == [gpu.index]
