"""Settings for which samples form a step, and how a step is packed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sft_app.config.fields import Auto, option


@dataclass
class BatchConfig:
    tokens_per_step: int | Auto = option(
        "auto", "Most tokens per optimizer step over all ranks, without padding.", at_least=2
    )
    samples_per_step: int | None = option(
        None, "Mean samples per step over all ranks. It sets `tokens_per_step`.", at_least=1, below=10**7
    )
    tokens_per_micro_batch: int | Auto | None = option(
        "auto",
        "Tokens per forward pass on each rank. `null`: `data.max_length` ÷ `trainer.context_parallel`.",
        at_least=2,
        below=2**31,
    )
    length_buckets: Any = option(None, "Length limits such as `[128,512]`, `auto`, or `none`.")
    weight_by: str = option(
        "effective",
        "Whether a source's `weight` counts all tokens or those with loss.",
        choices=("effective", "supervised"),
    )

    def problems(self) -> Iterator[str]:
        limits = self.length_buckets
        listed = isinstance(limits, list) and all(type(limit) is int and 0 < limit < 2**31 for limit in limits)
        if not listed and limits not in (None, "none", "auto"):
            yield f"batch.length_buckets={limits} is not known. Use lengths such as [128,512], auto, or none."


@dataclass
class PackingConfig:
    strategy: str = option(
        "bfd", "How samples are batched. Set by `packing=`.", choices=("bfd", "pad", "bucket", "bfd_split", "wrapped")
    )
    pack_length: int | Auto = option(
        "auto",
        "Tokens per pack. Steps are drawn from packs.",
        at_least=2,
        below=2**31,
    )
    allow_split: bool = option(False, "Let `bfd_split` and `wrapped` cut samples.")
    plan_trees: bool = option(True, "Plan the samples of one chat or document into the same step.")
    share_prefixes: Any = option("auto", "Compute equal prefixes once: `auto`, `true` or `false`.")
    require: bool = option(False, "Stop, instead of falling back, if the model cannot be packed exactly.")

    @property
    def cuts_samples(self) -> bool:
        return self.strategy in ("bfd_split", "wrapped")

    def problems(self) -> Iterator[str]:
        if self.cuts_samples and not self.allow_split:
            yield (
                f"packing={self.strategy} cuts samples, so their later pieces are trained without their start. "
                "Set packing.allow_split=true to accept that, or use packing=bfd."
            )
        if self.share_prefixes != "auto" and not isinstance(self.share_prefixes, bool):
            yield f"packing.share_prefixes={self.share_prefixes} is not known. Use one of: auto, true, false."
        if self.share_prefixes is True and self.strategy in ("pad", "bucket"):
            yield (
                f"packing={self.strategy} keeps each sample in a separate row, so it cannot share prefixes. "
                "Use packing=bfd, or packing.share_prefixes=auto."
            )


def micro_batch_tokens(batch: BatchConfig, max_length: int, context_parallel: int) -> int:
    """Returns the tokens per micro-batch on each rank. `auto` counts as `null`, as on a CPU with no memory limit."""
    given = batch.tokens_per_micro_batch
    return given if isinstance(given, int) else max(2, -(-max_length // context_parallel))


@dataclass(frozen=True)
class PlanningConfig:
    """`Config.planning`: the keys of several sections that decide a run's steps and their layout."""

    seed: int
    batch: BatchConfig
    packing: PackingConfig
    tokens_per_step: int  # this and `pack_length` have their `auto` resolved
    pack_length: int
    max_length: int  # this and `exclude` are from `data`
    exclude: list[str]
    max_steps: int | None  # the rest is from `trainer`
    max_tokens: int | None
    epochs: float | None
    context_parallel: int = 1
    replay_fraction: float | Auto = 0.0  # 0 without `retain=replay`

    @property
    def tokens_per_micro_batch(self) -> int:
        return micro_batch_tokens(self.batch, self.max_length, self.context_parallel)

    @property
    def tokens_per_whole_micro_batch(self) -> int:
        """The size of a micro-batch before context parallelism splits it over ranks."""
        return self.tokens_per_micro_batch * self.context_parallel


@dataclass
class ProfileConfig:
    group_by: list[str] = option([], "Columns to break the figures down by.")
    gpu: str | None = option(None, "GPU to estimate memory and hours for, such as `H100`.")
    network_gbps: float | None = option(
        None, "A node's network, in Gb/s. Default: usual for the card; `train` measures it.", above=0, below=10**6
    )
    price_per_hour: float | None = option(None, "Price of one GPU, to estimate the cost.", above=0, below=10**6)
