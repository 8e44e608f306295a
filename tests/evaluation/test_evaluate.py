"""`evaluate`, against the reference model on one sample at a time."""

import json
import math
import random

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sft_app import main
from sft_app.model.packed_lm import PackedLM
from tests.helpers import WORDS, read_jsonl, write_jsonl

SYSTEM = " ".join(WORDS * 3)
NEW_TOKENS = 4


def labelled(count, seed):
    """The label is the first word. Rows are sorted by it, as benchmark files often are."""
    rng = random.Random(seed)
    texts = [[rng.choice(WORDS[:3]), *rng.choices(WORDS[3:], k=rng.randint(1, 6))] for _ in range(count)]
    return [{"text": " ".join(text), "category": text[0], "kind": f"k{len(text) % 2}"} for text in sorted(texts)]


def train(folder, model, *more):
    source = "data.sources.bank"
    words = [
        f"model.name={model}",
        f"{source}.path={write_jsonl(folder / 'train.jsonl', labelled(160, 0))}",
        f"{source}.system={SYSTEM}",
        f"{source}.columns.prompt=text",
        f"{source}.columns.response=category",
        f"{source}.columns.domain=kind",
        f"data.cache_dir={folder / 'cache'}",
        f"run_dir={folder / 'run'}",
        "data.max_length=512",
        "data.val_fraction=0.1",
        "batch.tokens_per_step=1024",
        "trainer.precision=32-true",
        "optimizer.lr=0.02",
        "logger=none",
        "logger.report=false",
    ]
    assert main(["train", *words, *more]) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory, tiny_model):
    return train(tmp_path_factory.mktemp("evaluated"), tiny_model, "trainer.max_steps=12")


def evaluate(out, *words):
    assert main(["evaluate", f"run_dir={out}", f"evaluate.max_new_tokens={NEW_TOKENS}", *words]) == 0
    result = json.loads((out / "evaluation.json").read_text())
    for model in result["models"].values():
        for scores in (model["overall"], *model["domains"].values()):
            assert scores.pop("metrics")["loss"]["value"] == scores["loss"]
    return result


def as_model(name, path, tmp_path):
    return [
        f"model.name={name}",
        f"data.path={path}",
        f"data.system={SYSTEM}",
        "data.columns.prompt=text",
        "data.columns.response=category",
        f"data.cache_dir={tmp_path / 'cache'}",
        "trainer.precision=32-true",
    ]


