"""Tries one forward path on a few samples, on all ranks together, and survives its crash."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial

import numpy as np
import torch
from torch import distributed

from sft_app.errors import RunError
from sft_app.internals.torch import reset_fsdp_iteration
from sft_app.model.attention.interface import MaskRequest
from sft_app.model.checks.compare import FP32_TOLERANCE, Reference, compare_outputs, judge, make_reference
from sft_app.model.checks.isolation import check_isolation
from sft_app.model.checks.kernel import RunLengths, check_kernel, full_length_pack
from sft_app.model.checks.replay import SHORT_SAMPLE, device_of, is_sharded, run_as_in_training, run_packs
from sft_app.model.checks.routing import PinnedRouting
from sft_app.model.checks.verdict import WITH_IMAGES, Check, Verdict
from sft_app.model.dropout import without_dropout
from sft_app.model.forward_path import ForwardPath
from sft_app.model.packed_lm import PackedLM
from sft_app.model.patches.less_work import HoldPrefixes, PrefixesInPlace
from sft_app.model.traits import NotPackable, setting
from sft_app.packing.arrays import Ints, PackArrays
from sft_app.packing.assemble import pack_samples
from sft_app.packing.step import Sample

CRASH_TIMEOUT = timedelta(seconds=45)
CRASH = "forward"  # the name of the check that a crash fails
_LENGTHS = (22, 15, 18)
_PREFIX = 9
_WINDOW = 6
# The whole model also gets a sample that ends past this many tokens. On a CPU, more would take too long.
_LONGER = {"cpu": 128, "cuda": 1024}
_PAST_THE_EDGE = 24


class Probe:
    """Tries forward paths. Without `compare`, a path only has to run, and to keep a hybrid's samples apart.

    With `kernel_lengths`, the attention kernel is also checked alone at those lengths. `with_images` are samples from
    `image_samples`, which are compared too. All ranks make the same calls.
    """

    def __init__(
        self,
        model: PackedLM,
        tokens: Ints,
        longest: int,
        *,
        compare: bool,
        kernel_lengths: RunLengths | None = None,
        with_images: Sequence[Sample] = (),
    ) -> None:
        self._with_images = with_images
        self._image_reference: Reference | None = None
        self._model, self._kernel_lengths = model, kernel_lengths
        self._samples = _samples(tokens, _LENGTHS, longest)
        length = min(longest, _longer_length(model))
        self._longer = _samples(tokens, (_LENGTHS[1], length), length) if length > SHORT_SAMPLE else []
        # Only ranks whose pass has crashed meet in this group. The others may be waiting for them in an all-gather.
        self._crashed = distributed.new_group(backend="gloo", timeout=CRASH_TIMEOUT) if is_sharded(model) else None
        self._reference = make_reference(model, self._samples) if compare else None
        self._longer_reference: Reference | None = None
        self._attempts: dict[tuple[ForwardPath, bool], Verdict] = {}
        self._kernels: dict[tuple[object, ...], Verdict] = {}

    def attempt(self, path: ForwardPath, *, share: bool = False) -> Verdict:
        if (path, share) not in self._attempts:
            with self._model.using(path):
                self._attempts[path, share] = self._attempt(share)
        return self._attempts[path, share]

    def _attempt(self, share: bool) -> Verdict:
        model, mode = self._model, self._model.mode
        title = f"probe ({'shared prefixes' if share else mode})"
        packs = _laid_out(self._samples, mode, share)
        at_full_length = []
        if mode == "packed":
            # Outside the model first: there, a kernel that fails on one rank leaves no other rank waiting.
            options = (share and patch in model.path.patches for patch in (HoldPrefixes, PrefixesInPlace))
            if (key := (model.path.attention, share, *options)) not in self._kernels:
                self._kernels[key] = self.collective_verdict(
                    title, lambda: self._kernel(packs[0], share), in_kernel=True
                )
            if not self._kernels[key].passed:
                return self._kernels[key]
            at_full_length = self._kernels[key].checks
        if (reference := self._reference) is None:
            return self.collective_verdict(title, lambda: self._only_run(packs))
        verdict = self.collective_verdict(title, lambda: judge(model, packs, reference, title))
        if not verdict.passed:
            return verdict
        checks = verdict.checks + at_full_length
        for compare in [self._compare_longer] * (mode == "packed") + [self._compare_images] * bool(self._with_images):
            further = self.collective_verdict(title, partial(compare, share))
            if compare == self._compare_images:
                further = replace(further, checks=[replace(one, name=one.name + WITH_IMAGES) for one in further.checks])
            if not further.passed:
                return further
            checks += further.checks
        return replace(verdict, checks=checks)

    def _kernel(self, short: PackArrays, share: bool) -> list[Check]:
        """The checks on the short samples if one fails, and otherwise those at the run's lengths."""
        checks = check_kernel(self._model, short)
        if not all(check.passed for check in checks):
            return checks
        if not (lengths := self._kernel_lengths):
            return []
        pack = full_length_pack(lengths, share=share, hold=share and self._model.can_hold_prefixes)
        checks = check_kernel(self._model, pack, lengths.windows)
        return _named_after(lengths.longest, checks)

    def _compare_longer(self, share: bool) -> list[Check]:
        """Compares on a longer sample. Its reference is made late, as it needs a model that passed the short ones."""
        if not self._longer:
            return []
        model, packs = self._model, [pack_samples(self._longer, share_prefixes=share, min_run=1)]
        reference = self._longer_reference = self._longer_reference or make_reference(model, self._longer)
        checks = compare_outputs(model, packs, run_packs(model, packs, reference.routing), reference)
        return _named_after(len(self._longer[-1].tokens), checks)

    def _compare_images(self, share: bool) -> list[Check]:
        model, packs = self._model, _laid_out(self._with_images, self._model.mode, share)
        reference = self._image_reference = self._image_reference or make_reference(model, self._with_images)
        return compare_outputs(model, packs, run_packs(model, packs, reference.routing), reference)

    def _only_run(self, packs: Sequence[PackArrays]) -> list[Check]:
        model = self._model
        routing = PinnedRouting(model, [sample.tokens for sample in self._samples])
        with torch.no_grad():
            run_as_in_training(model, packs[0], routing)
        if model.switch.mixers.found and model.mode == "packed":  # a mixer of an unknown kind would run, and leak
            return check_isolation(model, packs[0], routing, max(FP32_TOLERANCE, 4 * torch.finfo(model.dtype).eps))
        return []

    def collective_verdict(
        self, title: str, run: Callable[[], Verdict | list[Check]], in_kernel: bool = False
    ) -> Verdict:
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
        if in_model and is_sharded(model):
            try:
                distributed.barrier(self._crashed)
            except RuntimeError:
                raise error from None  # the fault is this rank's alone, and only its exit frees the others
            if not model.engine:
                reset_fsdp_iteration(model)
            elif not model.engine.recover():
                raise error from None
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
    """Shrinks a sliding window that real samples exceed, so that the probe's short samples exceed it too."""
    window = setting(model.text_config, "sliding_window", default=0)
    if not _WINDOW < window < longest:
        yield
        return
    model.text_config.sliding_window = _WINDOW
    try:
        yield
    finally:
        model.text_config.sliding_window = window


