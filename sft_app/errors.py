"""Failures that end a command with a short message and an exit code, not a traceback."""

from typing import Self


class CommandError(Exception):
    exit_code = 1
    is_collective = False

    def as_collective(self) -> Self:
        """Marks an error that every rank raises at the same point, so that they can shut down together."""
        self.is_collective = True
        return self


class RunError(CommandError):
    """A check or the training failed."""


class NetworkError(RunError):
    """The Hub stayed out of reach. Unlike bad input, this is worth another try."""


class InputError(CommandError):
    """Bad input or config. The message gives the cause and the fix."""

    exit_code = 2


class Stopped(CommandError):
    """A signal stopped the run, and it was saved first."""

    exit_code = 75
