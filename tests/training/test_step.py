"""A real `train` against the stock model on one sample at a time, and against counts made here."""

import json
import threading
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from sft_app.config.training import OptimizerConfig
from sft_app.lightning.module import SftModule
from sft_app.run.batches import StepBatch, StepLoader
from sft_app.run.optim import make_optimizer
from sft_app.run.results import StepClock
from tests.helpers import random_chats, save_tiny_model, write_jsonl
from tests.training import faults
from tests.training.support import Run, assert_same_curve, encode, step_samples

METRICS = {
    "train/": "loss loss/data grad_norm lr",
    "val/": "loss loss/data token_accuracy drift",
    "tokens/": "per_step supervised_per_step computed_per_step total",
    "throughput/": "effective_tokens_per_s supervised_tokens_per_s samples_per_s device_seconds_per_million_tokens "
    "mfu data_wait_fraction rank_imbalance peak_memory_gib",
    "packing/": "fill_rate fill_rate_min micro_batch_fill padding_ratio token_utilization",
    "data/": "truncated_token_ratio dropped_token_ratio",
    "domain_share/": "data",
}


def targets(labels):
    return int((labels != -100).sum())


def test_training_equals_a_plain_loop_over_single_samples(run, tiny_model, chat_file):
    settings = ("trainer.max_steps=4", "scheduler=constant", "scheduler.warmup_steps=2", "optimizer.weight_decay=0.5")
    assert run.train(*settings, "optimizer.max_grad_norm=0.5", "verify.at_start=true") == 0

    model = AutoModelForCausalLM.from_pretrained(tiny_model, attn_implementation="eager")
    norms = [weight for name, weight in model.named_parameters() if "norm" in name]
    others = [weight for name, weight in model.named_parameters() if "norm" not in name]
    optimizer = torch.optim.AdamW([{"params": norms, "weight_decay": 0}, {"params": others, "weight_decay": 0.5}])
    steps = step_samples(run, AutoTokenizer.from_pretrained(tiny_model), {"data": chat_file})
    logs = zip(run.lines()[1:], run.lines("samples.jsonl"), steps, [5e-4, 1e-3, 1e-3, 1e-3], strict=True)
    for logged, record, samples, lr in logs:
        losses = [model(input_ids=ids, labels=labels).loss for _, ids, labels in samples]
        counts = [targets(labels) for *_, labels in samples]
        loss = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert norm > 0.5
        assert logged["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert logged["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
        assert logged["train/lr"] == lr
        assert record["samples"]["loss"] == pytest.approx([loss.item() for loss in losses], rel=1e-5)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    exported = run.weights()
    torch.testing.assert_close(exported, {name: model.state_dict()[name] for name in exported}, rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    "layout",
    [
        ("packing=pad",),
        ("packing=bucket", "batch.tokens_per_micro_batch=300"),
        ("packing.share_prefixes=true", "model.gradient_checkpointing=true", "verify.at_start=true"),
    ],
    ids=lambda layout: layout[0],
)
def test_the_layout_does_not_change_the_curve(run, unbroken, layout):
    assert run.train(*layout) == 0
    assert_same_curve(run, unbroken)


def test_micro_batches_with_one_and_with_a_hundred_targets(run, tiny_model, tmp_path):
    rows = [{"input_ids": [*range(5, 106)], "labels": [-100] * 100 + [105]}, {"input_ids": [*range(150, 251)]}]
    rows[1]["labels"] = rows[1]["input_ids"]
    data = write_jsonl(tmp_path / "ids.jsonl", rows)
    assert run.train(f"data.path={data}", "data.val_fraction=0", "trainer.max_steps=1") == 0

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    loss = model(**{key: torch.tensor([row[key] for row in rows]) for key in rows[0]}).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert sorted(run.lines("samples.jsonl")[0]["samples"]["micro_batch"]) == [0, 1]
    assert run.series("train/loss") == pytest.approx([loss.item()], rel=1e-5)
    assert run.series("train/grad_norm") == pytest.approx([norm.item()], rel=1e-5)


def test_no_target_crosses_from_one_raw_text_to_the_next(run, tiny_model, tmp_path):
    texts = ["the red cat sleeps", "a green bird sings over the hill"]
    data = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    assert run.train(f"data.path={data}", "data.val_fraction=0", "trainer.max_steps=1") == 0

    tokenizer, model = AutoTokenizer.from_pretrained(tiny_model), AutoModelForCausalLM.from_pretrained(tiny_model)
    alone = [torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]) for text in texts]
    count = sum(ids.numel() - 1 for ids in alone)
    loss = sum(model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in alone) / count
    assert run.lines("samples.jsonl")[0]["samples"]["micro_batch"] == [0, 0]
    assert run.series("tokens/supervised_per_step") == [count]
    assert run.series("train/loss") == pytest.approx([loss], rel=1e-5)


