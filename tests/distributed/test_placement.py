import pytest

from sft_app.config.training import TrainerConfig
from sft_app.distributed.placement import Placement, find_placement
from sft_app.errors import InputError

TORCHRUN = {
    "RANK": "5",
    "LOCAL_RANK": "1",
    "WORLD_SIZE": "8",
    "LOCAL_WORLD_SIZE": "4",
    "GROUP_WORLD_SIZE": "2",
    "MASTER_ADDR": "first",
    "MASTER_PORT": "29500",
}
SRUN = {
    "SLURM_JOB_ID": "120034",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}


@pytest.mark.parametrize(
    ("environment", "gpus", "expected"),
    [
        ({}, 0, Placement("self")),
        ({}, 8, Placement("self", ranks_per_node=8)),
        (TORCHRUN, 4, Placement("torchrun", 5, 1, 4, 2, "first", 29500)),
        (SRUN | TORCHRUN, 4, Placement("torchrun", 5, 1, 4, 2, "first", 29500)),
        (SRUN, 1, Placement("srun", 5, 1, 4, 2, "gpu07", 15034)),
        ({"SLURM_JOB_ID": "3", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, 2, Placement("self", ranks_per_node=2)),
        (SRUN | {"SLURM_PTY_PORT": "4000"}, 0, Placement("self")),
    ],
    ids=["cpu", "gpus", "torchrun", "torchrun in srun", "srun", "batch script", "interactive shell"],
)
def test_the_launcher_decides(environment, gpus, expected):
    assert find_placement(TrainerConfig(), environment, gpus=gpus) == expected


@pytest.mark.parametrize(
    ("trainer", "environment", "gpus", "message"),
    [
        (TrainerConfig(devices=8), TORCHRUN, 8, "trainer.devices=8, but torchrun started 4"),
        (TrainerConfig(num_nodes=1), SRUN, 4, "trainer.num_nodes=1, but srun started 2"),
        (TrainerConfig(num_nodes=2), {}, 8, "needs a launcher"),
        (TrainerConfig(devices=4), {}, 2, "Set trainer.devices=2"),
        (TrainerConfig(), TORCHRUN, 1, "need as many GPUs"),
        (TrainerConfig(), SRUN | {"SLURM_STEP_NUM_TASKS": "7"}, 4, "unevenly"),
        (TrainerConfig(strategy="hsdp", shard_size=3), TORCHRUN, 4, "does not divide"),
        (TrainerConfig(), {"RANK": "0", "WORLD_SIZE": "2"}, 0, "LOCAL_RANK"),
    ],
)
def test_contradictions_are_named(trainer, environment, gpus, message):
    with pytest.raises(InputError, match=message):
        find_placement(trainer, environment, gpus=gpus)
