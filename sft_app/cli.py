"""The command line. It imports nothing heavy until a command runs, so that `--help` answers at once."""

import argparse
import gc
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sft_app.errors import CommandError, InputError, Stopped

COMMANDS = {
    "train": "train, or resume if run_dir holds a checkpoint",
    "tune": "find the learning rate, for the cost of three runs at most",
    "prepare": "download and tokenize into the cache, with no model weights loaded",
    "preview": "show samples with their loss mask",
    "profile": "report sample lengths, padding, steps and memory, with no GPU",
    "verify": "check that packed training equals unpacked, on your model and data",
    "trace": "list the samples of a step (run_dir=D step=N), or the steps of a sample (sample=ID)",
    "evaluate": "measure held-out loss, and score generated answers",
    "audit": "rank a run's rows (run_dir=D) by how wrong they look, and list conflicting answers",
    "chat": "talk to a run's model (run_dir=D), or to it and its base side by side (chat.model=both)",
    "compare": "show runs side by side: name their folders, or a sweep's folder",
    "export": "turn a checkpoint into a Hugging Face folder, and check it",
    "dashboard": "create the W&B workspace",
}


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<10} {job}" for name, job in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="sft-app",
        description="Fine-tune Hugging Face language models.",
        epilog=f"commands:\n{listing}\n\nexamples:\n  sft-app train +experiment=code_sft\n"
        "  sft-app train data.path=my.jsonl optimizer.lr=1e-5\n  sft-app train my.yaml seed=1\n"
        "  sft-app train -m my.yaml optimizer.lr=1e-5,1e-4\n  sft-app train --show-config\n\n"
        "`sft-app COMMAND --help` lists a command's main keys.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    add = parser.add_argument
    add("overrides", nargs="*", default=[], metavar="FILE.yaml|KEY=VALUE", help="YAML files, and Hydra overrides")
    add("-m", "--multirun", action="store_true", help="run once for each combination of values such as a=1,2")
    add("--show-config", action="store_true", help="print every key with its value, and do nothing else")
    add("--show-run-dir", action="store_true", help=argparse.SUPPRESS)  # for the scripts in launch/
    add("-c", "--cfg", choices=["job"], help="the same as --show-config")
    add("-p", "--package", metavar="KEY", help="with --cfg: print only this section")
    add("-cd", "--config-dir", metavar="DIR", help="a folder of your own recipes, such as DIR/experiment/x.yaml")
    add("-cp", "--config-path", metavar="DIR", help="the folder of --config-name; its groups take precedence")
    add("-cn", "--config-name", metavar="NAME", help="start from NAME.yaml (default with --config-path: config)")
    add("-o", "--output", metavar="FILE", help="with compare: the page to write (default: compare.html)")
    return parser


def _quiet_libraries() -> None:
    """Silences the warnings and logs of libraries, unless SFT_APP_VERBOSE is set."""
    if not os.environ.get("SFT_APP_VERBOSE"):
        os.environ.setdefault("WANDB_SILENT", "true")
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)


@contextmanager
def _preserving_state() -> Iterator[None]:
    """Restores the caller's environment, warning filters and logging on exit."""
    root = logging.getLogger()
    environment, disabled, level, handlers = dict(os.environ), root.manager.disable, root.level, root.handlers[:]
    try:
        with warnings.catch_warnings():
            yield
    finally:
        logging.disable(disabled)
        root.setLevel(level)
        root.handlers[:] = handlers
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


def use_expandable_segments() -> None:
    """Micro-batches vary in length, which fragments CUDA's fixed segments. Call this before torch is imported."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, such as `main(["train", "data.path=my.jsonl"])`, and return its exit code."""
    words = sys.argv[1:] if argv is None else argv
    if {"-h", "--help"} & set(words) and (command := next((word for word in words if word in COMMANDS), None)):
        from sft_app.commands.help import command_help

        print(command_help(command, COMMANDS[command]))
        return 0
    parser = _parser()
    args = parser.parse_intermixed_args(words)
    args.show_config = args.show_config or args.cfg is not None
    if args.package and not args.show_config:
        parser.error("--package goes with --cfg job")
    if args.output and args.command != "compare":
        parser.error("--output goes with compare; other commands write into run_dir")
    if args.multirun and args.command == "tune":
        parser.error("tune is a sweep itself, and does not go with --multirun")
    with _preserving_state():
        _quiet_libraries()
        use_expandable_segments()
        return _exit_code(partial(_dispatch, args))


