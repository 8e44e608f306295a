"""What a part is given: the machine, a scratch folder, and the way to record a check."""

import json
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from qualify import processes
from qualify.machine import Machine
from qualify.results import FAILED, NOT_RUN, CheckResult

T = TypeVar("T")


class NotRun(Exception):
    """The check cannot run on this machine. The message says why."""


class Failed(Exception):
    """The check found a fault. The message says which."""


def require(holds: object, fault: str) -> None:
    if not holds:
        raise Failed(fault)


@dataclass(frozen=True)
class Context:
    machine: Machine
    scratch: Path  # deleted after the part
    log: Path  # where all of the part's processes print

    @contextmanager
    def check(self, name: str) -> Iterator[CheckResult]:
        """One row of the table. It passes if the block raises nothing, and the part goes on either way."""
        check = CheckResult(name)
        print(f"=== {name}", flush=True)
        try:
            yield check
        except NotRun as reason:
            check.status, check.detail = NOT_RUN, str(reason)
        except Failed as fault:
            check.status, check.detail = FAILED, str(fault)
        except Exception as error:
            traceback.print_exc()
            check.status, check.detail = FAILED, processes.describe(error)
        self.record(check)

    def record(self, check: CheckResult) -> None:
        print(f"=== {check.name}: {check.status}. {check.detail}", flush=True)
        with (self.scratch / "checks.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(check)) + "\n")

    def recorded(self) -> list[CheckResult]:
        path = self.scratch / "checks.jsonl"
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [CheckResult(**json.loads(line)) for line in lines]

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Do all work with tensors through this: a process that has used CUDA or torch's threads cannot fork."""
        return processes.call(self.machine.start_method, function, *args)
