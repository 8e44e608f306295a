"""Layers that are compiled, recomputed or both, against the reference model."""

import copy

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

from sft_app.config.model import LoraConfig
from sft_app.model import compiler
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

SAMPLES = random_samples([37, 2, 150, 12, 101, 64], prefix=10)
LAYERS = 3


@pytest.fixture
def llama():
    return tiny_family_model("llama", num_hidden_layers=LAYERS)


def test_each_recomputed_layer_keeps_less_and_changes_nothing(llama):
    reference, model, kept = reference_step(copy.deepcopy(llama), SAMPLES), packed_lm(llama), []
    for count in range(LAYERS + 1):
        model.switch.recompute(count)
        assert max(errors(training_step(model, [pack_samples(SAMPLES)]), reference)) < 1e-5
        kept.append(activation_bytes(model, [128]))
    assert all(np.diff(kept) < -0.5 * kept[0] / (LAYERS + 1))


def test_recomputing_leaves_out_a_layers_last_product(llama):
    model, flops = packed_lm(llama), []
    for count in (0, 1):
        model.switch.recompute(count)
        with FlopCounterMode(display=False) as counter:
            training_step(model, [pack_samples(SAMPLES)])
        flops.append(counter.get_flop_counts()["Global"][torch.ops.aten.mm])
    layer = llama.model.layers[0]
    weights = sum(weight.numel() for weight in layer.parameters() if weight.ndim == 2)
    tokens = sum(len(ids) - 1 for _, ids, _ in SAMPLES)  # the last is only a target
    assert flops[1] - flops[0] == 2 * tokens * (weights - layer.mlp.down_proj.weight.numel())


@pytest.mark.parametrize(
    ("backend", "lora", "steps"),
    [
        ("eager", False, 10),  # traces as the compiler does, and builds no kernels
        pytest.param("inductor", False, 50, marks=pytest.mark.slow),
        pytest.param("inductor", True, 50, marks=pytest.mark.slow),
    ],
)
def test_compiled_layers_equal_the_reference_and_are_compiled_once(llama, monkeypatch, backend, lora, steps):
    torch.compiler.reset()
    compiler.compile_once.cache_clear()
    if backend != "inductor":
        monkeypatch.setattr(compiler, "inductor", lambda graph, inputs, options: graph.forward)
    if lora:
        add_lora(llama, LoraConfig(enabled=True, rank=4))
        for weight in filter(lambda weight: weight.requires_grad, llama.parameters()):
            torch.nn.init.normal_(weight, std=0.1)
    reference, model = copy.deepcopy(llama), packed_lm(llama)
    model.switch.use(model.path.with_compiling())
    model.switch.recompute(1)
    before = counters["stats"]["unique_graphs"]
    training_step(model, [pack_samples(SAMPLES)])
    compiled, rng = counters["stats"]["unique_graphs"], np.random.default_rng(0)
    assert compiled > before
    for step in range(steps):
        lengths = rng.integers(2, rng.choice([6, 40, 200]), rng.integers(1, 7))
        samples = random_samples(lengths, prefix=rng.integers(0, 9), seed=step)
        packs = packs_for("packed", samples, share=step % 2 == 0) + [pack_samples([])] * (step % 3 == 0)
        assert max(errors(training_step(model, packs), reference_step(reference, samples))) < 1e-5
    compiler.compile_once.cache_clear()
    assert counters["stats"]["unique_graphs"] == compiled
