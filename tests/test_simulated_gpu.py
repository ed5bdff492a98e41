"""The tests that need a GPU, on the simulated one. It would be every other test's accelerator."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT


@pytest.mark.skipif(not (shutil.which("c++") or "CI" in os.environ), reason="needs a C++ compiler")
def test_they_pass_in_a_process_of_their_own(tmp_path):
    """They are run by the command for a machine with a GPU, so that this stays ready too."""
    command = [sys.executable, "-m", "benchmarks.gpu", "--device=sim", "--rounds=1", "--tb=short"]
    command += ["-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
