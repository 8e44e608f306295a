"""report.html: whether a run was healthy, what it cost, and whether the model got better."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from sft_app.checkpoint.run_folder import METRICS_FILE, REPORT_FILE, SPIKES_FILE
from sft_app.config.saved import to_yaml
from sft_app.data.selection import describe_stages
from sft_app.evaluation.answers import text_of
from sft_app.evaluation.samples import NEW_TOKENS, Generations
from sft_app.notices import texts
from sft_app.report.data_summary import LENGTH_LOSS_HEADER, formatted, length_loss_table
from sft_app.report.drift import drift_verdict, final_drift
from sft_app.report.html import write_page
from sft_app.report.plots import COLORS, bar_plot, histogram_plot, line_plot, thinned
from sft_app.report.preview import sample_pieces
from sft_app.report.terminal import duration
from sft_app.report.thumbnails import page_thumbnail
from sft_app.run.drift import DRIFT, HIGH_DRIFT
from sft_app.run.run import Run
from sft_app.run.spec import RunSpec
from sft_app.storage import read_lines

_DOMAINS_IN_MIX, _IMAGE_SAMPLES = 20, 4
_SPIKES, _SAMPLES_PER_SPIKE, _TOKENS_PER_SAMPLE = 50, 3, 60
_KINDS_IN_SPIKE_TABLE = ("spike", "non_finite")

Table = tuple[Sequence[str], Sequence[Sequence[Any]]]  # the header and the rows
History = dict[str, dict[int, float]]  # by metric, then by step


def write_report(run: Run, generations: Generations, fill_counts: NDArray[np.int64], resumed_after: int) -> None:
    """Writes report.html. `fill_counts` is a histogram of the packs' fill rates, in equal bins from 0 to 1."""
    spec, run_dir = run.spec, run.spec.config.run_folder
    history = _by_metric(read_lines(run_dir / METRICS_FILE))
    spikes = list(read_lines(run_dir / SPIKES_FILE))
    actual = {row.name: _last(history[f"domain_share/{row.name}"]) or 0.0 for row in spec.plan.mix}
    notices = [notice for notice in run.notices if notice.kind not in _KINDS_IN_SPIKE_TABLE]
    drift = final_drift(run)
    write_page(
        run_dir / REPORT_FILE,
        "report.html",
        spec=spec,
        attention=run.model.attention,
        outcome=run.outcome,
        completed_steps=run.state.step,
        warnings=texts([*spec.data.notices, *spec.plan.notices, *notices], warnings=True),
        export_check=texts([note for note in notices if note.kind in ("export_check", "best_step")], warnings=False),
        cards=_cards(history, len(spikes), drift),
        quality=_quality_plots(history, sorted(actual, key=lambda name: -actual[name]), spikes),
        speed=_speed_plots(history, fill_counts, resumed_after),
        mix_plot=_mix_plot(spec, actual),
        domains=_domain_table(spec, history, actual),
        dropped=(LENGTH_LOSS_HEADER, length_loss_table(spec.data)),
        stages=describe_stages(spec.data.rows),
        spikes=_spike_table(spec, spikes[-_SPIKES:]),
        spikes_left_out=max(len(spikes) - _SPIKES, 0),
        generations=generations.samples,
        drift=None if drift is None else drift_verdict(run, drift),
        is_drift_high=(drift or 0) >= HIGH_DRIFT,
        drifted=generations.drifted,
        thumbnails={row.id: _thumbnails(spec, row.id) for row in generations.samples},
        image_samples=_image_samples(spec),
        new_tokens=NEW_TOKENS,
        settings=to_yaml(spec.config),
    )


def _thumbnails(spec: RunSpec, sample_id: str) -> list[Markup]:
    corpus = spec.data.kept
    index = corpus.index_of(sample_id)
    return [] if index is None else [page_thumbnail(image.file) for image in corpus.images(index)]


