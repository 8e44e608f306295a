"""`callbacks=ema`, against an average that is kept here."""

import lightning
import pytest
import torch
from safetensors.torch import load_file

import sft_app
from tests.training import faults
from tests.training.support import QUIET, Run, assert_identical, assert_same_curve, config_of

EMA = ("callbacks=ema", "callbacks.ema.decay=0.4", "trainer.val_every_steps=3")


class Average(lightning.Callback):
    def on_train_start(self, trainer, module):
        self.weights = {name: weight.detach().double() for name, weight in module.model.model.named_parameters()}

    def on_train_batch_end(self, trainer, module, *_):
        decay = min(0.4, (1 + trainer.global_step) / (10 + trainer.global_step))
        for name, weight in module.model.model.named_parameters():
            self.weights[name] = decay * self.weights[name] + (1 - decay) * weight.detach()


@pytest.fixture(scope="module")
def averaged(base_words, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("averaged") / "run", (*base_words, *EMA))
    config, average = config_of(run), Average()
    trainer = sft_app.make_trainer(config, callbacks=[average])
    trainer.fit(sft_app.SftModule(config), datamodule=sft_app.SftDataModule(config))
    return run, {name: weight.float() for name, weight in average.weights.items()}


def test_the_average_is_validated_and_exported_and_training_is_as_without_it(averaged, unbroken):
    run, average = averaged
    assert run.series("train/loss") == unbroken.series("train/loss")
    torch.testing.assert_close(run.weights(), average, rtol=0, atol=1e-6)
    assert run.series("val/loss")[-1] != pytest.approx(unbroken.series("val/loss")[-1], rel=1e-5)
    again = run.at("again", f"model.name={run.folder / 'export'}", "trainer.max_steps=1")
    assert again.train() == 0
    assert again.series("val/loss")[0] == pytest.approx(run.series("val/loss")[-1], rel=1e-6)


def test_it_resumes_exactly_and_a_run_can_go_on_without_it(run, averaged, unbroken):
    kept, dropped = run.at("kept", *EMA), run.at("dropped")
    with pytest.MonkeyPatch.context() as patch:
        faults.Signal(4)(patch)
        assert kept.train("checkpoint.background=true") == dropped.train(*EMA) == 75
    assert sft_app.main(["train", f"run_dir={kept.folder}"]) == dropped.train("callbacks.ema=null") == 0
    assert_identical(kept, averaged[0])
    torch.testing.assert_close(dropped.weights(), unbroken.weights(), rtol=0, atol=0)


@pytest.mark.long
def test_it_resumes_exactly_under_fsdp(run, averaged):
    straight, stopped = (run.at(name, *EMA, "trainer=fsdp") for name in ("straight", "stopped"))
    assert stopped.train_on_ranks(2, fault=faults.Signal(4)) == [75, 75]
    assert straight.train_on_ranks(2) == stopped.train_on_ranks(2) == [0, 0]
    assert_identical(stopped, straight)
    assert_same_curve(stopped, averaged[0])


def test_a_plain_trainer_exports_the_average_after_a_resume(run, averaged, tmp_path):
    def fit(*callbacks, **arguments):
        config = config_of(run)
        trainer = lightning.Trainer(
            callbacks=[sft_app.EMA(0.4), *callbacks], **QUIET | {"enable_checkpointing": bool(callbacks)}
        )
        trainer.fit(module := sft_app.SftModule(config), datamodule=sft_app.SftDataModule(config), **arguments)
        return module

    fit(lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=8))
    resumed = fit(ckpt_path=tmp_path / "step=8.ckpt")
    with resumed.for_inference():  # which holds the average already
        resumed.export(tmp_path / "tuned")
    torch.testing.assert_close(load_file(tmp_path / "tuned" / "model.safetensors"), averaged[1], rtol=0, atol=1e-6)

    config = config_of(run)
    module, data = sft_app.SftModule(config), sft_app.SftDataModule(config)
    lightning.Trainer(**QUIET).validate(module, datamodule=data, ckpt_path=tmp_path / "step=8.ckpt", verbose=False)
    saved = torch.load(tmp_path / "step=8.ckpt")["sft_app"]["average"]
    torch.testing.assert_close(dict(module.model.model.named_parameters()), saved, rtol=0, atol=0)
