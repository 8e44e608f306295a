"""Which samples form a step, and how a step is laid out."""

from dataclasses import dataclass
from typing import Any

from sft_app.config.fields import option


@dataclass
class BatchConfig:
    tokens_per_step: int = option(16384, "Effective tokens per optimizer step, over all ranks.", at_least=2)
    tokens_per_micro_batch: int | None = option(
        None, "Computed tokens per forward pass: the memory knob. Default: `data.max_length`.", at_least=2
    )
    length_buckets: Any = option(None, "Length limits such as `[128,512]`, `auto`, or none.")


@dataclass
class PackingConfig:
    strategy: str = option("bfd", "Set by `packing=`.", choices=("bfd", "pad", "bucket", "bfd_split", "wrapped"))
    allow_split: bool = option(False, "Consent to cutting samples, which `bfd_split` and `wrapped` do.")
    share_prefixes: Any = option("auto", "Compute equal prefixes once: `auto`, `true` or `false`.")
    require: bool = option(False, "Stop if the model cannot be packed exactly, instead of falling back.")


@dataclass
class ProfileConfig:
    group_by: list[str] = option([], "Columns of the data to break the figures down by.")
