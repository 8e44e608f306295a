"""What the estimates know of a run, and the settings among which `auto` picks."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from sft_app.autotune.cards import CPU, Card
from sft_app.autotune.mixer_memory import MixerMemory, mixer_memory
from sft_app.autotune.tower import PixelLoad, Tower
from sft_app.config import Config
from sft_app.data.corpus import Corpus
from sft_app.model.attention.context import heads_per_rank
from sft_app.model.losses.chunking import CHUNK_LOGITS
from sft_app.model.packability import obstacle_in_modules, obstacles_at_length
from sft_app.model.parts import decoder_layers
from sft_app.model.traits import expert_counts, head_size, layer_widths, setting
from sft_app.model.weights.experts import expert_blocks
from sft_app.model.weights.nf4 import BYTES_PER_WEIGHT
from sft_app.packing.layout import PADDED

GIB = 2**30
# A chunk's logits take at most 1/64 of a card in bf16, and more than this many gain nothing.
_BYTES_PER_LOGIT, _MOST_LOGITS = 128, 2**29


@dataclass(frozen=True)
class Settings:
    """The choices that affect only speed and memory, and never a step's samples, loss or gradient."""

    strategy: str  # "single", "ddp", "fsdp", "hsdp" or "deepspeed"
    tokens_per_micro_batch: int
    recomputed_layers: int = 0
    keep_gathered: bool = False  # sharded weights stay whole from a step's first forward pass to its last backward
    compile: bool = False
    expert_ways: int = 1  # the ranks over which each layer's experts are spread
    offload_activations: bool = False


@dataclass(frozen=True)
class Parameters:
    total: int
    trained: int
    quantized: int = 0

    @classmethod
    def of(cls, *modules: nn.Module) -> "Parameters":
        weights = {weight for module in modules for weight in module.parameters()}
        quantized = round(sum(w.numel() for w in weights if w.dtype == torch.uint8) / BYTES_PER_WEIGHT)
        total = quantized + sum(w.numel() for w in weights if w.dtype != torch.uint8)
        return cls(total, sum(w.numel() for w in weights if w.requires_grad), quantized)

    def size(self, width: int) -> float:
        """The size in bytes, if each weight that is not quantized takes `width` bytes."""
        return (self.total - self.quantized) * width + self.quantized * BYTES_PER_WEIGHT


@dataclass(frozen=True)
class Experts:
    """A model's fused experts, without their adapters."""

    weights: Parameters = Parameters(0, 0)
    layers: int = 0
    count: int = 0  # in a layer
    active: int = 0  # for each token

    @classmethod
    def of(cls, model: Any) -> "Experts":
        modules = [experts for _, experts in expert_blocks(model)]
        return cls(Parameters.of(*modules), len(modules), *expert_counts(model.config.get_text_config()))


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes, as if its layers were Llama's. A width is a count of values for each token."""

    model: Any  # from transformers, with or without weights
    whole: Parameters
    in_layers: Parameters
    largest_layer: Parameters
    layers: int
    hidden: int
    queries: int
    keys: int
    inner: int  # of the MLP, or of the experts that one token uses
    vocabulary: int
    has_experts: bool
    tower: Tower = field(default_factory=Tower)
    experts: Experts = Experts()
    _mixers: dict[tuple[int, bool], MixerMemory] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, model: Any) -> "ModelShape":
        config, layers = model.config.get_text_config(), decoder_layers(model)
        vocabulary, hidden = model.get_input_embeddings().weight.shape
        hidden = setting(config, "hidden_size", "d_model", default=hidden)
        queries, keys, inner = layer_widths(config, hidden)
        return cls(
            model=model,
            whole=Parameters.of(model),
            in_layers=Parameters.of(*layers),
            largest_layer=max(map(Parameters.of, layers), key=lambda layer: layer.total, default=Parameters(0, 0)),
            layers=len(layers),
            hidden=hidden,
            queries=queries,
            keys=keys,
            inner=inner,
            vocabulary=vocabulary,
            has_experts=bool(expert_counts(config)[0]),
            tower=Tower.of(model.config),
            experts=Experts.of(model),
        )

    @cached_property
    def has_head_norms(self) -> bool:
        """Whether queries and keys are normalized, as in Qwen3."""
        return any(name.endswith(".q_norm") for name, _ in self.model.named_modules())

    @cached_property
    def is_packable(self) -> bool:
        """Whether its modules allow packing. It is cached, because a search asks hundreds of times."""
        return obstacle_in_modules(self.model) is None

    def mixers(self, width: int, *, on_gpu: bool) -> MixerMemory:
        """The memory of a hybrid's mixers. It is counted once and on demand, since that can take seconds."""
        if (width, on_gpu) not in self._mixers:
            dtype = torch.float32 if width == 4 else torch.bfloat16
            self._mixers[width, on_gpu] = mixer_memory(self.model, self.hidden, dtype, on_gpu=on_gpu)
        return self._mixers[width, on_gpu]