def _laid_out(samples: Sequence[Sample], mode: str, share: bool) -> list[PackArrays]:
    groups = [[sample] for sample in samples] if mode == "single" else [samples]
    return [pack_samples(group, share_prefixes=share, padded=mode == "rows", min_run=1) for group in groups]


def _longer_length(model: PackedLM) -> int:
    """A recurrence hands its state from chunk to chunk, so the sample has to cross that edge too."""
    chunk = setting(model.text_config, "mamba_chunk_size", "chunk_size", default=0) if model.switch.mixers.found else 0
    return max(_LONGER[model.device_type], int(chunk)) + _PAST_THE_EDGE


def _named_after(length: int, checks: list[Check]) -> list[Check]:
    return [replace(check, name=f"{check.name} at {length:,} tokens") for check in checks]


def _samples(tokens: Ints, lengths: Sequence[int], longest: int) -> list[Sample]:
    """Samples with a common prefix, part of which is supervised. The first has a second prompt, and a tail."""
    rng, pool = np.random.default_rng(0), np.unique(tokens).astype(np.int64)
    shrink = min(1.0, longest / max(lengths))
    prefix = rng.choice(pool, max(1, int(_PREFIX * shrink)))
    samples = []
    for number, length in enumerate(lengths):
        rest = rng.choice(pool, max(1, int(length * shrink) - len(prefix)))
        rest[0] = pool[number % len(pool)]
        ids = np.concatenate([prefix, rest])
        mask = np.arange(len(ids)) > len(prefix) // 2
        if not number and len(ids) > 8:
            mask[-10:-6] = mask[-2:] = False
        samples.append(Sample(f"probe:{number + 1}", ids, mask))
    return samples


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _all_ranks(holds: bool, device: torch.device) -> bool:
    if not distributed.is_initialized():
        return holds
    flag = torch.tensor(int(holds), device=device)
    distributed.all_reduce(flag, distributed.ReduceOp.MIN)
    return bool(flag)