def _image_samples(spec: RunSpec) -> dict[str, list[tuple[str, bool]]]:
    """By id, the pieces of a few samples with images: text or a thumbnail, and whether it carries loss."""
    corpus, samples = spec.data.train, {}
    having = np.flatnonzero(corpus.image_tokens if corpus.has_images else [])
    for index in having[:: max(1, len(having) // _IMAGE_SAMPLES)][:_IMAGE_SAMPLES].tolist():
        pieces = sample_pieces(spec.data, corpus, index)
        samples[corpus.sample_id(index)] = [
            (piece if isinstance(piece, str) else page_thumbnail(piece.file), is_trained)
            for piece, is_trained in pieces
        ]
    return samples


def _by_metric(lines: Iterable[dict[str, Any]]) -> History:
    history: History = defaultdict(dict)
    for line in lines:
        for name, value in line.items():
            history[name][line["step"]] = value
    return history


def _last(values: dict[int, float]) -> float | None:
    return values[max(values)] if values else None


def _change(values: dict[int, float], form: str) -> str:
    if len(values) < 2:
        return formatted(_last(values), form)
    return f"{values[min(values)]:{form}} → {values[max(values)]:{form}}"


def _cards(history: History, spikes: int, drift: float | None) -> dict[str, str]:
    tokens = history["tokens/per_step"]
    seconds = sum(tokens[step] / rate for step, rate in history["throughput/effective_tokens_per_s"].items() if rate)
    costs = history["throughput/device_seconds_per_million_tokens"]
    device_seconds = sum(tokens[step] * cost / 1e6 for step, cost in costs.items())
    loss = "validation loss" if history["val/loss"] else "training loss"
    return {
        loss: _change(history["val/loss"] or history["train/loss"], ".2f"),
        "validation token accuracy": _change(history["val/token_accuracy"], ".0%"),
        "drift from the base": formatted(drift, ".2f"),
        "tokens trained on": formatted(_last(history["tokens/total"]), ",.0f"),
        "tokens per second": formatted(sum(tokens.values()) / seconds if seconds else None, ",.0f"),
        "device time in steps": duration(device_seconds),
        "spikes and skipped steps": f"{spikes:,}",
    }


def _lines(history: History, metrics: dict[str, str], y_label: str, **options: Any) -> Markup | None:
    drawn = {label: history[name] for label, name in metrics.items() if history[name]}
    series = {label: thinned(list(points), list(points.values())) for label, points in drawn.items()}
    return line_plot(series, x_label="step", y_label=y_label, order=list(metrics), **options) if series else None


def _drawn(plots: dict[str, Markup | None]) -> dict[str, Markup]:
    return {caption: plot for caption, plot in plots.items() if plot is not None}


def _quality_plots(history: History, domains: list[str], spikes: list[dict[str, Any]]) -> dict[str, Markup]:
    marks = [spike["step"] for spike in spikes[-_SPIKES:]]
    plots = {"Loss": _lines(history, {"training": "train/loss", "validation": "val/loss"}, "loss", marks=marks)}
    val_sets = {found[1]: name for name in history if (found := re.fullmatch(r"val/(?!loss/)([^/]+)/loss", name))}
    plots["Loss on the further validation sets"] = _lines(history, dict(list(val_sets.items())[: len(COLORS)]), "loss")
    plots["Drift from the base model"] = _lines(history, {"drift": DRIFT}, "KL divergence", from_zero=True)
    if len(domains) > 1:
        largest = domains[: len(COLORS)]
        which = "" if largest == domains else f", the largest {len(largest)}"
        for split, prefix in (("Training", "train"), ("Validation", "val")):
            metrics = {domain: f"{prefix}/loss/{domain}" for domain in largest}
            plots[f"{split} loss per domain{which}"] = _lines(history, metrics, "loss")
    norm = {"norm": "train/grad_norm"}
    plots["Gradient norm, before clipping"] = _lines(history, norm, "norm", from_zero=True, marks=marks)
    plots["Learning rate"] = _lines(history, {"rate": "train/lr"}, "learning rate", from_zero=True)
    return _drawn(plots)


def _speed_plots(history: History, fill: NDArray[np.int64], resumed_after: int) -> dict[str, Markup]:
    rates = {kind: f"throughput/{kind}_tokens_per_s" for kind in ("effective", "supervised")}
    counts = {"effective": "tokens/per_step"} | {kind: f"tokens/{kind}_per_step" for kind in ("supervised", "computed")}
    plots = {
        "Tokens per second": _lines(history, rates, "tokens/s", from_zero=True),
        "Tokens per step": _lines(history, counts, "tokens", from_zero=True),
        "Peak memory": _lines(history, {"memory": "throughput/peak_memory_gib"}, "GiB", from_zero=True),
    }
    if fill.any():
        caption = "Fill distribution" + (f", from step {resumed_after + 1} on" if resumed_after else "")
        plots[caption] = histogram_plot(
            np.linspace(0, 1, len(fill) + 1), {"packs": fill}, x_label="fill", y_label="packs", percent_x=True
        )
    return _drawn(plots)


def _mix_plot(spec: RunSpec, actual: dict[str, float]) -> dict[str, Markup]:
    rows = sorted(spec.plan.mix, key=lambda row: -row.planned_share)[:_DOMAINS_IN_MIX]
    if len(rows) < 2:
        return {}
    aim = "planned" if rows[0].target_share is None else "target"
    series = {
        f"{aim} ({spec.plan.mix_unit})": [row.target_share or row.planned_share for row in rows],
        "actual (effective)": [actual[row.name] for row in rows],
    }
    plot = bar_plot([row.name for row in rows], series, x_label="share of the tokens", percent=True)
    return {f"{aim.capitalize()} against actual mix": plot}


def _domain_table(spec: RunSpec, history: History, actual: dict[str, float]) -> Table:
    header = ("domain", "target share", "planned share", "actual share", "planned repeats", "validation loss")
    rows = [
        (
            row.name,
            *(formatted(share, ".1%") for share in (row.target_share, row.planned_share, actual[row.name])),
            f"{row.repeats:.2f}",
            _change(history[f"val/loss/{row.name}"], ".3f"),
        )
        for row in sorted(spec.plan.mix, key=lambda row: -row.planned_share)
    ]
    return header, rows


def _spike_table(spec: RunSpec, spikes: list[dict[str, Any]]) -> Table:
    corpus, rows = spec.data.train, []
    for spike in spikes:
        event = f"Step {spike['step']}: " + ("spike" if spike["kind"] == "spike" else "skipped, not finite")
        for sample in spike["samples"][:_SAMPLES_PER_SPIKE]:
            index = corpus.index_of(sample["id"])
            targets = [] if index is None else corpus.tokens(index)[corpus.loss_mask(index)].tolist()
            text = text_of(spec.data.tokenizer, targets[:_TOKENS_PER_SAMPLE])
            place = f"{sample['id']}\n{sample['file']} line {sample['line']}"
            cut = "…" if len(targets) > _TOKENS_PER_SAMPLE else ""
            rows.append((event, place, text + cut, formatted(sample["loss"], ".2f")))
    return ("step", "sample", "supervised text", "its loss"), rows
