import json
import shlex
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import hydra
import pytest
import yaml
from hydra.core.global_hydra import GlobalHydra

from sft_app.config.compose import compose_command, conf_dir, groups, load_config, search_path
from sft_app.config.compose.values import leaves
from sft_app.config.saved import to_yaml
from sft_app.errors import InputError
from tests import config_reference

# What the first release made of each command: all values for the empty one, and the changes for the others.
RELEASED = json.loads(Path(__file__).with_name("released_values.json").read_text())
# Left to `auto` unless the command names them. CHANGELOG.md has the old values of those that change the result.
NOW_AUTOMATIC = [
    *("batch.tokens_per_micro_batch", "model.gradient_checkpointing", "model.compile", "optimizer.lr"),
    *("batch.tokens_per_step", "data.max_length", "data.val_fraction", "trainer.epochs", "trainer.val_every_steps"),
    *("evaluate.max_new_tokens", "export.checkpoint"),
]
SLOTS = [
    "optimizer._target_=absent.Sgd",
    "optimizer.momentum=0.9",
    "+callbacks.stop._target_=absent.Stop",
    "callbacks.stop.patience=2",
    "loggers.csv={_target_:absent.Csv}",
    "loss._target_=absent.loss",
    "data.transform._target_=absent.clean",
    "+data.transform.drop=[a,b]",
]


def composed(*words, command="train"):
    config, notices = compose_command(command, [str(word) for word in words], search_path())
    return config, "\n".join(notice.text for notice in notices)


def values(*words, command="train"):
    return dict(leaves(asdict(composed(*words, command=command)[0])))


def written(folder, text):
    (folder / "my.yaml").write_text(text)
    return folder / "my.yaml"


def saved_run(folder, *words):
    config = composed(f"run_dir={folder}", "data.path=x", *words)[0]
    (folder / "config.yaml").write_text(to_yaml(config))
    (folder / "run.json").write_text("{}")
    return config


@pytest.mark.parametrize("command", RELEASED)
def test_released_commands_resolve_as_they_did(command):
    expected, found = RELEASED[""] | RELEASED[command], values(*command.split(), "run_dir=run")
    expected |= {key: "auto" for key in NOW_AUTOMATIC if found[key] == "auto" and key not in command}
    expected["logger.send_text"] = False
    assert {key: found[key] for key in expected} == expected
    assert not [
        key
        for key in found
        if key.startswith("data.sources.") and key.endswith("path") and found[key] != expected.get(key)
    ]


def test_groups_repeat_the_schemas_defaults():
    """The command line's choice of a shipped group leaves a file's other settings alone, which relies on this."""
    defaults = values()
    for path in conf_dir().glob("*/*.yaml"):
        if path.parent.name != "experiment":
            settings = dict(leaves(yaml.safe_load(path.read_text()), f"{path.parent.name}."))
            changed = [key for key, value in settings.items() if defaults.get(key, value) != value]
            assert len(changed) <= 1, path


def test_the_new_groups():
    config, warned = composed("logger=[wandb,csv]", "optimizer=adamw_8bit", "loss=dft", "callbacks=early_stopping")
    assert (config.logger.names, warned) == (["wandb", "csv"], "")
    assert (config.optimizer._target_, config.loss) == (
        "torchao.optim.AdamW8bit",
        {"_target_": "sft_app.model.losses.dft"},
    )
    assert config.callbacks["early_stopping"]["monitor"] == "val/loss"
    assert composed("logger=none", "+callbacks=early_stopping", "callbacks.early_stopping=null")[0].callbacks == {}


