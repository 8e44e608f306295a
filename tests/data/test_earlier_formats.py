"""A run that began on an earlier corpus format goes on with its samples and its split, or is refused."""

import json
import shutil

import pytest

from sft_app.errors import InputError
from sft_app.notices import texts
from tests.data.views import END, chat, growing, ids_of, marked, prepared
from tests.helpers import write_jsonl

FORMATTED = {"text": f"<|im_start|>user\nq{END}\n<|im_start|>assistant\na{END}"}


@pytest.fixture
def begin(monkeypatch):
    """Prepares as an earlier release did, whose reader lacked what `patches` take out. Gives the data and identity."""

    def as_then(config, version, **patches):
        with monkeypatch.context() as patch:
            patch.setattr("sft_app.data.prepare.chat_groups", lambda stores: [None] * len(stores))
            for name, function in patches.items():
                patch.setattr(f"sft_app.data.records.{name.replace('__', '.')}", function)
            data = prepared(config)
        folder = data.train.stored[0].store.folder
        summary = json.loads((folder / "store.json").read_text())
        (folder / "store.json").write_text(json.dumps(summary | {"version": version}))
        folder.rename(folder.with_name(f"v{version}-{folder.name.partition('-')[2]}"))
        later = ("corpus format", "token ids", *["loss masks"] * (version == 1))
        identity = {name: value for name, value in data.identity.items() if name not in later}
        return data, identity | {"sample lengths": data.train.lengths_hash, "data.max_length": str(data.max_length)}

    return as_then


@pytest.mark.parametrize("version", [1, 2])
def test_the_split_stays_with_the_corpus_and_without_it(configure, begin, version):
    config = configure([row for number in range(20) for row in growing(number)], val_fraction=0.3)
    then, identity = begin(config, version)
    for _ in ("cached", "gone"):
        data = prepared(config, saved_identity=identity)
        assert ids_of(data.validation) == ids_of(then.validation) != ids_of(prepared(config).validation)
        assert data.identity.items() <= identity.items()
        shutil.rmtree(config.data.cache_dir)


@pytest.mark.parametrize("version", [1, 2])
def test_other_samples_need_the_cached_corpus(configure, begin, version):
    config = configure([FORMATTED])
    then, identity = begin(config, version, reader__read_transcripts=lambda row, columns, *_, **__: columns)
    data = prepared(config, saved_identity=identity)
    assert marked(data) == marked(then) != marked(prepared(config))
    assert "A new run would get other tokens" in texts(data.notices, warnings=True)[0]
    shutil.rmtree(config.data.cache_dir)
    with pytest.raises(InputError, match=r"no longer in the cache.*other samples"):
        prepared(config, saved_identity=identity)


def test_a_change_that_leaves_the_lengths_is_refused_too(configure, begin, tmp_path):
    (path := tmp_path / "rows.csv").write_text("prompt,ok\nq,0\n")
    config = configure(path, format__response="{{ 'y' if ok else 'n' }}")
    then, identity = begin(config, 2, expressions__as_value=lambda text, **_: text)
    shutil.rmtree(config.data.cache_dir)
    assert prepared(config).train.lengths.tolist() == then.train.lengths.tolist()
    with pytest.raises(InputError, match=r"no longer in the cache.*took for text"):
        prepared(config, saved_identity=identity)


def test_a_folder_keeps_the_files_that_format_1_read(configure, begin, tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "rows.jsonl", [chat("q", "a")])
    then, identity = begin(config := configure(folder), 1)
    (folder / "more.txt").write_text("A file that was passed over.")
    (folder / "more.xls").touch()
    assert marked(prepared(config, saved_identity=identity)) == marked(then)
