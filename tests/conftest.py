import gc
import os
import re
import signal

import pytest

from tests.helpers import random_chats, save_tiny_model, write_jsonl
from tests.torchvision_ops import define_missing_operators

# Tiny models gain nothing from threads, and test workers share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
define_missing_operators()


def asks_for_gpu(config):
    return re.search(r"(?<!not )\bgpu\b", config.getoption("markexpr")) is not None


def pytest_configure(config):
    """Other tests start several ranks and expect a CPU's numbers. CUDA reads this once, so it holds for the session."""
    if not asks_for_gpu(config):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # nohup ignores SIGHUP, and the runs under test would inherit that. A handler that does nothing is not inherited.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_runtest_setup(item):
    if asks_for_gpu(item.config) != bool(item.get_closest_marker("gpu")):
        pytest.skip("tests with and without the gpu mark run in separate sessions")


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """A full collection goes through all that torch and transformers imported, and would take a third of a tiny run."""
    gc.collect()
    gc.freeze()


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


@pytest.fixture(scope="session")
def base_words(tiny_model, chat_file, tmp_path_factory):
    return (
        f"model.name={tiny_model}",
        f"data.path={chat_file}",
        f"data.cache_dir={tmp_path_factory.mktemp('cache')}",
        "data.max_length=128",
        "data.val_fraction=0.05",
        "batch.tokens_per_step=384",
        "optimizer.lr=1e-3",
        "trainer.devices=1",
        "trainer.max_steps=10",
        "trainer.precision=32-true",
        "verify.at_start=false",
        "logger=none",
        "logger.report=false",
        "logger.generations=0",
    )


@pytest.fixture
def run(base_words, tmp_path):
    from tests.training.support import Run

    return Run(tmp_path / "run", base_words)


@pytest.fixture(scope="session")
def unbroken(base_words, tmp_path_factory):
    """The `run` fixture's command, finished in one go. Not to be changed."""
    from tests.training.support import Run

    reference = Run(tmp_path_factory.mktemp("unbroken") / "run", base_words)
    assert reference.train("checkpoint.every_steps=2", "checkpoint.keep=5") == 0
    return reference
