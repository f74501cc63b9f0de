"""Checks that keel's includes run one way, and that only their wrappers need other libraries."""

import json
import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

# A folder includes only from itself and from lower layers. Headers in no folder are on top.
LAYERS = {
    "core": 0,
    "math": 1,
    "policy": 2,
    "cpu": 3,
    "cuda": 3,
    "ops": 4,
    "comm": 5,
    "train": 6,
    "io": 7,
    "interop": 8,
}
# Headers that an umbrella must not reach, directly or not.
FOREIGN = r"mpi\.h|nccl\.h|cblas\.h|cublas|xxhash\.h|nlohmann/|torch/|ATen/|c10/"
UMBRELLAS = {
    "keel/keel.hpp": FOREIGN + "|cuda|cub/|thrust/|nvtx",
    "keel/layers.hpp": FOREIGN + "|cuda|cub/|thrust/|nvtx",
    "keel/quantize.hpp": FOREIGN + "|cuda|cub/|thrust/|nvtx",
    "keel/quantize.cuh": FOREIGN,
    "keel/keel.cuh": FOREIGN,
    "keel/optimizer.cuh": FOREIGN + "|keel/train/engine",
    "keel/cuda_optimizer.cuh": FOREIGN + "|keel/train/engine|intrin|arm_neon|cub/",
    "keel/layers.cuh": FOREIGN,
}
Graph = dict[str, list[str]]


def read(root: Path) -> Graph:
    include = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)', re.MULTILINE)
    paths = (path for path in sorted(root.rglob("*")) if path.is_file())
    return {str(path.relative_to(root)): include.findall(path.read_text()) for path in paths}


def folder_of(header: str) -> str:
    return header.split("/")[1] if header.count("/") > 1 else ""


def objection(header: str, included: str) -> str | None:
    own, other = folder_of(header), folder_of(included)
    if header.endswith(".hpp") and included.endswith(".cuh"):
        return "which needs nvcc"
    if own == "train" and other == "cuda":
        return "but train/ knows no CUDA"
    # Only interop/ is above the umbrellas.
    above = LAYERS.get(other, LAYERS["io"] + 0.5) >= LAYERS.get(own, len(LAYERS))
    return "which is not in a lower layer" if above and own != other else None


def reached(graph: Graph, header: str) -> set[str]:
    seen: set[str] = set()
    waiting = [header]
    while waiting:
        new = set(graph.get(waiting.pop(), [])) - seen
        seen |= new
        waiting += new
    return seen


def faults(graph: Graph, released: Graph) -> Iterator[str]:
    for header, includes in graph.items():
        if folder_of(header) and folder_of(header) not in LAYERS:
            yield f"{header} is in a folder that has no layer"
        for included in includes:
            if included in graph:
                if reason := objection(header, included):
                    yield f"{header} includes {included}, {reason}"
            elif included.endswith((".hpp", ".cuh")) and not re.match(f"{FOREIGN}|cub/", included):
                yield f"{header} includes {included}, which is no path from include/"
    for umbrella, barred in UMBRELLAS.items():
        for included in sorted(reached(graph, umbrella)):
            if re.match(barred, included):
                yield f"{umbrella} needs {included}"
    for header, brought in released.items():
        for lost in {f"keel/{name}" for name in brought} - reached(graph, f"keel/{header}"):
            yield f"keel/{header} was released with {lost}, and no longer includes it"
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield f"these headers include each other: {', '.join(error.args[1])}"


if __name__ == "__main__":
    promised = json.loads(Path(sys.argv[2]).read_text()) if len(sys.argv) > 2 else {}
    sys.exit("\n".join(faults(read(Path(sys.argv[1])), promised)) or None)
