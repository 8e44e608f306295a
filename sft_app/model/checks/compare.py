"""Judges the training path against the reference model, on one set of samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sft_app.model.checks.gradients import GradientSketch, take_gradient
from sft_app.model.checks.isolation import check_isolation, position_errors
from sft_app.model.checks.kernel import check_kernel
from sft_app.model.checks.replay import (
    Outputs,
    device_of,
    rounding_nudged,
    run_as_in_training,
    run_packs,
    run_reference,
)
from sft_app.model.checks.routing import PinnedRouting
from sft_app.model.checks.structure import check_structure
from sft_app.model.checks.verdict import Check, Verdict
from sft_app.model.losses.per_token import losses_and_gradient
from sft_app.model.packed_lm import PackedLM
from sft_app.model.patches.less_work import HoldPrefixes, LastLayerAtTargets, SkipTails
from sft_app.model.traits import expert_counts, setting
from sft_app.packing.arrays import PackArrays
from sft_app.packing.step import Sample

FP32_TOLERANCE = 1e-4
FP32_GRADIENT_TOLERANCE = 1e-3
# With the same shapes, a dense model's arithmetic for one sample does not depend on its neighbours in any precision.
ISOLATION_TOLERANCE = 1e-5
# In half precision, a tolerance is this many times the reference model's rounding error.
ROUNDING_FACTOR = 3
# Where the routers cannot be pinned, a rounding error can send a token to another expert, which makes errors uneven.
UNPINNED_ROUNDING_FACTOR = 8


@dataclass(frozen=True)
class Tolerances:
    logits: float = FP32_TOLERANCE
    loss: float = FP32_TOLERANCE
    gradient: float = FP32_GRADIENT_TOLERANCE


@dataclass(frozen=True)
class Reference:
    """What the unmodified model gives for `samples`, one at a time."""

    samples: Sequence[Sample]
    outputs: Outputs
    gradient: GradientSketch  # empty where gradients are disabled
    tolerances: Tolerances
    routing: PinnedRouting


def make_reference(model: PackedLM, samples: Sequence[Sample], weights: NDArray[np.float32] | None = None) -> Reference:
    routing = PinnedRouting(model, [sample.tokens for sample in samples])
    outputs = run_reference(model, samples, routing, weights)
    gradient = take_gradient(model)
    reference = Reference(samples, outputs, gradient, Tolerances(), routing)
    if model.dtype == torch.float32:
        return reference
    with rounding_nudged(model), model.switch.rounding_imitated():
        again = run_reference(model, samples, routing, weights)
    factor = ROUNDING_FACTOR if routing.is_fixed else UNPINNED_ROUNDING_FACTOR
    # A sample's mean loss may come out equal by luck, so its tolerance is the error of a single token's.
    token_error = _root_mean_square(torch.cat(again.token_losses) - torch.cat(outputs.token_losses))
    tolerances = Tolerances(
        max(FP32_TOLERANCE, factor * _root_mean_square(torch.cat(_logit_errors(again, outputs)))),
        max(FP32_TOLERANCE, factor * token_error),
        max(FP32_GRADIENT_TOLERANCE, factor * _relative(take_gradient(model).distance(gradient), gradient.norm)),
    )
    return replace(reference, tolerances=tolerances)


def judge(model: PackedLM, packs: Sequence[PackArrays], reference: Reference, title: str) -> Verdict:
    """Runs every check. `packs` hold the reference's samples in order, laid out for the model's current mode."""
    checks = check_structure(packs[0], reference.samples[: len(packs[0].sample_ids)])
    found = run_packs(model, packs, reference.routing)
    compared = compare_outputs(model, packs, found, reference)
    if model.mode == "packed" and (found.kernel_calls or not model.switch.mixers.found):
        finding = f"{model.attention} ran {found.kernel_calls} times in the forward pass"
        checks.append(
            Check("kernel", found.kernel_calls > 0, finding, "another attention ran", value=found.kernel_calls)
        )
    allowed = reference.tolerances.logits / 2 if rounds_with_neighbours(model) else ISOLATION_TOLERANCE
    checks += check_isolation(model, packs[0], reference.routing, allowed)
    if model.mode == "packed":
        checks += check_kernel(model, packs[0])
    checks += compared
    if all(check.passed for check in checks) and {HoldPrefixes, SkipTails, LastLayerAtTargets} & {*model.path.patches}:
        checks += _compare_with_less_work(model, packs[0], reference)
    return Verdict(title, checks, _sample_rows(reference.samples, found, reference.outputs))


def _compare_with_less_work(model: PackedLM, arrays: PackArrays, reference: Reference) -> list[Check]:
    pairs = zip(reference.outputs.logits, reference.samples, strict=True)
    at_targets = replace(reference.outputs, logits=[rows[np.flatnonzero(sample.mask[1:])] for rows, sample in pairs])
    found = run_as_in_training(model, arrays, reference.routing)
    checks = compare_outputs(model, [arrays], found, replace(reference, outputs=at_targets))
    cause = "a held prefix, or work that is left out although a target depends on it"
    return [replace(check, name=f"{check.name} at the targets", cause=cause, sample=None) for check in checks]


def compare_outputs(model: PackedLM, packs: Sequence[PackArrays], found: Outputs, reference: Reference) -> list[Check]:
    """Compares logits, losses and the gradient, which the pass that gave `found` has left in the weights."""
    wanted, tolerances, gradient = reference.outputs, reference.tolerances, take_gradient(model)
    rows = _sample_rows(reference.samples, found, wanted)
    checks = [_logits_check(model, found, reference), _loss_check(rows, tolerances.loss)]

    targets = max(1, sum(len(losses) for losses in wanted.token_losses))
    ours, expected = found.total / targets, wanted.total / targets
    cause = "the model's own loss is not next-token cross-entropy plus a known auxiliary loss"
    heaviest = max(1.0 if pack.sample_weights is None else float(pack.sample_weights.max(initial=1)) for pack in packs)
    allowed = tolerances.loss * _steepness(model, wanted) * heaviest
    checks.append(_within("total loss", f"{ours:.6f}, reference {expected:.6f}", abs(ours - expected), allowed, cause))
    if wanted.aux_loss or found.aux_loss:
        ours, expected = found.aux_loss / targets, wanted.aux_loss / targets
        error, cause = _relative(abs(ours - expected), expected), "the model balances its experts by another formula"
        checks.append(
            _within("auxiliary loss", f"{ours:.6f}, reference {expected:.6f}", error, tolerances.logits, cause)
        )
    if torch.is_grad_enabled():
        finding = f"norm {gradient.norm / targets:.6g}, reference {reference.gradient.norm / targets:.6g}"
        error = _relative(gradient.distance(reference.gradient), reference.gradient.norm)
        checks.append(_within("gradient", finding, error, tolerances.gradient, "a wrong backward pass"))
    return checks


def rounds_with_neighbours(model: PackedLM) -> bool:
    """Whether a sample's rounding errors depend on its neighbours, as when an expert multiplies their tokens."""
    has_experts = bool(expert_counts(model.text_config)[0])
    return has_experts or any(patch.mixes_rounding_of_samples for patch in model.path.patches)


