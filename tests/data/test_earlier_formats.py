"""A run that began on an earlier corpus format goes on with its samples and its split, or is refused.

The caches are those that the releases wrote. make_released_corpus.py says how.
"""

import json
import shutil
from pathlib import Path

import pytest

from sft_app.errors import InputError
from sft_app.notices import texts
from tests.data.make_released_corpus import config_for, samples, write_inputs
from tests.data.views import ids_of, prepared

RELEASES = {1: "50c931a", 2: "6c44cae"}


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Copies a release's cache. Gives the config, the identity that its run saved, and the samples that it read."""
    monkeypatch.chdir(tmp_path)
    write_inputs()

    def copy(version, path):
        folder = Path(__file__).with_name(f"corpus_{RELEASES[version]}")
        shutil.copytree(folder / "cache", "cache")
        expected = json.loads((folder / "expected.json").read_text())[path]
        return config_for(path), expected["identity"], expected["samples"]

    return copy


@pytest.mark.parametrize("version", [1, 2])
def test_the_split_stays_with_the_corpus_and_without_it(released, version):
    config, identity, expected = released(version, "chats.jsonl")
    for opened_version in (version, 3):  # the release's store, and then one made again
        data = prepared(config, saved_identity=identity)
        assert data.train.stored[0].store.version == opened_version
        assert samples(data) == expected
        assert ids_of(data.validation) != ids_of(prepared(config).validation)
        assert data.identity.items() <= identity.items()
        assert data.train.lengths_hash == identity["sample lengths"]
        assert data.train.weights is None
        assert set(data.rendered.column("owner")) == {"", *map(str, range(8))}
        kinds = {notice.kind: notice.is_warning for notice in data.notices}
        assert kinds.items() >= {"escaped_token": True, "no_answer": True, "preferred_only": False}.items()
        shutil.rmtree("cache")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["tokens.bin", "flags.bin"])
def test_a_damaged_corpus_is_made_again(released, version, name):
    config, identity, expected = released(version, "chats.jsonl")
    for path in Path("cache").glob(f"*/{name}"):
        path.write_bytes(bytes(path.stat().st_size))
    assert samples(prepared(config, saved_identity=identity)) == expected


@pytest.mark.parametrize("version", [1, 2])
def test_other_samples_need_the_cached_corpus(released, version):
    config, identity, expected = released(version, "formatted.jsonl")
    data = prepared(config, saved_identity=identity)
    assert samples(data) == expected != samples(prepared(config))
    assert "A new run would get other tokens" in texts(data.notices, warnings=True)[0]
    shutil.rmtree("cache")
    with pytest.raises(InputError, match=r"no longer in the cache.*other samples"):
        prepared(config, saved_identity=identity)


def test_a_change_that_leaves_the_lengths_is_refused_too(released):
    config, identity, expected = released(2, "cells.csv")
    assert samples(prepared(config, saved_identity=identity)) == expected != samples(prepared(config))
    shutil.rmtree("cache")
    assert prepared(config).train.lengths_hash == identity["sample lengths"]
    with pytest.raises(InputError, match=r"no longer in the cache.*took for text"):
        prepared(config, saved_identity=identity)


def test_a_folder_keeps_the_files_that_format_1_read(released):
    config, identity, expected = released(1, "folder")
    for _ in ("cached", "gone"):
        assert samples(prepared(config, saved_identity=identity)) == expected
        shutil.rmtree("cache")
