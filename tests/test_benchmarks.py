"""What a benchmark puts under both trainers must leave their arithmetic alone."""

import pytest
import torch
from torch.nn import functional

from benchmarks.software_bf16 import software_bf16

pytestmark = pytest.mark.filterwarnings("ignore:Warning only once for all operators")

OPERATIONS = {
    "linear": lambda a, b, c: functional.linear(a, b[0], c[0, 0]),
    "batched": lambda a, b, c: a @ b @ c,
    "scaled": lambda a, b, c: torch.baddbmm(a, b, c, beta=0, alpha=0.5) + a,
    "attention": lambda a, b, c: functional.scaled_dot_product_attention(a[None], b[None], c[None], is_causal=True),
}


def result_and_gradients(operation, inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    result = operation(*inputs)
    return result, *torch.autograd.grad(result.sum(), inputs)


@pytest.mark.parametrize("name", OPERATIONS)
def test_software_bf16_is_exact_arithmetic_rounded(name):
    inputs = torch.randn(3, 2, 16, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    exact = result_and_gradients(OPERATIONS[name], inputs.double())
    with software_bf16():
        rounded = result_and_gradients(OPERATIONS[name], inputs)
    for ours, theirs in zip(rounded, exact, strict=True):
        assert ours.dtype == torch.bfloat16
        assert (ours - theirs).norm() <= 0.01 * theirs.norm()


def test_software_bf16_writes_in_place():
    left, right, out, total = torch.randn(4, 2, 8, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    product = left.double() @ right.double()
    expected = torch.stack([product, total + product]).bfloat16()
    with software_bf16():
        torch.bmm(left, right, out=out)
        total.baddbmm_(left, right)
    torch.testing.assert_close(torch.stack([out, total]), expected)
