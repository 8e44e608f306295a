"""Ranks whose trees have different shapes keep their passes in one order, and train what one rank trains."""

import random

import pytest

from tests.distributed.held_step import Compare
from tests.helpers import WORDS, save_tiny_model, write_jsonl
from tests.training.support import assert_same_curve
from tests.trees import MODELS


def test_sharded_random_trees_equal_one_sample_at_a_time(run):
    assert run.train_on_ranks(2, fault=Compare()) == [0, 0]
    found = dict(line.rpartition(": ")[::2] for line in run.output().splitlines())
    assert max(float(found[name]) for name in MODELS) < 1e-5, found


@pytest.mark.parametrize(
    "words",
    [
        (2, "trainer=ddp"),
        pytest.param((2, "trainer=fsdp", "model.gradient_checkpointing=true"), marks=pytest.mark.long),
        pytest.param((4, "trainer=hsdp", "trainer.shard_size=2"), marks=pytest.mark.long),
    ],
    ids=lambda words: words[1],
)
def test_a_run_with_held_prefixes_has_the_curve_of_one_without_sharing(run, tmp_path, words):
    rng = random.Random(0)
    documents = [(" ".join(rng.choices(WORDS, k=85)), count) for count in (40, 3, 25, 1, 30, 12)]
    rows = [
        {"prompt": f"{text} {' '.join(rng.choices(WORDS, k=8))}", "response": "red cat"}
        for text, count in documents
        for _ in range(count)
    ]
    data = write_jsonl(tmp_path / "documents.jsonl", rows)
    model = save_tiny_model(tmp_path / "untied", tie_word_embeddings=False)
    sizes = "batch.tokens_per_step=4096", "batch.tokens_per_micro_batch=128", "trainer.max_steps=3"
    plain = run.at("plain", f"data.path={data}", f"model.name={model}", *sizes)
    held = plain.at("held", "verify.at_start=true")
    assert plain.train("packing.share_prefixes=false") == 0
    assert held.train_on_ranks(*words) == [0] * words[0]
    assert_same_curve(held, plain)
    assert sum(held.series("tokens/computed_per_step")) < 0.35 * sum(plain.series("tokens/computed_per_step"))
