"""Kills, stops and cuts off the ranks of an elastic job, and checks that it comes to no harm."""

import argparse
import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from cluster import NODES, RANKS_PER_NODE, Cluster, address, measure, processes
from journal import Finding, Journal, now

SIZE = NODES * RANKS_PER_NODE
HANG_SECONDS = 60
POLL_SECONDS = 0.02
LAST_LINES = 20
CRASH = re.compile(r"(killed by signal (?!9 |15 )|SUMMARY: \w+Sanitizer|: runtime error: ).*")
# A leak shows only in a process that lives long, so one node is spared for this many faults.
SPARED_FAULTS = 100
# Over the most that any process had at the start: roles move, and links are made on first use.
SLACK = {
    "descriptors": 12,
    "threads": 1,
    "mappings": 24,
    "KiB of heap": 4096,
    "KiB of shared memory": 16384,
}


def send(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class Chaos:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.random = random.Random(options.seed)
        self.heartbeat: float = options.heartbeat_ms / 1000
        self.on_verbs: bool = options.verbs
        self.folder = folder
        self.journal = Journal(folder / "journal")
        self.logs = [self.log_path(node).open("a+", errors="replace") for node in range(NODES)]
        self.cluster = Cluster()
        self.bystanders = processes()
        self.command: list[str] = []
        self.limits: dict[str, int] = {}
        self.spared = 0
        self.faults = [
            self.kill_rank,
            self.stop_rank,
            self.kill_node,
            self.cut_off_node,
            self.kill_while_reforming,
            self.stop_node,
            self.cut_one_way,
            self.kill_while_stopped,
            self.split_all,
            self.kill_while_cut_off,
            self.restart_launcher,
        ]

    def log_path(self, node: int) -> Path:
        return self.folder / f"node{node}.log"

    def await_condition(self, complaint: Callable[[], str]) -> None:
        """Returns once the complaint is empty."""
        deadline = time.monotonic() + HANG_SECONDS
        while text := complaint():
            if time.monotonic() > deadline:
                raise Finding(f"after {HANG_SECONDS} s, {text}")
            time.sleep(POLL_SECONDS)

    def await_group(self, fits: Callable[[list[int]], bool], hang: str) -> None:
        since = now()

        def complaint() -> str:
            for node, launcher in self.cluster.launchers.items():
                if launcher.poll() is not None:
                    raise Finding(f"the launcher of node {node} ended with {launcher.returncode}")
            return "" if fits(self.journal.working_since(since)) else hang

        self.await_condition(complaint)

    def await_whole(self) -> None:
        self.await_group(lambda pids: len(pids) == SIZE, "the job is not whole again")
        self.journal.check_order()

    def pause(self, heartbeats: float) -> None:
        time.sleep(self.random.uniform(0, heartbeats * self.heartbeat))

    def hold(self, absent: list[int]) -> None:
        """Lets a fault last for about the timeout, or until the others have gone on."""
        if self.random.random() < 0.4:
            self.pause(1.5)
            return
        self.await_group(
            lambda pids: bool(pids) and set(pids).isdisjoint(absent),
            f"the others have not gone on without {absent}",
        )
        self.pause(0.3)

    def pick_node(self) -> int:
        return self.random.choice([node for node in range(NODES) if node != self.spared])

    def pick_ranks(self, count: int) -> list[int]:
        ranks = [r for n in range(NODES) if n != self.spared for r in self.cluster.ranks(n)]
        return self.random.sample(ranks, min(count, len(ranks)))

    def isolate(self, node: int) -> None:
        others = [other for other in range(NODES) if other != node]
        self.cluster.deafen(node, others)
        for other in others:
            self.cluster.deafen(other, [node])

    def heal(self) -> None:
        for node in range(NODES):
            self.cluster.deafen(node, [])

    def stop(self, pids: list[int]) -> None:
        send(pids, signal.SIGSTOP)
        self.hold(pids)
        send(pids, signal.SIGCONT)

    def kill_rank(self) -> None:
        send(self.pick_ranks(1), signal.SIGKILL)

    def kill_node(self) -> None:
        send(self.cluster.ranks(self.pick_node()), signal.SIGKILL)

    def kill_while_reforming(self) -> None:
        for pid in self.pick_ranks(3):
            send([pid], signal.SIGKILL)
            time.sleep(self.random.uniform(0, 0.01))

    def kill_all(self) -> None:
        send([pid for node in range(NODES) for pid in self.cluster.ranks(node)], signal.SIGKILL)

    def restart_launcher(self) -> None:
        """As a pod is: its new ranks cannot know that they replace any."""
        node = self.pick_node()
        ranks = set(self.cluster.ranks(node))
        self.cluster.launchers[node].kill()
        self.cluster.launchers[node].wait()
        self.await_condition(lambda: "ranks outlive their launcher" if ranks & processes() else "")
        self.pause(0.5)
        self.cluster.launch(node, self.command, self.log_path(node))

    def stop_rank(self) -> None:
        self.stop(self.pick_ranks(1))

    def stop_node(self) -> None:
        self.stop(self.cluster.ranks(self.pick_node()))

    def kill_while_stopped(self) -> None:
        sleeper, victim = self.pick_ranks(2)
        send([sleeper], signal.SIGSTOP)
        self.pause(0.5)
        send([victim], signal.SIGKILL)
        self.stop([sleeper])

    def cut_off_node(self) -> None:
        node = self.pick_node()
        absent = self.cluster.ranks(node)
        self.isolate(node)
        self.hold(absent)
        self.heal()

    # The last three may leave no quorum, or no way to tell who is at fault. They end by the clock.

    def cut_one_way(self) -> None:
        node = self.pick_node()
        self.cluster.deafen(node, [(node + self.random.randrange(1, NODES)) % NODES])
        self.pause(3)
        self.heal()

    def split_all(self) -> None:
        for node in range(NODES):
            self.cluster.deafen(node, set(range(NODES)) - {node})
        self.pause(3)
        self.heal()

    def kill_while_cut_off(self) -> None:
        self.isolate(self.pick_node())
        self.pause(1.5)
        self.kill_rank()
        self.pause(1.5)
        self.heal()

    def usage(self) -> dict[int, dict[str, int]]:
        found = {}
        for pid in processes() - self.bystanders:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                found[pid] = measure(pid)
        return found

    def leak(self) -> str:
        usage = self.usage()
        if len(usage) > SIZE + 2 * NODES:
            return f"the job has {len(usage)} processes"
        for pid, amounts in usage.items():
            for what, amount in amounts.items():
                if amount > self.limits[what]:
                    return f"pid {pid} has {amount} {what}, over the limit of {self.limits[what]}"
        return ""

    def check_logs(self) -> None:
        """A rank that crashes is replaced like any other, so only its launcher's log shows it."""
        for node, log in enumerate(self.logs):
            if crash := CRASH.search(log.read()):
                raise Finding(f"on node {node}: {crash[0]}")

    def start(self, build: Path) -> None:
        os.environ["VERBENA_TOKEN"] = os.urandom(16).hex()
        os.environ["VERBENA_HEARTBEAT_TIMEOUT_MS"] = str(round(self.heartbeat * 1000))
        os.environ["VERBENA_LAST_CALL_MS"] = "1"
        if self.on_verbs:
            os.environ["VERBENA_TRANSPORT"] = "shm,verbs"
        command = [str(build / "bin/verbena"), "run", "--no-bind", "-n", str(RANKS_PER_NODE)]
        # With a minimum of one node, only the quorum keeps a node that is cut off from going on.
        command += ["--nnodes", f"1:{NODES}", "--max-restarts", "1000000"]
        command += ["--rdzv-endpoint", f"{address(0)}:29400", "--job-id", "chaos"]
        command += [str(build / "tests/chaos-rank")]
        command += [str(self.folder / name) for name in ("journal", "end")]
        self.command = command
        for node in range(NODES - 1):
            self.cluster.launch(node, command, self.log_path(node))
        self.await_group(lambda pids: len(pids) == SIZE - RANKS_PER_NODE, "the job does not start")
        self.cluster.launch(NODES - 1, command, self.log_path(NODES - 1))
        self.await_whole()
        if len(self.journal.incarnations) > 1:
            raise Finding("the job has started anew, and has not grown")
        # By then, sizes have varied enough for the usual links and buffers to exist.
        enough = self.journal.rounds + 50 * SIZE
        self.await_group(lambda _: self.journal.rounds >= enough, "the job makes no progress")
        usage = self.usage().values()
        self.limits = {what: max(each[what] for each in usage) + SLACK[what] for what in SLACK}

    def inject(self, count: int) -> None:
        deck: list[Callable[[], None]] = []
        for number in range(count):
            if number % SPARED_FAULTS == 0:
                self.spared = self.random.randrange(NODES)
                deck += [self.kill_all] if number else []
            deck = deck or self.random.sample(self.faults, len(self.faults))
            fault, start = deck.pop(), time.monotonic()
            print(f"{number + 1}: {fault.__name__.replace('_', ' ')}", end="", flush=True)
            for node in range(NODES):
                with self.log_path(node).open("a") as log:
                    print(f"== fault {number + 1}, {fault.__name__}", file=log)
            fault()
            self.await_whole()
            self.await_condition(self.leak)
            self.check_logs()
            print(f", whole after {time.monotonic() - start:.2f} s", flush=True)

    def finish(self) -> None:
        (self.folder / "end").touch()
        launchers = self.cluster.launchers.values()
        self.await_condition(
            lambda: (
                "a launcher has not ended" if None in [each.poll() for each in launchers] else ""
            )
        )
        self.check_logs()
        if any(launcher.returncode for launcher in launchers):
            raise Finding(f"the launchers ended with {[each.returncode for each in launchers]}")
        if left := processes() - self.bystanders:
            raise Finding(f"processes {sorted(left)} outlived their launchers")
        self.journal.read()
        self.journal.check_order()


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="chooses the faults and their victims")
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--heartbeat-ms", type=int, default=1000, help="the heartbeat timeout")
    parser.add_argument("--verbs", action="store_true", help="runs in a Soft-RoCE guest")
    options = parser.parse_args()
    if options.faults < 1 or options.heartbeat_ms < 1:
        parser.error("--faults and --heartbeat-ms must be at least 1")
    if "ISOLATED_FOR_VERBENA" not in os.environ:
        parser.error("this changes the network that it runs in; start it through scripts/chaos")

    build = Path(os.environ.get("BUILD", "build"))
    folder = Path(tempfile.mkdtemp(prefix="verbena-chaos-"))
    chaos = Chaos(options, folder)
    try:
        chaos.start(build)
        chaos.inject(options.faults)
        chaos.finish()
    except Finding as finding:
        print(
            f"\nFAILED with seed {options.seed}: {finding}\nThe logs are in {folder}.", flush=True
        )
        for node, launcher in chaos.cluster.launchers.items():
            lines = chaos.log_path(node).read_text(errors="replace").splitlines()
            print(f"\nAs node {node} sees it:", *lines[-LAST_LINES:], sep="\n", flush=True)
            status = [str(build / "bin/verbena"), "status", str(launcher.pid)]
            subprocess.run(chaos.cluster.inside(node, status), check=False)
        return 1
    shutil.rmtree(folder)
    journal = chaos.journal
    print(
        f"Survived: faults {options.faults}, generations {len(journal.groups)}, "
        f"incarnations {len(journal.incarnations)}, checked rounds {journal.rounds}."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
