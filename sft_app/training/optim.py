"""AdamW, and the tensors of the model and the optimizer that a checkpoint holds."""

import torch
from torch import nn

from sft_app.config.training import OptimizerConfig

_MOMENTS = ("exp_avg", "exp_avg_sq")


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def make_optimizer(model: nn.Module, options: OptimizerConfig) -> torch.optim.AdamW:
    groups: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    for name, parameter in trained_parameters(model).items():
        # Fused experts stack their biases, and a few models keep one norm per head, so shape alone does not tell.
        layer, _, leaf = name.rpartition(".")
        is_norm = "norm" in type(model.get_submodule(layer)).__name__.lower()
        groups[parameter.ndim >= 2 and not is_norm and not leaf.endswith("bias")].append(parameter)
    return torch.optim.AdamW(
        [{"params": group, "weight_decay": options.weight_decay * decays} for decays, group in groups.items() if group],
        lr=options.lr,
        betas=(options.beta1, options.beta2),
        eps=options.eps,
        fused=True,
    )


def model_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Only what training changes: frozen weights come from the base model again."""
    return {f"model.{name}": parameter.detach() for name, parameter in trained_parameters(model).items()}


def training_tensors(model: nn.Module, optimizer: torch.optim.AdamW, *, updates: int) -> dict[str, torch.Tensor]:
    """The live tensors, by checkpoint key: saving reads them, and loading writes into them."""
    tensors = model_tensors(model)
    for name, parameter in trained_parameters(model).items():
        state = optimizer.state[parameter]
        if not state:  # AdamW makes its state at its first step
            state["step"] = torch.tensor(float(updates), device=parameter.device)
            state.update({moment: torch.zeros_like(parameter) for moment in _MOMENTS})
        tensors |= {f"optimizer.{name}.{moment}": state[moment] for moment in _MOMENTS}
    return tensors
