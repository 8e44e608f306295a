"""What a run says about the hardware that it uses, and about hardware that it leaves unused."""

import os
from pathlib import Path

import torch

from sft_app.distributed.nccl_transport import describe_transports, read_transport
from sft_app.distributed.ranks import Ranks
from sft_app.notices import Notice, warning

_DEVICE_FOLDER = Path("/dev")


def hardware_notices(ranks: Ranks, *, cpu_is_chosen: bool = False) -> list[Notice]:
    """Notices about an unused GPU and about NCCL's transport. Every rank has to call this."""
    if ranks.device.type == "cpu":
        reason = None if cpu_is_chosen else unused_gpu()
        return [warning("unused_gpu", reason)] if reason else []
    if ranks.placement.nodes == 1:
        return []
    return [Notice("nccl_transport", *describe_transports(ranks.gather(read_transport(ranks.nccl_log))))]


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
