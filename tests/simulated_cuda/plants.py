"""Faults that a run on a CPU cannot show. Each function puts one into an `SftModule`."""

import torch


def _after_embeddings(module, change):
    module.model.model.get_input_embeddings().register_forward_hook(lambda _, __, hidden: change(hidden))


def cpu_tensor(module):
    _after_embeddings(module, lambda hidden: hidden + torch.zeros(hidden.shape))


def cpu_scalar_tensor(module):
    _after_embeddings(module, lambda hidden: hidden * torch.tensor(2.0))


def cpu_index(module):
    _after_embeddings(module, lambda hidden: hidden[:, torch.arange(hidden.shape[1])])


def tensor_from_a_list(module):
    _after_embeddings(module, lambda hidden: hidden * torch.tensor([2.0], device=hidden.device))


def boolean_index(module):
    _after_embeddings(module, lambda hidden: hidden + hidden[hidden > 0].sum())


def item_in_forward(module):
    _after_embeddings(module, lambda hidden: hidden + hidden.sum().item())


def item_in_backward(module):
    next(module.parameters()).register_hook(lambda grad: grad + grad.sum().item())


def item_before_update(module):
    def read(*_):
        next(module.parameters()).grad.norm().item()

    module.on_before_optimizer_step = read
