"""A simulation, not a measurement: kernels, memory and a ceiling on speed for one bf16 micro-batch on an H100.

    python -m benchmarks.simulate qwen7b --ranks 8 --auto 262144

It needs g++, and no GPU or weights. benchmarks/README.md says what it leaves out.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.simulated_cuda import card, guard
from benchmarks.simulated_cuda.shapes import SHAPES
from sft_app.errors import InputError


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"has to be at least 1, not {text}")
    return int(text)


def model_name(text: str) -> str:
    if text not in SHAPES and not (Path(text) / "config.json").is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(SHAPES)}, or a folder with a config.json")
    return text


def describe(result: dict[str, Any]) -> str:
    lines = [
        f"Simulated, not measured: one micro-batch on one {result['card']}, with {result['attention']} attention",
        f"  settings {result['settings_text']}",
        f"  time     at least {result['seconds'] * 1e3:,.0f} ms in {result['kernels']:,} kernels",
        *(
            f"    {kind:<10}{part['seconds'] * 1e3:>8,.0f} ms in {part['kernels']:,}"
            for kind, part in result["by_kind"].items()
        ),
        f"  speed    at most {result['tokens_per_s']:,.0f} tokens/s, {result['mfu_ceiling']:.1%} MFU",
        f"  memory   {result['peak_gib']:.1f} GiB of tensors; CUDA, NCCL and fragmentation come on top",
        f"           {result['estimated_gib']:.1f} GiB by the estimate that `auto` and `profile` use",
    ]
    if result["peak_gib"] * 2**30 > card.MEMORY_BYTES:
        lines.append("This does not fit the card.")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=model_name, help=f"{', '.join(SHAPES)}, or a folder with a config.json")
    parser.add_argument("--layers", type=positive, help="keep only the first so many")
    parser.add_argument("--sample-tokens", type=positive, default=512, help="in each sample (default: %(default)s)")
    parser.add_argument("--ranks", type=positive, default=1, help="shard the model over so many cards with FSDP")
    parser.add_argument("--tokens", type=positive, default=16384, help="in the micro-batch (default: %(default)s)")
    parser.add_argument(
        "--checkpointing", nargs="?", type=positive, const=10**6, default=0, metavar="LAYERS", help="default: all"
    )
    parser.add_argument("--context-parallel", type=positive, default=1, metavar="N", help="--tokens stays per rank")
    parser.add_argument("--compile", action="store_true", help="model.compile=true")
    parser.add_argument("--expert-parallel", type=positive, metavar="N", help="default: 1, or what `auto` picks")
    parser.add_argument("--offload-activations", action="store_true", help="with --checkpointing")
    parser.add_argument("--float8", action="store_true", help="model.float8=true")
    parser.add_argument("--keep-gathered", action="store_true", help="keep sharded weights whole during a step")
    parser.add_argument("--auto", type=positive, metavar="TOKENS_PER_STEP", help="let `auto` pick the settings above")
    parser.add_argument("--adam-8bit", action="store_true", help="optimizer=adamw_8bit")
    parser.add_argument("--lora", action="store_true", help="lora=default")
    parser.add_argument("--qlora", action="store_true", help="lora=qlora")
    parser.add_argument(
        "--attention", choices=("auto", "flash", "portable"), default="auto", help="`auto` is without FlashAttention"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = vars(parser.parse_args())
    as_json = options.pop("json")

    guard.load()
    from benchmarks.simulated_cuda.estimate import estimate  # imports torch

    try:
        names = {"tokens": "tokens_per_micro_batch", "checkpointing": "recomputed_layers"}
        result = estimate(**{names.get(name, name): value for name, value in options.items()})
    except InputError as error:
        parser.error(str(error))
    print(json.dumps(options | result) if as_json else describe(result))


if __name__ == "__main__":
    main()
