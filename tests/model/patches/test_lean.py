"""Lean layers replace only what they equal, keep less, and leave the reference alone."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.activations import ACT2FN

from sft_app.config.model import LoraConfig
from sft_app.model.batch import PackedBatch
from sft_app.model.forward_path import ForwardPath
from sft_app.model.patches.casts import WeightCasts
from sft_app.model.patches.mlp import gated_mlp
from sft_app.model.patches.norm import NormFormula, norm_formula
from sft_app.model.weights.lora import add_lora
from sft_app.packing.assemble import pack_samples
from tests.families import tiny_family_model
from tests.reference import (
    activation_bytes,
    errors,
    packed_lm,
    packs_for,
    random_samples,
    reference_step,
    training_step,
)

SAMPLES = random_samples([37, 60, 12], prefix=10)


def replaced(model):
    """Eager attention gets fp32 scores by a `forward` of its own, which is no lean layer."""
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if "forward" in vars(module)}
    return names - {"self_attn"}


def with_uneven_weights(model):
    """Norms start at one or zero, and adapters at zero, where a wrong gradient would not show."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1 or "lora_B" in name:
                weight.add_(0.2 * torch.randn_like(weight))
    return model


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-mixed", 0.04), ("16-mixed", 0.005)])
@pytest.mark.parametrize(
    ("family", "settings", "parts"),
    [
        ("llama", {}, {"input_layernorm", "mlp"}),
        ("llama", {"mlp_bias": True, "hidden_act": "gelu_new"}, {"mlp"}),
        ("gemma2", {}, {"post_feedforward_layernorm", "mlp"}),
        ("qwen3", {}, {"q_norm", "mlp"}),
        ("phi3", {}, {"input_layernorm"}),
    ],
)
def test_lean_layers_equal_the_reference_model(family, settings, parts, precision, tolerance):
    model = with_uneven_weights(tiny_family_model(family, **settings))
    reference = reference_step(copy.deepcopy(model), SAMPLES)
    trained = packed_lm(model, precision)
    assert parts <= replaced(trained)
    assert max(errors(training_step(trained, packs_for("single", SAMPLES)), reference)) < tolerance


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-mixed", 0.04)])
@pytest.mark.parametrize("targets", [None, ["q_proj", "up_proj"]])
def test_lean_layers_under_lora_equal_the_reference_model(targets, precision, tolerance):
    model = tiny_family_model("llama")
    add_lora(model, LoraConfig(rank=4, alpha=4, target_modules=targets))
    reference = reference_step(copy.deepcopy(with_uneven_weights(model)), SAMPLES)
    trained = packed_lm(model, precision)
    assert "mlp" in replaced(trained)
    assert max(errors(training_step(trained, packs_for("packed", SAMPLES, share=True)), reference)) < tolerance


def test_the_reference_and_the_fallbacks_run_the_models_own_code():
    model = packed_lm(tiny_family_model("llama"), "bf16-mixed")
    for path in (ForwardPath("eager", "model"), *model.switch.paths("rows"), *model.switch.paths("single")):
        with model.using(path):
            assert not replaced(model)
        assert replaced(model)
    assert not replaced(packed_lm(tiny_family_model("llama"), "bf16-mixed", lean_layers=False))


def test_lean_layers_keep_much_less_for_the_backward_pass():
    lean, stock = (
        activation_bytes(packed_lm(tiny_family_model("llama"), "bf16-mixed", lean_layers=on), [30] * 8)
        for on in (True, False)
    )
    assert lean < 0.6 * stock


class Casts(TorchDispatchMode):
    def __init__(self, weights):
        super().__init__()
        self.counts = dict.fromkeys((weight.data_ptr() for weight in weights), 0)

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if function is torch.ops.aten._to_copy.default and args[0].data_ptr() in self.counts:
            self.counts[args[0].data_ptr()] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_each_matrix_is_cast_once_in_a_step_and_anew_in_the_next(checkpointing):
    model = packed_lm(tiny_family_model("llama"), "bf16-mixed", gradient_checkpointing=checkpointing)
    with Casts(module.weight for module in model.modules() if isinstance(module, nn.Linear)) as casts:
        for step in (1, 2):
            training_step(model, packs_for("single", SAMPLES))
            assert set(casts.counts.values()) == {step}


