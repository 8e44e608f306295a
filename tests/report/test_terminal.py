import re

from sft_app import main
from sft_app.evaluation import samples
from sft_app.report import run_report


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


def test_a_tty_gets_a_bar_and_its_cursor_back(overrides, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(["train", *overrides, "trainer.max_steps=3"]) == 0

    printed = capsys.readouterr().out
    frames = re.findall(r"━.*?(\d)/3.*? loss \S+ lr \S+ grad \S+ \S+ tokens/s \S+ left", printed)
    assert set(frames) == {"1", "2", "3"}
    assert printed.rindex("\x1b[?25h") > printed.rindex("\x1b[?25l")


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
