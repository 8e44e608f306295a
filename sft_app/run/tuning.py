"""Confirms the settings that `auto` picked by a trial, and compiles the layers. All ranks go through it in step."""

import gc
import math
from dataclasses import replace

import torch

from sft_app.autotune.job import GIB, Job, Settings
from sft_app.autotune.remedies import does_not_fit
from sft_app.autotune.search import USABLE_SHARE, choose_settings, describe, gib
from sft_app.data.sources.files import cache_folder
from sft_app.distributed.parallelism import Parallelism
from sft_app.errors import RunError
from sft_app.model.checks.images import image_samples
from sft_app.model.checks.path_choice import PathChoice
from sft_app.model.checks.probe import Probe, preserving_state
from sft_app.model.checks.verdict import Check, Verdict
from sft_app.model.compiler import keep_compiled_code_in
from sft_app.model.forward_path import ForwardPath
from sft_app.model.packed_lm import PackedLM
from sft_app.model.patches.less_work import HoldPrefixes
from sft_app.notices import Notice, warning
from sft_app.packing.arrays import Ints
from sft_app.packing.planning import sharing_gain
from sft_app.run.memory_trial import run_memory_trial
from sft_app.run.spec import RunSpec

COMPILING = "compiling"
# A trial may be this far over the usable share of the limit. After so many trials, only the leanest settings are left.
_TRIAL_SLACK, _TRIALS = 1.03, 4


def apply_settings(model: PackedLM, parallelism: Parallelism, job: Job, settings: Settings) -> None:
    """All but those of `path_for`."""
    model.chunk_logits = job.chunk_logits
    model.switch.recompute(settings.recomputed_layers)
    parallelism.keep_gathered(model, settings.keep_gathered)


def path_for(eager: ForwardPath, settings: Settings) -> ForwardPath:
    return replace(eager.with_compiling() if settings.compile else eager, offloads=settings.offload_activations)


def tune(spec: RunSpec, model: PackedLM, choice: PathChoice, tokens: Ints, *, compare: bool) -> RunSpec:
    """`model.path` has passed the check, not compiled. `tokens` are any real ones."""
    job, eager = _after_the_check(spec, model, choice), model.path
    recomputation_is_checked, allowance, trials = bool(spec.settings.recomputed_layers), None, 0
    while True:
        settings = choose_settings(job, allowance)
        spec = replace(spec, job=job, settings=settings)
        if not (compare or settings.compile or settings.offload_activations or job.limit_gib):
            return spec
        if settings.compile:
            keep_compiled_code_in(cache_folder(spec.config.data) / "compiled")
        apply_settings(model, spec.parallelism, job, settings)
        model.switch.use(path_for(eager, settings))
        # The trial comes first, so that the kernels are compiled for a real micro-batch and not for the probe's.
        peak, failed = _trial(spec, model, choice, tokens)
        if not failed and _holding_is_too_much(job, settings, peak) and choice.can_share and model.can_hold_prefixes:
            eager = replace(eager, patches=tuple(patch for patch in eager.patches if patch is not HoldPrefixes))
            choice.dropped[HoldPrefixes.name] = "they need more memory than there is"
            text = f"There is no memory for {HoldPrefixes.name}. {HoldPrefixes.fallback}"
            choice.notices.append(Notice("not_held", text))
            continue
        if not failed and (tighter := _tighter_allowance(job, settings, peak)) is not None:
            trials += 1
            allowance = tighter if trials < _TRIALS else 0
            continue
        is_unchecked = model.path != eager or (settings.recomputed_layers and not recomputation_is_checked)
        if not failed and compare and is_unchecked:
            failed = _check_again(spec, model, choice, tokens)
        if not failed:
            break
        job = _without_what_failed(job, settings, choice, failed)
    if job.limit_gib:
        used = f"{peak:.3g} GiB of {job.limit_gib:.3g} in a trial"
        choice.notices.append(Notice("settings", f"Settings: {describe(settings, job.shape.layers)}; {used}."))
    return spec


