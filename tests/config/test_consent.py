"""A run's folder may be someone else's."""

import shlex

import pytest
import yaml

from sft_app.errors import InputError
from tests.config.test_compose import composed, saved_run

SECRET = "plum-4f9c2e71"


@pytest.mark.parametrize(("command", "by_file"), [("train", False), ("export", False), ("evaluate", True)])
def test_a_saved_config_consents_to_nothing(tmp_path, command, by_file):
    consents = ["model.trust_remote_code=true", "export.overwrite=true", "logger.send_text=true"]
    consents += ["evaluate.allow_code_execution=true", f"data.cache_dir={tmp_path.parent}"]
    saved = saved_run(tmp_path, *consents, "evaluate.metrics=[pass_at_k]")
    start = tmp_path / "config.yaml" if by_file else f"run_dir={tmp_path}"
    config = composed(start, command=command)[0]
    assert not (config.model.trust_remote_code or config.export.overwrite or config.logger.send_text)
    assert not (config.evaluate.allow_code_execution or config.data.cache_dir)
    assert composed(start, *consents, command=command)[0] == saved


@pytest.mark.parametrize("command", ["train", "export"])
def test_a_saved_config_writes_only_into_its_folder(tmp_path, command):
    (tmp_path / "link").symlink_to(tmp_path.parent)
    for path, is_kept in (("../beside", False), ("link/beside", False), ("models/a", True)):
        saved_run(tmp_path, f"export.path={tmp_path / path}", "export.hub_id=them/model")
        config, said = composed(f"run_dir={tmp_path}", command=command)
        assert (config.export.path is not None, config.export.hub_id) == (is_kept, None)
        assert "add export.hub_id=them/model" in said


def test_saved_metrics_run_only_when_they_are_given_again(tmp_path):
    saved = saved_run(tmp_path, "evaluate.metrics=[valid_json,{_target_:their.score,label:'a b',n:2}]")
    with pytest.raises(InputError, match="no consent") as refusal:
        composed(tmp_path / "config.yaml", command="evaluate")
    words = shlex.split(str(refusal.value).partition("command: ")[2])
    assert composed(tmp_path / "config.yaml", *words, command="evaluate")[0] == saved


@pytest.mark.parametrize("command", ["prepare", "preview", "profile", "verify"])
def test_no_command_runs_a_saved_transform(tmp_path, command):
    saved_run(tmp_path, "data.transform._target_=their.code")
    with pytest.raises(InputError, match="no consent"):
        composed(tmp_path / "config.yaml", command=command)


def test_code_among_the_arguments_of_a_shipped_target_needs_consent_too(tmp_path):
    saved_run(tmp_path, "callbacks=early_stopping", "loss=dft")
    assert composed(f"run_dir={tmp_path}")[0].callbacks
    saved_run(tmp_path, "callbacks=early_stopping", "callbacks.early_stopping.monitor={_target_:their.code}")
    with pytest.raises(InputError, match=r"their\.code"):
        composed(f"run_dir={tmp_path}")


@pytest.mark.parametrize("name", ["OneCycleLR", "ReduceLROnPlateau", "ChainedScheduler", "CosineAnnealingWarmRestarts"])
def test_torchs_schedulers_and_ema_need_no_consent(tmp_path, name):
    saved = saved_run(tmp_path, f"scheduler._target_=torch.optim.lr_scheduler.{name}", "callbacks=ema")
    assert composed(f"run_dir={tmp_path}")[0] == saved


@pytest.mark.parametrize(
    "word",
    [
        "scheduler._target_=their.Schedule",
        "scheduler._target_=torch.optim.lr_scheduler.Counter",  # which that module merely imports
        "scheduler.lr_lambda={_target_:their.code}",
        "scheduler.schedulers=[{_target_:torch.optim.lr_scheduler.StepLR},{_target_:their.Schedule}]",
        "callbacks.ema._target_=sft_app.main",
        "callbacks.ema.decay={_target_:their.code}",
    ],
)
def test_other_code_beside_them_does(tmp_path, word):
    saved = saved_run(tmp_path, "scheduler._target_=torch.optim.lr_scheduler.SequentialLR", "callbacks=ema", word)
    with pytest.raises(InputError, match="no consent") as refusal:
        composed(f"run_dir={tmp_path}")
    assert composed(f"run_dir={tmp_path}", *shlex.split(str(refusal.value).partition("command: ")[2]))[0] == saved


def test_a_variable_is_read_again_and_text_that_looks_like_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIN_NAME", SECRET)
    saved = saved_run(tmp_path, "model.template_args.a=x ${oc.env:PLAIN_NAME}", r"data.system=\${oc.env:PLAIN_NAME}")
    assert SECRET not in (tmp_path / "config.yaml").read_text()
    assert composed(f"run_dir={tmp_path}")[0] == saved
    assert (saved.model.template_args, saved.data.system) == ({"a": f"x {SECRET}"}, "${oc.env:PLAIN_NAME}")
    monkeypatch.delenv("PLAIN_NAME")
    with pytest.raises(InputError, match="PLAIN_NAME"):
        composed(f"run_dir={tmp_path}")


def test_a_saved_url_gets_no_secret_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    saved_run(tmp_path)
    values = yaml.safe_load((path := tmp_path / "config.yaml").read_text())
    values["data"]["path"] = "http://127.0.0.1:9/${oc.env:MY_TOKEN}"
    path.write_text(yaml.safe_dump(values))
    for command in ("train", "evaluate", "trace"):
        with pytest.raises(InputError, match=r"data\.path holds a secret"):
            composed(f"run_dir={tmp_path}", command=command)
    assert SECRET not in composed(f"run_dir={tmp_path}", command="export")[0].data.path
