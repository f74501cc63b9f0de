"""Checks that keel has added no test, no program and no flag of its own to a user's build.

Usage: check_build.py BUILD_FOLDER
"""

import json
import re
import subprocess
import sys
from pathlib import Path

build = Path(sys.argv[1])
commands = {
    Path(entry["file"]).name: entry["command"].split(" -o ")[0].split()[1:]
    for entry in json.loads((build / "compile_commands.json").read_text())
}
own = {"first_step.cpp", "components.cpp", "on_device.cu", "bystander.cpp"}
assert set(commands) <= own, f"keel builds {set(commands) - own}"

# The script gives the project this one flag, and no build type.
assert commands.pop("bystander.cpp") == ["-DUSERS_OWN"]
needed = re.compile(r"-I.*|-isystem|/.*|-std=(gnu|c)\+\+20|-fopenmp(=\w+)?|-pthread")
for name, flags in commands.items():
    if name.endswith(".cpp"):
        added = [flag for flag in flags if not needed.fullmatch(flag)]
        assert added == ["-DUSERS_OWN"], (name, added)

listing = subprocess.run(
    ["ctest", "--test-dir", build, "--show-only=json-v1"], check=True, capture_output=True
)
tests = {test["name"] for test in json.loads(listing.stdout)["tests"]}
assert tests <= {"train", "on_device"}, tests

cache = (build / "CMakeCache.txt").read_text()
assert "CMAKE_BUILD_TYPE:STRING=\n" in cache, "keel has chosen a build type"
assert "SKIP_MPICXX;" not in cache, "keel has changed the flags of the user's own MPI"
