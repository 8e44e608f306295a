"""`val/drift` and `retain=replay`, against both unmodified models' full logits on one sample at a time."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import sft_app
from sft_app.data import general
from sft_app.model.losses import chunking
from tests.helpers import WORDS, random_chats, read_jsonl, save_tiny_model, write_jsonl
from tests.report.browser import Page
from tests.training import faults
from tests.training.support import Run, assert_identical, assert_same_curve, encode

SHIPPED = Path(general.__file__).parent
RATE = 1.0


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def at_targets(model, ids, labels):
    return model(ids).logits[0, :-1][labels[0, 1:] >= 0]


def divergence(base_logits, logits, kept=64):
    """Over the base's `kept` likeliest tokens, and all others as one."""
    order = base_logits.argsort(-1, descending=True)
    theirs, ours = (rows.double().softmax(-1).gather(1, order) for rows in (base_logits.detach(), logits))
    theirs, ours = (torch.cat([p[:, :kept], p[:, kept:].sum(1, keepdim=True)], 1) for p in (theirs, ours))
    return (theirs * (theirs / ours).log()).sum(1)


@torch.no_grad()
def plain_drift(base, tuned, **options):
    """Each shipped chat's divergences, by its prompt."""
    tokenizer, models, found = AutoTokenizer.from_pretrained(base), (loaded(base), loaded(tuned)), {}
    for row in read_jsonl(SHIPPED / "drift_chats.jsonl"):
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["answer"]}]
        sample = [part[:, :128] for part in encode(tokenizer, {"messages": turns})]
        found[row["prompt"]] = divergence(*(at_targets(model, *sample) for model in models), **options)
    return found


def mean(by_prompt):
    return torch.cat(list(by_prompt.values())).mean().item()


def test_drift_is_the_divergence_from_the_base(unbroken, tiny_model):
    pooled = mean(plain_drift(tiny_model, unbroken.folder / "export"))
    assert unbroken.series("val/drift") == pytest.approx([0, pooled], rel=1e-4, abs=1e-7)
    size = loaded(tiny_model).config.vocab_size
    assert 0.01 < pooled < mean(plain_drift(tiny_model, unbroken.folder / "export", kept=size - 1))


def test_a_run_without_validation_reports_the_prompts_that_changed_most(run, tiny_model, capsys):
    words = "data.val_fraction=0", "optimizer.lr=0.05", "logger.report=true", "logger.generations=1", "callbacks=ema"
    assert run.train(*words) == 0
    by_prompt = plain_drift(tiny_model, run.folder / "export")
    assert run.series("val/drift") == pytest.approx([mean(by_prompt)], rel=1e-4)
    text = Page((run.folder / "report.html").read_text()).text
    ranked = sorted(by_prompt, key=lambda prompt: -by_prompt[prompt].mean())
    assert [prompt for prompt in ranked if prompt in text] == ranked[:3]
    assert "retain=replay" in text
    assert "retain=replay" in capsys.readouterr().out


def test_a_model_with_no_chat_template_drifts_on_plain_text(run, tmp_path):
    rows = write_jsonl(tmp_path / "texts.jsonl", [{"text": f"{word} {n}"} for word in WORDS for n in range(9)])
    words = f"model.name={save_tiny_model(tmp_path / 'base', template=None)}", f"data.path={rows}"
    assert run.train(*words, "trainer.max_steps=2") == 0
    assert run.series("val/drift")[-1] > 1e-4


