"""The result of `evaluate`, in the terminal."""

from sft_app.console import say, show_table, warn
from sft_app.evaluation.results import Evaluation
from sft_app.evaluation.statistics import Figure, is_share
from sft_app.notices import texts

_HEADER = ("domain", "model", "samples", "loss", "perplexity", "token accuracy", "exact match", "stopped")
_MAX_DOMAINS = 20


def show_evaluation(evaluation: Evaluation) -> None:
    first = next(iter(evaluation.models.values()))
    domains = sorted(first.domains, key=lambda name: -first.domains[name].samples) if len(first.domains) > 1 else []
    rows = []
    for domain in [None, *domains[:_MAX_DOMAINS]]:
        for label, result in evaluation.models.items():
            scores = result.overall if domain is None else result.domains[domain]
            shares = (scores.token_accuracy, scores.exact_match, scores.stop_rate)
            rows.append(
                [
                    "(all)" if domain is None else domain,
                    label,
                    f"{scores.samples:,}",
                    "not finite" if scores.loss is None else f"{scores.loss:.4f}",
                    "-" if scores.perplexity is None else f"{scores.perplexity:,.2f}",
                    *("-" if share is None else f"{share:.1%}" for share in shares),
                ]
            )
    show_table(f"Evaluation on {evaluation.data}", _HEADER, rows)
    figures = [
        ["(all)" if domain is None else domain, name, f"{figure.count:,}"]
        + [
            _text(name, (own.overall if domain is None else own.domains[domain]).metrics)
            for own in evaluation.models.values()
        ]
        for domain in [None, *domains[:_MAX_DOMAINS]]
        for name, figure in (first.overall if domain is None else first.domains[domain]).metrics.items()
    ]
    show_table("With 95% intervals", ["domain", "metric", "rows", *evaluation.models], figures)
    if len(domains) > _MAX_DOMAINS:
        say(f"and {len(domains) - _MAX_DOMAINS:,} smaller domains, which are in the file.")
    for note in texts(evaluation.notices, warnings=False):
        say(note, style="dim")
    for warning in texts(evaluation.notices, warnings=True):
        warn(warning)


def _text(name: str, figures: dict[str, Figure]) -> str:
    return figures[name].text(percent=is_share(name)) if name in figures else "-"
