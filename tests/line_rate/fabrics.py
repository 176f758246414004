"""The modelled targets for a rail that is lost, and for a job of many ranks."""

import resource
from collections.abc import Iterator
from dataclasses import replace

from case import MIB, Case, run, size_text
from targets import Row

FOUR_RAILS = Case(ranks=2, hosts=2, rails=4, rate=100, scenario="rail_loss")
CROWD = Case("alltoall", 256 * 64, ranks=256, hosts=256, rails=8, threads=1, flows=4, exact=True)
PROJECTED_RANKS = 16384
BUSY_LINKS = 64  # that the projection takes to have become wide


def rail_rows() -> Iterator[Row]:
    outcome = run(FOUR_RAILS)
    names = ("allreduce, one of four rails lost", "allreduce, that rail back")
    for name, call, target in zip(names, outcome.later, (0.7, 0.98), strict=True):
        share = outcome.repeated.time / call.time
        yield Row(name, f"{share:.1%} of before", f"{target:.0%}", share >= target, FOUR_RAILS)


def crowd_rows() -> Iterator[Row]:
    """Every pair of ranks is linked, all at once, and each command really takes its 0.5 ms."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    case = replace(CROWD, algo="direct", scenario="crowd")
    full, half = run(case), run(replace(case, ranks=128, hosts=128))
    figure = f"{full.queue_pairs} QPs, {full.completion_queues} CQs"
    yield Row("first alltoall, 256 ranks, 8 rails", figure, "runs", True, case)

    wide = replace(CROWD, ranks=8, hosts=8)
    eight, seven = run(wide), run(replace(wide, ranks=7, hosts=7))

    def project(count: str) -> float:
        def of(outcome: object) -> float:
            return float(getattr(outcome, count))

        narrow_links = (of(full) - of(half)) / 128 * (PROJECTED_RANKS - 256)
        return of(full) + narrow_links + BUSY_LINKS * (of(eight) - of(seven))

    pinned, queue_pairs = project("pinned_bytes"), project("queue_pairs")
    name = f"projected to {PROJECTED_RANKS:,} ranks"
    yield Row(f"{name}, pinned", size_text(pinned), "256 MiB", pinned < 256 * MIB, case)
    yield Row(f"{name}, queue pairs", f"{queue_pairs:,.0f}", "65,536", queue_pairs <= 65536, case)


def small_allreduce_row() -> Row:
    """With a narrow link to every rank, against links that are wide from the start."""
    case = replace(CROWD, ranks=16, hosts=16, algo="doubling", scenario="crowd")
    narrow, wide = (run(replace(case, flows=flows)).later[-1].time for flows in (4, 1))
    figure = f"{wide / narrow:.1%} of wide links"
    return Row("8-byte allreduce on narrow links", figure, "95%", wide / narrow >= 0.95, case)


def rows() -> Iterator[Row]:
    yield from rail_rows()
    yield small_allreduce_row()
    yield from crowd_rows()
