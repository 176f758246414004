"""Checks that the folders of lib/ keep their order. usage: layers.py [ROOT]"""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# From the top. A folder may include only those that come after it.
ORDER = (
    "api session coll p2p engine membership control bootstrap transport sched exec "
    "stats mem gpu reduce topo config base"
).split()
# The command and the benchmarks reach these only through verbena.h.
BEHIND_THE_API = ORDER[: ORDER.index("membership")]
# The one folder of lib/ that may include each of these.
OWNERS = {"infiniband/verbs.h": "lib/transport/verbs/", "cuda.h": "lib/gpu/"}
# How many modules, each a .c with its .h, may include each other in a circle.
LARGEST_CIRCLE = 4

COMMENT_OR_LITERAL = re.compile(r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.S)
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
ENVIRONMENT = re.compile(r"\b(getenv|secure_getenv|environ)\b")


@dataclass(frozen=True)
class Include:
    source: str
    line: int
    # From the root for a file of the project, and otherwise as it is written.
    header: str


def sources(root: Path, folder: str) -> list[str]:
    return sorted(str(path.relative_to(root)) for path in (root / folder).rglob("*.[ch]"))


def code_lines(path: Path, *, keep_literals: bool) -> Iterator[tuple[int, str]]:
    def blank(match: re.Match[str]) -> str:
        is_literal = not match[0].startswith("/")
        return match[0] if is_literal and keep_literals else "\n" * match[0].count("\n")

    return enumerate(COMMENT_OR_LITERAL.sub(blank, path.read_text()).split("\n"), start=1)


def includes(root: Path, source: str) -> Iterator[Include]:
    for line, text in code_lines(root / source, keep_literals=True):
        if match := INCLUDE.match(text):
            # Where the compiler looks, in its order.
            places = (os.path.dirname(source), "lib", "")
            paths = (os.path.normpath(os.path.join(place, match[1])) for place in places)
            header = next((path for path in paths if (root / path).is_file()), match[1])
            yield Include(source, line, header)


def layer(path: str) -> str | None:
    return path.split("/")[1] if path.startswith("lib/") else None


def is_inside_a_transport(header: str) -> bool:
    """A transport's one outer header is named after it, as in transport/shm/shm.h."""
    match = re.fullmatch(r"lib/transport/([^/]+)/(.+)", header)
    return match is not None and match[2] != f"{match[1]}.h"


def broken_rule(include: Include) -> str | None:
    own, other = layer(include.source), layer(include.header)
    if own is None:
        return f"{other}/ is behind verbena.h" if other in BEHIND_THE_API else None
    if include.header.startswith(("perf/", "tools/", "tests/")):
        return "the library must build without it"
    if own in ORDER and other in ORDER and ORDER.index(other) < ORDER.index(own):
        return f"{other}/ is above {own}/"
    if own != "transport" and is_inside_a_transport(include.header):
        return "only lib/transport/ may include a transport's inner headers"
    owner = OWNERS.get(include.header, "")
    return None if include.source.startswith(owner) else f"only {owner} may include it"


def circles(library: list[Include]) -> list[list[str]]:
    """The sets of modules in which each reaches all the others through includes."""
    uses: dict[str, set[str]] = {}
    for include in library:
        module, used = (os.path.splitext(path)[0] for path in (include.source, include.header))
        uses.setdefault(module, set()).add(used)

    def reached_from(start: str) -> set[str]:
        reached, pending = {start}, [start]
        while pending:
            found = uses.get(pending.pop(), set()) - reached
            reached |= found
            pending += found
        return reached

    reach = {module: reached_from(module) for module in uses}
    found = {frozenset(b for b in reach[a] if a in reach.get(b, ())) for a in reach}
    return sorted(sorted(circle) for circle in found)


def findings(root: Path) -> Iterator[str]:
    library = sources(root, "lib")
    if not library:
        yield f"{root}/lib has no sources"
    for folder in sorted({str(layer(source)) for source in library} - set(ORDER)):
        yield f"lib/{folder} has no place in the order of folders"

    users = sources(root, "perf") + sources(root, "tools")
    every = [include for source in library + users for include in includes(root, source)]
    for include in every:
        if rule := broken_rule(include):
            yield f"{include.source}:{include.line}: includes {include.header}, but {rule}"

    for source in library:
        for line, text in code_lines(root / source, keep_literals=False):
            if layer(source) != "config" and (match := ENVIRONMENT.search(text)):
                yield f"{source}:{line}: uses {match[1]}, but only lib/config/ may"

    for circle in circles([include for include in every if layer(include.source)]):
        if len(circle) > LARGEST_CIRCLE:
            yield f"{len(circle)} modules include each other in a circle: {' '.join(circle)}"


def main() -> int:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[2]
    found = list(findings(root))
    for finding in found:
        print(finding)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
