"""The settings of the C allocator and of oneDNN's caches, for training on a CPU."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_NEVER = -1
# A micro-batch's attention needs about six kernels for each 128 tokens. The caches' own limit is the upper one.
_TOKENS_PER_KERNEL, _FEWEST_KERNELS, _MOST_KERNELS = 16, 128, 1024


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and faulting them in again can cost half of a step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)


def limit_kernel_caches(tokens_per_micro_batch: int) -> None:
    """Each micro-batch has new shapes, and the kernels cached for earlier ones split the heap, which grows by a third.

    oneDNN and torch read these limits once, at the process's first half-precision product.
    """
    count = min(max(_FEWEST_KERNELS, tokens_per_micro_batch // _TOKENS_PER_KERNEL), _MOST_KERNELS)
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(count))