@pytest.mark.parametrize("source", ["overrides", "file", "group", "saved", "copy of saved"])
def test_a_torch_scheduler_and_ema_compose_with_no_notice_of_the_groups_defaults(tmp_path, source):
    target = "torch.optim.lr_scheduler.StepLR"
    words = [f"scheduler._target_={target}", "scheduler.step_size=2", "callbacks=[ema,early_stopping]"]
    section = f"{{_target_: {target}, step_size: 2}}"
    if source == "file":
        words = [written(tmp_path, f"scheduler: {section}\ncallbacks: [ema, early_stopping]")]
    elif source == "group":
        (tmp_path / "scheduler").mkdir()
        (tmp_path / "scheduler" / "steps.yaml").write_text(f"defaults: [cosine]\n_target_: {target}\nstep_size: 2")
        words = [written(tmp_path, "scheduler: steps"), words[-1]]
    elif source != "overrides":
        saved = saved_run(tmp_path, *words)
        words = [tmp_path / "config.yaml" if source == "saved" else written(tmp_path, to_yaml(saved)), "run_dir=new"]
    config, said = composed(*words)
    assert (config.scheduler._target_, config.scheduler.arguments) == (target, {"step_size": 2})
    assert list(config.callbacks) == ["ema", "early_stopping"]
    assert config.callbacks["ema"] == {"_target_": "sft_app.EMA", "decay": 0.999}
    assert "no effect" not in said
    assert composed(*words, "scheduler.step_size=3", "callbacks.ema.decay=0.9")[0].scheduler.arguments["step_size"] == 3
    with pytest.raises(InputError, match=r"scheduler\.warmup_steps has no effect"):
        composed(*words, "scheduler.warmup_steps=5")
    replaced = composed(*words[: 2 if source != "overrides" else 0], "scheduler=linear")[0].scheduler
    assert (replaced.name, replaced._target_, replaced.arguments) == ("linear", None, {})


def test_slots_compose_with_no_import_and_come_back_from_a_saved_config(tmp_path):
    config = saved_run(tmp_path, *SLOTS, r"data.system=\${name} and ${unclosed", "data.domain=???")
    assert config.optimizer.arguments == {"momentum": 0.9}
    assert config.callbacks == {"stop": {"_target_": "absent.Stop", "patience": 2}}
    assert config.data.transform == {"_target_": "absent.clean", "drop": ["a", "b"]}
    assert composed(f"run_dir={tmp_path}", command="export") == (config, "")
    with pytest.raises(InputError, match="no consent") as refusal:
        composed(f"run_dir={tmp_path}")
    consent = shlex.split(str(refusal.value).partition("command: ")[2])
    assert len(consent) == 5
    assert composed(f"run_dir={tmp_path}", *consent)[0] == config == composed(tmp_path / "config.yaml", *consent)[0]
    changed = composed(f"run_dir={tmp_path}", *consent, "optimizer.momentum=0.5")[0]
    assert changed.optimizer.arguments == {"momentum": 0.5}
    others = [word for word in consent if not word.startswith("optimizer")]
    replaced = composed(tmp_path / "config.yaml", *others, "optimizer=adamw", "run_dir=new")[0]
    assert (replaced.optimizer._target_, replaced.optimizer.arguments, replaced.run_dir) == (
        "torch.optim.AdamW",
        {},
        "new",
    )


def test_a_full_command_takes_nothing_from_the_saved_config(tmp_path):
    saved_run(tmp_path, "seed=5", "trainer=hsdp", "trainer.shard_size=2", "lora=default", "lora.rank=4")
    assert values(f"run_dir={tmp_path}", "data.path=x")["seed"] == 0
    config, warned = composed(f"run_dir={tmp_path}", "trainer=fsdp", "logger=none", command="export")
    assert (config.trainer.strategy, config.logger.names, config.lora.rank, warned) == ("fsdp", [], 4, "")
    with pytest.raises(InputError, match=r"optimizer\.lr has no effect"):
        composed(f"run_dir={tmp_path}", "optimizer.lr=1", command="export")