@dataclass(frozen=True)
class Workload:
    steps: int
    tokens_per_step: int  # effective, over all ranks
    longest: int  # the longest sample's tokens
    supervised_share: float = 1.0
    keys_per_query: float = 0.0  # the mean
    sharing_gain: float = 1.0  # effective tokens over computed ones
    pixels: PixelLoad = field(default_factory=PixelLoad)

    @classmethod
    def of(cls, corpus: Corpus, *, steps: int, tokens_per_step: int, longest: int) -> "Workload":
        tokens, lengths = max(1, int(corpus.lengths.sum())), corpus.lengths.astype(np.float64)
        keys = float(lengths @ np.minimum(lengths, longest)) / 2 / tokens
        return cls(
            steps, tokens_per_step, longest, int(corpus.supervised.sum()) / tokens, keys, pixels=PixelLoad.of(corpus)
        )


@dataclass(frozen=True)
class Job:
    config: Config
    shape: ModelShape
    workload: Workload
    precision: str
    card: Card
    limit_gib: float | None  # None turns `auto` off
    ranks_per_node: int
    nodes: int
    strategies: tuple[str, ...]  # those that `auto` may pick, the preferred one first
    can_pack: bool = True  # this and `lean` are known only after the check before step 1
    lean: bool = True
    teacher: ModelShape | None = None
    network_gbps: float | None = None  # as measured
    expert_ways: int | None = None  # once the model is spread

    @property
    def ranks(self) -> int:
        return self.ranks_per_node * self.nodes

    @property
    def node_network_gbps(self) -> float:
        """Over all of a node's adapters, since NCCL's rings use them side by side."""
        given = self.config.profile.network_gbps or self.network_gbps
        return given or self.card.network_gbps * self.ranks_per_node

    @property
    def context(self) -> int:
        """The number of ranks that split one micro-batch, under context parallelism."""
        return self.config.trainer.context_parallel

    @property
    def pack_length(self) -> int:
        """The length of the planned packs, or a stand-in for it if no plan has been made."""
        lengths = (self.config.packing.pack_length, self.config.data.max_length)
        return min((length for length in lengths if length != "auto"), default=self.workload.longest)

    @property
    def attention_width(self) -> int:
        """Queries, keys, values and results for each token, with the heads that context parallelism adds."""
        shape = self.shape
        if self.context == 1 or not shape.keys:
            return 2 * (shape.queries + shape.keys)
        size = head_size(shape.model.config.get_text_config())
        return 2 * size * self.context * sum(heads_per_rank(shape.queries // size, shape.keys // size, self.context))

    @property
    def keeps_average(self) -> bool:
        return any(slot.get("_target_") == "sft_app.EMA" for slot in self.config.callbacks.values())

    @property
    def width(self) -> int:
        """The bytes that one value takes in the compute precision."""
        return 4 if self.precision == "32-true" else 2

    @property
    def mixers(self) -> MixerMemory:
        return self.shape.mixers(self.width, on_gpu=self.card is not CPU)

    @property
    def chunk_logits(self) -> int | None:
        """The logits in a chunk of the loss: a power of two, so that a little more free memory changes nothing."""
        if self.card is CPU or self.precision != "bf16-mixed" or self.limit_gib is None:
            return None  # the default; in fp16, longer sums would overflow
        room = int(self.limit_gib * GIB / _BYTES_PER_LOGIT)
        return max(CHUNK_LOGITS, min(_MOST_LOGITS, 1 << max(0, room.bit_length() - 1)))

    def shards(self, strategy: str) -> int:
        """The number of ranks over which weights, gradients and optimizer state are divided."""
        in_group = self.config.trainer.shard_size or self.ranks_per_node
        return {"fsdp": self.ranks, "hsdp": in_group, "deepspeed": self.ranks}.get(strategy, 1)

    def gathers_weights(self, strategy: str) -> bool:
        """Whether a layer's weights are on the card only while it runs."""
        if stage := self.config.trainer.deepspeed_stage:
            return stage == 3
        return self.shards(strategy) > 1 or self.config.trainer.cpu_offload

    def gathered(self, weights: Parameters, layers: int, settings: Settings) -> Parameters:
        """Those of `weights` that a rank gathers. They include the experts of so many `layers`."""
        experts = self.shape.experts
        elsewhere = (1 - 1 / settings.expert_ways) * min(1, layers / max(1, experts.layers))
        total, trained = (round(count * elsewhere) for count in (experts.weights.total, experts.weights.trained))
        return Parameters(weights.total - total, weights.trained - trained, weights.quantized)

    def is_packed(self, tokens: int) -> bool:
        """Whether micro-batches with `tokens` on each rank would be packed."""
        if not self.can_pack or self.config.packing.strategy in PADDED:
            return False
        config, longest = self.shape.model.config.get_text_config(), self.workload.longest
        return self.shape.is_packable and "packed" not in obstacles_at_length(config, longest, tokens * self.context)
