"""The config as loggers get it."""

from dataclasses import asdict
from typing import Any

from sft_app.config import Config

# Config keys whose values may be the user's own prose.
_TEXT_KEYS = ("system", "template_args")


def logged_config(config: Config) -> dict[str, Any]:
    return asdict(config) if config.logger.send_text else _without_text(asdict(config))


def _without_text(settings: dict[str, Any]) -> dict[str, Any]:
    def shown(key: str, value: Any) -> Any:
        if key in _TEXT_KEYS and value:
            return "(withheld)"
        return _without_text(value) if isinstance(value, dict) else value

    return {key: shown(key, value) for key, value in settings.items()}
