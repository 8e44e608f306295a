"""Whatever a part does, the others run, and the results say what happened."""

import json
import os
import signal
import subprocess
import time

import psutil
import pytest

from qualify.context import NotRun, require
from qualify.machine import Machine
from qualify.parts import PARTS, Part, parts_named
from qualify.results import OtherResults


def passes(context):
    with context.check("fine") as check:
        check.figures["error"] = float("nan")


def fails_twice_and_goes_on(context):
    with context.check("wrong"):
        require(False, "2 is not 3")
    with context.check("raises"):
        context.call(int, "three")
    with context.check("killed"):
        context.call(signal.raise_signal, signal.SIGKILL)
    passes(context)


def cannot_run(context):
    with context.check("absent"):
        raise NotRun("needs two cards")


@pytest.mark.long
def test_a_failure_a_crash_and_a_hang_cost_only_their_part(qualify, tmp_path):
    def crashes(context):
        passes(context)
        os.kill(os.getpid(), signal.SIGKILL)

    def hangs(context):
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        (tmp_path / "seen").write_text((tmp_path / "results.json").read_text())
        time.sleep(600)

    works = (fails_twice_and_goes_on, crashes, hangs, lambda context: None, passes)
    found = qualify(*(Part(str(n), 5 if work is hangs else 60, work) for n, work in enumerate(works)))
    assert found.code == 1
    assert list(found.parts.values()) == ["failed"] * 4 + ["passed"]
    assert [[check["detail"] for check in part["checks"]] for part in found.record["parts"][:4]] == [
        [
            "2 is not 3",
            "ValueError: invalid literal for int() with base 10: 'three'",
            "the process was killed by signal 9",
            "",
        ],
        ["", "its process was killed by signal 9; see 1.log"],
        ["stopped at its limit of 5 s; see 2.log"],
        ["checked nothing; see 3.log"],
    ]
    assert "in hangs" in (tmp_path / "2.log").read_text()
    child = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    so_far = json.loads((tmp_path / "seen").read_text())
    assert [part["status"] for part in so_far["parts"]] == ["failed", "failed", "not run", "not run", "not run"]


def test_an_interrupted_run_keeps_its_results(qualify, tmp_path):
    def interrupts(context):
        passes(context)
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            qualify(Part("a", 60, passes), Part("b", 60, interrupts), Part("c", 60, passes))
    finally:
        signal.signal(signal.SIGINT, before)
    parts = json.loads((tmp_path / "results.json").read_text())["parts"]
    statuses = [[check["status"] for check in part["checks"]] for part in parts]
    assert statuses == [["passed"], ["passed", "failed"], ["not run"]]


def test_what_could_not_run_is_not_passed_and_not_failed(qualify):
    found = qualify(Part("nccl", 60, cannot_run))
    assert (found.code, found.parts) == (0, {"nccl": "not run"})
    assert "not run  needs two cards" in found.table
    assert "0 passed, 0 failed, 1 not run" in found.table


def test_the_results_name_the_card_or_say_that_there_was_none(qualify, tmp_path):
    toy = qualify(Part("a", 60, passes))
    assert toy.table.startswith("NO GPU: this ran at toy size on a CPU, and gloo stood in for NCCL")
    assert toy.record["notice"] in toy.table
    assert toy.checks["fine"]["figures"] == {"error": None}
    for path in tmp_path.iterdir():
        path.unlink()
    real = qualify(Part("a", 60, passes), machine=Machine("NVIDIA L4", 2, 21.5, True, {"nccl": "2.28.9"}, "fork"))
    assert real.table.startswith("2 × NVIDIA L4, 21.5 GiB free\nnccl 2.28.9")
    assert (real.record["notice"], real.record["machine"]["card"]) == (None, "NVIDIA L4")
    assert "NO GPU" not in real.table


def test_pieces_end_in_time_and_add_up_to_one_result_file(qualify, tmp_path, monkeypatch):
    monkeypatch.setattr("qualify.runner._ENDING_SECONDS", 0)
    started = tmp_path / "started"

    def noted(name, estimate):
        def run(context):
            is_again = started.exists() and name in started.read_text()
            with started.open("a") as file:
                file.write(name)
            time.sleep(600 * (name == "c" and not is_again))
            passes(context)

        return Part(name, 900, run, estimate)

    parts = noted("a", 0), noted("b", 500), noted("c", 0)
    first = qualify(*parts, seconds=3)
    assert (first.code, first.parts) == (0, {"a": "passed", "b": "not run", "c": "not run"})
    second = qualify(*parts, seconds=60)
    assert (second.code, second.parts) == (0, dict.fromkeys("abc", "passed"))
    assert started.read_text() == "acbc"


def test_a_part_that_no_piece_can_hold_fails(qualify):
    found = qualify(Part("a", 900, lambda _: time.sleep(600)), seconds=0.1)
    assert (found.code, found.parts) == (1, {"a": "failed"})


def test_named_parts_join_the_results_of_the_same_machine_only(qualify, tmp_path):
    (tmp_path / "a.log").write_text("mine")
    with pytest.raises(OtherResults, match=r"a\.log"):
        qualify(Part("a", 60, passes))
    assert (tmp_path / "a.log").read_text() == "mine"
    assert qualify(Part("b", 60, fails_twice_and_goes_on)).code == 1
    found = qualify(Part("c", 60, passes))
    assert (found.code, found.parts) == (1, {"b": "failed", "c": "passed"})
    with pytest.raises(OtherResults, match="another card"):
        qualify(Part("c", 60, passes), machine=Machine("NVIDIA L4", 1, 21.5, True, {"torch": "1.2.3"}, "fork"))


def test_every_part_fits_a_piece_of_five_minutes():
    assert max(part.estimate for part in PARTS) < 240
    assert [part.name for part in parts_named("speed")] == ["speed-lora", "speed-float8", "speed-full", "speed-small"]
