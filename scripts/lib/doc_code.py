"""Fills the manual's code blocks from the files that they are cut from, and checks its links.

A block follows a line `<!-- path#name -->`. It holds that file's lines between the comments
`[name]` and `[end]`, or with no name the whole file. Only commands and diagrams go without.

Each link must reach a file and a heading, each page must be linked from another, and each page that
a source file names must exist.
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

BLOCK = re.compile(
    r"(?:^<!-- (?P<path>[^ #]+)(?:#(?P<name>\S+))? -->\n)?"
    r"^```(?P<language>\w*)\n(?P<code>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)
UNCOMPILED = {"", "sh", "mermaid"}
GENERATED = Path("docs/api")
SOURCES = ["bench", "cmake", "examples", "include", "scripts"]


def cut(path: Path, name: str | None) -> str:
    text = path.read_text()
    if name is None:
        return text
    marker = r"^ *(?://|#) \[{}\]\n"
    pattern = marker.format(re.escape(name)) + "(.*?)" + marker.format("end")
    found = re.search(pattern, text, re.MULTILINE | re.DOTALL)
    if found is None:
        raise SystemExit(f"{path} has no part named [{name}]")
    return textwrap.dedent(found[1]).strip("\n") + "\n"


def filled(page: Path) -> str:
    def fill(block: re.Match[str]) -> str:
        if block["path"] is None:
            if block["language"] not in UNCOMPILED:
                raise SystemExit(f"{page} has {block['language']} code that is cut from no file")
            return block[0]
        head = block.string[block.start() : block.start("code")]
        return f"{head}{cut(Path(block['path']), block['name'])}```"

    return BLOCK.sub(fill, page.read_text())


def slug(title: str) -> str:
    """The anchor that GitHub gives a heading."""
    words = re.sub(r"\]\([^)]*\)", "", title.lower())
    return re.sub(r"[^\w -]", "", words).replace(" ", "-")


def anchors(page: Path) -> set[str]:
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return set(map(slug, titles))


def link_faults(pages: list[Path]) -> Iterator[str]:
    linked = set()
    for page in pages:
        prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text()))
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield f"{page} has a link to nothing: {link}"
            elif not target.samefile(page):
                linked.add(target.resolve())
    for page in pages:
        if page != Path("README.md") and page.resolve() not in linked:
            yield f"no page links to {page}"


def source_faults() -> Iterator[str]:
    files = (path for folder in SOURCES for path in Path(folder).rglob("*") if path.is_file())
    for path in sorted(files):
        for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text(errors="replace")):
            if not Path(page).exists():
                yield f"{path} names a page that is gone: {page}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="report stale pages, and write none")
    check = parser.parse_args().check
    pages = sorted([*Path().glob("*.md"), *Path("docs").rglob("*.md")])
    faults: list[str] = []
    for page in pages:
        if page.parent == GENERATED:
            continue
        text = filled(page)
        if not check:
            page.write_text(text)
        elif text != page.read_text():
            faults.append(f"the code in {page} is stale; run scripts/docs")
    sys.exit("\n".join([*faults, *link_faults(pages), *source_faults()]) or None)


if __name__ == "__main__":
    main()
