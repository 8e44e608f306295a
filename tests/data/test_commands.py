"""`preview` and `prepare`, as typed."""

import pytest

import sft_app
from tests.data.views import END, chat, runs
from tests.helpers import read_jsonl, tiny_tokenizer, write_jsonl

HOSTILE = "[bold red]x[/] :smile: \x1b[2J\x1b]0;title\x07 漢🙂"


@pytest.fixture
def command(tokenizer_folder, tmp_path):
    def run(name, rows, *overrides):
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
        words = [f"model.name={tokenizer_folder}", f"data.cache_dir={tmp_path}/cache", f"run_dir={tmp_path}/run"]
        return sft_app.main([name, f"data.path={path}", *words, *overrides])

    return run


def test_preview_writes_both_splits_in_file_order(command, tmp_path, capsys):
    rows = [chat(f"q{number}", f"a{number}") for number in range(12)]
    assert command("preview", rows, "preview.samples=all", "data.val_fraction=0.5") == 0
    samples, tokenizer = read_jsonl(tmp_path / "run/preview.jsonl"), tiny_tokenizer()
    assert [(sample["id"], sample["domain"]) for sample in samples] == [(f"data:{n}", "data") for n in range(1, 13)]
    for number, (sample, row) in enumerate(zip(samples, rows, strict=True)):
        assert sample["input_ids"] == tokenizer.apply_chat_template(row["messages"], return_dict=False)
        is_target = [label == token for token, label in zip(sample["input_ids"], sample["labels"], strict=True)]
        assert [text for loss, text in runs(tokenizer, sample["input_ids"], is_target) if loss] == [f"a{number}{END}"]
        assert sample["labels"].count(-100) == is_target.count(False)
    out = capsys.readouterr().out
    assert f"⟦a3{END}⟧" in out and ", validation;" in out
    assert command("preview", rows, "preview.samples=2") == 0
    assert read_jsonl(tmp_path / "run/preview.jsonl") == samples[:2]


@pytest.mark.parametrize("colour", [False, True])
def test_preview_shows_the_users_text_as_text(command, capsys, monkeypatch, colour):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(colour)))
    assert command("preview", [chat(HOSTILE, HOSTILE, topic=HOSTILE)], "data.columns.domain=topic") == 0
    out = capsys.readouterr().out
    assert "\x1b[2J" not in out and "\x07" not in out and "\ufffd" not in out
    assert ("\x1b[1;32m" in out) == colour
    assert out.count("[bold red]x[/] :smile: \\x1b[2J\\x1b]0;title\\x07 漢🙂") == (1 if colour else 3)


def test_prepare_stops_at_a_bad_row_or_lists_it(command, tmp_path, capsys):
    rows = [chat("q", "a"), {"messages": "none"}]
    assert command("prepare", rows) == 2
    assert "rows.jsonl:2: " in capsys.readouterr().err
    assert command("prepare", rows, "data.bad_rows=skip") == 0
    assert "1 training samples" in capsys.readouterr().out
    [rejected] = read_jsonl(tmp_path / "run/rejected.jsonl")
    assert (rejected["id"], rejected["line"]) == ("data:2", 2)


def test_a_column_that_only_mentions_media_can_be_passed_over(overrides, tmp_path, capsys):
    rows = [{"prompt": "Who called?", "response": "A baker.", "source_file": "call.mp3"}]
    words = ["preview", *overrides, f"data.path={write_jsonl(tmp_path / 'calls.jsonl', rows)}"]
    assert sft_app.main(words) == 2 and "data.columns.images=" in capsys.readouterr().err
    assert sft_app.main([*words, "data.columns.images="]) == 0 and "A baker." in capsys.readouterr().out