def test_logged_counts_equal_an_independent_count(base_words, tiny_model, tmp_path):
    files = {name: write_jsonl(tmp_path / f"{name}.jsonl", random_chats(25, seed=len(name))) for name in ("a", "bb")}
    words = [word for word in base_words if not word.startswith(("data.path", "trainer.max_steps"))]
    run = Run(tmp_path / "run", (*words, *(f"data.sources.{name}.path={path}" for name, path in files.items())))
    assert run.train("data.val_fraction=0", "packing.share_prefixes=false", "trainer.epochs=1") == 0

    so_far, steps = Counter(), step_samples(run, AutoTokenizer.from_pretrained(tiny_model), files)
    for line, samples in zip(run.lines(), steps, strict=True):
        for source, ids, _ in samples:
            so_far[source] += ids.numel()
        tokens, supervised = sum(ids.numel() for _, ids, _ in samples), sum(targets(labels) for *_, labels in samples)
        assert (line["tokens/per_step"], line["tokens/computed_per_step"]) == (tokens, tokens)
        assert (line["tokens/supervised_per_step"], line["tokens/total"]) == (supervised, so_far.total())
        assert [line[f"domain_share/{name}"] for name in files] == [so_far[name] / so_far.total() for name in files]
        by_domain = sum(line[f"train/loss/{source}"] * targets(labels) for source, _, labels in samples)
        assert by_domain / supervised == pytest.approx(line["train/loss"])
        seconds = tokens / line["throughput/effective_tokens_per_s"]
        assert line["throughput/supervised_tokens_per_s"] * seconds == pytest.approx(supervised)
        assert line["throughput/samples_per_s"] * seconds == pytest.approx(len(samples))
        assert line["throughput/device_seconds_per_million_tokens"] == pytest.approx(seconds / tokens * 1e6)
    trained = [sample for line in run.lines("samples.jsonl") for sample in line["samples"]["id"]]
    assert sorted(trained) == sorted(f"{name}:{row}" for name in files for row in range(1, 26))


