"""Handles SIGTERM, SIGUSR1, SIGHUP and Ctrl-C. It imports nothing heavy, so it is active during slow imports too."""

import shlex
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from sft_app.errors import RunError, Stopped

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGHUP", "SIGINT") if hasattr(signal, name)]
# A launcher may pass on the Ctrl-C that the terminal has already delivered.
_ECHO_SECONDS = 2.0
STOPPED_BEFORE_TRAINING = "Stopped before training began, with nothing new to save."


class _StopNow(BaseException):
    """This is not an Exception, so that no library's `except Exception` swallows it."""


class StopSignal:
    """A signal ends the command at once until `defer` is called. After that, it only sets `received`."""

    def __init__(self) -> None:
        self.received = False
        self._deferred = False
        self._first_interrupt: float | None = None
        self._acknowledge: Callable[[], None] | None = None

    def defer(self, acknowledge: Callable[[], None] | None = None) -> None:
        self._deferred, self._acknowledge = True, acknowledge

    def handle(self, number: int, frame: FrameType | None) -> None:
        is_first, self.received = not self.received, True
        if is_first and not self._deferred:
            raise _StopNow
        if is_first and self._acknowledge:
            # On a thread, since the signal may have interrupted a write to the same stream.
            threading.Thread(target=self._acknowledge).start()
        if number != signal.SIGINT:
            return
        if self._first_interrupt is None:
            self._first_interrupt = time.monotonic()
        elif time.monotonic() - self._first_interrupt > _ECHO_SECONDS:
            raise RunError("Interrupted twice, so the current step was not saved. Earlier checkpoints are valid.")


@contextmanager
def stop_signals() -> Iterator[StopSignal]:
    """Installs the signal handlers. A nested use yields the outer one's `StopSignal`."""
    if isinstance(installed := getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopSignal):
        yield installed
        return
    stop = StopSignal()
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    # nohup leaves SIGHUP ignored, which means that the run is to go on.
    numbers = [number for number in numbers if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, stop.handle) for number in numbers}
    try:
        yield stop
    except _StopNow:
        raise Stopped(STOPPED_BEFORE_TRAINING) from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def resume_command(argv: Sequence[str], run_dir: str) -> str:
    words = [word for word in argv if not word.startswith("run_dir=")]
    return shlex.join(["sft-app", *words, f"run_dir={run_dir}"])
