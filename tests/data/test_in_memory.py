"""Rows in memory give the samples of the same rows in a file."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from sft_app.data.sources.in_memory import with_rows
from sft_app.errors import InputError
from tests.data.views import prepared
from tests.helpers import random_chats


def samples(corpus):
    return [(corpus.sample_id(i), corpus.tokens(i).tolist(), corpus.flags(i).tolist()) for i in range(len(corpus))]


def call(**arguments):
    turn = {"role": "assistant", "content": "ok", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {"messages": [{"role": "user", "content": "é?"}, turn]}


ROWS = [{"messages": row["messages"]} for row in random_chats(6)] + [call(a=1), call(b="x")]


@pytest.fixture
def from_memory(configure):
    def prepare(train, validation=None):
        config = configure(model__chat_template="chatml")
        config.data = with_rows(config.data, train, validation)
        return prepared(config)

    return prepare


def test_a_list_equals_its_file_and_needs_no_datasets(prepare, from_memory, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    data = from_memory(ROWS[:6], ROWS[6:])
    expected = samples(prepare(ROWS, model__chat_template="chatml").train)
    assert samples(data.train) == expected[:6]
    assert [sample[1:] for sample in samples(data.validation)] == [sample[1:] for sample in expected[6:]]
    assert data.train.origin(2).line == 3


def test_a_dataset_is_read_as_it_shows_its_rows(prepare, from_memory):
    dataset = datasets.Dataset.from_list([row | {"n": n} for n, row in enumerate(ROWS)])
    view = dataset.filter(lambda row: row["n"] != 1).shuffle(seed=0).select(range(1, 7))
    shown = [ROWS[n] for n in view["n"]]
    assert shown != sorted(shown, key=ROWS.index)
    assert ROWS[6] in shown or ROWS[7] in shown
    expected = samples(prepare(shown, model__chat_template="chatml").train)
    assert samples(from_memory(view).train) == expected
    assert samples(from_memory(view.with_format("pandas")).train) == expected

    view.set_transform(lambda batch: {"input_ids": [np.array([5, 6, n + 7]) for n in batch["n"]]})
    train = from_memory(view).train
    assert [train.tokens(i).tolist() for i in range(6)] == [[5, 6, ROWS.index(row) + 7] for row in shown]


def test_ranks_share_one_file_which_follows_the_content(configure):
    options = configure().data
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: Path(with_rows(options, ROWS, None).path), range(4)))
    assert options.path is None
    written, inode = path.read_bytes(), path.stat().st_ino
    assert Path(with_rows(options, ROWS, None).path).stat().st_ino == inode
    assert with_rows(options, ROWS[::-1], None).path != str(path)
    path.write_text("{}")
    assert Path(with_rows(options, ROWS, None).path).read_bytes() == written
    assert not list(path.parent.glob(".*"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: datasets.DatasetDict(), r"DatasetDict. Pass one split"),
        (lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(), r"dataset.take"),
        (lambda: pd.DataFrame(ROWS), r"to_dict\('records'\)"),
        (lambda: "rows.jsonl", "set data.path"),
        (lambda: Path("rows.jsonl"), "set data.path"),
        (lambda: [ROWS[0], "text"], r"train\[1\] is a str"),
        (lambda: [{"text": "a", "tags": {1}}], r"train\[0\] cannot be written as JSON: .* set"),
        (list, "has no rows"),
    ],
)
def test_other_objects_are_refused_with_the_fix(configure, make, message):
    with pytest.raises(InputError, match=message):
        with_rows(configure().data, make(), None)