def _steepness(model: PackedLM, wanted: Outputs) -> float:
    """How many times the user's token loss magnifies an error in a log-probability."""
    log_probs = -torch.cat(wanted.token_losses).to(device_of(model))
    token_loss = getattr(model.objective, "token_loss", None)
    if token_loss is None or not len(log_probs):
        return 1.0
    return max(1.0, _root_mean_square(losses_and_gradient(token_loss, log_probs)[1]))


def _root_mean_square(values: Tensor) -> float:
    return float(values.square().mean().sqrt()) if len(values) else 0.0


def _relative(error: float, size: float) -> float:
    return error / size if size else error


def _within(name: str, finding: str, error: float, tolerance: float, cause: str) -> Check:
    return Check(name, error <= tolerance, f"{finding}; error {error:.1e}", cause, value=error, tolerance=tolerance)


def _logit_errors(found: Outputs, wanted: Outputs) -> list[Tensor]:
    return [position_errors(ours, expected) for ours, expected in zip(found.logits, wanted.logits, strict=True)]


def _logits_check(model: PackedLM, found: Outputs, reference: Reference) -> Check:
    errors, tolerance = _logit_errors(found, reference.outputs), reference.tolerances.logits
    check = _within(
        "logits", f"at {sum(map(len, errors)):,} positions", _root_mean_square(torch.cat(errors)), tolerance, ""
    )
    if check.passed:
        return check
    first = [int((error > tolerance).int().argmax()) if (error > tolerance).any() else None for error in errors]
    differing = [(index, token) for index, token in enumerate(first) if token is not None]
    index, token = differing[0] if differing else (0, 0)
    window = setting(model.text_config, "sliding_window")
    if any(reference.samples[index].images for index, _ in differing):
        cause = "an image has other pixels, positions or attention than in its sample alone"
    elif window and all(token >= window for _, token in differing):
        cause = f"the sliding window of {window} tokens is lost"
    elif 0 < len(differing) < len(errors):
        cause = "the model takes positions from the place in the row, and not from position_ids"
    else:
        cause = "the model's attention or head does something that is not reproduced"
    return replace(check, cause=cause, sample=reference.samples[index].id, token=token)


def _sample_rows(samples: Sequence[Sample], found: Outputs, wanted: Outputs) -> list[dict[str, Any]]:
    return [
        {
            "id": sample.id,
            "tokens": len(sample.tokens),
            "supervised": len(ours),
            "loss": float(ours.sum()) / max(1, len(ours)),
            "stock_loss": float(expected.sum()) / max(1, len(expected)),
            "logit_error": max(errors.tolist(), default=0.0),
        }
        for sample, ours, expected, errors in zip(
            samples, found.token_losses, wanted.token_losses, _logit_errors(found, wanted), strict=True
        )
    ]


def _loss_check(rows: list[dict[str, Any]], tolerance: float) -> Check:
    errors = torch.tensor([abs(row["loss"] - row["stock_loss"]) for row in rows]).nan_to_num(nan=torch.inf)
    check = _within("sample losses", "the worst", float(errors.max()), tolerance, "the loss is taken on other tokens")
    return check if check.passed else replace(check, sample=rows[int(errors.argmax())]["id"], token=0)
