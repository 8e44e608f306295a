import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.simulated_cuda.guard import NO_COMPILER


@pytest.fixture(scope="session")
def run_simulated():
    """Runs a module in a process of its own, and returns what it printed."""
    if not shutil.which("g++"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(NO_COMPILER)

    def run(module, *arguments):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
