"""The result of `compare`, in the terminal and as a page."""

from pathlib import Path

from sft_app.console import say, show_table, warn
from sft_app.evaluation.compare import Comparison
from sft_app.report.html import write_page
from sft_app.report.plots import line_plot, thinned

_CURVES = {
    "Validation loss": "val/loss",
    "Training loss": "train/loss",
    "Gradient norm": "train/grad_norm",
    "Tokens per second": "throughput/effective_tokens_per_s",
}
_ANSWERS_IN_TERMINAL, _CURVE_POINTS = 2, 5


def show_comparison(comparison: Comparison) -> None:
    for title, table in comparison.tables.items():
        show_table(title, *table)
    curves = []
    for run in comparison.runs:
        points = [f"{loss:.4f} at {tokens:,.0f}" for tokens, loss in zip(*run.curve("val/loss"), strict=True)]
        shown = points[:-1][:: max(1, -(-len(points) // (_CURVE_POINTS - 1)))] + points[-1:]
        curves += [[run.name, ", ".join(shown)]] * bool(shown)
    if curves:
        show_table("Validation loss over tokens", ["run", "curve"], curves)
    for name, (header, (row,)) in comparison.answers[:_ANSWERS_IN_TERMINAL]:
        show_table(f"Answers to {name}", header, [[row[0][-200:], *(cell[:200] for cell in row[1:])]])
    for note in comparison.notes:
        say(note, style="dim")
    for text in comparison.warnings:
        warn(text)


def write_comparison(path: Path, comparison: Comparison) -> None:
    names, plots = [run.name for run in comparison.runs], {}
    for caption, metric in _CURVES.items():
        if series := {run.name: thinned(*run.curve(metric)) for run in comparison.runs if run.curve(metric)[0]}:
            plots[caption] = line_plot(series, x_label="tokens trained on", y_label=caption.lower(), order=names)
    write_page(path, "compare.html", comparison=comparison, plots=plots)
