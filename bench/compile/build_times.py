"""Times the compiling of first programs, and of the same at another commit if one is named."""

import argparse
import resource
import shutil
import statistics
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

OPTIMIZER = Path(__file__).with_name("first_program.cpp").read_text()
ENGINE = Path(__file__).with_name("first_engine.cpp").read_text()
THRUST = """#include <cub/cub.cuh>
#include <thrust/device_vector.h>
float first() { return thrust::device_vector<float>(1000, 1)[0]; }
"""
CLIPS = ("NoClip", "AnyClip")
MORE_ENGINES = ENGINE + "".join(
    ENGINE.replace("one_update", f"with_{clip}").replace("ClipNorm", clip) for clip in CLIPS
)
CXX = ["c++", "-fopenmp"]
NVCC = ["nvcc", "-x", "cu", "-arch=sm_80", "-Xcompiler=-fopenmp"]
CASES = {
    "CPU, an optimizer": (CXX, OPTIMIZER),
    "CPU, an engine": (CXX, ENGINE),
    "CPU, three engines": (CXX, MORE_ENGINES),
    "CUDA, an optimizer": (NVCC, OPTIMIZER),
    "CUDA, an engine": (NVCC, ENGINE),
    "CUDA, three engines": (NVCC, MORE_ENGINES),
    "CUB and a Thrust vector": (NVCC, THRUST),
}
RUNS = 3


def seconds(compiler: list[str], text: str, include: Path) -> float:
    with TemporaryDirectory() as folder:
        source = Path(folder, "program.cpp")
        source.write_text(text)
        flags = ["-std=c++20", "-O2", f"-I{include}", "-c", "-o", f"{folder}/program.o"]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([*compiler, *flags, source], check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?")
    commit = parser.parse_args().commit
    with TemporaryDirectory() as other:
        trees = [Path("include")]
        if commit:
            archive = subprocess.check_output(["git", "archive", commit, "include"])
            subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
            trees.append(Path(other, "include"))
        print(f"Processor seconds at -O2, median of {RUNS}:", *filter(None, ["now", commit]))
        for name, (compiler, text) in CASES.items():
            if not shutil.which(compiler[0]):
                continue
            runs = [[seconds(compiler, text, tree) for tree in trees] for _ in range(RUNS)]
            times = [statistics.median(column) for column in zip(*runs, strict=True)]
            ratio = f"  ratio {times[0] / times[1]:.2f}" if commit else ""
            print(f"{name:26}" + "".join(f"{time:6.1f}" for time in times) + ratio, flush=True)


if __name__ == "__main__":
    main()
