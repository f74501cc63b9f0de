"""Writes docs/api from the headers' comments: Doxygen reads them, and this lays them out."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, parse

FOLDERS = {
    "train": "Optimizer and Engine",
    "policy": "Policies",
    "core": "Types, tensors and reports",
    "ops": "Kernels and probes",
    "math": "Arithmetic for your own policies",
    "cpu": "The CPU back end",
    "cuda": "The CUDA back end",
    "comm": "Communicators",
    "io": "Files",
    "interop": "LibTorch",
}
NOTICE = "<!-- scripts/docs writes this page from the headers' comments. -->\n"
DOXYFILE = """
INPUT = include/keel
RECURSIVE = YES
FILE_PATTERNS = *.hpp *.cuh
EXTENSION_MAPPING = cuh=C++
EXTRACT_ALL = YES
INLINE_INHERITED_MEMB = YES
SORT_MEMBER_DOCS = NO
AUTOLINK_SUPPORT = NO
MACRO_EXPANSION = YES
EXPAND_ONLY_PREDEF = YES
PREDEFINED = KEEL_HD= KEEL_INLINE= KEEL_DETAIL_ANY_SPACE=
GENERATE_HTML = NO
GENERATE_LATEX = NO
GENERATE_XML = YES
XML_PROGRAMLISTING = NO
QUIET = YES
WARNINGS = NO
WARN_IF_DOC_ERROR = NO
"""


@dataclass(order=True)
class Entry:
    header: str
    line: int
    text: str


def plain(node: Element | None) -> str:
    text = " ".join("".join(node.itertext()).split()) if node is not None else ""
    text = re.sub(r"(?<=<) | (?=>)", "", text)
    text = re.sub(r" (&&?|\*)", r"\1", text)
    return re.sub(r"([&*])(?=[a-z_]\w*( ?[,)=]|$))", r"\1 ", text).strip()


def prose(node: Element) -> str:
    """A comment as Markdown."""
    if node.tag == "computeroutput":
        return f"`{''.join(node.itertext())}`"
    if node.tag == "parameteritem":
        meaning = node.find("parameterdescription")
        assert meaning is not None
        return f"\n\nThrows `{plain(node.find('parameternamelist'))}` {prose(meaning).strip()}"
    inner = (node.text or "") + "".join(prose(child) + (child.tail or "") for child in node)
    return inner + "\n\n" if node.tag == "para" else inner


def comment(node: Element) -> list[str]:
    """Its paragraphs."""
    parts = (node.find(tag) for tag in ("briefdescription", "detaileddescription"))
    text = "\n\n".join(prose(part) for part in parts if part is not None)
    return [" ".join(part.split()) for part in re.split(r"\n\s*\n", text) if part.strip()]


def template_head(node: Element) -> str:
    parameters = [
        " ".join(filter(None, [plain(p.find("type")), plain(p.find("declname"))]))
        + (f" = {plain(p.find('defval'))}" if p.find("defval") is not None else "")
        for p in node.findall("templateparamlist/param")
    ]
    return f"template <{', '.join(parameters)}> " if parameters else ""


def signature(member: Element) -> str:
    name, kind = plain(member.find("name")), member.get("kind")
    if kind == "enum":
        return f"enum class {name}"
    if kind == "typedef":
        return f"{template_head(member)}using {name} = {plain(member.find('type'))}"
    static = "static " if member.get("static") == "yes" else ""
    head = " ".join(f"{template_head(member)}{static}{plain(member.find('type'))} {name}".split())
    return f"{head}{plain(member.find('argsstring'))} {plain(member.find('initializer'))}".strip()


def items(members: list[Element]) -> str:
    lines = []
    for member in members:
        title = plain(member.find("name")) if member.tag == "enumvalue" else signature(member)
        lines.append(": ".join(filter(None, [f"- `{title}`", " ".join(comment(member))])))
    return "\n".join(lines)


def public_members(compound: Element) -> list[Element]:
    """Those of public bases too, which may be internal."""
    hides_bases = compound.find("basecompoundref[@prot='private']") is not None
    members = [
        member
        for member in compound.iterfind("sectiondef/memberdef")
        if member.get("prot") == "public"
        and member.get("kind") != "friend"
        and not plain(member.find("name")).startswith("~")
        and not (hides_bases and place(member)[0] != place(compound)[0])
        and "=delete" not in plain(member.find("argsstring"))
    ]
    return sorted(members, key=place)


def place(node: Element) -> tuple[str, int]:
    location = node.find("location")
    assert location is not None
    return location.attrib["file"].removeprefix("include/"), int(location.attrib["line"])


def entry(node: Element, name: str, declaration: str, body: str = "") -> Entry:
    parts = [f"### {name.removeprefix('keel::')}", declaration, *comment(node), body]
    return Entry(*place(node), "\n\n".join(filter(None, parts)))


def entries(compound: Element) -> Iterator[Entry]:
    name, kind = plain(compound.find("compoundname")), compound.get("kind")
    if not name.startswith("keel") or "detail" in name or compound.get("prot") == "private":
        return
    if kind in ("class", "struct") and "<" not in name:
        declaration = f"`{template_head(compound)}{kind} {name.rpartition('::')[2]}`"
        yield entry(compound, name, declaration, items(public_members(compound)))
    elif kind == "concept":
        definition = compound.find("initializer")
        assert definition is not None
        code = re.sub(r"keel::(\w+) = +", r"\1 = ", "".join(definition.itertext()).strip(), count=1)
        code = re.sub(r" +$", "", code, flags=re.MULTILINE)
        yield entry(compound, name, f"```cpp\n{code};\n```")
    elif kind == "namespace":
        for member in public_members(compound):
            if "->" in signature(member) and not plain(member.find("type")):
                continue  # A deduction guide.
            title = f"{name}::{plain(member.find('name'))}"
            yield entry(member, title, f"`{signature(member)}`", items(member.findall("enumvalue")))


def pages() -> dict[str, str]:
    found: list[Entry] = []
    with tempfile.TemporaryDirectory() as folder:
        settings = f"{DOXYFILE}OUTPUT_DIRECTORY = {folder}\n"
        subprocess.run(["doxygen", "-"], input=settings, text=True, check=True)
        for path in Path(folder, "xml").glob("*.xml"):
            for compound in parse(path).iterfind("compounddef"):
                found += entries(compound)

    sections: dict[str, list[str]] = defaultdict(list)
    header = ""
    for item in sorted(found):
        page = sections[item.header.split("/")[1]]
        if item.header != header:
            header = item.header
            page.append(f"## [{header}](../../include/{header})")
        page.append(item.text)
    written = {
        f"{folder}.md": "\n\n".join([f"{NOTICE}# {FOLDERS[folder]}", *parts]) + "\n"
        for folder, parts in sections.items()
    }
    rows = "".join(
        f"| [{title}]({name}.md) | `keel/{name}/` |\n" for name, title in FOLDERS.items()
    )
    scope = "All is in the namespace `keel`. What is in `keel::detail` may change."
    index = f"{NOTICE}# API reference\n\n{scope}\n\n"
    return written | {"README.md": f"{index}| Page | Headers |\n|---|---|\n{rows}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="report stale pages, and write none")
    check = parser.parse_args().check
    for name, text in pages().items():
        page = Path("docs/api", name)
        if not check:
            page.parent.mkdir(exist_ok=True)
            page.write_text(text)
        elif not page.exists() or page.read_text() != text:
            sys.exit(f"{page} is stale; run scripts/docs")


if __name__ == "__main__":
    main()
