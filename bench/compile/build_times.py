"""Times the compiling of a first program, beside files that use only the libraries under it."""

import shutil
import statistics
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

PROGRAM = Path(__file__).with_name("first_program.cpp").read_text()
THRUST = """#include <cub/cub.cuh>
#include <thrust/device_vector.h>
float first() { return thrust::device_vector<float>(1000, 1)[0]; }
"""
STANDARD = (
    "algorithm chrono functional map memory_resource ostream ranges span string variant vector"
)
HOST = "".join(f"#include <{name}>\n" for name in STANDARD.split())
CXX = ["c++", "-fopenmp"]
NVCC = ["nvcc", "-x", "cu", "-arch=sm_80", "-Xcompiler=-fopenmp"]
CASES = {
    "standard headers alone": (CXX, HOST),
    "CPU, optimizer.hpp": (CXX, PROGRAM),
    "CPU, keel.hpp": (CXX, PROGRAM.replace("optimizer.hpp", "keel.hpp")),
    "CUB and a Thrust vector": (NVCC, THRUST),
    "CUDA, optimizer.cuh": (NVCC, PROGRAM),
    "CUDA, keel.cuh": (NVCC, PROGRAM.replace("optimizer.cuh", "keel.cuh")),
}


def seconds(compiler: list[str], text: str, level: str) -> float:
    with TemporaryDirectory() as folder:
        source = Path(folder, "program.cpp")
        source.write_text(text)
        flags = ["-std=c++20", level, "-Iinclude", "-c", "-o", f"{folder}/program.o"]
        start = time.perf_counter()
        subprocess.run([*compiler, *flags, source], check=True)
        return time.perf_counter() - start


def main() -> None:
    print(f"{'Seconds, median of 3':26}{'-O0':>6}{'-O2':>6}")
    for name, (compiler, text) in CASES.items():
        if shutil.which(compiler[0]):
            runs = [[seconds(compiler, text, level) for _ in range(3)] for level in ("-O0", "-O2")]
            print(f"{name:26}" + "".join(f"{statistics.median(times):6.1f}" for times in runs))


if __name__ == "__main__":
    main()
