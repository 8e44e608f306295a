"""A causal language model as a function from a `PackedBatch` to its summed loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed, nn

from sft_app.config.model import ModelConfig
from sft_app.errors import InputError
from sft_app.model.attention.backends import AttentionNeeds, Backend, usable_backends
from sft_app.model.attention.context import TokenShare
from sft_app.model.attention.current import Pack, run_in
from sft_app.model.attention.eager import EAGER, fp32_score_patches
from sft_app.model.attention.interface import IMPLEMENTATION
from sft_app.model.attention.segments import Segments
from sft_app.model.batch import PackedBatch
from sft_app.model.forward_path import ForwardPath, Loss, Patch
from sft_app.model.head import LogitTransform, head_inputs
from sft_app.model.layer_runner import LayerRunner
from sft_app.model.losses import TokenLoss, chunking
from sft_app.model.losses.experts import load_balancing_loss
from sft_app.model.mixers.switch import Mixers
from sft_app.model.parts import decoder_layers
from sft_app.model.patches.casts import WeightCasts
from sft_app.model.patches.experts import GroupedExperts, expert_load
from sft_app.model.patches.layers import LeanLayers
from sft_app.model.precision import compute_dtype
from sft_app.model.traits import NotPackable, aux_loss_weight, expert_counts, setting
from sft_app.notices import warning


class BatchLoss(NamedTuple):  # not a dataclass, because FSDP has to find the tensors in it
    """Sums over the targets. Only `total` has a gradient."""

    total: Tensor  # (): what is minimised, which is the token loss plus the weighted auxiliary loss
    sample_losses: Tensor  # (samples,): cross-entropy under any token loss, so that runs can be compared
    aux_loss: Tensor | None  # (): before its coefficient
    correct: Tensor | None  # (): how many targets are the likeliest token
    token_losses: Tensor  # (targets,): cross-entropy too
    logits: Tensor | None  # (tokens, the columns asked for)
    kernel_calls: int  # of attention
    objective: Tensor | None  # (): the token loss alone, where it is weighted or is not cross-entropy
    expert_load: Tensor | None = None  # (layers, experts): tokens


class PackedLM(nn.Module):
    """The root for DDP and FSDP. Body and loss run in one `forward`, during which a sharded head is whole.

    `model` is a causal language model of transformers, and `precision` a resolved value of `trainer.precision`.
    `token_loss` maps the targets' log-probabilities to their losses, element-wise. The default is cross-entropy.

    With a `context_group`, its ranks pass the same batch and get the same sums. The mean of their gradients is the
    batch's, so DDP and FSDP need not know of it.
    """

    def __init__(
        self, model: Any, options: ModelConfig, *, precision: str, device_type: str, token_loss: TokenLoss | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.token_loss = partial(token_loss) if token_loss else None  # a bare nn.Module would become a submodule
        self.text_config = model.config.get_text_config()
        self.dtype, self.device_type = compute_dtype(precision), device_type
        sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
        self.attention_needs = needs = AttentionNeeds.of(self.text_config, options.dropout, sinks=sinks)
        self._backends, why_slow = usable_backends(options.attention, needs, device_type, precision)
        self.notices = [warning("slow_attention", why_slow)] if why_slow else []
        self._aux_weight = aux_loss_weight(self.text_config)
        self._transform: LogitTransform | None = None
        # SDPA leaves a soft cap out without a word.
        capped = setting(self.text_config, "attn_logit_softcapping")
        self.own_attention: str = EAGER if capped else model.config._attn_implementation
        self._casts = WeightCasts(self.dtype)
        self._lean_layers = LeanLayers(model, self._casts) if options.lean_layers else None
        self._experts = GroupedExperts(model, self._casts)
        self.mixers = Mixers(model, self.own_attention, device_type)
        self.notices += self.mixers.notices
        self._fp32_scores = [] if self.dtype == torch.float32 else list(fp32_score_patches(model))
        self.chunk_logits: int | None = None  # in a chunk of the fused loss, where the default is too few
        self.context_group: distributed.ProcessGroup | None = None
        self._runner = LayerRunner(decoder_layers(model))
        self._recomputed_layers = self.recomputable_layers if options.gradient_checkpointing is True else 0
        if options.gradient_checkpointing is True and not self.recomputable_layers:
            raise InputError(f"{options.name} has no gradient checkpointing. Set model.gradient_checkpointing=false.")
        self.path = self.paths("packed")[0]
        self.train()

    def paths(self, mode: str) -> list[ForwardPath]:
        """The ways to train in `mode`, the fastest first. The first has all of the model's patches, the last none."""
        if mode != "packed":
            loss: Loss = "fused" if mode == "rows" else "full"
            return [ForwardPath(self.own_attention, loss, own) for own in dict.fromkeys([self._experts.patches, ()])]
        every = (
            *self.mixers.patches,
            *self._experts.patches,
            *(self._lean_layers.patches if self._lean_layers else ()),
        )
        for_sharing = tuple(patch for patch in every if patch is Patch.MIXER_STATES)
        choices = dict.fromkeys([every, for_sharing, ()])
        return [ForwardPath(backend, patches=patches) for backend in self._backends for patches in choices]

    @property
    def path(self) -> ForwardPath:
        return self._path

    @path.setter
    def path(self, path: ForwardPath) -> None:
        self._path = path
        if self._lean_layers:
            self._lean_layers.switch(path.patches)
        for module, forward in self._fp32_scores:
            if path.attention == EAGER:
                module.forward = forward
            else:
                vars(module).pop("forward", None)
        self._experts.switch(path.patches)
        self.mixers.switch(path)
        if self.attends:
            self.model.set_attn_implementation(path.attention if isinstance(path.attention, str) else IMPLEMENTATION)
        self._runner.switch(compiled=path.compiled, recomputed=self._recomputed_layers)

    @property
    def attends(self) -> bool:
        """A pure Mamba does not."""
        return not self.mixers.found or bool(setting(self.text_config, "num_attention_heads"))

    @property
    def recomputable_layers(self) -> int:
        return len(self._runner) if self.model.supports_gradient_checkpointing else 0

    @property
    def recomputed_layers(self) -> int:
        return self._recomputed_layers

    @recomputed_layers.setter
    def recomputed_layers(self, count: int) -> None:
        self._recomputed_layers = count
        self._runner.switch(compiled=self.path.compiled, recomputed=count)

    @property
    def mode(self) -> str:
        return self.path.mode

    @property
    def attention(self) -> str:
        used = self.path.attention
        return used.label if isinstance(used, Backend) else f"the model's own ({used})"

    @contextmanager
    def using(self, path: ForwardPath) -> Iterator[None]:
        """The backward pass belongs inside too, since gradient checkpointing runs the layers again."""
        before, self.path = self.path, path
        try:
            yield
        finally:
            self.path = before

    @contextmanager
    def same_weights(self) -> Iterator[None]:
        """Wrap the micro-batches of a step in this: half-precision copies of the weights last until the end of it."""
        with torch.autocast(self.device_type, enabled=False), self._casts.reused():
            yield

    def forward(self, batch: PackedBatch, *, accuracy: bool = False, logit_columns: Tensor | None = None) -> BatchLoss:
        """`logit_columns` asks for those logits at every position, for comparisons."""
        mixed = self.dtype != torch.float32
        with torch.autocast(self.device_type, dtype=self.dtype if mixed else None, enabled=mixed):
            if self.path.loss in ("full", "model"):
                return self._through_own_head(batch, accuracy, logit_columns)
            return self._through_our_head(batch, accuracy, logit_columns)

    def token_share(self, tokens: int) -> TokenShare | None:
        """This rank's part of a batch. Only a packed one is split."""
        return TokenShare(self.context_group, tokens) if self.context_group and self.mode == "packed" else None

    def _call_model(self, **inputs: Any) -> Any:
        if self._aux_weight:
            inputs["output_router_logits"] = True
        return self.model(**inputs, use_cache=False)

    def _through_our_head(self, batch: PackedBatch, accuracy: bool, columns: Tensor | None) -> BatchLoss:
        backend, pack, share = self.path.attention, None, self.token_share(len(batch.input_ids))
        positions, target_ids, weights = batch.target_positions, batch.target_ids, batch.target_weights
        inputs: dict[str, Any] = {"input_ids": batch.input_ids.view(batch.host.rows, -1)}
        if isinstance(backend, Backend):
            pack = Pack(Segments(batch), backend, self.dtype, self.mixers.stateful, share)
            inputs = {"input_ids": batch.input_ids, "position_ids": batch.position_ids}
            inputs = {name: (share.own(values) if share else values)[None] for name, values in inputs.items()}
        if pack and share:
            own_targets = pack.segments.on_device(
                np.flatnonzero(batch.host.target_positions // share.length == share.group.rank())
            )
            positions, target_ids = positions[own_targets] - share.start, target_ids[own_targets]
            weights = None if weights is None else weights[own_targets]
        # Given no mask, transformers looks for boundaries in the position ids, and waits for the device to do so.
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        head = self.model.get_output_embeddings()
        if head is None:
            raise NotPackable("it has no output layer to call")
        with head_inputs(head, batch.input_ids.device) as seen:
            outputs = run_in(pack, self._call_model, **inputs)
        if pack and not (pack.attention_calls or pack.mixer_calls):
            raise NotPackable("its layers do not use the attention interface of transformers")
        if len(seen) != 1:
            raise NotPackable("it does not call its output layer exactly once")
        transform = self._transform = self._transform or LogitTransform.from_probe(outputs.logits)
        hidden = seen[0].flatten(0, -2)
        at_targets = hidden.index_select(0, positions)
        if self.path.loss == "fused" and type(head) is nn.Linear:
            arguments = at_targets, head, transform, target_ids, self._casts, self.token_loss, accuracy, weights
            losses = chunking.fused(*arguments, chunk_logits=self.chunk_logits, compiled=self.path.compiled)
        else:
            losses = chunking.chunked(at_targets, head, transform, target_ids, self.token_loss, accuracy, weights)
        aux = self._own_aux_loss(outputs, batch)
        if aux is not None and self.mode != "single":
            aux = load_balancing_loss(outputs.router_logits, expert_counts(self.text_config)[1], batch, share)
        logits = _columns_of(lambda rows: transform(head(rows)), hidden, columns)
        if share:
            losses = _over_all_shares(losses, share, own_targets, len(batch.target_ids))
            logits = None if logits is None else share.joined(logits)
        result = self._result(batch, losses, aux, logits, pack.attention_calls if pack else 0)
        if share:
            result = result._replace(total=result.total + (share.ranks - 1) * (result.total - result.total.detach()))
        return result._replace(expert_load=expert_load(pack, batch.host)) if pack else result

    def _through_own_head(self, batch: PackedBatch, accuracy: bool, columns: Tensor | None) -> BatchLoss:
        if len(batch.sample_ids) > 1:
            raise ValueError(f"Mode {self.mode} takes one sample at a time, and got {len(batch.sample_ids)}.")
        targets = len(batch.target_ids)
        labels = {"labels": batch.labels[None]} if self.path.loss == "model" and targets else {}
        outputs = self._call_model(input_ids=batch.input_ids[None], **labels)
        weights = batch.target_weights
        is_plain = not self.token_loss and weights is None
        logits = outputs.logits[0].detach() if labels and is_plain else outputs.logits[0]
        losses = chunking.from_logits(
            logits[batch.target_positions], batch.target_ids, self.token_loss, accuracy, weights
        )
        aux = self._own_aux_loss(outputs, batch)
        result = self._result(batch, losses, aux, _columns_of(lambda rows: rows, logits, columns), 0)
        if not labels:
            return result
        if is_plain:
            return result._replace(total=outputs.loss * targets)
        # Whatever else the model's own loss holds still has to show in the comparison.
        known = losses.each.sum() + (0 if aux is None else self._aux_weight * aux)
        return result._replace(total=result.total + (outputs.loss * targets - known).detach())

    def _own_aux_loss(self, outputs: Any, batch: PackedBatch) -> Tensor | None:
        """Right only for a batch of one sample."""
        aux = getattr(outputs, "aux_loss", None)
        return aux * len(batch.target_ids) if self._aux_weight and isinstance(aux, Tensor) else None

    def _result(
        self, batch: PackedBatch, losses: chunking.TokenLosses, aux: Tensor | None, logits: Tensor | None, calls: int
    ) -> BatchLoss:
        by_sample = losses.each.new_zeros(len(batch.sample_ids)).index_add_(0, batch.target_samples, losses.each)
        total = losses.total if aux is None else losses.total + self._aux_weight * aux
        is_plain = not self.token_loss and batch.host.sample_weights is None
        aux, objective = None if aux is None else aux.detach(), None if is_plain else losses.total.detach()
        return BatchLoss(total, by_sample, aux, losses.correct, losses.each, logits, calls, objective)


def _over_all_shares(own: chunking.TokenLosses, share: TokenShare, places: Tensor, count: int) -> chunking.TokenLosses:
    """`places` are those of this rank's targets among the batch's `count`. The gradient stays this rank's."""
    correct = own.total.new_zeros(1) if own.correct is None else own.correct[None].float()
    sums = share.summed(
        torch.cat([own.total[None], correct, own.each.new_zeros(count).index_copy_(0, places, own.each)])
    )
    total = sums[0] + (own.total - own.total.detach())
    return chunking.TokenLosses(total, sums[2:], None if own.correct is None else sums[1])


def _columns_of(to_logits: Callable[[Tensor], Tensor], rows: Tensor, columns: Tensor | None) -> Tensor | None:
    if columns is None:
        return None
    # Detaching is enough. Under no_grad, autocast would cache a copy of the head that gradients cannot reach.
    return torch.cat(
        [to_logits(chunk).detach()[:, columns].float() for chunk in rows.detach().split(chunking.MIN_CHUNK_ROWS)]
    )