@pytest.mark.parametrize(
    ("text", "words", "expected"),
    [
        (config_reference.examples()[0], [], {"lora.enabled": True, "trainer.strategy": "fsdp", "optimizer.lr": 2e-4}),
        (config_reference.examples()[0], ["trainer=ddp"], {"trainer.strategy": "ddp", "trainer.max_steps": 500}),
        (config_reference.examples()[2], ["optimizer.momentum=0.5"], {"optimizer.arguments.momentum": 0.5}),
        ("lora: {enabled: false, rank: 4}", ["lora=default"], {"lora.enabled": True, "lora.rank": 4}),
        ("trainer: {strategy: ddp}\nseed: 2", ["+experiment=code_7b_fsdp"], {"trainer.strategy": "fsdp", "seed": 2}),
        (
            "experiment: code_7b_fsdp\ntrainer: hsdp\nname: a",
            [],
            {"trainer.strategy": "hsdp", "trainer.devices": 8, "name": "a"},
        ),
        ("logger: [csv, mlflow]\ncallbacks:\n", [], {"logger.name": ["csv", "mlflow"]}),
        ("logger: [csv, mlflow]", ["logger=none"], {"logger.name": "none"}),
        ("loss: {_target_: a.b, c: 1}", ["loss=dft"], {"loss._target_": "sft_app.model.losses.dft", "loss.c": None}),
        ("name: 1.10\ndata: {system: no, domain: '${name}'}", [], {"data.system": "no", "data.domain": "1.10"}),
        ("loss: {scale: 1e-3}\ntrainer: {max_tokens: 1e9}", [], {"loss.scale": 1e-3, "trainer.max_tokens": 10**9}),
    ],
    ids=lambda value: "",
)
def test_a_plain_file(tmp_path, text, words, expected):
    found = values(written(tmp_path, text), *words)
    assert {key: found.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("optimizer: {lrr: 1}", "Did you mean optimizer.lr?"),
        ("learning_rate: 1", "learning_rate is not a config key"),
        ("trainer: fsdp\ntrainer: {devices: 2}", "trainer twice"),
        ("trainer: fsdq", "Use one of: auto,"),
        ("model: gpt2", "model"),
        ("model: {name: '???'}", "Add model.name="),
        ("- a", "is not a config"),
        ("a: [", "not valid YAML"),
        ("defaults: [{override hydra/launcher: joblib}]", "hydra/launcher=joblib is not supported"),
    ],
)
def test_a_bad_file_is_refused_with_the_fix(tmp_path, text, advice):
    with pytest.raises(InputError) as refusal:
        load_config(written(tmp_path, text))
    assert advice in str(refusal.value)


def test_values_stay_as_typed():
    same = [
        r"Write \(x\)",
        "1.10",
        "${x}",
        "${a b",
        "[INST] hi",
        '"A" b',
        "a=3/é",
        "Be brief, kind.",
        "two\nlines",
        "true",
        "???",
        "C:\\",
        " a ",
    ]
    meant = dict(zip(same, same, strict=True)) | {
        "'a, b'": "a, b",
        r"a\,b": "a,b",
        "${seed}!": "0!",
        r"\${seed}": "${seed}",
        "null": None,
    }
    words = [f"data.sources.s{number}.system={text}" for number, text in enumerate(meant)]
    paths = [f"data.sources.s{number}.path=x" for number in range(len(meant))]
    config = composed(*words, *paths, "data.exclude=[1.10, 1e3]", "trainer.max_tokens=1.5e9", "model.name=~/m")[0]
    assert [source.system for source in config.data.sources.values()] == list(meant.values())
    assert (config.data.exclude, config.trainer.max_tokens) == (["1.10", "1e3"], 1_500_000_000)
    assert config.model.name == str(Path.home() / "m")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("seed=-1 optimizer.lr=-1", r"(?s)seed=-1.*optimizer\.lr=-1"),
        ("optimizer.lrr=1", r"Did you mean optimizer\.lr\?"),
        ("trainer.max_steps=1.5", "not a whole number"),
        ("trainer.max_steps=.e5", "not a whole number"),
        ("callbacks.stop=3", r"Set callbacks\.stop\._target_"),
        ("seed=null", "null is not a whole number"),
        (f"trainer.max_tokens={10**19} batch.tokens_per_step={10**19}", "(?s)too large.*too large"),
        ("name=${oc.env:NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE"),
        ("hydra/sweeper=optuna", "not supported"),
        ("no.yaml", "no.yaml cannot be read"),
        *(
            (f"{key}=~nouser/x", f"{key}: there is no home")
            for key in ("run_dir", "model.name", "data.sources.a.path", "data.cache_dir", "export.checkpoint")
        ),
    ],
)
def test_bad_values(words, advice):
    with pytest.raises(InputError, match=advice):
        load_config(words.split())


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("lora.rank=16", "lora=default"),
        ("lora=none lora.rank=8", "lora=default"),
        ("data.path=x data.sources.a.path=y", "~data.sources"),
        ("batch.samples_per_step=8 batch.tokens_per_step=512", "Leave one"),
        ("packing.allow_split=true", "bfd_split"),
        ("optimizer._target_=torch.optim.SGD optimizer.beta1=0.8", "only AdamW"),
        ("scheduler.decay_fraction=0.5", "scheduler=wsd"),
        ("scheduler=constant scheduler.min_lr_ratio=0", "scheduler=cosine"),
        ("data.val_path=v data.val_fraction=0.1", "Leave one"),
        ("step=100", "trainer.max_steps"),
        ("data.system=prompts/system", "no such file"),
    ],
)
def test_a_setting_that_cannot_change_the_result_is_refused(words, fix):
    with pytest.raises(InputError, match=fix):
        load_config(words.split())


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("+experiment=code_sft data.path=x", "~data.sources"),
        ("hydra.run.dir=x", "run_dir=FOLDER"),
        ("logger=csv logger.entity=x", "logger=wandb"),
        ("run_dir=runs/${nme}", "Correct it"),
    ],
)
def test_a_setting_with_no_effect_gets_one_warning(words, fix):
    with pytest.warns(UserWarning, match=fix) as caught:
        load_config(words.split())
    assert len(caught) == 1


