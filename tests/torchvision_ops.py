"""Lets PyPI's torchvision import beside a CPU build of torch, under which it cannot load its own operators."""

from importlib.util import find_spec


def define_missing_operators():
    if not find_spec("torchvision"):
        return
    import torch

    if not torch.version.cuda:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
