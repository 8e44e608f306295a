"""A causal language model as a function from a `PackedBatch` to its summed loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sft_app.config.model import ModelConfig
from sft_app.errors import InputError
from sft_app.model import loss
from sft_app.model.attention.backends import AttentionNeeds, choose_backend
from sft_app.model.attention.interface import IMPLEMENTATION, PackedAttention
from sft_app.model.attention.segments import Segments
from sft_app.model.batch import PackedBatch
from sft_app.model.head import LogitTransform, head_inputs
from sft_app.model.lean.casts import WeightCasts
from sft_app.model.lean.layers import LeanLayers
from sft_app.model.loading import decoder_layers
from sft_app.model.precision import compute_dtype
from sft_app.model.traits import NotPackable, aux_loss_weight, expert_counts, setting

# Beside `traits.MODES`, the reference: like "single", but with eager attention and the model's own loss.
STOCK = "stock"


class BatchLoss(NamedTuple):  # not a dataclass, because FSDP has to find the tensors in it
    total: Tensor  # the sum of the token losses, plus the weighted auxiliary loss
    sample_losses: Tensor
    aux_loss: Tensor | None  # before its coefficient; summed over the targets, like the rest
    correct: Tensor | None
    token_losses: Tensor
    logits: Tensor | None  # (tokens, the columns asked for)
    kernel_calls: int


class PackedLM(nn.Module):
    """The root for DDP and FSDP. Body and loss run in one `forward`, during which a sharded head is whole."""

    def __init__(self, model: Any, options: ModelConfig, *, precision: str, device_type: str) -> None:
        super().__init__()
        self.model = model
        self.text_config = model.config.get_text_config()
        self.dtype, self.device_type = compute_dtype(precision), device_type
        sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
        needs = AttentionNeeds.of(self.text_config, options.dropout, sinks=sinks)
        self.backend, warning = choose_backend(options.attention, needs, device_type, precision)
        self.warnings = [warning] if warning else []
        self._aux_weight = aux_loss_weight(self.text_config)
        self._transform: LogitTransform | None = None
        # SDPA leaves a soft cap out without a word.
        capped = setting(self.text_config, "attn_logit_softcapping")
        self._own_attention = "eager" if capped else model.config._attn_implementation
        self._casts = WeightCasts(self.dtype)
        self.lean = options.runs_lean
        self._lean_layers = LeanLayers(model, self._casts) if self.lean else None
        self.mode = "packed"
        if options.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise InputError(
                    f"{options.name} has no gradient checkpointing. Set model.gradient_checkpointing=false."
                )
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if options.compile:
            for layer in decoder_layers(model):
                # A layer that checkpoints itself would run uncompiled, since attention breaks the graph inside.
                for part in layer.children() if options.gradient_checkpointing else [layer]:
                    part.compile(dynamic=True)
        self.train()

    @property
    def mode(self) -> str:
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        self._mode = mode
        if self._lean_layers:
            self._lean_layers.switch(on=self.lean and mode == "packed")
        self.model.set_attn_implementation({"packed": IMPLEMENTATION, STOCK: "eager"}.get(mode, self._own_attention))

    def set_lean(self, lean: bool) -> None:
        self.lean = lean
        self.mode = self.mode

    @property
    def attention(self) -> str:
        return self.backend.label if self.mode == "packed" else f"the model's own ({self._own_attention})"

    @contextmanager
    def in_mode(self, mode: str) -> Iterator[None]:
        """The backward pass belongs inside too, since gradient checkpointing runs the layers again."""
        before, self.mode = self.mode, mode
        try:
            yield
        finally:
            self.mode = before

    @contextmanager
    def same_weights(self) -> Iterator[None]:
        """Wrap the micro-batches of a step in this: half-precision copies of the weights last until the end of it."""
        with torch.autocast(self.device_type, enabled=False), self._casts.reused():
            yield

    def forward(self, batch: PackedBatch, *, accuracy: bool = False, logit_columns: Tensor | None = None) -> BatchLoss:
        """`logit_columns` asks for those logits at every position, for comparisons."""
        mixed = self.dtype != torch.float32
        with torch.autocast(self.device_type, dtype=self.dtype if mixed else None, enabled=mixed):
            if self.mode in ("single", STOCK):
                return self._through_own_head(batch, accuracy, logit_columns)
            return self._through_our_head(batch, accuracy, logit_columns)

    def _call_model(self, **inputs: Any) -> Any:
        if self._aux_weight:
            inputs["output_router_logits"] = True
        return self.model(**inputs, use_cache=False)

    def _through_our_head(self, batch: PackedBatch, accuracy: bool, columns: Tensor | None) -> BatchLoss:
        attention = PackedAttention(Segments(batch), self.backend, self.dtype)
        inputs: dict[str, Any] = {"input_ids": batch.input_ids.view(batch.host.rows, -1)}
        if self.mode == "packed":
            row = batch.input_ids[None]
            inputs = {"input_ids": row, "position_ids": batch.position_ids[None], "packed_attention": attention}
        # Given no mask, transformers looks for boundaries in the position ids, and waits for the device to do so.
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        head = self.model.get_output_embeddings()
        if head is None:
            raise NotPackable("it has no output layer to call")
        with head_inputs(head, batch.input_ids.device) as seen:
            outputs = self._call_model(**inputs)
        if self.mode == "packed" and not attention.calls:
            raise NotPackable("its layers do not use the attention interface of transformers")
        if len(seen) != 1:
            raise NotPackable("it does not call its output layer exactly once")
        transform = self._transform = self._transform or LogitTransform.fit(outputs.logits)
        hidden = seen[0].flatten(0, -2)
        at_targets = hidden.index_select(0, batch.target_positions)
        losses = loss.from_hidden(at_targets, head, transform, batch.target_ids, self._casts, accuracy)
        aux = None
        if self._aux_weight and isinstance(getattr(outputs, "aux_loss", None), Tensor):
            aux = loss.load_balancing_loss(outputs.router_logits, expert_counts(self.text_config)[1], batch)
        logits = _columns_of(lambda rows: transform(head(rows)), hidden, columns)
        return self._result(batch, losses, aux, logits, attention.calls)

    def _through_own_head(self, batch: PackedBatch, accuracy: bool, columns: Tensor | None) -> BatchLoss:
        if len(batch.sample_ids) > 1:
            raise ValueError(f"Mode {self.mode} takes one sample at a time, and got {len(batch.sample_ids)}.")
        targets = len(batch.target_ids)
        labels = {"labels": batch.labels[None]} if self.mode == STOCK and targets else {}
        outputs = self._call_model(input_ids=batch.input_ids[None], **labels)
        logits = outputs.logits[0].detach() if labels else outputs.logits[0]
        losses = loss.from_logits(logits[batch.target_positions], batch.target_ids, accuracy)
        aux = getattr(outputs, "aux_loss", None)
        aux = aux * targets if self._aux_weight and isinstance(aux, Tensor) else None
        result = self._result(batch, losses, aux, _columns_of(lambda rows: rows, logits, columns), 0)
        return result._replace(total=outputs.loss * targets) if labels else result

    def _result(
        self, batch: PackedBatch, losses: loss.TokenLosses, aux: Tensor | None, logits: Tensor | None, calls: int
    ) -> BatchLoss:
        by_sample = losses.each.new_zeros(len(batch.sample_ids)).index_add_(0, batch.target_samples, losses.each)
        total = losses.total if aux is None else losses.total + self._aux_weight * aux
        return BatchLoss(
            total, by_sample, None if aux is None else aux.detach(), losses.correct, losses.each, logits, calls
        )


def _columns_of(to_logits: Callable[[Tensor], Tensor], rows: Tensor, columns: Tensor | None) -> Tensor | None:
    if columns is None:
        return None
    # Detaching is enough. Under no_grad, autocast would cache a copy of the head that gradients cannot reach.
    return torch.cat(
        [to_logits(chunk).detach()[:, columns].float() for chunk in rows.detach().split(loss.MIN_CHUNK_ROWS)]
    )
