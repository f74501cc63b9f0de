"""Writes docs/api from the headers' comments: Doxygen reads them, and this lays them out."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from xml.etree.ElementTree import Element, parse

from check_includes import Graph, reached, read
from doc_code import slug

# Each page's title and sections. A section lists what it holds, in order: public names, and
# patterns for the headers, under keel/, whose other names it takes. The first match counts.
SUBJECTS = {
    "Optimizer": {
        "Optimizer": "Optimizer Options Group Number train/basic_optimizer.* train/step.*",
        "Tensors": "Parameters core/parameters.* core/shape.*",
        "Reports and errors": "StepReport core/cause.* core/report.* core/explain.*",
    },
    "Engine": {
        "Engine": "Engine TensorInit Pass train/pass.* train/engine* train/captured_update.*",
        "Batch plans": "policy/batch_size.* AnyBatchSize policy/dataset.* policy/plan.*",
        "Sharding": "policy/sharding.*",
        "Local steps": "LocalSteps policy/local_steps.* core/meeting.*",
    },
    "Distributed training": {
        "Communicators": "core/communicator.* comm/single_rank.*",
        "MPI": "comm/mpi.*",
        "NCCL": "comm/nccl.*",
        "Launchers": "comm/launcher.*",
    },
    "Policies": {
        "Update rules": "UpdateRule RuleStep max_slots policy/rules.* policy/lamb.*",
        "Muon": "Muon policy/muon.*",
        "Averaging weights": "policy/weight_average.* train/with_average.*",
        "Loss scales": "policy/scale.* policy/*_scale.* policy/peer_scales.* train/share_scale.*",
        "Clipping": "policy/clip.* AnyClip",
        "Schedules": "policy/schedule.* policy/peer_schedules.* AnySchedule",
        "fp8": "policy/fp8.*",
        "Storing state": "StatePolicy policy/state.* ElementAccess RandomBits math/rounding.*",
    },
    "Writing policies": {
        "Facts and fields": "policy/facts.* policy/settings.*",
        "The tensor pass": "TensorRule math/tensor_rule.*",
        "Arithmetic": "math/lanes.* math/scalar.* math/elementary.*",
    },
    "Diagnosis and recovery": {
        "Guards": "policy/detector.* policy/guards.*",
        "Retry and rollback": "policy/recovery.*",
        "Probes": "Probing ops/probes.* ops/ranges.*",
        "Cross-checks": "train/difference.*",
        "The log": "io/step_log.*",
    },
    "Checkpoints and weights": {
        "Checkpoints": "Checkpoints io/checkpoint* DamagedCheckpoint train/run_ref.*",
        "Changing a model": "io/transfer_state.*",
        "Editing weights": "io/edit_weights.*",
        "Loading weights": "io/load_weights.* io/saturation.*",
        "Exporting weights": "io/export_weights.* io/export_quantization.*",
        "Safetensors files": "io/safetensors.*",
    },
    "DeepSpeed configs": {
        "Reading a config": "io/deepspeed.* io/deepspeed_config.* io/deepspeed_muon.*",
        "Making an engine": "io/deepspeed_dispatch.*",
    },
    "LibTorch": {"The adapter": "TorchOptimizer TorchParameters interop/*"},
    "Kernels": {
        "Step kernels": "ops/grad_stats.* ops/update.* ops/transfer.* ops/call.*",
        "Attention": "ops/softmax.* ops/mask.* ops/position_ids.*",
        "Norms": "ops/norm.* NormMoments",
        "Losses": "ops/log_softmax.* ops/cross_entropy.* CrossEntropyResult",
    },
    "Scaled casts": {
        "Small floats": "core/small_float.*",
        "Casts": "ops/quantize.* core/quantized.*",
        "Scales and counts": "core/scaling.* ops/amax_history.*",
        "Which format fits": "ops/format_audit.*",
    },
    "Types and back ends": {
        "Element types": "core/float16.* core/element.*",
        "The CPU": "Backend cpu/*",
        "CUDA": "cuda/*",
    },
}
# What a program includes. A section names the first of these that brings all its entries.
INCLUDES = """
optimizer.hpp keel.hpp layers.hpp quantize.hpp muon.hpp optimizer.cuh comm/mpi.hpp comm/nccl.cuh
io/step_log.hpp io/safetensors.hpp io/load_weights.hpp io/export_weights.hpp io/checkpoint.hpp
io/deepspeed.hpp io/transfer_state.hpp io/edit_weights.hpp io/deepspeed_dispatch.hpp
interop/libtorch.hpp
""".split()
NOTICE = "<!-- scripts/docs writes this page from the headers' comments. -->\n"
LABELS = {"return": "Returns", "pre": "Requires"}
DOXYFILE = """
INPUT = include/keel
RECURSIVE = YES
FILE_PATTERNS = *.hpp *.cuh
EXTENSION_MAPPING = cuh=C++
EXTRACT_ALL = YES
INPUT_FILTER = "sed -E 's/[(](min|max)[)][(]/ \\1(/'"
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
    name: str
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
    if node.tag == "parameterlist":
        form = "Throws `{}` {}" if node.get("kind") == "exception" else "`{}`: {}"
        return "".join(
            "\n\n" + form.format(plain(name), prose(text).strip()) for name, text in node
        )
    inner = (node.text or "") + "".join(prose(child) + (child.tail or "") for child in node)
    if node.tag == "simplesect":
        kind = node.attrib["kind"]
        return f"\n\n{LABELS.get(kind, kind.capitalize() + ':')} {inner}"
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
    text = "\n\n".join(filter(None, [declaration, *comment(node), body]))
    return Entry(*place(node), name.removeprefix("keel::"), text)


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


