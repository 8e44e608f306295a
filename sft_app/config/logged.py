"""The config as loggers get it."""

from dataclasses import asdict
from typing import Any

from sft_app.config import Config
from sft_app.console import masked

# Config keys whose values may be the user's own prose.
_TEXT_KEYS = ("system", "template_args", "format", "filter")


def logged_config(config: Config) -> dict[str, Any]:
    return _shown(asdict(config), () if config.logger.send_text else _TEXT_KEYS)


def _shown(settings: dict[str, Any], withheld: tuple[str, ...]) -> dict[str, Any]:
    def shown(key: str, value: Any) -> Any:
        if key in withheld and value:
            return "(withheld)"
        if isinstance(value, list):
            return [shown(key, entry) for entry in value]
        return (
            _shown(value, withheld) if isinstance(value, dict) else masked(value) if isinstance(value, str) else value
        )

    return {key: shown(key, value) for key, value in settings.items()}