def _after_the_check(spec: RunSpec, model: PackedLM, choice: PathChoice) -> Job:
    job, work = spec.job, spec.job.workload
    if choice.can_share and job.limit_gib:
        gain = sharing_gain(spec.data.train, spec.plan, spec.layout_options("packed", share_prefixes=True))
        work = replace(work, sharing_gain=gain)
    return replace(job, workload=work, can_pack=choice.mode == "packed", lean=model.path.lean)


def _trial(spec: RunSpec, model: PackedLM, choice: PathChoice, tokens: Ints) -> tuple[float, Verdict | None]:
    """The highest peak of any rank in GiB, infinite if one ran out of memory; and the compiled code's crash, if any."""
    is_limited, peak, crash = spec.job.limit_gib is not None, 0.0, None
    if not (is_limited or spec.settings.compile):
        return run_memory_trial(spec, model, tokens, share_prefixes=choice.can_share), None

    def run() -> list[Check]:
        nonlocal peak, crash
        try:
            peak = run_memory_trial(spec, model, tokens, share_prefixes=choice.can_share) / GIB
        except Exception as error:
            if not (is_limited and isinstance(error, torch.OutOfMemoryError)):
                crash = error
                raise
            peak = math.inf
            raise MemoryError(str(error)) from None  # which the probe survives
        return []

    verdict = Probe(model, tokens, spec.job.workload.longest, compare=False).collective_verdict(COMPILING, run)
    if crash and not spec.settings.compile:
        raise crash
    peak = max(spec.ranks.gather(peak))
    if not verdict.passed:
        crash = None  # its traceback holds the pass's tensors
        gc.collect()
        torch.cuda.empty_cache()
    return peak, None if verdict.passed or math.isinf(peak) else verdict


def _holding_is_too_much(job: Job, settings: Settings, peak: float) -> bool:
    """A held prefix keeps its keys and their gradients, also in recomputed layers. That is the last thing to go."""
    return (
        job.limit_gib is not None and peak > job.limit_gib and gib(job, settings) <= gib(job, choose_settings(job, 0))
    )


def _tighter_allowance(job: Job, settings: Settings, peak: float) -> float | None:
    """None if the trial confirmed `settings`."""
    if job.limit_gib is None or peak <= _TRIAL_SLACK * USABLE_SHARE * job.limit_gib:
        return None
    estimate, least = gib(job, settings), gib(job, choose_settings(job, 0))
    if estimate > least:
        # What the settings can change is taken to be off by one factor.
        kept = 0.5 if math.isinf(peak) else (USABLE_SHARE * job.limit_gib - least) / max(peak - least, 1e-9)
        return least + (estimate - least) * min(0.95, max(0.0, kept))
    if peak <= job.limit_gib:
        return None
    needed = "more than its card has free" if math.isinf(peak) else f"{peak:.3g} GiB at the least"
    factor = (1.05 * job.limit_gib if math.isinf(peak) else peak) / estimate
    raise RunError(does_not_fit(job, f"{needed}, as a trial showed", estimate_factor=max(1.0, factor)))


def _check_again(spec: RunSpec, model: PackedLM, choice: PathChoice, tokens: Ints) -> Verdict | None:
    with preserving_state(model):
        probe = Probe(
            model, tokens, spec.job.workload.longest, compare=True, with_images=image_samples(spec.data.train)
        )
        verdicts = [probe.attempt(model.path, share=share) for share in sorted({False, choice.can_share})]
    if failed := next((verdict for verdict in verdicts if not verdict.passed), None):
        return failed
    choice.verdicts = verdicts
    return None


def _without_what_failed(job: Job, settings: Settings, choice: PathChoice, failed: Verdict) -> Job:
    failure = failed.failure
    assert failure is not None
    finding = f"{failure.name}: {failure.finding}"
    if not settings.compile:
        key = "offload_activations" if settings.offload_activations else "gradient_checkpointing"
        raise RunError(f"Recomputing this model's layers failed the check ({finding}). Set model.{key}=false.")
    choice.dropped[COMPILING] = finding
    choice.notices.append(warning("dropped_part", f"Compiling failed ({finding}). The layers run eagerly."))
    cause = "a fault of the compiler, or of its installation; model.compile=false passes"
    choice.unexpected.append(Verdict(failed.title, [Check(COMPILING, False, finding, cause)]))
    return replace(job, config=replace(job.config, model=replace(job.config.model, compile=False)))
