"""Several devices with no launcher: the calling process is rank 0, and starts and watches the other ranks."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch

from sft_app.distributed.placement import LOOPBACK, PARENT_VARIABLE, Placement
from sft_app.errors import RunError, Stopped
from sft_app.internals.torch import Store
from sft_app.signals import STOPPED_BEFORE_TRAINING

_POLL_SECONDS = 0.2
# Gloo reports a dead peer at once. NCCL waits for it, so rank 0 is ended by force after this long.
_GRACE_SECONDS = 40.0


class LocalRanks:
    def __init__(self, argv: Sequence[str], placement: Placement) -> None:
        shared = {
            PARENT_VARIABLE: str(os.getpid()),
            "WORLD_SIZE": str(placement.world_size),
            "LOCAL_WORLD_SIZE": str(placement.world_size),
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(placement.port),
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        self._processes = {
            rank: subprocess.Popen(
                [sys.executable, "-m", "sft_app", *argv],
                env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.DEVNULL,
            )
            for rank in range(1, placement.world_size)
        }
        self._released = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def wait_until_joined(self, store: Store) -> None:
        """Polls, because a blocking rendezvous would notice neither a signal nor a rank that died while starting."""
        while not store.check([joined_key(rank) for rank in self._processes]):
            if failure := self.failure():
                raise failure
            time.sleep(_POLL_SECONDS)

    def failure(self, *, wait: float = 0.0) -> RunError | Stopped | None:
        deadline = time.monotonic() + wait
        while True:
            codes = {rank: code for rank, process in self._processes.items() if (code := process.poll())}
            if Stopped.exit_code in codes.values():
                return Stopped(STOPPED_BEFORE_TRAINING)
            if codes:
                rank = min(codes, key=codes.__getitem__)
                how = f"was killed by signal {-codes[rank]}" if codes[rank] < 0 else f"exited with code {codes[rank]}"
                hint = " (Signal 9 often means that the machine ran out of memory.)" if codes[rank] == -9 else ""
                return RunError(f"Rank {rank} {how}.{hint} The same command resumes from the last checkpoint.")
            if time.monotonic() >= deadline:
                return None
            time.sleep(_POLL_SECONDS)

    def release(self) -> None:
        """From here on, the other ranks are expected to exit."""
        self._released.set()

    def close(self) -> None:
        wait = _GRACE_SECONDS if self._released.is_set() else 0
        self.release()
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(wait)
            process.kill()
            process.wait()

    def _watch(self) -> None:
        while not self._released.wait(_POLL_SECONDS):
            if (failure := self.failure()) and not self._released.wait(_GRACE_SECONDS):
                print(f"error: {failure}", file=sys.stderr, flush=True)
                os._exit(failure.exit_code)


def joined_key(rank: int) -> str:
    return f"joined/{rank}"


def exit_with_parent() -> None:
    """Makes a rank that rank 0 started exit when rank 0 does."""
    parent = int(os.environ[PARENT_VARIABLE])

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def sharing_one_machine(ranks: int) -> Iterator[None]:
    """Keeps the ranks' traffic on loopback, and divides the cores among them, unless the user chose otherwise."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, threads // ranks))
    try:
        with default_environment({"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}):
            yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def default_environment(defaults: Mapping[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
