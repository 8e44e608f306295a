"""Child processes. They are forks where that works, since importing the libraries takes longer than most checks."""

import multiprocessing
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

T = TypeVar("T")


class ChildError(Exception):
    """A child process raised an exception or died. Its traceback has been printed."""


def start(method: str, function: Callable[..., object], *args: Any) -> BaseProcess:
    context: Any = multiprocessing.get_context(method)
    process: BaseProcess = context.Process(target=function, args=args)
    process.start()
    return process


def call(method: str, function: Callable[..., T], *args: Any) -> T:
    """The result of `function(*args)`, computed in a child process."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = start(method, _answer, writer, function, *args)
    writer.close()
    try:
        error, result = reader.recv()
    except EOFError:
        process.join()
        raise ChildError(f"the process {ending(process.exitcode)}") from None
    process.join()
    if error:
        raise ChildError(error)
    return cast(T, result)


def _answer(writer: Connection, function: Callable[..., object], *args: Any) -> None:
    try:
        writer.send((None, function(*args)))
    except Exception as error:
        traceback.print_exc(file=sys.stderr)
        writer.send((describe(error), None))


def describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, ChildError) else f"{type(error).__name__}: {first_line}"


def ending(exit_code: int | None) -> str:
    return f"was killed by signal {-exit_code}" if exit_code and exit_code < 0 else f"exited with code {exit_code}"
