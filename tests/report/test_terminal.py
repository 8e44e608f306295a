import io
import os
import pty
import re
import signal
import subprocess
import sys

import pytest
from lightning.pytorch.callbacks import TQDMProgressBar

from sft_app import load_config, main, make_trainer
from sft_app.console import warn
from sft_app.evaluation import samples
from sft_app.lightning.callbacks.recorder import Recorder
from sft_app.report import run_report
from tests.helpers import read_jsonl


def test_without_a_tty_there_is_a_plan_then_plain_lines_then_the_results(watched_run):
    printed, last = watched_run.printed, watched_run.metrics[-1]
    assert "\x1b" not in printed and "\r" not in printed
    assert f"{last['tokens/total']:,} tokens in 24 steps of up to 768, resuming after step 4" in printed
    assert "32-true, portable attention" in printed
    speed = last["throughput/effective_tokens_per_s"]
    assert f"step 24/24  loss {last['train/loss']:.4f}  {speed:,.0f} tokens/s  0:00:00 left" in printed
    assert f"step 24: validation loss {last['val/loss']:.4f}" in printed
    names = ("export", "report.html", "metrics.jsonl", "checkpoints")
    assert [line[12:] for line in printed.splitlines()[-4:]] == [str(watched_run.run_dir / name) for name in names]


def test_a_tty_gets_a_bar_that_no_line_runs_into(overrides, monkeypatch, capsys):
    words = ["train", *overrides, "verify.at_start=false"]
    assert main([*words, "trainer.max_steps=1"]) == 0
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    monkeypatch.setattr(Recorder, "on_before_zero_grad", lambda *_: warn("planted [bold]"))
    assert main([*words, "trainer.max_steps=3"]) == 0

    printed = capsys.readouterr().out
    plain = re.sub(r"\x1b\[[\d;]*m", "", printed)
    assert set(re.findall(r"━ (\d)/3", plain)) == {"1", "2", "3"}
    assert set(re.findall(r"(\d)/3 loss \S+ lr \S+ grad \S+ \S+ tokens/s \S+ left", plain)) == {"2", "3"}
    erased = "\x1b[2K"
    assert plain.count(f"{erased}warning: planted [bold]\n") == 2 and f"{erased}step 3: validation loss" in plain
    assert printed.rindex("\x1b[?25h") > printed.rindex("\x1b[?25l")


def test_the_bar_can_be_turned_off_or_replaced(overrides):
    config, own = load_config(overrides), TQDMProgressBar()
    assert make_trainer(config, enable_progress_bar=False).progress_bar_callback is None
    assert make_trainer(config, callbacks=[own]).progress_bar_callback is own


def test_a_run_trains_on_when_its_pipe_is_closed(overrides, tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    monkeypatch.setattr(Recorder, "on_before_zero_grad", lambda *_: print("a callback's own line", flush=True))
    with os.fdopen(os.dup(writer), "w") as out, os.fdopen(writer, "w") as err, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        assert main(["train", *overrides, "trainer.max_steps=2", "verify.at_start=false"]) == 0
    assert (tmp_path / "run" / "export").is_dir()


@pytest.mark.slow
def test_a_hangup_saves_and_exits_75_with_the_terminal_gone(overrides, tmp_path):
    terminal, device = pty.openpty()
    command = [sys.executable, "-m", "sft_app", "train", *overrides, "trainer.max_steps=5000", "verify.at_start=false"]
    process = subprocess.Popen(command, stdout=device, stderr=device, env=os.environ | {"TERM": "xterm"})
    os.close(device)
    try:
        shown = b""
        while b"tokens/s" not in shown:
            shown += os.read(terminal, 4096)
        os.close(terminal)
        process.send_signal(signal.SIGHUP)
        assert process.wait(120) == 75
    finally:
        process.kill()
    step = read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]["step"]
    assert (tmp_path / "run" / "checkpoints" / f"step-{step:08d}").is_dir()


def test_generations_are_announced_before_they_begin(overrides, monkeypatch, capsys):
    """Long prompts take minutes, which would look like a hang."""
    printed, ask = [], samples.ask

    def note_output(*args, **kwargs):
        printed.append(capsys.readouterr().out)
        return ask(*args, **kwargs)

    monkeypatch.setattr(samples, "ask", note_output)
    assert main(["train", *overrides, "trainer.max_steps=1", "logger.report=true", "logger.generations=1"]) == 0
    assert "logger.generations=0" in printed[0].splitlines()[-1]


def test_failed_generations_and_a_failed_report_leave_the_run_finished(overrides, monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("planted")

    monkeypatch.setattr(samples, "ask", fail)
    monkeypatch.setattr(run_report, "_cards", fail)
    assert main(["train", *overrides, "trainer.max_steps=1", "logger.report=true", "logger.generations=1"]) == 0
    assert capsys.readouterr().err.count("planted") == 2


@pytest.mark.parametrize("encoding", ["ascii", "latin-1"])
def test_what_the_terminal_cannot_encode_is_shown_escaped(overrides, monkeypatch, encoding):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main(["preview", *overrides, "data.system=筷"]) == 0
    assert rb"\u7b77" in terminal.buffer.getvalue()
