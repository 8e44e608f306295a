"""Which network NCCL uses between nodes. It says so only in its log, and falls back to TCP without a word."""

import os
import re
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sft_app.distributed.local_ranks import default_environment

TCP = "TCP sockets"
_CONFIG_FILES = ("~/.nccl.conf", "/etc/nccl.conf")


@contextmanager
def nccl_log() -> Iterator[Path | None]:
    """Has NCCL, which must start inside, log to a file. The user's settings win, and may leave no log to read."""
    if _user_set_logging():
        pattern = os.environ.get("NCCL_DEBUG_FILE", "")
        name = pattern.replace("%h", socket.gethostname().partition(".")[0]).replace("%p", str(os.getpid()))
        yield Path(name) if name else None
        return
    with tempfile.TemporaryDirectory(prefix="sft_app-nccl-", ignore_cleanup_errors=True) as folder:
        log = Path(folder) / "nccl.log"
        with default_environment({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", "NCCL_DEBUG_FILE": str(log)}):
            try:
                yield log
            except Exception:
                sys.stderr.writelines(line for line in _read(log).splitlines(keepends=True) if "NCCL WARN" in line)
                raise


def read_transport(log: Path | None) -> str | None:
    text = _read(log) if log else ""
    if not (network := re.search(r"NCCL INFO Using network (.+)", text)):
        return None
    name = network[1].strip()
    if name == "Socket":
        return TCP
    if "Libfabric" in name and (provider := re.search(r"NET/OFI Selected provider is ([\w;-]+)", text, re.IGNORECASE)):
        kind = re.split("[;-]", provider[1])[0]
        return {"efa": "EFA", "tcp": TCP, "sockets": TCP}.get(kind, f"Libfabric ({kind})")
    # Each port is listed as [0]mlx5_0:1/IB or [0]mlx5_0:1/RoCE.
    ports = " ".join(re.findall(r"NET/IB : Using (.+)", text))
    links = [shown for link, shown in (("/IB", "InfiniBand"), ("/RoCE", "RoCE")) if link in ports]
    return " and ".join(links) if name.startswith("IB") and links else name


def describe_transports(transports: Sequence[str | None]) -> tuple[str, bool]:
    """One line about what each rank found, and whether it is a warning."""
    found = list(dict.fromkeys(filter(None, transports)))
    if TCP in found:
        ranks = "" if len(found) == 1 else f" (on rank {transports.index(TCP)}, at least)"
        return (
            f"NCCL uses {TCP} between nodes{ranks}, which is many times slower than RDMA. If the nodes have "
            "InfiniBand, RoCE or EFA, give the job /dev/infiniband, libibverbs and, for EFA, the aws-ofi-nccl plug-in."
        ), True
    if found:
        return f"NCCL uses {' and '.join(found)} between nodes.", False
    return (
        "NCCL's transport between nodes is not known: its log has no 'Using network' line to read. "
        "Unset NCCL_DEBUG, NCCL_DEBUG_SUBSYS and NCCL_DEBUG_FILE to have it named here."
    ), False


def _user_set_logging() -> bool:
    files = (os.environ.get("NCCL_CONF_FILE", ""), *_CONFIG_FILES)
    lines = [line for name in files if name for line in _read(Path(os.path.expanduser(name))).splitlines()]  # noqa: PTH111 (Path.expanduser raises for a user with no home)
    names = {*os.environ, *(line.partition("=")[0].strip() for line in lines)}
    return bool(names & {"NCCL_DEBUG", "NCCL_DEBUG_SUBSYS", "NCCL_DEBUG_FILE"})


def _read(path: Path) -> str:
    """NCCL_DEBUG_FILE may name a pipe or a terminal, which a read would wait on."""
    try:
        return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    except OSError:
        return ""