def test_settings_that_work_get_none(tmp_path):
    assert composed("+experiment=code_7b_lora", "lora.rank=8", "scheduler=wsd", "scheduler.decay_fraction=0.5")[1] == ""
    assert composed("+experiment=code_sft", "data.path=x", "~data.sources", "data.system=Answer yes/no.")[1] == ""
    assert composed(written(tmp_path, to_yaml(load_config())))[1] == ""


def test_a_files_setting_with_no_effect_is_refused_unless_overruled_or_resumed(tmp_path):
    file = written(tmp_path, "lora: {rank: 8}\ndata: {path: x}")
    with pytest.raises(InputError, match="lora=default"):
        composed(file)
    assert not composed(file, "lora=none")[0].lora.enabled
    saved_run(tmp_path, file, "lora=none")
    assert "no effect" in composed(file, f"run_dir={tmp_path}")[1]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "seed=1 name=a logger=none data.exclude=[a,b] optimizer.lr=1e-3 ~data.cache_dir ~seed"),
        ("", "logger=[csv,wandb] lora=qlora lora.rank=4 trainer=ddp trainer=hsdp callbacks=[ema,early_stopping]"),
        ("", "loss=dft loss={a:1} callbacks=ema callbacks.ema=null data.sources.a.path=x data.domain=???"),
        ("", "data.exclude.0=a"),
        ("", "seed.a=1 +step=3 logger=null"),
        ("", "+seed=1"),
        ("lora: qlora\nmodel: {quantize: null, config: {a: [1]}}\nseed: 3", "lora=default model.config.a=[2]"),
        ("logger: [csv, mlflow]\ntrainer: {strategy: ddp, devices: 2}", "trainer=fsdp trainer.devices=4"),
        ("data: {exclude: {a: 1}}", ""),
    ],
)
def test_cached_groups_give_the_result_or_the_error_of_a_full_composition(tmp_path, monkeypatch, text, words):
    def outcome():
        try:
            return composed(written(tmp_path, text), "run_dir=run", *words.split())
        except InputError as error:
            return str(error)

    first, second = outcome(), outcome()
    monkeypatch.setattr(groups, "_from_cached_groups", lambda *_: None)
    assert first == second == outcome()


def test_shipped_groups_are_composed_once_and_nothing_of_the_users_is_cached(tmp_path, monkeypatch):
    (tmp_path / "trainer").mkdir()
    for number in (1, 2):
        monkeypatch.setenv("NUMBER", str(number))
        (tmp_path / "trainer" / "mine.yaml").write_text(f"devices: {number}")
        assert load_config(["trainer=mine"], config_dir=tmp_path).trainer.devices == number
        assert load_config(["seed=${oc.env:NUMBER}"]).seed == number
        assert load_config(written(tmp_path, f"seed: {number}")).seed == number
    monkeypatch.setattr(groups, "compose", None)
    assert load_config(["name=other"]).seed == 0


def test_inside_another_hydra_application(tmp_path):
    (tmp_path / "config.yaml").write_text("rate: 1")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.2"):
        theirs = GlobalHydra.instance().hydra
        assert [load_config([f"seed={seed}"]).seed for seed in (1, 2)] == [1, 2]
        assert GlobalHydra.instance().hydra is theirs
        assert str(hydra.version.getbase()) == "1.2"
        assert hydra.compose("config", ["rate=2"]) == {"rate": 2}


def test_the_schema_imports_without_hydra_or_torch():
    code = "import sys, sft_app.config; sys.exit(bool({'hydra', 'omegaconf', 'torch'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
