"""Folders, compression, workbooks and encodings: each file is read, or named."""

import bz2
import gzip
import json
import lzma
import random

import openpyxl
import pytest
from xopen import xopen

import sft_app
from sft_app.errors import InputError
from sft_app.notices import texts
from tests.data.views import END, chat, supervised
from tests.helpers import read_jsonl, write_jsonl


def line(answer):
    return (json.dumps(chat("q", answer)) + "\n").encode()


def test_every_kind_of_shard_is_read_and_the_rest_is_named(prepare, tmp_path):
    folder, elsewhere = tmp_path / "data", tmp_path / "elsewhere"
    folder.mkdir(), elsewhere.mkdir()
    for name, compress in {
        "1.jsonl.gz": bytes,
        "2.jsonl": gzip.compress,
        "3.jsonl.bz2": bz2.compress,
        "4.json.xz": lzma.compress,
    }.items():
        (folder / name).write_bytes(compress(line(name[0])))
    with xopen(folder / "5.jsonl.zst", "wb", threads=0) as file:
        file.write(line("5"))
    (folder / "6.txt").write_text("Six, history, and\nmore history, too.\n")
    book = openpyxl.Workbook()
    for cells in (["A title"], [], ["Question", "Answer"], ["two\nlines", 7], ["q", 7.5]):
        book.active.append(cells)
    book.create_sheet("Notes").append(["x"])
    book.save(folder / "7.xlsx")
    (elsewhere / "8.jsonl").write_bytes(line("8"))
    (folder / "linked").symlink_to(elsewhere)
    (elsewhere / "loop").symlink_to(folder)
    (folder / "gone.png").symlink_to(tmp_path / "nothing")
    (folder / "empty.jsonl").touch()
    (folder / "README.txt").write_text("About these files.")
    rng = random.Random(0)
    planted = [f"{rng.random()}.{suffix}" for suffix in ("bin", "pkl", "jsonl.bak")]
    for name in planted:
        (folder / name).write_bytes(line("never"))
    data = prepare(folder)
    answers = [answer.removesuffix(END)[-8:] for (answer,) in supervised(data)]
    assert answers == [*"12345", "ry, too.", "7", "7.5", "8"]
    assert data.train.origin(7).line == 5
    told = "\n".join(texts(data.notices, warnings=True))
    assert all(name in told for name in ("gone.png", "empty.jsonl", "README.txt", "6.txt", *planted))
    assert any("Notes" in text for text in texts(data.notices, warnings=False))


@pytest.mark.parametrize("path", [".", "**/*.jsonl"])
def test_results_and_caches_are_never_data(overrides, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", [chat(f"q{number}", "a") for number in range(9)])
    words = [*overrides, f"data.path={path}", "preview.samples=all", "trainer.max_steps=1", "verify.at_start=false"]
    assert sft_app.main(["preview", *words, "run_dir=look"]) == sft_app.main(["train", *words]) == 0
    assert sft_app.main(["train", *words]) == sft_app.main(["preview", *words, "run_dir=again"]) == 0
    assert len(read_jsonl(tmp_path / "again" / "preview.jsonl")) == 9


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1254", "Günaydın, şu ağaç çok güzel değil mi?"),
        ("cp1250", "Zażółć gęślą jaźń, proszę."),
        ("cp1251", "Доброе утро"),
        ("cp1255", "שלום, מה שלומך היום?"),
        ("cp1252", "café"),
    ],
)
def test_a_code_page_is_guessed_aloud_and_can_be_named(prepare, tmp_path, encoding, text):
    path = tmp_path / "rows.csv"
    path.write_bytes(("question;answer\n" + f"{'q' * 300};a\n" * 10 + f"q;{text}\n").encode(encoding))
    data = prepare(path)
    (warning,) = texts(data.notices, warnings=True)
    assert "data.encoding" in warning and supervised(data)[-1][0].removesuffix(END) in warning
    named = prepare(path, encoding=encoding)
    assert (supervised(named)[-1], texts(named.notices, warnings=True)) == ([text + END], [])
    with pytest.raises(InputError, match=r"csv:12: .*not UTF-8"):
        prepare(path, encoding="utf-8")


@pytest.mark.parametrize(("encoding", "text"), [("koi8-r", "Доброе утро, друзья"), ("mac-roman", "Crème à côté")])
def test_a_code_page_that_windows_does_not_write_has_to_be_named(prepare, tmp_path, encoding, text):
    path = tmp_path / "rows.csv"
    path.write_bytes(f"question;answer\nq;a\nq;{text}\n".encode(encoding))
    with pytest.raises(InputError, match=r"csv:3: .*data\.encoding"):
        prepare(path)
    assert supervised(prepare(path, encoding=encoding))[-1] == [text + END]


@pytest.mark.parametrize("stray_line", [2, 5])
def test_a_stray_byte_costs_its_row_and_garbles_no_other(prepare, tmp_path, stray_line):
    lines = [b"question,answer", *["q,Smørrebrød".encode()] * 3]
    lines.insert(stray_line - 1, b"q,it\x92s")
    (path := tmp_path / "rows.csv").write_bytes(b"\n".join(lines))
    with pytest.raises(InputError, match=rf"csv:{stray_line}: .*data\.encoding"):
        prepare(path)
    assert supervised(prepare(path, bad_rows="skip")) == [["Smørrebrød" + END]] * 3
    with pytest.raises(InputError, match=f"line {stray_line} has bytes"):
        prepare([chat("q", "a")], system=path)


def test_a_character_may_lie_across_the_end_of_a_block(prepare, tmp_path):
    start = b"question,note,answer\nq,"
    (path := tmp_path / "rows.csv").write_bytes(start.ljust(2**18 - 2, b"x") + ",øl\n".encode())
    assert supervised(prepare(path)) == [["øl" + END]]


@pytest.mark.parametrize("name", ["old.xls", "gone.jsonl"])
def test_a_folder_is_not_trained_without_rows_that_cannot_be_read(prepare, tmp_path, name):
    (folder := tmp_path / "data").mkdir()
    (folder / "1.jsonl").write_bytes(line("1"))
    (folder / name).touch() if name == "old.xls" else (folder / name).symlink_to(tmp_path / "nothing")
    with pytest.raises(InputError, match=name):
        prepare(folder)
    assert supervised(prepare(folder / "1*")) == [["1" + END]]


@pytest.mark.parametrize("name", ["tokens.bin", "flags.bin", "samples.arrow"])
def test_a_changed_byte_in_the_cache_is_noticed_and_rebuilt(prepare, tmp_path, name, capsys):
    path = write_jsonl(tmp_path / "rows.jsonl", [chat("q", "a")])
    file = prepare(path).train.stored[0].store.folder / name
    whole = file.read_bytes()
    file.unlink()
    file.write_bytes(whole[:8] + bytes([whole[8] ^ 1]) + whole[9:])
    prepare(path)
    assert file.read_bytes() == whole
    assert "made again" in capsys.readouterr().err
