import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest


@pytest.fixture
def shell(tmp_path):
    """Runs bash in `tmp_path`, in a new environment. That borrows this one's libraries, and not its sft_app."""
    folder = tmp_path / ".venv"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    (borrowed := tmp_path / ".borrowed").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "sft_app" not in path.name:
            (borrowed / path.name).symlink_to(path)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "NO_PROXY": "127.0.0.1", "COLUMNS": "200"}
    # A borrowed library has no script here.
    (script := folder / "bin/transformers").write_text('#!/bin/sh\nexec python -m transformers.cli.transformers "$@"\n')
    script.chmod(0o755)

    def run(commands):
        done = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=environment, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        return done.stdout

    return run
