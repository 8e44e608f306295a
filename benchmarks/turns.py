"""Lets processes take turns on a machine whose speed drifts, and counts only the time that each was granted."""

import json
import math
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
        marks = self._read_marks()
        granted = [self._granted_until(mark["time"]) for mark in marks]
        return [mark | {"seconds": granted[index] - granted[index - 1]} for index, mark in enumerate(marks) if index]

    def progress(self) -> tuple[int, float, float]:
        """Steps done; how much of the next, to judge by the last; and the seconds granted for it."""
        granted = [0.0, *(self._granted_until(mark["time"]) for mark in self._read_marks())]
        since = self._granted_until(math.inf) - granted[-1]
        return len(granted) - 1, since / (granted[-1] - granted[-2]) if len(granted) > 2 else 0.0, since

    def require_no_failure(self) -> None:
        if not (code := self.process.poll()):
            return
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"failed with exit code {code}"
        hint = ", perhaps for lack of memory: run fewer at a time" if code == -signal.SIGKILL else ""
        raise SystemExit(f"{self.name} {ending}{hint}.\n{self.marks_file.with_suffix('.log').read_text()[-3000:]}")

    def _read_marks(self) -> list[dict]:
        return [json.loads(line) for line in self.marks_file.read_text().split("\n")[:-1]]

    def _granted_until(self, moment: float) -> float:
        return sum(max(0, min(end, moment) - start) for start, end in self.turns)


def mark(**values: float) -> None:
    """Called in a contender, at the end of each piece of work."""
    with Path(os.environ["MARKS_FILE"]).open("a") as file:
        file.write(json.dumps({"time": time.monotonic(), **values}) + "\n")


def take_turns(commands: dict[str, list[str]], folder: Path, *, beside: dict[str, list[str]]) -> dict[str, list[dict]]:
    """Run `python -m ...` commands to their end. Those `beside` them get short turns while the others are timed."""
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
        while running := [one for one in everyone if one.name in commands and one.process.returncode is None]:
            # The turn goes to whoever is behind, or the faster would be timed in other minutes than the slower.
            behind = min(running, key=Contender.progress)
            timed = behind.progress()[0] > 0
            _grant(behind, TURN_SECONDS)
            for contender in everyone[len(commands) :] if timed else ():
                _grant(contender, TURN_SECONDS / 10)
            for contender in everyone:  # one that is stopped can be killed too, such as for lack of memory
                contender.require_no_failure()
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
