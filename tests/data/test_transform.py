"""`data.transform`. The reference is a file that holds the transformed rows."""

import csv
import itertools
import json
import os
import random
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import sft_app
from sft_app.data.readers import reading
from sft_app.data.store import cache, workers
from sft_app.errors import InputError
from tests.data.views import exchange, ids_of, marked
from tests.helpers import random_chats, write_jsonl

# As a header, the first row would name more known columns than the real one.
ROWS = [{"Ask": "user", "Say": "answer"}, {"Ask": "skip", "Say": "b"}, {"Ask": "c", "Say": "007"}]


def pair(row, suffix=""):
    assert type(row) is dict
    return None if row["Ask"] == "skip" else {"prompt": row["Ask"], "response": row["Say"] + suffix}


@pytest.fixture
def slot(monkeypatch):
    """Names a function as a notebook would: in a module that has no source file."""
    module = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", module)

    def make(function, **arguments):
        module.function = function
        return {"_target_": "notebook.function", **arguments}

    return make


@pytest.mark.parametrize(("suffix", "last_line"), [("jsonl", 3), ("csv", 4), ("parquet", 3)])
def test_rows_of_each_format_are_transformed_in_their_place(prepare, slot, tmp_path, suffix, last_line):
    path = tmp_path / f"rows.{suffix}"
    if suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])
    elif suffix == "parquet":
        parquet.write_table(pa.Table.from_pylist(ROWS), path)
    else:
        write_jsonl(path, ROWS)
    held = write_jsonl(tmp_path / "held.jsonl", [ROWS[1], ROWS[2] | {next(iter(ROWS[2])): "d"}])
    data = prepare(path, transform=slot(pair, suffix="!"), val_path=held)
    assert marked(data) == [exchange("user", "answer!"), exchange("c", "007!")]
    assert (ids_of(data.train), ids_of(data.validation)) == (["data:1", "data:3"], ["validation:2"])
    assert "007!" in data.tokenizer.decode(data.validation.tokens(0))
    assert (data.train.origin(1).file, data.train.origin(1).line) == (str(path), last_line)
    dropped = [notice.text for notice in data.notices if notice.kind == "dropped_by_transform"]
    assert len(dropped) == 2 and f"1 row (first at {path}:{last_line - 1})" in dropped[0]


