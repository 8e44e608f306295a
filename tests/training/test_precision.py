"""On a card without bf16, `auto` takes fp16 where that works."""

import pytest
from safetensors.torch import load_file, save_file

from sft_app.distributed.parallelism import PARALLELISMS
from sft_app.run import spec
from tests.helpers import save_tiny_model
from tests.training import faults


@pytest.mark.parametrize(("strategy", "chosen"), [("single", "16-mixed"), ("ddp", "16-mixed"), ("fsdp", "32-true")])
def test_fp16_is_tried_wherever_its_loss_can_be_scaled(monkeypatch, strategy, chosen):
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda **_: False)
    assert spec.choose_precision("auto", PARALLELISMS[strategy], "cuda") == chosen


@pytest.mark.parametrize(
    ("gain", "check", "chosen"), [(1, "true", "16-mixed"), (1e5, "true", "32-true"), (1e5, "false", "32-true")]
)
def test_a_model_that_overflows_goes_back_to_fp32(run, tmp_path, monkeypatch, capsys, gain, check, chosen):
    base, used = save_tiny_model(tmp_path / "base"), []
    weights = {name: weight.clone() for name, weight in load_file(base / "model.safetensors").items()}
    weights["model.layers.0.mlp.up_proj.weight"] *= gain
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    monkeypatch.setattr("sft_app.lightning.trainer.choose_precision", lambda *_: "16-mixed")
    faults.before_step(
        monkeypatch, lambda module, _: used.append((module.run.spec.precision, module.run.step.scaler.is_enabled()))
    )
    assert (
        run.train(f"model.name={base}", "trainer.precision=auto", f"verify.at_start={check}", "trainer.max_steps=1")
        == 0
    )
    assert used == [(chosen, chosen == "16-mixed")]
    assert ("runs in fp32, since fp16" in capsys.readouterr().out) == (chosen == "32-true")
