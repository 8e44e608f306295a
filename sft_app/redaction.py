"""Masks secrets. Everything that is printed, logged or written for people to read goes through `masked`.

These count as secrets: a URL's password and signature, the values of environment variables and config keys that are
named like a secret, and what a config reads from the environment into free text.
"""

import os
import re
from typing import Any

HIDDEN = "***"
VARIABLE = re.compile(r"\$\{oc\.env:(\w+)\}")
# A shorter value would be found in texts that have nothing to do with it.
_SHORTEST = 8
_SECRET_VARIABLE = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|(API)?KEY|CREDENTIALS?|AUTH|PAT)(_(ID|VALUE|\d+))?$", re.I
)
# A password such as "postgres" is also a word of the user's paths and rows, where masking it would give it away.
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]{,10}")
_SECRET_KEY = re.compile(
    r"(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!stop_)(?<!mask_)token$|secret|passw(or)?d|credential"
    r"|(api|access|private|account|license)[_-]?key|(^|[_-])auth(orization)?$",
    re.I,
)
_PASSWORD = re.compile(
    # Azure's URLs have a container where others have a token.
    r"(://[^/\s:@]*:(?!\d+/)|(?<!abfs)(?<!abfss)(?<!wasb)(?<!wasbs)://(?=[^/\s:]+@))"
    r"([^\s@]*(?:@[^/\s@]*)*?)(?=@[^/\s@]*(?:[/\s]|$))"
)
_IN_QUERY = re.compile(
    r"([?&][\w-]*(?:sig|signature|token|credential|key|password|secret|auth|jwt|hmac|(?<=[?&])code)(?:id)?=)([^&\s]+)",
    re.I,
)
_HIDDEN_IN_URL = re.compile(r"://\S*(\*\*\*@|=\*\*\*)")
_PLACE = "\0"  # stands for a variable while URLs are searched

# Maps each secret to the environment variable that it came from, if any.
_known: dict[str, str | None] = {}


def remember_variable(name: str) -> None:
    """Treats a variable's value as a secret, because a config has read it into free text."""
    if _may_be_secret(value := os.environ.get(name, "")) and "://" not in value:
        _known[value] = name


def remember_arguments(values: Any, key: str = "") -> None:
    """Treats the values under keys such as `api_key`, at any depth, as secrets."""
    if isinstance(values, dict):
        for name, value in values.items():
            remember_arguments(value, str(name))
    elif isinstance(values, list):
        for value in values:
            remember_arguments(value, key)
    elif _is_secret(key, values) and _may_be_secret(values):
        _known.setdefault(values, None)


def masked(text: str) -> str:
    """Replaces a secret from the environment with `${oc.env:NAME}`, and any other with `***`."""
    if len(text) < _SHORTEST and "://" not in text:  # as most values of a config are
        return text
    named = {value: name for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)}
    secrets = _known | {value: name for value, name in named.items() if not _PLAIN_WORD.fullmatch(value)}
    for value in sorted((value for value in secrets if value in text and _may_be_secret(value)), key=len, reverse=True):
        text = text.replace(value, f"${{oc.env:{secrets[value]}}}" if secrets[value] else HIDDEN)
    if "://" not in text:
        return text
    variables = VARIABLE.findall(text)
    text = VARIABLE.sub(lambda match: f"{_PLACE}{variables.index(match[1])}{_PLACE}", text) if variables else text

    def hide(match: re.Match[str]) -> str:
        return match[0] if re.fullmatch(rf"{_PLACE}\d+{_PLACE}", match[2]) else match[1] + HIDDEN

    text = _IN_QUERY.sub(hide, _PASSWORD.sub(hide, text))
    for number, name in enumerate(variables):
        text = text.replace(f"{_PLACE}{number}{_PLACE}", f"${{oc.env:{name}}}")
    return text


def masked_values(values: Any, key: str = "") -> Any:
    """A copy of nested plain values, with every text masked."""
    if isinstance(values, dict):
        return {name: masked_values(value, str(name)) for name, value in values.items()}
    if isinstance(values, list | tuple):
        return [masked_values(value, key) for value in values]
    if not isinstance(values, str):
        return values
    text = masked(values)
    return HIDDEN if _is_secret(key, values) and not VARIABLE.search(text) and not _is_path(values) else text


def has_hidden_part(text: str) -> bool:
    """Whether `masked` removed a secret that no environment variable can restore."""
    return text == HIDDEN or _HIDDEN_IN_URL.search(text) is not None


def _is_secret(key: str, value: Any) -> bool:
    # A bare `key` is more often a column's name.
    return (
        isinstance(value, str) and bool(value) and bool(_SECRET_KEY.search(key) or (key == "key" and len(value) > 19))
    )


def _may_be_secret(value: str) -> bool:
    return len(value) >= _SHORTEST and not _is_path(value)


def _is_path(value: str) -> bool:
    return os.path.exists(value)  # noqa: PTH110 (Path.exists raises for a name that is too long)
