"""Optimizers with every kind of state, and short runs of them, on one rank or (as a script) sharded over two."""

import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from sft_app.checkpoint.tensor_files import load_training_state, save_tensors, training_tensors
from sft_app.config.training import OptimizerConfig
from sft_app.errors import InputError
from sft_app.run.optim import make_optimizer, set_lr, state_bytes


class Counting(torch.optim.Optimizer):
    """Keeps Python numbers, a list of tensors, and a running value in its groups."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "scale": 1.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["scale"] *= 0.9
            for weight in group["params"]:
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                state["past"] = [weight.grad.clone(), state.get("past", [torch.zeros_like(weight)])[0]]
                weight.sub_(state["past"][0] + state["past"][1], alpha=group["lr"] * group["scale"] / state["count"])


class ShardNorm(torch.optim.SGD):
    """Takes the norm of its own shard for the whole gradient's."""

    def step(self):
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            weight.grad /= (weight.grad.to_local() if isinstance(weight.grad, DTensor) else weight.grad).norm().item()
        super().step()


def options(target, **arguments):
    return OptimizerConfig(target if "." in target else f"torch.optim.{target}", lr=0.01, arguments=arguments)


CHOICES = {
    "adamw": options("AdamW"),
    "amsgrad": options("AdamW", amsgrad=True),
    "sgd": options("SGD"),
    "momentum": options("SGD", momentum=0.9, dampening=0.5),
    "adagrad": options("Adagrad", lr_decay=0.1),
    "adafactor": options("Adafactor"),
    "nadam": options("NAdam"),
    "counting": options("tests.training.optimizers.Counting"),
}
EIGHT_BIT = options("torchao.optim.AdamW8bit")


def small_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(256, 64), nn.Tanh(), nn.Linear(64, 5))


def train(choice, steps, *, load=None, save=None):
    """The weights after `steps`, a range. Every rank sees the same inputs."""
    model, group = small_model(seed=int(load is not None)), distributed.group.WORLD
    if group:
        fully_shard(model)
    optimizer = make_optimizer(model, choice)
    if load:
        load_training_state(model, optimizer, load, group, updates=steps.start)
    for step in steps:
        model(torch.randn(8, 256, generator=torch.Generator().manual_seed(step))).square().mean().backward()
        for group_settings in optimizer.param_groups:
            set_lr(group_settings, 0.01 / (1 + step))
        optimizer.step()
        optimizer.zero_grad()
    if save:
        save_tensors(training_tensors(model, optimizer), save, group)
    return torch.cat([(own.full_tensor() if group else own).detach().flatten() for own in model.parameters()])


def sharded_runs(folder, choice):
    try:
        train(choice, range(2), save=folder / "two")
    except InputError as error:
        return {"refusal": str(error)}
    return {
        "unbroken": train(choice, range(4)),
        "resumed": train(choice, range(2, 4), load=folder / "two"),
        "from one": train(choice, range(2, 4), load=folder / "one"),
        "bytes": state_bytes(choice, fully_shard(small_model()).parameters()),
    }


if __name__ == "__main__":
    root, rank, names = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    distributed.init_process_group("gloo", init_method=f"file://{root / 'store'}", rank=rank, world_size=2)
    known = CHOICES | {"8bit": EIGHT_BIT, "shard_norm": options("tests.training.optimizers.ShardNorm")}
    torch.save({name: sharded_runs(root / name, known[name]) for name in names}, root / f"rank{rank}.pt")
    distributed.destroy_process_group()
