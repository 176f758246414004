"""What the elastic tests train, and how one undisturbed process would end."""

import pytest
import torch
import torch._dynamo  # or each fork would, for its first optimizer
import torch.distributed as dist
from team import SECONDS


class Loader:
    """Deals each batch of 12 samples out to the ranks."""

    def __init__(self):
        self.position = 0

    def take(self):
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.position += 12
        return list(range(self.position - 12 + rank, self.position, size))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def samples(numbers, *shape):
    seeded = (torch.Generator().manual_seed(number) for number in numbers)
    return torch.stack([torch.randn(shape, generator=g, dtype=torch.float64) for g in seeded])


def linear_layers(seed, device="cpu"):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    return model.to(device, torch.float64)


def with_adam(model, kind=torch.optim.Adam, **options):
    optimizer = kind(model.parameters(), lr=0.01, **options)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def learn(module, optimizer, schedule, inputs):
    optimizer.zero_grad()
    module(inputs).square().mean().backward()
    optimizer.step()
    schedule.step()


def weights_of(model):
    whole = (w.full_tensor() if hasattr(w, "full_tensor") else w for w in model.parameters())
    return torch.cat([weight.flatten() for weight in whole]).tolist()


def undisturbed(model, steps, *shape):
    loader, parts = Loader(), with_adam(model)
    for _ in range(steps):
        learn(*parts, samples(loader.take(), *shape))
    return pytest.approx(weights_of(model), abs=1e-7)


class Hiccup(Exception):
    pass


def all_reduce_that_fails(team, here):
    """It ends well on the other rank, and then the generation fails."""
    dist.all_reduce(torch.ones(1))
    if here:
        assert team.may_join.wait(SECONDS)
        dist.group.WORLD.abort()
        dist.all_reduce(torch.ones(1))
    team.may_join.set()


class WithoutHooks:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        if "hook" in name:
            raise AttributeError(name)
        return getattr(self.optimizer, name)
