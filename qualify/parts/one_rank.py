"""DDP and FSDP2 over a process group of one rank, which is as much of them as a single card can show."""

from collections.abc import Sequence
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

import sft_app
from qualify.commands import Run
from qualify.context import Context, require
from qualify.machine import BF16, FP32
from qualify.small_runs import PRECISION_NAMES, backend_labels, compare_curves, curves, make_inputs, require_fast_path
from sft_app.distributed.parallelism import PARALLELISMS

_WRAPPERS = {"ddp": DistributedDataParallel, "fsdp": FSDPModule}


def run(context: Context) -> None:
    inputs, machine = make_inputs(context), context.machine
    precision = BF16 if machine.has_bf16 else FP32  # FSDP has no fp16
    words = [*inputs.overrides, f"trainer.precision={precision}"]
    label = next(iter(backend_labels(context, precision).values()))
    reference = curves(Run(context, "plain", words).command("train"))
    transport = "NCCL" if machine.cards else "gloo"
    for strategy in _WRAPPERS:
        with context.check(f"{strategy}, {PRECISION_NAMES[precision]}, one rank over {transport}") as check:
            wrapped = Run(context, strategy, [*words, f"trainer={strategy}"])
            wrapped.command("train", main=partial(_main_in_a_group, strategy, transport.lower()))
            require_fast_path(wrapped, label)
            compare_curves(check, wrapped, reference, precision)
    with context.check(f"cpu_offload, {PRECISION_NAMES[precision]}, background saves") as check:
        saves = ["checkpoint.every_steps=2", "checkpoint.background=true"]
        offloaded = Run(context, "offload", [*words, "trainer.cpu_offload=true", *saves]).command("train")
        require_fast_path(offloaded, label)
        compare_curves(check, offloaded, reference, precision)


def _main_in_a_group(strategy: str, transport: str, argv: Sequence[str]) -> int:
    device = torch.device("cuda", 0) if transport == "nccl" else None
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group(transport, store=store, rank=0, world_size=1, device_id=device)
    kinds: set[type] = set()
    register_module_forward_pre_hook(lambda module, _: kinds.add(type(module)))
    # Left to itself, the command treats one rank as a single device.
    with mock.patch("sft_app.lightning.trainer.choose_parallelism", return_value=PARALLELISMS[strategy]):
        code = sft_app.main(argv)
    require(code or any(issubclass(kind, _WRAPPERS[strategy]) for kind in kinds), f"error: {strategy} was not used")
    dist.destroy_process_group()
    return code
