"""Settings for loggers, evaluation, auditing and chat."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sft_app.config.fields import Auto, option

METRICS = ("exact_match", "final_number", "valid_json", "tool_call", "pass_at_k")


@dataclass
class LoggerConfig:
    name: Any = option(
        "wandb",
        "Where metrics go; may be a list. Set by `logger=`.",
        choices=("wandb", "tensorboard", "csv", "mlflow", "none"),
    )
    project: str | None = option(None, "W&B project or MLflow experiment. Default: from the environment, or `sft-app`.")
    entity: str | None = option(None, "W&B team. Default: `WANDB_ENTITY`, or your account.")
    send_text: bool = option(False, "Also log generations and system prompts.")
    report: bool = option(True, "Write `report.html` when the run ends or stops.")
    generations: int = option(4, "Prompts answered before and after training.", at_least=0)

    @property
    def names(self) -> list[str]:
        """The shipped loggers in use, each once. Empty under `logger=none`."""
        named = self.name if isinstance(self.name, list) else [self.name]
        return [name for name in dict.fromkeys(named) if name != "none"]


@dataclass
class EvaluateConfig:
    checkpoint: str | None = option(None, "`last`, `best`, a name, or `all`. Default: the run's export.")
    max_samples: int | None = option(None, "Evaluate a random sample of this size.", at_least=1)
    max_new_tokens: int | Auto = option(
        "auto", "Longest answer. `auto` fits the data; 0 measures only loss.", at_least=0
    )
    batch_size: int = option(32, "Answers generated at once.", at_least=1)
    metrics: list[Any] = option(
        ["exact_match"], f"Any of {', '.join(f'`{name}`' for name in METRICS)}, or a `_target_`."
    )
    temperature: float = option(0.0, "Sampling temperature; 0 is greedy.", at_least=0, below=100)
    top_p: float = option(1.0, "Nucleus sampling threshold.", above=0)
    num_answers: int = option(1, "Answers per question. Metrics are their mean.", at_least=1, below=10**4)
    k: list[int] = option([1], "Values of k for `pass_at_k`.")
    allow_code_execution: bool = option(False, "Let `pass_at_k` run the model's code.")
    timeout_seconds: float = option(10.0, "Time limit per program.", above=0, below=10**5)
    memory_mib: int = option(2048, "Memory limit per program.", at_least=64, below=2**30)

    def problems(self) -> Iterator[str]:
        for metric in self.metrics:
            if not (isinstance(metric, dict) or metric in METRICS):
                yield f"evaluate.metrics has {metric}, which is not known. Use: {', '.join(METRICS)}, or a _target_."
        if not all(1 <= k <= self.num_answers for k in self.k or [0]):
            yield f"evaluate.k={self.k} needs numbers from 1 to evaluate.num_answers, which is {self.num_answers}."
        if self.num_answers > 1 and not self.temperature:
            yield "evaluate.num_answers would repeat one greedy answer. Set evaluate.temperature too, such as to 0.8."


@dataclass
class AuditConfig:
    top: int | Auto = option("auto", "Worst training rows to exclude. `auto`: outliers, up to 5%.", at_least=0)


@dataclass
class ChatConfig:
    model: str = option("tuned", "Which model answers.", choices=("tuned", "base", "both"))
    max_new_tokens: int = option(1024, "Longest answer.", at_least=1)
    temperature: float = option(0.0, "Sampling temperature; 0 is greedy.", at_least=0, below=100)
