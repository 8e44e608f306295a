"""Builds the optimizer that the config names, after trying it on one small parameter."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from sft_app.checkpoint.tensor_files import optimizer_tensors
from sft_app.config.slots import find_target
from sft_app.config.training import OptimizerConfig
from sft_app.errors import InputError
from sft_app.internals.torch import turn_off_autograd_cache

# Whole blocks of a quantized state, and enough of them that a shard is quantized too.
_TRIAL_ROWS, _TRIAL_COLUMNS = 64, 256


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def check_optimizer(options: OptimizerConfig) -> None:
    """Refuses what can be known with no model and no device."""
    _check_closure(_name(options), _optimizer_class(options))
    _build(options, {True: [nn.Parameter(torch.zeros(2, 2))]})


def check_user_optimizer(optimizer: Optimizer, model: nn.Module) -> None:
    """For one that the user's code has built. If the model is sharded, every rank has to call this."""
    kind: Any = type(optimizer)
    name, weights = f"The {kind.__name__} of configure_optimizers", set(trained_parameters(model).values())
    _check_closure(name, kind)
    held = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
    if set(held) != weights:
        raise InputError(f"{name} has to hold all trained weights of self.model, and no others. See model.freeze.")
    _keep_compiled_steps_apart(held[0])
    accepted = inspect.signature(kind).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    arguments = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    # A wrapper, or a class with arguments that it does not keep, cannot be built again for a trial.
    if isinstance(held[0], DTensor) and not takes_any and _can_build(kind, arguments):
        _check_steps(name, lambda weight: kind([weight], **copy.deepcopy(arguments)), held[0])


def _can_build(kind: Any, arguments: dict[str, Any]) -> bool:
    try:
        inspect.signature(kind).bind([], **arguments)
    except TypeError:
        return False
    return True


def _check_closure(name: str, kind: type[Optimizer]) -> None:
    parameters = inspect.signature(kind.step).parameters
    closure = parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise InputError(
            f"{name} needs a closure, to compute the loss several times in a step, and a step runs once. "
            "Name another optimizer, such as torch.optim.AdamW."
        )
    if not parameters.keys() & {"closure", "kwargs"}:
        raise InputError(f"Lightning passes a closure to an optimizer. Give {name} step(self, closure=None).")


def make_optimizer(model: nn.Module, options: OptimizerConfig) -> Optimizer:
    """If the model is sharded, every rank has to call this."""
    groups: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    for name, parameter in trained_parameters(model).items():
        # Fused experts stack their biases, and a few models keep one norm per head, so shape alone does not tell.
        layer, _, leaf = name.rpartition(".")
        is_norm = "norm" in type(model.get_submodule(layer)).__name__.lower()
        groups[parameter.ndim >= 2 and not is_norm and not leaf.endswith("bias")].append(parameter)
    optimizer = _build(options, groups)
    if type(optimizer) is not torch.optim.AdamW:
        _keep_compiled_steps_apart(first := optimizer.param_groups[0]["params"][0])
        _check_steps(_name(options), partial(_build_for, options), first)
    return optimizer


def _keep_compiled_steps_apart(weight: Tensor) -> None:
    """An optimizer that compiles its step, as torchao's do, could load the graph of a rank with another shard size."""
    if isinstance(weight, DTensor):
        turn_off_autograd_cache()


def set_lr(group: dict[str, Any], lr: float) -> None:
    if isinstance(group["lr"], Tensor):  # a compiled step, such as torchao's, would be compiled again for a float
        group["lr"].fill_(lr)
    else:
        group["lr"] = lr


def local_bytes(parameters: Iterable[Tensor]) -> int:
    return sum(_local(parameter).nbytes for parameter in parameters)


def state_bytes(options: OptimizerConfig, parameters: Iterable[Tensor]) -> int:
    """About how much state the optimizer will hold on this rank, going by a small matrix's and a small vector's."""
    per_number: dict[bool, float] = {}
    total = 0.0
    for parameter in map(_local, parameters):
        if (is_matrix := parameter.ndim > 1) not in per_number:
            shape = (_TRIAL_COLUMNS,) * (1 + is_matrix)
            with refusing(_name(options), "cannot take a step", "Check its arguments, or name another optimizer."):
                tensors = _trial(partial(_build_for, options), parameter.new_ones(shape))
            weight = tensors.pop("weight")
            per_number[is_matrix] = sum(_bytes(state) for state in tensors.values() if state.ndim) / weight.numel()
        total += per_number[is_matrix] * parameter.numel()
    return round(total)


