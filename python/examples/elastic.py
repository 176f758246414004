"""Training that survives the loss of any rank: verbena run -n 2:3 python elastic.py

Every step has the same global batch, however many ranks share it. So the final loss is that of an
undisturbed run, up to rounding.
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
import verbena.torch

BATCH = 48

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--kill-at", type=int, metavar="STEP", help="rank 0 dies in that step")
arguments = parser.parse_args()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def squared_error(module: torch.nn.Module, step: int, rank: int, size: int) -> torch.Tensor:
    inputs = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))[rank::size]
    outputs: torch.Tensor = module(inputs)
    return (outputs - inputs.mean(1, keepdim=True).sin()).square().sum()


job = verbena.torch.Elastic(model, optimizer)
is_doomed = job.next_step == 0 and dist.get_rank() == 0
for step in job.steps(arguments.steps):
    with job.step():
        rank, size = dist.get_rank(), dist.get_world_size()
        if is_doomed and step == arguments.kill_at:
            print(f"step {step}: rank 0 dies", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 0 and step % 200 == 0:
            print(f"step {step}: {size} ranks", flush=True)
        optimizer.zero_grad()
        # DDP takes the mean over the ranks.
        torch.autograd.backward(squared_error(job.wrapped, step, rank, size) * size / BATCH)
        optimizer.step()

loss = squared_error(model, arguments.steps, 0, 1).item() / BATCH
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: final loss {loss:.6f}")
job.close()
