"""Lists the forward paths that a model offers, and puts the model on one of them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from sft_app.config.model import ModelConfig
from sft_app.errors import InputError
from sft_app.internals.transformers import attention_implementation
from sft_app.model.attention.backends import AttentionNeeds, usable_backends
from sft_app.model.attention.eager import EAGER, fp32_score_patches
from sft_app.model.attention.interface import IMPLEMENTATION
from sft_app.model.forward_path import ForwardPath, Loss
from sft_app.model.layer_runner import LayerRunner
from sft_app.model.mixers.switch import Mixers
from sft_app.model.parts import decoder_layers
from sft_app.model.patches.base import Patch, PatchTarget
from sft_app.model.patches.casts import WeightCasts
from sft_app.model.patches.registry import PATCHES
from sft_app.model.precision import compute_dtype
from sft_app.model.traits import setting
from sft_app.model.vision import tower_layers
from sft_app.notices import warning


class PathSwitch:
    """Applies and reverts what a `ForwardPath` names. `model` is a causal language model of transformers."""

    def __init__(
        self, model: Any, options: ModelConfig, *, precision: str, device_type: str, has_images: bool = False
    ) -> None:
        self._model, config, dtype = model, model.config.get_text_config(), compute_dtype(precision)
        sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
        self.attention_needs = AttentionNeeds.of(config, options.dropout, sinks=sinks)
        self._backends, why_slow = usable_backends(options.attention, self.attention_needs, device_type, precision)
        # SDPA silently ignores a soft cap.
        is_capped = setting(config, "attn_logit_softcapping")
        self.stock_attention = EAGER if is_capped else attention_implementation(model.config)
        self.casts, self.mixers = WeightCasts(dtype), Mixers(model, self.stock_attention, device_type)
        self.notices = ([warning("slow_attention", why_slow)] if why_slow else []) + self.mixers.notices
        self.has_attention = not self.mixers.found or bool(setting(config, "num_attention_heads"))  # Mamba has none
        target = PatchTarget(model, options, self.casts, self.mixers, device_type, has_images)
        self._patches = {kind: patch for kind in PATCHES if (patch := kind(target)).applies()}
        self._fp32_scores = [] if dtype == torch.float32 else list(fp32_score_patches(model))
        layers = decoder_layers(model)
        self._runner = LayerRunner(layers, self.mixers.replaced_functions)
        self._tower_layers = tower_layers(model, trained=True)
        self._tower_runner = LayerRunner(self._tower_layers, nullcontext)
        # A tower keeps the attention that it was loaded with.
        self._text_configs = [name for name in model.config.sub_configs if getattr(model.config, name) is config]
        self._text_configs += [""] * bool(self._text_configs)
        self.recomputable_layers = len(layers) if model.supports_gradient_checkpointing else 0
        if options.gradient_checkpointing is True and not self.recomputable_layers:
            raise InputError(f"{options.name} has no gradient checkpointing. Set model.gradient_checkpointing=false.")
        if options.offload_activations is True and not self.recomputable_layers:
            raise InputError(f"{options.name} has no gradient checkpointing. Set model.offload_activations=false.")
        self.recomputed_layers = self.recomputable_layers if options.gradient_checkpointing is True else 0
        self.path = ForwardPath(self.stock_attention)
        self.use(self.paths("packed")[0])

    def paths(self, mode: str) -> list[ForwardPath]:
        """The ways to train in `mode`, the fastest first. The first has all of the model's patches, the last none."""
        usable = (kind for kind in self._patches if not kind.is_asked_for)
        every = tuple(kind for kind in usable if mode == "packed" or not kind.needs_packs)
        choices = dict.fromkeys([every, tuple(kind for kind in every if kind.is_needed_for_sharing), ()])
        if mode == "packed":
            return [ForwardPath(backend, patches=patches) for backend in self._backends for patches in choices]
        loss: Loss = "fused" if mode == "rows" else "full"
        return [ForwardPath(self.stock_attention, loss, patches) for patches in choices]

    @property
    def asked_for(self) -> list[type[Patch]]:
        """The patches that `paths` leaves out, since they change the rounding."""
        return [kind for kind in self._patches if kind.is_asked_for]

    @contextmanager
    def rounding_imitated(self) -> Iterator[None]:
        """That of the current path's patches."""
        with ExitStack() as stack:
            for kind in self.path.patches:
                stack.enter_context(self._patches[kind].rounding_imitated())
            yield

    def use(self, path: ForwardPath) -> None:
        before, self.path = self.path, path
        for kind, patch in self._patches.items():
            if (kind in path.patches) != (kind in before.patches):
                (patch.apply if kind in path.patches else patch.revert)()
        for module, forward in self._fp32_scores:
            if path.attention == EAGER:
                module.forward = forward
            else:
                vars(module).pop("forward", None)
        self.mixers.switch(is_packed=path.mode == "packed")
        if self.has_attention:
            name = path.attention if isinstance(path.attention, str) else IMPLEMENTATION
            self._model.set_attn_implementation(dict.fromkeys(self._text_configs, name) if self._text_configs else name)
        self.recompute(self.recomputed_layers)

    def recompute(self, layers: int) -> None:
        self.recomputed_layers = layers
        self._runner.switch(compiled=self.path.compiled, recomputed=layers, offloads=self.path.offloads)
        self._tower_runner.switch(compiled=False, recomputed=len(self._tower_layers) if layers else 0)
