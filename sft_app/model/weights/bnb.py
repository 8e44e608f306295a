"""Imports bitsandbytes, which on some CPUs would fetch a kernel from the Hub and run it as it loads."""

import importlib
import logging
import sys
from importlib.util import find_spec

_FETCHER = "kernels"


def import_bitsandbytes() -> bool:
    """Returns whether it is installed. Call this before peft adds an adapter, which imports it for any model."""
    if not find_spec("bitsandbytes"):
        return False
    log = logging.getLogger("bitsandbytes.backends.cpu.ops")  # it would advise installing what is hidden here
    fetcher, was_disabled = sys.modules.get(_FETCHER), log.disabled
    sys.modules[_FETCHER], log.disabled = None, True  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        log.disabled = was_disabled
        del sys.modules[_FETCHER]
        if fetcher:
            sys.modules[_FETCHER] = fetcher
    return True
