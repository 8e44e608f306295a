"""Calls to the Hub. They are retried after a network error, and not after an error such as a wrong name."""

import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from sft_app.errors import CommandError, NetworkError

T = TypeVar("T")

# huggingface_hub retries its downloads and listings, but not the calls that resolve a revision.
RETRY_SECONDS: tuple[float, ...] = (2, 10, 30)
_RATE_LIMIT_WINDOW_SECONDS = 300
# Matched by name, since the client's errors come from httpx or httpx2, depending on its version.
_CONNECTION_ERRORS = {"ConnectionError", "TimeoutError", "TransportError", "FileMetadataError"}
_XET_FAULT = "CAS service error"  # the Xet downloader raises a bare RuntimeError


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def turn_off_telemetry() -> None:
    """With telemetry on, the client may call the Hub once in each process, even when it only reads its cache."""
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True


def is_commit(revision: str | None) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision or "") is not None


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400]


def with_retries(call: Callable[[], T], subject: str) -> T:
    """Raises NetworkError if the Hub stays out of reach. Any other error passes through at once."""
    waits = iter(RETRY_SECONDS)
    while True:
        try:
            return call()
        except CommandError:
            raise
        except Exception as error:  # the Hub client, fsspec and `datasets` share no narrower base
            if is_offline() or (fault := _network_fault(error)) is None:
                raise
            if (wait := next(waits, None)) is None:
                raise NetworkError(
                    f"The Hub could not be reached for {subject}: {one_line(fault)}\n"
                    "Run the same command again. After `sft-app prepare prepare.weights=true`, "
                    "HF_HUB_OFFLINE=1 needs no network."
                ) from error
            time.sleep(max(wait, _asked_wait(fault)))


def _network_fault(error: BaseException) -> BaseException | None:
    """The libraries wrap a failed call in errors such as FileNotFoundError, so the whole chain is searched."""
    cause: BaseException | None = error
    seen = set()
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        if (status := getattr(getattr(cause, "response", None), "status_code", None)) is not None:
            return cause if status in (408, 429) or status >= 500 else None
        if _CONNECTION_ERRORS & {kind.__name__ for kind in type(cause).__mro__} or _XET_FAULT in str(cause):
            return cause
        cause = cause.__cause__ or cause.__context__
    return None


def _asked_wait(fault: BaseException) -> float:
    """A 429 says when the rate limit ends, in `RateLimit: "api";r=0;t=55` or in `Retry-After: 55`."""
    headers: Any = getattr(getattr(fault, "response", None), "headers", {})
    asked = re.search(r"\br=0; *t=(\d+)", headers.get("RateLimit", ""))
    asked = asked or re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    return min(int(asked[1]), _RATE_LIMIT_WINDOW_SECONDS) if asked else 0