def test_in_a_later_micro_batch_gradients_still_arrive_layer_by_layer():
    """Otherwise they are all held at once, and DDP cannot reduce them while the backward pass goes on."""
    model, arrived = packed_lm(tiny_family_model("llama"), "bf16-mixed"), []
    for number, layer in enumerate(model.model.model.layers):
        for weight in layer.parameters():
            weight.register_post_accumulate_grad_hook(lambda _, number=number: arrived.append(number))
    training_step(model, packs_for("single", SAMPLES[:2]))
    second = arrived[len(arrived) // 2 :]
    assert second == sorted(second, reverse=True)
    assert len(set(second)) > 1


def test_a_pass_without_gradients_does_not_cut_off_a_later_one():
    model, batch = packed_lm(tiny_family_model("llama"), "bf16-mixed"), PackedBatch.from_arrays(pack_samples(SAMPLES))
    with model.cached_weight_casts():
        with torch.no_grad():
            model(batch)
        model(batch).total.backward()
    assert all(weight.grad is not None and weight.grad.any() for weight in model.parameters())


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.empty(32, device="meta")), 1e-6, formula

    def forward(self, x):
        return self.formula(x, self.weight, x.square().mean(-1, keepdim=True))


@pytest.mark.parametrize(
    ("formula", "found"),
    [
        (lambda x, weight, square: x * (square + 1e-6).rsqrt() * weight, NormFormula(1e-6, 0)),
        (lambda x, weight, square: x * (square + 1e-6).rsqrt() * (1 + weight), NormFormula(1e-6, 1)),
        (lambda x, weight, square: x / (square.sqrt() + 1e-6) * weight, None),
        (lambda x, weight, square: x * (square + 1e-5).rsqrt() * weight, None),
        (lambda x, weight, square: nn.functional.layer_norm(x, [32], weight, eps=1e-6), None),
        (lambda x, weight, square: x.view(2, 2), None),
    ],
)
def test_a_norm_is_known_by_what_it_computes(formula, found):
    assert norm_formula(Norm(formula)) == found


class Mlp(nn.Module):
    def __init__(self, code, activation):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4, bias=False)
        self.act, self.code = activation, code

    def forward(self, x):
        return self.code(self, x)


def plain(m, x):
    return m.c(m.act(m.b(x)) * m.a(x))


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh", "gelu_new", "relu2", "linear"])
def test_a_gated_mlp_is_known_by_its_code_and_not_its_names(activation):
    module, inputs = Mlp(plain, ACT2FN[activation]).double(), torch.randn(2, 3, 4).double().requires_grad_()
    direction, leaves = torch.randn_like(inputs), [inputs, *module.parameters()]
    found, wanted = gated_mlp(module)(WeightCasts(torch.float64), inputs), module(inputs)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, direction) for out in (found, wanted)))


@pytest.mark.parametrize(
    ("code", "activation"),
    [
        (lambda m, x: m.c(m.act(m.b(x).clamp(max=1e4)) * m.a(x)), nn.SiLU()),
        (lambda m, x: m.c(m.act(m.b(x)) + m.a(x)), nn.SiLU()),
        (lambda m, x: nn.functional.dropout(plain(m, x)) if m.training else plain(m, x), nn.SiLU()),
        (lambda m, x: plain(m, x) if x.max() < 100 else x, nn.SiLU()),
        (plain, nn.PReLU()),
        (plain, nn.RReLU()),
        (plain, nn.SiLU(inplace=True)),
    ],
)
def test_what_only_resembles_a_gated_mlp_is_left_alone(code, activation):
    assert gated_mlp(Mlp(code, activation).eval()) is None


@pytest.mark.parametrize("tied", [False, True])
def test_hooks_on_the_embedding_and_the_head_see_their_whole_gradient(tied):
    model = tiny_family_model("llama", tie_word_embeddings=tied)
    reference = copy.deepcopy(model)
    for either in (model, reference):
        for weight in {either.get_input_embeddings().weight, either.get_output_embeddings().weight}:
            weight.register_hook(lambda grad: grad * (torch.arange(len(grad)) % 2)[:, None])
    found = training_step(packed_lm(model), [pack_samples(SAMPLES)])
    assert max(errors(found, reference_step(reference, SAMPLES))) < 1e-5
