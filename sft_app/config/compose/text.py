"""Resolves interpolations. A `${` in a string that does not resolve stays as text."""

import re
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from sft_app.config.compose.values import Values, type_of
from sft_app.config.fields import literal
from sft_app.errors import InputError
from sft_app.notices import Notice, warning
from sft_app.redaction import remember_variable

# These are never meant as text, so it is an error if one does not resolve.
_RESOLVER = re.compile(r"\$\{(oc\.\w+|hydra|now):")
_FREE_TEXTS = ("system", "filter", "prompt", "response")


def storable(text: str) -> str:
    """Escapes a string with a `${` that OmegaConf's grammar cannot read, since OmegaConf would refuse to hold it."""
    try:
        OmegaConf.create([text])
    except GrammarParseError:
        return str(literal(text))
    return text


def resolved(composed: DictConfig, notices: list[Notice]) -> Values:
    def resolve(node: Any, raw: Any, name: Any, key: str) -> Any:
        if "${" not in str(raw):
            return raw
        if isinstance(raw, dict):
            return {part: resolve(node[name], entry, part, f"{key}.{part}") for part, entry in raw.items()}
        if isinstance(raw, list):
            return [resolve(node[name], entry, index, f"{key}.{index}") for index, entry in enumerate(raw)]
        if type_of(key) is Any or (key.startswith("data.") and key.endswith(_FREE_TEXTS)) or "://" in raw:
            for variable in re.findall(r"\$\{\s*oc\.env:\s*['\"]?(\w+)", raw):
                remember_variable(variable)
        try:
            value = node[name]
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            cause = str(error).splitlines()[0]
            if _RESOLVER.search(raw) or type_of(key) not in (str, Any):
                raise InputError(f"{key}={raw} cannot be resolved: {cause}") from error
            if not key.endswith(".system"):  # prompts are full of placeholders
                text = f"{key}={raw} is used as it is written: {cause}. Correct it, or write \\${{ if it is text."
                notices.append(warning("unresolved_interpolation", text))
            return raw

    tree: Any = OmegaConf.to_container(composed)
    return {name: resolve(composed, raw, name, name) for name, raw in tree.items() if name != "hydra"}
