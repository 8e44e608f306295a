"""The ranks of a job: joining them, exchanging host values, and failing together."""

import os
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sft_app.config.training import TrainerConfig
from sft_app.distributed.local_ranks import LocalRanks, exit_with_parent, joined_key, sharing_one_machine
from sft_app.distributed.nccl_transport import nccl_log
from sft_app.distributed.placement import LOOPBACK, Placement, find_placement
from sft_app.errors import CommandError, InputError, RunError
from sft_app.internals.torch import HashStore, PrefixStore, Store, TCPStore, abort_process_groups

T = TypeVar("T")

# Tokenizing, downloading and exporting take as long as they take. A rank that dies meanwhile is still noticed.
_LONG_TIMEOUT = timedelta(days=7)
_JOIN_TIMEOUT = timedelta(minutes=30)
_LOST_PEER = re.compile(r"gloo/transport|Connection (closed|reset) by peer|NCCL (communicator|error)")


@dataclass(frozen=True)
class Ranks:
    placement: Placement
    device: torch.device
    # Gloo groups, so that exchanging host values never waits for a GPU. None with one rank.
    host_group: dist.ProcessGroup | None = None
    long_timeout_group: dist.ProcessGroup | None = None
    nccl_log: Path | None = None  # kept only by a job on several nodes

    @property
    def rank(self) -> int:
        return self.placement.rank

    @property
    def world_size(self) -> int:
        return self.placement.world_size

    def gather(self, value: T, *, long_timeout: bool = False) -> list[T]:
        """Every rank's value, on every rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self.long_timeout_group if long_timeout else self.host_group)
        return values

    def share_errors(self, work: Callable[[], T], *, long_timeout: bool = True) -> T:
        """Runs `work` on every rank. If it fails on any, all raise that error."""
        try:
            result = work()
        except CommandError as error:
            if not error.is_collective:
                self._raise_any(error, long_timeout)
            raise
        self._raise_any(None, long_timeout)
        return result

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives every rank its result or its error."""
        results: list[Any] = self.gather(self.share_errors(lambda: work() if self.rank == 0 else None))
        first: T = results[0]
        return first

    def in_turn(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, then on each node's first rank, then on the rest, which find any cache filled."""
        this_turn = 0 if self.rank == 0 else 1 if self.placement.local_rank == 0 else 2

        def named_work() -> T:
            try:
                return work()
            except CommandError as error:
                if self.rank == 0:
                    raise
                raise type(error)(f"On {socket.gethostname()} (rank {self.rank}), unlike on rank 0: {error}") from error

        results: list[Any] = [self.share_errors(named_work if turn == this_turn else lambda: None) for turn in range(3)]
        result: T = results[this_turn]
        return result

    def with_host_groups(self, timeout: timedelta | None) -> "Ranks":
        """A copy with Gloo groups for host values. The default process group has to exist."""
        if self.world_size == 1:
            return self
        return replace(self, host_group=_gloo_group(timeout), long_timeout_group=_gloo_group(_LONG_TIMEOUT))

    def with_new_group(self) -> "Ranks":
        """A copy with a separate process group, for use on another thread."""
        group = _gloo_group(_LONG_TIMEOUT) if self.world_size > 1 else None
        return replace(self, host_group=group, long_timeout_group=group)

    def _raise_any(self, error: CommandError | None, long_timeout: bool) -> None:
        for first in filter(None, self.gather(error, long_timeout=long_timeout)):
            raise first.as_collective() from (error.__cause__ if error else None)


_JOINED: ContextVar[Ranks | None] = ContextVar("joined ranks", default=None)


def joined_ranks() -> Ranks | None:
    """The ranks of the enclosing `join_ranks`, if there is one."""
    return _JOINED.get()


def visible_gpus(trainer: TrainerConfig) -> int:
    gpus = 0 if trainer.accelerator == "cpu" else torch.cuda.device_count()
    if not gpus and trainer.accelerator in ("gpu", "cuda"):
        raise InputError(
            f"trainer.accelerator={trainer.accelerator}, and torch {torch.__version__} finds no CUDA device. "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or set trainer.accelerator=auto."
        )
    return gpus


def device_of_rank(local_rank: int, gpus: int) -> torch.device:
    """Under srun, a rank may see only its own GPU."""
    return torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")


@contextmanager
def join_ranks(trainer: TrainerConfig, argv: Sequence[str]) -> Iterator[Ranks]:
    """Starts or joins the job's ranks. A process group that the caller has set up is used, and left open."""
    gpus = visible_gpus(trainer)
    placement = find_placement(trainer, os.environ, gpus=gpus)
    device = device_of_rank(placement.local_rank, gpus)
    if gpus:
        _select_gpu(device)
    with ExitStack() as stack:
        ranks, started = Ranks(placement, device), None
        try:
            if placement.world_size > 1:
                timeout = timedelta(minutes=trainer.timeout_minutes)
                if not dist.is_initialized():
                    if gpus and placement.nodes > 1:
                        ranks = replace(ranks, nccl_log=stack.enter_context(nccl_log()))
                    store, started = _meet(placement, argv, stack)
                    _open_default_group(placement, device, store, timeout, trainer.cpu_offload)
                    stack.push(lambda failure, *_: _close_groups(ranks, failure))
                ranks = ranks.with_host_groups(timeout)
            elif not dist.is_initialized():  # offloading opens a group of one rank
                stack.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
            stack.callback(_JOINED.reset, _JOINED.set(ranks))
            yield ranks
        except CommandError as error:
            if error.is_collective:
                _leave(ranks, started)
                if ranks.rank > 0:  # only rank 0 gives the message
                    raise type(error)("") from None
            raise
        except RuntimeError as error:
            if placement.world_size == 1 or not (isinstance(error, dist.DistError) or _LOST_PEER.search(str(error))):
                raise
            raise ((started and started.failure(wait=10)) or _lost_contact(placement, error)) from error
        _leave(ranks, started)


def _select_gpu(device: torch.device) -> None:
    """torch counts the cards without starting CUDA, so this is where a driver that is too old shows."""
    try:
        torch.cuda.set_device(device)
    except RuntimeError as error:
        raise RunError(
            f"torch {torch.__version__} cannot use {device} on {socket.gethostname()}: {str(error).splitlines()[0]}\n"
            "Check `nvidia-smi`, and install a build of torch for its CUDA version. CUDA_VISIBLE_DEVICES= uses the CPU."
        ) from error


def _meet(placement: Placement, argv: Sequence[str], stack: ExitStack) -> tuple[Store, LocalRanks | None]:
    torchrun_hosts_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if placement.rank > 0 or (placement.launcher == "torchrun" and torchrun_hosts_store):
        if placement.launcher == "self":
            exit_with_parent()
        store = TCPStore(placement.address, placement.port, timeout=_JOIN_TIMEOUT)
        store.set(joined_key(placement.rank), "")
        return store, None
    # TCPStore would listen on every interface, so on one machine it is handed a socket that listens on loopback.
    try:
        listener = socket.create_server((LOOPBACK, placement.port)) if placement.address == LOOPBACK else None
    except OSError as error:
        raise RunError(f"The ranks cannot meet on port {placement.port} ({error}). Set MASTER_PORT.") from error
    store = TCPStore(
        placement.address,
        listener.getsockname()[1] if listener else placement.port,
        is_master=True,
        timeout=_JOIN_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )
    if placement.launcher != "self":
        return store, None
    stack.enter_context(sharing_one_machine(placement.world_size))
    started = LocalRanks(argv, replace(placement, port=store.port))
    stack.callback(started.close)
    started.wait_until_joined(store)
    return store, started


def backend_for(device: torch.device, *, offloads: bool) -> str:
    """The norm of offloaded gradients is reduced on the host."""
    return "gloo" if device.type != "cuda" else "cpu:gloo,cuda:nccl" if offloads else "nccl"


def open_group_of_one(world_size: int, device: torch.device) -> None:
    """FSDP needs a group even to offload on one device. No port is opened."""
    if world_size == 1 and not dist.is_initialized():
        dist.init_process_group(backend_for(device, offloads=True), store=HashStore(), rank=0, world_size=1)


def _open_default_group(
    placement: Placement, device: torch.device, store: Store, timeout: timedelta, offloads: bool
) -> None:
    on_gpu = device.type == "cuda"
    # torchrun's store outlives a restart of the ranks, and still holds their old addresses.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    dist.init_process_group(
        backend_for(device, offloads=offloads),
        store=PrefixStore(f"sft_app/{attempt}", store),
        rank=placement.rank,
        world_size=placement.world_size,
        timeout=timeout,
        device_id=device if on_gpu else None,
    )


def _gloo_group(timeout: timedelta | None) -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timeout)
    return group


def _leave(ranks: Ranks, started: LocalRanks | None) -> None:
    """No rank exits before rank 0 has written its results: a launcher ends the job when the first one fails."""
    if started:
        started.release()
    with suppress(RuntimeError):  # a rank that is gone by now changes nothing
        ranks.gather(None, long_timeout=True)


def _close_groups(ranks: Ranks, failure: type[BaseException] | None) -> None:
    if failure is None or ranks.device.type == "cpu":
        dist.destroy_process_group()
    else:  # destroying an NCCL group would wait for a rank that may be gone
        abort_process_groups()


def _lost_contact(placement: Placement, error: RuntimeError) -> RunError:
    return RunError(
        f"Rank {placement.rank} lost contact with another rank, whose output has the cause. "
        f"The same command resumes from the last checkpoint. ({str(error).splitlines()[0]})"
    )
