"""Learning from a teacher, against both unmodified models' full logits on one sample at a time."""

from importlib.util import find_spec

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from sft_app.model import distillation
from sft_app.model.losses import chunking
from tests.helpers import WORDS, random_chats, save_tiny_model, write_jsonl
from tests.training import faults
from tests.training.support import Run, assert_identical, assert_same_curve, step_samples

WEIGHT, TEMPERATURE, RATE = 0.7, 2.0, 1.0


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Wider than the student, and with a padded vocabulary."""
    sizes = {"hidden_size": 48, "vocab_size": 400, "tie_word_embeddings": False, "initializer_range": 0.2}
    return save_tiny_model(tmp_path_factory.mktemp("teacher"), **sizes)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("chats") / "chats.jsonl", random_chats(60, system=" ".join(WORDS * 4)))


@pytest.fixture
def distilled(run, teacher, chats):
    words = f"distill.teacher={teacher}", f"distill.weight={WEIGHT}", f"distill.temperature={TEMPERATURE}"
    sizes = "data.max_length=160", "batch.tokens_per_step=2048", "trainer.max_steps=1"
    return run.at("distilled", f"data.path={chats}", *words, *sizes)


def plain_step(run, student, teacher, chats):
    """The loss of step 1, and the student with its gradient."""
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(one, attn_implementation="eager") for one in (student, teacher)
    )
    losses = []
    for _, ids, labels in next(step_samples(run, AutoTokenizer.from_pretrained(student), {"data": chats})):
        wanted = labels[0, 1:]
        logits = ours(ids).logits[0, :-1][wanted >= 0]
        soft = theirs(ids).logits[0, :-1, : logits.shape[1]][wanted >= 0].detach()
        pair = ((rows / TEMPERATURE).log_softmax(-1) for rows in (logits, soft))
        divergence = functional.kl_div(*pair, log_target=True, reduction="none").sum(-1)
        hard = functional.cross_entropy(logits, wanted[wanted >= 0], reduction="none")
        losses.append((1 - WEIGHT) * hard + WEIGHT * TEMPERATURE**2 * divergence)
    (loss := torch.cat(losses).mean()).backward()
    return loss.item(), ours


@pytest.mark.parametrize(
    "ranks", [(1,), (2, "trainer=fsdp"), pytest.param((2, "trainer=ddp"), marks=pytest.mark.long)], ids=str
)
def test_the_loss_and_gradient_equal_those_of_full_logits(distilled, tiny_model, teacher, chats, ranks, monkeypatch):
    """One step of plain SGD moves the weights by the gradient."""
    monkeypatch.setattr(chunking, "chunk_rows", lambda *_: 7)
    sgd = "optimizer._target_=torch.optim.SGD", f"optimizer.lr={RATE}", "optimizer.max_grad_norm=null"
    words = *sgd, "scheduler=constant", "scheduler.warmup_steps=0", "verify.at_start=true", "data.val_fraction=0"
    assert (distilled.train_on_ranks(*ranks, *words) if ranks[1:] else [distilled.train(*words)]) == [0] * ranks[0]
    assert min(distilled.lines("samples.jsonl")[0]["samples"]["micro_batch"]) == 1, "the prompt is held"
    loss, model = plain_step(distilled, tiny_model, teacher, chats)
    assert distilled.series("train/objective") == pytest.approx([loss], rel=1e-5)
    after = distilled.weights()
    found = torch.cat([(weight.detach() - after[name]).flatten() / RATE for name, weight in model.named_parameters()])
    wanted = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert (found - wanted).norm() < 1e-5 * wanted.norm()


def test_lora_has_the_same_loss_in_any_layout_and_validation_leaves_the_teacher_out(distilled, monkeypatch):
    packed, calls = distilled.at("packed", "lora=default", "trainer.max_steps=2"), []
    record = distillation.HiddenStates.from_hidden
    monkeypatch.setattr(
        distillation.HiddenStates,
        "from_hidden",
        lambda self, hidden, *rest: calls.append(len(hidden) * self.is_recording) or record(self, hidden, *rest),
    )
    monkeypatch.setattr("sft_app.run.run.peak_flops", lambda *_: calls.clear())  # between the check and step 1
    assert packed.train() == 0
    assert sum(calls) == sum(packed.series("tokens/supervised_per_step"))
    padded = packed.at("padded", "packing=pad")
    assert padded.train() == 0
    assert_same_curve(padded, packed)


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs the extra qlora")
def test_half_precision_and_a_teacher_in_4_bits_pass_the_check(distilled, tmp_path, capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05}
    whole = distilled.at("whole", f"distill.teacher={save_tiny_model(tmp_path / 'teacher', **sizes)}")
    small = whole.at("small", "distill.quantize=nf4", "trainer.precision=bf16-mixed", "verify.at_start=true")
    assert (whole.train(), small.train()) == (0, 0)
    assert "failed the check" not in capsys.readouterr().err
    assert small.series("train/objective") != whole.series("train/objective")
    assert small.series("train/objective") == pytest.approx(whole.series("train/objective"), rel=0.02)


def test_a_resume_keeps_the_teacher_and_names_a_new_weight(distilled, capsys):
    words = "scheduler=constant", "scheduler.warmup_steps=0", "data.val_fraction=0"
    unbroken, resumed = distilled.at("unbroken", *words, "trainer.max_steps=2"), distilled.at("resumed", *words)
    assert (unbroken.train(), resumed.train("trainer.max_steps=2", "trainer.stop_at_step=1")) == (0, 75)
    assert Run(resumed.folder, ()).train() == 0
    assert_identical(resumed, unbroken)
    assert resumed.train("trainer.max_steps=3", "distill.weight=0.1") == 0
    assert "weight 0.1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.add_tokens=[<new>]"], "has another vocabulary"),
        (["distill.teacher=/no/such/folder"], "distill.teacher=/no/such/folder is not a folder"),
        (["loss=dft"], "Leave out the other loss"),
        (["distill.weight=2"], "too large"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(distilled, monkeypatch, capsys, words, cause):
    faults.no_weights(monkeypatch)
    assert distilled.train(*words) == 2
    assert cause in capsys.readouterr().err
