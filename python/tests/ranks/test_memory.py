"""The pool, dumps and statistics."""

import os

import pytest
import torch
import torch.distributed as dist
import verbena.torch
from torch.utils.data import DataLoader, TensorDataset


def counter(name):
    return verbena.torch.counters()[name]


def test_empty_is_like_torchs_but_in_the_pool(fresh_rank):
    before = counter("pool_bytes_in_use")
    tensor = verbena.torch.empty(3, 256, dtype=torch.float16, requires_grad=True)
    assert (tensor.shape, tensor.dtype, tensor.requires_grad) == ((3, 256), torch.float16, True)
    assert verbena.torch.is_in_pool(tensor[1]) and not verbena.torch.is_in_pool(tensor + 1)
    assert counter("pool_bytes_in_use") >= before + tensor.nbytes
    del tensor
    assert counter("pool_bytes_in_use") == before

    assert [verbena.torch.empty(size).shape for size in ((), 0, [2, 0])] == [(), (0,), (2, 0)]
    assert verbena.torch.empty(1).fill_(7).resize_(1 << 16)[0] == 7
    with pytest.raises(RuntimeError, match="negative"):
        verbena.torch.empty(-1)
    with pytest.raises(RuntimeError, match="none on meta"):
        verbena.torch.empty(1, device="meta")
    with pytest.raises(torch.OutOfMemoryError):
        verbena.torch.empty(1 << 44)


def test_pool_tensors_move_without_a_copy(fresh_rank):
    staged = []
    for make in (verbena.torch.empty, torch.empty):
        tensor, before = make(1 << 20).fill_(1), counter("staged_bytes")
        dist.all_reduce(tensor)
        assert tensor.eq(3).all()
        staged.append(counter("staged_bytes") - before)
    assert staged[0] == 0 < staged[1]


def test_buffers_come_from_ordinary_memory_once_the_pool_is_full(monkeypatch):
    monkeypatch.setenv("VERBENA_POOL_LIMIT", "16M")
    monkeypatch.setenv("VERBENA_POOL_WAIT_MS", "0")
    dist.init_process_group("verbena")
    cpu = torch.device("cpu")
    backend = dist.group.WORLD._get_backend(cpu)
    counts = (1 << 10, 1 << 23, 1 << 10)
    buffers = [backend.allocate_tensor(count, dtype=torch.float32, device=cpu) for count in counts]
    assert [verbena.torch.is_in_pool(buffer) for buffer in buffers] == [True, False, False]
    assert [buffer.numel() for buffer in buffers] == list(counts)
    dist.destroy_process_group()


def test_pool_tensors_outlive_the_process_group(fresh_rank):
    tensor = verbena.torch.empty(1 << 18).fill_(1)
    dist.destroy_process_group()
    assert tensor.add_(1).eq(2).all()
    with pytest.raises(RuntimeError, match="no process group"):
        verbena.torch.empty(1)
    dist.init_process_group("verbena")
    dist.all_reduce(tensor)
    assert tensor.eq(6).all()


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
@pytest.mark.parametrize("batch_size", [2, None])
def test_forked_loaders_read_pool_tensors(fresh_rank, batch_size):
    data = verbena.torch.empty(8).copy_(torch.arange(8))
    loader = DataLoader(
        TensorDataset(data), batch_size, num_workers=2, multiprocessing_context="fork"
    )
    seen = 0
    for (batch,) in loader:
        dist.all_reduce(part := batch.sum())
        seen += part.item()
    assert seen == 3 * 28 and data.tolist() == list(range(8))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_childs_collectives_fail(fresh_rank):
    if (child := os.fork()) == 0:
        try:
            dist.barrier()
        except RuntimeError as error:
            dist.destroy_process_group()
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()


def test_dumps_show_a_tensors_name(fresh_rank, tmp_path):
    tensor = verbena.torch.empty(10, name="embedding table")
    verbena.torch.dump_memory(path := tmp_path / "pool.pb")
    assert b"embedding table" in verbena.torch.memory_dump()
    assert b"embedding table" in path.read_bytes()
    with pytest.raises(RuntimeError, match="No such file"):
        verbena.torch.dump_memory(tmp_path / "missing" / "pool.pb")
    del tensor


@pytest.mark.skipif(torch.__version__ < "2.12", reason="record_comm came later")
def test_a_step_records_its_operations(monkeypatch, tmp_path):
    monkeypatch.setenv("VERBENA_STEP_STATS", str(tmp_path))
    dist.init_process_group("verbena")
    with pytest.raises(ZeroDivisionError), verbena.torch.step(1):
        raise ZeroDivisionError
    with verbena.torch.step(2), dist.record_comm("the loss"):
        dist.all_reduce(torch.ones(1))
    assert b"the loss" in verbena.torch.step_stats()
    assert verbena.torch.step_stats() in verbena.torch.step_stats(run_metadata=True)
    with verbena.torch.step(3):
        dist.all_reduce(torch.ones(1), group=dist.new_group(group_desc="tensor_parallel"))
    assert b"group_name=tensor_parallel" in verbena.torch.step_stats()
    dist.destroy_process_group()
    assert list(tmp_path.glob("*.step_stats.pb"))
