"""Sharding fused experts. FSDP divides a weight's first dimension, and there may be fewer experts than ranks."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from sft_app.model.weights.experts import compute_with, expert_blocks


def divide_experts(model: nn.Module, ranks: int) -> set[Tensor]:
    """Returns the weights to shard along each expert's rows, padded so that the rows divide evenly among the ranks."""
    found: set[Tensor] = set()
    for block, experts in expert_blocks(model):
        rows = {}
        for name, weight in list(experts.named_parameters(recurse=False)):
            if weight.ndim != 3 or len(weight) % ranks == 0 or isinstance(weight, DTensor):  # the last are spread
                continue
            if padding := -weight.shape[1] % ranks:
                rows[name] = weight.shape[1]
                padded = nn.functional.pad(weight.detach(), (0, 0, 0, padding))
                setattr(experts, name, nn.Parameter(padded, weight.requires_grad))
            found.add(getattr(experts, name))
        if rows:
            vars(experts)["real_rows"] = rows
            compute_with(block, _real_rows, recompute=False)
    return found


def _real_rows(experts: Any) -> dict[str, Tensor]:
    return {name: getattr(experts, name)[:, :rows] for name, rows in experts.real_rows.items()}


def without_padding(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Views of a checkpoint's entries, in the shapes that they have on any number of ranks."""
    rows = {
        f"{owner}.{name}": count
        for owner, module in model.named_modules()
        for name, count in vars(module).get("real_rows", {}).items()
    }

    def real(key: str, tensor: Tensor) -> Tensor:
        name = key.partition(".")[2]
        count = rows.get(name) or rows.get(name.rpartition(".")[0])
        if not (count and isinstance(tensor, DTensor) and tensor.ndim == 3):
            return tensor
        local, mesh, (experts, _, width) = tensor.to_local(), tensor.device_mesh, tensor.shape
        unpadded = local[:, : max(0, count - mesh.get_local_rank(mesh.ndim - 1) * local.shape[1])]
        layout: dict[str, Any] = {"shape": (experts, count, width), "stride": (count * width, width, 1)}
        return DTensor.from_local(unpadded, mesh, tensor.placements, run_check=False, **layout)

    return {key: real(key, tensor) for key, tensor in tensors.items()}
