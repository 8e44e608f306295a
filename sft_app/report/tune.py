"""What `tune` will cost and what it found, in the terminal and as a page."""

import math
from collections.abc import Sequence
from pathlib import Path

from sft_app.console import say, show_table
from sft_app.evaluation.compare import SavedRun, Table
from sft_app.packing.plan import Plan
from sft_app.rate_search.rounds import Round, candidate_rates, steps_needed
from sft_app.report.html import write_page
from sft_app.report.plots import line_plot, thinned

PAGE = "tune.html"


def describe_cost(rates: Sequence[float], plan: Plan, *, at_once: int) -> str:
    fewest, most = steps_needed(total := plan.total_steps)
    side_by_side = f" Up to {min(at_once, 3)} trials run side by side." if at_once > 1 else ""
    return (
        f"Searching from optimizer.lr={rates[0]:g} to {rates[-1]:g}. This takes {fewest:,} to {most:,} steps, which is "
        f"{fewest / total:.1f} to {most / total:.1f} times the run's {total:,} ({plan.total_tokens:,} tokens), and "
        f"ends with the best rate's model.{side_by_side}"
    )


def _table(rounds: Sequence[Round]) -> Table:
    def cell(loss: float | None) -> str:
        return "" if loss is None else f"{loss:.4f}" if math.isfinite(loss) else "diverged"

    rows = [[f"{rate:g}", *(cell(one.losses.get(rate)) for one in rounds)] for rate in sorted(rounds[0].losses)]
    return ["optimizer.lr", *(f"by step {one.step:,}" for one in rounds)], rows


def _verdict(rounds: Sequence[Round], middle: float) -> str:
    best, rates = rounds[-1].ranked[0], candidate_rates(middle)
    text = f"The best rate is optimizer.lr={best:g}, with a validation loss of {rounds[-1].losses[best]:.4f}."
    if best in (rates[0], rates[-1]):
        text += f" That is the end of the range. To search beyond it, run `tune` again with optimizer.lr={best:g}."
    return text


def show_search(rounds: Sequence[Round], middle: float) -> None:
    show_table("Validation loss", *_table(rounds))
    say(_verdict(rounds, middle), style="bold")


def write_search(path: Path, rounds: Sequence[Round], middle: float, runs: Sequence[SavedRun], command: str) -> None:
    by_round = {}
    for one in rounds:
        rates = sorted(rate for rate, loss in one.losses.items() if math.isfinite(loss))
        by_round[f"by step {one.step:,}"] = rates, [one.losses[rate] for rate in rates]
    ticks = sorted(rounds[0].losses)
    plots = {"Validation loss by rate": line_plot(by_round, x_label="learning rate", y_label="loss", log_x_ticks=ticks)}
    # The loss before training is the same for all, and would flatten the rest.
    curves = {run.name: [axis[1:] for axis in run.curve("val/loss")] for run in runs}
    series = {name: thinned(*curve) for name, curve in curves.items() if curve[0]}
    plots["Validation loss over the run"] = line_plot(series, x_label="tokens trained on", y_label="loss")
    write_page(path, "tune.html", verdict=_verdict(rounds, middle), table=_table(rounds), plots=plots, command=command)
