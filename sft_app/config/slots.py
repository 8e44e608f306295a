"""Builds what a `_target_` names. A slot is a config section with a `_target_` and its arguments."""

import inspect
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from sft_app.config.fields import literal
from sft_app.errors import InputError

TARGET = "_target_"


def find_target(key: str, target: object) -> Callable[..., Any]:
    """Imports `target`. `key` is the slot's place in the config, such as `callbacks.stop`."""
    if not isinstance(target, str) or not target:
        raise InputError(f"{key} has no {TARGET}. Set {key}.{TARGET} to a dotted name, such as my_package.MyClass.")
    log = logging.getLogger("hydra.utils")  # it would print the failure a first time, without the fix
    was_disabled, log.disabled = log.disabled, True
    try:
        found: Callable[..., Any] = get_object(target)
    except Exception as error:  # importing runs the user's module, which may fail in any way
        raise InputError(
            f"{key}.{TARGET}={target} cannot be imported: {_cause(error)}\n"
            "Check the spelling, and that its package is installed or its folder is on PYTHONPATH."
        ) from error
    finally:
        log.disabled = was_disabled
    if not callable(found):
        raise InputError(f"{key}.{TARGET}={target} is not a class or a function. Name one.")
    return found


def build(key: str, slot: Mapping[str, Any]) -> Any:
    """Calls the target with the keys beside it, which may be slots themselves."""
    find_target(key, slot.get(TARGET))
    try:
        return instantiate(literal(dict(slot)), _convert_="all")
    except InstantiationException as error:
        raise InputError(f"{key} ({slot[TARGET]}) cannot be built: {_cause(error)}\nCheck its arguments.") from error


def build_function(key: str, slot: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Returns a function of one value: the target with the slot's other keys bound, or an instance of a class."""
    target = find_target(key, slot.get(TARGET))
    arguments = {name: value for name, value in slot.items() if name != TARGET}
    function: Callable[[Any], Any] = build(key, slot) if inspect.isclass(target) else partial(target, **arguments)
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError) as error:
        if not inspect.isbuiltin(target):  # which has no signature to read
            raise InputError(f"{key} ({slot[TARGET]}) cannot be called with one value: {error}.") from error
    return function


def _cause(error: BaseException) -> str:
    cause = error.__cause__ or error
    return f"{type(cause).__name__}: {str(cause).partition(chr(10))[0]}"
