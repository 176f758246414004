"""ProcessGroup's methods with several tensors for each rank, or overlapping ones, against Gloo."""

import time

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllreduceOptions, BroadcastOptions
from torch.distributed import ReduceOp


def drawn(count, dtype=torch.float32):
    """Small values that differ between tensors and ranks."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    return list(torch.randint(1, 4, (count, 2, 3), generator=generator).to(dtype))


def copies(tensors, device):
    """The first is not contiguous, and so travels as a copy."""
    moved = [tensor.to(device, copy=True) for tensor in tensors]
    return [moved[0].t().contiguous().t(), *moved[1:]]


def values(tensors):
    return [tensor.to_dense().tolist() for tensor in tensors]


def allreduce(tensors, op=ReduceOp.SUM, group=None):
    options = AllreduceOptions()
    options.reduceOp = op
    return (group or dist.group.WORLD).allreduce(tensors, options)


@pytest.mark.parametrize(
    "op, dtype",
    [(op, torch.int32) for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")]
    + [("SUM", dtype) for dtype in (torch.bfloat16, torch.float64, torch.complex64)],
)
def test_allreduce_leaves_the_result_of_all_in_all(rank, gloo, device, op, dtype):
    theirs = drawn(3, dtype)
    ours = copies(theirs, device)
    results = allreduce(ours, getattr(ReduceOp, op)).get_future().wait()
    # The Gloo of PyTorch 2.8 takes no complex numbers.
    reals = [torch.view_as_real(tensor) if dtype.is_complex else tensor for tensor in theirs]
    allreduce(reals, getattr(ReduceOp, op), gloo).wait()
    assert values(ours) == values(results) == values(theirs)


def test_half_types_round_once(rank):
    """bf16 has no 257, so rank 0's own sum would round to 256."""
    tensors = list(torch.tensor([[256, 1], [1, 0], [0, 0]][rank], dtype=torch.bfloat16))
    allreduce(tensors).wait()
    assert values(tensors) == [258, 258]


def test_sparse_allreduce_gives_each_tensor_memory_of_its_own(rank, gloo):
    ours, theirs = ([(dense - 1).to_sparse() for dense in drawn(2)] for _ in range(2))
    allreduce(ours).wait()
    allreduce(theirs, group=gloo).wait()
    assert values(ours) == values(theirs)
    ours[0].values().zero_()
    assert values(ours[1:]) == values(theirs[1:])


@pytest.mark.parametrize("root_tensor", [0, 2])
def test_broadcast_takes_the_root_tensor(rank, gloo, device, root_tensor):
    options = BroadcastOptions()
    options.rootRank, options.rootTensor = 1, root_tensor
    theirs = drawn(3)
    dist.group.WORLD.broadcast(ours := copies(theirs, device), options).wait()
    gloo.broadcast(theirs, options).wait()
    assert values(ours) == values(theirs)


def test_allgather_fills_every_list(rank, gloo, device):
    theirs = [list(torch.zeros(6, 2, 3)) for _ in range(2)]
    ours = [copies(outputs, device) for outputs in theirs]
    dist.group.WORLD.allgather(ours, copies(drawn(2), device)).wait()
    gloo.allgather(theirs, drawn(2)).wait()
    assert list(map(values, ours)) == list(map(values, theirs))


OVERLAPPING = {
    "one output": lambda x, group: dist.all_gather([x[0]] * 3, x[1], group),
    "input is every output": lambda x, group: dist.all_gather([x[0]] * 3, x[0], group),
    "input is the first output": lambda x, group: dist.all_gather(list(x), x[0], group),
    "input is the first block": lambda x, group: dist.all_gather_single(x.view(6, 3), x[0], group),
    "on the root only": lambda x, group: dist.gather(
        x[1], [x[0]] * 3 if group.rank() == 1 else None, 1, group
    ),
    "output is every input": lambda x, group: dist.reduce_scatter(x[0], [x[0]] * 3, group=group),
    "coalesced": lambda x, group: group.allreduce_coalesced([x[0], x[0], x[1]]).wait(),
}


@pytest.mark.parametrize("case", OVERLAPPING)
def test_tensors_may_overlap_as_under_gloo(rank, gloo, device, case):
    theirs = torch.stack(drawn(3))
    OVERLAPPING[case](ours := theirs.to(device, copy=True), dist.group.WORLD)
    OVERLAPPING[case](theirs, gloo)
    assert ours.tolist() == theirs.tolist()


def test_an_all_to_all_may_be_partly_in_place(rank):
    inputs = [torch.tensor(10 * rank + peer) for peer in range(3)]
    dist.all_to_all(outputs := [inputs[0], torch.tensor(0), torch.tensor(0)], inputs)
    assert values(outputs) == [rank, 10 + rank, 20 + rank]


def test_an_uneven_all_to_all_may_write_over_its_input(rank):
    memory = torch.full((9,), rank)
    dist.all_to_all_single(memory[:6], memory[: 3 * (rank + 1)], [1, 2, 3], [rank + 1] * 3)
    assert memory[:6].tolist() == [0, 1, 1, 2, 2, 2]


def test_a_list_of_scratch_outputs_does_not_spoil_the_next(rank):
    outputs = [[torch.zeros(1)] * 6, list(torch.zeros(6, 1))]
    dist.group.WORLD.allgather(outputs, list(torch.tensor([[0.0], [1]]) + 2 * rank)).wait()
    assert torch.cat(outputs[1]).tolist() == [0, 1, 2, 3, 4, 5]


def test_dropped_work_writes_no_output_while_it_is_still_an_input(rank):
    first, second = (list(torch.full((3, 1 << 16), 10.0 + rank)) for _ in range(2))
    time.sleep(0.1 * rank)
    dist.group.WORLD.allgather_coalesced(
        list(map(list, zip(first, second, strict=True))), [torch.zeros(1 << 16), first[0]]
    )
    dist.barrier()
    assert [tensor.unique().tolist() for tensor in second] == [[10], [11], [12]]


def test_bad_lists_are_refused_and_the_group_goes_on(rank):
    world, one = dist.group.WORLD, torch.ones(1)
    beyond = BroadcastOptions()
    beyond.rootTensor = 2
    for call, message in [
        (lambda: allreduce([one, torch.ones(2)]), "must be alike"),
        (lambda: allreduce([one, one.double()]), "must be alike"),
        (lambda: allreduce([one, one.to_sparse()]), "must be alike"),
        (lambda: allreduce([torch.eye(2).to_sparse(n) for n in (1, 2)]), "must be alike"),
        (lambda: allreduce(drawn(2), ReduceOp.AVG), "AVG takes one tensor"),
        (lambda: allreduce([torch.ones(2), one.expand(2)]), "share memory"),
        (lambda: world.broadcast(drawn(2), beyond), "invalid root tensor"),
        (lambda: world.allgather([drawn(6)], drawn(2)), "2 inputs, but 1 lists"),
        (lambda: world.allgather([drawn(6), drawn(3)], drawn(2)), "needs 2 for each of the 3"),
        (lambda: world.allgather([drawn(6), [one] * 6], drawn(2)), "must be alike"),
        (lambda: world.reduce(drawn(2)), "expected one tensor"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    allreduce([one]).wait()
    assert one.item() == 3
