"""Functions from the targets' log-probabilities to their losses, and the checks that such a function has to pass."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sft_app.config.slots import TARGET, build_function
from sft_app.errors import InputError

# Element-wise, from an fp32 tensor of shape (targets,) to another.
TokenLoss = Callable[[Tensor], Tensor]

# 0 is among them, since a confident model's probability rounds to 1.
_TRIAL_LOG_PROBS = (-2.3, 0.0, -0.01, -30.0, -0.7, -11.0, -0.2, -5.0)


def cross_entropy(log_probs: Tensor) -> Tensor:
    return -log_probs


def dft(log_probs: Tensor) -> Tensor:
    """Dynamic fine-tuning (arXiv 2508.05629): cross-entropy, weighed by the target's detached probability."""
    return -log_probs * log_probs.detach().exp()


def losses_and_gradient(token_loss: TokenLoss, log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's loss, and its derivative by that target's log-probability."""
    with torch.enable_grad():
        log_probs = log_probs.detach().requires_grad_()
        losses = token_loss(log_probs)
        (gradient,) = torch.autograd.grad(losses.sum(), log_probs)
    return losses.detach(), gradient


def build_token_loss(slot: Mapping[str, Any]) -> TokenLoss | None:
    """Builds and checks the function that the config's `loss` names. None stands for plain cross-entropy."""
    if not slot:
        return None
    token_loss = build_function("loss", slot)
    if getattr(token_loss, "func", None) is cross_entropy:
        return None
    try:
        problem = _problem(token_loss)
    except Exception as error:  # the user's code may fail in any way
        problem = f"fails on a tensor of log-probabilities ({type(error).__name__}: {error}). Correct it"
    if problem:
        raise InputError(f"loss ({slot[TARGET]}) {problem}. sft_app.model.losses.dft is an example.")
    return token_loss


@torch.enable_grad()
def _problem(token_loss: TokenLoss) -> str | None:
    log_probs = torch.tensor(_TRIAL_LOG_PROBS)
    plain: object = token_loss(log_probs.clone())
    if not isinstance(plain, Tensor) or plain.shape != log_probs.shape:
        found = f"shape {tuple(plain.shape)}" if isinstance(plain, Tensor) else f"a {type(plain).__name__}"
        return f"returns {found} for {len(log_probs)} log-probabilities. Return one loss for each, with no sum or mean"
    if plain.requires_grad:
        return "has parameters of its own, which would be neither trained nor saved. Make them constants"
    no_gradient = "has no gradient, so nothing would be learnt. Compute it from the log-probabilities, not detached"
    if not token_loss(log_probs.clone().requires_grad_()).requires_grad:
        return no_gradient
    together = torch.stack(losses_and_gradient(token_loss, log_probs))
    if not (is_finite := together.isfinite().all(0)).all():
        return f"or its gradient is not finite at a log-probability of {log_probs[~is_finite][0]:g}. Clamp its input"
    if not together[1].any():
        return no_gradient
    alone = torch.cat([torch.stack(losses_and_gradient(token_loss, one)) for one in log_probs.split(1)], dim=1)
    if not torch.allclose(together, alone, rtol=1e-4, atol=1e-6 * float(together.abs().max())):
        return (
            "is not element-wise, so the result would depend on how samples are packed. "
            "Compute each loss from its own log-probability alone, with no statistics, state or randomness"
        )
    return None
