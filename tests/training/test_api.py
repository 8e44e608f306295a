"""The public API, under `make_trainer` and under a plain Trainer, against the command."""

import csv
import json
import os
import signal
from dataclasses import dataclass

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.overrides import _get_current_function_mode_stack
from transformers import AutoModelForCausalLM

import sft_app
from sft_app.run.run import Run
from tests.helpers import read_jsonl, write_jsonl
from tests.training import faults
from tests.training.support import QUIET, assert_identical, config_of


class Watch(lightning.Callback):
    def __init__(self):
        self.steps, self.losses, self.val_losses, self.updates = [], [], {}, 0

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.updates += 1

    def on_train_batch_end(self, trainer, *_):
        self.steps.append(trainer.global_step)
        self.losses.append(float(trainer.callback_metrics["train/loss"]))

    def on_validation_epoch_end(self, trainer, module):
        self.val_losses[trainer.global_step] = float(trainer.callback_metrics["val/loss"])


def fit(trainer, config, rows=None, **arguments):
    trainer.fit(module := sft_app.SftModule(config), datamodule=sft_app.SftDataModule(config, train=rows), **arguments)
    return module


def test_a_plain_trainer_gives_the_commands_losses_from_rows_in_memory(run, unbroken, chat_file):
    config = config_of(run, "data.path=null", "trainer.max_steps=null", "trainer.precision=auto")
    trainer = lightning.Trainer(max_steps=10, callbacks=[watch := Watch()], **QUIET)
    module = fit(trainer, config, read_jsonl(chat_file))
    assert watch.steps == list(range(1, 11))
    assert watch.losses == pytest.approx(unbroken.series("train/loss"), rel=1e-5)
    assert watch.val_losses[10] == pytest.approx(unbroken.series("val/loss")[-1], rel=1e-5)
    assert trainer.callback_metrics["tokens/total"] == unbroken.series("tokens/total")[-1]
    assert not run.folder.exists()
    (validated,) = trainer.validate(module, datamodule=trainer.datamodule, verbose=False)
    assert validated["val/loss"] == pytest.approx(watch.val_losses[10])


def test_a_plain_trainers_own_precision_is_used_once(run):
    command = run.at("command", "trainer.max_steps=3")
    assert command.train("trainer.precision=bf16-mixed") == 0
    trainer = lightning.Trainer(precision="bf16-mixed", callbacks=[watch := Watch()], **QUIET)
    fit(trainer, config_of(run, "trainer.max_steps=3", "trainer.precision=auto"))
    assert watch.losses == command.series("train/loss")


def plain_trainer_in_place_of_the_command(patch):
    """The ranks have been started, as by torchrun."""

    def main(argv):
        config, rank = sft_app.load_config(argv[1:]), os.environ["SLURM_PROCID"]
        os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        torch.distributed.init_process_group("gloo", f"file://{config.run_dir}.store", rank=int(rank), world_size=2)
        trainer = lightning.Trainer(devices=2, plugins=TorchElasticEnvironment(), callbacks=[watch := Watch()], **QUIET)
        fit(trainer, config)
        print(json.dumps([watch.steps, watch.losses]), flush=True)
        return 0

    patch.setattr(sft_app, "main", main)


@pytest.mark.slow
def test_a_plain_trainer_on_two_ranks_gives_the_commands_losses(run, unbroken):
    assert run.train_on_ranks(2, fault=plain_trainer_in_place_of_the_command) == [0, 0]
    for rank in (0, 1):
        steps, losses = json.loads(next(line for line in run.output(rank).splitlines() if line.startswith("[[")))
        assert steps == list(range(1, 11))
        assert losses == pytest.approx(unbroken.series("train/loss"), rel=1e-5)


def test_a_plain_trainer_resumes_from_lightnings_checkpoint_and_only_on_the_same_data(run, unbroken, tmp_path):
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    fit(lightning.Trainer(callbacks=[saving], **QUIET | {"enable_checkpointing": True}), config_of(run))
    trainer = lightning.Trainer(callbacks=[watch := Watch()], **QUIET)
    fit(trainer, config_of(run), ckpt_path=tmp_path / "step=4.ckpt")
    assert watch.steps == list(range(5, 11))
    assert watch.losses == unbroken.series("train/loss")[4:]
    assert trainer.callback_metrics["tokens/total"] == unbroken.series("tokens/total")[-1]
    with pytest.raises(sft_app.InputError, match="seed"):
        fit(lightning.Trainer(**QUIET), config_of(run, "seed=1"), ckpt_path=tmp_path / "step=4.ckpt")


