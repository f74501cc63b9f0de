"""Shows that the checks of includes and of the manual fail when they should."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts/lib"


def complaint(files, script, argument):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        command = [sys.executable, "-B", SCRIPTS / script, argument]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (result.returncode != 0) == bool(result.stderr), result
    return result.stderr


def includes(*chain):
    """The complaint about headers of which each includes the next."""
    files = {name: "" for name in chain if name.startswith("keel/")}
    files |= {name: f"#include <{after}>\n" for name, after in zip(chain, chain[1:], strict=False)}
    return complaint(files, "check_includes.py", ".")


def manual(page, others=None):
    files = {"README.md": page, "a.cpp": "// [part]\n  int x;\n// [end]\n"}
    return complaint(files | (others or {}), "doc_code.py", "--check")


class Checks(unittest.TestCase):
    def test_includes(self):
        self.assertEqual(includes("keel/keel.hpp", "keel/ops/a.hpp", "keel/core/b.hpp", "map"), "")
        for chain, words in {
            ("keel/core/a.hpp", "keel/math/b.hpp"): "lower layer",
            ("keel/cuda/a.cuh", "keel/cpu/b.hpp"): "lower layer",
            ("keel/train/a.hpp", "keel/keel.hpp"): "lower layer",
            ("keel/train/a.cuh", "keel/cuda/b.cuh"): "knows no CUDA",
            ("keel/comm/a.hpp", "keel/comm/b.cuh"): "needs nvcc",
            ("keel/core/a.hpp", "../math/b.hpp"): "no path from",
            ("keel/new/a.hpp", "map"): "no layer",
            ("keel/keel.hpp", "keel/comm/a.hpp", "mpi.h"): "needs mpi.h",
            ("keel/io/a.hpp", "keel/io/b.hpp", "keel/io/a.hpp"): "each other",
        }.items():
            self.assertIn(words, includes(*chain))

    def test_manual(self):
        self.assertEqual(manual("# A\n[a](#a)\n<!-- a.cpp#part -->\n```cpp\nint x;\n```\n"), "")
        self.assertIn("stale", manual("<!-- a.cpp#part -->\n```cpp\nint y;\n```\n"))
        self.assertIn("no part named", manual("<!-- a.cpp#other -->\n```cpp\nint x;\n```\n"))
        self.assertIn("cut from no file", manual("```cpp\nint x;\n```\n"))
        self.assertIn("link to nothing", manual("[a](#b)\n"))
        self.assertIn("link to nothing", manual("[a](b.md)\n"))

    def test_links_between_pages(self):
        pages = {"docs/api/b.md": "# [B](../../a.cpp)\n[b](#b)\n", "scripts/c": "docs/api/b.md"}
        self.assertEqual(manual("[a](docs/api/b.md#b)\n", pages), "")
        self.assertIn("link to nothing", manual("[a](docs/api/b.md#c)\n", pages))
        self.assertIn("link to nothing", manual("", {"docs/api/b.md": "[a](c.md)\n"}))
        self.assertIn("no page links to docs/api/b.md", manual("", pages))
        self.assertIn("page that is gone", manual("", {"scripts/c": "See docs/b.md."}))

    def test_a_public_name_needs_a_subject(self):
        files = {"include/keel/core/new.hpp": "namespace keel {\nstruct Stray {};\n}\n"}
        words = "Stray in keel/core/new.hpp has no subject"
        self.assertIn(words, complaint(files, "doc_api.py", "--check"))


if __name__ == "__main__":
    unittest.main()
