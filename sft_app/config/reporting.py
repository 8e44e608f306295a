"""Where metrics go, and how a model is judged."""

from dataclasses import dataclass
from typing import Any

from sft_app.config.fields import option


@dataclass
class LoggerConfig:
    name: Any = option(
        "wandb", "Set by `logger=`; may be a list.", choices=("wandb", "tensorboard", "csv", "mlflow", "none")
    )
    project: str | None = option(None, "The W&B project. Default: `WANDB_PROJECT`, or `sft-app`.")
    entity: str | None = option(None, "The W&B team. Default: `WANDB_ENTITY`, or your account's.")
    send_text: bool = option(True, "Give the logger sample generations, system prompts and the command line.")
    report: bool = option(True, "Write `report.html` when the run ends or stops.")
    generations: int = option(4, "How many prompts are answered before and after training; 0 for none.", at_least=0)

    @property
    def names(self) -> list[str]:
        """The shipped loggers in use, each once. Empty under `logger=none`."""
        named = self.name if isinstance(self.name, list) else [self.name]
        return [name for name in dict.fromkeys(named) if name != "none"]


@dataclass
class EvaluateConfig:
    max_samples: int | None = option(None, "Judge a random sample of this size, fixed by `seed`.", at_least=1)
    max_new_tokens: int = option(128, "The longest generation; 0 measures only the loss.", at_least=0)
    batch_size: int = option(32, "How many answers are generated at once.", at_least=1)
