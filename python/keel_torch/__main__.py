"""`python -m keel_torch plan` is `keel-plan`."""

import os
import sys
from pathlib import Path

from . import _core


def main() -> None:
    if sys.argv[1:2] != ["plan"]:
        asked = sys.argv[1:] in (["--help"], ["-h"])
        usage = "usage: python -m keel_torch plan --config FILE --world-size N [--help]"
        print(usage, file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    program = Path(_core.__file__).with_name("keel-plan")
    if not program.exists():
        sys.exit(
            "keel_torch was built without keel-plan, which needs nlohmann/json and CLI11. Install "
            "them (Debian: nlohmann-json3-dev libcli11-dev), and then install keel-torch again."
        )
    os.execv(program, [program.name, *sys.argv[2:]])


if __name__ == "__main__":
    main()
