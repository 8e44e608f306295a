"""Decides how a model runs, by trying each way on a few short samples and comparing it with the stock model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

import numpy as np
import torch
from torch import distributed, nn
from torch.distributed.fsdp import FSDPModule

from sft_app.audit.compare import Reference, judge, make_reference
from sft_app.audit.replay import Sample, device_of
from sft_app.audit.verdict import Check, Verdict
from sft_app.errors import InputError
from sft_app.model.attention.interface import MaskRequest
from sft_app.model.dropout import without_dropout
from sft_app.model.packed_lm import PackedLM
from sft_app.model.traits import MODES, NotPackable, length_obstacles, setting
from sft_app.packing.arrays import Ints
from sft_app.packing.assemble import pack_samples

CRASH_TIMEOUT = timedelta(seconds=45)
_PROBE_LENGTHS = (22, 15, 18)
_PROBE_PREFIX = 9
_PROBE_WINDOW = 6


@dataclass
class Execution:
    mode: str = "packed"
    can_share: bool = False
    sharing_off: str = ""  # why, in words
    verdicts: list[Verdict] = field(default_factory=list)  # of the way chosen
    obstacles: dict[str, str] = field(default_factory=dict)  # why a mode, "sharing" or "lean" was not chosen
    # Failures that nothing about the model accounts for. They may be faults of a kernel, or of this program.
    surprises: list[Verdict] = field(default_factory=list)


@contextmanager
def undisturbed(model: PackedLM) -> Iterator[None]:
    """Dropout is off inside, and no random state, buffer or gradient is left changed."""
    device = device_of(model)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), without_dropout(model):
            yield
    finally:
        model.zero_grad(set_to_none=True)
        for buffer, before in buffers:
            buffer.detach().copy_(before)


def choose_execution(model: PackedLM, tokens: Ints, *, longest: int, pack_length: int, share: bool) -> Execution:
    """Set `model.mode` to the fastest that is exact. Under `torch.no_grad()`, gradients are not compared.

    The probe is made of `tokens`, any real ones. `longest` and `pack_length` are the run's longest sample and
    micro-batch, and `share` asks whether prefixes can be shared. Every rank has to call this with the same arguments.
    """
    # Only ranks whose pass has crashed meet in this group. The others may be waiting for them in an all-gather.
    crashed = distributed.new_group(backend="gloo", timeout=CRASH_TIMEOUT) if isinstance(model, FSDPModule) else None
    execution = Execution(obstacles=length_obstacles(model.text_config, longest=longest, pack_length=pack_length))
    with undisturbed(model), _short_window(model, longest):
        reference = make_reference(model, _probe(tokens, longest))
        for mode in MODES:
            model.mode = execution.mode = mode
            if mode in execution.obstacles:
                continue
            if _try(model, mode, reference, execution, crashed) or _try_not_lean(model, reference, execution, crashed):
                execution.can_share = (
                    share and mode == "packed" and _try(model, "sharing", reference, execution, crashed)
                )
                return execution
    raise InputError(
        f"This model cannot be trained correctly, even on one sample at a time: {execution.obstacles['single']}. "
        "Set model.name to a causal language model."
    )


def _probe(tokens: Ints, longest: int) -> list[Sample]:
    """Samples with a common start, some of which is supervised."""
    rng, pool = np.random.default_rng(0), np.unique(tokens).astype(np.int64)
    shrink = min(1.0, longest / max(_PROBE_LENGTHS))
    prefix = rng.choice(pool, max(1, int(_PROBE_PREFIX * shrink)))
    samples = []
    for number, length in enumerate(_PROBE_LENGTHS):
        own = rng.choice(pool, max(1, int(length * shrink) - len(prefix)))
        own[0] = pool[number % len(pool)]
        ids = np.concatenate([prefix, own])
        samples.append(Sample(f"probe:{number + 1}", ids, np.arange(len(ids)) > len(prefix) // 2))
    return samples


@contextmanager
def _short_window(model: PackedLM, longest: int) -> Iterator[None]:
    """Masks are built from the config in every pass, so a window that real samples exceed can be made to bite here."""
    window = setting(model.text_config, "sliding_window", default=0)
    if not _PROBE_WINDOW < window < longest:
        yield
        return
    model.text_config.sliding_window = _PROBE_WINDOW
    try:
        yield
    finally:
        model.text_config.sliding_window = window


def _try(
    model: PackedLM, way: str, reference: Reference, execution: Execution, crashed: distributed.ProcessGroup | None
) -> bool:
    samples = reference.samples
    if way == "single":
        packs = [pack_samples([sample]) for sample in samples]
    else:
        packs = [pack_samples(samples, share_prefixes=way == "sharing", padded=way == "rows", min_run=1)]
    title = f"probe ({'shared prefixes' if way == 'sharing' else way})"
    try:
        verdict = judge(model, packs, reference, title)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's code may fail in any way on arguments that it does not expect
        _recover(model, error, crashed)
        if isinstance(error, NotPackable) or MaskRequest.__name__ in str(error):
            execution.obstacles[way] = str(error) if isinstance(error, NotPackable) else "it edits the attention mask"
            return False
        verdict = Verdict(title, [Check("forward", False, f"{type(error).__name__}: {error}", "a crash in the model")])
    if not _on_all_ranks(verdict.failure is None, device_of(model)) and verdict.failure is None:
        verdict = Verdict(title, [Check("ranks", False, "the check failed on another rank", "that rank's device")])
    if verdict.failure is None:
        execution.verdicts.append(verdict)
        return True
    known = _known_obstacle(model) if way == "packed" else None
    execution.obstacles[way] = known or verdict.failure.complaint.removesuffix(".")
    if not known and way in ("packed", "sharing"):
        execution.surprises.append(verdict)
    return False


def _try_not_lean(
    model: PackedLM, reference: Reference, execution: Execution, crashed: distributed.ProcessGroup | None
) -> bool:
    """Where packing failed for no known reason, lean layers may be to blame. If they are, they stay off."""
    if not (model.mode == "packed" and model.lean and execution.surprises):
        return False
    model.set_lean(False)
    retry = Execution()
    if not _try(model, "packed", reference, retry, crashed):
        model.set_lean(True)
        return False
    (failed,) = execution.surprises
    assert failed.failure is not None
    finding = f"{failed.failure.name}: {failed.failure.finding}"
    cause = "a stand-in differs from this model's code; model.lean_layers=false passes"
    execution.surprises = [Verdict(failed.title, [Check("lean layers", False, finding, cause)])]
    execution.verdicts += retry.verdicts
    execution.obstacles["lean"] = finding
    del execution.obstacles["packed"]
    return True


def _known_obstacle(model: PackedLM) -> str | None:
    kinds = " ".join(map(str, getattr(model.text_config, "layer_types", None) or []))
    if any(isinstance(module, nn.Conv1d) for module in model.modules()) or "linear" in kinds:
        return "it has convolution or recurrent layers, which carry one sample's state into the next"
    if any(
        "position" in name and getattr(module, "padding_idx", None) is not None
        for name, module in model.named_modules()
    ):
        return "its positions do not count from 0"
    if not getattr(model.model, "_supports_attention_backend", False):
        return "it does not support attention back ends of other libraries"
    return None


def _recover(model: PackedLM, error: Exception, crashed: distributed.ProcessGroup | None) -> None:
    """A forward pass that ended half-way leaves FSDP in the middle of an iteration."""
    if isinstance(model, FSDPModule):
        try:
            distributed.barrier(crashed)
        except RuntimeError:
            raise error from None  # the fault is this rank's alone, and only its exit frees the others
        if not hasattr(model, "reset_iter_state"):
            raise InputError(
                "This model cannot be packed, and under FSDP a fallback needs torch 2.13. Upgrade, or use trainer=ddp."
            )
        model.reset_iter_state()
    model.zero_grad(set_to_none=True)


def _on_all_ranks(holds: bool, device: torch.device) -> bool:
    if not distributed.is_initialized():
        return holds
    flag = torch.tensor(int(holds), device=device)
    distributed.all_reduce(flag, distributed.ReduceOp.MIN)
    return bool(flag)
