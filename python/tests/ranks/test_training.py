"""DDP, FSDP2 and DTensor against the same work in one process."""

import pytest
import torch
import torch.distributed as dist
import verbena.torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel


def make_model(device):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 200), torch.nn.Tanh(), torch.nn.Linear(200, 200), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(200, 1)).to(device)


def train(model, share=slice(None), steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for step in range(steps):
        inputs = torch.randn(12, 8, generator=torch.Generator().manual_seed(step))[share]
        inputs = inputs.to(next(model.parameters()).device)
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def own_share():
    return slice(dist.get_rank(), None, dist.get_world_size())


@pytest.fixture(scope="module")
def alone(device):
    return train(make_model(device))


@pytest.mark.parametrize("option", [None, "gradient_as_bucket_view", "find_unused_parameters"])
def test_ddp_matches_one_process(rank, device, alone, option):
    options = {option: True} if option else {}
    model = DistributedDataParallel(make_model(device), bucket_cap_mb=0.01, **options)
    torch.testing.assert_close(train(model, own_share()), alone)


def test_ddp_buckets_land_in_the_pool_by_themselves(rank, device, alone):
    in_pool = []

    def hook(group, bucket):
        in_pool.append(verbena.torch.is_in_pool(bucket.buffer()))
        return default_hooks.allreduce_hook(group, bucket)

    model = DistributedDataParallel(make_model(device), bucket_cap_mb=0.01)
    model.register_comm_hook(None, hook)
    torch.testing.assert_close(train(model, own_share()), alone)
    assert len(in_pool) > 4 and all(in_pool)
    assert b"DDP bucket" in verbena.torch.memory_dump(device)


def test_ddp_with_a_hook_that_compresses(rank, device, alone):
    model = DistributedDataParallel(make_model(device))
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    torch.testing.assert_close(train(model, own_share()), alone, rtol=0, atol=1e-3)


def test_ddp_with_a_hook_that_waits_for_collectives(rank, device, gloo, monkeypatch):
    results = []
    for group, place in ((None, device), (gloo, "cpu")):
        model = DistributedDataParallel(make_model(place), process_group=group)
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        results.append(train(model, own_share()))
        # Where there is a GPU, the hook would try to synchronise the CPU.
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    torch.testing.assert_close(*results, check_device=False)


def test_ddp_with_uneven_inputs(rank, device):
    model = DistributedDataParallel(make_model(device))
    with model.join():
        weights = train(model, own_share(), steps=1 + rank)[0].detach()
    dist.all_gather(everyones := [torch.empty_like(weights) for _ in range(3)], weights)
    assert all(torch.equal(weights, other) for other in everyones)


@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3)])
def test_fsdp2_matches_one_process(rank, device, alone, shape):
    mesh = init_device_mesh(
        device.type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :]
    )
    model = make_model(device)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    torch.testing.assert_close([part.full_tensor() for part in train(model, own_share())], alone)


@pytest.mark.parametrize("shape", [(3,), (1, 3)])
def test_fsdp2_stages_nothing(rank, shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    model = torch.nn.Sequential(torch.nn.Linear(8, 60_000), torch.nn.Linear(60_000, 3))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    before = verbena.torch.counters()
    weights = train(model, own_share(), steps=2)
    moved = {name: count - before[name] for name, count in verbena.torch.counters().items()}
    assert moved["shm_bytes"] > 1 << 22 and moved["staged_bytes"] == 0
    assert all(verbena.torch.is_in_pool(weight.grad.to_local()) for weight in weights)


def test_fsdp2_takes_a_gpus_pool_when_asked(rank, gpu, alone):
    with torch.device("cpu"):  # where the reference drew its numbers
        model = fully_shard(make_model(gpu), mesh=init_device_mesh("cuda", (3,)))
        model.set_allocate_memory_from_process_group_for_comm(True)
        weights = train(model, own_share())
    assert all(verbena.torch.is_in_pool(weight.grad.to_local()) for weight in weights)
    torch.testing.assert_close([part.full_tensor() for part in weights], alone)


def test_dtensor(rank, device):
    mesh = init_device_mesh(device.type, (3,))
    assert dist.get_backend(mesh.get_group()) == "verbena"
    left = torch.arange(35.0, device=device).view(5, 7)
    right = torch.arange(28.0, device=device).view(7, 4)
    product = distribute_tensor(left, mesh, [Shard(1)]) @ distribute_tensor(right, mesh, [Shard(0)])
    for placement in (Replicate(), Shard(0), Shard(1)):
        moved = product.redistribute(mesh, [placement])
        assert torch.equal(moved.redistribute(mesh, [Shard(0)]).full_tensor(), left @ right)
    assert distribute_tensor(left[:3], mesh, [Shard(0)]).mean().full_tensor() == 10