def _name(options: OptimizerConfig) -> str:
    return f"optimizer._target_={options._target_}"


def _optimizer_class(options: OptimizerConfig) -> type[Optimizer]:
    if options._target_.startswith("torchao.") and not find_spec("torchao"):
        raise InputError(f"{options._target_} needs torchao. Install it with: pip install 'sft-app[8bit]'")
    found = find_target("optimizer", options._target_)
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise InputError(f"{_name(options)} is not a subclass of torch.optim.Optimizer. Name one, as torch.optim.SGD.")
    return found


def _build(options: OptimizerConfig, by_decay: dict[bool, list[nn.Parameter]]) -> Optimizer:
    kind: Any = _optimizer_class(options)
    arguments: dict[str, Any] = {"lr": options.lr}
    if kind.__name__ in ("AdamW", "AdamW8bit"):
        arguments |= {"betas": (options.beta1, options.beta2), "eps": options.eps}
    if kind is torch.optim.AdamW and not options.arguments.get("foreach"):
        arguments["fused"] = True
    arguments |= {name: tuple(value) if isinstance(value, list) else value for name, value in options.arguments.items()}
    groups = [
        {"params": weights, "weight_decay": options.weight_decay * decays}
        for decays, weights in by_decay.items()
        if weights
    ]
    known = ", ".join(list(inspect.signature(kind).parameters)[1:])
    with refusing(_name(options), "cannot be built", f"Check the keys under optimizer. It takes: {known}."):
        optimizer: Optimizer = kind(groups, **arguments)
    if options.weight_decay and "weight_decay" not in optimizer.defaults:
        raise InputError(f"{_name(options)} has no weight decay. Set optimizer.weight_decay=0.")
    return optimizer


def _build_for(options: OptimizerConfig, weight: nn.Parameter) -> Optimizer:
    return _build(options, {True: [weight]})


@contextmanager
def refusing(name: str, problem: str, fix: str) -> Iterator[None]:
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # it may be the user's code, which may fail in any way
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} {problem}: {type(error).__name__}: {cause}\n{fix}") from error


def _check_steps(name: str, build: Callable[[nn.Parameter], Optimizer], like: Tensor) -> None:
    """An optimizer that takes a shard for the whole would train on, with a result that depends on the rank count."""
    ranks = like.device_mesh.size() if isinstance(like, DTensor) else 1
    start = torch.randn(_TRIAL_ROWS * ranks, _TRIAL_COLUMNS, generator=torch.Generator().manual_seed(0))
    start = (start * torch.linspace(0.01, 0.1, len(start))[:, None]).to(like.device)
    with refusing(name, "cannot take a step and save it", "Check its arguments, or name another optimizer."):
        wanted = _trial(build, start.clone())
    if not isinstance(like, DTensor):
        return
    with refusing(name, "does not work on sharded weights", "Use trainer=ddp, or name another optimizer."):
        found = _trial(build, distribute_tensor(start.clone(), like.device_mesh, like.placements))
        for key, tensor in found.items():
            if isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements):
                raise ValueError(f"each rank holds a partial sum of {key}, which a checkpoint cannot store")
            if tensor.shape != wanted[key].shape and tensor.is_floating_point():
                raise ValueError(f"{key} is one rank's own, and a checkpoint cannot store it")
        weight = found["weight"]
        assert isinstance(weight, DTensor)
        error, update = (weight.full_tensor() - wanted["weight"]).norm(), (wanted["weight"] - start).norm()
        if not error <= 0.01 * update:
            raise ValueError(f"its update differs from the unsharded one by {float(error / update):.0%}")


def _trial(build: Callable[[nn.Parameter], Optimizer], start: Tensor) -> dict[str, Tensor]:
    """The weight and the optimizer's state after two steps from `start`."""
    module = nn.ParameterDict({"weight": nn.Parameter(start)})
    weight = module["weight"]
    optimizer = build(weight)
    set_lr(optimizer.param_groups[0], 0.01)  # so that the update stands clear of the weight's rounding
    with torch.compiler.set_stance("force_eager"):
        for power in (1, 2):
            weight.grad = weight.detach() ** power
            optimizer.step()
    return {"weight": weight.detach()} | optimizer_tensors(module, optimizer)


def _local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def _bytes(tensor: Any) -> int:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantized tensor gives the size of what it stands for
        return sum(_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return int(tensor.nbytes)