def test_every_metric_is_logged_and_validation_improves(unbroken):
    first, *_, last = unbroken.lines()
    assert set(last) == {"step"} | {group + name for group, names in METRICS.items() for name in names.split()}
    assert set(first) == {"step", "val/loss", "val/loss/data", "val/token_accuracy", "val/drift"}
    assert (first["step"], last["step"]) == (0, 10)
    assert last["val/loss"] < first["val/loss"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_three_validation_rows_count_once_each_by_their_tokens(run, tiny_model, tmp_path, ranks):
    chats = random_chats(3, seed=5)
    held_out = write_jsonl(tmp_path / "held_out.jsonl", chats)
    assert (
        run.train_on_ranks(
            ranks, f"data.val_path={held_out}", "data.val_fraction=0", "trainer.max_steps=10", "optimizer.lr=1e-2"
        )
        == [0] * ranks
    )

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    for folder, line in ((tiny_model, run.lines()[0]), (run.folder / "export", run.lines()[-1])):
        model, loss, correct, count = AutoModelForCausalLM.from_pretrained(folder), 0.0, 0, 0
        for ids, labels in (encode(tokenizer, chat) for chat in chats):
            output = model(input_ids=ids, labels=labels)
            loss += output.loss.item() * targets(labels)
            correct += int((output.logits[:, :-1].argmax(-1) == labels[:, 1:]).sum())
            count += targets(labels)
        assert line["val/loss"] == pytest.approx(loss / count, rel=1e-5)
        assert line["val/token_accuracy"] == pytest.approx(correct / count)
    assert correct > 0


def test_tiny_updates_move_the_weights_of_a_bf16_model(run, tmp_path):
    base = save_tiny_model(tmp_path / "bf16", dtype="bfloat16")
    words = (f"model.name={base}", "optimizer.lr=1e-6", "trainer.max_steps=2", "trainer.precision=bf16-mixed")
    assert run.train(*words, "export.dtype=float32", "data.val_fraction=0") == 0
    name = "model.layers.0.mlp.up_proj.weight"
    change = (run.weights()[name] - load_file(base / "model.safetensors")[name].float()).abs()
    assert (change > 0).float().mean() > 0.95
    assert change.max() < 3e-6


def test_fp16_scales_the_loss_and_an_overflow_is_no_failure(run, unbroken, monkeypatch):
    faults.InfiniteGradient(steps=(2, 3, 4))(monkeypatch)
    assert run.train("trainer.precision=16-mixed", "trainer.max_steps=5", "data.val_fraction=0.05") == 0
    assert run.series("train/grad_norm")[0] == pytest.approx(unbroken.series("train/grad_norm")[0], rel=1e-2)
    progress = json.loads((run.folder / "checkpoints/step-00000005/state.json").read_text())["progress"]
    assert (progress["updates"], progress["loss_scaler"]["scale"]) == (2, 2**12 / 8)


def test_norms_and_biases_are_not_decayed():
    experts = torch.nn.Module()
    experts.up_bias = torch.nn.Parameter(torch.ones(2, 4))
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm((2, 4)), experts)
    optimizer = make_optimizer(model, OptimizerConfig(lr=1e-3, weight_decay=0.1))
    decayed = [id(weight) for group in optimizer.param_groups if group["weight_decay"] for weight in group["params"]]
    assert decayed == [id(model[0].weight)]
    assert sum(len(group["params"]) for group in optimizer.param_groups) == 5


def test_a_step_reads_from_the_device_once(run, monkeypatch):
    reads, inside, original = Counter(), [], SftModule.training_step

    def counted(method):
        def read(tensor, *args, **kwargs):
            reads.update(inside if threading.current_thread() is threading.main_thread() else ())
            return method(tensor, *args, **kwargs)

        return read

    class DataDependentShapes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            reads.update(
                inside if func.overloadpacket in (torch.ops.aten.nonzero, torch.ops.aten.masked_select) else ()
            )
            return func(*args, **(kwargs or {}))

    def training_step(module, batch):
        assert len(batch.micro_batches) > 1
        # The first step also learns how the model's head treats its logits.
        inside[:] = [batch.step.number] if batch.step.number > 1 else []
        with DataDependentShapes():
            outputs = original(module, batch)
        inside.clear()
        return outputs

    for name in ("item", "cpu", "tolist", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
    monkeypatch.setattr(SftModule, "training_step", training_step)
    assert run.train("trainer.max_steps=3") == 0
    assert reads == {2: 1, 3: 1}


def test_batches_are_built_ahead_in_the_background():
    third_built = threading.Event()

    def build(number):
        assert threading.current_thread() is not threading.main_thread()
        if number == 3:
            third_built.set()
        return StepBatch(number, None, [], None)

    batches = iter(StepLoader(6, build, first=lambda: 1))
    assert next(batches).step == 1
    assert third_built.wait(60)
    assert [batch.step for batch in batches] == [2, 3, 4, 5]


def test_a_step_is_timed_without_its_pauses():
    clock = StepClock(iter([0.0, 2.0, 3.0, 10.0, 12.0]).__next__)
    assert clock.lap() == 2
    clock.pause()
    clock.resume()
    assert clock.lap() == 3
