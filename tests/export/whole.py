"""What an export of a published checkpoint has to be, judged with plain transformers alone."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.helpers import random_chats, read_jsonl, write_jsonl
from tests.published import GENERATION, save_published
from tests.training.support import Run

SCALES = re.compile(r".*(_scale_inv|_scales|weight_scale|weight_shape|\.scales|\.qzeros|\.w\w+\.scale)")


def published_run(folder, family, *words, **settings):
    return Run(
        folder / "run",
        (
            f"model.name={save_published(folder / 'base', family, **settings)}",
            f"data.path={write_jsonl(folder / 'chats.jsonl', random_chats(12))}",
            f"data.val_path={write_jsonl(folder / 'held_out.jsonl', random_chats(3, seed=9))}",
            f"data.cache_dir={folder / 'cache'}",
            *("data.train_on=all", "trainer.max_steps=2", "trainer.precision=32-true", "batch.tokens_per_step=128"),
            *("optimizer.lr=1e-2", "logger=none", "logger.report=false", "logger.generations=0"),
            *words,
        ),
    )


def load(folder, **options):
    """With the class that its config names."""
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options)


@torch.no_grad()
def held_out_loss(model, run):
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.folder / "export")
    rows = read_jsonl(run.folder.with_name("held_out.jsonl"))
    # The newline after a chat's last stop token is part of the sample.
    chats = [tokenizer.apply_chat_template(row["messages"], return_tensors="pt").input_ids for row in rows]
    losses = [
        torch.nn.functional.cross_entropy(model(input_ids=ids).logits[0, :-1], ids[0, 1:], reduction="none")
        for ids in chats
    ]
    return float(torch.cat(losses).mean())


def assert_whole(run, base):
    export = run.folder / "export"
    configs = [json.loads((folder / "config.json").read_text()) for folder in (base, export)]
    assert configs[0]["architectures"] == configs[1]["architectures"] and "quantization_config" not in configs[1]
    assert configs[1]["dtype"] == "bfloat16"
    before, after = load_file(base / "model.safetensors"), run.weights()
    plain = {
        re.sub("_blocks$|_packed$", "", name).replace("qweight", "weight")
        for name in before
        if not SCALES.fullmatch(name)
    }
    assert after.keys() == plain
    for name in after:
        if re.search(r"vis(ion|ual)|projector|^mtp\.|eh_proj", name) and before[name].dtype == torch.bfloat16:
            assert after[name].dtype == torch.bfloat16 and torch.equal(after[name], before[name]), name
    assert (
        json.loads((export / "generation_config.json").read_text()).items()
        >= (GENERATION | {"eos_token_id": [2]}).items()
    )
    for path in base.glob("*processor_config.json"):
        assert (export / path.name).read_bytes() == path.read_bytes()
    first, *_, last = run.series("val/loss")
    assert abs(first - last) > 0.05
    assert held_out_loss(load(export), run) == pytest.approx(last, abs=0.01)  # its weights are rounded to bf16
