"""Calls to a tracking server, made in order on a thread of their own, so that none can delay or end the run."""

import queue
import threading
from collections.abc import Callable

from sft_app.console import warn


class BackgroundCalls:
    def __init__(self, service: str) -> None:
        self._service = service
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._first_done = threading.Event()
        self._connected = False

    def start(self, connect: Callable[[], object]) -> None:
        """If `connect` fails, the calls that follow are dropped."""
        self._thread = threading.Thread(target=self._work, args=(connect,), name=self._service, daemon=True)
        self._thread.start()

    def put(self, call: Callable[[], object]) -> None:
        self._calls.put(call)

    def is_connected(self) -> bool:
        """Waits for `connect` to end."""
        self._first_done.wait()
        return self._connected

    def finish(self, timeout: float) -> bool:
        """Whether all calls were made in time."""
        self._calls.put(None)
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _work(self, connect: Callable[[], object]) -> None:
        self._connected = self._try(connect, quietly=False)
        self._first_done.set()
        has_failed = False
        while call := self._calls.get():
            if self._connected and not self._try(call, quietly=has_failed):
                has_failed = True

    def _try(self, call: Callable[[], object], *, quietly: bool) -> bool:
        try:
            call()
        except Exception as error:
            if not quietly:
                warn(f"{self._service} failed ({error}). metrics.jsonl is not affected.")
            return False
        return True
