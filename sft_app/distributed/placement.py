"""This process's rank and the job's size: as torchrun or srun says, or else as the config asks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from sft_app.config.training import TrainerConfig
from sft_app.errors import InputError

LOOPBACK = "127.0.0.1"
PARENT_VARIABLE = "SFT_APP_PARENT_PID"


@dataclass(frozen=True)
class Placement:
    # "self": no launcher, so rank 0 starts the other ranks. "lightning": the user's Trainer started them.
    launcher: Literal["self", "torchrun", "srun", "lightning"]
    rank: int = 0
    local_rank: int = 0
    ranks_per_node: int = 1
    nodes: int = 1
    address: str = LOOPBACK
    port: int = 0

    @property
    def world_size(self) -> int:
        return self.ranks_per_node * self.nodes


def find_placement(trainer: TrainerConfig, environment: Mapping[str, str], *, gpus: int) -> Placement:
    try:
        placement = _from_launcher(environment)
    except (KeyError, ValueError) as error:
        raise InputError(
            f"The launcher's environment is incomplete or malformed ({error}). "
            "Start the job with torchrun or srun, or unset RANK and WORLD_SIZE."
        ) from error
    if placement is None:
        if (trainer.num_nodes or 1) > 1:
            raise InputError(
                f"trainer.num_nodes={trainer.num_nodes} needs a launcher on each node. "
                "Start the job with torchrun or srun (see launch/), or set trainer.num_nodes=1."
            )
        placement = Placement("self", ranks_per_node=trainer.devices or max(gpus, 1))
    if problems := _contradictions(trainer, placement, gpus):
        raise InputError("\n".join(problems))
    return placement


def _from_launcher(environment: Mapping[str, str]) -> Placement | None:
    launcher: Literal["self", "torchrun", "srun"]
    # torchrun comes first: under srun, it is the one that starts the ranks.
    if "RANK" in environment and "WORLD_SIZE" in environment:
        launcher = "self" if PARENT_VARIABLE in environment else "torchrun"
        world_size, rank = int(environment["WORLD_SIZE"]), int(environment["RANK"])
        local_rank = int(environment["LOCAL_RANK"])
        per_node = int(environment.get("LOCAL_WORLD_SIZE", world_size))
        nodes = int(environment.get("GROUP_WORLD_SIZE", world_size // per_node))
        address, port = environment.get("MASTER_ADDR", LOOPBACK), int(environment["MASTER_PORT"])
    # A batch script, a step of one task and an interactive shell all see SLURM's variables without being a rank.
    elif int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in environment:
        launcher = "srun"
        world_size, rank = int(environment["SLURM_STEP_NUM_TASKS"]), int(environment["SLURM_PROCID"])
        local_rank, nodes = int(environment["SLURM_LOCALID"]), int(environment["SLURM_STEP_NUM_NODES"])
        per_node = world_size // nodes
        first_node = LOOPBACK if nodes == 1 else _first_node(environment["SLURM_STEP_NODELIST"])
        address = environment.get("MASTER_ADDR", first_node)
        port = int(environment.get("MASTER_PORT", 15000 + int(environment["SLURM_JOB_ID"]) % 10000))
    else:
        return None
    if per_node * nodes != world_size or local_rank >= per_node:
        raise InputError(
            f"{launcher} spread {world_size} ranks unevenly over {nodes} nodes. Start the same number on every node."
        )
    return Placement(launcher, rank, local_rank, per_node, nodes, address, port)


def _first_node(nodes: str) -> str:
    """The first host in a SLURM node list, such as `gpu[03-05,09],login`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).replace(" ", ",").partition(",")[0]


def _contradictions(trainer: TrainerConfig, placement: Placement, gpus: int) -> list[str]:
    problems = [
        f"trainer.{key}={asked}, but {placement.launcher} started {started} {what}. "
        f"Set trainer.{key}={started}, or change the launcher's count."
        for key, asked, started, what in (
            ("devices", trainer.devices, placement.ranks_per_node, "rank(s) per node"),
            ("num_nodes", trainer.num_nodes, placement.nodes, "node(s)"),
        )
        if asked not in (None, started)
    ]
    has_one_gpu_per_task = placement.launcher == "srun" and gpus == 1
    if 0 < gpus < placement.ranks_per_node and not has_one_gpu_per_task:
        problems.append(
            f"{placement.ranks_per_node} ranks per node need as many GPUs, and {gpus} can be seen. "
            f"Set trainer.devices={gpus}, and the launcher's count if there is one."
        )
    if placement.world_size % (trainer.shard_size or 1):
        problems.append(
            f"trainer.shard_size={trainer.shard_size} does not divide the {placement.world_size} ranks. "
            "Use a divisor, or trainer.shard_size=null."
        )
    return problems