@torch.no_grad()
def reference_scores(model, tokenizer, rows):
    loss = correct = targets = exact = stopped = 0
    for row in rows:
        chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["text"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        answer = torch.tensor([*tokenizer.encode(row["category"]), tokenizer.eos_token_id])
        logits = model(torch.cat([prompt.input_ids[0], answer])[None]).logits[0, -len(answer) - 1 : -1]
        loss += torch.nn.functional.cross_entropy(logits, answer, reduction="sum").item()
        correct += (logits.argmax(-1) == answer).sum().item()
        targets += len(answer)
        written = model.generate(**prompt, do_sample=False, max_new_tokens=NEW_TOKENS)[0, prompt.input_ids.shape[1] :]
        ends = written[-1].item() == tokenizer.eos_token_id
        stopped += ends
        exact += ends and tokenizer.decode(written[:-1]).strip() == row["category"]
    scores = {
        "samples": len(rows),
        "supervised_tokens": targets,
        "loss": loss / targets,
        "perplexity": math.exp(loss / targets),
        "token_accuracy": correct / targets,
        "generations": len(rows),
        "exact_match": exact / len(rows),
        "stop_rate": stopped / len(rows),
    }
    return pytest.approx(scores, rel=1e-4)


def test_a_run_on_another_file_keeps_its_prompt_and_columns(run_dir, tiny_model, tmp_path, capsys):
    rows, tokenizer = labelled(14, 1), AutoTokenizer.from_pretrained(tiny_model)
    rows[0]["category"] = "hill"  # no model gets this one right
    result = evaluate(run_dir, f"data.path={write_jsonl(tmp_path / 'test.jsonl', rows)}", "evaluate.batch_size=5")

    for label, folder in (("base", tiny_model), ("tuned", run_dir / "export")):
        model, scores = AutoModelForCausalLM.from_pretrained(folder), result["models"][label]
        assert scores["overall"] == reference_scores(model, tokenizer, rows)
        assert scores["domains"]["k1"] == reference_scores(
            model, tokenizer, [row for row in rows if row["kind"] == "k1"]
        )
    tuned = result["models"]["tuned"]["overall"]
    assert result["models"]["base"]["overall"]["exact_match"] < tuned["exact_match"] < 1
    assert f"{tuned['loss']:.4f}" in capsys.readouterr().out


def test_a_run_is_judged_on_its_validation_split(run_dir):
    models = evaluate(run_dir, "evaluate.max_new_tokens=0")["models"]
    first, *_, last = read_jsonl(run_dir / "metrics.jsonl")
    for label, logged in (("base", first), ("tuned", last)):
        assert models[label]["overall"]["loss"] == pytest.approx(logged["val/loss"], rel=1e-4)
        assert models[label]["domains"]["k0"]["loss"] == pytest.approx(logged["val/loss/k0"], rel=1e-4)
        assert models[label]["overall"]["exact_match"] is None


def test_a_sample_is_seeded_and_its_common_prefix_is_computed_once(tiny_model, tmp_path, monkeypatch):
    words = as_model(tiny_model, write_jsonl(tmp_path / "test.jsonl", labelled(90, 2)), tmp_path)
    computed, forward = [], PackedLM.forward

    def counting(self, batch, **options):
        computed.extend([len(batch.input_ids)] if batch.sample_ids[0].startswith("data:") else [])
        return forward(self, batch, **options)

    monkeypatch.setattr(PackedLM, "forward", counting)
    shared = evaluate(tmp_path, *words, "evaluate.max_samples=20")
    plain = evaluate(tmp_path, *words, "evaluate.max_samples=20", "packing.share_prefixes=false")
    other = evaluate(tmp_path, *words, "evaluate.max_samples=20", "seed=1")

    assert computed[1] - computed[0] >= 19 * len(SYSTEM.split())
    assert shared["models"]["model"]["overall"] == pytest.approx(plain["models"]["model"]["overall"], rel=1e-5)
    assert shared["generations"] == plain["generations"] != other["generations"]
    assert len(shared["generations"]) == 20
    assert {row["reference"] for row in shared["generations"]} == set(WORDS[:3])


def test_an_adapter_is_judged_on_its_base_model(tiny_model, tmp_path):
    run_dir = train(tmp_path, tiny_model, "lora=default", "export.merge_lora=false", "trainer.max_steps=2")
    rows = labelled(4, 3)
    path = write_jsonl(tmp_path / "test.jsonl", rows)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), run_dir / "export")
    expected = reference_scores(model, AutoTokenizer.from_pretrained(tiny_model), rows)

    as_run = evaluate(run_dir, f"data.path={path}")["models"]
    as_export = evaluate(tmp_path / "out", *as_model(run_dir / "export", path, tmp_path))["models"]

    assert as_run["tuned"]["overall"] == expected != as_run["base"]["overall"]
    assert as_export["model"]["overall"] == expected


def test_a_model_that_cannot_be_packed_falls_back(tiny_model, tmp_path):
    tokenizer, rows = AutoTokenizer.from_pretrained(tiny_model), labelled(4, 4)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4, "initializer_range": 0.5}
    config = AutoConfig.for_model("mamba", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path / "mamba")
    tokenizer.save_pretrained(tmp_path / "mamba")

    result = evaluate(tmp_path, *as_model(tmp_path / "mamba", write_jsonl(tmp_path / "test.jsonl", rows), tmp_path))

    assert result["models"]["model"]["overall"] == reference_scores(model, tokenizer, rows)


def test_raw_text_has_a_loss_and_no_generation_and_long_rows_are_reported(tiny_model, tmp_path):
    rows = [{"text": " ".join(WORDS[:count])} for count in range(4, 12)] + [{"text": "cat " * 99}]
    words = [f"model.name={tiny_model}", f"data.path={write_jsonl(tmp_path / 'raw.jsonl', rows)}"]
    result = evaluate(tmp_path, *words, f"data.cache_dir={tmp_path / 'cache'}", "data.max_length=32")

    scores = result["models"]["model"]["overall"]
    assert (scores["samples"], scores["generations"], scores["exact_match"]) == (8, 0, None) and scores["loss"] > 0
    assert any("over data.max_length" in warning for warning in result["warnings"])


def test_what_cannot_be_judged_is_refused(run_dir, chat_file, tmp_path, capsys):
    def refusal(*words):
        assert main(["evaluate", *words]) == 2
        return capsys.readouterr().err

    assert "holds no run" in refusal(f"run_dir={tmp_path / 'misspelt'}", f"data.path={chat_file}")
    assert "data.path=FILE" in refusal(f"run_dir={run_dir}", "data.val_fraction=0")
    second = [f"data.sources.chat.path={chat_file}", f"data.path={chat_file}"]
    assert "different system prompts" in refusal(f"run_dir={run_dir}", *second)
    (tmp_path / "config.yaml").write_text((run_dir / "config.yaml").read_text())
    assert "sft-app export" in refusal(f"run_dir={tmp_path}")
