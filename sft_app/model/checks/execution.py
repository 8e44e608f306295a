"""Decides how a model runs. A part that fails its check costs only that part."""

from dataclasses import dataclass, field, replace

from sft_app.errors import InputError
from sft_app.model.attention.backends import PORTABLE, Backend
from sft_app.model.checks.probe import Attempt, Probe, preserving_state, short_window
from sft_app.model.checks.verdict import Check, Verdict
from sft_app.model.forward_path import MODES, ForwardPath
from sft_app.model.packability import ruled_out_modes
from sft_app.model.packed_lm import PackedLM
from sft_app.notices import Notice
from sft_app.packing.arrays import Ints

LEAN, SHARING = "lean", "sharing"


@dataclass
class Execution:
    mode: str = "packed"
    can_share: bool = False
    sharing_off: str = ""  # why, in words
    verdicts: list[Verdict] = field(default_factory=list)  # of the path chosen
    # Why a part is not used: a mode, a back end by its label, LEAN or SHARING.
    dropped: dict[str, str] = field(default_factory=dict)
    # Failures that nothing about the model accounts for. They may be faults of a kernel, or of this program.
    unexpected: list[Verdict] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    check_seconds: float | None = None  # of the whole check before step 1, if it compared


def choose_execution(
    model: PackedLM, tokens: Ints, *, longest: int, pack_length: int, share: bool, compare: bool = True
) -> Execution:
    """Set `model.path` to the fastest that is exact. Under `torch.no_grad()`, gradients are not compared.

    The probe is made of `tokens`, any real ones. `longest` and `pack_length` are the run's longest sample and
    micro-batch, and `share` asks whether prefixes can be shared. Without `compare`, a path is taken on trust unless it
    is known to be wrong, crashes, or has a wrong kernel. Every rank has to call this with the same arguments.
    """
    execution = Execution(dropped=ruled_out_modes(model.model, longest=longest, pack_length=pack_length))
    with preserving_state(model), short_window(model, longest):
        probe = Probe(model, tokens, longest, compare=compare)
        for mode in (mode for mode in MODES if mode not in execution.dropped):
            paths = model.paths(mode)
            path = next((path for path in paths if probe.attempt(path).passed), None)
            if path is None:
                _drop_mode(execution, model, [probe.attempt(path) for path in paths], mode)
                continue
            if share and mode == "packed":
                path = _path_for_sharing(execution, probe, paths[paths.index(path) :])
            model.path, execution.mode = path, mode
            execution.verdicts = [probe.attempt(path, share=own).verdict for own in {False, execution.can_share}]
            _drop_faster_parts(execution, probe, paths[: paths.index(path)], path)
            return execution
    raise InputError(
        f"This model cannot be trained correctly, even on one sample at a time: {execution.dropped['single']}. "
        "Set model.name to a causal language model."
    )


def _drop_mode(execution: Execution, model: PackedLM, attempts: list[Attempt], mode: str) -> None:
    """The last attempt to reach the model has the fewest parts of ours to blame."""
    attempt = next((attempt for attempt in reversed(attempts) if not attempt.in_kernel), attempts[-1])
    execution.dropped[mode] = attempt.reason
    if mode != "packed" or attempt.unsupported:
        return
    if attempt.in_kernel or getattr(model.model, "_supports_attention_backend", False):
        execution.unexpected.append(attempt.verdict)
    else:
        execution.dropped[mode] = "it does not support attention back ends of other libraries"


def _path_for_sharing(execution: Execution, probe: Probe, paths: list[ForwardPath]) -> ForwardPath:
    """The first of `paths` passes without sharing. Sharing is worth more than lean layers, or another fused kernel."""
    for path in paths:
        gives_up_fusing = path.attention is PORTABLE and paths[0].attention is not PORTABLE
        if not gives_up_fusing and probe.attempt(path).passed and probe.attempt(path, share=True).passed:
            execution.can_share = True
            return path
    failed = probe.attempt(paths[0], share=True)
    execution.dropped[SHARING] = failed.reason
    if not failed.unsupported:
        execution.unexpected.append(failed.verdict)
    return paths[0]


def _drop_faster_parts(execution: Execution, probe: Probe, faster: list[ForwardPath], chosen: ForwardPath) -> None:
    """Each part is blamed for a failed attempt that differs from `chosen` in that part alone."""
    for path in faster:
        if replace(path, lean=chosen.lean) == chosen:
            part, name, fix = LEAN, "lean layers", "model.lean_layers=false passes"
        elif path.lean == chosen.lean:
            assert isinstance(path.attention, Backend)
            assert isinstance(chosen.attention, Backend)
            part, name, fix = path.attention.label, path.attention.label, f"{chosen.attention.label} passes"
        else:
            continue
        failed = probe.attempt(path)
        failed = probe.attempt(path, share=True) if failed.passed else failed
        failure = failed.verdict.failure
        assert failure is not None
        finding = f"{failure.name}: {failure.finding}"
        cause = failure.cause if failed.in_kernel else f"{name} differ{'s' * (part != LEAN)} from this model's code"
        execution.dropped[part] = failed.unsupported or (f"{finding}; {cause}" if failed.in_kernel else finding)
        if not failed.unsupported:
            execution.unexpected.append(Verdict(failed.verdict.title, [Check(name, False, finding, f"{cause}; {fix}")]))
