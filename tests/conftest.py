import os
import re

import pytest

from tests.helpers import random_chats, save_tiny_model, write_jsonl

# Tiny models gain nothing from threads, and test workers share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def asks_for_gpu(config):
    return re.search(r"(?<!not )\bgpu\b", config.getoption("markexpr")) is not None


def pytest_configure(config):
    """Other tests start several ranks and expect a CPU's numbers. CUDA reads this once, so it holds for the session."""
    if not asks_for_gpu(config):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if asks_for_gpu(item.config) != bool(item.get_closest_marker("gpu")):
        pytest.skip("tests with and without the gpu mark run in separate sessions")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny_model"))


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", random_chats(200))


@pytest.fixture
def overrides(tiny_model, chat_file, tmp_path):
    """A small, complete run. Overrides added after these win."""
    return [
        f"model.name={tiny_model}",
        f"data.path={chat_file}",
        f"data.cache_dir={tmp_path / 'cache'}",
        f"run_dir={tmp_path / 'run'}",
        "data.max_length=128",
        "batch.tokens_per_step=512",
        "trainer.precision=32-true",
        "logger=none",
        "logger.report=false",
        "logger.generations=0",
    ]
