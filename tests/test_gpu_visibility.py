"""Only tests with the gpu mark see the machine's GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROBE = """
import os, pytest
seen = os.environ["CUDA_VISIBLE_DEVICES"]
def test_plain(): assert seen == ""
@pytest.mark.gpu
def test_marked(): assert seen == "0"
"""


@pytest.mark.parametrize("marks", ["not gpu and not slow", "gpu", "gpu or not slow"])
def test_a_session_sees_the_gpu_only_if_it_asks_for_gpu_tests(marks, tmp_path):
    (tmp_path / "test_probe.py").write_text(PROBE)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "0", "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-m", marks, "-rp"]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    passed = [line.rpartition("::")[2] for line in result.stdout.splitlines() if line.startswith("PASSED")]
    assert passed == ["test_marked" if marks.startswith("gpu") else "test_plain"]
