"""The config as it is sent to loggers: without secrets, and without the user's text unless that is allowed."""

from dataclasses import asdict
from typing import Any

from sft_app.config import Config
from sft_app.redaction import masked_values

# Config keys whose values may be the user's prose.
_TEXT_KEYS = ("system", "template_args", "format", "filter", "transform")


def logged_config(config: Config) -> dict[str, Any]:
    settings: dict[str, Any] = masked_values(asdict(config))
    return settings if config.logger.send_text else _without_text(settings)


def _without_text(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: "(withheld)" if key in _TEXT_KEYS and value else _without_text(value) if isinstance(value, dict) else value
        for key, value in settings.items()
    }
