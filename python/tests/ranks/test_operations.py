"""Each operation against a plain reference, for each type and layout, and against Gloo."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

pytestmark = pytest.mark.usefixtures("default_device")

SIZE = 3
RANKS = range(SIZE)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
GUARD = 111


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def total(tensors):
    return functools.reduce(torch.add, tensors)


class Tensors:
    """Makes tensors of one type and layout. Their values are small, so that sums are exact."""

    def __init__(self, dtype, layout, width):
        self.dtype, self.layout, self.width = dtype, layout, width
        self.device, self.guards = torch.get_default_device(), []

    def values(self, seed, rows=2):
        generator = torch.Generator().manual_seed(seed)
        parts = torch.randint(0, 5, (2, rows, self.width), generator=generator, device="cpu")
        drawn = parts[0] + 1j * parts[1] if self.dtype.is_complex else parts[0]
        return (drawn > 3 if self.dtype == torch.bool else drawn).to(self.device, self.dtype)

    def laid_out(self, values):
        # Ranks need not agree on strides.
        if self.layout == "contiguous" or dist.get_rank() == 1:
            return values.clone()
        if self.layout == "transposed":
            return values.t().contiguous().t()
        if self.layout == "negated":
            return torch._neg_view(-values)
        frame = torch.full((*values.shape, 2), GUARD).to(self.dtype)
        self.guards.append(frame[..., 1])
        return frame[..., 0].copy_(values)

    def input(self, seed, rows=2):
        return self.laid_out(self.values(seed, rows))

    def output(self, rows=2):
        return self.input(999, rows)


CASES = [(dtype, "contiguous", 5) for dtype in [*FLOATS, *INTEGERS, torch.bool, torch.complex64]]
CASES += [(dtype, "strided", 5) for dtype in (torch.float16, torch.bool, torch.complex128)]
CASES += [(torch.float32, "transposed", 5), (torch.float32, "contiguous", 0)]
CASES += [(torch.float32, "negated", 5), (torch.float32, "strided", 40_000)]


@pytest.fixture(params=[False, True], ids=["blocking", "async"])
def run(request):
    def call(operation, *arguments, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # the coalesced forms are deprecated
            work = operation(*arguments, **options, async_op=request.param)
        if request.param:
            work.wait()

    return call


def for_each_case(check):
    def test(rank, run):
        for case in CASES:
            make = Tensors(*case)
            try:
                check(rank, run, make)
                for guard in make.guards:
                    assert_same(guard, torch.full(guard.shape, GUARD).to(guard.dtype))
            except Exception as error:
                raise AssertionError(f"with {case}") from error

    return test


@for_each_case
def test_all_reduce(rank, run, make):
    run(dist.all_reduce, tensor := make.input(rank))
    assert_same(tensor, total(map(make.values, RANKS)))


@for_each_case
def test_all_reduce_coalesced(rank, run, make):
    heights = [2, 0, 3]
    run(dist.all_reduce_coalesced, tensors := [make.input(rank, rows) for rows in heights])
    assert_same(tensors, [total(make.values(r, rows) for r in RANKS) for rows in heights])


@for_each_case
def test_reduce(rank, run, make):
    run(dist.reduce, tensor := make.input(rank), 2)
    assert_same(tensor, total(map(make.values, RANKS)) if rank == 2 else make.values(rank))


@for_each_case
def test_broadcast(rank, run, make):
    run(dist.broadcast, tensor := make.input(rank), 2)
    assert_same(tensor, make.values(2))


@for_each_case
def test_all_gather_uneven(rank, run, make):
    run(dist.all_gather, outputs := [make.output(2 * r) for r in RANKS], make.input(rank, 2 * rank))
    assert_same(outputs, [make.values(r, 2 * r) for r in RANKS])


@for_each_case
def test_all_gather_single(rank, run, make):
    expected = torch.cat([make.values(r) for r in RANKS])
    run(dist.all_gather_single, output := make.output(2 * SIZE), make.input(rank))
    assert_same(output, expected)
    output = make.output(2 * SIZE)
    run(dist.all_gather_single, output, output.chunk(SIZE)[rank].copy_(make.values(rank)))
    assert_same(output, expected)


@for_each_case
def test_all_gather_coalesced(rank, run, make):
    outputs = [[make.output(rows) for rows in (1, 4)] for _ in RANKS]
    run(dist.all_gather_coalesced, outputs, [make.input(rank, rows) for rows in (1, 4)])
    assert_same(outputs, [[make.values(r, rows) for rows in (1, 4)] for r in RANKS])


@for_each_case
def test_gather(rank, run, make):
    outputs = [make.output() for _ in RANKS] if rank == 2 else None
    run(dist.gather, make.input(rank), outputs, 2)
    assert_same(outputs, [make.values(r) for r in RANKS] if rank == 2 else None)


@for_each_case
def test_scatter(rank, run, make):
    inputs = [make.input(r) for r in RANKS] if rank == 2 else None
    run(dist.scatter, output := make.output(), inputs, 2)
    assert_same(output, make.values(rank))


@for_each_case
def test_reduce_scatter_uneven(rank, run, make):
    inputs = [make.input(rank, 2 * r) for r in RANKS]
    run(dist.reduce_scatter, output := make.output(2 * rank), inputs)
    assert_same(output, total(make.values(r, 2 * rank) for r in RANKS))
    assert_same(inputs, [make.values(rank, 2 * r) for r in RANKS])


@for_each_case
def test_reduce_scatter_single(rank, run, make):
    run(dist.reduce_scatter_single, output := make.output(), make.input(rank, 2 * SIZE))
    assert_same(output, total(make.values(r, 2 * SIZE) for r in RANKS).chunk(SIZE)[rank])


@for_each_case
def test_all_to_all_uneven(rank, run, make):
    outputs = [make.output(r + 2 * rank) for r in RANKS]
    run(dist.all_to_all, outputs, [make.input(rank, rank + 2 * r) for r in RANKS])
    assert_same(outputs, [make.values(r, r + 2 * rank) for r in RANKS])


@for_each_case
def test_all_to_all_single(rank, run, make):
    splits = [[2] * SIZE] * 2 if rank == 0 else []
    output = make.output(2 * SIZE)
    run(dist.all_to_all_single, output, make.input(rank, 2 * SIZE), *splits)
    assert_same(output, torch.cat([make.values(r, 2 * SIZE).chunk(SIZE)[rank] for r in RANKS]))


@for_each_case
def test_all_to_all_single_uneven(rank, run, make):
    taken, given = [r + 2 * rank for r in RANKS], [rank + 2 * r for r in RANKS]
    source = make.laid_out(torch.cat([make.values(rank, rows) for rows in given]))
    run(dist.all_to_all_single, output := make.output(sum(taken)), source, taken, given)
    assert_same(output, torch.cat([make.values(r, taken[r]) for r in RANKS]))


@for_each_case
def test_send_and_receive(rank, run, make):
    sending = dist.isend(make.input(rank), (rank + 1) % SIZE)
    assert dist.recv(output := make.output(), (rank - 1) % SIZE) == (rank - 1) % SIZE
    sending.wait()
    run(dist.barrier)
    assert_same(output, make.values((rank - 1) % SIZE))


@pytest.mark.parametrize("name", ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"])
def test_reductions_match_gloo(rank, gloo, name):
    for dtype in [torch.uint8, torch.int32, torch.int64] + ([] if name[0] == "B" else FLOATS):
        ours = Tensors(dtype, "contiguous", 33).values(rank)
        theirs = ours.to("cpu", copy=True)
        dist.all_reduce(ours, getattr(ReduceOp, name))
        dist.all_reduce(theirs, getattr(ReduceOp, name), gloo)
        assert_same(ours.cpu(), theirs)


@pytest.mark.parametrize("name", ["AVG", "PREMUL_SUM", "PREMUL_SUM of a tensor"])
def test_scaled_sums_in_every_reducing_operation(rank, run, name):
    if name == "AVG":
        op, expected = ReduceOp.AVG, 3.0
    else:
        factor = float(rank) if name == "PREMUL_SUM" else torch.tensor([float(rank)])
        op, expected = dist._make_nccl_premul_sum(factor), 13.0

    def own(count=1):
        return torch.full((count,), 1.0 + 2 * rank)

    results = [own() for _ in range(5)]
    run(dist.all_reduce, results[0], op)
    run(dist.all_reduce_coalesced, results[1:2], op)
    run(dist.reduce_scatter, results[2], [own() for _ in RANKS], op)
    run(dist.reduce_scatter_single, results[3], own(SIZE), op)
    for root in RANKS:
        run(dist.reduce, results[4] if root == rank else own(), root, op)
    assert torch.cat(results).tolist() == [expected] * 5


def test_half_types_round_once(rank):
    dist.all_reduce(tensor := torch.tensor([256 if rank == 0 else 1], dtype=torch.bfloat16))
    assert tensor.item() == 258


def test_nan_wins_min_and_max(rank):
    for op in (ReduceOp.MIN, ReduceOp.MAX):
        dist.all_reduce(tensor := torch.tensor(torch.nan if rank == 1 else 1.0), op)
        assert tensor.isnan()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16])
def test_other_types_move_but_do_not_reduce(rank, dtype):
    output = torch.empty(SIZE, dtype=dtype)
    dist.all_gather_single(output, torch.tensor([rank]).to(dtype))
    assert output.float().tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="can be moved, but not reduced"):
        dist.all_reduce(output)


def test_lazy_conjugates(rank, run):
    for root in (0, 1):
        tensor = torch.tensor([1 + 2j]).conj() if rank else torch.tensor([1j])
        own = tensor.item()
        run(dist.reduce, tensor, root)
        assert tensor.item() == (2 - 3j if rank == root else own)
    run(dist.all_reduce, (tensor := torch.tensor([1 + 2j])).conj().imag)
    assert tensor.item() == 1 + 6j


def test_other_backends_still_get_lazy_inputs_resolved(rank, gloo):
    source = torch.tensor([1j * rank], device="cpu").conj().imag
    dist.all_gather_single(output := torch.empty(SIZE, device="cpu"), source, gloo)
    assert output.tolist() == [0, -1, -2]


def test_expanded_inputs(rank):
    dist.all_gather_single(output := torch.empty(2 * SIZE), torch.tensor([1.0 * rank]).expand(2))
    assert output.tolist() == [0, 0, 1, 1, 2, 2]


def test_strided_parameters_and_inference_tensors(rank):
    parameter = torch.nn.Parameter(torch.ones(3, 2).t())
    with torch.inference_mode():
        inferred = torch.ones(3, 2).t()
    for tensor in (parameter, inferred):
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        assert tensor.eq(SIZE).all() and tensor.grad_fn is None


@pytest.mark.parametrize("names_the_device", [False, True])
def test_coalescing_manager(rank, device, names_the_device):
    device = device if names_the_device else None
    gathered = [torch.empty(SIZE), torch.empty(SIZE, dtype=torch.int32)]
    with dist._coalescing_manager(device=device, async_ops=True) as manager:
        for output in gathered:
            dist.all_gather_single(output, torch.tensor([rank], dtype=output.dtype))
    manager.wait()
    assert [output.tolist() for output in gathered] == [[0, 1, 2]] * 2

    scattered = [torch.empty(1), torch.empty(1, dtype=torch.int32)]
    with dist._coalescing_manager(device=device):
        for output, source in zip(scattered, gathered, strict=True):
            dist.reduce_scatter_single(output, source)
    assert [output.item() for output in scattered] == [SIZE * rank] * 2

    with dist._coalescing_manager(device=device):
        for tensor in scattered:
            dist.all_reduce(tensor)
    assert [tensor.item() for tensor in scattered] == [9, 9]


def test_objects(rank):
    objects = [{"rank": r, "text": "é" * 1000 * r} for r in RANKS]
    dist.all_gather_object(gathered := [None] * SIZE, objects[rank])
    assert gathered == objects
    dist.gather_object(objects[rank], gathered := [None] * SIZE if rank == 1 else None, 1)
    assert gathered == (objects if rank == 1 else None)
    dist.broadcast_object_list(shared := [objects[rank], rank], 2)
    assert shared == [objects[2], 2]
    dist.scatter_object_list(own := [None], objects if rank == 1 else None, 1)
    assert own == [objects[rank]]
    if rank == 0:
        dist.send_object_list(objects, 2)
    if rank == 2:
        assert dist.recv_object_list(received := [None] * SIZE, 0) == 0
        assert received == objects


def test_tags_match_in_any_order(rank):
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    works = [dist.isend(torch.full((1000,), tag), after, tag=tag) for tag in (1, 2, 3)]
    for tag in (3, 1, 2):
        dist.irecv(tensor := torch.full((1000,), 0), before, tag=tag).wait()
        assert tensor.eq(tag).all()
    for work in works:
        work.wait()


def test_receive_from_any_source(rank):
    if rank:
        dist.send(torch.tensor([rank]), 0, tag=7)
        return
    tensor = torch.tensor([0])
    assert {(dist.recv(tensor, tag=7), tensor.item()) for _ in range(2)} == {(1, 1), (2, 2)}


def test_batch_isend_irecv(rank):
    received = [torch.empty(1) for _ in RANKS]
    ops = [dist.P2POp(dist.irecv, received[r], r) for r in RANKS]
    ops += [dist.P2POp(dist.isend, torch.tensor([10.0 * rank + r]), r) for r in RANKS]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert torch.cat(received).tolist() == [10 * r + rank for r in RANKS]


def test_a_message_that_does_not_fit_fails_only_its_receive(rank):
    if rank == 0:
        dist.send(torch.ones(3), 1)
        dist.send(torch.ones(1), 1)
    if rank == 1:
        tensor = torch.arange(4.0)[::2]
        with pytest.raises(dist.DistBackendError, match="VB_ERR_MISMATCH"):
            (work := dist.irecv(tensor, 0)).wait()
        with pytest.raises(dist.DistBackendError, match="VB_ERR_MISMATCH"):
            work.result()
        dist.recv(tensor, 0)
        assert tensor.tolist() == [1, 2]
    dist.barrier()


def ones(*size):
    return torch.ones(size)


BAD_CALLS = {
    "CPU and CUDA tensors": lambda: dist.group.WORLD._get_backend(torch.device("cuda")).allreduce(
        [ones(1).to("meta")]
    ),
    "dense tensors": lambda: dist.group.WORLD._get_backend(torch.device("cpu")).broadcast(
        [ones(2).cpu().to_sparse()]
    ),
    "share memory": lambda: dist.all_reduce(ones(1).expand(2)),
    "band|BAND|bitwise": lambda: dist.all_reduce(ones(1), ReduceOp.BAND),
    "complex tensors take only": lambda: dist.reduce(ones(1) * 1j, 0, ReduceOp.MAX),
    "3 is not a rank": lambda: dist.broadcast(ones(1), group_src=3),
    "-1 is not a rank": lambda: dist.irecv(ones(1), group_src=-1),
    "each of the 3 ranks": lambda: dist.all_gather([ones(1)], ones(1)),
    "3 times the elements": lambda: dist.all_gather_single(ones(4), ones(1)),
    "1 times the elements": lambda: dist.reduce_scatter(ones(2), [ones(1)] * SIZE),
    "one dtype": lambda: dist.reduce_scatter_single(ones(1), ones(3).double()),
    "tensor of 4 rows": lambda: dist.all_to_all_single(ones(4), ones(4)),
    r"splits \[4, -1, 0\]": lambda: dist.all_to_all_single(ones(3), ones(3), None, [4, -1, 0]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_says_why_and_harms_nothing(rank, message):
    with pytest.raises(RuntimeError, match=message):
        BAD_CALLS[message]()
    dist.all_reduce(tensor := ones(1))
    assert tensor.item() == SIZE
