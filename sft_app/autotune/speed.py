"""An estimate of a step's time if every kernel ran well. It ranks settings, and a real step takes longer."""

import math

from sft_app.autotune.cards import CPU
from sft_app.autotune.job import Job, Parameters, Settings
from sft_app.model.flops import training_flops

# The fractions of a data sheet's rates that good kernels reach.
_BANDWIDTH, _FP32_PRODUCTS = 0.8, 0.05
_HOST_GB_PER_S = 20  # for each card: over PCIe, and its share of the host's memory
# What the host needs to launch a layer's kernels, forward and backward: (eager, compiled). Adapters double it.
_LAUNCH_SECONDS = (1.3e-3, 1e-3)
# How often the element-wise work passes over a token's hidden state, and over its MLP: (eager, compiled).
_HIDDEN_PASSES, _INNER_PASSES = (150, 35), (19, 10)
_ADAPTER_PASSES = (12, 5)  # over the inputs and outputs of the adapted layers
_FLOAT8_PASSES = (25, 1)  # the same, to scale and round them
_FLOAT8_TIME = (0.7, 0.55)  # of the layers' products, against bf16: (in full, under LoRA). Weights' gradients stay bf16
_COLLECTIVE_SECONDS = 5e-5  # to launch one. Each of a rank's experts has its own


def network_gbps_of(bytes_per_second: float) -> float:
    """The nominal rate behind a measured one. It is coarse, so that noise seldom changes what `auto` picks."""
    return float(100 * 2.0 ** round(math.log2(8 * bytes_per_second / 1e9 / _BANDWIDTH / 100)))


def step_seconds(job: Job, settings: Settings) -> float:
    shape, card, shards = job.shape, job.card, job.shards(settings.strategy)
    rank_tokens = job.workload.tokens_per_step / job.workload.sharing_gain / job.ranks
    rounds = math.ceil(rank_tokens / settings.tokens_per_micro_batch)
    computing = rounds * _micro_batch_seconds(job, settings, rank_tokens / rounds)

    def sending(size: float, ranks: int, *, in_node: bool, at_once: int = 1) -> float:
        """`at_once` is how many such transfers share a node's network."""
        rate = card.link_gb_per_s if in_node else min(card.link_gb_per_s, job.node_network_gbps / 8 / at_once)
        return size * (ranks - 1) / ranks / (_BANDWIDTH * rate * 1e9)

    gathers = 1 if settings.keep_gathered else 2 * rounds
    gathers, reductions = {1: (1, 2), 2: (1, rounds)}.get(job.config.trainer.deepspeed_stage, (gathers, rounds))

    def traffic(weights: Parameters) -> float:
        return gathers * weights.size(job.width) + reductions * weights.trained * 4

    ways, in_node = settings.expert_ways, shards <= job.ranks_per_node
    spread = traffic(shape.experts.weights) * (ways > 1)
    sharding = sending(traffic(shape.whole) - spread, shards, in_node=in_node)
    sharding += sending(spread / ways, shards // ways, in_node=in_node, at_once=min(ways, job.ranks_per_node))
    all_reduce = sending(
        8 * shape.whole.trained / shards,
        job.ranks // shards,
        in_node=job.nodes == 1,
        at_once=min(shards, job.ranks_per_node),
    )
    optimizer = 40 * shape.whole.trained / shards / (_BANDWIDTH * card.memory_gb_per_s * 1e9)
    recomputed = settings.recomputed_layers / max(1, shape.layers)
    exchanged = rank_tokens * shape.layers * job.attention_width * job.width * (2 + recomputed)
    computing += sending(exchanged, job.context, in_node=job.context <= job.ranks_per_node, at_once=job.ranks_per_node)
    # Each token goes to its experts and comes back, and so does its gradient. A recomputation only sends it.
    routed = rank_tokens * shape.experts.layers * shape.experts.active * shape.hidden * job.width * (4 + recomputed)
    computing += sending(routed, ways, in_node=ways <= job.ranks_per_node, at_once=job.ranks_per_node)
    if settings.offload_activations:
        computing = max(computing, 3 * rank_tokens * shape.layers * shape.hidden * job.width / (_HOST_GB_PER_S * 1e9))
    if job.config.trainer.cpu_offload:
        sharding += 4 * (gathers * shape.whole.total + rounds * shape.whole.trained) / shards / (_HOST_GB_PER_S * 1e9)
        optimizer = 40 * shape.whole.trained / shards / (_HOST_GB_PER_S * 1e9)
    # The gathers overlap with nearly all the computing, and the all-reduce with the last backward pass.
    overlapped = max(computing, sharding) + 0.1 * min(computing, sharding)
    return overlapped + max(0.1 * all_reduce, all_reduce - computing / rounds / 2) + optimizer


def _micro_batch_seconds(job: Job, settings: Settings, tokens: float) -> float:
    shape, card, work, lora = job.shape, job.card, job.workload, job.config.lora.enabled
    recomputed, supervised = (
        settings.recomputed_layers / max(1, shape.layers),
        work.supervised_share * work.sharing_gain,
    )

    def flops(computed: float = 0, targets: float = 0, pairs: float = 0) -> float:
        counts = {"computed_tokens": round(computed), "targets": round(targets)}
        return training_flops(shape.model.config, **counts, attention_pairs=pairs, lora=lora)

    layers = flops(computed=tokens) * (1 + recomputed / (2 if lora else 3))
    if has_float8 := job.config.model.float8:
        layers *= _FLOAT8_TIME[lora]
    efficiency = _FP32_PRODUCTS if job.width == 4 and card is not CPU else card.products
    tower = shape.tower.flops(tokens * work.pixels.mean, is_trained=job.config.model.train_vision)
    products = (layers + tower + flops(targets=tokens * supervised)) / efficiency
    if job.teacher:  # a forward pass is a third of the work of training
        counts = {"computed_tokens": round(tokens), "targets": round(2 * tokens * supervised)}
        pairs = tokens * work.keys_per_query
        products += (
            training_flops(job.teacher.model.config, **counts, attention_pairs=pairs, lora=False) / 3 / efficiency
        )
    attention = flops(pairs=tokens * work.keys_per_query) * (1 + recomputed / 3) / min(efficiency, card.attention)

    passes = _HIDDEN_PASSES[settings.compile] * shape.hidden + _INNER_PASSES[settings.compile] * shape.inner
    around_products = lora * _ADAPTER_PASSES[settings.compile] + has_float8 * _FLOAT8_PASSES[settings.compile]
    passes += around_products * (7 * shape.hidden + 2 * shape.queries + 3 * shape.inner)
    logits = supervised * shape.vocabulary * (3 if settings.compile else 12)
    moved = tokens * job.width * (shape.layers * passes * (1 + recomputed / 3) + logits)
    # Casting or gathering the weights, and adding to their gradients, costs the same for any number of tokens.
    held = job.gathered(shape.whole, shape.layers, settings)
    moved += 24 * held.trained + 2 * job.width * held.total * (job.shards(settings.strategy) > 1)
    moved += shape.whole.quantized * job.width * (2 + recomputed)

    device = (products + attention) / (card.teraflops * 1e12) + moved / (_BANDWIDTH * card.memory_gb_per_s * 1e9)
    host = shape.layers * _LAUNCH_SECONDS[settings.compile] * (1 + lora) * (1 + recomputed / 2)
    if settings.expert_ways > 1:
        host += (
            shape.experts.layers * shape.experts.count / settings.expert_ways * (4 + recomputed) * _COLLECTIVE_SECONDS
        )
    return device + host if card is CPU else max(device, host)
