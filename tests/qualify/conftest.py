import json
import math
import time
from types import SimpleNamespace

import pytest
import torch

from qualify.machine import Machine
from qualify.runner import run_parts


@pytest.fixture
def qualify(tmp_path):
    """Runs parts at toy size, in forks of this process, and returns what they wrote."""
    if torch.cuda.device_count():
        pytest.skip("the runs would take the GPU, which a fork of this process cannot use; run `make qualify`")

    def run(*parts, machine=Machine(None, 0, 0.0, True, {"torch": "1.2.3"}, "fork"), seconds=math.inf):  # noqa: B008
        code = run_parts(parts, machine, tmp_path, time.monotonic() + seconds)
        record = json.loads((tmp_path / "results.json").read_text())
        return SimpleNamespace(
            code=code,
            record=record,
            table=(tmp_path / "results.txt").read_text(),
            parts={part["name"]: part["status"] for part in record["parts"]},
            checks={check["name"]: check for part in record["parts"] for check in part["checks"]},
        )

    return run
