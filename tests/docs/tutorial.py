"""Usage: tutorial.py PAGE BUILD

Holds the tutorial to the examples. Each `c` block must be a passage of one of them, and each
command in a `console` block must print what the block shows. Output with times or process ids in it
stands in `text` blocks, which are not run.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# The last bits of a sum depend on the algorithm and on the C library's tanh.
CHECKSUM = re.compile(r"weights \S+")


def blocks(page: str, language: str) -> list[str]:
    found = re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    if not found:
        sys.exit(f"the page has no {language} block")
    return found


def unindented(code: str) -> str:
    return "\n".join(line.strip() for line in code.splitlines())


def stale_code(page: str) -> Iterator[str]:
    sources = [unindented(path.read_text()) for path in Path("examples").glob("*.[ch]")]
    for block in blocks(page, "c"):
        if not any(unindented(block) in source for source in sources):
            yield f"no example has this code:\n{block}"


def comparable(output: str) -> list[str]:
    return sorted(CHECKSUM.sub("weights", output).splitlines())


def stale_output(page: str, folder: Path) -> Iterator[str]:
    environment = {**os.environ, "PATH": f"{folder}/build/bin:{os.environ['PATH']}"}
    for block in blocks(page, "console"):
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, _, shown = entry.partition("\n")
            result = subprocess.run(
                command,
                shell=True,
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
                timeout=120,
            )
            if result.returncode or comparable(result.stdout) != comparable(shown):
                yield f"{command} gave {result.returncode}, with:\n{result.stdout}{result.stderr}"
            elif len(set(CHECKSUM.findall(result.stdout))) > 1:
                yield f"the ranks of {command} have different weights:\n{result.stdout}"


def main() -> None:
    page = Path(sys.argv[1]).read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "build").symlink_to(Path(sys.argv[2]).resolve())
        problems = [*stale_code(page), *stale_output(page, Path(folder))]
    if problems:
        sys.exit("\n".join(problems))
    print("the tutorial's code and output are those of the examples")


if __name__ == "__main__":
    main()
