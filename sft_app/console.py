"""Terminal output. Whatever passes through here is shown as text: never as markup or terminal escapes."""

import errno
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import IO, Any, cast

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sft_app.notices import Notice
from sft_app.redaction import masked

# Control characters other than tab and newline, bidirectional overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_WIDTH = 160
_QUICK_SECONDS = 2.0

ProgressCallback = Callable[[str, int, int], None]  # label, done, total


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


class _Output:
    """A stream that writes to the null device once its reader is gone, as when `head` ends or a terminal hangs up."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        if name == "rich_proxied_file":  # rich would write to that, straight into a progress bar
            raise AttributeError(name)
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"  # a cluster's locale may lack most characters
        self._guarded(self._stream.write, text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        self._guarded(self._stream.flush)

    def _guarded(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.ECONNRESET):
                raise
            # The descriptor itself is replaced, so that Python's flush at exit succeeds too.
            with Path(os.devnull).open("w") as null:
                os.dup2(null.fileno(), self._stream.fileno())


@contextmanager
def surviving_closed_output() -> Iterator[None]:
    """Keeps a `print` in a library or a callback from failing once stdout or stderr has lost its reader."""
    out, err = cast(IO[str], _Output(sys.stdout)), cast(IO[str], _Output(sys.stderr))
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        out.flush()
        err.flush()


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    # While a bar is drawn, rich replaces both streams with ones that print above it. Output to a file bypasses them.
    if not stream.isatty():
        stream = getattr(stream, "rich_proxied_file", stream)
    out = Console(file=cast(IO[str], _Output(stream)), markup=False, emoji=False, highlight=False)
    if not out.is_terminal:
        out.width = _PIPE_WIDTH
    return out


def say(text: str, *, style: str = "", stderr: bool = False) -> None:
    console(stderr=stderr).print(Text(printable(masked(text)), style=style), soft_wrap=True)


def warn(text: str) -> None:
    say(f"warning: {text}", style="yellow", stderr=True)


def show(notice: Notice) -> None:
    (warn if notice.is_warning else say)(notice.text)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(title=Text(printable(title), style="bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(masked(str(cell)))) for cell in row))
    console().print(table)


@contextmanager
def tokenizing_progress() -> Iterator[ProgressCallback]:
    """Shows a bar on a terminal, and otherwise a line per quarter. It shows nothing if all comes from the cache."""
    out = console(stderr=True)
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        console=out,
        auto_refresh=False,  # a refresh thread could hold a lock at the moment the workers are forked
    )
    tasks: dict[str, bars.TaskID] = {}
    quarters: dict[str, int] = {}

    def draw(label: str, done: int, total: int) -> None:
        if label not in tasks:
            tasks[label] = bar.add_task(printable(label))
            bar.start()
        bar.update(tasks[label], completed=done, total=total, refresh=True)
        if done >= total:
            # The caller may hold this context for a whole run, and show another bar next.
            bar.stop()
            bar.remove_task(tasks.pop(label))

    def write(label: str, done: int, total: int) -> None:
        quarter = 4 * done // max(total, 1)
        if quarter > quarters.get(label, -1) and done < total:
            quarters[label] = quarter
            say(f"{label}: {done / total:.0%}", stderr=True)

    try:
        yield draw if out.is_terminal else write
    finally:
        if tasks:
            bar.stop()


def slow_progress(is_shown: bool = True) -> ProgressCallback:
    """Prints a line per tenth once the work has taken a while. Unlike a second bar, lines mix with a live bar."""
    started, tenths = time.monotonic(), dict[str, int]()

    def write(label: str, done: int, total: int) -> None:
        tenth = 10 * done // max(total, 1)
        if is_shown and tenths.get(label, -1) < tenth < 10 and time.monotonic() - started > _QUICK_SECONDS:
            tenths[label] = tenth
            say(f"{label}: {done / total:.0%}", stderr=True)

    return write
