"""Follows what the ranks write, and finds a wrong result or a pair of live groups there."""

import time
from dataclasses import dataclass, field
from pathlib import Path


class Finding(Exception):
    """Something that the library promises never happens."""


@dataclass
class Group:
    """One generation of one incarnation. Times are on the monotonic clock, in nanoseconds."""

    incarnation: int
    number: int
    members: int
    size: int
    first_end: int
    last_start: dict[int, int] = field(default_factory=dict)  # of a finished round, by pid

    def __str__(self) -> str:
        return f"generation {self.number} of incarnation {self.incarnation:x}"


class Journal:
    def __init__(self, path: Path) -> None:
        path.touch()
        self.stream = path.open()
        self.unfinished_line = ""
        self.groups: dict[tuple[int, int], Group] = {}
        self.incarnations: dict[int, int] = {}  # when each first finished a round
        self.rounds = 0

    def read(self) -> None:
        *lines, self.unfinished_line = (self.unfinished_line + self.stream.read()).split("\n")
        for line in lines:
            self.take(line)

    def take(self, line: str) -> None:
        if line.startswith("wrong"):
            raise Finding(line)
        incarnation, number, members, size, pid, start, end = map(int, line.split())
        group = self.groups.setdefault(
            (incarnation, number), Group(incarnation, number, members, size, end)
        )
        if group.members != members:
            raise Finding(f"two memberships finished a round as {group}")
        group.first_end = min(group.first_end, end)
        group.last_start[pid] = start
        self.incarnations[incarnation] = min(self.incarnations.get(incarnation, end), end)
        self.rounds += 1

    def check_order(self) -> None:
        """No group may start and finish a round once a newer one has finished one."""
        newest_first = sorted(
            self.groups.values(),
            key=lambda g: (self.incarnations[g.incarnation], g.number),
            reverse=True,
        )
        earliest = None
        for group in newest_first:
            if earliest and max(group.last_start.values()) > earliest.first_end:
                raise Finding(f"{group} ran after {earliest} had")
            if not earliest or group.first_end < earliest.first_end:
                earliest = group

    def working_since(self, since: int) -> list[int]:
        """The pids of a group all of whose members have done a round since then, or none."""
        self.read()
        for group in reversed(self.groups.values()):
            pids = [pid for pid, start in group.last_start.items() if start > since]
            if len(pids) == group.size:
                return pids
        return []


def now() -> int:
    return time.monotonic_ns()
