"""The check before step 1: is packing exact for this model on this device, and does the largest micro-batch fit?"""

import time
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from sft_app.config import Config
from sft_app.data.prepare import PreparedData
from sft_app.errors import InputError
from sft_app.model.checks.execution import SHARING, Execution, choose_execution
from sft_app.model.dropout import has_dropout
from sft_app.model.mixers.finding import sharing_obstacle
from sft_app.model.packed_lm import PackedLM
from sft_app.notices import Notice, warning
from sft_app.packing.arrays import Ints
from sft_app.packing.layout import PADDED, LayoutOptions
from sft_app.packing.plan import Plan
from sft_app.packing.planning import longest_piece, sharing_pays
from sft_app.training.spec import RunSpec
from sft_app.training.tuning import apply_settings, tune

_FALLBACKS = {"rows": "one sample per row", "single": "one sample per micro-batch"}


def check_at_start(spec: RunSpec, model: PackedLM) -> tuple[RunSpec, Execution]:
    """The spec comes back with the settings that the trial confirmed."""
    started, compare = time.perf_counter(), spec.config.verify.at_start
    execution = decide(spec, model, compare=compare)
    enforce_demands(spec.config, execution)
    spec = tune(spec, model, execution, real_tokens(spec), compare=compare)
    if compare:
        execution.check_seconds = seconds = time.perf_counter() - started
        passed = Notice("check", f"Check passed in {seconds:.0f} s: loss and gradient equal the reference model's.")
        execution.notices.insert(0, passed)
    else:
        text = "verify.at_start=false: nothing has compared this run with the reference model."
        execution.notices.append(warning("unchecked", text))
    return spec, execution


def check_report(execution: Execution) -> dict[str, Any]:
    """For the loggers."""
    report = {"mode": execution.mode, "share_prefixes": execution.can_share, "obstacles": execution.dropped}
    if execution.check_seconds is None:
        return report
    verdicts = [verdict.as_dict() for verdict in execution.verdicts]
    return report | {"passed": True, "seconds": execution.check_seconds, "verdicts": verdicts}


def decide(spec: RunSpec, model: PackedLM, *, compare: bool = True) -> Execution:
    """How the run executes: the model's forward path, and whether prefixes are shared."""
    config = spec.config
    not_shared = reason_not_to_share(
        config, spec.data, spec.plan, model, spec.layout_options("packed", share_prefixes=True)
    )
    longest, pack_length = longest_piece(spec.data, spec.plan.options), spec.settings.tokens_per_micro_batch
    pack_length *= config.trainer.context_parallel
    apply_settings(model, spec.job, replace(spec.settings, compile=False))
    execution = choose_execution(
        model,
        real_tokens(spec),
        longest=longest,
        pack_length=pack_length,
        share=not_shared is None,
        compare=compare,
    )
    if execution.mode != "packed":
        fallback = _FALLBACKS[execution.mode]
        text = f"{_why_not_packed(config, execution)} Falling back to {fallback}: the same result, more slowly."
        execution.notices.append(warning("not_packed", text))
    if not execution.can_share and config.packing.share_prefixes is not False:
        failed = SHARING in execution.dropped
        execution.sharing_off = not_shared or execution.dropped.get(SHARING, "the model is not packed")
        execution.notices.append(Notice("no_sharing", f"Prefixes are not shared: {execution.sharing_off}.", failed))
    return execution


def enforce_demands(config: Config, execution: Execution) -> None:
    """What the user asked for by name is never dropped in favour of a fallback."""
    if execution.mode != "packed" and config.trainer.context_parallel > 1:
        raise InputError(
            f"{_why_not_packed(config, execution)} Only packs can be split: set trainer.context_parallel=1."
        )
    if execution.mode != "packed" and (config.packing.require or config.model.attention != "auto"):
        undo = "packing.require=false" if config.packing.require else "model.attention=auto"
        raise InputError(f"{_why_not_packed(config, execution)} To train on {_FALLBACKS[execution.mode]}, set {undo}.")
    if config.packing.share_prefixes is True and not execution.can_share:
        raise InputError(f"Prefixes cannot be shared: {execution.sharing_off}. Set packing.share_prefixes=auto.")


def _why_not_packed(config: Config, execution: Execution) -> str:
    subject = "Packing failed the check" if execution.unexpected else f"{config.model.name} cannot be packed exactly"
    return f"{subject}: {execution.dropped['packed']}."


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
    return np.concatenate([corpus.tokens(index) for index in range(min(8, len(corpus)))])
