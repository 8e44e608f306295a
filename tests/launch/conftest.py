import ctypes
import fcntl
import socket
import struct
import sys
from pathlib import Path

import pytest

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1


@pytest.fixture
def loopback_only():
    """torchrun's store listens on every interface, so the test and its children get a network with just loopback."""
    if sys.platform != "linux":
        pytest.skip("needs a network namespace")
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open("rb") as outside:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip("needs the right to make a network namespace")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0
