"""What a run says about the hardware that it uses, and about hardware that it leaves unused."""

import os
from pathlib import Path

import torch

from sft_app.distributed.nccl_transport import describe_transports, read_transport
from sft_app.distributed.ranks import Ranks

_DEVICE_FOLDER = Path("/dev")


def hardware_notices(ranks: Ranks) -> tuple[list[str], list[str]]:
    """Notes and warnings. Every rank has to call this."""
    if ranks.device.type == "cpu":
        return [], list(filter(None, [unused_gpu()]))
    if ranks.placement.nodes == 1:
        return [], []
    line, is_warning = describe_transports(ranks.gather(read_transport(ranks.nccl_log)))
    return ([], [line]) if is_warning else ([line], [])


def unused_gpu() -> str | None:
    """Why a run on the CPU does not use this machine's GPU, if it has one."""
    if torch.backends.mps.is_available():
        return "This run uses the CPU, and not this Mac's GPU: sft-app does not support MPS."
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden_on_purpose or not any(_DEVICE_FOLDER.glob("nvidia[0-9]*")):
        return None
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    else:
        cause = f"torch (CUDA {torch.version.cuda}) finds no device. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
    return f"This run uses the CPU, and not this machine's NVIDIA GPU: {cause}"
