import logging
import os
import shlex
import subprocess
import sys
import warnings

import pytest
import yaml

from sft_app import main
from sft_app.cli import COMMANDS
from sft_app.commands.help import USAGE
from sft_app.model.weights import loading
from tests import config_reference
from tests.helpers import read_jsonl


def test_help_lists_the_commands_without_importing_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sft_app", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert all(name in result.stdout for name in COMMANDS)
    assert "torch" not in result.stderr
    assert "hydra" not in result.stderr


def test_a_commands_help_needs_no_torch():
    code = "import sys, sft_app; sys.exit(sft_app.main(['train', '--help']) or 'torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0
    shown = " ".join(result.stdout.split())
    assert "optimizer.lr=auto Peak learning rate." in shown
    assert "lora=none Train LoRA adapters only. One of: default, none, qlora." in shown
    assert "export.gguf" not in shown


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_has_its_keys_and_an_example_that_composes(command, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sft_app.commands.compare.run", lambda places, output: None)
    assert main([command, "-h"]) == 0
    shown = capsys.readouterr().out
    assert all(f"\n  {key}=" in shown for key in USAGE[command][0].split())
    program, *example = shlex.split(shown.partition("example:\n")[2].splitlines()[0])
    assert (program, example[0]) == ("sft-app", command)
    assert main([*example, "--show-config"]) == 0
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("optimzer.lr=1", "Did you mean optimizer.lr?"),
        ("+optimizer.rate=1", "optimizer.rate is not a config key"),
        ("max_length=5", "Did you mean data.max_length?"),
        ("data.sources.x.pth=a", "Did you mean data.sources.x.path?"),
        ("callbacks.stop._target_=absent.Stop", "callbacks.stop._target_=absent.Stop cannot be imported"),
        ("seed=many", "seed: "),
        ("packing=tight", "Use one of: bfd,"),
        ("+experiment=nothing", "code_sft"),
        ("optimizer.lr=0", "above 0"),
        ("optimizer.lr=nan", "above 0"),
        ("trainer.precision=8", "bf16-mixed"),
        ("my.jsonl", "data.path=my.jsonl"),
        ("data.exclude=[a", "data.exclude=[a"),
        ("data.path=/no/such.jsonl", "/no/such.jsonl"),
        ("model.name=/no/such/model", "model.name"),
        ("model.attention=flash", "model.attention=auto"),
        ("batch.tokens_per_micro_batch=8", "batch.tokens_per_micro_batch"),
    ],
)
def test_bad_input_exits_2_with_the_fix_before_any_weights_load(overrides, capsys, monkeypatch, word, advice):
    monkeypatch.setattr(loading, "_read_weights", lambda *_: pytest.fail("weights were loaded"))
    assert main(["train", *overrides, word]) == 2
    assert advice in capsys.readouterr().err


def test_a_recipe_of_ones_own(tmp_path, capsys):
    recipe = next(text for text in config_reference.examples() if "@package" in text)
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(recipe)
    assert main(["train", "--config-dir", str(tmp_path), "+experiment=mine", "seed=3", "--show-config"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["lora"]["enabled"], config["optimizer"]["lr"], config["seed"]) == (True, 2e-4, 3)
    (tmp_path / "experiment" / "mine.yaml").write_text(recipe.replace("lr:", "rate:"))
    assert main(["train", "--config-dir", str(tmp_path), "+experiment=mine"]) == 2
    assert "optimizer.rate" in capsys.readouterr().err
    (tmp_path / "experiment" / "mine.yaml").write_text(recipe.partition("\n")[2])
    assert main(["train", "--config-dir", str(tmp_path), "+experiment=mine"]) == 2
    assert "# @package _global_" in capsys.readouterr().err


def test_hydras_flags(tmp_path, capsys):
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer" / "big.yaml").write_text("strategy: fsdp\ndevices: 4\n")
    (tmp_path / "config.yaml").write_text("trainer: {devices: 2, max_steps: 7}\n")
    (tmp_path / "long.yaml").write_text("defaults: [config, {trainer: ddp}, _self_]\ntrainer: {max_steps: 70}\n")

    def trainer(*words):
        assert main(["train", "--config-path", str(tmp_path), "--cfg", "job", "-p", "trainer", *words]) == 0
        shown = yaml.safe_load(capsys.readouterr().out)
        return shown["strategy"], shown["devices"], shown["max_steps"]

    assert trainer() == ("auto", 2, 7)
    assert trainer("--config-name", "long") == ("ddp", 2, 70)
    assert trainer("-cn", "long", "trainer=big") == ("fsdp", 4, 70)
    assert main(["train", "--config-path", str(tmp_path), "--config-name", "short"]) == 2
    assert "short.yaml" in capsys.readouterr().err


def test_a_warning_comes_from_rank_0_alone(monkeypatch, capsys):
    for rank, count in (("0", 1), ("1", 0)):
        monkeypatch.setenv("RANK", rank)
        assert main(["train", "hydra.run.dir=x", "--show-config"]) == 0
        assert capsys.readouterr().err.count("run_dir=FOLDER") == count


def test_main_leaves_the_callers_state_as_it_was(monkeypatch):
    def state():
        return dict(os.environ), warnings.filters[:], logging.root.manager.disable, logging.root.handlers[:]

    def run(config, argv):
        during.append(state())
        raise RuntimeError

    monkeypatch.setattr("sft_app.commands.train.run", run)
    monkeypatch.delenv("SFT_APP_VERBOSE", raising=False)
    before, during = state(), []
    with pytest.raises(RuntimeError):
        main(["train"])
    assert state() == before != during[0]


def test_the_code_recipe_learns_from_a_folder_of_python(tiny_model, tmp_path):
    for number in range(40):
        body = "".join(
            f'def add_{n}(x):\n    """Add {n} to the number x and return the sum."""\n    y = x + {n}\n    return y\n\n'
            for n in range(number * 5, number * 5 + 5)
        )
        (tmp_path / f"module_{number}.py").write_text(body)
    words = [f"model.name={tiny_model}", f"data.sources.stdlib.path={tmp_path}", f"data.cache_dir={tmp_path / 'cache'}"]
    quick = ["optimizer.lr=1e-2", "trainer.max_steps=4", "logger=none", "logger.report=false", "logger.generations=0"]
    assert main(["train", "+experiment=code_sft", f"run_dir={tmp_path / 'run'}", *words, *quick]) == 0
    first, *_, last = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert last["val/loss"] < first["val/loss"] - 0.3
    assert sum(name.startswith("domain_share/") for name in last) == 2


def test_the_config_reference_is_current():
    assert config_reference.PAGE.read_text(encoding="utf-8") == config_reference.render(), (
        "python -m tests.config_reference"
    )
