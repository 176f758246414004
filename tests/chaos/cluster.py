"""Nodes made of network namespaces around one router, each with a launcher."""

import subprocess
from collections.abc import Iterable
from pathlib import Path

NODES = 3
RANKS_PER_NODE = 2
ROUTER = "192.0.2.254"


def address(node: int) -> str:
    return f"192.0.2.{node + 1}"


def children(pid: int) -> list[int]:
    listing = subprocess.run(
        ["ps", "-o", "pid=", "--ppid", str(pid)], capture_output=True, check=False
    )
    return [int(word) for word in listing.stdout.split()]


def processes() -> set[int]:
    return {int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit()}


def measure(pid: int) -> dict[str, int]:
    folder = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    return {
        "descriptors": len(list((folder / "fd").iterdir())),
        "threads": int(status["Threads"]),
        "mappings": len((folder / "maps").read_text().splitlines()),
        "KiB of heap": int(status.get("RssAnon", "0").split()[0]),
        "KiB of shared memory": int(status.get("RssShmem", "0").split()[0]),
    }


def configure(commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)


class Cluster:
    def __init__(self) -> None:
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        # What is sent to a node that is unplugged gets no answer, not even an error.
        configure(f"address add {ROUTER} dev lo\nroute add blackhole 192.0.2.0/24\n")
        self.unheard: dict[int, set[int]] = {node: set() for node in range(NODES)}
        self.holders: dict[int, subprocess.Popen[bytes]] = {}
        self.launchers: dict[int, subprocess.Popen[bytes]] = {}
        for node in range(NODES):
            self.add_node(node)

    def add_node(self, node: int) -> None:
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
        )
        assert holder.stdout
        holder.stdout.readline()
        self.holders[node] = holder
        configure(
            f"link add port{node} type veth peer name eth0 netns {holder.pid}\n"
            f"link set port{node} up\nroute add {address(node)} dev port{node}\n"
        )
        self.feed(
            node,
            ["ip", "-batch", "-"],
            f"link set lo up\naddress add {address(node)} peer {ROUTER} dev eth0\n"
            f"link set eth0 up\nroute add 192.0.2.0/24 via {ROUTER}\n",
        )

    def unplug(self, node: int) -> None:
        """Nothing more comes from the node, not even a FIN. add_node brings a blank one back."""
        subprocess.run(["ip", "link", "delete", f"port{node}"], check=True)

    def inside(self, node: int, command: list[str]) -> list[str]:
        return ["nsenter", "--target", str(self.holders[node].pid), "--net", *command]

    def feed(self, node: int, command: list[str], text: str) -> None:
        subprocess.run(self.inside(node, command), input=text, text=True, check=True)

    def launch(self, node: int, command: list[str], log_path: Path) -> None:
        with log_path.open("a") as log:
            self.launchers[node] = subprocess.Popen(
                self.inside(node, command), stdout=log, stderr=log
            )

    def ranks(self, node: int) -> list[int]:
        keepers = children(self.launchers[node].pid)
        return [rank for keeper in keepers for rank in children(keeper)]

    def deafen(self, node: int, others: Iterable[int]) -> None:
        """The router drops what those others send to the node, and nothing else."""
        old, new = self.unheard[node], set(others)
        self.unheard[node] = new
        configure(
            "".join(
                f"rule {verb} from {address(other)} to {address(node)} blackhole\n"
                for verb, senders in (("add", new - old), ("delete", old - new))
                for other in senders
            )
        )

    def filter(self, node: int, rules: str) -> None:
        chain = f"chain input {{ type filter hook input priority 0; {rules} }}"
        self.feed(node, ["nft", "-f", "-"], f"flush ruleset\ntable ip chaos {{\n{chain}\n}}\n")
