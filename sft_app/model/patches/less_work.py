"""The fast paths that compute a shared token once, or leave out what no target depends on."""

from typing import Any

import torch
from torch import Tensor, nn

from sft_app.model.attention.current import Pack, current_pack
from sft_app.model.parts import decoder_layers
from sft_app.model.patches.base import Patch
from sft_app.model.traits import NotPackable, expert_counts


class _Flag(Patch):
    """It changes no module. The forward pass asks whether its path has the patch."""

    def apply(self) -> None: ...

    def revert(self) -> None: ...


class HoldPrefixes(_Flag):
    name = "prefixes held across micro-batches"
    fallback = "Each micro-batch computes its prefixes again."

    def applies(self) -> bool:
        return not self.target.has_images


class PrefixesInPlace(_Flag):
    name = "prefixes read in place"
    fallback = "Each branch gets a copy of its prefix's keys."

    def applies(self) -> bool:
        return self.target.device_type == "cuda"


class SkipTails(_Flag):
    name = "samples cut at their last target"
    fallback = "Every token is computed."

    def applies(self) -> bool:
        return not _has_routers(self.target.model)


class LastLayerAtTargets(Patch):
    """The last layer's keys and values serve every position. The rest of it matters only where there is a target."""

    name = "last layer's shortcuts"
    fallback = "The last layer runs on every token."
    is_replaced_by_compiling = True  # it would need a graph of its own

    def applies(self) -> bool:
        layers = [] if _has_routers(self.target.model) else decoder_layers(self.target.model)
        self._modules = _per_token_parts(layers[-1]) if layers else []
        return bool(self._modules)

    def apply(self) -> None:
        self._hooks = [module.register_forward_pre_hook(_select) for module in self._modules]
        self._hooks += [module.register_forward_hook(_spread) for module in self._modules]

    def revert(self) -> None:
        for hook in self._hooks:
            hook.remove()


def require_last(pack: Pack) -> None:
    """After a forward pass. Some models loop over their layers, and then read every position of the last one."""
    modules = [module for module, _ in pack.shortcuts]
    if modules and (len(set(modules)) < len(modules) or pack.shortcuts[-1][1] < pack.attention_calls):
        raise NotPackable("its last layer does not run only at the end")


def _has_routers(model: Any) -> bool:
    """The balance loss and the experts' load count every token."""
    return bool(expert_counts(model.config.get_text_config())[0])


def _per_token_parts(layer: nn.Module) -> list[nn.Module]:
    """By their usual names. An MLP with a convolution mixes tokens."""
    parts = dict(layer.named_modules())
    mlp = parts.get("mlp") or parts.get("feed_forward")
    if mlp is None or any(isinstance(inner, nn.Conv1d) for inner in mlp.modules()):
        return []
    return [mlp, *(parts[name] for name in ("self_attn.q_proj", "self_attn.o_proj") if name in parts)]


def _select(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Tensor] | None:
    pack = current_pack()
    if pack and pack.read_rows is not None and _is_whole_row(inputs, pack.tokens):
        pack.shortcuts.append((module, pack.attention_calls))
        return (inputs[0].index_select(1, pack.read_rows),)
    return None


def _spread(_module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Tensor | None:
    pack = current_pack()
    if pack and pack.read_rows is not None and _is_whole_row(inputs, len(pack.read_rows)):
        return torch.index_copy(output.new_zeros(1, pack.tokens, *output.shape[2:]), 1, pack.read_rows, output)
    return None


def _is_whole_row(inputs: tuple[Any, ...], tokens: int) -> bool:
    return len(inputs) == 1 and inputs[0].ndim == 3 and inputs[0].shape[:2] == (1, tokens)
