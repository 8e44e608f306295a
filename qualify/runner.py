"""Runs each part in a process group of its own, so that a crash or a hang costs only that part."""

import faulthandler
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from qualify import processes, results
from qualify.context import Context
from qualify.machine import Machine
from qualify.parts import Part
from qualify.results import FAILED, NOT_RUN, CheckResult, PartResult
from sft_app.console import say

_WHOLE_PART = "the part as a whole"


def run_parts(parts: Sequence[Part], machine: Machine, out: Path) -> int:
    """Returns the exit code. The files in `out` are complete after each part, also after an interrupted one."""
    found = [PartResult(part.name, [CheckResult(_WHOLE_PART, NOT_RUN, "the run ended before it")]) for part in parts]
    results.write_results(out, machine, found)
    say(results.heading(machine) + "\n")
    for index, part in enumerate(parts):
        with tempfile.TemporaryDirectory(prefix="qualify-", ignore_cleanup_errors=True) as scratch:
            context = Context(machine, Path(scratch), out / f"{part.name}.log")
            started, fault = time.monotonic(), "interrupted"
            try:
                fault = _supervise(part, context)
            finally:
                checks = context.recorded()
                if fault or not checks:
                    checks.append(
                        CheckResult(_WHOLE_PART, FAILED, f"{fault or 'checked nothing'}; see {context.log.name}")
                    )
                found[index] = PartResult(part.name, checks, round(time.monotonic() - started, 1))
                results.write_results(out, machine, found)
        say(results.rows(found[index]) + "\n")
    say(f"{results.summary(machine, found)}\nResults and logs: {out}")
    return int(any(part.status == FAILED for part in found))


def _supervise(part: Part, context: Context) -> str:
    """What went wrong outside the part's checks, if anything."""
    context.log.write_text("")
    process = processes.start(context.machine.start_method, _run, part, context)
    assert process.pid is not None
    deadline = time.monotonic() + part.seconds
    try:
        # Not `join`, which waits for a pipe that the part's own children keep open after it has crashed.
        while process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.05)
        if not process.is_alive():
            return f"its process {processes.ending(process.exitcode)}" if process.exitcode else ""
        _signal_group(process.pid, signal.SIGUSR2)
        time.sleep(0.5)
        return f"stopped at its limit of {part.seconds:g} s"
    finally:
        _signal_group(process.pid, signal.SIGKILL)
        process.kill()
        process.join(30)


def _signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, number)


def _run(part: Part, context: Context) -> None:
    os.setsid()
    sys.stdout = sys.stderr = context.log.open("a", buffering=1, encoding="utf-8")
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    # The log then shows where each process crashed or hung.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    try:
        part.run(context)
    except Exception as error:
        traceback.print_exc()
        context.record(CheckResult(_WHOLE_PART, FAILED, processes.describe(error)))
