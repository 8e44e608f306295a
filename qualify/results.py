"""What the checks found, as a table and as JSON."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from qualify.machine import Machine

PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
TOY_NOTICE = "NO GPU: this ran at toy size on a CPU, and gloo stood in for NCCL. It proves nothing about any card."


class OtherResults(Exception):
    """The folder holds files that this run may not add to."""


@dataclass
class CheckResult:
    name: str
    status: str = PASSED
    detail: str = ""  # what was measured, or why it failed or did not run
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PartResult:
    name: str
    checks: list[CheckResult]
    seconds: float = 0.0
    finished: bool = False  # otherwise the next piece runs it

    @property
    def status(self) -> str:
        statuses = {check.status for check in self.checks}
        return next((status for status in (FAILED, PASSED) if status in statuses), NOT_RUN)


def heading(machine: Machine) -> str:
    cards = f"{machine.cards} × {machine.card}, {machine.free_gib} GiB free" if machine.cards else TOY_NOTICE
    return cards + "\n" + ", ".join(f"{name} {version or 'none'}" for name, version in machine.versions.items())


def rows(part: PartResult) -> str:
    shown = {PASSED: PASSED, FAILED: "FAILED", NOT_RUN: NOT_RUN}
    return "\n".join(f"{part.name:<10} {row.name:<42} {shown[row.status]:<8} {row.detail}" for row in part.checks)


def summary(machine: Machine, parts: Sequence[PartResult]) -> str:
    counts = Counter(check.status for part in parts for check in part.checks)
    lines = [
        "Seconds: " + ", ".join(f"{part.name} {part.seconds:.0f}" for part in parts),
        "Checks: " + ", ".join(f"{counts[status]} {status}" for status in (PASSED, FAILED, NOT_RUN)),
    ]
    return "\n".join(lines if machine.cards else [*lines, TOY_NOTICE])


def read_results(out: Path, machine: Machine, logs: Sequence[Path]) -> list[PartResult]:
    """Those that earlier pieces wrote into `out`. `logs` are the further files that this run would write."""
    try:
        record = json.loads((out / "results.json").read_text(encoding="utf-8"))
        earlier = Machine(**record["machine"])
        parts = [
            PartResult(part["name"], [CheckResult(**row) for row in part["checks"]], part["seconds"], part["finished"])
            for part in record["parts"]
        ]
    except (OSError, ValueError, KeyError, TypeError):
        if taken := [path for path in (out / "results.json", out / "results.txt", *logs) if path.exists()]:
            raise OtherResults(f"{taken[0]} is not from a run that can be continued.") from None
        return []
    if earlier.setup != machine.setup:
        raise OtherResults(f"{out} holds the results of another card, commit or library:\n{heading(earlier)}.")
    return parts


def write_results(out: Path, machine: Machine, parts: Sequence[PartResult]) -> None:
    record = {
        "notice": None if machine.cards else TOY_NOTICE,
        "machine": asdict(machine),
        "parts": [{"name": part.name, "status": part.status} | asdict(part) for part in parts],
    }
    # Through loads, so that NaN and infinity, which JSON lacks, become null.
    strict = json.loads(json.dumps(record), parse_constant=lambda _: None)
    table = "\n\n".join([heading(machine), *map(rows, parts), summary(machine, parts)])
    for name, text in (("results.json", json.dumps(strict, indent=2)), ("results.txt", table)):
        partial = out / f".{name}.partial"
        partial.write_text(text + "\n", encoding="utf-8")
        partial.replace(out / name)
