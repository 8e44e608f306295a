"""Lets processes take turns on a machine whose speed drifts, and counts only the time that each was granted."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

TURN_SECONDS = 2.0
# For every contender alike: glibc keeps freed memory, in huge pages.
ALLOCATOR = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736:glibc.malloc.hugetlb=1"


@dataclass
class Contender:
    name: str
    process: subprocess.Popen
    marks_file: Path
    turns: list[tuple[float, float]] = field(default_factory=list)

    def marks(self) -> list[dict]:
        """Each mark after the first, with the `seconds` granted since the one before."""
        marks = [json.loads(line) for line in self.marks_file.read_text().splitlines()]
        granted = [sum(max(0, min(end, mark["time"]) - start) for start, end in self.turns) for mark in marks]
        return [mark | {"seconds": granted[index] - granted[index - 1]} for index, mark in enumerate(marks) if index]


def mark(**values: float) -> None:
    """Called in a contender, at the end of each piece of work."""
    with Path(os.environ["MARKS_FILE"]).open("a") as file:
        file.write(json.dumps({"time": time.monotonic(), **values}) + "\n")


def take_turns(commands: dict[str, list[str]], folder: Path, *, beside: dict[str, list[str]]) -> dict[str, list[dict]]:
    """Run `python -m ...` commands to their end. Those `beside` them get short turns for as long as any other runs."""
    everyone = []
    try:
        for name, command in (commands | beside).items():
            marks_file = folder / f"{len(everyone)}.marks"
            marks_file.write_text("")
            environment = os.environ | {"GLIBC_TUNABLES": ALLOCATOR, "MARKS_FILE": str(marks_file)}
            with marks_file.with_suffix(".log").open("w") as log:
                process = subprocess.Popen([sys.executable, "-m", *command], env=environment, stdout=log, stderr=log)
            process.send_signal(signal.SIGSTOP)
            everyone.append(Contender(name, process, marks_file))
        while any(contender.process.poll() is None for contender in everyone if contender.name in commands):
            for contender in everyone:
                _grant(contender, TURN_SECONDS if contender.name in commands else TURN_SECONDS / 5)
    finally:
        for contender in everyone:
            contender.process.kill()
            contender.process.wait()
    return {contender.name: contender.marks() for contender in everyone}


def _grant(contender: Contender, seconds: float) -> None:
    process = contender.process
    if process.poll() is None:
        start = time.monotonic()
        process.send_signal(signal.SIGCONT)
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGSTOP)
        contender.turns.append((start, time.monotonic()))
    if process.returncode:
        log = contender.marks_file.with_suffix(".log").read_text()
        raise SystemExit(f"{contender.name} failed with {process.returncode}:\n{log[-3000:]}")
