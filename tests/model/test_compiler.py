"""What happens to each graph before Inductor gets it, and the experts' compiled parts."""

import copy

import pytest
import torch
from torch._dynamo import lookup_backend
from torch._dynamo.utils import counters

from sft_app.model import compiler
from sft_app.packing.assemble import pack_samples
from tests.families import tiny_family_model
from tests.reference import errors, packed_lm, random_samples, reference_step, training_step


def heads_first(inputs):
    return inputs.cos().unflatten(-1, (3, 4)).transpose(1, 2), inputs.sin()


def flattened(inputs):
    return (inputs.view(-1, inputs.shape[-1]),)


def run(function, inputs):
    """The results, the gradient, and the operators of the backward pass that only copy."""
    results = function(inputs)
    torch.manual_seed(0)
    gradients = [torch.randn_like(result) for result in results]  # laid out as the results are
    with torch.profiler.profile() as profile:
        (gradient,) = torch.autograd.grad(results, inputs, gradients)
    return results, gradient, {event.name for event in profile.events()} & {"aten::clone", "aten::copy_"}


@pytest.mark.parametrize("function", [heads_first, flattened])
def test_the_backward_pass_makes_no_copy_that_the_compiler_alone_would(monkeypatch, function):
    backend = lookup_backend("aot_eager")  # all of the compiler but its kernels
    monkeypatch.setattr(compiler, "inductor", lambda graph, inputs, options: backend(graph, inputs))
    inputs = torch.randn(1, 7, 12, requires_grad=True)
    *wanted, _ = run(function, inputs)
    torch.compiler.reset()
    assert run(torch.compile(function, dynamic=True, backend=backend), inputs)[2]
    torch.compiler.reset()
    *found, copies = run(compiler.compile_once(function), inputs)
    torch.testing.assert_close(found, wanted, check_stride=True)
    assert not copies


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_compiled_experts_round_no_worse_than_eager_ones_and_are_compiled_once(family):
    torch.compiler.reset()
    base, graphs = tiny_family_model(family), set()
    eager, compiled = (packed_lm(copy.deepcopy(base), "bf16-mixed") for _ in range(2))
    compiled.switch.use(compiled.path.with_compiling())
    for lengths in ([37, 2, 150, 12], [64, 9, 81]):
        samples = random_samples(lengths)
        reference = reference_step(base, samples)
        ours, usual = (errors(training_step(model, [pack_samples(samples)]), reference) for model in (compiled, eager))
        assert ours[1] < 2 * usual[1] < 0.2
        graphs.add(counters["stats"]["unique_graphs"])
    assert len(graphs) == 1
