"""Verbena beside Gloo, in turns within the same two processes: medians, ratios and targets."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from timing import KIB, MIB, Action, medians, report, show, size_name
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

SMALL = [4, 256, 4 * KIB, 16 * KIB, 64 * KIB]
LARGE = [MIB, 4 * MIB, 16 * MIB, 64 * MIB, 128 * MIB]
SPARSE_ROWS = [256, 4096, 65536]
MODEL = "6 layers of 2048×2048, batch 16"
DDP_RUNS = 5
WITHIN_15_PERCENT = 0.87
CASES = ["small", "large", "sparse", "ddp", "fsdp"]

Wrap = Callable[[torch.nn.Module], torch.nn.Module]


def all_reduce(size: int, group: dist.ProcessGroup | None) -> Action:
    tensor = torch.zeros(size // 4)  # which stay finite however often they are summed
    return lambda: dist.all_reduce(tensor, group=group)


def sparse_all_reduce(rows: int, group: dist.ProcessGroup | None) -> Action:
    """The gradient of that many lookups in an Embedding(1_000_000, 64), in no order."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    indices = torch.randint(1_000_000, (1, rows), generator=generator)
    values = torch.ones(rows, 64)
    return lambda: dist.all_reduce(
        torch.sparse_coo_tensor(indices, values, (1_000_000, 64), check_invariants=False),
        group=group,
    )


def without_communication(model: torch.nn.Module) -> torch.nn.Module:
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(None, noop_hook)
    return wrapped


def sharded(model: torch.nn.Module, process_group: dist.ProcessGroup) -> torch.nn.Module:
    mesh = DeviceMesh.from_group(process_group, "cpu")
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    return model


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6)))


def training_step(model: torch.nn.Module) -> Action:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs = torch.randn(16, 2048)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def compare_ddp(groups: list[dist.ProcessGroup], turns: int) -> list[bool]:
    """Several runs, each with a new model. A row is of the run that has the median ratio.

    The variants take turns step by step, and on the same model: where its tensors lie in memory
    can change a step's time by more than communication does. Of the DDPs around a model, only the
    one whose forward has run acts in the backward.
    """
    wraps: list[Wrap] = [partial(DistributedDataParallel, process_group=group) for group in groups]
    wraps.append(without_communication)
    models = (make_model() for _ in range(DDP_RUNS))
    runs = [
        medians([training_step(wrap(model)) for wrap in wraps], 2 * turns, turn_seconds=0)
        for model in models
    ]

    def report_median(case: str, pairs: list[tuple[float, float]], target: float) -> bool:
        pairs.sort(key=lambda pair: pair[0] / pair[1])
        ratios = ", ".join(f"{theirs / ours:.3f}" for theirs, ours in pairs)
        return report(f"{case}; median of {ratios}", *pairs[DDP_RUNS // 2], target)

    return [
        report_median(f"DDP step, {MODEL}", [(gloo, ours) for gloo, ours, _ in runs], 1.3),
        report_median(
            "the same, with a hook that sends nothing in Gloo's column",
            [(silent, ours) for _, ours, silent in runs],
            WITHIN_15_PERCENT,
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="compare-gloo", description=__doc__)
    parser.add_argument("--turns", type=int, default=9, help="for each backend and case (9)")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    if arguments.turns < 1:
        parser.error("--turns must be at least 1")

    dist.init_process_group("verbena")
    groups = [dist.new_group(backend="gloo"), dist.group.WORLD]
    if groups[0].name() != "gloo":
        parser.error("VERBENA_TORCH_DEFAULT leaves no Gloo to compare with: unset it")
    show("| case | Gloo, µs | Verbena, µs | ratio | target | |\n" + "| --- " * 6 + "|")
    met = []
    for name, sizes, target in (("small", SMALL, 10), ("large", LARGE, 2)):
        for size in sizes if name in arguments.only else []:
            gloo, ours = medians([all_reduce(size, group) for group in groups], arguments.turns)
            met.append(report(f"all_reduce, {size_name(size)}", gloo, ours, target))
    for rows in SPARSE_ROWS if "sparse" in arguments.only else []:
        gloo, ours = medians([sparse_all_reduce(rows, group) for group in groups], arguments.turns)
        met.append(report(f"sparse all_reduce, {rows:,} rows of 64", gloo, ours, 2))
    if "ddp" in arguments.only:
        met += compare_ddp(groups, arguments.turns)
    if "fsdp" in arguments.only:
        steps = [training_step(sharded(make_model(), group)) for group in groups]
        gloo, ours = medians(steps, arguments.turns)
        met.append(report(f"FSDP2 step, {MODEL}", gloo, ours, 1.3))
    show(f"{sum(met)} of {len(met)} targets met")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
