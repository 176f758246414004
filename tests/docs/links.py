"""Usage: links.py PATH...

Checks that every relative link in these Markdown files, or in those below these folders, leads to a
file that exists, and to a heading that the file has.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

FENCED_BLOCK = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`[^`]*`")
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)|^\[[^]]+\]: +(\S+)", re.MULTILINE)
SCHEME = re.compile(r"[a-z]+:")


def prose(page: Path) -> str:
    return FENCED_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """As GitHub derives them from the headings."""
    return {
        re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        for heading in HEADING.findall(prose(page))
    }


def broken_links(page: Path) -> Iterator[str]:
    for inline, reference in LINK.findall(CODE_SPAN.sub("", prose(page))):
        link = inline or reference
        if SCHEME.match(link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            yield f"{page}: {link}: no such file"
        elif anchor and (target.suffix != ".md" or anchor not in anchors(target)):
            yield f"{page}: {link}: no such heading"


def main() -> None:
    pages: list[Path] = []
    for path in map(Path, sys.argv[1:]):
        pages += sorted(path.rglob("*.md")) if path.is_dir() else [path]
    if not pages:
        sys.exit("there is no page to check")
    problems = [problem for page in pages for problem in broken_links(page)]
    if problems:
        sys.exit("\n".join(problems))
    print(f"the links of {len(pages)} pages resolve")


if __name__ == "__main__":
    main()
