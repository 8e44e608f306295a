"""Compiles guard.cpp, once for each version of torch, and loads it."""

import ctypes
import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("guard.cpp")
NO_COMPILER = "The simulated CUDA device needs g++, which is not installed."


def load() -> None:
    """Imports torch, with the simulated device in place of any real one."""
    if "torch" in sys.modules:
        raise RuntimeError("The simulated CUDA device has to be loaded before torch. Give it a process of its own.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Loaded by path, so that the cached library serves every environment that has this version of torch.
    for name in ("libtorch_global_deps.so", "libtorch_cpu.so"):
        ctypes.CDLL(str(_torch_folder() / "lib" / name))
    library = ctypes.CDLL(str(_compiled()))
    library.register_hooks()
    importlib.import_module("torch")
    library.register_guard()


def _torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    return Path(spec.origin).parent


def _compiled() -> Path:
    torch = _torch_folder()
    digest = hashlib.sha256(SOURCE.read_bytes() + (torch / "version.py").read_bytes()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sft_app" / "simulated_cuda"
    library = folder / f"guard-{importlib.metadata.version('torch')}-{platform.machine()}-{digest}.so"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{library}.lock"):
        if not library.exists():
            if not shutil.which("g++"):
                raise SystemExit(NO_COMPILER)
            partial = library.with_suffix(".partial")
            flags = [f"-I{torch}/include", f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", SOURCE, *flags, "-o", partial], check=True)
            partial.rename(library)
    return library
