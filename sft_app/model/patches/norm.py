"""RMS normalization as one autograd node. It keeps one tensor in the compute precision, and not two in fp32."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

# The smallest rows are below any usual epsilon, so a formula that adds it in another place gives another answer.
_PROBE_SIZES = (1e-4, 1e-3, 1e-2, 1.0, 1e3)


@dataclass(frozen=True)
class NormFormula:
    """`x / sqrt(mean(x²) + epsilon) * (offset + weight)`, over the last dimension."""

    epsilon: float
    offset: float

    def __call__(self, inputs: Tensor, weight: Tensor, *, kept: torch.dtype, result: torch.dtype) -> Tensor:
        scale = weight.float() + self.offset if self.offset else weight.float()
        normed: Tensor = _RmsNorm.apply(inputs, scale, self.epsilon, kept, result)  # type: ignore[no-untyped-call]
        return normed


def norm_formula(module: nn.Module) -> NormFormula | None:
    """The formula that gives what `module` gives, if there is one. It needs no weights, only their shape."""
    weights = dict(module.named_parameters())
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if list(weights) != ["weight"] or weights["weight"].ndim != 1 or not isinstance(epsilon, float):
        return None
    generator, width = torch.Generator().manual_seed(0), len(weights["weight"])
    weight = torch.randn(width, generator=generator)
    probe = torch.randn(1, len(_PROBE_SIZES), width, generator=generator) * torch.tensor(_PROBE_SIZES)[:, None]
    try:
        answer = functional_call(module, {"weight": weight}, (probe,))
    except Exception:  # it wants another shape, so it is no plain norm
        return None
    if not isinstance(answer, Tensor) or answer.shape != probe.shape:
        return None
    for formula in (NormFormula(epsilon, 0.0), NormFormula(epsilon, 1.0)):
        ours = formula(probe, weight, kept=probe.dtype, result=probe.dtype)
        if torch.allclose(ours, answer.float(), rtol=1e-5, atol=1e-7):
            return formula
    return None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, scale: Tensor, epsilon: float, kept: torch.dtype, result: torch.dtype
    ) -> Tensor:
        exact = inputs.float()
        factor = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square_().div_(len(scale)).add_(epsilon).rsqrt_()
        unit: Tensor = exact * factor
        ctx.save_for_backward(unit.to(kept), factor, scale)
        ctx.dtype = inputs.dtype
        return (unit * scale).to(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unit, factor, scale = ctx.saved_tensors
        unit, grad = unit.float(), grad.float()
        products = grad * unit
        grad_scale = products.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = products.mul_(scale).mean(-1, keepdim=True)
        grad_inputs = torch.mul(grad, scale, out=products).addcmul_(unit, along, value=-1).mul_(factor)
        return grad_inputs.to(ctx.dtype), grad_scale, None, None, None
