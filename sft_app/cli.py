"""The command line. Imports nothing heavy until a command runs, so that `--help` answers at once."""

import argparse
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Sequence

from sft_app.errors import CommandError, Stopped

COMMANDS = {
    "train": "train, or resume if run_dir holds a checkpoint",
    "prepare": "download and tokenize into the cache, with no model weights loaded",
    "preview": "show samples with their loss mask",
    "profile": "lengths, waste and the plan, before any GPU is rented",
    "verify": "compare packed with unpacked, on your model and data",
    "trace": "list the samples of a step (run_dir=D step=N), or the steps of a sample (sample=ID)",
    "evaluate": "held-out loss and generations",
    "export": "turn a checkpoint into a Hugging Face folder",
    "dashboard": "create the W&B workspace",
}
# These start from the config that the run in `run_dir` saved.
READ_SAVED_CONFIG = {"trace", "export", "evaluate"}


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<10} {job}" for name, job in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="sft-app",
        description="Fine-tune Hugging Face language models.",
        epilog=f"commands:\n{listing}\n\nexamples:\n  sft-app train +experiment=code_sft\n"
        "  sft-app train data.path=my.jsonl optimizer.lr=1e-5\n  sft-app train --show-config",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument(
        "--config-dir", metavar="DIR", help="a folder of your own recipes, such as DIR/experiment/x.yaml"
    )
    parser.add_argument(
        "--show-config", action="store_true", help="print every key with its value, and do nothing else"
    )
    return parser


def _quiet_libraries() -> None:
    """Keep the terminal for our own lines. SFT_APP_VERBOSE=1 lets the libraries speak."""
    if os.environ.get("SFT_APP_VERBOSE"):
        return
    for name, value in {
        "TRANSFORMERS_VERBOSITY": "error",
        "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
        "HF_HUB_VERBOSITY": "error",
        "DATASETS_VERBOSITY": "error",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "WANDB_SILENT": "true",
    }.items():
        os.environ.setdefault(name, value)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def use_expandable_segments() -> None:
    """Micro-batches vary in length, which fragments CUDA's fixed segments. Call this before torch is imported."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, such as `main(["train", "data.path=my.jsonl"])`, and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parser().parse_intermixed_args(words)
    _quiet_libraries()
    use_expandable_segments()

    from sft_app.config.compose import compose_config
    from sft_app.config.saved import to_yaml
    from sft_app.console import say

    try:
        config = compose_config(args.overrides, args.config_dir, from_saved=args.command in READ_SAVED_CONFIG)
        if args.show_config:
            say(to_yaml(config))
            return 0
        importlib.import_module(f"sft_app.commands.{args.command}").run(config, words)
    except CommandError as error:
        if str(error):  # only one rank has the message
            say(str(error) if isinstance(error, Stopped) else f"error: {error}", stderr=True)
        return error.exit_code
    except KeyboardInterrupt:
        say("Interrupted.", stderr=True)
        return 130
    return 0


def run() -> None:
    sys.exit(main())
