"""The folder of wheels supplies what the environment lacks, and nothing else."""

import os
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from qualify import wheels


def write_wheel(folder, name, tag="py3-none-any"):
    with zipfile.ZipFile(folder / f"{name}-99.0-{tag}.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "FROM_THE_WHEEL = True\n")
        wheel.writestr(f"{name}-99.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 99.0\n")
        wheel.writestr(f"{name}-99.0.dist-info/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{name}-99.0.dist-info/RECORD", "")


def test_only_what_is_missing_is_installed_and_only_for_the_run(tmp_path, monkeypatch):
    def imports():
        return subprocess.run([sys.executable, "-c", "import absent_library"], capture_output=True).returncode == 0

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    for name in ("absent_library", "rich"):
        write_wheel(tmp_path, name)
    with wheels.missing_installed(tmp_path) as added:
        assert (added, imports()) == (["absent_library"], True)
    assert not imports()


def test_a_wheel_for_another_machine_is_named(tmp_path):
    write_wheel(tmp_path, "absent_library", "cp39-cp39-win32")
    with pytest.raises(wheels.WheelError, match=r"absent.library"), wheels.missing_installed(tmp_path):
        pass


def test_the_tested_versions_are_pinned_and_within_the_ranges():
    lines = (wheels.ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line)
    assert pins.keys() >= {*wheels.PACKAGES, wheels.SOURCE_ONLY}
    project = tomllib.loads((wheels.ROOT / "pyproject.toml").read_text())["project"]
    ranges = {found.name: found.specifier for found in map(Requirement, project["dependencies"])}
    assert [name for name in ranges.keys() & pins.keys() if pins[name] not in ranges[name]] == []
    assert [name for name in ("torch", "transformers", "lightning", "peft") if "99" in ranges[name]] == []