def run() -> None:
    """The `sft-app` program. Unlike `main`, it keeps the libraries quiet until the process has exited."""
    _quiet_libraries()
    if not os.environ.get("SFT_APP_VERBOSE"):
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # read once, so `main` could not undo it
    gc.set_threshold(50_000)  # at the usual 700, collections take a tenth of the time of the imports
    sys.exit(main())


def _exit_code(work: Callable[[], int]) -> int:
    from sft_app.console import say

    try:
        return work()
    except CommandError as error:
        if str(error):  # only one rank has the message
            say(str(error) if isinstance(error, Stopped) else f"error: {error}", stderr=True)
        return error.exit_code
    except KeyboardInterrupt:
        say("Interrupted.", stderr=True)
        return 130


def _dispatch(args: argparse.Namespace) -> int:
    if args.command == "compare":  # it takes folders, and no config
        importlib.import_module("sft_app.commands.compare").run(args.overrides, args.output)
        return 0

    from sft_app.commands.sweep import named_run_dirs, plan_sweep, run_sweep
    from sft_app.config.compose import search_path

    folders = search_path(args.config_dir, args.config_path)
    words = [*_named_config(args, folders), *args.overrides]
    if args.show_run_dir:
        print(*named_run_dirs(args.command, words, folders, is_sweep=args.multirun), sep="\n")
        return 0
    flags = [f"--config-dir={args.config_dir}"] if args.config_dir else []
    if args.config_path:
        flags += [f"--config-path={args.config_path}", f"--config-name={args.config_name or 'config'}"]
    elif args.config_name:
        flags.append(f"--config-name={args.config_name}")
    start = len(words) - len(args.overrides)  # a job's command line names the first file through `flags`

    def argv(command: str, job: list[str]) -> list[str]:
        return [command, *flags, *job[start:]]

    def run_job(job: list[str], command: str = args.command) -> int:
        with _preserving_state():
            return _exit_code(partial(_run_command, args, job, folders, argv(command, job)))

    if args.command == "tune" and not args.show_config:
        from sft_app.commands.tune import run_search

        return run_search(words, folders, argv, partial(run_job, command="train"))
    if not args.multirun:
        return run_job(words)
    jobs, resume = plan_sweep(args.command, words, folders)
    if args.show_config:
        return max(map(run_job, jobs))
    return run_sweep(jobs, run_job, [args.command, "-m", *flags, *resume[start:]])


def _named_config(args: argparse.Namespace, folders: Sequence[Path]) -> list[str]:
    """Returns the file that --config-name and --config-path name, if any."""
    if not (args.config_name or args.config_path):
        return []
    name = args.config_name or "config"
    name += "" if name.endswith((".yaml", ".yml")) else ".yaml"
    named = [args.config_path] if args.config_path else [folder for folder in (args.config_dir, ".") if folder]
    places = [Path(folder).expanduser() for folder in named] + ([] if args.config_path else list(folders))
    if found := next((folder / name for folder in places if (folder / name).is_file()), None):
        return [str(found)]
    raise InputError(f"There is no {name} in {' or '.join(named)}. Check --config-name and --config-path.")


def _run_command(args: argparse.Namespace, words: list[str], folders: Sequence[Path], argv: list[str]) -> int:
    """Runs one job. `argv` is its command line, which starts the other ranks and is printed as the way to resume."""
    from sft_app.config.compose import compose_command
    from sft_app.config.saved import to_yaml
    from sft_app.console import say, show
    from sft_app.storage.mirror import mirrored

    command = argv[0]
    config, notices = compose_command(command, words, folders)
    is_rank_zero = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"
    for notice in notices if is_rank_zero else ():
        if notice.is_warning or not args.show_config:  # other notices go to stdout, which holds the YAML
            show(notice)
    if args.show_config:
        say("---\n" * args.multirun + to_yaml(config, args.package))
    else:
        # A remote run_dir is fetched so that the command sees what it would overwrite. `train` locks it first.
        with mirrored(config.run_dir, fetch=command not in ("train", "dashboard")):
            importlib.import_module(f"sft_app.commands.{command}").run(config, argv)
    return 0
