"""The result of `evaluate`, in the terminal."""

from sft_app.console import say, show_table, warn
from sft_app.evaluation.results import Evaluation
from sft_app.evaluation.statistics import Estimate, is_percentage
from sft_app.notices import texts
from sft_app.report.data_summary import formatted

_HEADER = ("domain", "model", "samples", "loss", "perplexity", "token accuracy", "exact match", "stop rate")
_MAX_DOMAINS = 20


def show_evaluation(evaluation: Evaluation) -> None:
    first = next(iter(evaluation.models.values()))
    domains = sorted(first.domains, key=lambda name: -first.domains[name].samples) if len(first.domains) > 1 else []
    rows, intervals, names = [], [], list(first.overall.metrics)
    has_many = len(evaluation.models) > 2  # each checkpoint then gets a row, and not a column
    for domain in [None, *domains[:_MAX_DOMAINS]]:
        title = "(all)" if domain is None else domain
        by_model = [model.overall if domain is None else model.domains[domain] for model in evaluation.models.values()]
        for label, scores in zip(evaluation.models, by_model, strict=True):
            loss = "not finite" if scores.loss is None else f"{scores.loss:.4f}"
            rates = (formatted(rate, ".1%") for rate in (scores.token_accuracy, scores.exact_match, scores.stop_rate))
            rows.append([title, label, f"{scores.samples:,}", loss, formatted(scores.perplexity, ",.2f"), *rates])
        if has_many:
            pairs = zip(evaluation.models, by_model, strict=True)
            intervals += [[title, label, *(_text(name, one.metrics) for name in names)] for label, one in pairs]
            continue
        for name, estimate in by_model[0].metrics.items():
            intervals.append([title, name, f"{estimate.count:,}", *(_text(name, one.metrics) for one in by_model)])
    show_table(f"Evaluation on {evaluation.data}", _HEADER, rows)
    header = ["domain", "model", *names] if has_many else ["domain", "metric", "rows", *evaluation.models]
    show_table("With 95% intervals", header, intervals)
    losses = {label: model.overall.loss for label, model in evaluation.models.items() if label.startswith("step-")}
    if finite := {label: loss for label, loss in losses.items() if loss is not None}:
        say(f"The lowest loss is that of export.checkpoint={min(finite, key=finite.__getitem__)}.")
    if len(domains) > _MAX_DOMAINS:
        say(f"and {len(domains) - _MAX_DOMAINS:,} smaller domains, which are in the file.")
    for note in texts(evaluation.notices, warnings=False):
        say(note, style="dim")
    for warning in texts(evaluation.notices, warnings=True):
        warn(warning)


def _text(name: str, metrics: dict[str, Estimate]) -> str:
    return metrics[name].text(percent=is_percentage(name)) if name in metrics else "-"
