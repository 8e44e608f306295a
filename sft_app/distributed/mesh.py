"""How a job's ranks are divided, and the device meshes of its weights and of its experts."""

from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from sft_app.config.training import TrainerConfig
from sft_app.distributed.placement import Placement
from sft_app.errors import InputError
from sft_app.internals.torch import flatten_mesh

EXPERT = "expert"


@dataclass(frozen=True)
class ParallelDims:
    """The mesh's sizes. Context parallelism gets neighbouring ranks, since it exchanges the most."""

    world_size: int
    shard: int  # the ranks that hold one copy of the weights; all of them, if weights are not sharded
    context: int  # the ranks that split one micro-batch; weights are sharded over them too

    @classmethod
    def of(cls, trainer: TrainerConfig, strategy: str, placement: Placement) -> "ParallelDims":
        shard = (trainer.shard_size or placement.ranks_per_node) if strategy == "hsdp" else placement.world_size
        if shard % trainer.context_parallel:
            whole = "a group of trainer.shard_size" if shard < placement.world_size else "this job"
            raise InputError(
                f"trainer.context_parallel={trainer.context_parallel} does not divide the {shard} rank(s) of {whole}. "
                "Use a divisor, or change trainer.devices."
            )
        return cls(placement.world_size, shard, trainer.context_parallel)

    def build_mesh(self, device_type: str, timeout_minutes: float) -> tuple[DeviceMesh, ProcessGroup | None]:
        """The mesh of the weights, and this rank's context-parallel group. All ranks have to call this."""
        sizes = {
            "replicate": self.world_size // self.shard,
            "data": self.shard // self.context,
            "context": self.context,
        }
        sizes = {name: size for name, size in sizes.items() if size > 1} or {"data": 1}
        mesh = weights = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        if {"data", "context"} <= sizes.keys():
            weights = flatten_mesh(mesh["data", "context"], "shard")
            weights = mesh["replicate", "shard"] if "replicate" in sizes else weights
        elif self.shard == 1 < self.world_size:  # FSDP shards over a mesh's last dimension
            weights = init_device_mesh(device_type, (self.world_size, 1), mesh_dim_names=("replicate", "shard"))
        if max(mesh.ndim, weights.ndim) > 1:
            _set_timeout(timeout_minutes, mesh, weights)
        return weights, mesh.get_group("context") if "context" in sizes else None

    def build_expert_mesh(self, ways: int, device_type: str, timeout_minutes: float) -> DeviceMesh:
        """Neighbouring ranks hold different experts, since they exchange the most. All ranks have to call this."""
        sizes = {"replicate": self.world_size // self.shard} if self.shard < self.world_size else {}
        sizes |= {"holders": self.shard // ways, EXPERT: ways}
        mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        _set_timeout(timeout_minutes, mesh)
        return mesh


def _set_timeout(minutes: float, *meshes: DeviceMesh) -> None:
    """A mesh's groups do not inherit the default group's."""
    for group in (group for mesh in meshes for group in mesh.get_all_groups()):
        group.set_timeout(timedelta(minutes=minutes))
