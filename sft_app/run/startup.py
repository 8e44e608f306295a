"""The check before step 1: is packing exact for this model on this device, and does the largest micro-batch fit?"""

import gc
import time
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from sft_app.config import Config
from sft_app.data.prepare import PreparedData
from sft_app.errors import InputError
from sft_app.model.checks.images import image_samples
from sft_app.model.checks.path_choice import SHARING, PathChoice, choose_path
from sft_app.model.dropout import has_dropout
from sft_app.model.mixers.finding import sharing_obstacle
from sft_app.model.packed_lm import PackedLM
from sft_app.notices import Notice, warning
from sft_app.packing.arrays import Ints
from sft_app.packing.layout import PADDED, LayoutOptions
from sft_app.packing.plan import Plan
from sft_app.packing.planning import longest_piece, sharing_pays
from sft_app.run.reference_losses import ReferenceLosses
from sft_app.run.spec import RunSpec, build_model, in_fp32
from sft_app.run.tuning import apply_settings, tune

_FALLBACKS = {"rows": "one sample per row", "single": "one sample per micro-batch"}


class CheckedModel(NamedTuple):
    spec: RunSpec  # with the settings that the trial confirmed
    model: PackedLM
    choice: PathChoice
    reference_losses: ReferenceLosses


def load_and_check(spec: RunSpec) -> CheckedModel:
    """The check sees the base weights on a resume too, so that it decides as it did the first time."""
    ranks, model = spec.ranks, build_model(spec)
    is_fp16_on_trial = spec.config.trainer.precision == "auto" and spec.precision == "16-mixed"
    try:
        spec, choice = ranks.share_errors(partial(check_at_start, spec, model), long_timeout=False)
    except InputError:
        if not is_fp16_on_trial:
            raise
        cause = "failed the check"
    else:
        spec.parallelism.release_weights(model)
        losses = ReferenceLosses(spec, model)
        if not is_fp16_on_trial or all(ranks.gather(losses.is_finite)):
            return CheckedModel(spec, model, choice, losses)
        cause = "overflows on the data"
    del model
    gc.collect()  # lean layers tie a model into cycles
    checked = load_and_check(in_fp32(spec))
    checked.choice.notices.insert(0, Notice("precision", f"This model runs in fp32, since fp16 {cause}."))
    return checked


def check_at_start(spec: RunSpec, model: PackedLM) -> tuple[RunSpec, PathChoice]:
    started, compare = time.perf_counter(), spec.config.verify.at_start
    choice = choose_forward_path(spec, model, compare=compare)
    enforce_demands(spec.config, choice)
    spec = tune(spec, model, choice, real_tokens(spec), compare=compare)
    if compare:
        choice.check_seconds = seconds = time.perf_counter() - started
        text = "loss and gradient equal those of the unmodified model on one sample at a time"
        passed = Notice("check", f"Check passed in {seconds:.0f} s: {text}.")
        choice.notices.insert(0, passed)
    else:
        text = "verify.at_start=false: nothing has compared this run with the reference model."
        choice.notices.append(warning("unchecked", text))
    return spec, choice


def check_report(choice: PathChoice) -> dict[str, Any]:
    """For the loggers."""
    report = {"mode": choice.mode, "share_prefixes": choice.can_share, "obstacles": choice.dropped}
    if choice.check_seconds is None:
        return report
    verdicts = [verdict.as_dict() for verdict in choice.verdicts]
    return report | {"passed": True, "seconds": choice.check_seconds, "verdicts": verdicts}


def choose_forward_path(spec: RunSpec, model: PackedLM, *, compare: bool = True) -> PathChoice:
    """How the run executes: the model's forward path, and whether prefixes are shared."""
    config = spec.config
    not_shared = reason_not_to_share(
        config, spec.data, spec.plan, model, spec.layout_options("packed", share_prefixes=True)
    )
    longest, pack_length = longest_piece(spec.data, spec.plan.options), spec.settings.tokens_per_micro_batch
    pack_length *= config.trainer.context_parallel
    apply_settings(model, spec.parallelism, spec.job, replace(spec.settings, compile=False))
    choose = partial(choose_path, tokens=real_tokens(spec), longest=longest, pack_length=pack_length, compare=compare)
    notices = []
    for teacher in model.objective.other_models:  # first, since the student's check runs it
        with torch.no_grad():
            checked = choose(teacher, share=not_shared is None)
        if checked.mode != "packed":
            raise InputError(f"distill.teacher cannot be packed: {checked.dropped['packed']}. Name another teacher.")
        if not (not_shared or checked.can_share):
            not_shared = f"the teacher cannot, since {checked.dropped[SHARING]}"
        notices += [replace(notice, text=f"In the teacher: {notice.text}") for notice in checked.notices]
    choice = choose(model, share=not_shared is None, with_images=image_samples(spec.data.train))
    choice.notices += notices
    if choice.mode != "packed":
        fallback = _FALLBACKS[choice.mode]
        text = f"{_why_not_packed(config, choice)} Falling back to {fallback}: the same result, more slowly."
        choice.notices.append(warning("not_packed", text))
    if not choice.can_share and config.packing.share_prefixes is not False:
        failed = SHARING in choice.dropped
        choice.sharing_off = not_shared or choice.dropped.get(SHARING, "the model is not packed")
        choice.notices.append(Notice("no_sharing", f"Prefixes are not shared: {choice.sharing_off}.", failed))
    return choice


def enforce_demands(config: Config, choice: PathChoice) -> None:
    """What the user asked for by name is never dropped in favour of a fallback."""
    if choice.mode != "packed" and config.trainer.context_parallel > 1:
        raise InputError(f"{_why_not_packed(config, choice)} Only packs can be split: set trainer.context_parallel=1.")
    if choice.mode != "packed" and (config.packing.require or config.model.attention != "auto"):
        undo = "packing.require=false" if config.packing.require else "model.attention=auto"
        raise InputError(f"{_why_not_packed(config, choice)} To train on {_FALLBACKS[choice.mode]}, set {undo}.")
    if config.packing.share_prefixes is True and not choice.can_share:
        raise InputError(f"Prefixes cannot be shared: {choice.sharing_off}. Set packing.share_prefixes=auto.")


def _why_not_packed(config: Config, choice: PathChoice) -> str:
    subject = "Packing failed the check" if choice.unexpected else f"{config.model.name} cannot be packed exactly"
    return f"{subject}: {choice.dropped['packed']}."


def reason_not_to_share(
    config: Config, data: PreparedData, plan: Plan, model: nn.Module, options: LayoutOptions
) -> str | None:
    """What speaks against sharing prefixes before any weights have run."""
    if config.packing.share_prefixes is False:
        return "packing.share_prefixes=false"
    if config.packing.strategy in PADDED:
        return f"packing={config.packing.strategy} gives each sample a row of its own"
    if has_dropout(model):
        return "with dropout, equal prefixes do not have equal activations"
    if obstacle := sharing_obstacle(model.model if isinstance(model, PackedLM) else model):
        return obstacle
    if config.packing.share_prefixes == "auto" and not sharing_pays(data.train, plan, options):
        return "too few tokens are in common"
    return None


def real_tokens(spec: RunSpec) -> Ints:
    corpus = spec.data.train
    return np.concatenate([corpus.text_tokens(index) for index in range(min(8, len(corpus)))])
