"""Chooses a model's forward path. If a back end or a patch fails its check, only that part is dropped."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sft_app.errors import InputError
from sft_app.internals.transformers import supports_attention_backends
from sft_app.model.attention.backends import PORTABLE, Backend
from sft_app.model.checks.kernel import RunLengths
from sft_app.model.checks.probe import Probe, preserving_state, short_window
from sft_app.model.checks.verdict import Check, Verdict
from sft_app.model.forward_path import MODES, ForwardPath
from sft_app.model.mixers.finding import sharing_obstacle
from sft_app.model.packability import ruled_out_modes
from sft_app.model.packed_lm import PackedLM
from sft_app.model.patches.base import Patch
from sft_app.model.traits import sliding_windows
from sft_app.notices import Notice, warning
from sft_app.packing.arrays import Ints
from sft_app.packing.step import Sample

SHARING = "sharing"


@dataclass
class PathChoice:
    """What `choose_path` decided, and why. The path itself is `model.path`."""

    mode: str = "packed"
    can_share: bool = False
    sharing_off: str = ""  # the reason, if prefixes are not shared
    verdicts: list[Verdict] = field(default_factory=list)  # of the path chosen
    # Why a part is not used: a mode, a back end by its label, a patch by its name, or SHARING.
    dropped: dict[str, str] = field(default_factory=dict)
    # Failures that nothing about the model accounts for. They may be faults of a kernel, or of this program.
    unexpected: list[Verdict] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)  # among them, a warning for each dropped back end and patch
    check_seconds: float | None = None  # of the whole check before step 1, if it compared


def choose_path(
    model: PackedLM,
    tokens: Ints,
    *,
    longest: int,
    pack_length: int,
    share: bool,
    compare: bool = True,
    with_images: Sequence[Sample] = (),
) -> PathChoice:
    """Sets `model.path` to the fastest that is exact. Under `torch.no_grad()`, gradients are not compared.

    The probe's samples are drawn from `tokens`, and joined by those `with_images`. `longest` and `pack_length` are the
    run's longest sample and micro-batch, and `share` asks whether prefixes can be shared. Without `compare`, a path is
    taken on trust unless it is known to be wrong, crashes, or has a wrong kernel. Every rank has to call this with the
    same arguments.
    """
    choice = PathChoice(dropped=ruled_out_modes(model.model, longest=longest, pack_length=pack_length))
    lengths = RunLengths(longest, pack_length, sliding_windows(model.text_config))
    with preserving_state(model), short_window(model, longest):
        probe = Probe(model, tokens, longest, compare=compare, kernel_lengths=lengths, with_images=with_images)
        for mode in (mode for mode in MODES if mode not in choice.dropped):
            paths = model.switch.paths(mode)
            path = next((path for path in paths if probe.attempt(path).passed), None)
            if path is None:
                _drop_mode(choice, model, [probe.attempt(path) for path in paths], mode)
                continue
            if share and mode == "packed" and (obstacle := sharing_obstacle(model.model)):
                choice.dropped[SHARING] = obstacle
            elif share and mode == "packed":
                path = _path_for_sharing(choice, probe, paths[paths.index(path) :])
            _drop_backends(choice, probe, paths[: paths.index(path)], path)
            model.switch.use(_with_passing_patches(choice, probe, path, paths[0].patches))
            for patch in model.switch.asked_for:
                model.switch.use(replace(model.path, patches=(*model.path.patches, patch)))
                probe = Probe(model, tokens, longest, compare=compare, with_images=with_images)  # with its tolerances
                if failed := _failure(probe, model.path, choice.can_share):
                    raise InputError(f"The {patch.name} failed the check: {failed.reason}. {patch.fix}.")
            choice.mode = mode
            choice.verdicts = [probe.attempt(model.path, share=shared) for shared in {False, choice.can_share}]
            return choice
    if probe.attempt(model.switch.paths("single")[-1]).with_images:
        files = ", ".join(dict.fromkeys(image.file.path for sample in with_images for image in sample.images))
        raise InputError(
            f"This model runs on text, but fails on one of the images {files}: {choice.dropped['single']}. "
            "If model.processor_args is set, it may not suit the model. Otherwise the image may be too small for it."
        )
    raise InputError(
        f"This model cannot be trained correctly, even on one sample at a time: {choice.dropped['single']}. "
        "Set model.name to a causal language model."
    )


def _drop_mode(choice: PathChoice, model: PackedLM, attempts: list[Verdict], mode: str) -> None:
    """Reports the last attempt that got as far as the model, since it has the fewest patches to blame."""
    attempt = next((attempt for attempt in reversed(attempts) if not attempt.in_kernel), attempts[-1])
    choice.dropped[mode] = attempt.reason
    if mode != "packed" or attempt.unsupported:
        return
    if attempt.in_kernel or attempt.with_images or supports_attention_backends(model.model):
        choice.unexpected.append(attempt)
    else:
        choice.dropped[mode] = "it does not support attention back ends of other libraries"


def _path_for_sharing(choice: PathChoice, probe: Probe, paths: list[ForwardPath]) -> ForwardPath:
    """The first of `paths` passes without sharing. Sharing is worth more than the patches, or another fused kernel."""
    for path in paths:
        gives_up_fusing = path.attention is PORTABLE and paths[0].attention is not PORTABLE
        if not gives_up_fusing and probe.attempt(path).passed and probe.attempt(path, share=True).passed:
            choice.can_share = True
            return path
    failed = probe.attempt(paths[0], share=True)
    choice.dropped[SHARING] = failed.reason
    if not failed.unsupported:
        choice.unexpected.append(failed)
    return paths[0]


def _failure(probe: Probe, path: ForwardPath, share: bool) -> Verdict | None:
    verdicts = (probe.attempt(path, share=shared) for shared in sorted({False, share}))
    return next((verdict for verdict in verdicts if not verdict.passed), None)


def _drop_backends(choice: PathChoice, probe: Probe, faster: list[ForwardPath], chosen: ForwardPath) -> None:
    """Drops each faster back end whose attempt failed and differs from `chosen` in the back end alone."""
    for path in (path for path in faster if path.patches == chosen.patches):
        assert isinstance(path.attention, Backend)
        assert isinstance(chosen.attention, Backend)
        if failed := _failure(probe, path, choice.can_share):
            name, used = path.attention.label, chosen.attention.label
            _drop_part(choice, name, failed, fix=f"{used} passes", instead=f"Attention runs on {used}.")


def _with_passing_patches(
    choice: PathChoice, probe: Probe, path: ForwardPath, patches: tuple[type[Patch], ...]
) -> ForwardPath:
    """If the patches failed together, `path` has none. This adds each one that passes beside those added so far."""
    for patch in [patch for patch in patches if patch not in path.patches]:
        if patch.requires and patch.requires not in path.patches:
            continue
        patched = replace(path, patches=(*path.patches, patch))
        if failed := _failure(probe, patched, choice.can_share):
            _drop_part(choice, patch.name, failed, fix=patch.fix, instead=patch.fallback, article="The ")
        else:
            path = patched
    return path


def _drop_part(choice: PathChoice, part: str, failed: Verdict, *, fix: str, instead: str, article: str = "") -> None:
    failure = failed.failure
    assert failure is not None
    finding = f"{failure.name}: {failure.finding}"
    reason = failed.unsupported or (f"{finding}; {failure.cause}" if failed.in_kernel else finding)
    choice.dropped[part] = reason
    choice.notices.append(warning("dropped_part", f"{article}{part} failed the check ({reason}). {instead}"))
    if not failed.unsupported:
        cause = failure.cause if failed.in_kernel else f"a difference between {part} and this model's code"
        choice.unexpected.append(Verdict(failed.title, [Check(part, False, finding, f"{cause}; {fix}")]))
