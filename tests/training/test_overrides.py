"""Lightning's habits: an override of a hook takes effect, or is refused by its name."""

import math

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from safetensors.torch import load_file
from torch.optim import lr_scheduler

import sft_app
from tests.training import faults
from tests.training.support import QUIET, assert_identical, config_of


def fit(kind, run, *words, trainer=None, data=sft_app.SftDataModule, **arguments):
    config = config_of(run, *words)
    (trainer or sft_app.make_trainer(config)).fit(module := kind(config), datamodule=data(config), **arguments)
    return module


def stop_and_resume(kind, run, *words):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(sft_app.Stopped):
        faults.Signal(4)(patch)
        fit(kind, run, *words)
    return fit(kind, run, *words)


class Halving(sft_app.SftModule):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.08, momentum=0.9)
        scheduler = lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def training_step(self, batch, batch_idx):
        before = [weight.detach().clone() for weight in self.parameters()]
        outputs = super().training_step(batch, batch_idx)
        moves = [(weight.detach() - old).flatten() for weight, old in zip(self.parameters(), before, strict=True)]
        self.log("moved", torch.cat(moves).norm())
        return outputs["loss"]


@pytest.mark.parametrize("words", [(), ("lora=default",)])
def test_a_subclass_sets_the_rate_and_resumes_exactly(run, words):
    fit(Halving, straight := run.at("straight"), *words)
    assert straight.series("train/lr") == [0.08 / 2 ** (step // 3) for step in range(10)]
    first = straight.lines()[1]
    assert first["moved"] == pytest.approx(0.08 * min(1, first["train/grad_norm"]), rel=1e-3)  # SGD's step, not Adam's
    stop_and_resume(Halving, run, *words)
    assert_identical(run, straight)


def test_a_subclass_resumes_from_a_ckpt_file_whose_model_can_be_exported(run, tmp_path):
    def plain(**arguments):
        return lightning.Trainer(**QUIET | arguments)

    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    straight = fit(Halving, run, trainer=plain(callbacks=[saving], enable_checkpointing=True))
    resumed = fit(Halving, run, trainer=plain(), ckpt_path=tmp_path / "step=3.ckpt")
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=0)

    config, path = config_of(run), tmp_path / "step=6.ckpt"
    with pytest.raises(sft_app.InputError, match="pass it to validate"):
        Halving.load_from_checkpoint(path, config=config)
    plain().validate(module := Halving(config), datamodule=sft_app.SftDataModule(config), ckpt_path=path, verbose=False)
    module.export(tmp_path / "tuned")
    saved, exported = torch.load(path)["state_dict"], load_file(tmp_path / "tuned" / "model.safetensors")
    torch.testing.assert_close(exported, {name: saved[f"model.model.{name}"] for name in exported}, rtol=0, atol=0)


def configuring(configure):
    return type("Mine", (sft_app.SftModule,), {"configure_optimizers": configure})


def test_an_optimizer_alone_keeps_its_rate_and_a_bare_scheduler_counts_epochs(run):
    fit(configuring(lambda self: torch.optim.Adam(self.parameters(), 0.003)), run, "trainer.max_steps=3")
    assert run.series("train/lr") == [0.003] * 3

    def by_epoch(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.004)
        return [optimizer], [lr_scheduler.CosineAnnealingLR(optimizer, T_max=self.trainer.max_epochs)]

    epochs = run.at("epochs", "trainer.max_steps=null", "trainer.epochs=2", "data.max_rows=30")
    fit(configuring(by_epoch), epochs)
    seen, expected = set(), []
    for line in epochs.lines("samples.jsonl"):
        expected.append(0.002 if seen & set(line["samples"]["id"]) else 0.004)
        seen |= set(line["samples"]["id"])
    assert epochs.series("train/lr") == pytest.approx(expected)
    assert set(expected) == {0.002, 0.004}


def test_a_scheduler_can_be_added_to_the_configs_optimizer(run):
    def one_cycle(self):
        optimizer = sft_app.SftModule.configure_optimizers(self)
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    stop_and_resume(configuring(one_cycle), run)
    typed = run.at("typed", "scheduler._target_=torch.optim.lr_scheduler.OneCycleLR", "scheduler.max_lr=0.01")
    assert typed.train() == 0
    assert_identical(run, typed)
    assert max(run.series("train/lr")) == pytest.approx(0.01)


@pytest.mark.long
def test_a_typed_scheduler_resumes_under_fsdp(run):
    run = run.at("cosine", "scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingLR", "trainer=fsdp")
    assert run.train_on_ranks(2, fault=faults.Signal(4)) == [75, 75]
    assert run.train_on_ranks(2) == [0, 0]
    assert run.series("train/lr") == pytest.approx([5e-4 * (1 + math.cos(math.pi * n / 10)) for n in range(10)])


def test_a_plateau_is_judged_by_validation_and_a_new_rate_outweighs_a_saved_one(run):
    words = ("scheduler._target_=torch.optim.lr_scheduler.ReduceLROnPlateau", "trainer.val_every_steps=2")
    stop_and_resume(sft_app.SftModule, run, *words, "scheduler.patience=1", "scheduler.threshold=0.9")
    assert run.series("train/lr") == pytest.approx([1e-3] * 6 + [1e-4] * 4)
    assert run.train(*words, "scheduler.patience=1", "scheduler.threshold=0.9", "trainer.max_steps=11") == 0
    assert run.series("train/lr")[-1] == pytest.approx(1e-5)

    longer = run.at("longer", "scheduler._target_=torch.optim.lr_scheduler.ExponentialLR", "scheduler.gamma=0.5")
    assert longer.train("trainer.max_steps=2") == longer.train("trainer.max_steps=3", "optimizer.lr=0.004") == 0
    assert longer.series("train/lr") == pytest.approx([1e-3, 5e-4, 1e-3])


def test_hooks_that_do_not_call_super_are_called_and_change_nothing_else(run, unbroken):
    names = {name for name in dir(lightning.LightningModule) if name.startswith("on_")} | {"setup", "configure_model"}
    names = {name for name in names if not any(word in name for word in ("test", "predict", "gpu", "transfer", "load"))}
    names = (names | {"configure_callbacks", "prepare_data", "teardown"}) - {"on_validation_model_train"}
    called = set()
    hooks = {name: lambda self, *_, name=name, **__: called.add(name) for name in names}
    fit(type("Forgetful", (sft_app.SftModule,), hooks), run)
    assert called == names
    assert_identical(run, unbroken)


class Remembering(sft_app.SftModule):
    steps = 0

    def on_train_batch_end(self, *_):
        self.steps += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["steps"] = self.steps

    def on_load_checkpoint(self, checkpoint):
        self.steps = checkpoint["steps"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)

    def on_before_optimizer_step(self, optimizer):
        optimizer.param_groups[0]["lr"] /= 2


class Pruning(lightning.Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["pruned"] = True
        del checkpoint["state_dict"]

    def on_load_checkpoint(self, *_):
        raise AssertionError


def test_what_hooks_keep_and_set_survives_a_stop_and_one_that_fails_is_named(run, capsys):
    assert stop_and_resume(Remembering, run, f"callbacks.a._target_={__name__}.Pruning").steps == 10
    assert run.series("train/lr") == [0.25 / 2**step for step in range(10)]
    assert "Pruning.on_save_checkpoint failed (KeyError('state_dict'))" in capsys.readouterr().err


def add_a_penalty(self, batch):
    return sft_app.SftModule.training_step(self, batch)["loss"] + next(self.parameters()).norm()


def step_it_twice(self, *_):
    self.lr_schedulers().step()


def freeze_the_head(self):
    sft_app.SftModule.configure_model(self)
    self.model.model.lm_head.requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "hook", "message"),
    [
        ("forward", lambda *_: None, "Mine.forward"),
        ("optimizer_step", lambda *_: None, "Mine.optimizer_step"),
        ("configure_gradient_clipping", lambda *_: None, "optimizer.max_grad_norm"),
        ("train_dataloader", lambda _: [], "Mine.train_dataloader"),
        ("training_step", lambda self, batch, batch_idx: torch.zeros(()), "Mine.training_step"),
        ("training_step", add_a_penalty, "not trained on"),
        ("configure_optimizers", lambda self: torch.optim.SGD([next(self.parameters())]), "all trained weights"),
        ("validation_step", lambda self, batch, batch_idx: None, "Mine.validation_step"),
        ("on_train_batch_start", lambda *_: -1, "should_stop"),
        ("on_train_batch_end", step_it_twice, "steps its scheduler itself"),
        ("configure_model", freeze_the_head, "model.freeze"),
        ("configure_optimizers", lambda _: None, "one optimizer"),
        ("configure_optimizers", lambda self: torch.optim.LBFGS(self.parameters()), "closure"),
        ("configure_optimizers", lambda _: torch.optim.SGD(torch.nn.Linear(2, 2).parameters()), "no others"),
    ],
)
def test_an_override_that_cannot_take_effect_is_refused_by_name(run, name, hook, message):
    with pytest.raises(sft_app.InputError, match=message):
        fit(type("Mine", (Halving,), {name: hook}), run)
    assert not run.checkpoints()


def test_the_rate_finder_names_what_to_use_in_its_place(run):
    config = config_of(run)
    with pytest.raises(sft_app.InputError, match=r"-m optimizer\.lr"):
        Tuner(lightning.Trainer(**QUIET)).lr_find(sft_app.SftModule(config), datamodule=sft_app.SftDataModule(config))
