"""The output layer and cross-entropy as one function, with only a chunk of the logits in memory at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sft_app.model.compiler import compile_once
from sft_app.model.head import LogitTransform
from sft_app.model.losses.per_token import TokenLoss, losses_and_gradient
from sft_app.model.patches.casts import WeightCasts
from sft_app.model.patches.embeddings import takes_gradient_in_place

# Logits in one chunk, unless a GPU has room for more: 128 MiB in fp32.
CHUNK_LOGITS = 2**25
# With fewer rows than this, reading the head's weights costs more than multiplying by them.
MIN_CHUNK_ROWS = 256
# A CPU works on this many numbers of a chunk at a time, which stay in its cache.
CPU_BLOCK = 2**20


def chunk_rows(vocabulary: int, logits: int | None = None) -> int:
    return max(MIN_CHUNK_ROWS, (logits or CHUNK_LOGITS) // vocabulary)


def chunk_count(hidden: Tensor, head: Any, logits: int | None = None) -> int:
    return max(1, -(-len(hidden) // chunk_rows(int(head.weight.shape[0]), logits)))


class LinearCrossEntropy(torch.autograd.Function):
    """Makes each chunk's gradient while its logits are at hand, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        chunks: int,
        compiled: bool,
        casts: WeightCasts,
        token_loss: TokenLoss | None,
        accuracy: bool,
        training: bool,
        weights: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        wants_hidden, wants_weight, wants_bias = (training and needed for needed in ctx.needs_input_grad[:3])
        ctx.weight = weight
        hidden, weight, bias = hidden.to(casts.dtype), casts.of(weight), None if bias is None else casts.of(bias)
        losses, objectives, grad_rows, correct = [], [], [], targets.new_zeros(())
        grad_weight = grad_bias = None
        parts = hidden.tensor_split(chunks), targets[:, None].tensor_split(chunks), _split(weights, chunks)
        for rows, wanted, chunk_weights in zip(*parts, strict=True):
            logits, softcap_gradient = functional.linear(rows, weight, bias), None
            if transform.scale != 1:
                logits.mul_(transform.scale)
            if transform.cap is not None:
                softcap_gradient = logits.div_(transform.cap).tanh_().square().neg_().add_(1)
                logits.mul_(transform.cap)
            if accuracy:
                correct += (logits.argmax(-1, keepdim=True) == wanted).sum()
            if compiled and training and len(rows) > 1:  # the compiler would make a graph each for no row and for one
                losses.append(compile_once(_losses_in_one_kernel)(logits, wanted.clone()))
            else:
                block = _block_rows(logits)
                blocks = zip(logits.split(block), wanted.split(block), strict=True)
                losses.append(torch.cat([_losses(*pair, training) for pair in blocks]))
            if not training:
                objectives += [token_loss(-losses[-1])] if token_loss else []
                continue
            factors = None
            if token_loss:
                # By the chain rule, a row's gradient is a multiple of cross-entropy's. Scaling the small side of each
                # product saves a pass over the logits, in which fp16 would underflow.
                objective, gradient = losses_and_gradient(token_loss, -losses[-1])
                objectives.append(objective)
                factors = -gradient[:, None]
            if chunk_weights is not None:
                factors = chunk_weights[:, None] * (1 if factors is None else factors)
            grad = logits  # the gradient has been written over them
            if softcap_gradient is not None:
                grad.mul_(softcap_gradient)
            if wants_hidden:
                grad_rows.append((grad @ weight).float() if factors is None else (grad @ weight) * factors)
            if wants_weight:
                scaled = rows if factors is None else (rows * factors).to(rows.dtype)
                grad_weight = _add_product(grad_weight, grad.T, scaled)
            if wants_bias:
                grad = grad if factors is None else grad.mul_(factors)
                grad_bias = grad.sum(0, dtype=torch.float32) + (0 if grad_bias is None else grad_bias)
            del logits, grad, softcap_gradient  # before the next chunk's are made
        ctx.gradients = (torch.cat(grad_rows) if wants_hidden else None, grad_weight, grad_bias)
        ctx.scale = transform.scale
        each = torch.cat(losses)
        ctx.mark_non_differentiable(each, correct)
        minimised = torch.cat(objectives) if token_loss else each
        return (minimised if weights is None else minimised * weights).sum(), each, correct

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight, grad_bias = ctx.gradients
        del ctx.gradients  # they are scaled in place, so a second backward pass has to fail
        scale = (grad_total * ctx.scale).view(1)  # with no dimension, it would be rounded to the gradient's precision
        if grad_weight is not None and takes_gradient_in_place(ctx.weight):
            _add_to_gradient(ctx.weight, grad_weight, scale)
            grad_weight = None
        elif grad_weight is not None:
            grad_weight = grad_weight * scale
        grad_hidden, grad_bias = (None if grad is None else grad.mul_(scale) for grad in (grad_hidden, grad_bias))
        return grad_hidden, grad_weight, grad_bias, *[None] * 9


def _split(weights: Tensor | None, chunks: int) -> Sequence[Tensor | None]:
    return [None] * chunks if weights is None else weights.tensor_split(chunks)


def _add_to_gradient(weight: Tensor, unscaled: Tensor, scale: Tensor) -> None:
    """Adds to `weight.grad` directly, as autograd would first copy to fp32. DDP's and FSDP's hooks still run."""
    block = _block_rows(unscaled)
    if weight.grad is None and unscaled.dtype == weight.dtype:
        for rows in unscaled.split(block):
            rows.mul_(scale)
        weight.grad = unscaled
        return
    weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    for total, rows in zip(weight.grad.split(block), unscaled.split(block), strict=True):
        total.addcmul_(rows, scale)


def _block_rows(matrix: Tensor) -> int:
    return max(1, (CPU_BLOCK if matrix.is_cpu else 2 * CHUNK_LOGITS) // matrix.shape[1])


def _losses(logits: Tensor, wanted: Tensor, training: bool) -> Tensor:
    """Each row's loss. In training, its gradient is written over `logits`."""
    probabilities = logits.softmax(-1, dtype=torch.float32)
    # By way of the likeliest token, because the wanted one's probability can underflow.
    losses = logits.amax(-1).float() - logits.gather(1, wanted)[:, 0] - probabilities.amax(-1).log()
    if training:
        logits.copy_(probabilities.scatter_(1, wanted, probabilities.gather(1, wanted) - 1))
    return losses


def _losses_in_one_kernel(logits: Tensor, wanted: Tensor) -> Tensor:
    """The form of `_losses` for compiled training, in which nothing of the logits' size is stored in fp32."""
    is_wanted = torch.arange(logits.shape[1], device=logits.device) == wanted
    shifted = logits.float() - logits.float().amax(-1, keepdim=True)
    total = shifted.exp().sum(-1, keepdim=True)
    losses = total[:, 0].log() - shifted.where(is_wanted, 0).sum(-1)
    logits.copy_(shifted.exp() / total - is_wanted.float())
    return losses


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Adds `left @ right` to `total` in the compute precision. An fp16 sum could overflow, so that one is fp32."""
    if left.dtype != torch.float16:
        return left @ right if total is None else total.addmm_(left, right)
    put = Tensor.copy_ if total is None else Tensor.add_
    total = right.new_empty(len(left), right.shape[1], dtype=torch.float32) if total is None else total
    block = _block_rows(total)
    for part, rows in zip(total.split(block), left.split(block), strict=True):
        put(part, rows @ right)
    return total
