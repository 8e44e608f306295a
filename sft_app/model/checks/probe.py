"""Tries one forward path on a few short samples, on all ranks together, and survives its crash."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import numpy as np
import torch
from torch import distributed
from torch.distributed.fsdp import FSDPModule

from sft_app.errors import RunError
from sft_app.model.attention.interface import MaskRequest
from sft_app.model.batch import PackedBatch
from sft_app.model.checks.compare import FP32_TOLERANCE, judge, make_reference
from sft_app.model.checks.isolation import check_isolation
from sft_app.model.checks.kernel import check_kernel
from sft_app.model.checks.replay import Sample, device_of
from sft_app.model.checks.routing import PinnedRouting
from sft_app.model.checks.verdict import Check, Verdict
from sft_app.model.dropout import without_dropout
from sft_app.model.forward_path import ForwardPath
from sft_app.model.packed_lm import PackedLM
from sft_app.model.traits import NotPackable, setting
from sft_app.packing.arrays import Ints, PackArrays
from sft_app.packing.assemble import pack_samples

CRASH_TIMEOUT = timedelta(seconds=45)
CRASH = "forward"  # the name of the check that a crash fails
_LENGTHS = (22, 15, 18)
_PREFIX = 9
_WINDOW = 6


class Probe:
    """Without `compare`, a path only has to run, and to keep a hybrid's samples apart.

    Every rank has to make the same calls.
    """

    def __init__(self, model: PackedLM, tokens: Ints, longest: int, *, compare: bool) -> None:
        self._model, self._samples = model, _samples(tokens, longest)
        # Only ranks whose pass has crashed meet in this group. The others may be waiting for them in an all-gather.
        sharded = isinstance(model, FSDPModule)
        self._crashed = distributed.new_group(backend="gloo", timeout=CRASH_TIMEOUT) if sharded else None
        self._reference = make_reference(model, self._samples) if compare else None
        self._attempts: dict[tuple[ForwardPath, bool], Verdict] = {}

    def attempt(self, path: ForwardPath, *, share: bool = False) -> Verdict:
        if (path, share) not in self._attempts:
            with self._model.using(path):
                self._attempts[path, share] = self._attempt(share)
        return self._attempts[path, share]

    def _attempt(self, share: bool) -> Verdict:
        model, mode = self._model, self._model.mode
        title = f"probe ({'shared prefixes' if share else mode})"
        groups = [[sample] for sample in self._samples] if mode == "single" else [self._samples]
        packs = [pack_samples(group, share_prefixes=share, padded=mode == "rows", min_run=1) for group in groups]
        if mode == "packed":
            # Outside the model first: there, a kernel that fails on one rank leaves no other rank waiting.
            kernel = self.on_all_ranks(title, lambda: check_kernel(model, packs[0]), in_kernel=True)
            if not kernel.passed:
                return kernel
        if (reference := self._reference) is None:
            return self.on_all_ranks(title, lambda: self._only_run(packs))
        return self.on_all_ranks(title, lambda: judge(model, packs, reference, title))

    def _only_run(self, packs: Sequence[PackArrays]) -> list[Check]:
        model = self._model
        if model.mixers.found and model.mode == "packed":  # a mixer of an unknown kind would run, and leak
            routing = PinnedRouting(model, [sample.tokens for sample in self._samples])
            return check_isolation(model, packs[0], routing, max(FP32_TOLERANCE, 4 * torch.finfo(model.dtype).eps))
        with torch.no_grad():
            model(PackedBatch.from_arrays(packs[0]).to(device_of(model)))
        return []

    def on_all_ranks(self, title: str, run: Callable[[], Verdict | list[Check]], in_kernel: bool = False) -> Verdict:
        """A crash in `run` is a failed check, and a failure on any rank is one on all."""
        unsupported = None
        try:
            found = run()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's code may fail in any way on arguments that it does not expect
            self._recover(error, in_model=not in_kernel)
            if isinstance(error, NotPackable) or MaskRequest.__name__ in str(error):
                unsupported = str(error) if isinstance(error, NotPackable) else "it edits the attention mask"
            where = f"the {self._model.attention} kernel" if in_kernel else "the model"
            found = [Check(CRASH, False, f"{type(error).__name__}: {_first_line(error)}", f"a crash in {where}")]
        verdict = found if isinstance(found, Verdict) else Verdict(title, found)
        if not _all_ranks(verdict.passed, device_of(self._model)) and verdict.passed:
            verdict = Verdict(title, [Check("ranks", False, "the check failed on another rank", "that rank's device")])
        return replace(verdict, unsupported=unsupported, in_kernel=in_kernel)

    def _recover(self, error: Exception, *, in_model: bool) -> None:
        model = self._model
        try:
            if (device := device_of(model)).type == "cuda":
                torch.cuda.synchronize(device)
        except RuntimeError:  # after a fault such as an illegal address, every CUDA call of the process fails
            raise RunError(
                f"The GPU faulted under {model.attention} attention ({_first_line(error)}), so nothing else can be "
                "tried in this process. Name another back end, such as model.attention=varlen or portable."
            ) from error
        if in_model and isinstance(model, FSDPModule):
            try:
                distributed.barrier(self._crashed)
            except RuntimeError:
                raise error from None  # the fault is this rank's alone, and only its exit frees the others
            _abandon_pass(model)
        model.zero_grad(set_to_none=True)


@contextmanager
def preserving_state(model: PackedLM) -> Iterator[None]:
    """Dropout and TF32 are off inside, and no random state, buffer or gradient is left changed."""
    device = device_of(model)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    matmul = torch.backends.cuda.matmul
    if uses_tf32 := matmul.fp32_precision == "tf32":  # its rounding would fail the tolerances of fp32
        matmul.allow_tf32 = False
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), without_dropout(model):
            yield
    finally:
        if uses_tf32:
            matmul.allow_tf32 = True
        model.zero_grad(set_to_none=True)
        for buffer, before in buffers:
            buffer.detach().copy_(before)


@contextmanager
def short_window(model: PackedLM, longest: int) -> Iterator[None]:
    """Masks are built from the config in every pass, so a window that real samples exceed can be made to bite here."""
    window = setting(model.text_config, "sliding_window", default=0)
    if not _WINDOW < window < longest:
        yield
        return
    model.text_config.sliding_window = _WINDOW
    try:
        yield
    finally:
        model.text_config.sliding_window = window


def _samples(tokens: Ints, longest: int) -> list[Sample]:
    """Samples with a common start, some of which is supervised."""
    rng, pool = np.random.default_rng(0), np.unique(tokens).astype(np.int64)
    shrink = min(1.0, longest / max(_LENGTHS))
    prefix = rng.choice(pool, max(1, int(_PREFIX * shrink)))
    samples = []
    for number, length in enumerate(_LENGTHS):
        own = rng.choice(pool, max(1, int(length * shrink) - len(prefix)))
        own[0] = pool[number % len(pool)]
        ids = np.concatenate([prefix, own])
        samples.append(Sample(f"probe:{number + 1}", ids, np.arange(len(ids)) > len(prefix) // 2))
    return samples


def _abandon_pass(model: FSDPModule) -> None:
    """After a crash on every rank, which leaves FSDP in the middle of an iteration."""
    if hasattr(model, "reset_iter_state"):
        model.reset_iter_state()
        return
    # Before torch 2.13: end the iteration as a backward pass would, then the forward pass.
    root = model._get_fsdp_state()
    root._root_post_backward_final_callback()
    root._state_ctx.iter_forward_root = None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _all_ranks(holds: bool, device: torch.device) -> bool:
    if not distributed.is_initialized():
        return holds
    flag = torch.tensor(int(holds), device=device)
    distributed.all_reduce(flag, distributed.ReduceOp.MIN)
    return bool(flag)
