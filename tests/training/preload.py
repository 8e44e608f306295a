"""What the fork server does once, for all ranks."""

import gc
import importlib

import torch

from sft_app.config.compose import compose_config
from sft_app.model.flops import peak_flops
from sft_app.model.weights.bnb import import_bitsandbytes
from tests.torchvision_ops import define_missing_operators

define_missing_operators()
import_bitsandbytes()
for name in (
    "pandas",
    "peft.tuners.lora.bnb",
    "sft_app.commands.train",
    "sft_app.lightning.trainer",
    "sft_app.run.job",
    "sft_app.lightning.module",
    "tests.training.faults",
    "tests.training.support",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)

compose_config(["seed=0"])
torch.set_num_threads(1)  # a fork must not inherit a thread pool
peak_flops(torch.device("cpu"), "32-true")
gc.freeze()  # or each rank's first collection would copy the server's whole heap
