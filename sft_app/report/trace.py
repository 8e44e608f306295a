"""A trace in the terminal."""

from sft_app.console import say, show, show_table
from sft_app.evaluation.trace import Trace, TracedSample

_HEADER = ("Step", "Sample", "Your id", "File", "Line", "Domain", "Rank", "Pack", "Tokens", "Loss")


def show_trace(title: str, trace: Trace) -> None:
    """Shows a table of the samples. Within a step, non-finite losses come first, and then the highest."""
    for notice in trace.notices:
        show(notice)
    if trace.samples:
        ordered = sorted(trace.samples, key=lambda sample: (sample.step, sample.loss is not None, -(sample.loss or 0)))
        show_table(title, _HEADER, [_cells(sample, trace.last_trained_step) for sample in ordered])
    for name, images in {sample.id: sample.images for sample in trace.samples}.items():
        for image in images:
            say(f"{name}: {image['path']} ({image['width']} × {image['height']}, hash {image['hash'][:12]})")
    if trace.template_hash:
        say(f"Chat template {trace.template_hash}")


def _cells(sample: TracedSample, last_trained_step: int) -> list[object]:
    if sample.loss is not None:
        loss = f"{sample.loss:.4f}"
    elif sample.step > last_trained_step:
        loss = "to come"
    else:
        loss = "not finite" if sample.supervised_tokens else ""
    cells = sample.user_id, sample.file, sample.line, sample.domain, sample.rank
    return [sample.step, sample.id, *("" if cell is None else cell for cell in cells), sample.pack, sample.tokens, loss]
