"""Runs each part in a process group of its own, so that a crash or a hang costs only that part."""

import faulthandler
import math
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qualify import processes, results
from qualify.context import Context
from qualify.machine import Machine
from qualify.parts import Part
from qualify.results import FAILED, NOT_RUN, CheckResult, PartResult
from sft_app.console import say

_WHOLE_PART, _LEFT = "the part as a whole", "the run ended before it did"
_ENDING_SECONDS = 15  # to stop a part, delete its files and exit


def run_parts(parts: Sequence[Part], machine: Machine, out: Path, deadline: float = math.inf) -> int:
    """Returns the exit code. The files in `out` are complete after each part, also after an interrupted one.

    The results join those in `out`. With a `deadline` on the monotonic clock, parts that have finished there are left
    out, and so are those that would not end in time.
    """
    logs = {part.name: out / f"{part.name}.log" for part in parts}
    found = {part.name: part for part in results.read_results(out, machine, list(logs.values()))}
    is_piece = math.isfinite(deadline)
    due = [part for part in parts if not (is_piece and part.name in found and found[part.name].finished)]
    for part in due:
        found.setdefault(part.name, PartResult(part.name, [CheckResult(_WHOLE_PART, NOT_RUN, _LEFT)]))
    results.write_results(out, machine, list(found.values()))
    say(results.heading(machine) + "\n")
    for part in due:
        started, is_first = time.monotonic(), part is due[0]
        remaining = deadline - started - _ENDING_SECONDS
        if part.estimate > remaining and not is_first:
            continue
        with tempfile.TemporaryDirectory(prefix="qualify-", ignore_cleanup_errors=True) as scratch:
            context, fault = Context(machine, Path(scratch), logs[part.name]), None
            try:
                fault = _supervise(replace(part, seconds=min(part.seconds, max(0, remaining))), context)
            finally:
                seconds = time.monotonic() - started
                # The first part had a whole piece, so another would end it no differently.
                is_cut_short = bool(fault) and not is_first and seconds >= remaining
                found[part.name] = _result(part, context, fault, round(seconds, 1), is_cut_short=is_cut_short)
                results.write_results(out, machine, list(found.values()))
        say(results.rows(found[part.name]) + "\n")
    say(f"{results.summary(machine, list(found.values()))}\nResults and logs: {out}")
    if left := [part.name for part in due if not found[part.name].finished]:
        say(f"Still to run, by the same command: {', '.join(left)}")
    return int(any(part.status == FAILED for part in found.values()))


def _result(part: Part, context: Context, fault: str | None, seconds: float, *, is_cut_short: bool) -> PartResult:
    """`fault` is None if the part was interrupted."""
    checks = context.recorded()
    if is_cut_short:
        failed = [check for check in checks if check.status == FAILED]
        return PartResult(part.name, [*failed, CheckResult(_WHOLE_PART, NOT_RUN, _LEFT)], seconds)
    if fault != "" or not checks:
        cause = "interrupted" if fault is None else fault or "checked nothing"
        checks.append(CheckResult(_WHOLE_PART, FAILED, f"{cause}; see {context.log.name}"))
    return PartResult(part.name, checks, seconds, finished=fault is not None)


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
        return f"stopped at its limit of {part.seconds:.0f} s"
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
