"""Runs bench.c for Verbena and its peers in turns, and prints medians and ratios."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import truediv
from pathlib import Path
from statistics import geometric_mean, median

import chart
from contestants import Contestant, all_peers, on_other_build, open_mpi, verbena

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
RUN_SECONDS_MAX = 300
PACKET_COUNTER = "/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts"


def on_one_host() -> list[Contestant]:
    return [verbena(), *all_peers()]


def bf16_and_fp32() -> list[Contestant]:
    return [replace(verbena(), name="bf16", dtype="bf16"), replace(verbena(), name="our fp32")]


def oversubscribed() -> list[Contestant]:
    return [verbena(), open_mpi()]


def over_tcp() -> list[Contestant]:
    return [
        verbena().using(VERBENA_TRANSPORT="tcp"),
        open_mpi().using(OMPI_MCA_pml="ob1", OMPI_MCA_btl="tcp,self"),
    ]


def over_soft_roce() -> list[Contestant]:
    ucx = open_mpi().using(
        OMPI_MCA_pml="ucx",
        OMPI_MCA_pml_ucx_tls="any",
        OMPI_MCA_pml_ucx_devices="any",
        UCX_TLS="rc_verbs,ud_verbs,self",
        UCX_NET_DEVICES="rxe0:1",
        UCX_IB_GID_INDEX="1",
    )
    both = [verbena().using(VERBENA_TRANSPORT="verbs"), replace(ucx, name=f"{ucx.name} + UCX")]
    return [contestant.using(BENCH_PACKET_COUNTER=PACKET_COUNTER) for contestant in both]


@dataclass(frozen=True)
class Case:
    title: str
    contestants: Callable[[], list[Contestant]] = on_one_host  # ours first
    operation: str = "allreduce"
    memory: str = "pool"
    placement: str = "out-of-place"
    ranks: int = 2
    sizes: tuple[int, ...] = SIZES


CORES = len(os.sched_getaffinity(0))
CASES = {
    "allreduce": Case("allreduce, pool buffers"),
    "in-place": Case("allreduce in place, pool buffers", placement="in-place"),
    "bf16": Case("allreduce of as many bytes of bf16", bf16_and_fp32, sizes=SIZES[2:]),
    "malloc": Case("allreduce, malloc buffers", memory="malloc"),
    **{
        operation: Case(f"{operation}, pool buffers", operation=operation)
        for operation in ("broadcast", "allgather", "reduce_scatter", "alltoall")
    },
    "crowded": Case(
        f"allreduce on {CORES} cores", oversubscribed, ranks=4 * CORES, sizes=SIZES[:5]
    ),
    "tcp": Case("allreduce over loopback TCP", over_tcp, sizes=SIZES[:5]),
    "softroce": Case("allreduce over emulated Soft-RoCE", over_soft_roce, sizes=SIZES[:4]),
}

# For each size, what each turn gave.
Samples = dict[int, list[float]]


def label(size: int) -> str:
    return (
        f"{size // MIB} MiB"
        if size >= MIB
        else f"{size // KIB} KiB"
        if size >= KIB
        else f"{size} B"
    )


def run_once(case: Case, contestant: Contestant, seconds: float) -> list[list[float]]:
    """A row for each size: the size, nanoseconds, and packets where they are counted."""
    command = [*contestant.launcher, "-n", case.ranks, contestant.program, case.operation]
    command += [case.memory, case.placement, contestant.dtype, seconds, *case.sizes]
    result = subprocess.run(
        ["timeout", str(RUN_SECONDS_MAX), *map(str, command)],
        env=os.environ | contestant.environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    rows = [line.split() for line in result.stdout.splitlines() if line[:1].isdigit()]
    if result.returncode or len(rows) != len(case.sizes):
        sys.exit(f"compare: {contestant.name} failed:\n{result.stdout}{result.stderr}")
    return [[float(word) for word in row] for row in rows]


def print_table(heading: list[str], rows: list[list[str]]) -> None:
    print()
    for row in (heading, ["---"] * len(heading), *rows):
        cells = (cell.rjust(max(len(top), 9)) for cell, top in zip(row, heading, strict=True))
        print(f"| {' | '.join(cells)} |")


def measure(case: Case, turns: int, seconds: float, against: Path | None) -> chart.Panel:
    contestants = case.contestants()
    if against:
        contestants[1:] = [on_other_build(contestants[0], against.absolute())]
    names = [contestant.name for contestant in contestants]
    times: dict[str, Samples] = {name: {size: [] for size in case.sizes} for name in names}
    packets: dict[str, Samples] = {name: {size: [] for size in case.sizes} for name in names}
    for turn in range(turns):
        first = turn % len(contestants)
        for contestant in contestants[first:] + contestants[:first]:
            for size, nanoseconds, *counted in run_once(case, contestant, seconds):
                times[contestant.name][int(size)].append(nanoseconds / 1000)
                packets[contestant.name][int(size)] += counted

    medians = {name: {size: median(turn) for size, turn in times[name].items()} for name in names}
    ours, *peers = names
    # Ratios are taken within a turn, since a shared machine changes its pace between turns.
    leads = {
        peer: {
            size: median(map(truediv, times[peer][size], times[ours][size])) for size in case.sizes
        }
        for peer in peers
    }
    ratios = {size: min(leads[peer][size] for peer in peers) for size in case.sizes}
    print(f"\n## {case.title}, {case.ranks} ranks")
    print_table(
        ["size", *(f"{name}, µs" for name in names), "best peer ÷ ours"],
        [
            [label(size), *(f"{medians[name][size]:.2f}" for name in names), f"{ratio:.2f}"]
            for size, ratio in ratios.items()
        ],
    )
    print(
        f"\ngeometric mean {geometric_mean(ratios.values()):.2f}, least {min(ratios.values()):.2f}",
        flush=True,
    )
    if packets[ours][case.sizes[0]]:
        print_table(
            ["size", *(f"{name}, packets" for name in names)],
            [
                [label(size), *(f"{median(packets[name][size]):.1f}" for name in names)]
                for size in case.sizes
            ],
        )
    return {peer: {label(size): lead for size, lead in leads[peer].items()} for peer in peers}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/compare", description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help=f"from {', '.join(CASES)}; by default all but the last",
    )
    parser.add_argument("--turns", type=int, default=9, help="runs of each library (9)")
    parser.add_argument("--seconds", type=float, default=0.05, help="for each size in a run (0.05)")
    parser.add_argument(
        "--svg",
        type=Path,
        default=Path("build/compare/compare.svg"),
        help="where the chart goes (%(default)s)",
    )
    parser.add_argument(
        "--against",
        type=Path,
        metavar="BUILD",
        help="the build folder of another checkout, to compare with in place of MPI",
    )
    options = parser.parse_args()
    names = options.cases or [name for name in CASES if name != "softroce"]
    for name in names:
        if name not in CASES:
            parser.error(f'"{name}" is not a case')
    if options.turns < 1:
        parser.error("--turns must be 1 or more")
    if options.against and not (options.against / "lib/libverbena.so").exists():
        parser.error(f"{options.against} has no lib/libverbena.so")

    if "softroce" in names and not Path(PACKET_COUNTER).exists():
        if len(names) > 1:
            parser.error("softroce runs in a guest, so name it alone")
        over_soft_roce()  # builds here, where it is quick
        cache = f"XDG_CACHE_HOME={os.environ.get('XDG_CACHE_HOME', Path.home() / '.cache')}"
        os.execv(
            "scripts/softroce", ["scripts/softroce", "env", cache, sys.executable, "-B", *sys.argv]
        )

    panels = {
        CASES[name].title: measure(CASES[name], options.turns, options.seconds, options.against)
        for name in names
    }
    if "softroce" not in names:  # a guest's files go with it
        options.svg.write_text(chart.draw(panels), encoding="utf-8")
        print(f"\nThe chart is in {options.svg}.")


if __name__ == "__main__":
    main()
