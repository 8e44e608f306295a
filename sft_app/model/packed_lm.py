"""A causal language model as a function from a `PackedBatch` to its summed loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed, nn

from sft_app.config.model import ModelConfig
from sft_app.data.images.processor import Processor
from sft_app.model.attention.backends import Backend
from sft_app.model.attention.context import ContextShard
from sft_app.model.attention.current import Pack, run_in
from sft_app.model.attention.segments import Segments
from sft_app.model.batch import INPUT_ENCODERS, PackedBatch
from sft_app.model.engine import Engine
from sft_app.model.expert_load import expert_load, record_routes
from sft_app.model.forward_path import ForwardPath
from sft_app.model.head import LogitTransform, head_inputs
from sft_app.model.held import PrefixLink
from sft_app.model.losses.chunking import MIN_CHUNK_ROWS
from sft_app.model.losses.experts import load_balancing_loss
from sft_app.model.losses.objective import Head, Objective, Targets, TokenLosses, TokenObjective
from sft_app.model.parts import has_user_hooks
from sft_app.model.patches.less_work import HoldPrefixes, LastLayerAtTargets, PrefixesInPlace, SkipTails, require_last
from sft_app.model.path_switch import PathSwitch
from sft_app.model.precision import compute_dtype
from sft_app.model.traits import NotPackable, aux_loss_weight, expert_counts
from sft_app.model.vision import ImageEncoder, ImageInputs, other_modalities
from sft_app.packing.arrays import PackArrays


class BatchLoss(NamedTuple):  # not a dataclass, because FSDP has to find the tensors in it
    """Sums over the targets. Only `total` has a gradient."""

    total: Tensor  # (): what is minimised, which is the token loss plus the weighted auxiliary loss
    sample_losses: Tensor  # (samples,): cross-entropy under any token loss, so that runs can be compared
    aux_loss: Tensor | None  # (): before its coefficient
    correct: Tensor | None  # (): how many targets are the likeliest token
    token_losses: Tensor  # (targets,): cross-entropy too
    logits: Tensor | None  # (targets or tokens, the columns asked for)
    kernel_calls: int  # how often the attention back end ran
    objective: Tensor | None  # (): the token loss alone, where it is weighted or is not cross-entropy
    expert_load: Tensor | None = None  # (layers, experts): tokens


class PackedLM(nn.Module):
    """The root for DDP and FSDP. Body and loss run in one `forward`, during which a sharded head is whole.

    `model` is a causal language model of transformers, and `precision` a resolved value of `trainer.precision`.
    The default `objective` is cross-entropy. Samples with images need the `processor`.

    With a `context_group`, its ranks pass the same batch and get the same sums. The mean of their gradients is the
    batch's, so DDP and FSDP need not know of it.
    """

    objective: Objective

    def __init__(
        self,
        model: Any,
        options: ModelConfig,
        *,
        precision: str,
        device_type: str,
        objective: Objective | None = None,
        processor: Processor | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.set_objective(objective or TokenObjective())
        self.text_config = model.config.get_text_config()
        self.dtype, self.device_type = compute_dtype(precision), device_type
        self.switch = PathSwitch(
            model, options, precision=precision, device_type=device_type, has_images=bool(processor)
        )
        self.chunk_logits: int | None = None  # in a chunk of the fused loss, where the default is too few
        self.context_group: distributed.ProcessGroup | None = None
        self.engine: Engine | None = None
        self._encoders = [encoder for kind in INPUT_ENCODERS if (encoder := kind(model)).applies()]
        self.image_encoder = ImageEncoder(model, processor) if processor else None
        self._trained_vision = [name for name, weight in other_modalities(model).items() if weight.requires_grad]
        self._aux_weight = aux_loss_weight(self.text_config)
        self._transform: LogitTransform | None = None
        record_routes(model)
        self.train()

    @property
    def path(self) -> ForwardPath:
        return self.switch.path

    @property
    def mode(self) -> str:
        return self.path.mode

    @property
    def attention(self) -> str:
        used = self.path.attention
        return used.label if isinstance(used, Backend) else f"the model's own ({used})"

    @property
    def can_hold_prefixes(self) -> bool:
        models = (self, *self.objective.other_models)
        # ZeRO-3 frees a layer's weights only if its backward pass follows its forward pass.
        is_ruled_out = self.context_group or (self.engine and self.engine.partitions_weights)
        return all(HoldPrefixes in model.path.patches for model in models) and not is_ruled_out

    @contextmanager
    def using(self, path: ForwardPath) -> Iterator[None]:
        """Runs the model on `path`. The backward pass belongs inside too, since it may recompute the layers."""
        before = self.path
        self.switch.use(path)
        try:
            yield
        finally:
            self.switch.use(before)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.engine:
            self.engine.drain_gradients()
        super().zero_grad(set_to_none)

    def set_objective(self, objective: Objective) -> None:
        vars(self)["objective"] = objective  # one that is an nn.Module must not become a submodule

    @contextmanager
    def cached_weight_casts(self) -> Iterator[None]:
        """Wraps the micro-batches of a step, which then share one half-precision copy of each weight."""
        with torch.autocast(self.device_type, enabled=False), self.switch.casts.reused():
            yield

    def encode(self, arrays: PackArrays, images: ImageInputs | None = None) -> PackedBatch:
        """The micro-batch on the host, with any further inputs. `images` replaces those that it would make."""
        per_token = {name: value for encoder in self._encoders for name, value in encoder.per_token(arrays).items()}
        per_batch = {name: value for encoder in self._encoders for name, value in encoder.per_batch(arrays).items()}
        if arrays.images:
            assert self.image_encoder
            images = images or self.image_encoder.encode(arrays, is_packed=self.mode == "packed")
            per_token, per_batch = per_token | images.per_token, per_batch | images.per_batch
        return replace(PackedBatch.from_arrays(arrays), token_inputs=per_token, batch_inputs=per_batch)

    def forward(
        self,
        batch: PackedBatch,
        *,
        link: PrefixLink | None = None,
        accuracy: bool = False,
        logit_columns: Tensor | None = None,
        every_position: bool = False,
    ) -> BatchLoss:
        """`link` comes from `run_passes`. `logit_columns` asks for those logits at each target, for comparisons.

        With `every_position` they are given for all tokens, so no work can be left out.
        """
        mixed = self.dtype != torch.float32
        if batch.host.held and not link:
            batch = replace(batch, host=replace(batch.host, held=0))
        with torch.autocast(self.device_type, dtype=self.dtype if mixed else None, enabled=mixed):
            targets = Targets(batch.target_ids, batch.target_weights, self.objective.per_target(batch))
            only_targets = not (every_position or batch.host.is_prefix or has_user_hooks(self.model))
            # Ranks that share a micro-batch have to agree on its length, and only one of them may have a hook.
            if only_targets and SkipTails in self.path.patches and self.context_group is None:
                batch = batch.without_tails()
            if self.path.loss in ("full", "model"):
                result = self._with_model_logits(batch, targets, accuracy, logit_columns)
            else:
                pack = self._pack(batch, link, only_targets=only_targets)
                result = self._with_chunked_logits(batch, pack, targets, accuracy, logit_columns)
        if result.logits is not None and not every_position:
            result = result._replace(logits=result.logits[batch.target_positions])
        if not (self._trained_vision and torch.is_grad_enabled()):
            return result
        # DDP and FSDP need the same gradients from every rank, also from one whose micro-batch has no image.
        return result._replace(total=result.total + _zero_from(*map(self.model.get_parameter, self._trained_vision)))

    def context_shard(self, tokens: int) -> ContextShard | None:
        """This rank's part of a batch. Only a packed one is split."""
        return ContextShard(self.context_group, tokens) if self.context_group and self.mode == "packed" else None

    def _call_model(self, **inputs: Any) -> Any:
        if self._aux_weight:
            inputs["output_router_logits"] = True
        with self.switch.mixers.replaced_functions():
            return self.model(**inputs, use_cache=False)

    def _pack(self, batch: PackedBatch, link: PrefixLink | None, *, only_targets: bool) -> Pack | None:
        if not isinstance(backend := self.path.attention, Backend):
            return None
        segments = Segments(batch, in_place=PrefixesInPlace in self.path.patches)
        shard, stateful = self.context_shard(len(batch.input_ids)), self.switch.mixers.stateful
        pack = Pack(segments, backend, self.dtype, stateful, shard, bool(batch.host.images), link, self.path.compiled)
        if only_targets and LastLayerAtTargets in self.path.patches:
            rows = np.unique(batch.host.target_positions) - (shard.start if shard else segments.held)
            rows = rows[(rows >= 0) & (rows < pack.tokens)]
            pack.read_rows = segments.on_device(rows) if 0 < len(rows) < pack.tokens else None
        return pack

    def _with_chunked_logits(
        self, batch: PackedBatch, pack: Pack | None, targets: Targets, accuracy: bool, columns: Tensor | None
    ) -> BatchLoss:
        shard = pack.shard if pack else None
        positions, inputs = batch.target_positions, {"input_ids": batch.input_ids, **batch.token_inputs}
        if pack:
            inputs = {"position_ids": batch.position_ids} | inputs
            inputs = {name: values[..., batch.host.held :] for name, values in inputs.items()}
        if pack and shard:
            inputs = {name: shard.local(values) for name, values in inputs.items()}
            local_targets = pack.segments.on_device(
                np.flatnonzero(batch.host.target_positions // shard.length == shard.group.rank())
            )
            positions, targets = positions[local_targets] - shard.start, targets.rows(lambda rows: rows[local_targets])
        inputs = {name: values.unflatten(-1, (1 if pack else batch.host.rows, -1)) for name, values in inputs.items()}
        # Given no mask, transformers looks for boundaries in the position ids, and waits for the device to do so.
        inputs |= {"attention_mask": torch.ones_like(inputs["input_ids"]), **batch.batch_inputs}
        head = self.model.get_output_embeddings()
        if head is None:
            raise NotPackable("it has no output layer to call")
        with head_inputs(head, batch.input_ids.device) as seen:
            outputs = run_in(pack, self._call_model, **inputs)
        if pack and not (pack.attention_calls or pack.mixer_calls):
            raise NotPackable("its layers do not use the attention interface of transformers")
        if pack:
            require_last(pack)
        if len(seen) != 1:
            raise NotPackable("it does not call its output layer exactly once")
        transform = self._transform = self._transform or LogitTransform.from_probe(outputs.logits)
        hidden = pack.with_held(seen[0].flatten(0, -2)) if pack else seen[0].flatten(0, -2)
        if batch.host.is_prefix:  # the fused loss would hold a gradient of the head's size until the backward pass
            zero = _zero_from(hidden, *head.parameters())
            losses = TokenLosses(zero, zero.new_zeros(0), None)
        else:
            options = self.switch.casts, self.path.loss == "fused", self.path.compiled, self.chunk_logits
            at_targets = hidden.index_select(0, positions)
            losses = self.objective.from_hidden(at_targets, Head(head, transform, *options), targets, accuracy)
        aux = self._model_aux_loss(outputs, batch)
        if aux is not None and self.mode != "single":
            aux = load_balancing_loss(outputs.router_logits, expert_counts(self.text_config)[1], batch, pack)
        logits = _columns_of(lambda rows: transform(head(rows)), hidden, columns)
        if shard:
            losses = _over_all_shards(losses, shard, local_targets, len(batch.target_ids))
            logits = None if logits is None else shard.joined(logits)
        result = self._result(batch, losses, aux, logits, pack.attention_calls if pack else 0)
        if shard:  # DDP and FSDP average the ranks' gradients, which have to be summed
            result = result._replace(total=result.total + (shard.ranks - 1) * (result.total - result.total.detach()))
        return result._replace(expert_load=expert_load(pack, batch.host)) if pack else result

    def _with_model_logits(
        self, batch: PackedBatch, targets: Targets, accuracy: bool, columns: Tensor | None
    ) -> BatchLoss:
        if len(batch.sample_ids) > 1:
            raise ValueError(f"Mode {self.mode} takes one sample at a time, and got {len(batch.sample_ids)}.")
        count, is_plain = len(targets.ids), self.objective.is_cross_entropy and targets.weights is None
        labels = {"labels": batch.labels} if self.path.loss == "model" and count else {}
        inputs = {"input_ids": batch.input_ids, **labels, **batch.token_inputs}
        outputs = self._call_model(**{name: values[None] for name, values in inputs.items()}, **batch.batch_inputs)
        logits = outputs.logits[0].detach() if labels and is_plain else outputs.logits[0]
        losses = self.objective.from_logits(logits[batch.target_positions], targets, accuracy)
        aux = self._model_aux_loss(outputs, batch)
        result = self._result(batch, losses, aux, _columns_of(lambda rows: rows, logits, columns), 0)
        if not labels:
            return result
        if is_plain:
            return result._replace(total=outputs.loss * count)
        # Whatever else the model's loss holds still has to show in the comparison.
        known = losses.each.sum() + (0 if aux is None else self._aux_weight * aux)
        return result._replace(total=result.total + (outputs.loss * count - known).detach())

    def _model_aux_loss(self, outputs: Any, batch: PackedBatch) -> Tensor | None:
        """The auxiliary loss that the model returns, times the targets. It is right only for a single sample."""
        aux = getattr(outputs, "aux_loss", None)
        return aux * len(batch.target_ids) if self._aux_weight and isinstance(aux, Tensor) else None

    def _result(
        self, batch: PackedBatch, losses: TokenLosses, aux: Tensor | None, logits: Tensor | None, calls: int
    ) -> BatchLoss:
        by_sample = losses.each.new_zeros(len(batch.sample_ids)).index_add_(0, batch.target_samples, losses.each)
        total = losses.total if aux is None else losses.total + self._aux_weight * aux
        is_plain = self.objective.is_cross_entropy and batch.host.sample_weights is None
        aux, objective = None if aux is None else aux.detach(), None if is_plain else losses.total.detach()
        return BatchLoss(total, by_sample, aux, losses.correct, losses.each, logits, calls, objective)


def _zero_from(*tensors: Tensor) -> Tensor:
    """A loss of zero, whose backward pass reaches each of the tensors."""
    return torch.stack([tensor.reshape(-1)[:0].sum().float() for tensor in tensors]).sum()


def _over_all_shards(local: TokenLosses, shard: ContextShard, places: Tensor, count: int) -> TokenLosses:
    """Sums the losses over the ranks, and keeps this rank's gradient. `places` index its targets in the batch."""
    correct = local.total.new_zeros(1) if local.correct is None else local.correct[None].float()
    sums = shard.summed(
        torch.cat([local.total[None], correct, local.each.new_zeros(count).index_copy_(0, places, local.each)])
    )
    total = sums[0] + (local.total - local.total.detach())
    return TokenLosses(total, sums[2:], None if local.correct is None else sums[1])


def _columns_of(to_logits: Callable[[Tensor], Tensor], rows: Tensor, columns: Tensor | None) -> Tensor | None:
    if columns is None:
        return None
    # Detaching is enough. Under no_grad, autocast would cache a copy of the head that gradients cannot reach.
    return torch.cat([to_logits(chunk).detach()[:, columns].float() for chunk in rows.detach().split(MIN_CHUNK_ROWS)])
