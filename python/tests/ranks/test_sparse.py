"""The allreduce of sparse tensors."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANKS = range(3)


def drawn(seed, rows, sizes, sparse_dim, dtype):
    """With repeated indices, in no order."""
    generator = torch.Generator().manual_seed(seed)
    indices = torch.empty(sparse_dim, rows, dtype=torch.int64)
    for index, size in zip(indices, sizes, strict=False):
        index.random_(size, generator=generator)
    values = torch.randint(0, 4, (rows, *sizes[sparse_dim:]), generator=generator)
    values = values * (1 + 2j) if dtype.is_complex else values
    return torch.sparse_coo_tensor(indices, values.to(dtype), sizes, check_invariants=True)


@pytest.mark.parametrize(
    "sizes, sparse_dim, dtype",
    [
        ((9,), 1, torch.float32),
        ((50, 3), 1, torch.float64),
        ((3, 4, 5), 2, torch.int16),
        ((2, 2, 2, 2, 3), 5, torch.int64),
        ((4,), 0, torch.float32),
        ((6, 0), 1, torch.float32),
        ((20, 3), 1, torch.bfloat16),
        ((7, 2), 1, torch.complex64),
        ((40,), 1, torch.bool),
        ((200, 5000), 1, torch.float32),
    ],
)
@pytest.mark.parametrize("rows", [(11, 0, 30), (0, 0, 0)])
def test_sums_are_exact_and_coalesced(rank, sizes, sparse_dim, dtype, rows):
    tensors = [drawn(seed, rows[seed], sizes, sparse_dim, dtype) for seed in RANKS]
    expected = sum((part.to_dense() for part in tensors), torch.zeros(sizes, dtype=dtype))
    dist.group.WORLD.allreduce([tensor := tensors[rank]]).wait()
    assert tensor.is_coalesced() and torch.equal(tensor.to_dense(), expected)
    indices = tensor.indices().t().tolist()
    assert indices == sorted(map(list, set(map(tuple, indices))))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="dist.all_reduce may refuse it")
def test_a_complex_tensor_gets_the_rows_of_its_real_view(rank):
    dist.all_reduce(tensor := (torch.eye(3)[rank] * 1j).to_sparse())
    assert tensor.to_dense().tolist() == [1j] * 3


def test_half_types_round_once(rank):
    tensor = torch.tensor([256.0 if rank == 0 else 1.0], dtype=torch.bfloat16).to_sparse()
    dist.all_reduce(tensor)
    assert tensor.values().item() == 258


def test_the_call_does_not_wait_and_others_may_follow_it(rank, meet):
    if rank:
        meet()
    tensors = [torch.eye(3)[rank].mul(number).to_sparse() for number in (1, 2, 3)]
    tensors.insert(1, torch.ones(3))
    futures = [dist.all_reduce(tensor, async_op=True).get_future() for tensor in tensors]
    if rank == 0:
        meet()
    sums = [future.wait()[0].to_dense().tolist() for future in futures]
    assert sums == [[number] * 3 for number in (1, 3, 2, 3)]


def test_a_barrier_ends_after_it():
    work = dist.all_reduce(tensor := torch.ones(1 << 18).to_sparse(), async_op=True)
    dist.barrier()
    assert work.is_completed() and tensor.values().eq(3).all()


def test_bad_calls_leave_the_group_working(rank):
    with pytest.raises(RuntimeError, match="take only ReduceOp.SUM"):
        dist.all_reduce(torch.ones(2).to_sparse(), dist.ReduceOp.MAX)
    with pytest.raises(RuntimeError, match="rank . differs in shape or dtype"):
        dist.all_reduce(torch.ones(3 if rank == 1 else 2).to_sparse())
    dist.all_reduce(tensor := torch.ones(2).to_sparse())
    assert tensor.values().tolist() == [3, 3]


def test_ddp_trains_a_sparse_embedding(rank):
    pair = dist.new_group([0, 1])
    if rank < 2:
        table = torch.nn.Embedding(4, 1, sparse=True)
        model = DistributedDataParallel(table, process_group=pair)
        for _ in range(2):
            model.zero_grad()
            model(torch.tensor([rank])).sum().backward()
            assert table.weight.grad.to_dense().flatten().tolist() == [0.5, 0.5, 0, 0]


def test_on_a_real_gpu(rank, gpu):
    """The stand-in has no sparse tensors, so only python/gpu-check runs this."""
    dist.all_reduce(tensor := torch.eye(4)[rank].to_sparse())
    assert tensor.device == gpu and tensor.to_dense().tolist() == [1, 1, 1, 0]


def test_destroying_waits_for_it(rank):
    work = dist.all_reduce(tensor := torch.ones(1 << 16).to_sparse(), async_op=True)
    dist.destroy_process_group()
    assert work.is_completed() and tensor.values().eq(3).all()