def public_entries() -> list[Entry]:
    found: list[Entry] = []
    with tempfile.TemporaryDirectory() as folder:
        settings = f"{DOXYFILE}OUTPUT_DIRECTORY = {folder}\n"
        subprocess.run(["doxygen", "-"], input=settings, text=True, check=True)
        for path in Path(folder, "xml").glob("*.xml"):
            for compound in parse(path).iterfind("compounddef"):
                found += entries(compound)
    return sorted(found)


def by_pattern(found: list[Entry]) -> dict[str, list[Entry]]:
    """The entries that each name or pattern in SUBJECTS takes."""
    sections = (section for page in SUBJECTS.values() for section in page.values())
    taken: dict[str, list[Entry]] = {word: [] for section in sections for word in section.split()}
    for item in found:
        matches = [word for word in taken if word == item.name.partition("::")[0]]
        matches += [word for word in taken if fnmatchcase(item.header, f"keel/{word}")]
        if not matches:
            sys.exit(f"{item.name} in {item.header} has no subject; add it to {__file__}")
        taken[matches[0]].append(item)
    return taken


def section(title: str, members: list[Entry], graph: Graph) -> str:
    headers = {item.header for item in members}
    paths = (f"keel/{name}" for name in INCLUDES)
    include = next((path for path in paths if headers <= {path, *reached(graph, path)}), None)
    if include is None:
        sys.exit(f"no one header brings all of '{title}': {', '.join(sorted(headers))}")
    parts = [f"## {title}", f"Include `<{include}>`."]
    for (name, header), overloads in groupby(members, lambda item: (item.name, item.header)):
        parts += [f"### [{name}](../../include/{header})", *(item.text for item in overloads)]
    return "\n\n".join(parts)


def pages() -> dict[str, str]:
    taken, graph = by_pattern(public_entries()), read(Path("include"))
    if unused := [word for word, members in taken.items() if not members]:
        sys.exit(f"nothing public matches {', '.join(unused)} in {__file__}")
    written, rows = {}, ""
    for subject, sections in SUBJECTS.items():
        name = f"{slug(subject)}.md"
        parts = [
            section(title, [item for word in words.split() for item in taken[word]], graph)
            for title, words in sections.items()
        ]
        written[name] = "\n\n".join([f"{NOTICE}# {subject}", *parts]) + "\n"
        links = ", ".join(f"[{title}]({name}#{slug(title)})" for title in sections)
        rows += f"| [{subject}]({name}) | {links} |\n"
    scope = "All is in the namespace `keel`. What is in `keel::detail` may change."
    index = f"{NOTICE}# API reference\n\n{scope} Each name links to its source.\n\n"
    return written | {"README.md": f"{index}| Subject | Sections |\n|---|---|\n{rows}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="report stale pages, and write none")
    check = parser.parse_args().check
    folder, written = Path("docs/api"), pages()
    present = {page.name: page.read_text() for page in folder.glob("*.md")}
    for name in sorted(written | present):
        page = folder / name
        if written.get(name) == present.get(name):
            continue
        if check:
            sys.exit(f"{page} is stale; run scripts/docs")
        if name in written:
            folder.mkdir(exist_ok=True)
            page.write_text(written[name])
        else:
            page.unlink()


if __name__ == "__main__":
    main()