def test_no_prompt_is_both_replayed_and_measured():
    replayed = (SHIPPED / "replay_prompts.txt").read_text(encoding="utf-8").splitlines()
    measured = [row["prompt"] for row in read_jsonl(SHIPPED / "drift_chats.jsonl")]
    assert len({prompt.lower() for prompt in replayed + measured}) == len(replayed + measured)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    rows = [{"prompt": f"{word} {n}?"} for word in WORDS[:4] for n in range(3)]
    return write_jsonl(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", rows)


@pytest.fixture
def replayed(run, prompts):
    return run.at("replayed", "retain=replay", f"retain.path={prompts}", "retain.fraction=0.3")


def step_ids(run, source=""):
    return [[name for name in line["samples"]["id"] if name.startswith(source)] for line in run.lines("samples.jsonl")]


def plain_second_step(run, base, start, chat_file):
    """The objective of step 2, and the model with its gradient. In step 1, the divergence has no gradient yet."""
    tokenizer, base, model, losses = AutoTokenizer.from_pretrained(base), loaded(base), loaded(start), []
    chats, answers = read_jsonl(chat_file), run.lines("replay.jsonl")
    for source, row in (name.split(":") for name in step_ids(run)[1]):
        if source == "replay":
            sample = [torch.tensor([answers[int(row) - 1][key]]) for key in ("input_ids", "labels")]
            losses.append(divergence(at_targets(base, *sample), at_targets(model, *sample)))
        else:
            ids, labels = encode(tokenizer, chats[int(row) - 1])
            logits = at_targets(model, ids, labels)
            losses.append(functional.cross_entropy(logits, labels[labels >= 0], reduction="none").double())
    (loss := torch.cat(losses).mean()).backward()
    return loss.item(), model


@pytest.mark.parametrize(
    "ranks",
    [
        (1,),
        (2, "trainer=fsdp"),
        pytest.param((2, "trainer=ddp"), marks=pytest.mark.long),
        pytest.param((2, "trainer=fsdp", "trainer.context_parallel=2"), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_the_loss_and_gradient_equal_those_of_full_logits(replayed, tiny_model, chat_file, ranks, monkeypatch):
    """A step of plain SGD moves the weights by the gradient."""
    monkeypatch.setattr(chunking, "chunk_rows", lambda *_: 7)
    sgd = "optimizer._target_=torch.optim.SGD", f"optimizer.lr={RATE}", "optimizer.max_grad_norm=null"
    words = *sgd, "scheduler=constant", "scheduler.warmup_steps=0", "batch.tokens_per_step=768"
    first, both = (
        replayed.at("first", *words, "trainer.max_steps=1"),
        replayed.at("both", *words, "trainer.max_steps=2"),
    )
    assert first.train() == 0
    assert (both.train_on_ranks(*ranks) if ranks[1:] else [both.train()]) == [0] * ranks[0]
    assert len(step_ids(both, "replay")[1]) > 1
    loss, model = plain_second_step(both, tiny_model, first.folder / "export", chat_file)
    assert both.series("train/objective")[1] == pytest.approx(loss, rel=1e-5)
    after = both.weights()
    found = torch.cat([(weight.detach() - after[name]).flatten() / RATE for name, weight in model.named_parameters()])
    wanted = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert (found - wanted).norm() < 2e-5 * wanted.norm()
    assert both.series("val/drift")[-1] == pytest.approx(mean(plain_drift(tiny_model, both.folder / "export")), 1e-4)


def test_replay_comes_on_top_of_the_same_steps_and_lessens_the_drift(replayed, unbroken, capsys):
    assert replayed.train() == 0
    assert step_ids(replayed, "data") == step_ids(unbroken)
    assert replayed.series("domain_share/replay")[-1] == pytest.approx(0.3, abs=0.015)
    assert replayed.series("val/loss")[0] == unbroken.series("val/loss")[0]
    assert replayed.series("val/drift")[-1] < 0.9 * unbroken.series("val/drift")[-1]
    capsys.readouterr()

    padded = replayed.at("padded", "packing=pad")
    assert padded.train() == 0
    assert "answers 12 prompts" not in capsys.readouterr().out
    assert_same_curve(padded, replayed)
    assert sft_app.main(["trace", f"run_dir={replayed.folder}", "sample=replay:3"]) == 0
    traced = json.loads((replayed.folder / "trace-sample-replay_3.json").read_text())
    assert traced["steps"] == [n for n, ids in enumerate(step_ids(replayed), 1) if "replay:3" in ids]
    assert ({sample["domain"] for sample in traced["samples"]}, traced["warnings"]) == ({"replay"}, [])


def test_a_resume_keeps_its_answers_without_the_cache(replayed, prompts, tmp_path, monkeypatch, capsys):
    own = shutil.copy(prompts, tmp_path)
    words = "scheduler=constant", "scheduler.warmup_steps=0", "lora=default", "lora.dropout=0", f"retain.path={own}"
    words += (f"data.cache_dir={tmp_path / 'cache'}", "trainer.val_every_steps=2")
    whole, resumed = replayed.at("whole", *words, "trainer.max_steps=4"), replayed.at("resumed", *words)
    assert (whole.train(), resumed.train("trainer.max_steps=2")) == (0, 0)
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr("sft_app.run.replay.generate", None)
    assert Run(resumed.folder, ()).train("trainer.max_steps=4", words[-2]) == 0
    assert_identical(resumed, whole)
    write_jsonl(Path(own), [{"prompt": "another"}])
    assert resumed.train("trainer.max_steps=6") == 2
    assert "prompts of retain=replay: was" in capsys.readouterr().err


def test_a_replay_sample_can_be_excluded_and_a_step_holds_each_once(replayed, capsys):
    words = "data.exclude=[replay:3]", "retain.fraction=0.9", "trainer.max_steps=1"
    assert replayed.train(*words) == 0
    assert sorted(step_ids(replayed, "replay")[0]) == sorted(f"replay:{n}" for n in range(1, 13) if n != 3)
    assert "give more prompts" in capsys.readouterr().out


def test_every_form_of_a_prompt_gives_the_same_answers(replayed, tmp_path):
    asked = ["red hill", "the cat?"]
    turns = [[{"role": "user", "content": text}] for text in asked]
    (tmp_path / "lines.txt").write_text("\r\n\r\n".join(asked), encoding="utf-8-sig")
    (tmp_path / "column.csv").write_text("\n".join(["Question", *asked]))
    write_jsonl(tmp_path / "open.jsonl", [{"messages": turn} for turn in turns])
    write_jsonl(tmp_path / "answered.jsonl", [{"instruction": text, "output": "ignored"} for text in asked])
    found = []
    for name in ("lines.txt", "column.csv", "open.jsonl", "answered.jsonl"):
        run = replayed.at(name.replace(".", "_"), f"retain.path={tmp_path / name}", "trainer.max_steps=1")
        assert run.train() == 0
        found.append(run.lines("replay.jsonl"))
    assert found == found[:1] * 4
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "export")
    served = [tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"] for turn in turns]
    assert [row["input_ids"][: row["labels"].count(-100)] for row in found[0]] == served


def test_the_shipped_prompts_need_no_setting_and_a_long_system_prompt_counts_once(run, tmp_path, monkeypatch):
    monkeypatch.setattr("sft_app.run.replay._ANSWER_TOKENS", 2)
    chats = write_jsonl(tmp_path / "chats.jsonl", random_chats(99, system=" ".join(WORDS * 8)))
    assert run.train("retain=replay", f"data.path={chats}", "data.max_length=512", "batch.tokens_per_step=4096") == 0
    assert len(run.lines("replay.jsonl")) > 200
    lines = [line["samples"] for line in run.lines("samples.jsonl")]
    tokens = sum(n for line in lines for name, n in zip(line["id"], line["tokens"], strict=True) if "replay" in name)
    assert tokens / np.sum(run.series("tokens/computed_per_step")) == pytest.approx(0.2, abs=0.06)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["retain=none"], "replay is off"),
        (["retain.fraction=1"], "too large"),
        (["data.val_sets.replay.path=x"], "another name"),
        (["retain.path=/no/such/file.txt"], "retain.path=/no/such/file.txt does not exist"),
        (["retain.path={folder}/odd.jsonl"], "odd.jsonl:1 has no prompt for retain.path. Give each row"),
        (["model.name={folder}/base", "model.chat_template=chatml"], "has not been trained on this chat template"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(replayed, monkeypatch, tmp_path, capsys, words, cause):
    write_jsonl(tmp_path / "odd.jsonl", [{"a": "b", "c": "d"}])
    save_tiny_model(tmp_path / "base", template=None)
    faults.no_weights(monkeypatch)
    monkeypatch.setattr("sft_app.model.weights.saved_model.load_model", None)
    assert replayed.train(*(word.format(folder=tmp_path) for word in words)) == 2
    assert cause in capsys.readouterr().err
