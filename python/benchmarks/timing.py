"""Times actions in turns within the same processes, and prints their ratios beside targets."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

KIB, MIB = 1 << 10, 1 << 20
TURN_SECONDS = 0.1

Action = Callable[[], object]


def seconds_each(action: Action, repeats: int) -> float:
    """On the slower rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / repeats


def medians(actions: list[Action], turns: int, turn_seconds: float = TURN_SECONDS) -> list[float]:
    """Every other round goes backwards, so that no action always follows the same one."""
    for action in actions:
        seconds_each(action, 3)
    repeats = [max(1, int(turn_seconds / seconds_each(action, 3))) for action in actions]
    times: list[list[float]] = [[] for _ in actions]
    order = list(range(len(actions)))
    for _ in range(turns):
        for index in order:
            times[index].append(seconds_each(actions[index], repeats[index]))
        order.reverse()
    return [statistics.median(each) for each in times]


def show(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def report(case: str, theirs: float, ours: float, target: float) -> bool:
    met = theirs / ours >= target
    show(
        f"| {case} | {theirs * 1e6:,.1f} | {ours * 1e6:,.1f} | {theirs / ours:.2f} | {target} | "
        f"{'met' if met else 'MISSED'} |"
    )
    return met


def size_name(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size // unit} {name}"
