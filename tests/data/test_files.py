"""Files as people save them give the same samples as clean ones."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from sft_app.data.prepare import write_rejected
from sft_app.data.readers import json_files
from sft_app.errors import InputError
from sft_app.notices import texts
from tests.data.views import END, exchange, ids_of, marked, supervised
from tests.helpers import read_jsonl, write_jsonl

ROWS = [
    {"instruction": "Où est le café?", "output": 'Là, "juste" ici; à 5 €'},
    {"instruction": "two\nlines", "output": "a,b\tc"},
    {"instruction": "last", "output": "one"},
]
EXPECTED = [exchange(row["instruction"], row["output"]) for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("instruction", "output"), rows=ROWS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in rows)])
    return out.getvalue()


def arrow_bytes(open_writer):
    out, rows = io.BytesIO(), pa.Table.from_pylist(ROWS)
    with open_writer(out, rows.schema) as writer:
        writer.write_table(rows)
    return out.getvalue()


FILES = {
    "clean.jsonl": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank_lines.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "no_last_newline.jsonl": LINES.rstrip(),
    "joined_with_boms.jsonl": "".join("\ufeff" + line for line in LINES.splitlines(keepends=True)),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16_no_bom.jsonl": LINES.encode("utf-16-be"),
    "windows.jsonl": LINES.encode("cp1252"),
    "compressed.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "indented.json": json.dumps(ROWS, indent=2),
    "record_per_line.json": "[" + ",\n".join(map(json.dumps, ROWS)) + "]",
    "indented_records.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"data": ROWS}, indent=1),
    "clean.csv": table(),
    "tabs.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "excel.csv": ("sep=;\n" + table(";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode_text.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "windows.csv": table().encode("cp1252"),
    "title.csv": "Support answers, 2024\nExported by,Ann\n\n" + table(),
    "blank_rows.csv": table().replace("last", ",\n\nlast") + ",\n",
    "header.csv": table(header=(" Instruction ", "OUTPUT")),
    "padded.csv": table(header=("instruction", " output")).replace("last,", "last, "),
    "joined.csv": table(rows=ROWS[:1]) + table(rows=ROWS[1:]),
    "compressed.csv.gz": gzip.compress(table().encode(), mtime=0),
    "rows.parquet": arrow_bytes(parquet.ParquetWriter),
    "file.arrow": arrow_bytes(pa.ipc.new_file),
    "stream.arrow": arrow_bytes(pa.ipc.new_stream),
}


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_same_samples_however_it_is_saved(prepare, save, name):
    data = prepare(save(name, FILES[name]))
    assert marked(data) == EXPECTED
    assert ids_of(data.train) == ["data:1", "data:2", "data:3"]


def test_a_line_separator_inside_a_json_string_does_not_end_the_line(prepare, save):
    path = save("a.jsonl", '{"question": "a\u2028b\x85c", "answer": "d"}\n' * 2)
    assert marked(prepare(path)) == [exchange("a\u2028b\x85c", "d")] * 2


def test_cell_text_is_never_retyped(prepare, save):
    answers = ["\0", "2024-01-01", "null", "NA", "007", "1e3", "TRUE", " 1.50 ", "[1]"]
    path = save("a.csv", "question,answer\n" + "".join(f"q,{answer}\n" for answer in answers))
    assert supervised(prepare(path)) == [[answer + END] for answer in answers]
    numbers = ["42", "1.10", "1e3", "0", "false"]
    for name, content in {"a.jsonl": "{}\n", "a.json": "[{}]"}.items():
        rows = (",\n" if name == "a.json" else "\n").join(f'{{"question": "q", "answer": {n}}}' for n in numbers)
        assert supervised(prepare(save(name, content.format(rows)))) == [[number + END] for number in numbers]


def test_a_table_of_one_column_keeps_its_indents(prepare, save):
    assert marked(prepare(save("a.csv", "text\n red cat\n"))) == [f" red« cat{END}»"]


def test_quotes_in_a_tsv_that_does_not_use_quoting_stay(prepare, save):
    path = save("a.tsv", 'question\tanswer\nsay it\t"Hello" he said\n')
    assert marked(prepare(path)) == [exchange("say it", '"Hello" he said')]


def test_types_may_differ_between_rows_and_fields_may_appear_late(prepare, save):
    rows = [{"id": number, "input_ids": [5, 6]} for number in range(1, 50_000)]
    rows.append({"id": "last", "question": "q", "answer": "a", "topic": "late"})
    corpus = prepare(rows).train
    assert [corpus.origin(index).user_id for index in (0, 49_999)] == ["1", "last"]
    assert corpus.origin(49_999).line == 50_000
    assert corpus.column("topic")[-2:] == ["", "late"]


@pytest.mark.parametrize(
    ("name", "lines"), [("blank_lines.jsonl", [2, 4, 6]), ("indented.json", [2, 6, 10]), ("title.csv", [5, 6, 8])]
)
def test_a_sample_knows_its_line(prepare, save, name, lines):
    corpus = prepare(save(name, FILES[name])).train
    assert [corpus.origin(index).line for index in range(3)] == lines


def test_a_document_is_read_across_buffer_ends(prepare, save, monkeypatch):
    monkeypatch.setattr(json_files, "_BLOCK", 1000)
    rows = [{"question": "é" * (n * 37 % 2500 + 1), "answer": str(n), "x": [True, None, 1.5]} for n in range(60)]
    data = prepare(save("a.json", json.dumps(rows, indent=1)), max_length=8000)
    assert marked(data) == [exchange(row["question"], row["answer"]) for row in rows]


def test_folders_and_globs(prepare, save, tmp_path):
    save("set/b/part.csv", table(rows=ROWS[1:]))
    save("set/a.jsonl", json.dumps(ROWS[0]))
    save("set/README.md", "not data")
    save("set/.hidden.jsonl", "not data")
    data = prepare(tmp_path / "set")
    assert marked(data) == EXPECTED
    assert data.train.origin(2).file == str(tmp_path / "set/b/part.csv")
    assert marked(prepare(tmp_path / "set/**/*.csv")) == EXPECTED[1:]


def test_a_test_file_beside_the_training_file_is_not_trained_on(prepare, save, tmp_path):
    save("set/x_train.csv", table(rows=ROWS[:2]))
    save("set/x_test.csv", table(rows=ROWS[2:]))
    data = prepare(tmp_path / "set", val_path=tmp_path / "set")
    assert (marked(data), len(data.validation)) == (EXPECTED[:2], 1)
    assert "x_test.csv" in texts(data.notices, warnings=False)[0]
    assert marked(prepare(tmp_path / "set", split="test")) == EXPECTED[2:]


def test_splits_that_differ_by_a_number_are_told_apart(prepare, save, tmp_path):
    for name, row in zip(["2023_fold_1-2", "2024_fold_2-1"], ROWS, strict=False):
        save(f"set/{name}.jsonl", json.dumps(row))
    assert marked(prepare(tmp_path / "set", split="2024")) == EXPECTED[1:2]
    assert marked(prepare(tmp_path / "set", split="fold1")) == EXPECTED[:1]


@pytest.mark.parametrize(("path", "key"), [("set", "config"), ("set/a.jsonl", "split"), ("set/*.jsonl", "split")])
def test_a_choice_that_cannot_apply_is_refused(prepare, save, tmp_path, path, key):
    save("set/a.jsonl", LINES)
    with pytest.raises(InputError, match=rf"data\.{key} .*eave it out"):
        prepare(tmp_path / path, **{key: "other"})


def test_save_to_disk_folders(prepare, tmp_path):
    from datasets import Dataset, DatasetDict

    splits = DatasetDict(train=Dataset.from_list(ROWS), other=Dataset.from_list(ROWS[:1]))
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    assert marked(prepare(tmp_path / "saved")) == marked(prepare(tmp_path / "saved/train")) == EXPECTED
    assert marked(prepare(tmp_path / "saved", split="other")) == EXPECTED[:1]
    with pytest.raises(InputError, match=r"data\.split .*other"):
        prepare(tmp_path / "saved", split="missing")
    with pytest.raises(InputError, match="one saved data set"):
        prepare(tmp_path / "saved/train", split="other")


def test_the_first_twenty_bad_rows_come_together_and_can_be_skipped(prepare, save, tmp_path):
    path = save("a.jsonl", "".join(json.dumps(ROWS[0]) + "\n{broken\n" for _ in range(25)))
    for _ in range(2):  # the second time, from the cache that skipping has filled
        with pytest.raises(InputError, match=r"data\.bad_rows=skip") as error:
            prepare(path)
        assert str(error.value).count("not valid JSON") == 20
        assert f"{path}:2:" in str(error.value) and f"{path}:40:" in str(error.value)
        data = prepare(path, bad_rows="skip")
    assert ids_of(data.train)[:2] == ["data:1", "data:3"]
    rejected = read_jsonl(write_rejected(data, tmp_path / "run"))
    assert [(row["file"], row["line"]) for row in rejected] == [(str(path), line) for line in range(2, 51, 2)]


BAD_LINES = {
    "over the limit of 8 MiB": lambda: json.dumps({"question": "q", "answer": "a" * 2**23}),
    "nested more than 64": lambda: '{"question": "q", "answer": "a", "x": ' + "[" * 70 + "]" * 70 + "}",
    "levels deep": lambda: '{"x": ' + "[" * 100_000,
    "5,000 messages": lambda: json.dumps({"history": [["q", "a"]] * 2501}),
    "surrogate": lambda: '{"question": "q", "answer": "\\ud83d"}',
    "not an object": lambda: "17",
    "too many digits": lambda: '{"question": "q", "answer": ' + "9" * 5000 + "}",
}


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_bad_first_line_costs_only_its_own_row(prepare, save, cause):
    path = save("a.jsonl", (BAD_LINES[cause]() + "\n" + LINES).encode(errors="surrogateescape"))
    with pytest.raises(InputError, match=f"a.jsonl:1: .*{cause}"):
        prepare(path)
    assert marked(prepare(path, bad_rows="skip")) == EXPECTED


UNREADABLE = {
    "empty.jsonl": ("", "it is empty"),
    "empty.json": ("[]", "it is empty"),
    "header_only.csv": ("question,answer\n", "it is empty"),
    "twice.csv": ("question,answer,Answer\na,b,c\n", "two columns are named 'answer'"),
    "no_header.csv": ("a cat,sleeps\na dog,runs\n", "Columns: a cat .*, sleeps"),
    "open_quote.csv": ('question,answer\na,"b\nc,d\n', "open_quote.csv:2: a quoted cell"),
    "unquoted_comma.csv": ("question,answer\nwell, why,because\n", "unquoted_comma.csv:2: .*more cells"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-20], r"cut.json:\d+: not valid JSON"),
    "unclosed.json": (json.dumps(ROWS, indent=1)[:-1], "cut short"),
    "cut.jsonl.gz": (FILES["compressed.jsonl.gz"][:-12], "corrupt or cut short"),
    "cut.parquet": (FILES["rows.parquet"][:-12], "corrupt or cut short"),
    "book.xlsx": (b"PK\x03\x04" + bytes(range(200)), "workbook"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_file_is_refused_with_the_reason(prepare, save, name):
    content, reason = UNREADABLE[name]
    with pytest.raises(InputError, match=reason):
        prepare(save(name, content), bad_rows="skip")


@pytest.mark.parametrize("path", ["missing.jsonl", "folder/missing.jsonl", "/no/such/folder", "nothing*.csv"])
def test_a_missing_file_is_reported_before_the_tokenizer_is_loaded(prepare, path):
    with pytest.raises(InputError, match=r"data\.path="):
        prepare(path, model__name="/no/such/model")


def test_an_unknown_model_is_reported(prepare, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    for name in ("/no/such/model", tmp_path):
        with pytest.raises(InputError, match=r"model\.name="):
            prepare(path, model__name=name)
