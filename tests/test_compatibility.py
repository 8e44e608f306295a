"""What a release's manual showed stays. tests/released.json lists those names, and none may be taken out."""

import json
from pathlib import Path

import sft_app
from sft_app import errors
from sft_app.cli import COMMANDS
from sft_app.config import Config
from sft_app.config.compose import conf_dir
from tests.config_reference import keys
from tests.helpers import read_jsonl

RELEASED = Path(__file__).with_name("released.json")


def paths(value, prefix=""):
    """The keys of a JSON value, at every depth."""
    if isinstance(value, list):
        return {path for entry in value for path in paths(entry, prefix)}
    if isinstance(value, dict):
        return {path for name, entry in value.items() for path in {prefix + name} | paths(entry, f"{prefix}{name}.")}
    return set()


def offered(overrides, run_dir):
    for command in ("preview", "profile", "verify", "train"):
        assert sft_app.main([command, *overrides, "trainer.max_steps=2", "verify.packs=1", "logger.report=true"]) == 0
    for words in (["trace", "step=1"], ["evaluate", "evaluate.max_new_tokens=2"]):
        assert sft_app.main([*words, f"run_dir={run_dir}"]) == 0
    names = {
        "python": sft_app.__all__,
        "commands": COMMANDS,
        "exit codes": [
            f"{kind.__name__}={kind.exit_code}" for kind in (errors.RunError, errors.InputError, errors.Stopped)
        ],
        "groups": [f"{path.parent.name}={path.stem}" for path in conf_dir().glob("*/*.yaml")],
        "config keys": [key for key, _, _ in keys(Config())],
        "config choices": [f"{key}={choice}" for key, _, about in keys(Config()) for choice in about["choices"] or ()],
        "files": [path.name for path in run_dir.iterdir() if not path.name.startswith(".")],
    }
    for path in run_dir.glob("*.json*"):
        names[path.name] = paths(read_jsonl(path) if path.suffix == ".jsonl" else json.loads(path.read_text()))
    return {kind: sorted(found) for kind, found in names.items()}


def test_every_released_name_is_still_offered(overrides, tmp_path):
    now = offered(overrides, tmp_path / "run")
    lost = {kind: set(names) - set(now.get(kind, ())) for kind, names in json.loads(RELEASED.read_text()).items()}
    assert not {kind: names for kind, names in lost.items() if names}
