"""The cards and versions of this machine, found without starting CUDA in the calling process."""

import gc
import importlib
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from qualify.processes import ChildError, call

ROOT = Path(__file__).resolve().parents[1]
BF16, FP16, FP32 = "bf16-mixed", "16-mixed", "32-true"
_SLOW_IMPORTS = (
    "torch",
    "pandas",
    "peft",
    "pyarrow.compute",
    "sft_app.config.compose",
    "sft_app.commands.verify",
    "sft_app.lightning.trainer",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2.modeling_qwen2",
)


@dataclass(frozen=True)
class Machine:
    card: str | None
    cards: int
    free_gib: float  # on the first card
    has_bf16: bool  # a CPU emulates it
    versions: dict[str, str | None]
    start_method: str  # of child processes

    @property
    def setup(self) -> tuple[object, ...]:
        """What has to be equal for results to belong together. Rented nodes of one kind may differ in their driver."""
        return self.card, self.cards, {name: version for name, version in self.versions.items() if name != "driver"}

    @property
    def device(self) -> str:
        return "cuda" if self.cards else "cpu"

    @property
    def transport(self) -> str:
        """Between several ranks."""
        return "gloo" if not self.cards else "NCCL, on one card" if self.cards == 1 else "NCCL"

    @property
    def half_precision(self) -> str:
        return BF16 if self.has_bf16 else FP16


def preload(modules: Sequence[str]) -> None:
    """Import once what every fork needs. A library that is missing fails only the parts that use it."""
    # Some libraries ask for a GPU as they are imported. Asked of CUDA itself, that would make it unusable in forks.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for name in (*_SLOW_IMPORTS, *modules):
        with suppress(Exception):
            importlib.import_module(name)
    gc.freeze()  # or each fork's first collection would copy the whole heap


def find_machine() -> Machine:
    if sys.platform == "linux":
        try:
            return call("fork", _examine, "fork")
        except ChildError:
            print("CUDA does not start in a fork, so each process will import the libraries anew.", file=sys.stderr)
    return call("spawn", _examine, "spawn")


def _examine(start_method: str) -> Machine:
    import torch

    cards = torch.cuda.device_count()
    if cards:
        torch.ones(1, device="cuda").item()
    drivers = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    has_nccl = cards and torch.distributed.is_nccl_available()
    versions = {
        "driver": drivers and drivers.split()[0],
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
        "torch": str(torch.__version__),
        **{name: _installed(name) for name in ("transformers", "lightning", "peft", "flash-attn", "flash-attn-3")},
        "python": platform.python_version(),
        "commit": _output("git", "describe", "--always", "--dirty", "--exclude=*"),
    }
    if not cards:
        return Machine(None, 0, 0.0, True, versions, start_method)
    free_gib = round(torch.cuda.mem_get_info(0)[0] / 2**30, 1)
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return Machine(torch.cuda.get_device_name(0), cards, free_gib, has_bf16, versions, start_method)


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _output(*command: str) -> str | None:
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=20).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
