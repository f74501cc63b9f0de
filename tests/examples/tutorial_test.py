"""Runs the commands of docs/tutorial.md: tutorial_test.py PROGRAM."""

import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

MPIRUN = Path(__file__).resolve().parents[2] / "scripts/lib/mpirun.sh"
PROGRAM = Path(sys.argv.pop(1)).resolve()


class Tutorial(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def train(self, ranks, *arguments):
        command = [MPIRUN, str(ranks), PROGRAM, *arguments]
        output = subprocess.check_output(command, cwd=self.folder, text=True, timeout=300)
        return output.splitlines()

    def test_a_resumed_run_ends_where_an_unbroken_one_does(self):
        unbroken = self.train(1, "one")
        self.assertRegex(unbroken[1], "^step 1 skipped: the loss scale is too high")
        self.assertRegex(unbroken[-1], "^weights [0-9a-f]+$")
        losses = [float(loss) for loss in re.findall(r"; loss ([\d.]+)", "\n".join(unbroken))]
        self.assertLess(losses[-1], losses[0] / 2)

        self.assertEqual(self.train(4, "four")[1:], unbroken[1:])

        stopped = self.train(4, "run", "30")
        self.assertNotEqual(stopped[-1], unbroken[-1])
        self.assertEqual(len(list(self.folder.glob("run/*/rank-*-of-00004.safetensors"))), 4)
        shutil.copytree(self.folder / "run", self.folder / "copy")
        resumed = self.train(4, "run")
        self.assertEqual(resumed[0], "resumed after step 30")
        self.assertEqual(stopped[1:-1] + resumed[1:], unbroken[1:])

        on_three = self.train(3, "copy")
        self.assertEqual(on_three, ["the number of ranks was 4 and is now 3", *resumed])

    def test_bad_arguments_are_refused(self):
        for arguments in [], ["run", "3x"], ["run", "0"], ["run", "1", "2"]:
            command = [PROGRAM, *arguments]
            result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
            self.assertEqual((result.returncode, result.stderr[:6]), (2, "usage:"))


if __name__ == "__main__":
    unittest.main()
