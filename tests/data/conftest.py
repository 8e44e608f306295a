"""Data tests need a tokenizer and no model. Most call `prepare_data` on a config, which skips Hydra's start-up."""

import itertools

import pytest

from sft_app.config import Config
from tests.data.views import prepared
from tests.helpers import tiny_tokenizer, write_jsonl


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def configure(tokenizer_folder, tmp_path):
    """`configure(rows or path, max_length=9, columns__prompt="q", model__chat_template="chatml")`."""
    numbers = itertools.count()

    def make(data=None, /, **settings):
        config = Config(run_dir=str(tmp_path / "run"))
        config.model.name = str(tokenizer_folder)
        config.data.cache_dir = str(tmp_path / "cache")
        config.data.val_fraction = 0
        if isinstance(data, list):
            data = write_jsonl(tmp_path / f"rows{next(numbers)}.jsonl", data)
        config.data.path = data and str(data)
        for key, value in settings.items():
            *sections, name = key.split("__")
            target = config if sections and hasattr(config, sections[0]) else config.data
            for section in sections:
                target = getattr(target, section)
            assert hasattr(target, name), key
            setattr(target, name, str(value) if hasattr(value, "parent") else value)
        return config

    return make


@pytest.fixture
def prepare(configure):
    return lambda *data, **settings: prepared(configure(*data, **settings))
