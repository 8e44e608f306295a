"""Where metrics go, and how a model is judged."""

from dataclasses import dataclass

from sft_app.config.fields import option


@dataclass
class LoggerConfig:
    name: str = option("wandb", "Set by `logger=`.", choices=("wandb", "tensorboard", "none"))


@dataclass
class EvaluateConfig:
    max_new_tokens: int = option(128, "The longest generation.", at_least=1)
