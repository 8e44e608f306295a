"""The independent reference: an untouched transformers model, with eager attention, on one sample at a time."""

import numpy as np
import torch

from sft_app.config.model import ModelConfig
from sft_app.model.batch import PackedBatch
from sft_app.model.losses.objective import TokenObjective
from sft_app.model.packed_lm import PackedLM
from sft_app.model.passes import run_passes
from sft_app.packing.assemble import pack_samples


def random_samples(lengths, *, prefix=0, seed=0, vocabulary=300):
    """(id, tokens, mask) triples that begin with the same `prefix` tokens."""
    rng = np.random.default_rng(seed)
    start = rng.integers(3, vocabulary, prefix)
    samples = []
    for number, length in enumerate(lengths):
        mask = rng.random(length) < 0.6
        mask[0], mask[-1] = False, True
        samples.append((f"s:{number}", np.concatenate([start, rng.integers(3, vocabulary, length)])[:length], mask))
    return samples


def _gradient(model):
    parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()]
    model.zero_grad(set_to_none=True)
    return torch.cat([part.flatten() for part in parts]).double().cpu()


def reference_step(model, samples, token_loss=None):
    """The mean loss over all supervised tokens, and its gradient."""
    model.train().set_attn_implementation("eager")
    config = model.config.get_text_config()
    has_aux = getattr(config, "router_aux_loss_coef", 0) or getattr(config, "aux_loss_coef", 0)
    has_experts = any("expert" in name or "moe" in name for name, _ in model.named_parameters())
    extra = {"output_router_logits": True} if has_aux and has_experts else {}
    supervised, total = sum(mask[1:].sum() for _, _, mask in samples), 0.0
    for _, tokens, mask in samples:
        ids, labels = (torch.tensor(row, device=model.device)[None] for row in (tokens, np.where(mask, tokens, -100)))
        outputs = model(input_ids=ids, labels=labels, use_cache=False, **extra)
        loss = outputs.loss
        if token_loss:
            log_probs = outputs.logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[mask[1:], 0]
            loss = token_loss(log_probs).mean() + (has_aux * outputs.aux_loss if extra else 0)
        loss = loss * (mask[1:].sum() / supervised)
        loss.backward()
        total += loss.item()
    return total, _gradient(model)


def packed_lm(model, precision="32-true", token_loss=None, **options):
    return PackedLM(
        model,
        ModelConfig(**options),
        precision=precision,
        device_type=model.device.type,
        objective=TokenObjective(token_loss),
    )


def packs_for(mode, samples, share=False):
    if mode == "single":
        return [pack_samples([sample]) for sample in samples]
    return [pack_samples(samples, padded=mode == "rows", share_prefixes=share, min_run=1)]


def training_step(model, packs):
    supervised = sum(len(pack.target_ids) for pack in packs)
    batches = [PackedBatch.from_arrays(pack).to(model.model.device) for pack in packs]
    with model.cached_weight_casts():
        losses = list(run_passes(model, batches, lambda total, _: (total / supervised).backward()))
    return sum(loss.total.item() for loss in losses) / supervised, _gradient(model)


def errors(found, wanted):
    """Relative errors of the loss and of the gradient."""
    return abs(found[0] - wanted[0]) / wanted[0], float((found[1] - wanted[1]).norm() / wanted[1].norm())


def activation_bytes(model, lengths):
    """What autograd keeps of a pack's forward pass, less what it keeps of a pack of two tokens: the weights."""

    def kept_for(lengths):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(PackedBatch.from_arrays(pack_samples(random_samples(lengths))))
        return sum(storage.nbytes() for storage in kept.values())

    return kept_for(lengths) - kept_for([2])