def test_a_transform_that_changes_nothing_gives_the_same_samples(prepare, slot, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "q", "response": 1.10}\n{broken\n[["q", "a"]]\n')
    (tmp_path / "b.csv").write_text("Export, May,\nid,prompt,response\n1,q,a\n")
    (tmp_path / "c.csv").write_text('text\n"one, two"\n')
    path = tmp_path / "[abc].*"
    plain, same = prepare(path, bad_rows="skip"), prepare(path, bad_rows="skip", transform=slot(lambda row: row))
    assert (marked(same), ids_of(same.train), same.notices) == (marked(plain), ids_of(plain.train), plain.notices)
    assert len(same.train) == 4

    def as_float(row):
        return {name: float(value) if isinstance(value, float) else value for name, value in row.items()}

    assert marked(prepare(path, bad_rows="skip", transform=slot(as_float)))[0] == exchange("q", "1.1")


def test_the_cache_and_the_identity_follow_the_output_alone(prepare, slot, tmp_path, monkeypatch):
    built, write = [], cache.write_store
    monkeypatch.setattr(cache, "write_store", lambda *arguments: built.append(write(*arguments)))
    path, ending = write_jsonl(tmp_path / "rows.jsonl", ROWS), tmp_path / "ending.txt"
    from_file = slot(lambda row: pair(row, ending.read_text()))
    ending.write_text("!")
    first = prepare(path, transform=from_file)
    ending.write_text("?")
    second = prepare(path, transform=from_file)
    assert marked(second)[1] == exchange("c", "007?")
    assert second.identity != first.identity
    assert prepare(path, transform=slot(pair, suffix="!")).identity == first.identity
    assert len(built) == 2


def test_workers_give_what_one_process_gives(prepare, slot, tmp_path, monkeypatch):
    def ids(row):
        return {"input_ids": np.arange(3, 8) + row["n"] % 7} if row["n"] % 3 else None

    path = write_jsonl(tmp_path / "rows.jsonl", [{"n": n} for n in range(300)])
    alone = prepare(path, transform=slot(ids))
    monkeypatch.setattr(reading, "BATCH_CHARS", 200)
    monkeypatch.setattr(workers, "_worker_count", lambda size: 2)
    forked = prepare(path, transform=slot(ids), cache_dir=tmp_path / "other")
    assert (forked.identity, forked.train.fingerprint) == (alone.identity, alone.train.fingerprint)
    assert (len(forked.train), forked.train.tokens(0).tolist()) == (200, [4, 5, 6, 7, 8])

    def fragile(row):
        return {"text": str(1 / (row["n"] - 250))}

    with pytest.raises(InputError, match=r'(?s)rows.jsonl:251: .*ZeroDivisionError.*test_transform.py", line.*1 / \('):
        prepare(path, transform=slot(fragile), bad_rows="skip")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda row: [row], r"jsonl:1: .* returned a list"),
        (lambda row: {"text": {1}}, r"jsonl:1: .* JSON cannot hold"),
        (lambda row: None, "nothing to train on.*3 rows .* returned None"),
        (lambda row: {"text": str(random.random())}, "other rows on a second pass"),
        (lambda row, calls=itertools.count(): {"text": str(next(calls))}, "other rows on a second pass"),  # noqa: B008
    ],
)
def test_a_faulty_transform_is_refused_and_leaves_no_store(prepare, slot, tmp_path, function, message):
    with pytest.raises(InputError, match=message):
        prepare(ROWS, transform=slot(function))
    assert not list(tmp_path.glob("cache/*/store.json"))


def test_a_runs_transform_is_imported_only_when_typed(run, slot, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))  # which is used once the run's own cache is gone
    rows = [{"Ask": row["messages"][0]["content"], "Say": "a"} for row in random_chats(40)]
    path, target = write_jsonl(tmp_path / "rows.jsonl", rows), "data.transform._target_=notebook.function"
    words = (f"data.path={path}", f"data.cache_dir={tmp_path / 'cache'}", "data.val_fraction=0.3", target)
    slot(pair)
    assert run.train(*words, "trainer.max_steps=1") == 0
    slot(lambda row: pair(row, "!"))
    assert run.train(*words, "trainer.max_steps=2") == 2
    assert "data.transform's rows for source 'data'" in capsys.readouterr().err

    def command(name, *more):
        return sft_app.main([name, f"run_dir={tmp_path / 'run'}", *more])

    def traced_file(*more):
        assert command("trace", "step=1", *more) == 0
        return json.loads((tmp_path / "run/trace-1.json").read_text())["samples"][0]["file"]

    slot(lambda row: pytest.fail("the transform was called"))
    assert command("export") == command("evaluate", "evaluate.max_new_tokens=0") == 0
    assert traced_file() == str(path)
    assert command("evaluate", "data.transform.suffix=x") == 2
    shutil.rmtree(tmp_path / "cache")
    capsys.readouterr()
    assert traced_file() is None
    assert command("evaluate") == 2
    assert capsys.readouterr().err.count(f"add: {target}") == 2
    slot(pair)
    assert traced_file(target) == str(path)


def logged(row, folder):
    Path(folder, f"called-on-{os.environ['SLURM_PROCID']}").touch()
    return row


def test_ranks_that_share_a_cache_leave_the_transform_to_rank_0(run, tmp_path):
    words = (f"data.transform._target_={__name__}.logged", f"data.transform.folder={tmp_path}", "trainer.max_steps=1")
    assert run.train_on_ranks(2, *words, f"data.cache_dir={tmp_path / 'cache'}") == [0, 0]
    assert [path.name for path in tmp_path.glob("called-on-*")] == ["called-on-0"]
