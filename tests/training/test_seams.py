"""A new patch, objective or model input is one class. Each toy here goes through the check and a real run."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from sft_app.model.batch import INPUT_ENCODERS, InputEncoder
from sft_app.model.losses.objective import Objective
from sft_app.model.patches.base import Patch
from sft_app.model.patches.registry import PATCHES
from tests.training.support import step_samples

CHECKED = ("verify.at_start=true", "trainer.max_steps=1")


@pytest.fixture
def register():
    added = []

    def add(listing, kind):
        listing.append(kind)
        added.append(listing)

    yield add
    for listing in added:
        listing.pop()


def first_step(run, folder, chat_file):
    """The stock model, and the ids and labels of each sample of step 1."""
    samples = next(step_samples(run, AutoTokenizer.from_pretrained(folder), {"data": chat_file}))
    return AutoModelForCausalLM.from_pretrained(folder), [sample[1:] for sample in samples]


@pytest.mark.parametrize("factor", [1.0, 1.1])
def test_a_toy_patch_is_used_if_it_is_right_and_dropped_if_not(run, unbroken, register, capsys, factor):
    calls = []

    class HandwrittenSilu(Patch):
        name = "handwritten activations"

        def applies(self):
            self.activation = self.target.model.model.layers[0].mlp.act_fn
            return True

        def apply(self):
            self.activation.forward = lambda x: calls.append(torch.is_grad_enabled()) or factor * x * x.sigmoid()

        def revert(self):
            del self.activation.forward

    register(PATCHES, HandwrittenSilu)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sft_app.run.run.peak_flops", lambda *_: calls.clear())  # between the check and step 1
        assert run.train(*CHECKED, "model.lean_layers=false") == 0
    assert run.series("train/loss") == pytest.approx(unbroken.series("train/loss")[:1], rel=1e-5)
    assert any(calls) == (factor == 1)
    assert ("The handwritten activations failed the check" in capsys.readouterr().err) == (factor != 1)


class ZLoss(Objective):
    """It needs all the logits, and a further value for each target."""

    def __init__(self, weight):
        self.weight = weight

    def per_target(self, batch):
        return {"positions": batch.position_ids[batch.target_positions]}

    def losses(self, logits, log_probs, positions):
        return -log_probs + self.weight * logits.logsumexp(-1).square() / (1 + positions)


def test_a_toy_objective_gives_the_loss_and_gradient_of_a_plain_loop(run, tiny_model, chat_file):
    assert run.train(*CHECKED, "loss._target_=tests.training.test_seams.ZLoss", "loss.weight=0.5") == 0
    (model, samples), losses = first_step(run, tiny_model, chat_file), []
    for ids, labels in samples:
        logits, wanted = model(ids).logits[0, :-1], labels[0, 1:]
        each = torch.nn.functional.cross_entropy(logits, wanted, reduction="none")
        losses.append((each + 0.5 * logits.logsumexp(-1).square() / torch.arange(1, len(each) + 1))[wanted >= 0])
    (loss := torch.cat(losses).mean()).backward()
    assert run.series("train/objective") == pytest.approx([loss.item()], rel=1e-5)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert run.series("train/grad_norm") == pytest.approx([norm.item()], rel=1e-5)


class Parity(InputEncoder):
    def applies(self):
        return self.model.config.model_type == "gpt2"

    def per_token(self, arrays):
        return {"token_type_ids": torch.tensor(arrays.position_ids % 2)}


@pytest.mark.parametrize("layout", [(), ("packing=pad",)])
def test_a_further_input_reaches_the_model(run, tiny_model, chat_file, tmp_path, register, capsys, layout):
    tokenizer, base = AutoTokenizer.from_pretrained(tiny_model), tmp_path / "gpt2"
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=2, n_head=4, initializer_range=0.1)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    AutoModelForCausalLM.from_config(config).save_pretrained(base)
    tokenizer.save_pretrained(base)
    register(INPUT_ENCODERS, Parity)
    # Plain transformers, with which the export is checked, does not know of the toy input.
    assert run.train(*CHECKED, f"model.name={base}", "export.check=false", *layout) == 0
    assert "Falling back" not in capsys.readouterr().err

    model, samples = first_step(run, base, chat_file)

    def loss(modulus):
        types = [torch.arange(ids.shape[1])[None] % modulus for ids, _ in samples]
        means = [
            model(ids, token_type_ids=kinds, labels=labels).loss
            for (ids, labels), kinds in zip(samples, types, strict=True)
        ]
        counts = torch.tensor([(labels >= 0).sum() for _, labels in samples])
        return (torch.stack(means) @ counts.float() / counts.sum()).item()

    assert run.series("train/loss") == pytest.approx([loss(2)], rel=1e-5)
    assert loss(1) != pytest.approx(loss(2), rel=1e-4)
