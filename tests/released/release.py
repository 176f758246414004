"""Where the release's files and today's build are, and how to run the command."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RELEASE = ROOT / "tests/released/0.1.0"
BUILD = ROOT / os.environ.get("BUILD", "build")
VERBENA = BUILD / "bin/verbena"
# None of the caller's settings, nor a launcher's. hwloc's plugins take longer than most commands.
ENVIRONMENT = {"PATH": os.environ["PATH"], "HWLOC_PLUGINS_PATH": "/dev/null"}


def run(*words: str | Path, status: int = 0, settings: dict[str, str] | None = None) -> str:
    """Runs a command in the release's folder, and gives its output."""
    environment = ENVIRONMENT | (settings or {})
    result = subprocess.run(
        words, cwd=RELEASE, env=environment, capture_output=True, text=True, timeout=300
    )
    if result.returncode != status:
        raise AssertionError(f"{words} gave status {result.returncode}: {result.stderr}")
    return result.stdout


def sections(name: str) -> Iterator[tuple[str, list[str]]]:
    """Reads a list of the release's, in which each heading is followed by indented entries."""
    found: list[tuple[str, list[str]]] = []
    for line in (RELEASE / name).read_text().splitlines():
        if line.startswith(" "):
            found[-1][1].append(line.strip())
        elif line and not line.startswith("#"):
            found.append((line, []))
    assert found and all(entries for _, entries in found), f"{name} has an empty section"
    return iter(found)


def key_paths(value: object, prefix: str = "") -> Iterator[str]:
    """The keys of a JSON document, each in the form .results[].size."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{prefix}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            yield from key_paths(item, f"{prefix}.{key}")
