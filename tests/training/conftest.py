import pytest

from tests.training.support import Run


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
    return Run(tmp_path / "run", base_words)


@pytest.fixture(scope="session")
def unbroken(base_words, tmp_path_factory):
    """The `run` fixture's command, finished in one go. Not to be changed."""
    reference = Run(tmp_path_factory.mktemp("unbroken") / "run", base_words)
    assert reference.train("checkpoint.every_steps=2", "checkpoint.keep=5") == 0
    return reference
