"""The exchange of expert parallelism alone. The reference model's tokens go through it too, so that cannot judge it."""

import torch
from torch import distributed

from sft_app.model.checks.verdict import Check
from sft_app.model.spread.exchange import Exchange

_LOCAL_EXPERTS, _TOP_K, _WIDTH, _TOLERANCE = 3, 2, 8, 1e-5


@torch.enable_grad()
def check_exchange(group: distributed.ProcessGroup, device: torch.device) -> Check:
    """Expert i multiplies by i + 1. Each rank has other tokens, and no token chooses the last rank's experts."""
    rank, experts = group.rank(), _LOCAL_EXPERTS * group.size()
    generator, tokens = torch.Generator().manual_seed(rank), 20 + 7 * rank
    chosen = torch.randint(experts - _LOCAL_EXPERTS, (tokens, _TOP_K), generator=generator).to(device)
    hidden, weights, direction = (
        torch.randn(tokens, width, generator=generator).to(device).requires_grad_()
        for width in (_WIDTH, _TOP_K, _WIDTH)
    )
    exchange = Exchange(chosen, experts, group)
    factors = (exchange.expert_ids + rank * _LOCAL_EXPERTS + 1)[:, None]
    found = exchange.combine(exchange.dispatch(hidden) * exchange.dispatch_weights(weights) * factors)
    wanted = hidden * (weights * (chosen + 1)).sum(1, keepdim=True)
    results = ([out.detach(), *torch.autograd.grad(out, (hidden, weights), direction)] for out in (found, wanted))
    errors = torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in zip(*results, strict=True)])
    error, cause = float(errors.max()), "a token reaches another expert than it chose, or comes back in another place"
    return Check(
        "experts' exchange", error <= _TOLERANCE, f"error {error:.1e}", cause, value=error, tolerance=_TOLERANCE
    )
