from functools import cache

import pytest

from tests.helpers import write_jsonl


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    from qualify.vision_models import save_vision_model

    return cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def image_file(tmp_path_factory):
    from qualify.vision_models import image_chats

    folder = tmp_path_factory.mktemp("images")
    return write_jsonl(folder / "chats.jsonl", image_chats(folder, 12))


@pytest.fixture
def image_run(run, vision_model, image_file):
    """One step over all rows, in several micro-batches, with the check before step 1."""

    def make(family, *more):
        words = [f"model.name={vision_model(family)}", f"data.path={image_file}", "data.val_fraction=0"]
        words += ["data.max_length=256", "batch.tokens_per_step=4096", "batch.tokens_per_micro_batch=256"]
        return run.at("run", *words, "trainer.max_steps=1", "verify.at_start=true", *more)

    return make
