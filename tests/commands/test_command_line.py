import subprocess
import sys

import pytest
import yaml

from sft_app import main
from sft_app.cli import COMMANDS
from sft_app.config.compose import compose_config, conf_dir
from sft_app.config.saved import to_yaml
from sft_app.errors import InputError
from sft_app.model import loading
from tests import config_reference
from tests.helpers import read_jsonl

GROUP_FILES = sorted(conf_dir().glob("*/*.yaml"))


def test_help_lists_the_commands_without_importing_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sft_app", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert all(name in result.stdout for name in COMMANDS)
    assert "torch" not in result.stderr


@pytest.mark.parametrize("path", GROUP_FILES, ids=lambda path: f"{path.parent.name}={path.stem}")
def test_every_shipped_config_composes(path):
    group = path.parent.name
    config = compose_config([f"{'+' * (group == 'experiment')}{group}={path.stem}", "packing.allow_split=true"])
    chosen = {
        "packing": config.packing.strategy,
        "trainer": config.trainer.strategy,
        "scheduler": config.scheduler.name,
        "logger": config.logger.name,
        "lora": "default" if config.lora.enabled else "none",
        "experiment": config.name,
    }
    assert chosen[group] == path.stem


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("optimzer.lr=1", "Did you mean optimizer.lr?"),
        ("+optimizer.rate=1", "optimizer.rate is not a config key"),
        ("max_length=5", "Did you mean data.max_length?"),
        ("data.sources.x.pth=a", "Did you mean data.sources.x.path?"),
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


def test_all_wrong_values_are_reported_at_once():
    with pytest.raises(InputError, match=r"(?s)seed=-1.*optimizer\.lr=-1"):
        compose_config(["seed=-1", "optimizer.lr=-1"])


@pytest.mark.parametrize("text", ["runs/lr=3/é.jsonl", "Be brief, and kind.", "It's (very) late: 5 > 3", "two\nlines"])
def test_text_that_hydra_would_refuse_or_sweep_stays_text(text):
    assert compose_config(["data.path=x", f"data.system={text}"]).data.system == text


def test_a_recipe_of_ones_own(tmp_path, capsys):
    recipe = config_reference.INTRODUCTION.split("```yaml\n")[1].split("```")[0]
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(recipe)
    assert main(["train", "--config-dir", str(tmp_path), "+experiment=mine", "seed=3", "--show-config"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["lora"]["enabled"], config["optimizer"]["lr"], config["seed"]) == (True, 2e-4, 3)
    (tmp_path / "experiment" / "mine.yaml").write_text(recipe.replace("lr:", "rate:"))
    assert main(["train", "--config-dir", str(tmp_path), "+experiment=mine"]) == 2
    assert "optimizer.rate" in capsys.readouterr().err


def test_a_saved_config_comes_back_as_it_was(tmp_path):
    config = compose_config([f"run_dir={tmp_path}", "data.sources.a.path=x", "packing=pad"])
    config.data.sources["a"].system = r"Fill in ${name} and \${other}."
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert compose_config([f"run_dir={tmp_path}"], from_saved=True) == config
    assert compose_config([f"run_dir={tmp_path}", "step=4"], from_saved=True).step == 4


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