@pytest.mark.parametrize(
    ("arguments", "words", "fix"),
    [
        ({"accumulate_grad_batches": 2}, [], "batch.tokens_per_step"),
        ({"gradient_clip_val": 1.0}, [], "optimizer.max_grad_norm"),
        ({"limit_train_batches": 1}, [], "trainer.max_steps"),
        ({"overfit_batches": 2}, [], "trainer.epochs"),
        ({"val_check_interval": 3}, ["trainer.val_every_steps=4"], "trainer.val_every_steps"),
        ({"max_steps": 7}, [], "trainer.max_steps=10"),
        ({"precision": "bf16-mixed"}, [], "trainer.precision=auto"),
        ({"precision": "bf16-true"}, ["trainer.precision=auto"], "bf16-mixed"),
        ({"strategy": lightning.pytorch.strategies.ModelParallelStrategy()}, [], "make_trainer"),
        ({"callbacks": EMAWeightAveraging()}, [], "callbacks=ema"),
        ({"callbacks": EarlyStopping("train/loss")}, ["data.val_fraction=0"], "data.val_fraction"),
        ({}, ["trainer.devices=2"], "trainer.devices=2"),
        ({}, ["trainer.deterministic=true"], "deterministic=True"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_fix(run, monkeypatch, arguments, words, fix):
    faults.no_weights(monkeypatch)
    with pytest.raises(sft_app.InputError, match=fix):
        fit(lightning.Trainer(**QUIET, **arguments), config_of(run, *words))


def test_a_module_and_a_datamodule_of_different_configs_are_refused(run):
    module, data = sft_app.SftModule(config_of(run)), sft_app.SftDataModule(config_of(run, "data.train_on=all"))
    with pytest.raises(sft_app.InputError, match="differ in data"):
        lightning.Trainer(**QUIET).fit(module, datamodule=data)


class Counter(Watch):
    def __init__(self):
        super().__init__()
        self.started = 0

    def on_train_batch_start(self, *_):
        self.started += 1

    def state_dict(self):
        return {"started": self.started}

    def load_state_dict(self, state):
        self.started = state["started"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_callbacks_state_and_global_step_go_on_after_a_stop(run, unbroken, number):
    config, before = config_of(run), signal.getsignal(number)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(sft_app.Stopped, match="Saved step 4"):
        faults.Signal(4, number)(patch)
        fit(sft_app.make_trainer(config, callbacks=[Counter()]), config)
    assert signal.getsignal(number) == before
    fit(sft_app.make_trainer(config, callbacks=[counter := Counter()]), config)
    assert (counter.started, counter.steps, list(counter.val_losses)) == (10, list(range(5, 11)), [10])
    assert_identical(run, unbroken)


def test_global_step_counts_a_step_that_fp16_skipped_and_only_that_step_is_marked(run, monkeypatch):
    faults.InfiniteGradient((2,))(monkeypatch)
    config = config_of(run, "trainer.precision=16-mixed", "trainer.max_steps=4")
    fit(sft_app.make_trainer(config, callbacks=[watch := Watch()]), config)
    assert (watch.steps, watch.updates) == ([1, 2, 3, 4], 3)
    assert [line["step"] for line in run.lines() if "train/skipped" in line] == [2]


def test_a_domain_is_logged_only_in_the_steps_that_hold_it(run, tmp_path):
    rows = [{"text": f"the cat {n} runs over a hill " * 4, "kind": "rare" if n == 7 else "usual"} for n in range(60)]
    words = (f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", "data.columns.domain=kind")
    assert run.train(*words, "data.val_fraction=0", "trainer.max_steps=null") == 0
    holding = [line["step"] for line in run.lines("samples.jsonl") if "data:8" in line["samples"]["id"]]
    assert [line["step"] for line in run.lines() if "train/loss/rare" in line] == holding
    assert holding < run.series("step")[-1:]


def test_a_plain_trainer_with_lora_and_no_validation_saves_generates_and_exports(run, tmp_path):
    trainer = lightning.Trainer(default_root_dir=tmp_path, **QUIET | {"enable_checkpointing": True})
    module = fit(trainer, config_of(run, "lora=default", "data.val_fraction=0", "trainer.max_steps=2"))
    assert list(tmp_path.rglob("*.ckpt"))
    module.export(tmp_path / "tuned")
    prompt, exported = torch.tensor([[5, 6, 7]]), AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    with module.for_inference() as model:
        torch.testing.assert_close(model(prompt).logits, exported(prompt).logits)
        assert model.generate(prompt, max_new_tokens=2).shape == (1, 5)
    assert module.model.mode == "packed"
    with pytest.raises(sft_app.InputError, match="exists"):
        module.export(tmp_path / "tuned")


def test_early_stopping_on_a_diverged_run_is_a_failure_with_no_export(run, monkeypatch):
    faults.before_step(monkeypatch, lambda module, step: step == 4 and next(module.parameters()).data.fill_(np.nan))
    assert run.train("callbacks=early_stopping", "trainer.val_every_steps=2") == 1
    assert run.checkpoints() == [2]
    assert not (run.folder / "export").exists()


class Spoiling(Counter):
    def state_dict(self):
        return {"started": np.float64(1) if self.started else 0}


def test_a_state_that_turns_unrestorable_costs_only_itself_and_a_new_patience_holds(run, capsys):
    config = config_of(run, "trainer.max_steps=2")
    fit(sft_app.make_trainer(config, callbacks=[Spoiling(), EarlyStopping("val/loss", patience=3)]), config)
    assert "Spoiling could not be restored" in capsys.readouterr().err
    config, stopping = config_of(run, "trainer.max_steps=3"), EarlyStopping("val/loss", patience=50, min_delta=9)
    fit(sft_app.make_trainer(config, callbacks=[stopping]), config)
    assert (stopping.patience, stopping.wait_count) == (50, 1)
    with pytest.raises(sft_app.InputError, match="base model"):
        sft_app.make_trainer(config).validate(sft_app.SftModule(config), datamodule=sft_app.SftDataModule(config))


class Unrestorable(lightning.Callback):
    def state_dict(self):
        return {"watch": Watch()}


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["callbacks.a._target_=no.such.Thing"], "callbacks.a._target_=no.such.Thing"),
        (["callbacks.a._target_=collections.Counter"], "callbacks.a is a Counter"),
        (["loggers.b._target_=lightning.pytorch.loggers.CSVLogger"], "save_dir"),
        (["callbacks.a._target_=tests.training.test_api.Unrestorable"], "could not be restored"),
        (["callbacks=early_stopping", "data.val_fraction=0"], "no validation samples"),
        (["optimizer._target_=torch.optim.Nope"], "optimizer._target_"),
        (["loss._target_=no.such.loss"], "loss._target_"),
        (["export.checkpoint=nope"], "step-00000010"),
        (["export.checkpoint=best", "data.val_fraction=0"], "needs validation"),
        (["trainer.accelerator=gpu"], "no CUDA device"),
    ],
)
def test_a_bad_choice_is_named_before_any_weights_load(run, monkeypatch, capsys, words, named):
    faults.no_weights(monkeypatch)
    assert run.train(*words) == 2
    assert named in capsys.readouterr().err


def test_a_finished_run_says_that_a_new_rate_has_no_effect_and_a_stopped_one_keeps_its_optimizer(run, capsys):
    assert run.train("trainer.max_steps=2", "trainer.profiler=simple", "scheduler.warmup_ratio=0.9") == 0
    assert "training_step" in next(run.folder.glob("*profiler*.txt")).read_text()
    assert run.series("train/lr") == pytest.approx([5e-4, 1e-3])
    assert run.train("trainer.max_steps=2", "scheduler.warmup_ratio=0.9", "optimizer.lr=0.5") == 2
    assert "optimizer.lr would have no effect" in capsys.readouterr().err
    assert run.train("optimizer._target_=torch.optim.SGD") == 2
    assert "holds the state of torch.optim.AdamW" in capsys.readouterr().err


@dataclass
class KillBefore:
    step: int

    def __call__(self, patch):
        faults.before_step(patch, lambda _, step: step == self.step and signal.raise_signal(signal.SIGKILL))


@pytest.mark.long
def test_early_stopping_csv_and_sgd_from_a_yaml_file_under_fsdp_stop_at_one_step_also_when_killed(run, tmp_path):
    (tmp_path / "my.yaml").write_text(f"""
trainer: {{strategy: fsdp, val_every_steps: 2}}
checkpoint: {{every_steps: 1}}
optimizer: {{_target_: torch.optim.SGD, momentum: 0.9}}
callbacks:
  stop: {{_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val/loss, min_delta: 1.0, patience: 3}}
loggers:
  csv: {{_target_: lightning.pytorch.loggers.CSVLogger, save_dir: {tmp_path / "logs"}}}
""")
    straight, killed = (run.at(name, str(tmp_path / "my.yaml"), "trainer.max_steps=20") for name in ("a", "b"))
    assert straight.train_on_ranks(2) == [0, 0]
    assert straight.series("step") == list(range(9))  # the best at step 2, and then three that are no better
    with next((tmp_path / "logs").rglob("metrics.csv")).open() as file:
        logged = {int(row["step"]): float(row["train/loss"]) for row in csv.DictReader(file) if row["train/loss"]}
    assert logged == dict(enumerate(straight.series("train/loss"), 1))

    assert killed.train_on_ranks(2, fault=KillBefore(6)) == [-signal.SIGKILL] * 2
    assert killed.train_on_ranks(2) == [0, 0]
    assert_identical(killed, straight)
    assert killed.train() == 0
    assert killed.series("step")[-1] == 8


def test_the_model_is_built_with_no_default_device(run, monkeypatch):
    """Lightning would make it the GPU, where neither the host's generators nor NumPy work."""
    modes, build = [], Run.build
    monkeypatch.setattr(Run, "build", lambda self: modes.append(_get_current_function_mode_stack()) or build(self))
    assert run.train("trainer.max_steps=1") == 0
    assert modes == [[]]
